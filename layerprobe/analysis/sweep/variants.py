"""Fitting and scoring each variant of a sweep: the probe, its controls, and sample_k."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import Tensor

from layerprobe.analysis.resampling import Estimate, Resamples
from layerprobe.analysis.sweep.rows import Rows, features_of, standardised
from layerprobe.analysis.sweep.tasks import Scored, Task
from layerprobe.gumbel import REFERENCE
from layerprobe.hooks.activations import Activations
from layerprobe.kernels import full_precision
from layerprobe.probes.controls import control_labels, fit_at, fit_word_majority, fit_words, online_bits
from layerprobe.probes.crossfit import Fit
from layerprobe.probes.estimators import Linear, LogisticProbe, Scaling
from layerprobe.probes.sample_k import SampleK, chosen_units, unit_scores
from layerprobe.probes.solver import leading_modes
from layerprobe.probes.splits import Codes, Split

NESTED = "best layer of each fold"
CONTROL_TASK, RANDOM_WEIGHTS, WORD_MAJORITY = "control task", "random weights", "word majority"


class Condition(NamedTuple):
    """One variant at one layer: a fit for each split, and the predictions and scores of them all together."""

    variant: str
    layer: int | None
    fits: list[Fit]
    scored: Scored


class LayerOutcome(NamedTuple):
    conditions: list[Condition]  # the probe comes first
    best_units: list[tuple[Float[Tensor, "fit k"], Int[Tensor, "fit k"]]]  # for each split
    projection: Float[np.ndarray, "example 2"]


@dataclass(frozen=True)
class Variants:
    rows: Rows
    task: Task
    sample_k: SampleK | None
    controls: bool
    mlp: bool
    selectivity: bool
    mdl: bool
    untrained: Activations | None
    projected: Codes
    device: torch.device
    seed: int

    def at_layer(self, layer: int) -> LayerOutcome:
        fits: dict[str, list[Fit]] = {}
        best_units: list[Any] = []
        for split in self.task.protocol.splits:
            for variant, fit in self._fits(layer, split, best_units):
                fits.setdefault(variant, []).append(fit if variant == "probe" else replace(fit, estimator=None))
        conditions = {variant: self._scored(variant, layer, fitted) for variant, fitted in fits.items()}
        probe = conditions["probe"]
        if self.selectivity:
            gap = probe.scored.headline - conditions[CONTROL_TASK].scored.headline
            probe.scored.scores["selectivity"] = self.task.bootstrap.estimate("selectivity", gap)
        if self.mdl:
            probe.scored.scores.update(self._description_length(layer, probe.fits[0].C))
        has_classes = bool(self.task.protocol.classes)  # which colour the points
        projection = _projection(self.features(layer)[self.projected].flatten(1)) if has_classes else np.empty((0, 2))
        return LayerOutcome(list(conditions.values()), best_units, projection)

    def across_layers(self, outcomes: dict[int, LayerOutcome]) -> Iterator[Condition]:
        task, splits, labels = self.task, self.task.protocol.splits, self.task.protocol.labels
        if len(splits) > 1:  # each fold's own choice of layer, which its test rows had no part in
            by_split = zip(*(outcome.conditions[0].fits for outcome in outcomes.values()), strict=True)
            yield self._scored(NESTED, None, [min(fits, key=lambda fit: fit.loss) for fits in by_split])
        if self.sample_k:
            yield self._scored(REFERENCE, None, [self._top_k_of_all(outcomes, index) for index in range(len(splits))])
        if not self.controls:
            return
        yield self._scored(task.CONSTANT, None, [task.constant(labels[s.train], len(s.test)) for s in splits])
        if self.rows.words and task.protocol.classes:
            fits = [fit_word_majority(self._types[s.train], self._types[s.test], labels[s.train]) for s in splits]
            yield self._scored(WORD_MAJORITY, None, fits)
        elif given := self.rows.words or self.rows.texts:
            texts: Any = np.array(given, dtype=object)
            weight = task.probe.class_weight if isinstance(task.probe, LogisticProbe) else None
            fits = [fit_words(texts[s.train], texts[s.test], labels[s.train], s.folds, weight) for s in splits]
            yield self._scored("words", None, fits)

    def features(self, layer: int) -> Float[Tensor, "example *unit"]:
        return features_of(self.rows.acts, layer, self.device)

    def _fits(self, layer: int, split: Split, best_units: list[Any]) -> Iterator[tuple[str, Fit]]:
        task, labels, folds = self.task, self.task.protocol.labels[split.train], split.folds
        scaling, train, test = standardised(self.features(layer), split)  # read for each split, to hold a copy less
        fit = task.fit(train[None, None], test[None], labels, folds)
        yield "probe", replace(fit, estimator=_behind(scaling, fit.estimator))
        if self.mlp:
            yield "mlp", task.mlp(train, test, labels, folds, self.seed)
        if self.sample_k:
            scores = unit_scores(train, labels, folds)
            best_units.append(tuple(part.cpu() for part in scores.topk(self.sample_k.k)))
            for variant, units in self.sample_k.variants(scores, [self.seed, layer]):
                yield variant, task.fit(*chosen_units(train, test, units), labels, folds)
        if self.controls:
            yield (
                "shuffled",
                task.fit(train[None, None], test[None], self._labels("shuffled", split)[split.train], folds),
            )
        if self.selectivity:
            random = self._labels(CONTROL_TASK, split)[split.train]
            yield CONTROL_TASK, Fit(fit_at(fit.C, train, random, test, labels.max() + 1), np.nan, 1.0, C=fit.C)
        if self.untrained is not None:
            _, train, test = standardised(features_of(self.untrained, layer, self.device), split)
            yield RANDOM_WEIGHTS, task.fit(train[None, None], test[None], labels, folds)

    def _labels(self, variant: str, split: Split) -> np.ndarray:
        protocol = self.task.protocol
        if variant == CONTROL_TASK:
            return control_labels(self._types, protocol.labels[protocol.splits[0].train], self.seed)
        return protocol.shuffled(split, self.seed) if variant == "shuffled" else protocol.labels

    def _scored(self, variant: str, layer: int | None, fits: list[Fit]) -> Condition:
        labels = np.concatenate([self._labels(variant, split)[split.test] for split in self.task.protocol.splits])
        return Condition(variant, layer, fits, self.task.scored(fits, labels))

    @cached_property
    def _types(self) -> Codes:
        return pd.factorize(pd.Series(self.rows.words))[0]

    @cached_property
    def _training_resamples(self) -> Resamples:
        protocol = self.task.protocol
        return Resamples(protocol.groups[protocol.splits[0].train], self.seed)

    def _description_length(self, layer: int, C: float) -> dict[str, Estimate]:
        protocol, split = self.task.protocol, self.task.protocol.splits[0]
        labels, groups = protocol.labels[split.train], protocol.groups[split.train]
        bits = online_bits(C, standardised(self.features(layer), split)[1], labels, groups, self.seed)
        mean = self._training_resamples.mean(bits)
        samples = {"mdl_bits": len(bits) * mean, "compression": np.log2(len(protocol.classes)) / mean}
        return {metric: self._training_resamples.estimate(metric, own) for metric, own in samples.items()}

    @full_precision()
    def _top_k_of_all(self, outcomes: dict[int, LayerOutcome], index: int) -> Fit:
        assert self.sample_k
        k, protocol = self.sample_k.k, self.task.protocol
        scores, units = (
            torch.cat(part, 1) for part in zip(*(o.best_units[index] for o in outcomes.values()), strict=True)
        )
        best, split = scores.topk(k).indices, protocol.splits[index]
        layers, units = torch.tensor(list(outcomes))[best // k], units.gather(1, best)
        pool = torch.empty(len(protocol.labels), *units.shape, device=self.device, dtype=torch.float32)
        for layer in layers.unique().tolist():
            pool[:, layers == layer] = self.features(layer).flatten(1)[:, units[layers == layer]]
        _, train, test = standardised(pool, split)
        columns = torch.arange(units.numel()).view(1, *units.shape)
        return self.task.fit(*chosen_units(train, test, columns), protocol.labels[split.train], split.folds)


def _behind(scaling: Scaling, estimator: Any) -> Any:
    """The estimator, made to take raw activations."""
    if isinstance(estimator, Linear):
        return estimator.unscaled(scaling)
    mean, factor = (part.cpu().numpy() for part in scaling)
    return make_pipeline(FunctionTransformer(_scale, kw_args={"mean": mean, "factor": factor}), estimator)


def _scale(features: Any, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return (np.asarray(features) - mean) * factor


def _projection(features: Float[Tensor, "example unit"]) -> Float[np.ndarray, "example 2"]:
    """The first two principal components of the standardised units."""
    scaled = Scaling.of(features)(features)
    modes = leading_modes(scaled[None], 24, passes=3)[1][0]
    return (scaled @ modes[[-1, -min(2, len(modes))]].T).cpu().numpy()
