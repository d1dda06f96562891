"""Intervals, from a statistic of the sample and of its bootstrap resamples."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit
from threadpoolctl import ThreadpoolController

from layerprobe.errors import InputError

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
RESAMPLES = 1000
_POOLS = ThreadpoolController().select(user_api="blas")
_BLOCK = 2**20  # weights handled at a time, to stay in the cache


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Resamples:
    """Resamples of whole groups. Whatever is scored with one instance is paired."""

    def __init__(self, groups: Int[np.ndarray, " example"], seed: int, resamples: int = RESAMPLES) -> None:
        if resamples not in range(100, 100_001):
            raise InputError(f"Got resamples={resamples}. Give a whole number from 100 to 100,000.")
        names, groups = np.unique(groups, return_inverse=True)
        self._chance, size = np.random.default_rng(seed), len(names)
        counts = np.ones((resamples + 1, size), dtype=np.uint8)
        for row in counts[1:]:
            row[:] = np.bincount(self._chance.integers(size, size=size), minlength=size)
        step = max(16, _BLOCK // len(groups))
        self._blocks = [counts[first : first + step, groups].T.copy() for first in range(0, len(counts), step)]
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
        # A resample may lack a class. numpy's threads would fight torch's for the cores.
        with np.errstate(invalid="ignore"), _POOLS.limit(limits=1):
            return np.concatenate([statistic(block.astype(float)) for block in self._blocks], axis=-1)

    def mean(self, values: Float[np.ndarray, "*batch example"]) -> Float[np.ndarray, "*batch resample"]:
        return self.samples(lambda weights: values @ weights / weights.sum(0))

    def ratio(self, sums: PerExample, counts: PerExample) -> Samples:
        """A mean over the tokens or other parts of examples, from each example's sum and count."""
        return self.samples(lambda weights: sums @ weights / (counts @ weights))
