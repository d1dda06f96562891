"""From a position or a span to the tokens that it means, which truncation must keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from layerprobe.errors import InputError, RowError
from layerprobe.hooks.model import Model
from layerprobe.hooks.tokens import Ids, Span, covered, templated
from layerprobe.texts import Text, check_texts, content

Position = str | int

_INDICES: dict[Position, Position] = {"first": 0, "last": -1}


@dataclass(frozen=True)
class Tokens:
    """Each row's ids, and the range ``[start, stop)`` of them whose states are averaged."""

    ids: list[Ids]
    spans: list[tuple[int, int]]
    truncated: list[int]


def checked_places(position: Any, spans: Any, count: int) -> tuple[Any, list[Span] | None]:
    def whole_numbers(given: Any) -> list[Any]:
        array = np.asarray(given, dtype=object)
        return array.astype(int).tolist() if array.ndim and all(isinstance(n, Integral) for n in array.flat) else []

    several = whole_numbers(position)
    if np.ndim(several) == 2 and spans is None:
        position, spans = "mean", several
    elif np.ndim(several) == 1 and several:
        position = several
    elif not (isinstance(position, Integral) or (isinstance(position, str) and position in ("first", "last", "mean"))):
        raise InputError(f"Unknown position {str(position)[:60]!r}. Give 'last', 'first', 'mean', or token indices.")
    if spans is not None and np.shape(spans := whole_numbers(spans)) != (count, 2):
        raise InputError(f"Cannot read the spans. Give one (start, stop) character span for each of the {count} texts.")
    return position, spans and list(map(tuple, spans))


def tokenize(
    model: Model,
    texts: Sequence[Text],
    position: Position | list[int] = "last",
    *,
    spans: Sequence[Span] | None = None,
    template: str | None = None,
    chat: bool = False,
    max_length: int | None = None,
    truncate: bool = False,
) -> Tokens:
    """``position`` is within each text's span, if there are spans. Of several, each has its rows in turn."""
    check_texts(texts)
    places = position if isinstance(position, list) else [_INDICES.get(position, position)]
    limit = min((length for length in (max_length, model.max_length) if length is not None), default=None)
    is_framed = chat or template not in (None, "{text}") or not all(isinstance(text, str) for text in texts)
    by_character = spans is not None or (truncate and is_framed)

    found, truncated, unplaced, too_long = [], {}, {}, {}
    for row, (whole, offsets, added) in enumerate(templated(model, texts, template, chat, by_character)):
        among = range(len(whole))
        if spans is not None:
            inside, (start, stop) = np.flatnonzero(covered(offsets, [spans[row]])), spans[row]
            is_within = len(inside) and 0 <= start < stop <= len(content(texts[row]))
            among = range(inside[0], inside[-1] + 1) if is_within else range(0)
        for place in places:
            probed = among if isinstance(place, str) else among[place:][:1] if -len(among) <= place else range(0)
            ids, start, stop, is_all = whole, probed.start, probed.stop, place == "mean" and spans is None
            if not probed:
                unplaced[row] = True
            elif limit is not None and len(ids) > limit:
                fixed = offsets[:, 0] == offsets[:, 1] if by_character else added
                kept = _kept(fixed, (0, 0) if is_all else (start, stop), limit)
                survivors = np.flatnonzero((start <= kept) & (kept < stop))
                if truncate and len(kept) == limit and (is_all or len(survivors) == stop - start):
                    ids, start, stop, truncated[row] = ids[kept], int(survivors[0]), int(survivors[-1]) + 1, True
                else:
                    too_long[row] = True
            found.append((ids, (start, stop)))
    if unplaced:
        raise RowError("The position matches no token", unplaced, "Give an index or span inside each text.")
    if too_long:
        remedy = "Shorten them, or pass truncate=True (--truncate) to keep the tokens around the probed one."
        remedy = "The template and the probed tokens alone pass it: raise max_length." if truncate else remedy
        raise RowError(f"Text longer than the limit of {limit} tokens", too_long, remedy)
    rows = [own for first in range(len(places)) for own in found[first :: len(places)]]
    return Tokens([ids for ids, _ in rows], [span for _, span in rows], list(truncated))


def _kept(fixed: Sequence[int], span: tuple[int, int], limit: int) -> Ids:
    """The tokenizer's and the template's own tokens, and the earliest run of text that reaches the probed ones."""
    special, text = np.flatnonzero(fixed), np.flatnonzero(np.logical_not(fixed))
    room, probed = max(0, limit - len(special)), np.searchsorted(text, span)
    stop = max(room, probed[1] if probed[0] < probed[1] else 0)
    return np.union1d(special, text[stop - room : stop])
