"""The transfer study: is it the same direction in another data set, and in another layer?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch

from layerprobe import workers
from layerprobe.analysis.metrics import Bootstrap, top_label
from layerprobe.analysis.result import SCORE_COLUMNS, digest, run_record, stacked, warned
from layerprobe.analysis.sweep.protocol import Protocol, make_protocol
from layerprobe.analysis.sweep.rows import Rows, features_of, standardised
from layerprobe.analysis.transfer.result import KEYS, TransferResult
from layerprobe.errors import InputError, listing
from layerprobe.probes.crossfit import Fit, checked_probe, cross_fit
from layerprobe.probes.estimators import LinearProbe, Scaling

MAX_SETS = 20


def transfer(
    sets: Mapping[str, tuple[Any, ...]],
    *,
    test_size: float = 0.25,
    probe: Any = "logistic",
    device: str | None = None,
    seed: int = 0,
) -> TransferResult:
    """Test each data set's probes on every data set, and each layer's probe on every layer. See docs/analyses.md.

    Args:
        sets: By name, ``(activations, labels)`` or ``(activations, labels, groups)``, as :func:`sweep` takes them.
            A text or group that is in several sets is on the same side of the split in all.
        test_size: The share of rows held out, unless every set brings its own split.
        probe: ``"logistic"`` or ``"mass_mean"``.
        device: Where the probes are fitted; by default the best one present.
    """
    if not (isinstance(sets, Mapping) and 0 < len(sets) <= MAX_SETS and all(map(_is_set, sets.values()))):
        raise InputError(f"Give 1 to {MAX_SETS} data sets by name, as in {{'cities': (activations, labels)}}.")
    if not isinstance(estimator := checked_probe(probe, seed), LinearProbe):
        raise InputError("Transfer is measured with a linear classifier. Use the probe 'logistic' or 'mass_mean'.")
    rows, target = {str(name): Rows.of(*own) for name, own in sets.items()}, workers.checked_device(device)
    first = next(iter(rows.values()))
    layers, shapes = first.acts.layers, {own.acts.layer(own.acts.layers[0]).shape[1:] for own in rows.values()}
    kinds = {repr([own.acts.site_layers, *map(own.acts.settings.get, ("model", "position"))]) for own in rows.values()}
    if len(shapes) > 1 or len(kinds) > 1:
        raise InputError("The data sets differ in their model, site, layers or position. Capture them all alike.")
    protocols, notes = _protocols(rows, test_size, seed)
    parts = [_Part(name, rows[name], own, seed) for name, own in protocols.items()]

    def fit(layer: int) -> list[tuple[Scaling, Fit]]:
        found = []
        for own in parts:
            (split,) = own.protocol.splits
            scaling, train, test = standardised(features_of(own.rows.acts, layer, target), split)
            fitted = cross_fit(estimator, train[None, None], test[None], own.protocol.labels[split.train], split.folds)
            found.append((Scaling(scaling.mean.cpu(), scaling.factor.cpu()), fitted))
        return found

    room = workers.layers_at_once(4 * max(len(own.acts) for own in rows.values()) * shapes.pop().numel(), target)
    fits = dict(zip(layers, workers.share(fit, layers, "Fitting", "layer", room), strict=True))
    outcomes = workers.share(lambda layer: list(_tested(parts, fits, layer)), layers, "Testing", "layer", room)
    scores, predictions = zip(*(own for outcome in outcomes for own in outcome), strict=True)

    settings = first.settings(None, test_size, seed) | {"data": ", ".join(rows), "probe": str(probe)}
    notes = warned(
        [f"Across the sets: {note}" for note in notes]
        + [f"{own.name}: {note}" for own in parts for note in own.rows.notes(own.protocol)]
    )
    run = run_record("transfer", settings, digest([own.rows.data_hash(own.protocol) for own in parts]), notes)
    run["best_layers"] = {own.name: min(layers, key=lambda n: fits[n][i][1].loss) for i, own in enumerate(parts)}
    table = pd.DataFrame([row for own in scores for row in own], columns=[*KEYS, *SCORE_COLUMNS])
    examples = {own.name: {"examples": own.rows.frame(own.protocol).astype({"group": str})} for own in parts}
    frames = {"predictions": pd.concat(predictions, ignore_index=True)} | stacked(examples, ["dataset"])
    return TransferResult(table, run, frames)


@dataclass
class _Part:
    name: str
    rows: Rows
    protocol: Protocol
    seed: int

    def __post_init__(self) -> None:
        self.labels = self.protocol.labels[self.protocol.tested]
        self.bootstrap = Bootstrap(self.protocol.groups[self.protocol.tested], self.seed)


def _is_set(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) in (2, 3)


def _protocols(rows: dict[str, Rows], test_size: float, seed: int) -> tuple[dict[str, Protocol], list[str]]:
    """One split of all the sets together, so that a city that is trained on is not tested in its negation."""
    alone = {name: own.protocol(None, test_size, seed) for name, own in rows.items()}
    classes = {name: own.classes + own.rare for name, own in alone.items()}
    if len({frozenset(own) for own in classes.values()}) > 1:
        raise InputError(f"The data sets have other classes: {listing(classes.items(), 4)}. Label them alike.")
    marks = [mark for own in rows.values() for mark in (() if own.split is None else own.split)]
    labels = [label for own in rows.values() for label in own.labels]
    if 0 < len(marks) < len(labels):
        raise InputError("Only some of the data sets bring their own split. Give one for all, or for none.")
    keys = [key for own in rows.values() for key in own.acts.keys]
    texts = [text for own in rows.values() for text in own.texts or own.acts.keys]
    groups = [str(group) for own in rows.values() for group in (own.acts.keys if own.groups is None else own.groups)]
    joint = make_protocol(labels, [keys, texts], groups, marks or None, test_size=test_size, seed=seed)
    sides = iter(np.where(np.isin(range(len(labels)), joint.tested), "test", "train"))
    for name, own in rows.items():
        alone[name] = replace(own, split=list(islice(sides, len(own.acts)))).protocol(None, test_size, seed)
    if rare := {name for own in alone.values() for name in own.rare}:
        raise InputError(f"Some data set has too few rows of {listing(rare)} to fit them. Merge or remove those.")
    return alone, joint.notes * (len(rows) > 1)


def _tested(parts: list[_Part], fits: dict[int, list[tuple[Scaling, Fit]]], layer: int) -> Iterator[tuple[Any, Any]]:
    """Rows are standardised as the probe's own training rows are at the tested layer, since states grow with depth."""
    for test in parts:
        features, bootstrap = (
            features_of(test.rows.acts, layer, torch.device("cpu"))[test.protocol.tested],
            test.bootstrap,
        )
        for index, train in enumerate(parts):
            scaled, scores = fits[layer][index][0](features.flatten(1)).numpy(), []
            for fitted_at in fits if train is test else [layer]:
                logs = fits[fitted_at][index][1].estimator.predict_log_proba(scaled)
                confidence, correct = top_label(logs, test.labels)
                samples = {"accuracy": bootstrap.mean(correct)}
                if fitted_at == layer:
                    samples = bootstrap.score(logs, test.labels, ranked=True)
                    predicted = pd.Series(test.protocol.classes).array.take(logs.argmax(1))
                    columns = {"train": train.name, "test": test.name, "layer": layer, "example": test.protocol.tested}
                    columns |= {"predicted": predicted, "correct": correct, "confidence": confidence}
                scores += bootstrap.rows((train.name, test.name, fitted_at, layer), samples)
            yield scores, pd.DataFrame(columns)
