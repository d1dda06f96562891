"""Texts cut into words or tokens, each with the probe's score there."""

import re
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from layerprobe.hooks.model import Model
from layerprobe.hooks.tokens import Offsets, Span, covered, text_offsets
from layerprobe.texts import Text, as_string, content

_WORD = re.compile(r"(?:[^\W\u0300-\u0eff]|[\u0300-\u0eff])+|\S")
_COLOURED = 300  # tokens of a text


def words_of(model: Model, texts: list[Text], known: dict[str, Any]) -> tuple[list[int], list[Span]]:
    """Each word's text and span."""
    return _flat(list(map(_words, texts, text_offsets(model, texts, known["template"], known["chat"]), strict=True)))


def scored_pieces(
    model: Model,
    known: dict[str, Any],
    texts: list[Text],
    spans: list[Span] | None,
    outputs: np.ndarray,
    per_token: Callable[[list[Text], list[Span]], np.ndarray],
    count: int,
) -> pd.DataFrame:
    """Each piece of the first texts, with the probability of one class there. A probe for words has its own pieces."""
    codes, classes = pd.factorize(pd.Series(map(as_string, texts)))[0], known["classes"]
    firsts = np.unique(codes, return_index=True)[1][:count]
    if spans:
        rows = np.flatnonzero(codes < count)
        owners, places, found = firsts[codes[rows]], [spans[row] for row in rows], outputs[rows]
        shown = found.argmax(1)
    else:
        offsets = text_offsets(model, [texts[row] for row in firsts], known["template"], known["chat"])
        distinct = (dict.fromkeys(map(tuple, own.tolist())) for own in offsets)  # a character may be several tokens
        which, places = _flat([[(a, b) for a, b in own if a < b][:_COLOURED] for own in distinct])
        owners = firsts[which]
        found, shown = per_token([texts[row] for row in owners], places), outputs.argmax(1)[owners]
    shown = np.ones_like(shown) if len(classes) == 2 else shown
    values = found[np.arange(len(found)), shown]
    columns = {"row": owners, "start": [a for a, _ in places], "stop": [b for _, b in places]}
    columns |= (
        {"shown": [str(classes[code]) for code in shown], "score": np.exp(values)} if classes else {"score": values}
    )
    wholes = {row: content(texts[row]) for row in firsts}
    frame = pd.DataFrame(columns).sort_values(["row", "start"], kind="stable").drop_duplicates(["row", "start"])
    ends = frame.groupby("row").stop.cummax().groupby(frame.row).shift(fill_value=0)
    frame["before"] = [wholes[row][end:start] for row, end, start in zip(frame.row, ends, frame.start, strict=True)]
    frame["token"] = [
        wholes[row][a:b] for row, a, b in zip(frame.row, np.maximum(ends, frame.start), frame.stop, strict=True)
    ]
    return frame.reset_index(drop=True)


def _words(text: Text, offsets: Offsets) -> list[Span]:
    """Without those that the tokenizer drops, such as a soft hyphen."""
    spans = [word.span() for word in _WORD.finditer(content(text))]
    return list(compress(spans, covered(offsets, spans).any(1)))


def _flat(by_text: list[list[Span]]) -> tuple[list[int], list[Span]]:
    return [row for row, own in enumerate(by_text) for _ in own], [span for own in by_text for span in own]
