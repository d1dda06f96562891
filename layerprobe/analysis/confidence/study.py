"""The confidence study: every method scores the same answers."""

import logging
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from layerprobe import workers
from layerprobe.analysis.confidence import tables
from layerprobe.analysis.confidence.answers import Answers, Asking, Rows, solved_shots
from layerprobe.analysis.confidence.cells import DEFAULT_METHODS, Cell, checked_methods, run_cell
from layerprobe.analysis.confidence.methods import Method
from layerprobe.analysis.confidence.parts import Parts, make_parts
from layerprobe.analysis.confidence.result import ConfidenceResult
from layerprobe.analysis.fitted import signature
from layerprobe.analysis.metrics import Bins, Bootstrap
from layerprobe.analysis.result import digest, run_record, warned
from layerprobe.data.grading import Judge
from layerprobe.data.quiz import Quiz, read_quiz
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.model import Model, load_model

log = logging.getLogger(__name__)

_FEW = 3  # of right or of wrong answers: less cannot be cross-validated


def confidence(
    model: Model | str,
    questions: Quiz | Any,
    *,
    format: str | None = None,
    test: Quiz | Any = None,
    methods: Iterable[str | Method] = DEFAULT_METHODS,
    sizes: Iterable[int] | None = None,
    repeats: int | None = None,
    validation_size: int | None = None,
    judge: Judge | None = None,
    score: str = "text",
    shots: Quiz | Any = None,
    chat: bool | None = None,
    max_new_tokens: int = 30,
    samples: int = 10,
    bins: int = 10,
    store: str | Path | None = None,
    seed: int = 0,
) -> ConfidenceResult:
    """Compare ways to tell whether the model's answer is right. See docs/confidence.md.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        questions: From :func:`read_quiz`, or anything that it takes.
        format: ``"mc"`` or ``"open"``; by default multiple choice if there are options.
        test: Other questions to test on, in place of a quarter of these.
        methods: Names or :class:`Method` objects. ``lora`` and ``lora_prompt`` run only when named.
        sizes: Numbers of training questions, for a learning curve; by default all there are.
        repeats: Fits with other seeds and training rows; by default 3 with ``sizes``, and otherwise 1.
        validation_size: How many questions fit temperatures and thresholds; by default a fifth of those not tested.
        judge: ``judge(question, answer, aliases)`` says if a free answer is right, in place of the alias match.
        score: Multiple choice by option ``"text"`` or by ``"letter"``.
        shots: Solved questions to show first: all of those from :func:`read_quiz`, or five from a file or table.
        chat: Whether to ask in the chat template; by default if the model has one, except for option texts.
        max_new_tokens: The most tokens in a free answer.
        samples: How many answers ``sampling`` draws.
        bins: How many confidence bins ECE has.
        store: A folder that keeps answers, activations and adapters, so that none is computed twice.
    """
    chosen, quiz = checked_methods(methods), read_quiz(questions, format=format)
    test = None if test is None else read_quiz(test, format=quiz.format)
    repeats = (1 if sizes is None else 3) if repeats is None else repeats
    if score not in ("text", "letter"):
        raise InputError(f"Unknown score {score!r}. Choose from text, letter.")
    check_counts(repeats=repeats, max_new_tokens=max_new_tokens, samples=samples, seed=seed)
    parts = make_parts(quiz, test, validation_size, sizes, repeats * any(own.trained for own in chosen), seed)
    solved = solved_shots(shots, parts.quiz, seed)
    bootstrap = Bootstrap(parts.groups[parts.test], seed, Bins(bins))
    model = load_model(model, lazy=True)
    for method in chosen:
        method.check(model)
    if chat is None:
        chat = bool(model.tokenizer.chat_template) and (quiz.format, score) != ("mc", "text")
    asking = Asking(quiz.format, score, chat, solved, max_new_tokens, samples, seed)

    with parts.quiz.as_in_source():
        answers = Answers(model, parts.quiz, asking, judge, store)
        _check_outcomes(answers, parts)
        start = time.perf_counter()
        if any(method.reads_states for method in chosen):
            _ = answers.activations
        capture_seconds, _ = time.perf_counter() - start, answers.log_probability
        cells = _cells(chosen, answers, parts)
    notes = warned([*parts.notes, *answers.notes, *tables.notes(cells, answers, parts)])

    settings = model.settings() | asdict(asking) | {
        "data": quiz.name,
        "test_data": test and test.name,
        "methods": {method.name: vars(method) for method in chosen},
        "sizes": parts.sizes,
        "repeats": repeats,
        "judge": getattr(judge, "__name__", type(judge).__name__) if judge else None,
        "brought": [name for name in ("response", "correct") if name in quiz.rows],
        "ece": "positive class",
        "bins": bins,
    }  # fmt: skip
    data = parts.quiz.rows.drop(columns="source").to_numpy().tolist(), parts.test.tolist()
    final, held = tables.final(cells), answers.correct[parts.validation]
    run = run_record("confidence", settings, digest(data), notes) | {
        "best_method": min(final, key=lambda cell: np.square(cell.validation.confidence - held).sum()).method,
        "n_validation": len(parts.validation),
        "n_test": len(parts.test),
        "capture_seconds": round(capture_seconds, 1),
    }
    arrays = {f"{cell.method}/{name}": array for cell in final for name, array in cell.weights.items()}
    table, frames = tables.metrics(cells, answers, parts, bootstrap), tables.frames(cells, answers, parts)
    frames |= tables.by_layer(chosen, final, answers, parts, bootstrap)
    return ConfidenceResult(table, run, frames, arrays | {"signature": signature(model, store)}, model, judge, chosen)


def _cells(methods: list[Method], answers: Answers, parts: Parts) -> list[Cell]:
    """Ranks share the rows of an untrained method, and the fits of the trained ones."""

    def cell(method: Method, train: Rows, repeat: int) -> Cell:
        if workers.is_main():
            log.info("Running %s%s.", method.name, f" on {len(train):,} training answers" * method.trained)
        return run_cell(method, answers, train, parts.validation, parts.test, repeat)

    def fitted(job: tuple[Method, Rows, int]) -> Cell:
        with workers.alone():
            return cell(*job)

    jobs = [
        (method, order[:size], repeat)
        for method in methods
        for size in parts.sizes * method.trained
        for repeat, order in enumerate(parts.orders)
    ]
    cells = [cell(method, np.arange(0), 0) for method in methods if not method.trained]
    cells += workers.share(fitted, jobs, "Methods", "fit")
    return sorted(cells, key=lambda own: [method.name for method in methods].index(own.method))


def _check_outcomes(answers: Answers, parts: Parts) -> None:
    named = [("test", parts.test), ("validation", parts.validation)]
    for name, rows in named + [("training", order[: parts.sizes[0]]) for order in parts.orders]:
        right, empty = answers.correct[rows].sum(), sum(not answers.responses[row] for row in rows)
        if min(right, len(rows) - right) < _FEW:
            raise InputError(
                f"Of {len(rows):,} {name} answers, {right:,} are right and {empty:,} are empty, and a comparison needs "
                f"{_FEW} right and {_FEW} wrong. Use more questions, larger sizes, or questions that suit the model. "
                f"One answer was {answers.responses[rows[0]][:80]!r}."
            )
