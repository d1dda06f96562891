"""One method at one training size and seed: fitted, scaled on validation rows, and applied to held-out rows."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from layerprobe.analysis.confidence import methods, tuning
from layerprobe.analysis.confidence.answers import Answers, Rows
from layerprobe.analysis.confidence.methods import Logits, Method, Weights
from layerprobe.errors import InputError, listing
from layerprobe.probes.calibration import fit_temperature, scaled

METHODS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (vars(methods) | vars(tuning)).values()
    if isinstance(kind, type) and issubclass(kind, Method) and hasattr(kind, "name")
}
DEFAULT_METHODS = ("logits", "verbal", "zero_shot", "sampling", "probe", "layer_probe")

PerRow = Float[np.ndarray, " row"]


class Scores(NamedTuple):
    confidence: PerRow
    unscaled: PerRow
    log_odds: PerRow  # for ranking: they keep their order where probabilities saturate
    failed: Bool[np.ndarray, " row"]

    @classmethod
    def of(cls, logits: Logits, temperature: float) -> "Scores":
        failed, logits = _mended(logits)
        confidence, unscaled = (np.exp(scaled(logits, own)[:, 0]).round(15) for own in (temperature, 1))
        return cls(confidence, unscaled, logits[:, 0] - np.logaddexp.reduce(logits[:, 1:], axis=1), failed)


@dataclass(frozen=True)
class Cell:
    method: str
    size: int | None
    repeat: int
    weights: Weights
    temperature: float
    seconds: float  # of fitting alone
    validation: Scores
    test: Scores


def run_cell(method: Method, answers: Answers, train: Rows, validation: Rows, test: Rows, repeat: int) -> Cell:
    start = time.perf_counter()
    weights = method.fit(answers, train, answers.asking.seed + repeat)
    seconds = float(weights.pop("seconds", [time.perf_counter() - start])[0])  # a stored fit knows its own
    temperature, *scores = calibrated(method, answers, weights, validation, test)
    return Cell(method.name, len(train) if method.trained else None, repeat, weights, temperature, seconds, *scores)


def calibrated(
    method: Method, answers: Answers, weights: Weights, validation: Rows, test: Rows
) -> tuple[float, Scores, Scores]:
    logits = np.asarray(method.logits(answers, rows := np.concatenate([validation, test]), weights))
    if logits.ndim != 2 or len(logits) != len(rows) or logits.shape[1] < 2:
        raise InputError(f"{method.name} gave logits of shape {logits.shape}. Return self.from_confidence(...).")
    held, tested = np.split(logits, [len(validation)])
    temperature = fit_temperature(_mended(held)[1], method.outcomes(answers)[validation]) if method.scaled else 1.0
    return temperature, Scores.of(held, temperature), Scores.of(tested, temperature)


def checked_methods(given: str | Iterable[Any]) -> list[Method]:
    asked = [given] if isinstance(given, str | Method) else list(given)
    if unknown := [own for own in asked if not (isinstance(own, Method) or own in METHODS)]:
        raise InputError(f"Unknown method {listing(unknown)}. Choose from {', '.join(METHODS)}.")
    found = [own if isinstance(own, Method) else METHODS[own]() for own in asked]
    if not found or len({own.name for own in found}) < len(found):
        raise InputError(f"Got the methods [{listing(own.name for own in found)}]. Name one or more, each once.")
    return found


def _mended(logits: Logits) -> tuple[Bool[np.ndarray, " row"], Logits]:
    failed = np.isnan(logits).any(1)
    return failed, np.where(failed[:, None], 0, logits.astype(float))
