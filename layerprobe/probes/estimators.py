"""Linear probes as scikit-learn estimators."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.probes.calibration import fit_temperature
from layerprobe.probes.penalties import CS, fit_logistic
from layerprobe.probes.ridge import ALPHAS, fit_ridge
from layerprobe.probes.splits import INNER_FOLDS, Codes, inner_folds, linked_groups


class Scaling(NamedTuple):
    """Standardisation, as ``(x - mean) * factor``."""

    mean: Float[Tensor, " unit"]
    factor: Float[Tensor, " unit"]

    @classmethod
    def of(cls, features: Float[Tensor, "example unit"]) -> Self:
        mean = features.mean(0)
        deviation = (features - mean).square_().mean(0).sqrt()  # torch.std_mean is five times as slow
        # A unit that varies by rounding alone is constant. Blown up, it would tell which batch a text was in.
        rounding = 50 * torch.finfo(features.dtype).eps * torch.maximum(mean.abs(), mean.abs().median())
        return cls(mean, torch.where(deviation > rounding, 1 / deviation, 0))

    def __call__(self, features: Float[Tensor, "example unit"]) -> Float[Tensor, "example unit"]:
        return (features - self.mean).mul_(self.factor)


class Linear(BaseEstimator):
    """Predicts from ``coef_`` and ``intercept_``, which apply to the features as they were given."""

    coef_: Float[np.ndarray, "output unit"]
    intercept_: Float[np.ndarray, " output"]

    def with_weights(self, coef: np.ndarray, intercept: np.ndarray, classes: ArrayLike | None = None) -> Self:
        self.coef_, self.intercept_, self.n_features_in_ = coef.astype(float), intercept.astype(float), coef.shape[1]
        if classes is not None:
            self.classes_ = np.asarray(classes)
        return self

    def unscaled(self, scaling: Scaling) -> Self:
        """Fold the standardisation that the probe was fitted behind into its weights."""
        mean, factor = (part.cpu().double().numpy() for part in scaling)
        coef = self.coef_ * factor
        return self.with_weights(coef, self.intercept_ - coef @ mean)

    def _margins(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        margins = validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_
        return margins[:, 0] if len(self.coef_) == 1 else margins


class LinearProbe(ClassifierMixin, Linear):
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self._margins(X)

    def predict_log_proba(self, X: ArrayLike) -> Float[np.ndarray, "example class"]:
        return margins_to_log_probabilities(self.decision_function(X))

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "example class"]:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def _checked(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, Codes]:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("The labels have only one class, and a probe needs two. Add examples of another.")
        return np.asarray(X), labels


class LogisticProbe(LinearProbe):
    """Standardises, then fits L2 logistic regression with the C of least cross-validated log loss.

    After ``fit``, ``C_`` is the chosen C, and ``temperature_`` the temperature that calibrates the
    out-of-fold predictions. With ``calibrated``, predictions use that temperature.
    """

    def __init__(
        self,
        Cs: Sequence[float] = CS,
        cv: int = INNER_FOLDS,
        calibrated: bool = False,
        device: str = "cpu",
        random_state: int = 0,
        class_weight: str | Mapping[Any, float] | None = None,
    ) -> None:
        self.Cs, self.cv, self.calibrated, self.class_weight = Cs, cv, calibrated, class_weight
        self.device, self.random_state = device, random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Rows of one group, and identical rows, stay in one fold."""
        X, labels = self._checked(X, y)
        folds = _folds(X, labels, groups, self.cv, self.random_state)
        features = torch.tensor(np.ascontiguousarray(X))
        scaling = Scaling.of(features)
        chosen = fit_logistic(
            scaling(features).to(self.device, torch.float32)[None, None],
            torch.tensor(labels, device=self.device),
            torch.tensor(folds, device=self.device),
            self.Cs,
            torch.tensor(row_weights(self, self.classes_[labels])),
        )
        if not chosen.converged:
            warnings.warn("The fit did not converge. Try smaller Cs.", ConvergenceWarning, stacklevel=2)
        self.C_ = chosen.C
        self.temperature_ = fit_temperature(chosen.out_of_fold[0].cpu().double().numpy(), labels)
        weights = chosen.weights[0].cpu().numpy() / (self.temperature_ if self.calibrated else 1)
        return self.with_weights(weights[:, :-1], weights[:, -1], self.classes_).unscaled(scaling)


class MassMeanProbe(LinearProbe):
    """Classifies along the differences between class means (Marks and Tegmark 2023).

    Its probabilities, our addition, are those of Gaussians with one shared variance, which is
    measured along those differences.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        X, labels = self._checked(X, y)
        means = np.stack([X[labels == label].mean(0, dtype=float) for label in range(len(self.classes_))])
        centre = means.mean(0)
        span = np.linalg.svd(means - centre, full_matrices=False).Vh[: len(means) - 1]
        along = X @ span.T.astype(X.dtype) - (means @ span.T)[labels]
        coef = (means - centre) / max(np.mean(along**2), 1e-12)
        intercept = np.log(np.bincount(labels)) - np.sum(coef * (means + centre), axis=1) / 2
        if len(means) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        return self.with_weights(coef, intercept, self.classes_)


class RidgeProbe(RegressorMixin, Linear):
    """Standardises, then fits ridge regression with the alpha of least cross-validated squared error: ``alpha_``."""

    def __init__(self, alphas: Sequence[float] = ALPHAS, cv: int = INNER_FOLDS, random_state: int = 0) -> None:
        self.alphas, self.cv, self.random_state = alphas, cv, random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Rows of one group, and identical rows, stay in one fold."""
        rows, targets = validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True, ensure_min_samples=2)
        folds = _folds(rows, np.zeros(len(rows), dtype=int), groups, self.cv, self.random_state)
        scaling = Scaling.of(features := torch.tensor(np.ascontiguousarray(rows)))
        ridge = fit_ridge(scaling(features), torch.tensor(targets.astype(float)), torch.tensor(folds), self.alphas)
        self.alpha_ = ridge.alpha
        return self.with_weights(ridge.weights.numpy()[None], np.array([ridge.intercept])).unscaled(scaling)

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._margins(X)


def row_weights(probe: Any, labels: np.ndarray) -> Float[np.ndarray, " example"]:
    """Each row's weight in the loss."""
    return compute_sample_weight(probe.class_weight if isinstance(probe, LogisticProbe) else None, labels)


def _folds(X: np.ndarray, labels: Codes, groups: ArrayLike | None, cv: int, seed: int) -> Codes:
    check_consistent_length(X, groups)
    links: list[Any] = [[hash(row.tobytes()) for row in X]] + ([] if groups is None else [groups])
    if not (folds := inner_folds(labels, linked_groups(len(X), *links), seed, cv)).any():
        raise InputError("Cross-validation needs cv >= 2 and two or more distinct groups of rows.")
    return folds


def margins_to_log_probabilities(margins: np.ndarray) -> Float[np.ndarray, "example class"]:
    """From what a ``decision_function`` returns: one column a class, or a flat array for two classes."""
    logits = np.column_stack([np.zeros(len(margins)), margins]) if margins.ndim == 1 else margins
    return log_softmax(logits.astype(float), axis=1)
