"""The routing study: sample a layer's experts in place of taking the top k, and see what the answers do."""

from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from layerprobe.analysis.metrics import Bins, Bootstrap
from layerprobe.analysis.multiple_choice import MultipleChoice, question_groups
from layerprobe.analysis.result import digest, run_record, warned
from layerprobe.analysis.routing.passes import Pass, Passes
from layerprobe.analysis.routing.result import RoutingResult
from layerprobe.analysis.routing.tables import Cell, Key, answers_of, frames, metrics_table
from layerprobe.data.questions import Questions, read_questions
from layerprobe.errors import InputError, check_counts, listing
from layerprobe.gumbel import TEMPERATURES, checked_temperatures, variant_name
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.rerouting import RANDOM_K
from layerprobe.hooks.routers import find_routers
from layerprobe.probes.splits import inner_folds

SHOTS = 5
MAX_SCORES = 100_000_000  # passes x questions x options


def routing(
    model: Model | str,
    questions: Questions | Any,
    *,
    layers: int | Iterable[int] | None = None,
    together: bool = False,
    temperatures: Iterable[float] = TEMPERATURES,
    random_k: bool = False,
    repeats: int = 3,
    mc_samples: int = 1,
    score: str = "text",
    shots: Questions | Any = None,
    chat: bool | None = None,
    bins: int = 10,
    store: str | Path | None = None,
    seed: int = 0,
) -> RoutingResult:
    """Accuracy and calibration when one layer at a time samples its experts. See docs/routing.md.

    Args:
        model: A mixture-of-experts model from :func:`load_model`, or anything that it takes.
        questions: From :func:`read_questions`, or anything that it takes.
        layers: Block numbers from 0; by default all that have experts.
        together: Sample in all these layers at once.
        temperatures: Experts are drawn from ``softmax(logits / T)``; 0 is the top k.
        random_k: Add the control that draws experts uniformly and weights them equally.
        repeats: Runs with new draws. Scores are their mean, and bands their range.
        mc_samples: Passes in each run, whose probabilities are averaged before scoring.
        score: ``"text"`` compares the options' texts, ``"letter"`` their letters, and ``"vocabulary"``
            lets the letters compete with every other token.
        shots: Solved questions to show before each question: all of those from :func:`read_questions`,
            or five from a file or table.
        chat: Whether to use the chat template; by default for letters, if the model has one.
        bins: How many confidence bins ECE has.
        store: A folder that keeps each finished pass, so that an interrupted study resumes.
    """
    check_counts(MAX_SCORES, repeats=repeats, mc_samples=mc_samples, seed=seed)
    if score == "vocabulary" and mc_samples > 1:
        raise InputError("Only the options' probabilities are kept to average. With mc_samples, score by 'letter'.")
    questions, shots = _as_questions(questions), None if shots is None else _as_questions(shots, limit=SHOTS, seed=seed)
    rules = {variant_name(temperature): temperature for temperature in checked_temperatures(temperatures)}
    rules |= {"random_k": RANDOM_K} if random_k else {}
    groups = question_groups(questions)
    bootstrap = Bootstrap(groups, seed, Bins(bins))
    model = load_model(model, lazy=True)
    asked = model.checked_layers(layers)
    with questions.as_in_source():
        task = MultipleChoice.of(model, questions, score, shots, chat)
    count = (1 if together else len(asked)) * len(rules) * repeats * mc_samples * len(questions) * task.width
    if count > MAX_SCORES:
        raise InputError(
            f"This would keep {count:,} option scores, and the limit is {MAX_SCORES:,}. "
            "Ask for fewer layers, temperatures, repeats or samples, or take a sample of the questions."
        )
    routers = find_routers(model)
    if layers is not None and (dense := [layer for layer in asked if layer not in routers]):
        raise InputError(f"Layer {listing(dense)} of {model.name} has no experts. Choose from {listing(routers)}.")
    swept = tuple(layer for layer in asked if layer in routers)

    passes = Passes(model, routers, task, store, int(seed))
    with questions.as_in_source():
        stock = passes.stock()
        notes = warned(task.notes(stock.scores))  # now, while they can still save a long run
        places = [(None, swept)] if together else [(layer, (layer,)) for layer in swept]
        cells = _cells(passes, rules, places, (repeats, mc_samples))
    answers = answers_of(cells, stock, task, inner_folds(np.zeros_like(groups), groups, seed))

    settings = model.settings() | task.settings | {
        "layers": swept,
        "together": together,
        "temperatures": [temperature for temperature in rules.values() if temperature != RANDOM_K],
        "random_k": random_k,
        "repeats": repeats,
        "mc_samples": mc_samples,
        "bins": bins,
        "seed": seed,
    }  # fmt: skip
    data_hash = digest((passes.identities, questions.answers))
    facts = {"n_questions": len(questions), "k": routers[swept[0]].k, "embedding_norm": passes.noise_scale}
    run = run_record("routing", settings, data_hash, notes) | facts
    return RoutingResult(metrics_table(answers, stock, task, bootstrap), run, frames(answers, stock, task, questions))


def _cells(
    passes: Passes, rules: dict[str, float], places: Sequence[tuple[Any, tuple[int, ...]]], draws: tuple[int, int]
) -> list[Cell]:
    """Each rule at each place, which is a layer's name in the table with the layers that then sample."""
    keys: list[Key] = []
    plan = []
    for (rule, temperature), (layer, layers) in product(rules.items(), places):
        keys.append((rule, layer, None if temperature == RANDOM_K else temperature))
        plan += [Pass(layers, temperature, repeat, sample) for repeat, sample in np.ndindex(draws)]
    drawn = passes.drawn(plan)
    return list(zip(keys, drawn.reshape(len(keys), *draws, *drawn.shape[1:]), strict=True))


def _as_questions(source: Any, **sampling: Any) -> Questions:
    return source if isinstance(source, Questions) else read_questions(source, **sampling)
