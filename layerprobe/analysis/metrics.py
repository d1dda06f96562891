"""Scores of predictions: accuracy, calibration, ranking and regression."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from layerprobe.analysis.resampling import RESAMPLES, Estimate, PerExample, Resamples, Samples, Weights
from layerprobe.errors import InputError
from layerprobe.probes.calibration import LogProbabilities
from layerprobe.probes.splits import Codes


@dataclass(frozen=True)
class Bins:
    """Confidence bins ``(low, high]``, with 0 in the first."""

    count: int = 10
    equal_mass: bool = False

    def __post_init__(self) -> None:
        if self.count not in range(1, 1001):
            raise InputError(f"Got bins={self.count}. Give a whole number from 1 to 1,000.")

    def members(self, confidence: PerExample) -> Float[np.ndarray, "bin example"]:
        cuts = np.arange(1, self.count) / self.count
        bins = np.searchsorted(np.quantile(confidence, cuts) if self.equal_mass else cuts, confidence)
        return (bins == np.arange(self.count)[:, None]).astype(float)


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = 10, *, equal_mass: bool = False) -> float:
    """Expected calibration error: the gap between accuracy and confidence, averaged over bins by size.

    ``confidence`` holds probabilities, never logits, and ``correct`` holds 0 or 1.
    """
    confidence, correct = np.asarray(confidence, dtype=float), np.asarray(correct, dtype=float)
    if confidence.ndim != 1 or confidence.shape != correct.shape or not len(correct):
        raise InputError(f"Got shapes {confidence.shape} and {correct.shape}. Give two flat arrays of one length.")
    if not (((confidence >= 0) & (confidence <= 1)).all() and np.isin(correct, (0, 1)).all()):
        raise InputError("Confidences must lie in [0, 1] and `correct` be 0 or 1. Turn logits into probabilities.")
    return float(np.abs(Bins(bins, equal_mass).members(confidence) @ (confidence - correct)).sum() / len(correct))


class Bootstrap(Resamples):
    """Scores predictions on the sample and on all its resamples at once."""

    def __init__(self, groups: Codes, seed: int, bins: Bins | None = None, resamples: int = RESAMPLES) -> None:
        super().__init__(groups, seed, resamples)
        self.bins, self._uniform = bins or Bins(), self._chance.random((len(groups), 200), dtype=np.float32)

    def score(
        self,
        log_probabilities: LogProbabilities,
        labels: Int[np.ndarray, " example"],
        ranked: bool = False,
        rare: int = 0,
    ) -> dict[str, Samples]:
        """``ranked`` adds the scores that need each column to be the same class in every row.

        The last ``rare`` classes have one probability in all rows, so they have no part in AUROC.
        """
        probabilities, truth = (
            np.exp(log_probabilities),
            labels[:, None] == np.arange(log_probabilities.shape[1]),
        )
        confidence, correct = top_label(log_probabilities, labels)
        losses = -log_probabilities[truth], np.square(probabilities - truth).sum(1)
        gaps = self.bins.members(confidence) * (confidence - correct)
        present = truth.T[truth.any(0)] if ranked else truth.T[:0]
        terms = np.vstack([np.ones(len(labels)), correct, *losses, gaps, present * correct, present])

        sums = self.samples(lambda weights: terms @ weights)
        (size, *totals), gap_sums, by_class = np.split(sums, [4, 4 + len(gaps)])
        scores = {name: total / size for name, total in zip(("accuracy", "nll", "brier"), totals, strict=True)}
        scores["ece"] = np.abs(gap_sums).sum(0) / size
        if ranked:
            hits, counts = np.split(by_class, 2)
            scores["balanced_accuracy"] = (hits / np.maximum(counts, 1)).sum(0) / (counts > 0).sum(0)
            scores["auroc"] = self._macro_auroc(log_probabilities, truth, rare)
        return scores

    def line(self, x: Float[np.ndarray, "example #resample"], y: Float[np.ndarray, "example #resample"]) -> np.ndarray:
        """The correlation of ``y`` with ``x``, and the slope of its least-squares line. Either may vary by resample."""
        weights = np.hstack(self._blocks)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.array(_line(x, y, weights))

    def regression(self, predicted: PerExample, targets: PerExample) -> dict[str, Samples]:
        error, centred = self.mean(np.square(predicted - targets)), targets - targets.mean()
        first, second = self.mean(np.stack([centred, centred**2]))
        ties = [np.unique(own, return_inverse=True)[1] for own in (predicted, targets)]
        spearman = self.samples(lambda weights: _line(*(_ranks(own, weights) for own in ties), weights)[0])  # type: ignore[call-arg]
        with np.errstate(divide="ignore", invalid="ignore"):
            r2 = np.where(second - first**2 > 1e-12 * second, 1 - error / (second - first**2), np.nan)
        return {"r2": r2, "spearman": spearman, "rmse": np.sqrt(error)}

    def ece_floor(self, confidence: PerExample) -> Estimate:
        """The ECE of a perfectly calibrated predictor with these confidences: its mean and 95% range."""
        members = self.bins.members(confidence).astype(np.float32)
        hits = members @ (self._uniform < confidence[:, None].astype(np.float32))
        draws = np.abs(hits - (members @ confidence)[:, None]).sum(0) / len(confidence)
        return Estimate(draws.mean(), *np.percentile(draws, [2.5, 97.5]))

    def auroc(self, scores: PerExample, positive: Bool[np.ndarray, " example"]) -> Samples:
        return self.samples(_area(scores, positive))

    def ece(self, confidence: PerExample, correct: Bool[np.ndarray, " example"]) -> Samples:
        gaps = self.bins.members(confidence) * (confidence - correct)
        return self.samples(lambda weights: np.abs(gaps @ weights).sum(0) / weights.sum(0))

    def aurc(self, scores: PerExample, correct: Bool[np.ndarray, " example"]) -> Samples:
        """The area under the risk-coverage curve."""
        order, ends = _falling(scores)

        def area(weights: Weights) -> Samples:
            kept, wrong = (np.cumsum(part[order], axis=0)[ends] for part in (weights, weights * ~correct[:, None]))
            return (np.diff(kept, axis=0, prepend=0) * wrong / np.maximum(kept, 1)).sum(0) / kept[-1]

        return self.samples(area)

    def _macro_auroc(
        self, log_probabilities: LogProbabilities, truth: Bool[np.ndarray, "example class"], rare: int
    ) -> Samples:
        """One class against the rest, by log-odds, which keep their order where probabilities saturate."""
        areas = []
        for column in [1] if truth.shape[1] == 2 else np.flatnonzero(truth.any(0)[: truth.shape[1] - rare]):
            rest = np.logaddexp.reduce(np.delete(log_probabilities, column, axis=1), axis=1)
            areas.append(_area(log_probabilities[:, column] - rest, truth[:, column]))
        samples = self.samples(lambda weights: np.reshape([area(weights) for area in areas], (-1, weights.shape[1])))
        return np.ma.masked_invalid(samples).mean(0).filled(np.nan)


def top_label(
    log_probabilities: LogProbabilities, labels: Int[np.ndarray, " example"]
) -> tuple[PerExample, Bool[np.ndarray, " example"]]:
    """Each prediction's confidence, and whether it is right."""
    return np.exp(log_probabilities.max(1)).clip(max=1), log_probabilities.argmax(1) == labels


def risk_coverage(
    scores: PerExample, correct: Bool[np.ndarray, " example"]
) -> Float[np.ndarray, "threshold_coverage_risk point"]:
    """At each distinct score, the share of examples that reach it, and the share of those that are wrong."""
    order, ends = _falling(scores)
    return np.stack([scores[order][ends], (ends + 1) / len(scores), np.cumsum(~correct[order])[ends] / (ends + 1)])


def _area(scores: PerExample, positive: Bool[np.ndarray, " example"]) -> Callable[[Weights], Samples]:
    """The AUROC of each resample. Negatives are summed by their place among the positives, all that matters."""
    levels = np.unique(scores[positive])
    places = sum(np.searchsorted(levels, scores, side) for side in ("left", "right"))  # odd where it ties with a level
    places = np.where(positive, places // 2 + 2 * len(levels) + 1, places)

    def area(weights: Weights) -> Samples:
        negatives, positives = np.split(_summed(places, weights, 3 * len(levels) + 1), [2 * len(levels) + 1])
        below, tied = negatives[:-1:2], negatives[1::2]
        beaten = (below + tied).cumsum(0) - tied / 2
        return np.einsum("lr,lr->r", positives, beaten) / (positives.sum(0) * negatives.sum(0))

    return area


def _ranks(places: Int[np.ndarray, " example"], weights: Weights) -> Weights:
    """Within each resample, and for ties their mean. ``places`` numbers the distinct values in rising order."""
    counts = _summed(places, weights, places.max() + 1)
    return (counts.cumsum(0) - counts / 2)[places]


def _summed(places: Int[np.ndarray, " example"], weights: Weights, count: int) -> Float[np.ndarray, "place resample"]:
    return csc_array((np.ones(len(places)), places, np.arange(len(places) + 1)), (count, len(places))) @ weights


def _line(x: np.ndarray, y: np.ndarray, weights: Weights) -> tuple[Samples, Samples]:
    x, y = (own - np.einsum("er,er->r", own, weights) / weights.sum(0) for own in (x, y))
    weighted = weights * x
    xx, xy, yy = (np.einsum("er,er->r", *pair) for pair in ((weighted, x), (weighted, y), (weights * y, y)))
    return xy / np.sqrt(xx * yy), xy / xx


def _falling(scores: PerExample) -> tuple[Int[np.ndarray, " example"], Int[np.ndarray, " point"]]:
    """The order from the highest score down, and where in it each run of ties ends. No threshold can part those."""
    order = np.argsort(-scores)
    return order, np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
