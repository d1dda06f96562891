"""The pathways study: does the signal that an answer is wrong come from the question, or from the answer alone?"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from layerprobe import workers
from layerprobe.analysis.confidence.answers import Answers, Asking, solved_shots
from layerprobe.analysis.confidence.parts import MAX_QUESTIONS
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.pathways.result import PathwaysResult
from layerprobe.analysis.pathways.samples import exact_answer, make_samples
from layerprobe.analysis.pathways.tables import GROUPS, Tables
from layerprobe.analysis.pathways.tracing import Tracer
from layerprobe.analysis.result import digest, run_record, stacked, warned
from layerprobe.data.grading import Judge, words
from layerprobe.data.marking import Marked, mark_questions
from layerprobe.data.quiz import Quiz
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.sites import checked_sites
from layerprobe.probes.splits import Codes, inner_folds, linked_groups, partition

log = logging.getLogger(__name__)

MIN_OF_EACH = 50  # right and wrong training answers


class _TooFew(InputError):
    """One data set cannot be studied. Others may still be."""


def pathways(
    model: Model | str,
    questions: Any,
    *,
    subject: str | None = None,
    property: str | None = None,
    template: str | Iterable[str] | None = None,
    site: str = "mlp_out",
    layers: int | Iterable[int] | None = None,
    draws: int = 5,
    zero_pattern: bool = False,
    judge: Judge | None = None,
    shots: Quiz | Any = None,
    chat: bool | None = None,
    max_new_tokens: int = 30,
    store: str | Path | None = None,
    seed: int = 0,
) -> PathwaysResult:
    """Sort answers into Q-Anchored and A-Anchored by knockout, and patch their questions. See docs/pathways.md.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        questions: From :func:`read_quiz` or :func:`mark_questions`, a file or a table; or several in a dict, by name.
        subject: The column of each question's subject, if it is not called ``subject`` or ``subj``.
        property: The column of what is asked about it, if it is not called ``property`` or ``prop``.
        template: One or more forms of the questions, such as ``"Who wrote {subject}?"``.
        site: What the probe reads, at the last token of the exact answer.
        layers: Where probes are fitted; by default everywhere.
        draws: How many donors, and random knockouts, each sample gets.
        zero_pattern: Knock out by zeroing attention weights, not by masking before the softmax.
        judge: ``judge(question, answer, aliases)`` says if an answer is right, in place of the alias match.
        shots: Solved questions to show first, as in :func:`confidence`.
        chat: Whether to ask in the chat template; by default if the model has one.
        max_new_tokens: The most tokens in an answer.
        store: A folder that keeps answers and activations, so that none is computed twice.
    """
    check_counts(draws=draws, max_new_tokens=max_new_tokens, seed=seed)
    if checked_sites([site]) == ("ln_final",):
        raise InputError("The site ln_final has no layers to compare. Use resid_post with layers=-1.")
    sets = _data_sets(questions, {"subject": subject, "property": property, "template": template})
    solved = {name: solved_shots(shots, own.quiz, seed) for name, own in sets.items()}
    model = load_model(model, lazy=True)
    tracer = Tracer(model, site, model.checked_layers(layers), zero_pattern, draws, store, seed)
    chat = bool(model.tokenizer.chat_template) if chat is None else chat

    frames, notes = {}, []
    for name, marked in sets.items():
        asking = Asking("open", "text", chat, solved[name], max_new_tokens, 1, seed)
        if workers.is_main():
            log.info("Tracing %s.", name)
        try:
            with marked.quiz.as_in_source():
                frames[name], found = _traced(tracer, Answers(model, marked.quiz, asking, judge, store), marked)
        except _TooFew as refusal:
            found = [str(refusal)]
        notes += [f"{name}: {note}" for note in found]
    if not frames:
        raise InputError(" ".join(notes))
    warned(notes)

    settings = model.settings() | {
        "data": ", ".join(sets),
        "exact_question": {name: own.rule for name, own in sets.items()},
        "site": site,
        "layers": tracer.layers,
        "draws": draws,
        "zero_pattern": zero_pattern,
        "judge": getattr(judge, "__name__", type(judge).__name__) if judge else None,
    }
    settings |= {key: asdict(asking)[key] for key in ("chat", "shots", "max_new_tokens", "seed")}
    data = [(own.quiz.rows.drop(columns="source").to_numpy().tolist(), own.spans) for own in sets.values()]
    joined = stacked(frames, ["dataset"])
    run = run_record("pathways", settings, digest(data), notes)
    return PathwaysResult(joined.pop("metrics"), run, joined)


def _data_sets(questions: Any, marking: dict[str, Any]) -> dict[str, Marked]:
    kinds = (str, Path, Quiz, Marked, pd.DataFrame)
    if isinstance(questions, Mapping) and questions and all(isinstance(own, kinds) for own in questions.values()):
        sets = {str(name): mark_questions(own, **marking) for name, own in questions.items()}
    else:
        marked = mark_questions(questions, **marking)
        sets = {marked.quiz.name: marked}
    for name, own in sets.items():
        if not 4 * MIN_OF_EACH <= len(own.quiz) <= MAX_QUESTIONS:
            raise InputError(
                f"{name} has {len(own.quiz):,} questions. Give from {4 * MIN_OF_EACH} to {MAX_QUESTIONS:,}: half train "
                f"the probe, which needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers."
            )
    return sets


def _related(marked: Marked) -> Codes:
    """Copies of a question, and questions on one subject, stay together."""
    stems = [tuple(words(stem)) for stem in marked.quiz.rows.question]
    subjects = [tuple(words(" ".join(own.get("subject", [])))) or row for row, own in enumerate(marked.words())]
    return linked_groups(len(stems), stems, subjects)


def _traced(tracer: Tracer, answers: Answers, marked: Marked) -> tuple[dict[str, pd.DataFrame], list[str]]:
    related, wrong, samples = _related(marked), ~answers.correct, make_samples(answers, marked)
    is_test = partition(np.zeros_like(related), related, [1, 1], tracer.seed) == 1  # the same for every model
    train, test = ([own for own in samples if is_test[own.row] == wanted] for wanted in (False, True))
    trained, tested = (np.array([own.row for own in part], dtype=int) for part in (train, test))
    dropped = f"{len(wrong) - len(samples):,} of {len(wrong):,} answers are empty or have no exact question tokens"
    for name, rows, least in (("training", trained, MIN_OF_EACH), ("test", tested, 10)):
        if min(wrong[rows].sum(), (~wrong[rows]).sum()) < least:
            raise _TooFew(
                f"Not studied. Of {len(rows):,} {name} answers, {(~wrong[rows]).sum():,} are right and "
                f"{wrong[rows].sum():,} wrong, and {least} of each are needed; {dropped}. Use more questions, or ones "
                "that suit the model."
            )
    folds = inner_folds(wrong[trained].astype(int), related[trained], tracer.seed)
    trace = tracer.trace(train, test, wrong[np.append(trained, tested)], folds)
    tables = Tables(trace, wrong[tested], Bootstrap(related[tested], tracer.seed))

    moves, split = tables.moves, np.full(len(wrong), "dropped", dtype=object)
    split[trained], split[tested] = "train", "test"
    predictions = moves.assign(question=tested[moves["sample"]], before=expit(moves.before), after=expit(moves.after))
    said = {
        "question": np.arange(len(wrong)),
        "source": marked.quiz.rows.source,
        "split": list(split),
        "text": answers.stems,
        "exact_question": [" | ".join(word for part in own.values() for word in part) for own in marked.words()],
        "gold": answers.golds,
        "response": answers.responses,
        "exact_answer": list(map(exact_answer, answers.responses)),
        "correct": ~wrong,
    }
    detected = {"question": tested, "group": np.where(tables.anchored, *GROUPS), "correct": ~wrong[tested]}
    frames = {
        "metrics": tables.metrics(),
        "predictions": predictions[["question", "group", "patch", "layer", "tokens", "before", "after", "flipped"]],
        "answers": pd.DataFrame(said),
        "detectors": pd.DataFrame(detected | trace.detectors),
        "layers": tables.layers(),
        "bins": tables.bins(),
    }
    return frames, trace.notes + [f"{dropped}, and were dropped."] * (len(samples) < len(wrong))
