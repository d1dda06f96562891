"""From a routing study's option scores to its metrics and predictions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import entr, logsumexp

from layerprobe.analysis.metrics import Bootstrap, top_label
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.analysis.resampling import Estimate, Samples
from layerprobe.analysis.result import SCORE_COLUMNS
from layerprobe.analysis.routing.passes import Stock
from layerprobe.data.questions import Questions
from layerprobe.gumbel import REFERENCE
from layerprobe.hooks.rerouting import GAMMAS
from layerprobe.probes.calibration import cross_scaled
from layerprobe.probes.splits import Codes

SCALED = "output temperature scaling"
ROUTER = "router"

Key = tuple[str, int | None, float | None]
Cell = tuple[Key, Float[np.ndarray, "repeat sample question width+1"]]
Resampled = dict[str, Float[np.ndarray, "repeat resample"]]  # by metric
Row = tuple[Key, str, Estimate]

_KEYS = {"variant": "str", "layer": "Int64", "temperature": "float64"}
_STOCK: Key = REFERENCE, None, 0.0
_SCALED: Key = SCALED, None, None
# Not NLL against scaling: the resamples leave out the error of the fitted temperature, which NLL feels.
_COMPARISONS = {
    "accuracy_vs_top_k": ("accuracy", _STOCK),
    "ece_vs_top_k": ("ece", _STOCK),
    "nll_vs_top_k": ("nll", _STOCK),
    "ece_vs_scaled": ("ece", _SCALED),
}


class Answers(NamedTuple):
    """What each repeat of a cell answered, with other measures of each answer by name."""

    logs: Float[np.ndarray, "repeat question outcome"]
    measures: dict[str, Float[np.ndarray, "repeat question"]]


def answers_of(cells: Sequence[Cell], stock: Stock, task: MultipleChoice, folds: Codes) -> dict[Key, Answers]:
    answers = {_STOCK: _answers(stock.scores[None, None], task)}
    if task.score != "vocabulary":  # scaling that would need every token's logit
        answers[_SCALED] = Answers(cross_scaled(answers[_STOCK].logs[0], task.answers, folds)[None], {})
    return answers | {key: _answers(scores, task) for key, scores in cells}


def metrics_table(
    answers: dict[Key, Answers], stock: Stock, task: MultipleChoice, bootstrap: Bootstrap
) -> pd.DataFrame:
    samples = {key: _samples(own, task, bootstrap) for key, own in answers.items()}
    tokens = np.array([len(choice.prompt) for choice in task.choices])
    rows = [*_scores(samples, bootstrap), *_differences(samples, bootstrap), *_routers(stock, tokens, bootstrap)]
    flat = [(*key, metric, *score) for key, metric, score in rows]
    return pd.DataFrame(flat, columns=[*_KEYS, *SCORE_COLUMNS]).astype(_KEYS)


def frames(
    answers: dict[Key, Answers], stock: Stock, task: MultipleChoice, questions: Questions
) -> dict[str, pd.DataFrame]:
    k, layers = stock.overlap.shape[-1] - 1, {"layer": stock.layers}
    similarities = [common / (2 * k - common) for common in range(k + 1)]
    asked = {"question": range(len(questions)), "source": questions.table.numbers, "text": questions.stems}
    asked["answer"] = [own[answer] for own, answer in zip(questions.options, questions.answers, strict=True)]
    return {
        "predictions": pd.concat([_predictions(key, own, task) for key, own in answers.items()], ignore_index=True),
        "questions": pd.DataFrame(asked),
        "experts": _token_counts(stock.load, layers | {"expert": range(stock.load.shape[1])}),
        "overlap": _token_counts(stock.overlap, layers | {"gamma": GAMMAS, "jaccard": similarities}),
    }


def _answers(scores: Float[np.ndarray, "repeat sample question width+1"], task: MultipleChoice) -> Answers:
    members = task.log_probabilities(scores)
    logs, measures = logsumexp(members, axis=1) - np.log(scores.shape[1]), {}
    if task.score != "text":
        measures["letter_mass"] = task.mass(scores).mean(1)
    if scores.shape[1] > 1:  # the mutual information between the answer and the draw
        measures["disagreement"] = (entr(np.exp(logs)).sum(-1) - entr(np.exp(members)).sum(-1).mean(1)).clip(min=0)
    return Answers(logs, measures)


def _samples(answers: Answers, task: MultipleChoice, bootstrap: Bootstrap) -> Resampled:
    def of_repeat(repeat: int) -> dict[str, Samples]:
        logs, measures = answers.logs[repeat], {name: values[repeat] for name, values in answers.measures.items()}
        confidence, correct = top_label(logs, task.answers)
        samples = bootstrap.score(logs, task.answers) | {"auroc": bootstrap.auroc(confidence, correct)}
        samples |= {name: bootstrap.ratio(values, np.ones(len(values))) for name, values in measures.items()}
        if "disagreement" in measures:
            samples["auroc_disagreement"] = bootstrap.auroc(-measures["disagreement"], correct)
        if task.score == "vocabulary":  # it would need every token's probability
            del samples["brier"]
        return samples | {"ece_floor": np.array(bootstrap.ece_floor(confidence))}

    repeats = list(map(of_repeat, range(len(answers.logs))))
    return {metric: np.stack([samples[metric] for samples in repeats]) for metric in repeats[0]}


def _scores(samples: dict[Key, Resampled], bootstrap: Bootstrap) -> Iterator[Row]:
    for key, own in samples.items():
        for metric, values in own.items():
            mean = values.mean(0)
            yield key, metric, Estimate(*mean) if metric == "ece_floor" else bootstrap.estimate(metric, mean)
            if len(values) > 1 and metric in ("accuracy", "ece", "nll"):
                yield key, f"{metric}_repeats", Estimate(mean[0], values[:, 0].min(), values[:, 0].max())


def _differences(samples: dict[Key, Resampled], bootstrap: Bootstrap) -> Iterator[Row]:
    for name, (metric, rival) in _COMPARISONS.items():
        if rival not in samples:
            continue
        gaps = {key: own[metric].mean(0) - samples[rival][metric][0] for key, own in samples.items()}
        yield from (
            (key, name, bootstrap.estimate(name, gap)) for key, gap in gaps.items() if key not in (_STOCK, rival)
        )
        # The settings share their questions and their rival, so false alarms come in clumps.
        if sampled := [key for key in gaps if key[0].startswith("sample_k")]:
            joint = bootstrap.joint_estimates(np.stack([gaps[key] for key in sampled]))
            yield from ((key, f"{name}_joint", score) for key, score in zip(sampled, joint, strict=True))


def _routers(stock: Stock, tokens: np.ndarray, bootstrap: Bootstrap) -> Iterator[Row]:
    def per_token(variant: str, layer: int, metric: str, sums: np.ndarray) -> Row:
        return (variant, layer, None), metric, bootstrap.estimate(metric, bootstrap.ratio(sums, tokens))

    for index, (layer, load) in enumerate(zip(stock.layers, stock.load, strict=True)):
        yield per_token(ROUTER, layer, "entropy", stock.entropy[:, index])
        yield (ROUTER, layer, None), "peak_load", Estimate(load.max() / load.mean(), np.nan, np.nan)
        for gamma, sums in zip(GAMMAS, stock.jaccard[:, index].T, strict=True):
            yield per_token(f"noise (gamma={gamma})", layer, "jaccard", sums)


def _predictions(key: Key, answers: Answers, task: MultipleChoice) -> pd.DataFrame:
    repeats, count, _ = answers.logs.shape
    logs, labels = answers.logs.reshape(repeats * count, -1), np.tile(task.answers, repeats)
    confidence, correct = top_label(logs, labels)
    columns = dict(zip(_KEYS, key, strict=True)) | {
        "repeat": np.repeat(np.arange(repeats), count),
        "question": np.tile(np.arange(count), repeats),
        "label": labels,
        "predicted": np.where(logs.argmax(1) < task.width, logs.argmax(1), -1),
        "correct": correct,
        "confidence": confidence,
    }
    columns |= {f"p_{option}": np.exp(logs[:, option]) for option in range(task.width)}
    return pd.DataFrame(columns | {name: values.ravel() for name, values in answers.measures.items()}).astype(_KEYS)


def _token_counts(counts: np.ndarray, axes: dict[str, Any]) -> pd.DataFrame:
    return pd.Series(counts.ravel(), pd.MultiIndex.from_product(axes.values(), names=axes), name="tokens").reset_index()
