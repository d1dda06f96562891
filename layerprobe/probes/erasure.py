"""LEACE (Belrose et al. 2023): the least change to states after which all classes have the same mean."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import orth, solve
from sklearn.covariance import ledoit_wolf

from layerprobe.probes.splits import Codes


class Eraser(NamedTuple):
    """Erasing is ``x - (x - centre) @ reader.T @ direction``."""

    direction: Float[np.ndarray, "rank unit"]
    reader: Float[np.ndarray, "rank unit"]
    centre: Float[np.ndarray, " unit"]


def class_means(states: Float[np.ndarray, "example unit"], labels: Codes) -> Float[np.ndarray, "class unit"]:
    return np.stack([states[labels == label].mean(0, dtype=float) for label in range(labels.max() + 1)])


def fit_eraser(states: Float[np.ndarray, "example unit"], labels: Codes) -> Eraser:
    """The covariance is shrunk, or with fewer rows than units the change would be least on these rows alone."""
    centre, spread = states.mean(0, dtype=float), states.std(0, dtype=float)
    spread = np.where(spread > 0, spread, 1)
    standardised = (states - centre) / spread
    covariance, means = ledoit_wolf(standardised, assume_centered=True)[0], class_means(standardised, labels)
    span = orth((means[1:] - means[0]).T, 1e-6)
    pulled = solve(covariance + 1e-6 * np.eye(len(centre)), span, assume_a="pos")
    direction, reader = np.zeros((2, len(means) - 1, len(centre)))  # rows stay zero where class means coincide
    direction[: span.shape[1]], reader[: span.shape[1]] = span.T, np.linalg.solve(span.T @ pulled, pulled.T)
    return Eraser(direction * spread, reader / spread, centre)
