"""Fitting any kind of probe on one split: out-of-fold predictions to choose by, test predictions to report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from sklearn.base import clone
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.probes.calibration import LogProbabilities, fit_temperature, log_loss
from layerprobe.probes.estimators import (
    LinearProbe,
    LogisticProbe,
    MassMeanProbe,
    RidgeProbe,
    margins_to_log_probabilities,
    row_weights,
)
from layerprobe.probes.penalties import fit_logistic
from layerprobe.probes.solver import log_probabilities
from layerprobe.probes.splits import Codes

_NAMED = {"logistic": LogisticProbe, "mass_mean": MassMeanProbe, "ridge": RidgeProbe}
_FREE = ("Cs", "alphas", "class_weight")
_FLOOR = 1e-12  # for estimators that give a probability of exactly 0


@dataclass(frozen=True)
class Fit:
    """``loss`` and ``temperature`` come from out-of-fold predictions on the training rows alone."""

    test: np.ndarray  # log-probabilities, or a regression's values
    loss: float
    temperature: float = np.nan
    estimator: Any = None
    C: float = np.nan
    converged: bool = True


def checked_probe(probe: Any, seed: int, class_weight: Any = None) -> Any:
    estimator = _NAMED[probe]() if isinstance(probe, str) and probe in _NAMED else probe
    methods = (hasattr(estimator, method) for method in ("predict_proba", "decision_function"))
    is_classifier = not isinstance(estimator, type) and hasattr(estimator, "get_params") and any(methods)
    if not (is_classifier or isinstance(estimator, RidgeProbe)):
        raise InputError(
            f"Unknown probe {probe!r}. Give 'logistic', 'mass_mean', 'ridge', or an instance of a scikit-learn "
            "classifier with predict_proba or decision_function."
        )
    if isinstance(estimator, LogisticProbe | RidgeProbe):
        defaults = type(estimator)().get_params()
        if any(own != defaults[key] for key, own in estimator.get_params().items() if key not in _FREE):
            raise InputError("A sweep has its own folds, temperatures, device and seed. Give only Cs, or alphas.")
    if class_weight is not None and not isinstance(estimator, LogisticProbe):
        raise InputError("class_weight is for the logistic probe. A classifier of your own takes it itself.")
    unseeded = [key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None]
    estimator = clone(estimator).set_params(**dict.fromkeys(unseeded, seed))
    if isinstance(estimator, LogisticProbe):
        estimator.class_weight = _checked_weights(estimator.class_weight if class_weight is None else class_weight)
    return estimator


def _checked_weights(given: Any) -> Any:
    if isinstance(given, Mapping) and all(isinstance(own, Real) and 0 < float(own) < np.inf for own in given.values()):
        return dict(given)
    if given is not None and not (isinstance(given, str) and given == "balanced"):
        raise InputError(f"Got class_weight={given!r}. Give 'balanced', or a dict of weights above 0.")
    return given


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
        return _logistic(probe, train, test, labels, folds)
    fits = train.cpu().expand(-1, int(folds.max()) + 2, -1, -1).numpy()
    named = labels if classes is None or isinstance(probe, LinearProbe) else np.array(classes)[labels]
    members = [fit_any(probe, list(x), z, named, folds) for x, z in zip(fits, test.cpu().numpy(), strict=True)]
    inner, outer, estimators = zip(*members, strict=True)
    return averaged(np.stack(inner), np.stack(outer), labels, estimator=estimators[0])


def _logistic(probe: LogisticProbe, train: Tensor, test: Tensor, labels: Codes, folds: Codes) -> Fit:
    codes = torch.tensor(labels, device=train.device), torch.tensor(folds, device=train.device)
    counted = torch.tensor(row_weights(probe, labels))
    first = fit_logistic(train[:1], *codes, probe.Cs, counted)
    # Draws are alike, so the first one's penalty serves for all.
    parts = [first, fit_logistic(train[1:], *codes, [first.C], counted)] if len(train) > 1 else [first]
    weights = torch.cat([part.weights for part in parts])
    margins = (weights @ F.pad(test, (0, 1), value=1.0).mT).cpu().double()
    inner = torch.cat([part.out_of_fold for part in parts]).cpu().double()
    own = weights[0].cpu().numpy()
    return averaged(
        inner.numpy(),
        log_probabilities(margins).numpy(),
        labels,
        counted.numpy(),
        estimator=LogisticProbe().with_weights(own[:, :-1], own[:, -1], np.unique(labels)),
        C=first.C,
        converged=all(part.converged for part in parts),
    )


def fit_any(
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


def averaged(
    inner: Float[np.ndarray, "draw train class"],
    test: Float[np.ndarray, "draw test class"],
    labels: Codes,
    weights: np.ndarray | None = None,
    **rest: Any,
) -> Fit:
    inner, test = (np.logaddexp.reduce(draws) - np.log(len(draws)) for draws in (inner, test))
    return Fit(test, log_loss(inner, labels, weights), fit_temperature(inner, labels), **rest)
