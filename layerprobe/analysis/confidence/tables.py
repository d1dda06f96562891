"""From fitted cells to the study's tidy tables."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from layerprobe.analysis.confidence.answers import Answers, Rows
from layerprobe.analysis.confidence.cells import Cell, Scores, calibrated
from layerprobe.analysis.confidence.methods import LayerProbe, Method
from layerprobe.analysis.confidence.parts import Parts
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.resampling import Samples
from layerprobe.analysis.result import SCORE_COLUMNS

COMPARED = ("ece", "auroc", "brier", "aurc")


def final(cells: Sequence[Cell]) -> list[Cell]:
    """Each method's first fit at the largest size, which is the one that is kept."""
    return list({cell.method: cell for cell in cells if not cell.repeat}.values())


def metrics(cells: Sequence[Cell], answers: Answers, parts: Parts, bootstrap: Bootstrap) -> pd.DataFrame:
    correct, ones = answers.correct[parts.test], np.ones(len(parts.test))
    shared = {"answer_accuracy": correct, "empty_rate": np.array([not answers.responses[row] for row in parts.test])}
    alike = {key: list(same) for key, same in groupby(cells, lambda cell: (cell.method, cell.size))}
    runs = {key: [_samples(cell.test, correct, bootstrap) for cell in same] for key, same in alike.items()}
    means = {key: {name: np.mean([run[name] for run in own], axis=0) for name in own[0]} for key, own in runs.items()}
    largest, rows = {method: own for (method, _), own in means.items()}, []
    for key, own in means.items():
        samples = own | {name: bootstrap.ratio(flags * 1.0, ones) for name, flags in shared.items()}
        samples |= {
            f"{m}_vs_{other}": own[m] - largest[other][m] for other in largest if other != key[0] for m in COMPARED
        }
        estimates: dict[str, Any] = {name: bootstrap.estimate(name, values) for name, values in samples.items()}
        estimates["ece_floor"] = np.mean([bootstrap.ece_floor(cell.test.confidence) for cell in alike[key]], axis=0)
        for name in COMPARED if len(runs[key]) > 1 else ():
            values = [run[name][0] for run in runs[key]]
            estimates[f"{name}_repeats"] = np.mean(values), min(values), max(values)
        rows += [(*key, name, *estimate) for name, estimate in estimates.items()]
    return pd.DataFrame(rows, columns=["method", "size", *SCORE_COLUMNS]).astype({"size": "Int64"})


def by_layer(
    methods: Sequence[Method], cells: Sequence[Cell], answers: Answers, parts: Parts, bootstrap: Bootstrap
) -> dict[str, pd.DataFrame]:
    correct, rows = answers.correct[parts.test], []
    for method, cell in zip(methods, cells, strict=True):
        for layer in range(answers.model.n_layers) if isinstance(method, LayerProbe) else ():
            weights = cell.weights | {"layer": np.array([layer])}
            scores = calibrated(method, answers, weights, parts.validation, parts.test)[2]
            samples = _samples(scores, correct, bootstrap)
            rows += [(method.name, layer, m, *bootstrap.estimate(m, samples[m])) for m in ("accuracy", *COMPARED)]
    return {"layers": pd.DataFrame(rows, columns=["method", "layer", *SCORE_COLUMNS])} if rows else {}


def frames(cells: Sequence[Cell], answers: Answers, parts: Parts) -> dict[str, pd.DataFrame]:
    def scored(rows: Rows, pairs: list[tuple[Cell, Scores]]) -> pd.DataFrame:
        tables = [
            pd.DataFrame({**_keys(cell), "question": rows, "correct": answers.correct[rows], **scores._asdict()})
            for cell, scores in pairs
        ]
        return pd.concat(tables, ignore_index=True).astype({"size": "Int64"})

    split = np.full(len(parts.quiz), "train", dtype=object)
    split[parts.validation], split[parts.test] = "validation", "test"
    questions = {"question": np.arange(len(split)), "source": parts.quiz.rows.source, "split": list(split)}
    said = {"text": answers.stems, "gold": answers.golds, "response": answers.responses, "correct": answers.correct}
    fits = [
        _keys(cell)
        | {"layer": cell.weights.get("layer", [None])[0], "temperature": cell.temperature, "seconds": cell.seconds}
        for cell in cells
    ]
    return {
        "predictions": scored(parts.test, [(cell, cell.test) for cell in cells]),
        "validation": scored(parts.validation, [(cell, cell.validation) for cell in final(cells)]),
        "answers": pd.DataFrame(questions | said),
        "fits": pd.DataFrame(fits).astype({"size": "Int64", "layer": "Int64"}),
    }


def notes(cells: Sequence[Cell], answers: Answers, parts: Parts) -> list[str]:
    count, found = len(parts.test), []
    if empty := sum(not answers.responses[row] for row in parts.test):
        found.append(
            f"{empty:,} of the {count:,} test answers are empty. If many, change the shots or the chat setting."
        )
    for cell in final(cells):
        if failed := cell.test.failed.sum():
            found.append(
                f"{cell.method} gave no readable number for {failed:,} of {count:,} answers, which count as 0.5."
            )
    return found


def _keys(cell: Cell) -> dict[str, Any]:
    return {"method": cell.method, "size": cell.size, "repeat": cell.repeat}


def _samples(scores: Scores, correct: np.ndarray, bootstrap: Bootstrap) -> dict[str, Samples]:
    confidence, ones = scores.confidence, np.ones(len(correct))
    hit = (confidence > 0.5) == correct
    return {
        "ece": bootstrap.ece(confidence, correct),
        "auroc": bootstrap.auroc(scores.log_odds, correct),
        "brier": bootstrap.ratio((confidence - correct) ** 2, ones),
        "aurc": bootstrap.aurc(scores.log_odds, correct),
        "accuracy": bootstrap.ratio(hit * 1.0, ones),
        "ece_unscaled": bootstrap.ece(scores.unscaled, correct),
        "ece_top_label": bootstrap.ece(np.maximum(confidence, 1 - confidence), hit),
        "failure_rate": bootstrap.ratio(scores.failed * 1.0, ones),
    }
