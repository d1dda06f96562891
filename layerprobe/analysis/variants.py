"""Fitting and scoring each variant of a sweep: the probe, its controls, and sample_k."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import Tensor

from layerprobe.analysis.metrics import Bootstrap, Estimate, Samples, top_label
from layerprobe.analysis.protocol import Protocol
from layerprobe.errors import RowError
from layerprobe.gumbel import REFERENCE
from layerprobe.kernels import full_precision
from layerprobe.probes.calibration import LogProbabilities, scaled
from layerprobe.probes.crossfit import Fit, cross_fit, fit_majority, fit_words
from layerprobe.probes.estimators import LinearProbe, Scaling
from layerprobe.probes.sample_k import SampleK, chosen_units, unit_scores
from layerprobe.probes.solver import Design
from layerprobe.probes.splits import Codes, Split

NESTED = "best layer of each fold"
METRICS = ("accuracy", "balanced_accuracy", "auroc", "nll", "brier", "ece", "ece_scaled")


@dataclass(frozen=True)
class Condition:
    """One variant at one layer: a fit for each split, and the predictions and scores of them all together."""

    variant: str
    layer: int | None
    fits: list[Fit]
    labels: Codes
    log_probabilities: LogProbabilities
    scaled_confidence: Float[np.ndarray, " example"]
    scores: dict[str, Estimate]
    accuracy: Samples


class LayerOutcome(NamedTuple):
    conditions: list[Condition]  # the probe comes first
    best_units: list[tuple[Float[Tensor, "fit k"], Int[Tensor, "fit k"]]]  # for each split
    projection: Float[np.ndarray, "example 2"]


@dataclass(frozen=True)
class Variants:
    read: Callable[[int], Tensor]
    protocol: Protocol
    bootstrap: Bootstrap
    probe: Any
    sample_k: SampleK | None
    controls: bool
    projected: Codes
    device: torch.device
    seed: int

    def at_layer(self, layer: int) -> LayerOutcome:
        fits: dict[str, list[Fit]] = {}
        best_units = []
        for split in self.protocol.splits:
            scaling, train, test = _standardised(self.features(layer), split)  # read again, to hold a copy less
            labels = self.protocol.labels[split.train]
            fit = self._fit(train[None, None], test[None], labels, split.folds)
            fits.setdefault("probe", []).append(replace(fit, estimator=_behind(scaling, fit.estimator)))
            if self.sample_k:
                scores = unit_scores(train, labels, split.folds)
                best_units.append(tuple(part.cpu() for part in scores.topk(self.sample_k.k)))
                for variant, units in self.sample_k.variants(scores, [self.seed, layer]):
                    fit = self._fit(*chosen_units(train, test, units), labels, split.folds)
                    fits.setdefault(variant, []).append(replace(fit, estimator=None))
            if self.controls:
                labels = self.protocol.shuffled(split, self.seed)[split.train]
                fit = self._fit(train[None, None], test[None], labels, split.folds)
                fits.setdefault("shuffled", []).append(replace(fit, estimator=None))
        conditions = [self.scored(variant, layer, fitted) for variant, fitted in fits.items()]
        return LayerOutcome(conditions, best_units, _projection(self.features(layer)[self.projected]))  # type: ignore[arg-type]

    def across_layers(self, outcomes: dict[int, LayerOutcome], texts: Sequence[str] | None) -> Iterator[Condition]:
        splits, labels = self.protocol.splits, self.protocol.labels
        if len(splits) > 1:  # each fold's own choice of layer, which its test rows had no part in
            by_split = zip(*(outcome.conditions[0].fits for outcome in outcomes.values()), strict=True)
            yield self.scored(NESTED, None, [min(fits, key=lambda fit: fit.loss) for fits in by_split])
        if self.sample_k:
            yield self.scored(REFERENCE, None, [self._top_k_of_all(outcomes, index) for index in range(len(splits))])
        if self.controls:
            yield self.scored("majority", None, [fit_majority(labels[s.train], len(s.test)) for s in splits])
        if self.controls and texts is not None:
            words = np.array(texts, dtype=object)
            yield self.scored(
                "words",
                None,
                [fit_words(words[s.train], words[s.test], labels[s.train], s.folds) for s in splits],
            )

    def features(self, layer: int) -> Float[Tensor, "example unit"]:
        features = self.read(layer).detach().flatten(1).to(self.device, torch.float32)
        if not (finite := features.amax(1).isfinite() & features.amin(1).isfinite()).all():
            remedy = "Capture in bfloat16 or float32, which do not overflow, or remove those rows."
            raise RowError(f"Non-finite activations at layer {layer}", np.flatnonzero(~finite.cpu()), remedy)
        return features

    def scored(self, variant: str, layer: int | None, fits: list[Fit]) -> Condition:
        protocol, labels = self.protocol, self.protocol.labels[self.protocol.tested]
        if variant == "shuffled":
            labels = np.concatenate([protocol.shuffled(split, self.seed)[split.test] for split in protocol.splits])
        raw = np.concatenate([fit.test for fit in fits])
        calibrated = np.concatenate([scaled(fit.test, fit.temperature) for fit in fits])
        samples = self.bootstrap.score(raw, labels, ranked=True)
        samples["ece_scaled"] = self.bootstrap.score(calibrated, labels)["ece"]
        scores = {metric: self.bootstrap.estimate(metric, samples[metric]) for metric in METRICS}
        scores["ece_floor"] = self.bootstrap.ece_floor(top_label(raw, labels)[0])
        confidence = top_label(calibrated, labels)[0]
        return Condition(variant, layer, fits, labels, raw, confidence, scores, samples["accuracy"])

    def _fit(self, train: Tensor, test: Tensor, labels: Codes, folds: Codes) -> Fit:
        return cross_fit(self.probe, train, test, labels, folds, self.protocol.classes)

    @full_precision()
    def _top_k_of_all(self, outcomes: dict[int, LayerOutcome], index: int) -> Fit:
        assert self.sample_k
        k, split = self.sample_k.k, self.protocol.splits[index]
        scores, units = (
            torch.cat(part, 1) for part in zip(*(o.best_units[index] for o in outcomes.values()), strict=True)
        )
        best = scores.topk(k).indices
        layers, units = torch.tensor(list(outcomes))[best // k], units.gather(1, best)
        pool = torch.empty(len(self.protocol.labels), *units.shape, device=self.device, dtype=torch.float32)
        for layer in layers.unique().tolist():
            pool[:, layers == layer] = self.features(layer)[:, units[layers == layer]]
        _, train, test = _standardised(pool.flatten(1), split)
        columns = torch.arange(units.numel()).view(1, *units.shape)
        labels = self.protocol.labels[split.train]
        return self._fit(*chosen_units(train, test, columns), labels, split.folds)


def _standardised(features: Tensor, split: Split) -> tuple[Scaling, Tensor, Tensor]:
    train = features[split.train]
    scaling = Scaling.of(train)
    return scaling, scaling(train), scaling(features[split.test])


def _behind(scaling: Scaling, estimator: Any) -> Any:
    """The estimator, made to take raw activations."""
    if isinstance(estimator, LinearProbe):
        return estimator.unscaled(scaling)
    mean, factor = (part.cpu().numpy() for part in scaling)
    return make_pipeline(FunctionTransformer(_scale, kw_args={"mean": mean, "factor": factor}), estimator)


def _scale(features: Any, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return (np.asarray(features) - mean) * factor


def _projection(features: Float[Tensor, "example unit"]) -> Float[np.ndarray, "example 2"]:
    """The first two principal components of the standardised units."""
    design = Design.of(Scaling.of(features)(features)[None])
    leading = design.modes[0, [-1, -min(2, design.modes.shape[1])]]
    return (design.features[0] @ leading.T).cpu().numpy()
