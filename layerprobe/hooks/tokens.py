"""From texts to token ids, and from a position to the tokens that it means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from layerprobe.errors import InputError, RowError, first_line
from layerprobe.hooks.model import Model
from layerprobe.texts import Messages, Text, check_texts, content

Position = str | int | Sequence[tuple[int, int]]
Ids = Int[np.ndarray, " token"]
Offsets = Int[np.ndarray, "token 2"]  # characters of the text; none for a template's tokens

# Some chat templates print today's date, which would change every number from one day to the next.
CHAT_DATE = datetime(2025, 1, 1)
_AT_ONCE: dict[str, Any] = {"enable_thinking": False}  # a reasoning model would open its thoughts, and not answer
_INDICES = {"first": 0, "last": -1}
_MARK = "\ue000"  # from the private use area, so in no template
_BLOCK = 1024  # texts tokenised at a time: the tokenizer's records are far larger than the ids


@dataclass(frozen=True)
class Tokens:
    """Each text's ids, and the range ``[start, stop)`` of them whose states are averaged."""

    ids: list[Ids]
    spans: list[tuple[int, int]]
    truncated: list[int]


def tokenize(
    model: Model,
    texts: Sequence[Text],
    position: Position = "last",
    *,
    template: str | None = None,
    chat: bool = False,
    max_length: int | None = None,
    truncate: bool = False,
) -> Tokens:
    check_texts(texts)
    places = _places(position, len(texts))
    before, after = _split_template(template)
    chat = chat or any(not isinstance(text, str) for text in texts)
    limit = min((length for length in (max_length, model.max_length) if length is not None), default=None)
    prompts = [_prompt(model.tokenizer, text, before + content(text) + after, chat) for text in texts]
    by_character = isinstance(places[0], tuple) or (truncate and bool(chat or before or after))

    tokens, unplaced, too_long = Tokens([], [], []), [], []
    for row, (ids, offsets, fixed) in enumerate(encoded(model, prompts, chat, by_character)):
        place = places[row]
        if by_character:
            first, last = _within_prompt(model.tokenizer, texts[row], prompts[row], before, after, chat)
            fixed = [max(a, first) >= min(b, last) for a, b in offsets]
            if isinstance(place, tuple):
                inside = 0 <= place[0] < place[1] <= last - first
                place = (first + place[0], first + place[1]) if inside else (0, 0)
        start, stop = _span(place, len(ids), offsets)
        if not 0 <= start < stop <= len(ids):
            unplaced.append(row)
        elif limit is not None and len(ids) > limit:
            kept = _kept(fixed, (0, 0) if place == "mean" else (start, stop), limit)
            survivors = np.flatnonzero((start <= kept) & (kept < stop))
            if truncate and len(kept) == limit and (place == "mean" or len(survivors) == stop - start):
                ids, start, stop = ids[kept], int(survivors[0]), int(survivors[-1]) + 1
                tokens.truncated.append(row)
            else:
                too_long.append(row)
        tokens.ids.append(ids)
        tokens.spans.append((start, stop))
    if unplaced:
        raise RowError("The position matches no token", unplaced, "Give an index or span inside each text.")
    if too_long:
        remedy = "Shorten them, or pass truncate=True (--truncate) to keep the tokens around the probed one."
        remedy = "The template and the probed tokens alone pass it: raise max_length." if truncate else remedy
        raise RowError(f"Text longer than the limit of {limit} tokens", too_long, remedy)
    return tokens


def text_offsets(
    model: Model, texts: Sequence[Text], template: str | None = None, chat: bool = False, **variables: Any
) -> list[Offsets]:
    before, after = _split_template(template)
    chat = chat or any(not isinstance(text, str) for text in texts)
    prompts = [_prompt(model.tokenizer, text, before + content(text) + after, chat, **variables) for text in texts]
    found = []
    for text, prompt, (_, offsets, _) in zip(texts, prompts, encoded(model, prompts, chat, True), strict=True):
        first, last = _within_prompt(model.tokenizer, text, prompt, before, after, chat, **variables)
        found.append(np.array(offsets, dtype=np.int32).clip(first, last) - first)
    return found


def render_chat(tokenizer: Any, messages: Messages, **variables: Any) -> str:
    """The chat as the model sees it: ready for the assistant's turn, unless that has been taken."""
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Leave out chat, or use an instruction-tuned model.")
    try:
        return tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tokenize=False,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            strftime_now=CHAT_DATE.strftime,
            **variables,
        )
    except Exception as error:  # templates raise what they like
        raise InputError(f"The chat template refused the messages ({first_line(error)}).") from error


def rendered_prompts(model: Model, prompts: Sequence[Text]) -> tuple[list[str], bool]:
    """Prompts to be answered at once, as strings, and whether they were chats."""
    check_texts(prompts)
    texts = [p if isinstance(p, str) else render_chat(model.tokenizer, p, **_AT_ONCE) for p in prompts]
    return texts, not isinstance(prompts[0], str)


def encode_prompts(model: Model, prompts: Sequence[Text]) -> tuple[list[Ids], Callable[[], list[Offsets]]]:
    """The ids of prompts to be answered at once, and a way to get their offsets."""
    ids = list(open_ended(model, *rendered_prompts(model, prompts)))
    return ids, lambda: text_offsets(model, prompts, **_AT_ONCE)


def open_ended(model: Model, texts: list[str], chat: bool) -> Iterator[Ids]:
    """Each text's ids, without any end token that the tokenizer adds."""
    return (ids[: len(np.trim_zeros(np.logical_not(added), "b"))] for ids, _, added in encoded(model, texts, chat))


def takes_system_message(tokenizer: Any) -> bool:
    """Some templates refuse one, and some drop it."""
    try:
        return "Be brief" in render_chat(
            tokenizer, [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "?"}]
        )
    except InputError:
        return False


def _places(position: Position, count: int) -> list[Any]:
    """For each text "mean", a token index, or a character span."""
    if isinstance(position, Integral) or (isinstance(position, str) and position in (*_INDICES, "mean")):
        return [_INDICES.get(position, position)] * count  # type: ignore[arg-type]
    spans = np.asarray(position, dtype=object)
    if spans.shape != (count, 2) or not all(isinstance(edge, Integral) for edge in spans.flat):
        raise InputError(
            f"Unknown position {str(position)[:60]!r}. Give 'last', 'first', 'mean', a token index, "
            f"or one (start, stop) character span for each of the {count} texts."
        )
    return [tuple(span) for span in spans]


def _split_template(template: str | None) -> list[str]:
    parts = ("{text}" if template is None else template).split("{text}")
    if len(parts) != 2:
        raise InputError(f"The template {template!r} must hold {{text}} once, as in 'True or false? {{text}}'.")
    return parts


def _prompt(tokenizer: Any, text: Text, message: str, chat: bool, **variables: Any) -> str:
    if not chat:
        return message
    *earlier, last = [{"role": "user"}] if isinstance(text, str) else text
    return render_chat(tokenizer, [*earlier, {**last, "content": message}], **variables)


def encoded(model: Model, prompts: list[str], chat: bool, by_character: bool = False) -> Iterator[tuple[Ids, Any, Any]]:
    """Each prompt's ids, their character offsets if asked for, and which of them the tokenizer added."""
    tokenizer, embeddings = model.tokenizer, model.config.vocab_size
    if by_character and not tokenizer.is_fast:
        raise InputError("Character spans, and truncation within a template, need a fast tokenizer. Load one.")
    for first in range(0, len(prompts), _BLOCK):
        block = tokenizer(
            prompts[first : first + _BLOCK],
            add_special_tokens=not chat,  # a chat template has added its own
            return_offsets_mapping=by_character,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        for row, ids in enumerate(block["input_ids"]):
            offsets = block["offset_mapping"][row] if by_character else None
            if max(ids, default=0) >= embeddings:
                raise InputError(
                    f"The tokenizer gives the id {max(ids)}, and {model.name} has {embeddings} embeddings. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )
            yield np.array(ids, dtype=np.int32), offsets, block["special_tokens_mask"][row]


def _within_prompt(
    tokenizer: Any, text: Text, prompt: str, before: str, after: str, chat: bool, **variables: Any
) -> tuple[int, int]:
    """The characters of the prompt that are the text itself."""
    message = before + content(text) + after
    # The header may hold the same letters as a short text, and templates may trim the message.
    header = _prompt(tokenizer, text, _MARK, chat, **variables).rfind(_MARK)
    if (found := prompt.find(message.strip(), header)) < 0:
        return 0, 0
    first = found - (len(message) - len(message.lstrip())) + len(before)
    return first, first + len(content(text))


def _span(place: Any, length: int, offsets: Sequence[tuple[int, int]]) -> tuple[int, int]:
    if isinstance(place, tuple):
        inside = [token for token, (a, b) in enumerate(offsets) if max(a, place[0]) < min(b, place[1])]
        return (inside[0], inside[-1] + 1) if inside else (0, 0)
    if place == "mean":
        return 0, length
    index = int(place if place >= 0 else place + length)
    return index, index + 1


def _kept(fixed: Sequence[int], span: tuple[int, int], limit: int) -> Ids:
    """The tokenizer's and the template's own tokens, and the earliest run of text that reaches the probed ones."""
    special, text = np.flatnonzero(fixed), np.flatnonzero(np.logical_not(fixed))
    room, probed = max(0, limit - len(special)), np.searchsorted(text, span)
    stop = max(room, probed[1] if probed[0] < probed[1] else 0)
    return np.union1d(special, text[stop - room : stop])
