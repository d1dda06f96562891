"""CSV and its relatives, as rows of strings. Nothing is converted, so ``NA`` and ``007`` stay as typed."""

import csv
import io
from collections import Counter
from itertools import islice
from typing import Any

from layerprobe.errors import RowError

Grid = list[tuple[int, list[Any]]]  # each row that is not empty, with its number in the file

_SEPARATORS = ",;\t|"
_SAMPLE = 200  # rows


def parse_delimited(text: str, usual: str) -> Grid:
    """The separator is the one that cuts the first rows most evenly; ``usual`` wins a tie."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        separator = max(usual + _SEPARATORS, key=lambda mark: _evenness(text, mark))
        return _tab_separated(text) if separator == "\t" else _rows(text, separator)
    finally:
        csv.field_size_limit(limit)


def filled(cells: list[Any]) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in cells)


def _evenness(text: str, separator: str) -> float:
    rows = csv.reader(io.StringIO(text[: 2**22]), delimiter=separator)
    widths = [len(cells) for cells in islice(filter(filled, rows), _SAMPLE)]
    share = max((count for width, count in Counter(widths).items() if width > 1), default=0) / max(1, len(widths))
    return share if share >= 0.4 or widths[:1] != [1] else 0  # a mark in a few texts of a single column is no separator


def _rows(text: str, separator: str, **dialect: Any) -> Grid:
    # "a, b" on every line is a way of typing the separator; a space in only some cells is text.
    lines = [line for line in text[: 2**16].splitlines()[:-1] if separator in line]
    spaced = bool(lines) and all(line.count(separator) == line.count(separator + " ") for line in lines)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=spaced, **dialect)
    grid, line = [], 1
    try:
        for cells in reader:
            if filled(cells):
                grid.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        remedy = 'Put the whole cell in quotes, and double each quote inside it ("").'
        raise RowError("A stray or unclosed quotation mark", [line], remedy, "line") from None
    return grid


def _tab_separated(text: str) -> Grid:
    """Spreadsheets quote the cells of a TSV, while corpora such as GLUE leave quotation marks as text."""
    plain = _rows(text, "\t", quoting=csv.QUOTE_NONE)
    try:
        quoted = _rows(text, "\t")
    except RowError:
        return plain
    # If each line is a whole row, a quote that spans lines was two quotation marks in two texts.
    widths = {line: len(cells) for line, cells in plain}
    swallowed = widths.keys() - {line for line, _ in quoted}
    around = {widths.get(line + step) for line in swallowed for step in (-1, 0)}
    return plain if around == {len(quoted[-1][1]) if quoted else 0} else quoted
