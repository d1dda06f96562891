"""From a routing study's option scores to its metrics and predictions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import entr, logsumexp

from layerprobe.analysis.metrics import Bootstrap, Estimate, Samples, estimate, top_label
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.analysis.routing_passes import Stock
from layerprobe.data.questions import Questions
from layerprobe.gumbel import REFERENCE
from layerprobe.hooks.rerouting import GAMMAS
from layerprobe.probes.calibration import cross_scaled
from layerprobe.probes.splits import Codes, inner_folds

SCALED = "output temperature scaling"
ROUTER = "router"
_KEYS = {"variant": "str", "layer": "Int64", "temperature": "float64"}


class Cell(NamedTuple):
    variant: str
    layer: int | None
    temperature: float | None
    scores: Float[np.ndarray, "repeat sample question width+1"]


class Answers(NamedTuple):
    """What each repeat of a cell answered, with other measures of each answer by name."""

    logs: Float[np.ndarray, "repeat question outcome"]
    measures: dict[str, Float[np.ndarray, "repeat question"]]


def tables(
    cells: Sequence[Cell],
    stock: Stock,
    router_layers: Sequence[int],
    task: MultipleChoice,
    questions: Questions,
    groups: Codes,
    bootstrap: Bootstrap,
    seed: int,
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    folds = inner_folds(np.zeros_like(groups), groups, seed)
    plain, calibrated = (
        _answers(stock.scores[None, None], task),
        cross_scaled(task.over_options(stock.scores), task.answers, folds),
    )
    answers = {(REFERENCE, None, 0.0): plain, (SCALED, None, None): Answers(calibrated[None], {})}
    rivals = {
        name: _samples(own, task, bootstrap) for name, own in zip(("top_k", "scaled"), answers.values(), strict=True)
    }
    answers |= {cell[:3]: _answers(cell.scores, task) for cell in cells}  # type: ignore[misc]

    rows = [
        (*key, metric, *score)
        for key, own in answers.items()
        for metric, score in _scores(key[0], _samples(own, task, bootstrap), rivals)
    ]
    rows += _router_rows(stock, router_layers, np.array([len(choice.prompt) for choice in task.choices]), bootstrap)
    table = pd.DataFrame(rows, columns=[*_KEYS, "metric", "value", "low", "high"]).astype(_KEYS)
    k, layers = stock.overlap.shape[-1] - 1, {"layer": router_layers}
    right = [own[answer] for own, answer in zip(questions.options, questions.answers, strict=True)]
    return table, {
        "predictions": pd.concat([_predictions(key, own, task) for key, own in answers.items()], ignore_index=True),
        "questions": pd.DataFrame({"question": range(len(right)), "text": questions.stems, "answer": right}),
        "experts": _counts(stock.load, "tokens", layers | {"expert": range(stock.load.shape[1])}),
        "overlap": _counts(
            stock.overlap, "tokens", layers | {"gamma": GAMMAS, "jaccard": [m / (2 * k - m) for m in range(k + 1)]}
        ),
    }


def _answers(scores: Float[np.ndarray, "repeat sample question width+1"], task: MultipleChoice) -> Answers:
    members = task.log_probabilities(scores)
    logs, measures = logsumexp(members, axis=1) - np.log(scores.shape[1]), {}
    if task.score != "text":
        measures["letter_mass"] = task.mass(scores).mean(1)
    if scores.shape[1] > 1:  # the mutual information between the answer and the draw
        measures["disagreement"] = (entr(np.exp(logs)).sum(-1) - entr(np.exp(members)).sum(-1).mean(1)).clip(min=0)
    return Answers(logs, measures)


def _samples(
    answers: Answers, task: MultipleChoice, bootstrap: Bootstrap
) -> dict[str, Float[np.ndarray, "repeat resample"]]:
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


def _scores(
    variant: str, samples: dict[str, np.ndarray], rivals: dict[str, dict[str, np.ndarray]]
) -> Iterator[tuple[str, Estimate]]:
    for metric, values in samples.items():
        yield metric, Estimate(*values.mean(0)) if metric == "ece_floor" else estimate(metric, values.mean(0))
    for metric in ("accuracy", "ece", "nll"):
        if len(runs := samples[metric][:, 0]) > 1:
            yield f"{metric}_repeats", Estimate(runs.mean(), runs.min(), runs.max())
        for rival in {REFERENCE: [], SCALED: ["top_k"]}.get(variant, list(rivals)):
            if rival == "top_k" or metric != "accuracy":  # scaling changes no answer
                name = f"{metric}_vs_{rival}"
                yield name, estimate(name, samples[metric].mean(0) - rivals[rival][metric][0])


def _router_rows(
    stock: Stock, layers: Sequence[int], tokens: np.ndarray, bootstrap: Bootstrap
) -> Iterator[tuple[Any, ...]]:
    for index, layer in enumerate(layers):
        yield ROUTER, layer, None, "entropy", *estimate("entropy", bootstrap.ratio(stock.entropy[:, index], tokens))
        yield ROUTER, layer, None, "peak_load", stock.load[index].max() / stock.load[index].mean(), np.nan, np.nan
        for gamma, sums in zip(GAMMAS, stock.jaccard[:, index].T, strict=True):
            yield f"noise (gamma={gamma})", layer, None, "jaccard", *estimate("jaccard", bootstrap.ratio(sums, tokens))


def _predictions(key: tuple[Any, ...], answers: Answers, task: MultipleChoice) -> pd.DataFrame:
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


def _counts(counts: np.ndarray, name: str, axes: dict[str, Any]) -> pd.DataFrame:
    return pd.Series(counts.ravel(), pd.MultiIndex.from_product(axes.values(), names=axes), name=name).reset_index()
