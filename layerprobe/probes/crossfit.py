"""Fitting any kind of probe on one split: out-of-fold predictions to choose by, test predictions to report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.probes.calibration import LogProbabilities, fit_temperature, log_loss
from layerprobe.probes.estimators import (
    LinearProbe,
    LogisticProbe,
    MassMeanProbe,
    margins_to_log_probabilities,
)
from layerprobe.probes.penalties import fit_logistic
from layerprobe.probes.solver import log_probabilities
from layerprobe.probes.splits import Codes

_NAMED = {"logistic": LogisticProbe, "mass_mean": MassMeanProbe}
_WORD_CS = (0.01, 1.0, 10.0, 100.0)
_FLOOR = 1e-12  # for estimators that give a probability of exactly 0


@dataclass(frozen=True)
class Fit:
    """``loss`` and ``temperature`` come from out-of-fold predictions on the training rows alone."""

    test: LogProbabilities
    loss: float
    temperature: float
    estimator: Any = None
    C: float = np.nan
    converged: bool = True


def checked_probe(probe: Any, seed: int) -> Any:
    estimator = _NAMED[probe]() if isinstance(probe, str) and probe in _NAMED else probe
    methods = (hasattr(estimator, method) for method in ("predict_proba", "decision_function"))
    if isinstance(estimator, type) or not (hasattr(estimator, "get_params") and any(methods)):
        raise InputError(
            f"Unknown probe {probe!r}. Give 'logistic', 'mass_mean', or an instance of a scikit-learn "
            "classifier with predict_proba or decision_function."
        )
    if isinstance(estimator, LogisticProbe) and estimator.get_params() != LogisticProbe(estimator.Cs).get_params():
        raise InputError("A sweep has its own folds, temperatures, device and seed. Give LogisticProbe only Cs.")
    unseeded = [key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None]
    return clone(estimator).set_params(**dict.fromkeys(unseeded, seed))


def cross_fit(
    probe: Any,
    train: Float[Tensor, "draw #fit train unit"],
    test: Float[Tensor, "draw test unit"],
    labels: Codes,
    folds: Codes,
    classes: Sequence[Any] | None = None,
) -> Fit:
    """Fit a probe on each draw of standardised units and average their probabilities.

    Along ``fit`` are the units of each inner fold, and last those for all the training rows.
    A user's own estimator is fitted on ``classes[labels]``, so that it predicts in the user's terms.
    """
    if isinstance(probe, LogisticProbe):
        return _logistic(probe.Cs, train, test, labels, folds)
    fits = train.cpu().expand(-1, int(folds.max()) + 2, -1, -1).numpy()
    named = labels if classes is None or isinstance(probe, LinearProbe) else np.array(classes)[labels]
    members = [_any(probe, list(x), z, named, folds) for x, z in zip(fits, test.cpu().numpy(), strict=True)]
    inner, outer, estimators = zip(*members, strict=True)
    return _averaged(np.stack(inner), np.stack(outer), labels, estimator=estimators[0])


def fit_words(train: Sequence[str], test: Sequence[str], labels: Codes, folds: Codes) -> Fit:
    """What the words give away without any model: logistic regression on TF-IDF."""
    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]")
    fits = [words.fit_transform(train)] * (int(folds.max()) + 2)
    held_out = words.transform([*test, ""])[:-1]  # it refuses an empty list
    tried = {C: _any(LogisticRegression(alpha=1 / C, max_iter=1000), fits, held_out, labels, folds) for C in _WORD_CS}
    C = min(tried, key=lambda C: log_loss(tried[C][0], labels))
    return _averaged(tried[C][0][None], tried[C][1][None], labels, C=C)


def fit_majority(labels: Codes, n_test: int) -> Fit:
    prior = np.log(np.bincount(labels) / len(labels))
    return Fit(np.tile(prior, (n_test, 1)), float(-prior[labels].mean()), temperature=1.0)


def _logistic(Cs: Sequence[float], train: Tensor, test: Tensor, labels: Codes, folds: Codes) -> Fit:
    codes = torch.tensor(labels, device=train.device), torch.tensor(folds, device=train.device)
    first = fit_logistic(train[:1], *codes, Cs)
    # Draws are alike, so the first one's penalty serves for all.
    parts = [first, fit_logistic(train[1:], *codes, [first.C])] if len(train) > 1 else [first]
    weights = torch.cat([part.weights for part in parts])
    margins = (weights @ F.pad(test, (0, 1), value=1.0).mT).cpu().double()
    inner = torch.cat([part.out_of_fold for part in parts]).cpu().double()
    own = weights[0].cpu().numpy()
    return _averaged(
        inner.numpy(),
        log_probabilities(margins).numpy(),
        labels,
        estimator=LinearProbe().with_weights(own[:, :-1], own[:, -1], np.unique(labels)),
        C=first.C,
        converged=all(part.converged for part in parts),
    )


def _any(
    probe: Any, fits: list[Any], test: Any, labels: np.ndarray, folds: Codes
) -> tuple[np.ndarray, np.ndarray, Any]:
    classes = len(np.unique(labels))

    def predicted(estimator: Any, features: Any) -> LogProbabilities:
        if not features.shape[0]:
            return np.empty((0, classes))
        if isinstance(estimator, LinearProbe) or not hasattr(estimator, "predict_proba"):
            return margins_to_log_probabilities(estimator.decision_function(features))
        return np.log(np.maximum(estimator.predict_proba(features).astype(float), _FLOOR))

    inner = np.empty((len(labels), classes))
    for fold, features in enumerate(fits[:-1]):
        held = folds == fold
        inner[held] = predicted(clone(probe).fit(features[~held], labels[~held]), features[held])
    estimator = clone(probe).fit(fits[-1], labels)
    return inner, predicted(estimator, test), estimator


def _averaged(
    inner: Float[np.ndarray, "draw train class"],
    test: Float[np.ndarray, "draw test class"],
    labels: Codes,
    **rest: Any,
) -> Fit:
    inner, test = (np.logaddexp.reduce(draws) - np.log(len(draws)) for draws in (inner, test))
    return Fit(test, log_loss(inner, labels), fit_temperature(inner, labels), **rest)
