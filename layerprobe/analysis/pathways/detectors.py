"""Probes that call an answer wrong: the plain one, and Mixture-of-Probes. All give log-odds."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.special import log_expit
from torch import Tensor

from layerprobe.probes.estimators import LogisticProbe, Scaling
from layerprobe.probes.penalties import fit_logistic
from layerprobe.probes.splits import Codes

Features = Float[Tensor, "sample unit"]
Flags = Bool[np.ndarray, " sample"]
LogOdds = Float[np.ndarray, " sample"]

_FEW = 5  # of a class: with less, the plain probe stands in for an expert


class Fitted(NamedTuple):
    probe: LogisticProbe
    out_of_fold: LogOdds
    converged: bool


def fit(features: Features, labels: Flags, folds: Codes | None = None) -> Fitted:
    """Standardised, at C = 1 as in Orgad et al. A tuned penalty seldom predicts the rarer verdict, so little flips."""
    scaling, folds = Scaling.of(features), np.zeros(len(labels), int) if folds is None else folds
    codes = (torch.tensor(own, dtype=torch.long, device=features.device) for own in (labels, folds))
    chosen = fit_logistic(scaling(features)[None, None], next(codes), next(codes), [1.0])
    weights, logs = chosen.weights[0].cpu().numpy(), chosen.out_of_fold[0].cpu().numpy()
    probe = LogisticProbe().with_weights(weights[:, :-1], weights[:, -1], [False, True]).unscaled(scaling)
    return Fitted(probe, logs[:, 1] - logs[:, 0], chosen.converged)


def can_fit(labels: Flags) -> bool:
    return bool(min(labels.sum(), (~labels).sum()) >= _FEW)


def mixtures(
    train: Features, wrong: Flags, anchored: Flags, test: Features, plain: LogOdds, seed: int
) -> dict[str, LogOdds]:
    """The gate, which gives the log-odds of Q-Anchored, Mixture-of-Probes, and its two ablations."""

    def predicted(rows: Flags, labels: Flags, fallback: LogOdds) -> LogOdds:
        if not can_fit(labels[rows]):
            return fallback
        return fit(train[rows], labels[rows]).probe.decision_function(test.cpu().numpy())

    def experts(groups: Flags) -> tuple[LogOdds, LogOdds]:
        return predicted(groups, wrong, plain), predicted(~groups, wrong, plain)

    chance, prior = np.random.default_rng(seed), np.log((anchored.sum() + 0.5) / ((~anchored).sum() + 0.5))
    gate, own = predicted(np.ones_like(wrong), anchored, np.full(len(test), prior)), experts(anchored)
    return {
        "gate": gate,
        "mixture": mixed(gate, *own),
        "random_gate": mixed(chance.permutation(gate), *own),
        "plain_experts": mixed(gate, *experts(chance.permutation(anchored))),
    }


def mixed(gate: LogOdds, first: LogOdds, second: LogOdds) -> LogOdds:
    """``q p1 + (1 - q) p2``, in logs, since these probes saturate."""

    def total(sign: int) -> LogOdds:
        return np.logaddexp(log_expit(gate) + log_expit(sign * first), log_expit(-gate) + log_expit(sign * second))

    return total(1) - total(-1)
