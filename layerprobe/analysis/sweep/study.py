"""The layer sweep: a probe at every layer, beside its controls, with intervals."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import is_regressor

from layerprobe import workers
from layerprobe.analysis.metrics import Bins, Bootstrap
from layerprobe.analysis.result import SCORE_COLUMNS, result_class, run_record, warned
from layerprobe.analysis.sweep.result import SweepResult
from layerprobe.analysis.sweep.rows import Rows
from layerprobe.analysis.sweep.saved import SavedProbe
from layerprobe.analysis.sweep.tasks import task_for
from layerprobe.analysis.sweep.variants import Condition, Variants
from layerprobe.data.examples import Examples
from layerprobe.errors import InputError, listing
from layerprobe.hooks.activations import Activations
from layerprobe.probes.crossfit import checked_probe
from layerprobe.probes.estimators import Linear, LogisticProbe, RidgeProbe
from layerprobe.probes.sample_k import SampleK

_PROJECTED = 1500  # examples in the 2-D projection


def sweep(
    activations: Activations | np.ndarray | torch.Tensor,
    labels: Iterable[Any] | Examples,
    *,
    groups: Iterable[Any] | None = None,
    texts: Iterable[str] | None = None,
    words: Iterable[str] | None = None,
    split: Iterable[Any] | None = None,
    folds: int | None = None,
    test_size: float = 0.25,
    probe: Any = "logistic",
    class_weight: str | Mapping[Any, float] | None = None,
    sample_k: SampleK | bool | None = None,
    controls: bool = True,
    mlp: bool = False,
    selectivity: bool = False,
    mdl: bool = False,
    untrained: Activations | np.ndarray | torch.Tensor | None = None,
    bins: int = 10,
    equal_mass: bool = False,
    resamples: int = 1000,
    device: str | None = None,
    seed: int = 0,
) -> SweepResult:
    """Fit a probe at every layer, and score it on held-out rows. See docs/sweep.md for the protocol.

    Args:
        activations: From :func:`capture`, or any ``[layer, example, unit]`` array.
        labels: One for each example, or the result of :func:`read_examples`, which also brings
            its groups and split.
        groups: Related rows, which are never separated. Identical texts are always one group.
        texts: For an array, the texts behind it, which add the ``words`` control.
        words: For an array of words' activations, the word of each row.
        split: ``"train"`` or ``"test"`` for each row, in place of a random split.
        folds: Outer folds, so that every row gets a held-out prediction.
        test_size: The share of rows held out otherwise.
        probe: ``"logistic"``, ``"mass_mean"`` or a scikit-learn classifier; for labels that are amounts, ``"ridge"``.
        class_weight: ``"balanced"``, or each class's weight in the logistic probe's loss.
        sample_k: Also probe small sets of units.
        controls: Whether to add ``shuffled``, ``majority`` and ``words``.
        mlp: Add a probe with a hidden layer, to show what a linear one misses.
        selectivity: Add the control task, for labels of words.
        mdl: Add the labels' description length.
        untrained: The same texts captured from :func:`untrained`, which adds ``random weights``.
        bins: How many confidence bins ECE has.
        equal_mass: Give the bins equal counts, not equal widths.
        resamples: How many bootstrap resamples the intervals come from.
        device: Where the probes are fitted; by default the best one present.
    """
    rows, estimator = (
        Rows.of(activations, labels, groups, split, texts, words),
        checked_probe(probe, seed, class_weight),
    )
    acts, sample_k = rows.acts, SampleK() if sample_k is True else sample_k or None
    check_extras(estimator, rows.words is not None, sample_k=sample_k, selectivity=selectivity, mdl=mdl)
    protocol = rows.protocol(folds, test_size, seed, is_regressor(estimator))
    if any(isinstance(name, float) and name % 1 for name in protocol.classes) and not isinstance(estimator, Linear):
        raise InputError("scikit-learn takes labels such as 0.5 for a regression. Give whole numbers or words.")
    if untrained is not None:
        untrained = _like(acts, untrained)
    settings = rows.settings(folds, test_size, seed) | _probe_settings(probe, estimator)
    settings |= {
        "sample_k": sample_k and asdict(sample_k),
        "controls": controls,
        "mlp": mlp,
        "selectivity": selectivity,
    }
    settings |= {"mdl": mdl, "bins": bins, "equal_mass": equal_mass, "resamples": resamples}
    data_hash = rows.data_hash(protocol)
    workers.check_ranks_agree(repr((data_hash, settings)).encode())

    projected = np.sort(np.random.default_rng(seed).permutation(len(acts))[:_PROJECTED])
    bootstrap = Bootstrap(protocol.groups[protocol.tested], seed, Bins(bins, equal_mass), resamples)
    task, target = task_for(protocol, bootstrap, estimator), workers.checked_device(device)
    variants = Variants(rows, task, sample_k, controls, mlp, selectivity, mdl, untrained, projected, target, seed)
    units = variants.features(acts.layers[0])[0].numel()
    if sample_k:
        sample_k.check_width(units)
    side_by_side = workers.layers_at_once(4 * len(acts) * units, target, trains=mlp)
    fitted = workers.share(variants.at_layer, acts.layers, "Fitting", "layer", side_by_side)

    probes = [outcome.conditions[0] for outcome in fitted]
    best, versus = min(probes, key=lambda condition: condition.fits[0].loss), f"{task.HEADLINE}_vs_best"
    for own in probes:
        own.scored.scores[versus] = bootstrap.estimate(versus, own.scored.headline - best.scored.headline)
    conditions = [c for same in zip(*(outcome.conditions for outcome in fitted), strict=True) for c in same]
    conditions += variants.across_layers(dict(zip(acts.layers, fitted, strict=True)))

    notes = warned(rows.notes(protocol) + _notes(rows, conditions, protocol.labels[protocol.tested]))
    run = run_record(task.STUDY, settings, data_hash, notes)
    run |= {
        "classes": protocol.classes,
        "best_layer": best.layer,
        "n_examples": len(acts),
        "n_test": len(protocol.tested),
    }
    frames = {
        "predictions": _predictions(conditions, protocol.tested),
        "examples": rows.frame(protocol),
        "fits": task.named(_fits(conditions)),
    }
    arrays = {"projection": np.stack([outcome.projection for outcome in fitted]), "projected": projected}
    arrays = arrays if protocol.classes else {}
    estimators = [condition.fits[0].estimator for condition in probes]
    if isinstance(estimators[0], Linear):
        arrays["coef"] = np.stack([estimator.coef_ for estimator in estimators])
        arrays["intercept"] = np.stack([estimator.intercept_ for estimator in estimators])
        estimators = []
    scores = [(c.variant, c.layer, metric, *score) for c in conditions for metric, score in c.scored.scores.items()]
    table = pd.DataFrame(scores, columns=["variant", "layer", *SCORE_COLUMNS]).astype({"layer": "Int64"})
    saved = None if estimators else SavedProbe.of(acts, best.layer, best.fits[0], protocol)
    return result_class(task.STUDY)(table, run, frames, arrays, estimators, fitted=saved)


def check_extras(
    estimator: Any, has_words: bool, sample_k: Any = None, selectivity: Any = False, mdl: Any = False
) -> None:
    if sample_k and is_regressor(estimator):
        raise InputError("sample_k ranks units by how they part classes. Leave it out of a regression.")
    if (selectivity or mdl) and not isinstance(estimator, LogisticProbe):
        raise InputError("Selectivity and MDL are measured with the logistic probe. Use that, or leave them out.")
    if selectivity and not has_words:
        raise InputError("A control task gives each word a random label. Give labels of words or spans, or words=.")


def _like(acts: Activations, untrained: Any) -> Activations:
    other = untrained if isinstance(untrained, Activations) else Activations.of_array(untrained)
    same_places = other.texts is None or acts.texts is None or (other.texts, other.spans) == (acts.texts, acts.spans)
    if other.texts is not None and acts.signature:
        same_places &= other.site == acts.site and all(
            other.settings[n] == acts.settings[n] for n in ("position", "template", "chat")
        )
    if not (same_places and len(other) == len(acts) and set(acts.layers) <= set(other.layers)):
        raise InputError("The untrained model's activations are of other texts, places or layers. Capture both alike.")
    return other


def _probe_settings(probe: Any, estimator: Any) -> dict[str, Any]:
    is_logistic, weight = isinstance(estimator, LogisticProbe), getattr(estimator, "class_weight", None)
    return {
        "probe": probe if isinstance(probe, str) else repr(estimator),
        "Cs": list(map(float, estimator.Cs)) if is_logistic else None,
        "alphas": list(map(float, estimator.alphas)) if isinstance(estimator, RidgeProbe) else None,
        "class_weight": {str(name): own for name, own in weight.items()} if isinstance(weight, Mapping) else weight,
    }


def _notes(rows: Rows, conditions: Sequence[Condition], tested: np.ndarray) -> list[str]:
    notes, chance = [], 1 / len(np.unique(tested))
    balanced = {c.layer: c.scored.scores.get("balanced_accuracy") for c in conditions if c.variant == "probe"}
    if below := [layer for layer, score in balanced.items() if score and score.high < chance]:
        columns = rows.examples.possible_groups() if rows.examples is not None else []
        notes.append(
            f"Accuracy is below chance at layer {listing(below)}. Unless that is luck (about one layer in 40), "
            "related rows with different labels probably straddle the split, and the probe memorised them. "
            "Pass groups= (--group) to keep them together"
            + (f"; these columns could serve: {listing(columns)}." if columns else ".")
        )
    if stalled := [f"{c.variant} at layer {c.layer}" for c in conditions if not all(fit.converged for fit in c.fits)]:
        notes.append(f"These fits did not converge: {listing(stalled)}. Try LogisticProbe(Cs=...) with smaller values.")
    return notes


def _predictions(conditions: Sequence[Condition], tested: np.ndarray) -> pd.DataFrame:
    which = np.repeat(np.arange(len(conditions)), len(tested))
    keys = {
        "variant": pd.Series([condition.variant for condition in conditions]).array.take(which),
        "layer": pd.array([condition.layer for condition in conditions], dtype="Int64").take(which),
        "example": np.tile(tested, len(conditions)),
    }
    columns = {name: [pd.Series(c.scored.columns[name]) for c in conditions] for name in conditions[0].scored.columns}
    return pd.DataFrame(keys | {name: pd.concat(own, ignore_index=True) for name, own in columns.items()}, copy=False)


def _fits(conditions: Sequence[Condition]) -> pd.DataFrame:
    rows = [
        (condition.variant, condition.layer, number, fit.C, fit.temperature, fit.loss, fit.converged)
        for condition in conditions
        for number, fit in enumerate(condition.fits)
    ]
    columns = ["variant", "layer", "fold", "C", "temperature", "inner_nll", "converged"]
    return pd.DataFrame(rows, columns=columns).astype({"layer": "Int64"})
