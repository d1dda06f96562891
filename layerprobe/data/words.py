"""Tables with a row for each word: from CoNLL-U, or from texts that each have a list of labels."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from layerprobe.errors import RowError

SPAN = ("start", "stop")
_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_ID = re.compile(r"\d+([-.]\d+)?")

Record = dict[str, Any]


def conllu_records(name: str, text: str) -> list[tuple[int, Record]]:
    """Each word, by its line, with its sentence's ``text`` and its own span of that. Features become columns too."""
    records: list[tuple[int, Record]] = []
    document = 0
    for is_filled, block in groupby(enumerate(text.split("\n"), 1), key=lambda line: bool(line[1].strip())):
        lines = list(block) if is_filled else []
        comments = (line[1:].partition("=") for _, line in lines if line.startswith("#"))
        about = {key.strip(): value.strip() for key, _, value in comments}
        document += any(key.startswith("newdoc") for key in about)
        rows = [(number, _fields(number, line)) for number, line in lines if not line.startswith("#")]
        records += [
            (number, word | {"document": f"{name} {document}"}) for number, word in _placed(rows, about.get("text"))
        ]
    features = [_features(own["feats"]) for _, own in records]
    absent = dict.fromkeys(sorted(set().union(*features)), "_")
    return [(number, own | absent | more) for (number, own), more in zip(records, features, strict=True)]


def word_spans(text: str | list[Any]) -> tuple[str, list[tuple[int, int]]]:
    """A list of words is joined by spaces, and a string is split at them."""
    if isinstance(text, str):
        return text, [word.span() for word in re.finditer(r"\S+", text)]
    words = list(map(str, text))
    stops = accumulate(len(word) + 1 for word in words)
    return " ".join(words), [(stop - 1 - len(word), stop - 1) for word, stop in zip(words, stops, strict=True)]


def _features(cell: str) -> Record:
    """One that is called as a field is, such as Irish's Form, becomes ``feat_form``."""
    pairs = (part.partition("=")[::2] for part in cell.split("|") if "=" in part)
    return {
        "feat_" * (name.lower() in (*_FIELDS, *SPAN, "text", "document")) + name.lower(): own for name, own in pairs
    }


def _fields(number: int, line: str) -> Record:
    cells = line.rstrip().split("\t")
    if len(cells) != len(_FIELDS) or not _ID.fullmatch(cells[0]):
        raise RowError("No CoNLL-U word", [number], "Give ten fields with tabs between, the first a number.", "line")
    return dict(zip(_FIELDS, cells, strict=True))


def _placed(rows: list[tuple[int, Record]], text: str | None) -> Iterator[tuple[int, Record]]:
    """Empty nodes have no characters, so they are left out. Words that do not spell their token share all of it."""
    tokens: list[tuple[int, Record, list[tuple[int, Record]]]] = []
    covered = 0
    for number, row in rows:
        if "-" in row["id"]:
            tokens.append((number, row, []))
            covered = int(row["id"].partition("-")[2])
        elif "." not in row["id"]:
            if int(row["id"]) > covered:
                tokens.append((number, row, []))
            tokens[-1][2].append((number, row))
    text = text or "".join(own["form"] + " " * ("SpaceAfter=No" not in own["misc"]) for _, own, _ in tokens).rstrip()
    stop = 0
    for number, token, words in tokens:
        start = len(text) - len(text[stop:].lstrip())
        if not text.startswith(token["form"], start):
            cause = f"The word {token['form']!r} is not next in its sentence's text"
            raise RowError(cause, [number], "Correct the '# text' line, or remove it.", "line")
        stop, spells = start + len(token["form"]), "".join(own["form"] for _, own in words) == token["form"]
        for line, word in words:
            span = start, start + len(word["form"]) if spells else stop
            yield line, {"text": text} | dict(zip(SPAN, span, strict=True)) | word
            start = span[1] if spells else start
