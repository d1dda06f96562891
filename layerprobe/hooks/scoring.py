"""Option scoring for users: texts and edits in, log-probabilities out."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from layerprobe.errors import InputError
from layerprobe.hooks.editing import Editing, Turn
from layerprobe.hooks.edits import Edit
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.options import Choice, edited_scores, tokenize_options
from layerprobe.hooks.placing import placed
from layerprobe.hooks.tokens import encode_prompts
from layerprobe.texts import Text, as_chats, listed

Options = Sequence[str] | Sequence[Sequence[str]]


def score_options(
    model: Model | str,
    prompts: Iterable[Text],
    options: Options,
    *,
    chat: bool = False,
    edits: Edit | Iterable[Edit] = (),
    store: str | Path | None = None,
) -> Float[np.ndarray, "prompt option"]:
    """The summed log-probability of each option after each prompt, and -inf where a prompt has fewer.

    ``options`` is one list for all the prompts, or a list for each. We add the space before an option.
    """
    return edited_scores(*_prepared(model, prompts, options, chat, edits), store)[:, :-1]


def score_by_layer(
    model: Model | str,
    prompts: Iterable[Text],
    options: Options,
    edits: Edit | Iterable[Edit],
    *,
    chat: bool = False,
    store: str | Path | None = None,
) -> Float[np.ndarray, "layer prompt option"]:
    """:func:`score_options` with the edits in one of their layers at a time, in rising order."""
    editing, choices = _prepared(model, prompts, options, chat, edits)
    if not (layers := sorted({layer for own in editing.placed for layer in own.layers})):
        raise InputError("Got no edit to move through the layers. Give one, or use score_options.")
    turns = [Turn(n, tuple(edit for edit, own in enumerate(editing.placed) if n in own.layers)) for n in layers]
    return edited_scores(editing, choices, store, turns)[..., :-1].transpose(1, 0, 2)


def _prepared(
    model: Model | str, prompts: Iterable[Text], options: Options, chat: bool, edits: Edit | Iterable[Edit]
) -> tuple[Editing, list[Choice]]:
    prompts, given = as_chats(listed(prompts), chat), [options] if isinstance(options, str) else list(options)
    each: list[Any] = [given] * len(prompts) if all(isinstance(own, str) for own in given) else given
    readable = (isinstance(own, Collection) and not isinstance(own, str) and len(own) for own in each)
    if (
        len(each) != len(prompts)
        or not all(readable)
        or not all(isinstance(o, str) and o.strip() for own in each for o in own)
    ):
        raise InputError(f"Give the options as one list of texts, or as a list for each of the {len(prompts)} prompts.")
    model = load_model(model, lazy=True)
    choices = tokenize_options(model, prompts, [[option.strip() for option in own] for own in each])
    ids = [choice.prompt for choice in choices]
    return Editing(model, placed(model, edits, prompts, partial(encode_prompts, model), ids)), choices
