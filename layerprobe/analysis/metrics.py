"""Scores of predictions, computed on the sample and on its bootstrap resamples at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csc_array
from scipy.special import stdtrit

from layerprobe.errors import InputError
from layerprobe.probes.calibration import LogProbabilities

PerExample = Float[np.ndarray, " example"]
Weights = Float[np.ndarray, "example resample"]  # how often a resample holds an example
Samples = Float[np.ndarray, " resample"]  # entry 0 is the score of the sample itself

# What an interval is clipped to, by the first word of the metric's name. The rest are shares.
_RANGES = {
    **dict.fromkeys(("nll", "entropy", "disagreement", "surprisal", "mdl", "compression", "rmse"), (0, np.inf)),
    **dict.fromkeys(("gain", "slope", "mean"), (-np.inf, np.inf)),
    **dict.fromkeys(("spearman", "selectivity"), (-1, 1)),
    "brier": (0, 2),
    "r2": (-np.inf, 1),
}
_BLOCK = 2**20  # weights handled at a time, to stay in the cache


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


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


class Bootstrap:
    """Resamples of whole groups. Whatever is scored with one instance is paired."""

    def __init__(self, groups: Int[np.ndarray, " example"], bins: Bins, resamples: int, seed: int) -> None:
        if resamples not in range(100, 100_001):
            raise InputError(f"Got resamples={resamples}. Give a whole number from 100 to 100,000.")
        names, groups = np.unique(groups, return_inverse=True)
        random, size = np.random.default_rng(seed), len(names)
        counts = np.ones((resamples + 1, size), dtype=np.uint8)
        for row in counts[1:]:
            row[:] = np.bincount(random.integers(size, size=size), minlength=size)
        step = max(16, _BLOCK // len(groups))
        self._blocks = [counts[first : first + step, groups].T.copy() for first in range(0, len(counts), step)]
        self._uniform = random.random((len(groups), 200), dtype=np.float32)
        self.bins = bins
        # Percentiles of few groups are too narrow, as a normal interval is beside Student's.
        count = len(groups) ** 2 / np.square(np.bincount(groups)).sum()
        self._widening = (count / (count - 1)) ** 0.5 * stdtrit(count - 1, 0.975) / 1.96 if count > 1 else np.nan

    def estimate(self, metric: str, samples: Samples) -> Estimate:
        """The sample's score with its 95% interval."""
        value, resampled = samples[0], samples[1:][~np.isnan(samples[1:])]
        if not len(resampled):
            return Estimate(value, np.nan, np.nan)
        low, middle, high = np.percentile(resampled, [2.5, 50, 97.5])
        # Resampling adds ECE's upward bias a second time, enough to lift the interval off the estimate.
        ends = value + self._widening * (np.array([low, high]) - (middle if metric.startswith("ece") else value))
        least, most = _RANGES.get(metric.partition("_")[0], (0, 1))
        return Estimate(value, *(ends.clip(least - most, most - least) if "_vs_" in metric else ends.clip(least, most)))

    def rows(self, keys: tuple[Any, ...], samples: Mapping[str, Samples]) -> list[tuple[Any, ...]]:
        """For a tidy table: the keys, then ``metric, value, low, high``."""
        return [(*keys, metric, *self.estimate(metric, own)) for metric, own in samples.items()]

    def joint_estimates(self, samples: Float[np.ndarray, "setting resample"]) -> list[Estimate]:
        """Intervals that all hold at once 95% of the time, from each resample's largest standardised error."""
        errors = samples[:, 1:] - samples[:, 1:].mean(1, keepdims=True)
        spreads = errors.std(1).clip(min=1e-12)
        reach = self._widening * np.percentile((np.abs(errors) / spreads[:, None]).max(0), 95) * spreads
        return list(map(Estimate, samples[:, 0], samples[:, 0] - reach, samples[:, 0] + reach, strict=True))

    def samples(self, statistic: Callable[[Weights], np.ndarray]) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # a resample may lack a class
            return np.concatenate([statistic(block.astype(float)) for block in self._blocks], axis=-1)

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

    def mean(self, values: Float[np.ndarray, "*batch example"]) -> Float[np.ndarray, "*batch resample"]:
        return self.samples(lambda weights: values @ weights / weights.sum(0))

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

    def ratio(self, sums: PerExample, counts: PerExample) -> Samples:
        """A mean over the tokens or other parts of examples, from each example's sum and count."""
        return self.samples(lambda weights: sums @ weights / (counts @ weights))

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
