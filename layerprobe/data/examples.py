"""Labelled texts from a table."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from layerprobe.data.columns import holds_labels, holds_texts, likely_column
from layerprobe.data.labels import read_labels
from layerprobe.data.tables import Table, as_typed, check_filled, parsed, plain_name, read_table
from layerprobe.data.words import SPAN, word_spans
from layerprobe.errors import InputError, RowError, listing, renumbered
from layerprobe.texts import check_texts, content

TEXT_NAMES = ("text", "sentence", "statement", "prompt", "question", "messages", "content", "review", "input")

LABEL_NAMES = ("label", "labels", "target", "class", "category", "sentiment", "y")


@dataclass(frozen=True, repr=False)
class Examples:
    """Pass the whole to :func:`capture` and to :func:`sweep`. With ``spans``, a row is a word or span of its text."""

    texts: list[Any]
    labels: list[Any]
    groups: list[str] | None
    split: list[Any] | None
    table: Table
    settings: dict[str, Any]
    spans: list[tuple[int, int]] | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Examples({len(self):,} rows, {self.settings})"

    @property
    def label_cells(self) -> list[Any]:
        """The labels as they were written."""
        return self.table.column(name) if (name := self.settings["label_column"]) else []

    def as_in_source(self) -> AbstractContextManager[None]:
        """Within this block, errors name rows as the source does, such as by the lines of a file."""
        return renumbered(self.table.numbers, self.table.unit)

    def doubts(self) -> list[str]:
        """What the table suggests that the user may have overlooked."""
        doubts = [
            f"The column {role!r} was not used. If it should be, pass {role}={role!r} (--{role} {role})."
            for role in ("group", "split")
            if role in self._unused() and getattr(self, {"group": "groups"}.get(role, role)) is None
        ]
        if self.spans is None and "start" in self._unused() and (ends := {"stop", "end"}.intersection(self._unused())):
            doubts.append(f"Whole texts were probed. If the labels are of spans, add --span start,{min(ends)} (span=).")
        if odd := {"NA", "N/A", "NaN", "nan", "null", "NULL"}.intersection(self.labels):
            doubts.append(
                f"The label {listing(odd)} is taken as a class. If it marks missing values, remove those rows."
            )
        return doubts

    def possible_groups(self) -> list[str]:
        """The other columns whose values each tie a few rows together, the finest first."""
        counts = {name: len(set(map(str, self.table.columns[name]))) for name in self._unused()}
        fitting = [name for name, count in counts.items() if 10 <= count <= 0.9 * len(self)]
        return sorted(fitting, key=lambda name: -counts[name])

    def _unused(self) -> list[str]:
        used = {self.settings[f"{role}_column"] for role in ("text", "label", "group", "split")}
        return [name for name in self.table.columns if name not in used]


def read_examples(
    source: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    group: str | None = None,
    split: str | None = None,
    span: str | Sequence[str] | None = None,
    test: Any = None,
    labelled: bool = True,
    limit: int | None = None,
    seed: int = 0,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Examples:
    """Read a CSV, TSV, JSON, JSON Lines, Parquet, xlsx or CoNLL-U file, a DataFrame, a list or a Hugging Face data set.

    ``text``, ``label``, ``group`` and ``split`` name columns; the first two are found if there is one obvious choice.
    ``span`` names the two columns of each label's first character and end. A list of labels is one for each word.
    ``test`` is a second source, which holds the test rows. ``limit`` takes a seeded sample of the texts of each.
    """
    if test is not None:
        options = {name: own for name, own in locals().items() if name not in ("source", "test")}
        return _with_test(read_examples(source, **options), test, options)
    span = span.split(",") if isinstance(span, str) else span
    expected = [*filter(None, (text, label, group, split)), *(span or ()), *TEXT_NAMES, *LABEL_NAMES]
    table = read_table(source, expected, sheet=sheet, encoding=encoding)
    if table.name.lower().endswith(".conllu"):
        text, label, span = "text", label or ("upos" if labelled else None), SPAN
    if (
        group is None
        and "group" in table.columns
        and isinstance(source, list | tuple)
        and isinstance(source[0], list | tuple)
    ):
        group = "group"  # rows of (text, label, group)
    taken = {plain_name(name) for name in (text, label, group, split)}
    text = text or likely_column(table, "text", TEXT_NAMES, holds_texts, taken)
    if labelled and label is None:
        taken.add(plain_name(text))
        label = (
            "label"
            if "label" in table.columns.keys() - taken
            else likely_column(table, "label", LABEL_NAMES, holds_labels, taken)
        )
    if label is not None and plain_name(label) in (plain_name(text), plain_name(group)):
        raise InputError(f"The column {label!r} is both the label and the text or group. Name another for one.")

    if span is None and label is not None and all(isinstance(parsed(cell), list) for cell in table.column(label)):
        table, span = _by_word(table, plain_name(text), plain_name(label)), SPAN
    elif label is None and all(isinstance(own, list) and own and isinstance(own[0], str) for own in table.column(text)):
        table, span = _by_word(table, plain_name(text), plain_name(text)), SPAN
    table = table.sample(limit, seed, by=text if span else None)
    with renumbered(table.numbers, table.unit):
        cells = map(parsed, table.column(text)) if plain_name(text) == "messages" else table.column(text)
        texts = [cell if isinstance(cell, str | list | dict) else as_typed(cell) for cell in cells]
        check_texts(texts)
        labels = read_labels(table.column(label)) if label is not None else []
        groups = [plain_name(as_typed(cell)) for cell in table.column(group)] if group else None
        check_filled(groups or [], "No group")
        spans = _spans(table, span, texts) if span else None
    roles = {"text": text, "label": label, "group": group, "split": split}
    settings: dict[str, Any] = {f"{role}_column": name and plain_name(name) for role, name in roles.items()}
    settings |= {"data": table.name, "limit": limit, "sample_seed": limit and seed}
    return Examples(texts, labels, groups, table.column(split) if split else None, table, settings, spans)


def _with_test(train: Examples, test: Any, options: dict[str, Any]) -> Examples:
    if options["split"]:
        raise InputError("Got both a split column and a test file. Give one of them.")
    options["sheet"] = None
    other = read_examples(test, **options)
    pairs = {name: (getattr(train, name), getattr(other, name)) for name in ("texts", "groups", "spans")}
    if odd := [name for name, (first, second) in pairs.items() if (first is None) != (second is None)]:
        raise InputError(f"Only one of {train.table.name} and {other.table.name} has {odd[0]}. Give like files.")
    joined = {name: None if first is None else first + second for name, (first, second) in pairs.items()}
    columns = {
        name: own + other.table.columns[name]
        for name, own in train.table.columns.items()
        if name in other.table.columns
    }
    unit = f"{train.table.name} or {other.table.name}, {train.table.unit}"
    table = Table(train.table.name, columns, train.table.numbers + other.table.numbers, unit)
    with renumbered(table.numbers, table.unit):  # together, so that a class is spelt one way in both
        joined["labels"] = read_labels(train.label_cells + other.label_cells)
    split, settings = ["train"] * len(train) + ["test"] * len(other), train.settings | {"test_data": other.table.name}
    return Examples(**joined, split=split, table=table, settings=settings)  # type: ignore[arg-type]


def _by_word(table: Table, text: str, label: str) -> Table:
    labels = list(map(parsed, table.column(label)))
    wholes = [
        word_spans(own if isinstance(own := parsed(cell), list) else as_typed(cell)) for cell in table.column(text)
    ]
    if rows := [row for row, (_, spans) in enumerate(wholes) if len(spans) != len(labels[row])]:
        remedy = "Give each example a single value, or one for each of its words."
        raise RowError("More than one label, but not one a word,", [table.numbers[r] for r in rows], remedy, table.unit)
    words = table.take([row for row, own in enumerate(labels) for _ in own])
    columns = {label: [one for own in labels for one in own], text: [whole for whole, spans in wholes for _ in spans]}
    columns |= {name: [span[side] for _, spans in wholes for span in spans] for side, name in enumerate(SPAN)}
    return replace(words, columns=words.columns | columns)


def _spans(table: Table, names: Sequence[str], texts: list[Any]) -> list[tuple[int, int]]:
    if len(names) != 2:
        raise InputError(f"Got the span columns {listing(names)}. Name two, as in start,stop.")
    numbers = (pd.to_numeric(pd.Series(table.column(name)).map(as_typed).str.strip(), "coerce") for name in names)
    edges = (own.where(own % 1 == 0, -1).clip(-1, 2**31).astype(int).tolist() for own in numbers)
    spans = list(zip(*edges, strict=True))
    if rows := [row for row, (a, b) in enumerate(spans) if not 0 <= a < b <= len(content(texts[row]))]:
        raise RowError(
            "A span outside its text", rows, "Give whole numbers of characters from 0, and leave the end out."
        )
    return spans
