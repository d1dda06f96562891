"""Work split among a machine's cores gives what one core gives."""

import os
import sys

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import layerprobe as lp
from layerprobe.workers import share


@pytest.fixture
def two_cores(monkeypatch):
    return lambda: monkeypatch.setattr("torch.get_num_threads", lambda: 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_items_go_to_other_processes_and_come_back_in_order(two_cores):
    two_cores()
    items, processes = zip(*share(lambda item: (item, os.getpid()), range(7), "", "", side_by_side=2), strict=True)
    assert items == tuple(range(7))
    assert len(set(processes) - {os.getpid()}) == 2


@pytest.mark.parametrize(
    "probe", ["logistic", make_pipeline(FunctionTransformer(lambda x: x), HistGradientBoostingClassifier(max_iter=3))]
)
def test_a_sweep_is_the_same_on_two_cores(two_cores, probe):
    acts = np.random.default_rng(0).normal(size=(3, 100, 8))
    alone = lp.sweep(acts, acts[1, :, 0] > 0, probe=probe)
    two_cores()
    assert lp.sweep(acts, acts[1, :, 0] > 0, probe=probe).table.equals(alone.table)
    acts[2, 5] = np.nan
    with pytest.raises(lp.InputError, match=r"^Non-finite activations at layer 2 in row 5\."):
        lp.sweep(acts, acts[1, :, 0] > 0, probe=probe)
