"""Pairs that differ in one respect: a target after two contexts, or a good and a bad sentence."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from layerprobe.data.columns import named_column
from layerprobe.data.tables import Table, as_typed, check_filled, plain_name, read_table
from layerprobe.errors import InputError, RowError, renumbered
from layerprobe.texts import check_texts

CONDITIONS = ("match", "mismatch")
_NAMES = {
    "match": ("match", "match_context", "matching", "sentence_good", "good", "good_sentence", "grammatical"),
    "mismatch": ("mismatch", "mismatch_context", "mismatching", "sentence_bad", "bad", "bad_sentence", "ungrammatical"),
    "target": ("target", "continuation"),
}


@dataclass(frozen=True, repr=False)
class Pairs:
    """``rows`` has ``file, source, match, mismatch``, and perhaps ``target`` and ``group``."""

    rows: pd.DataFrame
    unit: str
    settings: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Pairs({len(self):,} rows, {self.settings})"

    @contextmanager
    def as_in_source(self) -> Iterator[None]:
        """Within this block, errors name rows as the source does. Rows of ``mismatch`` follow all of ``match``."""
        try:
            yield
        except RowError as error:
            rows = self.rows.iloc[sorted({row % len(self) for row in error.rows})]
            file = rows.file.iloc[0]
            raise RowError(error.cause, rows.source[rows.file == file], error.remedy, f"{file}, {self.unit}") from None


def read_pairs(
    source: Any,
    *,
    match: str | None = None,
    mismatch: str | None = None,
    target: str | None = None,
    group: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Pairs:
    """Read BLiMP or a plain table, from whatever :func:`read_examples` takes, or from a list of files.

    ``match`` and ``mismatch`` name columns of whole sentences or, if there is a ``target`` column, of the contexts
    that it follows. Pairs that share a ``group`` are resampled together.
    """
    if isinstance(source, Pairs):
        return source
    named = {"match": match, "mismatch": mismatch, "target": target, "group": group}
    expected = [*filter(None, named.values()), *(name for names in _NAMES.values() for name in names)]
    is_several = isinstance(source, list | tuple) and source and isinstance(source[0], str | Path)
    tables = [read_table(one, expected, sheet=sheet, encoding=encoding) for one in (source if is_several else [source])]
    parts = [_rows(table, named) for table in tables]
    if len({tuple(part) for part in parts}) > 1:
        raise InputError("Only some of the files have a target. Give sentences and contexts to separate runs.")
    rows, name = pd.concat(parts, ignore_index=True), ", ".join(table.name for table in tables)
    rows = rows.iloc[Table(name, {}, list(range(len(rows)))).sample(limit, seed).numbers].reset_index(drop=True)
    settings = {"data": name, "whole_sentences": "target" not in rows, "limit": limit, "sample_seed": limit and seed}
    return Pairs(rows, tables[0].unit, settings)


def _rows(table: Table, named: dict[str, str | None]) -> pd.DataFrame:
    columns = {role: named[role] or named_column(table, role, _NAMES[role]) for role in CONDITIONS}
    if named["target"] or table.columns.keys() & _NAMES["target"]:
        columns["target"] = named["target"] or named_column(table, "target", _NAMES["target"])
    if len(set(map(plain_name, columns.values()))) < len(columns):
        raise InputError("One column is named for two of match, mismatch and target. Give each its own.")
    rows = pd.DataFrame({"file": table.name, "source": table.numbers})
    with renumbered(table.numbers, f"{table.name}, {table.unit}"):
        for role, name in columns.items():
            cells = table.column(name)
            if nested := [row for row, cell in enumerate(cells) if isinstance(cell, list | dict)]:
                raise RowError(f"A list as the {role}", nested, "Give plain text.")
            check_texts(texts := [as_typed(cell).strip() for cell in cells])
            rows[role] = texts
        if named["group"]:
            rows["group"] = [plain_name(as_typed(cell)) for cell in table.column(named["group"])]
            check_filled(rows.group.tolist(), "No group")
    return rows
