"""From texts to token ids, and from a position to the tokens that it means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from layerprobe.errors import InputError, RowError, first_line
from layerprobe.hooks.model import Model

Messages = Sequence[Mapping[str, str]]
Text = str | Messages
Position = str | int | Sequence[tuple[int, int]]
Ids = Int[np.ndarray, " token"]

MAX_CHARACTERS = 2_000_000
# Some chat templates print today's date, which would change every number from one day to the next.
CHAT_DATE = datetime(2025, 1, 1)
_INDICES = {"first": 0, "last": -1}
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
    prompts = [_prompt(model.tokenizer, text, before, after, chat) for text in texts]

    tokens, unplaced, too_long = Tokens([], [], []), [], []
    for row, (ids, offsets, added) in enumerate(encoded(model, prompts, chat, isinstance(places[0], tuple))):
        place = places[row]
        if isinstance(place, tuple):
            place = _within_prompt(place, prompts[row], _content(texts[row]), before, after)
        start, stop = _span(place, len(ids), offsets)
        if not 0 <= start < stop <= len(ids):
            unplaced.append(row)
        elif limit is not None and len(ids) > limit:
            kept = _kept(added, (0, 0) if place == "mean" else (start, stop), limit)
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
        remedy = "The probed tokens alone pass it: raise max_length." if truncate else remedy
        raise RowError(f"Text longer than the limit of {limit} tokens", too_long, remedy)
    return tokens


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


def takes_system_message(tokenizer: Any) -> bool:
    """Some templates refuse one, and some drop it."""
    try:
        return "Be brief" in render_chat(
            tokenizer, [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "?"}]
        )
    except InputError:
        return False


def _content(text: Any) -> Any:
    """The string that a template and character spans refer to: for a chat, its last message."""
    if isinstance(text, Sequence) and text and all(isinstance(m, Mapping) and "role" in m for m in text):
        return text[-1].get("content")
    return text


def check_texts(texts: Sequence[Text]) -> None:
    if not len(texts):
        raise InputError("Got no texts. Pass a list with at least one.")
    contents = [_content(text) for text in texts]
    if rows := [row for row, text in enumerate(contents) if not (isinstance(text, str) and text.strip())]:
        raise RowError("Empty or missing text", rows, "Give each a string or chat messages, or remove them.")
    if rows := [row for row, text in enumerate(contents) if len(text) > MAX_CHARACTERS]:
        raise RowError(f"More than {MAX_CHARACTERS:,} characters", rows, "Split or shorten them.")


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


def _prompt(tokenizer: Any, text: Text, before: str, after: str, chat: bool) -> str:
    content = before + _content(text) + after
    if not chat:
        return content
    *earlier, last = [{"role": "user"}] if isinstance(text, str) else text
    return render_chat(tokenizer, [*earlier, {**last, "content": content}])


def encoded(model: Model, prompts: list[str], chat: bool, by_character: bool = False) -> Iterator[tuple[Ids, Any, Any]]:
    """Each prompt's ids, their character offsets if asked for, and which of them the tokenizer added."""
    tokenizer = model.tokenizer
    if by_character and not tokenizer.is_fast:
        raise InputError("Character spans need a fast tokenizer. Give token indices, or load a fast one.")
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
            yield np.array(ids, dtype=np.int32), offsets, block["special_tokens_mask"][row]


def _within_prompt(span: tuple[int, int], prompt: str, text: str, before: str, after: str) -> tuple[int, int]:
    content = before + text + after
    found = prompt.rfind(content.strip())  # chat templates may trim the message
    if found < 0 or not 0 <= span[0] < span[1] <= len(text):
        return 0, 0
    shift = found - (len(content) - len(content.lstrip())) + len(before)
    return span[0] + shift, span[1] + shift


def _span(place: Any, length: int, offsets: Sequence[tuple[int, int]]) -> tuple[int, int]:
    if isinstance(place, tuple):
        inside = [token for token, (a, b) in enumerate(offsets) if max(a, place[0]) < min(b, place[1])]
        return (inside[0], inside[-1] + 1) if inside else (0, 0)
    if place == "mean":
        return 0, length
    index = int(place if place >= 0 else place + length)
    return index, index + 1


def _kept(added: Sequence[int], span: tuple[int, int], limit: int) -> Ids:
    """The tokenizer's own start and end tokens, and the earliest run of text that reaches the span's end."""
    special, text = np.flatnonzero(added), np.flatnonzero(np.logical_not(added))
    room = max(0, limit - len(special))
    stop = max(room, int(np.searchsorted(text, span[1])))
    return np.union1d(special, text[stop - room : stop])
