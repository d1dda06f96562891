"""Classification and regression: how each is fitted and scored. All that probes labelled rows goes through one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.base import clone, is_regressor
from torch import Tensor

from layerprobe.analysis.metrics import Bootstrap, top_label
from layerprobe.analysis.resampling import Estimate, Samples
from layerprobe.analysis.sweep.protocol import Protocol
from layerprobe.errors import InputError, listing
from layerprobe.probes.calibration import LogProbabilities, scaled
from layerprobe.probes.controls import fit_majority
from layerprobe.probes.crossfit import Fit, averaged, cross_fit
from layerprobe.probes.estimators import LogisticProbe, RidgeProbe, row_weights
from layerprobe.probes.nonlinear import fit_mlp
from layerprobe.probes.ridge import fit_ridge
from layerprobe.probes.splits import Codes

METRICS = ("accuracy", "balanced_accuracy", "auroc", "nll", "brier", "ece", "ece_scaled")


class Scored(NamedTuple):
    scores: dict[str, Estimate]
    headline: Samples
    columns: dict[str, Any]  # of predictions.csv


@dataclass(frozen=True)
class Classification:
    protocol: Protocol
    bootstrap: Bootstrap
    probe: Any

    STUDY: ClassVar[str] = "sweep"
    HEADLINE: ClassVar[str] = "accuracy"
    CONSTANT: ClassVar[str] = "majority"

    def fit(self, train: Tensor, test: Tensor, labels: Codes, folds: Codes) -> Fit:
        """Features are ``[draw, fit, example, unit]`` and ``[draw, example, unit]``, as for :func:`cross_fit`."""
        return cross_fit(self.probe, train, test, labels, folds, self.protocol.classes)

    def constant(self, labels: Codes, count: int) -> Fit:
        return fit_majority(labels, count)

    def mlp(self, train: Tensor, test: Tensor, labels: Codes, folds: Codes, seed: int) -> Fit:
        codes, weighing = torch.tensor(labels, device=train.device), row_weights(self.probe, labels)
        weights = torch.tensor(weighing).to(train)

        def losses(logits: Tensor, rows: Tensor) -> Tensor:
            return -(logits.log_softmax(-1) * F.one_hot(codes[rows], logits.shape[-1])).sum(-1) * weights[rows]

        *logits, converged = fit_mlp(train, test, codes.new_tensor(folds), labels.max() + 1, losses, seed)
        inner, outer = (own.cpu().double().log_softmax(-1).numpy()[None] for own in logits)
        return averaged(inner, outer, labels, weighing, converged=converged)

    def scored(self, fits: Sequence[Fit], labels: Codes) -> Scored:
        padded = partial(with_rare, rare=len(self.protocol.rare), rows=len(self.protocol.labels))
        raw = padded(np.concatenate([fit.test for fit in fits]))
        calibrated = padded(np.concatenate([scaled(fit.test, fit.temperature) for fit in fits]))
        samples = self.bootstrap.score(raw, labels, ranked=True, rare=len(self.protocol.rare))
        (confidence, correct), tempered = top_label(raw, labels), top_label(calibrated, labels)
        samples["ece_scaled"] = self.bootstrap.ece(*tempered)
        scores = {metric: self.bootstrap.estimate(metric, samples[metric]) for metric in METRICS}
        scores["ece_floor"] = self.bootstrap.ece_floor(confidence)
        names = pd.Series([*self.protocol.classes, *self.protocol.rare]).array
        columns = {"label": names.take(labels), "predicted": names.take(raw.argmax(1)), "correct": correct}
        columns |= {"confidence": confidence, "confidence_scaled": tempered[0]}
        columns |= {f"p_{name}": np.exp(raw[:, index]) for index, name in enumerate(self.protocol.classes)}
        return Scored(scores, samples["accuracy"], columns)

    def named(self, fits: pd.DataFrame) -> pd.DataFrame:
        """fits.csv in this task's terms."""
        return fits


@dataclass(frozen=True)
class Regression:
    protocol: Protocol
    bootstrap: Bootstrap
    probe: Any

    STUDY: ClassVar[str] = "regression"
    HEADLINE: ClassVar[str] = "r2"
    CONSTANT: ClassVar[str] = "mean"

    def fit(self, train: Tensor, test: Tensor, labels: np.ndarray, folds: Codes) -> Fit:
        ridge = fit_ridge(train[0, 0], torch.tensor(labels), torch.tensor(folds), self.probe.alphas)
        weights = ridge.weights.cpu().numpy()
        estimator = RidgeProbe().with_weights(weights[None], np.array([ridge.intercept]))
        loss = np.square(ridge.out_of_fold.cpu().numpy() - labels).mean()
        return Fit(test[0].cpu().numpy() @ weights + ridge.intercept, loss, estimator=estimator, C=1 / ridge.alpha)

    def constant(self, labels: np.ndarray, count: int) -> Fit:
        return Fit(np.full(count, labels.mean()), labels.var())

    def mlp(self, train: Tensor, test: Tensor, labels: np.ndarray, folds: Codes, seed: int) -> Fit:
        mean, spread = labels.mean(), labels.std() or 1
        targets, own = (
            torch.tensor((labels - mean) / spread).float().to(train),
            torch.tensor(folds, device=train.device),
        )
        *found, converged = fit_mlp(train, test, own, 1, lambda out, rows: (out[..., 0] - targets[rows]) ** 2, seed)
        inner, outer = (mean + spread * part[:, 0].cpu().double().numpy() for part in found)
        return Fit(outer, np.square(inner - labels).mean(), converged=converged)

    def scored(self, fits: Sequence[Fit], labels: np.ndarray) -> Scored:
        predicted = np.concatenate([fit.test for fit in fits])
        samples = self.bootstrap.regression(predicted, labels)
        scores = {metric: self.bootstrap.estimate(metric, own) for metric, own in samples.items()}
        return Scored(scores, samples["r2"], {"label": labels, "predicted": predicted})

    def named(self, fits: pd.DataFrame) -> pd.DataFrame:
        names = {"C": "alpha", "inner_nll": "inner_mse"}
        return fits.assign(C=1 / fits.C).drop(columns="temperature").rename(columns=names)


Task = Classification | Regression


def task_for(protocol: Protocol, bootstrap: Bootstrap, probe: Any) -> Task:
    if is_regressor(probe):
        return Regression(protocol, bootstrap, probe)
    if isinstance(probe, LogisticProbe) and isinstance(weights := probe.class_weight, Mapping):
        if unknown := weights.keys() - {*protocol.classes, *protocol.rare}:
            raise InputError(f"Got a weight for {listing(unknown)}. The classes are {listing(protocol.classes)}.")
        by_code = {code: weights.get(name, 1) for code, name in enumerate(protocol.classes)}
        probe = clone(probe).set_params(class_weight=by_code)
    return Classification(protocol, bootstrap, probe)


def with_rare(logs: LogProbabilities, rare: int, rows: int) -> LogProbabilities:
    """A class too rare to fit is never predicted. It gets the probability of one row in all, for a finite loss."""
    if not rare:
        return logs
    share = min(1 / rows, 1 / (logs.shape[1] + 1) / rare)
    return np.hstack([logs + np.log1p(-rare * share), np.full((len(logs), rare), np.log(share))])
