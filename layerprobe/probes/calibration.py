"""Temperature scaling (Guo et al. 2017)."""

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize_scalar

LogProbabilities = Float[np.ndarray, "example class"]


def log_loss(
    log_probabilities: LogProbabilities, labels: Int[np.ndarray, " example"], weights: np.ndarray | None = None
) -> float:
    return float(-np.average(log_probabilities[np.arange(len(labels)), labels], weights=weights))


def scaled(logits: Float[np.ndarray, "example class"], temperature: float | np.ndarray) -> LogProbabilities:
    shifted = (logits - logits.max(1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def fit_temperature(logits: Float[np.ndarray, "example class"], labels: Int[np.ndarray, " example"]) -> float:
    """The temperature between e^-5 and e^5 of least log loss. Give it rows that were held out."""
    if (logits.argmax(1) == labels).all():  # the loss then falls all the way to a certainty that nothing supports
        return 1.0
    logits = np.asfortranarray(logits)  # sums over a few classes are far faster across columns
    found = minimize_scalar(lambda t: log_loss(scaled(logits, np.exp(t)), labels), bounds=(-5, 5))
    return float(np.exp(found.x))


def cross_scaled(
    logits: Float[np.ndarray, "example class"], labels: Int[np.ndarray, " example"], folds: Int[np.ndarray, " example"]
) -> LogProbabilities:
    """Each fold scaled by the temperature fitted on the others, so that no row's label shapes its own score."""
    temperatures = np.array(
        [fit_temperature(logits[folds != fold], labels[folds != fold]) for fold in range(folds.max() + 1)]
    )
    return scaled(logits, temperatures[folds, None])
