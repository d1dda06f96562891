"""Where in a layer: a probe on each attention head, or at each position."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from sklearn.base import is_regressor

from layerprobe import workers
from layerprobe.analysis.locate.result import LocateResult
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.result import SCORE_COLUMNS, run_record, stacked, warned
from layerprobe.analysis.sweep.rows import Rows, features_of, standardised
from layerprobe.analysis.sweep.tasks import Scored, task_for
from layerprobe.errors import InputError
from layerprobe.probes.crossfit import checked_probe


def locate(
    activations: Any,
    labels: Any,
    *,
    groups: Iterable[Any] | None = None,
    split: Iterable[Any] | None = None,
    test_size: float = 0.25,
    probe: Any = "logistic",
    device: str | None = None,
    seed: int = 0,
) -> LocateResult:
    """Fit a probe on each head, or at each position, of every layer. The arguments are those of :func:`sweep`.

    ``activations`` are of the site ``z``, or of several positions, as from ``capture(..., position=range(-8, 0))``.
    Any ``[layer, example, part, unit]`` array works too.
    """
    rows, estimator = Rows.of(activations, labels, groups, split), checked_probe(probe, seed)
    acts, protocol = rows.acts, rows.protocol(None, test_size, seed, is_regressor(estimator))
    shape, positions = acts.layer(acts.layers[0]).shape, acts.settings.get("position")
    if len(shape) < 3:
        raise InputError("These activations have no heads or positions. Capture site='z', or position=range(-8, 0).")
    kind = "position" if isinstance(positions, list) else "head" if acts.site == "z" else "part"
    parts = positions if isinstance(positions, list) else range(shape[1])
    (own_split,), target = protocol.splits, workers.checked_device(device)
    task = task_for(protocol, Bootstrap(protocol.groups[own_split.test], seed), estimator)

    def at_layer(layer: int) -> list[tuple[float, bool, Scored]]:
        found = []
        for features in features_of(acts, layer, target).unbind(1):
            _, train, test = standardised(features, own_split)
            fit = task.fit(train[None, None], test[None], protocol.labels[own_split.train], own_split.folds)
            found.append((fit.loss, fit.converged, task.scored([fit], protocol.labels[own_split.test])))
        return found

    fitted = workers.share(at_layer, acts.layers, "Fitting", "layer", workers.layers_at_once(4 * shape.numel(), target))
    cells = {
        (n, part): own for n, row in zip(acts.layers, fitted, strict=True) for part, own in zip(parts, row, strict=True)
    }
    scores = [(*cell, metric, *score) for cell, (_, _, own) in cells.items() for metric, score in own.scores.items()]
    tested = {"example": own_split.test}
    tables = {cell: {"predictions": pd.DataFrame(tested | own.columns)} for cell, (_, _, own) in cells.items()}
    notes = rows.notes(protocol) + ["Some probes did not converge."] * (not all(own[1] for own in cells.values()))
    settings = rows.settings(None, test_size, seed) | {"probe": str(probe)}
    run = run_record("locate", settings, rows.data_hash(protocol), warned(notes))
    run |= {"by": kind, "headline": task.HEADLINE, "best": list(min(cells, key=lambda cell: cells[cell][0]))}
    table = pd.DataFrame(scores, columns=["layer", kind, *SCORE_COLUMNS])
    return LocateResult(table, run, stacked(tables, ["layer", kind]) | {"examples": rows.frame(protocol)})
