"""Does the model use what a probe can read? Erase it, or add to it, at each layer, and watch the model's own answer."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerprobe import workers
from layerprobe.analysis.intervene.result import AT_RANDOM, ERASED, NONE, STEERED, InterveneResult
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.analysis.resampling import Samples
from layerprobe.analysis.result import SCORE_COLUMNS, digest, run_record, warned
from layerprobe.analysis.sweep.jobs import protocol_of
from layerprobe.analysis.sweep.protocol import Protocol
from layerprobe.data.examples import Examples, read_examples
from layerprobe.data.tables import plain_name
from layerprobe.errors import InputError, listing, renumbered
from layerprobe.hooks.capture import Capture
from layerprobe.hooks.editing import Editing, Turn
from layerprobe.hooks.edits import AddDirection, Erase, StateEdit
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.options import edited_scores, score_choices, tokenize_options
from layerprobe.hooks.placing import placed
from layerprobe.hooks.positions import Tokens
from layerprobe.hooks.tokens import encode_prompts, split_template
from layerprobe.probes.erasure import class_means, fit_eraser
from layerprobe.probes.splits import Codes
from layerprobe.texts import as_chats, as_string

MAX_CLASSES = 20  # each is a pass of its own at every layer


def erasure(states: Any, labels: Any, **where: Any) -> Erase:
    """The edit after which no linear probe can read these labels from these ``[example, unit]`` states (LEACE).

    ``where`` is ``layers=``, ``site=`` and ``at=``, which should be those of the states.
    """
    labels = labels.labels if isinstance(labels, Examples) else labels.tolist() if hasattr(labels, "tolist") else labels
    states, codes = np.asarray(states, dtype=float), pd.factorize(pd.Series(list(labels)))[0]
    fits = states.ndim > 1 and len(states) == len(codes) and np.isfinite(states).all()
    if not (fits and codes.max(initial=0) > 0 and codes.min() == 0):
        raise InputError("Give finite [example, unit] states, with one label each and two classes or more.")
    return Erase(*fit_eraser(states.reshape(len(states), -1), codes), **where)


def intervene(
    model: Model | str,
    examples: Any,
    options: Mapping[Any, str] | None = None,
    *,
    template: str | None = None,
    chat: bool = False,
    position: str = "last",
    layers: int | Iterable[int] | None = None,
    strength: float = 1.0,
    test_size: float = 0.25,
    store: str | Path | None = None,
    seed: int = 0,
) -> InterveneResult:
    """Erase the labels from each layer, and steer towards each class, beside random directions. See docs/analyses.md.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        examples: As :func:`read_examples` takes or gives them.
        options: What the model should say for each label, such as ``{0: "negative", 1: "positive"}``; by default
            the labels themselves.
        template: A prompt that holds ``{text}``, and ends where the model answers.
        chat: Send it as a user's turn in the chat template.
        position: ``"last"`` fits on the prompt's last token and edits that; ``"mean"`` fits on the mean and edits all.
        layers: By default all.
        strength: Steering adds this many times a class's mean less that of the other rows.
        test_size: The share of rows that are edited. Directions come from the rest.
        store: A folder that keeps activations and scores, so that none is computed twice.
    """
    examples = examples if isinstance(examples, Examples) else read_examples(examples)
    if position not in ("last", "mean") or examples.spans or not np.isfinite(strength):
        raise InputError("Give labels of whole texts, the position 'last' or 'mean', and a finite strength.")
    protocol, (before, after) = protocol_of(examples, {"test_size": test_size, "seed": seed}), split_template(template)
    words, (split,) = _options(protocol, options), protocol.splits
    model = load_model(model, lazy=True)
    asked, labels, count = model.checked_layers(layers), protocol.labels[split.test], len(words)
    prompts = as_chats([_within(text, before, after.rstrip(" ")) for text in examples.texts], chat)
    with examples.as_in_source():
        choices = tokenize_options(model, prompts, [words] * len(prompts))
        ids = [choices[row].prompt for row in split.train]
        tokens = Tokens(ids, [((len(own) - 1) * (position == "last"), len(own)) for own in ids], [])
        with renumbered(split.train.tolist()):
            read = Capture(model, tokens, {"resid_post": asked}, Editing(model)).reader(store)

        def edits_at(layer: int) -> list[StateEdit]:
            chance, where = (
                np.random.default_rng([seed, layer]),
                {"layers": layer, "at": "last" if position == "last" else None},
            )
            return list(_edits(read(f"resid_post.{layer}"), protocol.labels[split.train], strength, chance, where))

        edits = [edit for own in workers.share(edits_at, asked, "Fitting", "layer") for edit in own]
        task = MultipleChoice([choices[row] for row in split.test], labels, "text", {})
        texts, ids = [prompts[row] for row in split.test], [own.prompt for own in task.choices]
        editing = Editing(model, placed(model, edits, texts, partial(encode_prompts, model), ids))
        turns = [Turn(own.layers[0], (index,)) for index, own in enumerate(editing.placed)]
        with renumbered(split.test.tolist()):
            clean = task.log_probabilities(score_choices(model, task.choices, store))
            edited = task.log_probabilities(edited_scores(editing, task.choices, store, turns).swapaxes(0, 1))

    bootstrap = Bootstrap(protocol.groups[split.test], seed)
    by_layer = dict(zip(asked, edited.reshape(len(asked), 2, 1 + count, *clean.shape), strict=True))
    table, predictions = _tables(clean, by_layer, protocol, bootstrap)
    notes = [*protocol.notes, *examples.doubts()]
    if not table.query("variant == @NONE and metric == 'auroc'").low.item() > 0.5:
        notes.append(
            "The model's own answers are not clearly above chance, so erasing has little to take. Try another template."
        )
    settings = (
        model.settings() | examples.settings | {"options": dict(zip(map(str, protocol.classes), words, strict=True))}
    )
    settings |= {"template": template, "chat": chat, "position": position, "layers": asked, "strength": strength}
    run = run_record(
        "intervene",
        settings | {"test_size": test_size, "seed": seed},
        digest([prompts, examples.labels]),
        warned(notes),
    )
    listed = pd.DataFrame({"example": split.test, "text": [as_string(examples.texts[row]) for row in split.test]})
    return InterveneResult(table, run, {"predictions": predictions, "examples": listed})


def _options(protocol: Protocol, given: Mapping[Any, str] | None) -> list[str]:
    classes = protocol.classes
    if protocol.rare or len(classes) > MAX_CLASSES:
        raise InputError(f"Give at most {MAX_CLASSES} classes, none of them too rare to fit. Merge or remove some.")
    if given is not None and not isinstance(given, Mapping):
        raise InputError("Give the options by label, as in {0: 'negative', 1: 'positive'}.")
    said = {plain_name(label): str(word).strip() for label, word in (given or {}).items()}
    words = [
        str(own) if given is None else said.get(plain_name(own)) or str(given.get(own, "")).strip() for own in classes
    ]
    if not all(words) or len(set(words)) < len(words):
        raise InputError(
            f"Give another option for each of the labels {listing(classes, MAX_CLASSES)} (--option LABEL=WORD)."
        )
    return words


def _within(text: Any, before: str, after: str) -> Any:
    if isinstance(text, str):
        return (before + text + after).rstrip(" ")  # we add the space before an option
    return [*text[:-1], {**text[-1], "content": before + text[-1]["content"] + after}]


def _edits(
    states: np.ndarray, labels: Codes, strength: float, chance: Any, where: dict[str, Any]
) -> Iterator[StateEdit]:
    """Erasure, steering towards each class, and then the same at random: of like rank, and of like length."""
    eraser, shares = fit_eraser(states, labels), np.bincount(labels)[:, None] / len(labels)
    pushes = (class_means(states, labels) - eraser.centre) / (1 - shares)
    basis = np.linalg.qr(chance.normal(size=eraser.direction.T.shape)).Q.T
    random = chance.normal(size=pushes.shape)
    random -= random.mean(0)  # as the real ones do, they pull against each other
    random *= np.linalg.norm(pushes, axis=1, keepdims=True) / np.linalg.norm(random, axis=1, keepdims=True)
    for parts, directions in ((eraser, pushes), ((basis, basis, eraser.centre), random)):
        yield Erase(*parts, **where)
        yield from (AddDirection(direction, strength, **where) for direction in directions)


def _tables(
    clean: np.ndarray, by_layer: dict[int, np.ndarray], protocol: Protocol, bootstrap: Bootstrap
) -> tuple[pd.DataFrame, pd.DataFrame]:
    labels, names = protocol.labels[protocol.tested], pd.Series(protocol.classes).array
    rows, predictions, is_other = [], [], labels != np.arange(len(names))[:, None]

    def scored(variant: str, layer: int | None, erased: Any, steered: Any) -> dict[str, Samples]:
        samples: dict[str, Samples] = {}
        columns = {"variant": variant, "layer": layer, "example": protocol.tested, "label": names.take(labels)}
        if erased is not None:
            found = bootstrap.score(erased, labels, ranked=True)
            samples |= {metric: found[metric] for metric in ("accuracy", "auroc", "nll")}
            columns |= {f"p_{name}": np.exp(erased[:, code]) for code, name in enumerate(names)}
        if steered is not None:  # [target, example], the probability of each class when steered towards it
            columns["target_probability"] = (np.exp(steered) * is_other).sum(0) / is_other.sum(0)
            samples["target_probability"] = bootstrap.mean(columns["target_probability"])
        predictions.append(pd.DataFrame(columns).astype({"layer": "Int64"}))
        rows.extend(bootstrap.rows((variant, layer), samples))
        return samples

    scored(NONE, None, clean, clean.T)
    for layer, passes in by_layer.items():
        parts = {
            ERASED: [(own[0], None) for own in passes],
            STEERED: [(None, np.einsum("cec->ce", own[1:])) for own in passes],
        }
        for variant, (real, random) in parts.items():
            ours, theirs = scored(variant, layer, *real), scored(variant + AT_RANDOM, layer, *random)
            rows += bootstrap.rows((variant, layer), {f"{name}_vs_random": ours[name] - theirs[name] for name in ours})
    table = pd.DataFrame(rows, columns=["variant", "layer", *SCORE_COLUMNS]).astype({"layer": "Int64"})
    return table, pd.concat(predictions, ignore_index=True)
