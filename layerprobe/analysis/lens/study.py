"""The lens study: what each layer would answer, with no labels fitted."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerprobe.analysis.lens.result import LOGIT, TUNED, LensResult
from layerprobe.analysis.lens.tasks import PairTask, QuestionTask
from layerprobe.analysis.lens.tuned import TunedLens, fit_lens
from layerprobe.analysis.metrics import Bins, Bootstrap
from layerprobe.analysis.multiple_choice import MultipleChoice, question_groups
from layerprobe.analysis.result import Frames, digest, run_record, stacked
from layerprobe.data.pairs import read_pairs
from layerprobe.data.questions import Questions
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.lenses import Translators, lens_scores
from layerprobe.hooks.model import Model, load_model
from layerprobe.texts import Text


def lens(
    model: Model | str,
    data: Any,
    *,
    corpus: Iterable[Text] | None = None,
    lens_steps: int = 200,
    tuned: TunedLens | str | Path | None = None,
    layers: int | Iterable[int] | None = None,
    score: str = "text",
    chat: bool | None = None,
    bins: int = 10,
    store: str | Path | None = None,
    seed: int = 0,
) -> LensResult:
    """Read each layer through the logit lens, and through a tuned lens if there is one. See docs/training.md.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        data: Pairs, as :func:`read_pairs` takes or gives them, or questions from :func:`read_questions`.
        corpus: Texts to fit a tuned lens on, for ``lens_steps`` steps.
        tuned: A lens from :func:`fit_lens`, or its folder.
        layers: By default all.
        score: Questions are scored by option ``"text"`` or by ``"letter"``.
        chat: Whether to ask them in the chat template; by default only for letters.
        store: A folder that keeps the scores, so that none is computed twice.
    """
    check_counts(seed=seed)
    if corpus is not None and tuned is not None:
        raise InputError("Got both a tuned lens and texts to fit one on. Give one of them.")
    data = data if isinstance(data, Questions) else read_pairs(data)
    tuned = TunedLens.load(tuned) if isinstance(tuned, str | Path) else tuned
    model = load_model(model, lazy=True)
    task: PairTask | QuestionTask
    asked, settings = model.checked_layers(layers), data.settings
    with data.as_in_source():
        if isinstance(data, Questions):
            bootstrap = Bootstrap(question_groups(data), seed, Bins(bins))
            task = QuestionTask(data, MultipleChoice.of(model, data, score, None, chat), bootstrap)
            settings = task.asked.settings | {"bins": bins}
        else:
            task = PairTask(data, seed)
        choices = task.choices(model)  # a text that is too long is refused before any fitting
    tuned = tuned if corpus is None else fit_lens(model, corpus, steps=lens_steps, seed=seed)
    lenses: dict[str, Translators] = {LOGIT: {}} | ({TUNED: tuned.translators(model, store)} if tuned else {})
    with data.as_in_source():
        scores = {name: lens_scores(model, choices, asked, own, store) for name, own in lenses.items()}
    frames = by_layer(task, asked, scores) | task.listing()
    settings = model.settings() | settings | {"layers": asked, "tuned": tuned and tuned.settings, "seed": seed}
    run = run_record("lens", settings, digest([own.content() for own in choices]), [])
    return LensResult(frames.pop("metrics"), run, frames, fitted=tuned)


def by_layer(task: PairTask | QuestionTask, layers: Sequence[int], scores: Mapping[str, np.ndarray]) -> Frames:
    """From each lens's :func:`lens_scores`."""
    parts = {(name, n): task.frames(own[:, index]) for name, own in scores.items() for index, n in enumerate(layers)}
    return stacked(parts, ["variant", "layer"])
