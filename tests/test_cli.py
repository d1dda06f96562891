"""The commands, from arguments to a folder or a plain message."""

import subprocess
import sys

import pandas as pd
import pytest

import layerprobe as lp
from layerprobe.data.samples import CITIES
from layerprobe.hooks.checkpoint import Checkpoint


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("loaded the weights"))


def test_the_demo_is_the_apis_sweep_and_a_repeat_loads_no_weights(cli, llama_folder, tmp_path, forbid_loading):
    examples = lp.cities(limit=100)
    wanted = lp.sweep(lp.capture(llama_folder, examples.texts), examples, sample_k=lp.SampleK())
    for _ in range(2):
        code, said = cli("demo", "--model", llama_folder, "--limit", 100, "--out", tmp_path / "out")
        assert code == 0
        assert f"{wanted.summary()}\nReport: {tmp_path / 'out/report.html'}" in said
        pd.testing.assert_frame_equal(lp.load_result(tmp_path / "out").table, wanted.table)
        forbid_loading()


def test_capture_serves_a_later_sweep(cli, llama_folder, tmp_path, forbid_loading):
    job = CITIES, "--model", llama_folder, "--limit", 80, "--position", "-2", "--store", tmp_path / "store"
    assert cli("capture", *job, "--site", "z,mlp_out")[0] == 0
    forbid_loading()
    assert cli("sweep", *job, "--site", "z", "--layers", "0,2-3", "--folds", 2, "--out", tmp_path / "out")[0] == 0
    assert lp.load_result(tmp_path / "out").settings["layers"] == [0, 2, 3]


def test_the_store_can_be_switched_off(cli, llama_folder, tmp_path):
    assert cli("sweep", CITIES, "--model", llama_folder, "--limit", 60, "--no-store", "--out", tmp_path / "out")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "truth"], "no column 'truth'"),
        (["--layers", "9"], "from 0 to 3"),
        (["--layers", "3-1"], "Cannot read the layers"),
        (["--site", "heart"], "Unknown site"),
        (["--max-length", "5"], "limit of 5 tokens in lines 2, 3"),
        (["--limit", "5"], "group"),
        (["--folds", "1"], "from 2 to 20"),
        (["--sample-k", "--k", "99"], "has 32 units"),
        (["--out", CITIES], "not a writable folder"),
        (["--model", "/no/such/folder"], "Cannot load the model"),
        (["--device", "abacus"], "Cannot use the device"),
    ],
)
def test_mistakes_get_a_message_before_the_weights_load(
    cli, llama_folder, tmp_path, forbid_loading, arguments, message
):
    forbid_loading()
    code, said = cli("sweep", CITIES, "--model", llama_folder, "--out", tmp_path / "out", *arguments)
    assert code == 1
    assert said.startswith("Error: ")
    assert message in said
    assert not (tmp_path / "out").exists()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "layerprobe", "sweep", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--sample-k" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "numpy", "pandas"}


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["grounding", "--link", "2"], 2)])
def test_the_programs_quick_exit_keeps_its_status_and_output(arguments, status):
    done = subprocess.run([sys.executable, "-m", "layerprobe", *arguments], capture_output=True, text=True)
    assert done.returncode == status
    assert (lp.__version__ in done.stdout, "Missing option" in done.stderr) == (not status, bool(status))
