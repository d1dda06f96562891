"""The layer sweep: a probe at every layer, beside its controls, with intervals."""

import logging
from collections.abc import Iterable, Sequence, Sized
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash

from layerprobe import workers
from layerprobe.analysis.metrics import Bins, Bootstrap, top_label
from layerprobe.analysis.protocol import Protocol, make_protocol
from layerprobe.analysis.result import run_record
from layerprobe.analysis.sweep_result import SweepResult
from layerprobe.analysis.variants import Condition, Variants
from layerprobe.data.examples import Examples
from layerprobe.errors import InputError, listing
from layerprobe.hooks.activations import Activations
from layerprobe.probes.crossfit import checked_probe
from layerprobe.probes.estimators import LinearProbe, LogisticProbe
from layerprobe.probes.sample_k import SampleK
from layerprobe.texts import as_string

log = logging.getLogger(__name__)

_PROJECTED = 1500  # examples in the 2-D projection


def sweep(
    activations: Activations | np.ndarray | torch.Tensor,
    labels: Iterable[Any] | Examples,
    *,
    groups: Iterable[Any] | None = None,
    texts: Iterable[str] | None = None,
    split: Iterable[Any] | None = None,
    folds: int | None = None,
    test_size: float = 0.25,
    probe: Any = "logistic",
    sample_k: SampleK | bool | None = None,
    controls: bool = True,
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
        split: ``"train"`` or ``"test"`` for each row, in place of a random split.
        folds: Outer folds, so that every row gets a held-out prediction.
        test_size: The share of rows held out otherwise.
        probe: ``"logistic"``, ``"mass_mean"`` or a scikit-learn classifier.
        sample_k: Also probe small sets of units.
        controls: Whether to add ``shuffled``, ``majority`` and ``words``.
        bins: How many confidence bins ECE has.
        equal_mass: Give the bins equal counts, not equal widths.
        resamples: How many bootstrap resamples the intervals come from.
        device: Where the probes are fitted; by default the best one present.
    """
    examples = labels if isinstance(labels, Examples) else None
    if texts is None and examples is not None:
        texts = examples.texts
    acts = activations if isinstance(activations, Activations) else Activations.of_array(activations, texts)
    estimator, binning = checked_probe(probe, seed), Bins(bins, equal_mass)
    sample_k = SampleK() if sample_k is True else sample_k or None
    _check_same_rows(acts, labels, groups, split)
    if examples is not None:
        groups, split = (
            examples.groups if groups is None else groups,
            examples.split if split is None else split,
        )
    groups = groups if groups is None or isinstance(groups, Sized) else list(groups)
    strings = None if acts.texts is None else [as_string(text) for text in acts.texts]
    protocol = make_protocol(
        labels.labels if isinstance(labels, Examples) else labels,
        [acts.keys, strings or acts.keys],
        groups,
        split,
        folds,
        test_size,
        seed,
    )
    if any(isinstance(name, float) and name % 1 for name in protocol.classes) and not isinstance(
        estimator, LinearProbe
    ):
        raise InputError("scikit-learn takes labels such as 0.5 for a regression. Give whole numbers or words.")
    settings = acts.settings | {
        "site": acts.site,
        "layers": list(acts.layers),
        "probe": probe if isinstance(probe, str) else repr(estimator),
        "Cs": [float(C) for C in estimator.Cs] if isinstance(estimator, LogisticProbe) else None,
        "sample_k": sample_k and asdict(sample_k),
        "grouped": groups is not None,
        "own_split": split is not None,
        "folds": folds,
        "test_size": test_size if split is None and folds is None else None,
        "controls": controls,
        "bins": bins,
        "equal_mass": equal_mass,
        "resamples": resamples,
        "seed": seed,
    } | (examples.settings if examples is not None else {})  # fmt: skip
    data = repr((strings or acts.keys, protocol.classes)).encode()
    data += np.concatenate([protocol.labels, protocol.groups, protocol.tested]).astype("<i8").tobytes()
    workers.check_ranks_agree(data + repr(settings).encode())

    projected = np.sort(np.random.default_rng(seed).permutation(len(acts))[:_PROJECTED])
    bootstrap = Bootstrap(protocol.groups[protocol.tested], binning, resamples, seed)
    target = workers.checked_device(device)
    variants = Variants(acts.layer, protocol, bootstrap, estimator, sample_k, controls, projected, target, seed)
    units = variants.features(acts.layers[0]).shape[1]
    if sample_k:
        sample_k.check_width(units)
    side_by_side = workers.layers_at_once(4 * len(acts) * units, target)
    fitted = workers.share(variants.at_layer, acts.layers, "Fitting", "layer", side_by_side)
    outcomes = dict(zip(acts.layers, fitted, strict=True))

    probes = [outcome.conditions[0] for outcome in fitted]
    best = min(probes, key=lambda condition: condition.fits[0].loss)
    for condition in probes:
        condition.scores["accuracy_vs_best"] = bootstrap.estimate(
            "accuracy_vs_best", condition.accuracy - best.accuracy
        )
    conditions = [c for same in zip(*(outcome.conditions for outcome in fitted), strict=True) for c in same]
    conditions += variants.across_layers(outcomes, strings)
    notes = _notes(protocol, conditions, acts, examples)
    for note in notes if workers.is_main() else ():
        log.warning(note)

    run = run_record("sweep", settings, xxhash.xxh3_128_hexdigest(data), notes) | {
        "classes": protocol.classes,
        "best_layer": best.layer,
        "n_examples": len(acts),
        "n_test": len(protocol.tested),
    }
    frames = {
        "predictions": _predictions(conditions, protocol),
        "examples": _examples(protocol, strings, groups, examples),
        "fits": _fits(conditions),
    }
    arrays = {"projection": np.stack([outcome.projection for outcome in fitted]), "projected": projected}
    estimators = [condition.fits[0].estimator for condition in probes]
    if isinstance(estimators[0], LinearProbe):
        arrays["coef"] = np.stack([estimator.coef_ for estimator in estimators])
        arrays["intercept"] = np.stack([estimator.intercept_ for estimator in estimators])
        estimators = []
    rows = [(c.variant, c.layer, metric, *score) for c in conditions for metric, score in c.scores.items()]
    table = pd.DataFrame(rows, columns=["variant", "layer", "metric", "value", "low", "high"])
    return SweepResult(table.astype({"layer": "Int64"}), run, frames, arrays, estimators)


def _check_same_rows(acts: Activations, *columns: Any) -> None:
    for column in columns:
        if isinstance(column, Examples) and acts.texts is not None:
            same = column.texts == acts.texts
        else:
            both = acts.index is not None and isinstance(column, pd.Series) and len(column) == len(acts)
            # A fresh index over other rows says nothing, but the same rows in another order is a mistake.
            same = not both or column.index.equals(acts.index) or set(column.index) != set(acts.index)
        if not same:
            raise InputError(
                "The labels or groups are not in the order of the texts that were captured. "
                "Capture from this table again; with a store, that costs no forward pass."
            )


def _notes(
    protocol: Protocol, conditions: Sequence[Condition], acts: Activations, examples: Examples | None
) -> list[str]:
    notes = [*protocol.notes, *(examples.doubts() if examples is not None else ())]
    chance = 1 / len(np.unique(protocol.labels[protocol.tested]))
    if below := [c.layer for c in conditions if c.variant == "probe" and c.scores["balanced_accuracy"].high < chance]:
        columns = examples.possible_groups() if examples is not None else []
        notes.append(
            f"Accuracy is below chance at layer {listing(below)}. Unless that is luck (about one layer in 40), "
            "related rows with different labels probably straddle the split, and the probe memorised them. "
            "Pass groups= (--group) to keep them together"
            + (f"; these columns could serve: {listing(columns)}." if columns else ".")
        )
    stalled = [c for c in conditions if not all(fit.converged for fit in c.fits)]
    if stalled:
        named = listing(f"{c.variant} at layer {c.layer}" for c in stalled)
        notes.append(f"These fits did not converge: {named}. Try LogisticProbe(Cs=...) with smaller values.")
    if truncated := acts.settings.get("truncated"):
        notes.append(f"{truncated:,} of the {len(acts):,} texts were truncated.")
    return notes


def _predictions(conditions: Sequence[Condition], protocol: Protocol) -> pd.DataFrame:
    logs = np.concatenate([condition.log_probabilities for condition in conditions])
    labels = np.concatenate([condition.labels for condition in conditions])
    (confidence, correct), tested = top_label(logs, labels), protocol.tested
    classes = pd.Series(protocol.classes).array
    which = np.repeat(np.arange(len(conditions)), len(tested))
    columns = {
        "variant": pd.Series([condition.variant for condition in conditions]).array.take(which),
        "layer": pd.array([condition.layer for condition in conditions], dtype="Int64").take(which),
        "example": np.tile(tested, len(conditions)),
        "label": classes.take(labels),
        "predicted": classes.take(logs.argmax(1)),
        "correct": correct,
        "confidence": confidence,
        "confidence_scaled": np.concatenate([condition.scaled_confidence for condition in conditions]),
    }
    return pd.DataFrame(
        columns | {f"p_{name}": np.exp(logs[:, i]) for i, name in enumerate(protocol.classes)}, copy=False
    )


def _examples(protocol: Protocol, texts: Sequence[str] | None, groups: Any, source: Examples | None) -> pd.DataFrame:
    parts = np.full(len(protocol.labels), "train", dtype=object)
    for number, split in enumerate(protocol.splits):
        parts[split.test] = f"fold {number}" if number else "test"
    first_of_group = np.unique(protocol.groups, return_index=True)[1][protocol.groups]
    columns: dict[str, Any] = {
        "example": np.arange(len(parts)),
        "source": np.arange(len(parts)) if source is None else source.table.numbers,
        "label": pd.Series(protocol.classes).array.take(protocol.labels),
        "group": protocol.groups if groups is None else pd.Series(list(groups)).map(str).array.take(first_of_group),
        "split": list(parts),
    }
    return pd.DataFrame(columns | ({} if texts is None else {"text": texts}))


def _fits(conditions: Sequence[Condition]) -> pd.DataFrame:
    rows = [
        (condition.variant, condition.layer, number, fit.C, fit.temperature, fit.loss, fit.converged)
        for condition in conditions
        for number, fit in enumerate(condition.fits)
    ]
    columns = ["variant", "layer", "fold", "C", "temperature", "inner_nll", "converged"]
    return pd.DataFrame(rows, columns=columns).astype({"layer": "Int64"})
