"""From a file, a DataFrame, a list or a data set to named columns."""

import ast
import codecs
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import openpyxl
lazy import pyarrow.parquet

from layerprobe.data.delimited import Grid, filled, parse_delimited
from layerprobe.data.words import conllu_records
from layerprobe.errors import InputError, RowError, first_line, listing

MAX_BYTES = 2 * 10**9
MAX_ROWS = 2_000_000
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_SEPARATORS, *_JSON, ".parquet", ".xlsx", ".conllu")
_TITLE_ROWS = 30


@dataclass(frozen=True)
class Table:
    """Columns by their names in lower case. Row ``i`` is ``unit`` number ``numbers[i]`` of the source."""

    name: str
    columns: dict[str, list[Any]]
    numbers: list[int]
    unit: str = "row"

    def column(self, name: str) -> list[Any]:
        if plain_name(name) not in self.columns:
            raise InputError(f"{self.name} has no column {name!r}. Its columns are {listing(self.columns, 20)}.")
        return self.columns[plain_name(name)]

    def sample(self, limit: int | None, seed: int, by: str | None = None) -> Self:
        """A seeded sample in source order, of rows or of the values of the column ``by``.

        A larger one holds every smaller one, so a store is reused.
        """
        if limit is None:
            return self
        if limit < 1 or seed < 0:
            raise InputError(f"Got limit={limit} and seed={seed}. Give a limit from 1 and a seed from 0.")
        units = pd.factorize(pd.Series(self.column(by)).map(str))[0] if by else np.arange(len(self.numbers))
        return self.take(
            np.flatnonzero(np.isin(units, np.random.default_rng(seed).permutation(units.max() + 1)[:limit]))
        )

    def take(self, rows: Collection[int]) -> Self:
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, numbers=[self.numbers[row] for row in rows])


def read_table(
    source: Any,
    expected: Collection[str] = (),
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    headerless: Sequence[str] | None = None,
) -> Table:
    """``expected`` column names help to tell the header from a title above it.

    ``headerless`` names the columns of a table of just that width whose first row ends in a single letter.
    """
    if headerless and isinstance(source, pd.DataFrame) and list(source.columns) == list(range(len(headerless))):
        source = source.set_axis(headerless, axis=1)
    if not isinstance(source, str | Path):
        return _from_object("The table", source)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    try:
        codecs.lookup(encoding := encoding or "utf-8")
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Give one such as cp1252 or utf-16.") from None
    with _explained(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**9} GB. Split it, or drop columns.")
        if suffix not in _SUFFIXES:
            raise InputError(f"Cannot tell what {path} holds. Save it as one of {', '.join(_SUFFIXES)}.")
        if suffix == ".parquet":
            _check_rows(path.name, pyarrow.parquet.read_metadata(path).num_rows)
            return _from_records(path.name, list(enumerate(pyarrow.parquet.read_table(path).to_pylist())))
        if suffix == ".xlsx":
            return _from_grid(path.name, _worksheet(path, sheet, expected), "row", expected, headerless)
        text = path.read_text(encoding).removeprefix("\ufeff")
        if suffix == ".conllu":
            return _from_records(path.name, conllu_records(path.name, text), "line")
        if suffix in _JSON:
            return _from_json(path.name, text)
        return _from_grid(path.name, parse_delimited(text, _SEPARATORS[suffix]), "line", expected, headerless)


def plain_name(name: Any) -> str:
    return "" if name is None else " ".join(str(name).split()).casefold()


def is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def check_filled(cells: Sequence[Any], cause: str) -> None:
    if rows := [row for row, cell in enumerate(cells) if is_empty(cell)]:
        raise RowError(cause, rows, "Fill them in, or remove those rows.")


def parsed(cell: Any) -> Any:
    """The list or mapping that a cell holds as JSON or as pandas writes it, as a CSV must; otherwise the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(cell)
        # numpy writes no commas, and Python would join its strings into one.
        with suppress(ValueError, SyntaxError, TypeError):
            if repr(value := ast.literal_eval(cell.strip())) == cell.strip():
                return value
    return cell


def as_typed(cell: Any) -> str:
    """A cell as it was typed: spreadsheets and JSON hand back 7 as 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if is_empty(cell) else str(cell)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror or first_line(error)}). Check the path.") from error
    except UnicodeError as error:
        raise InputError(
            f"Cannot decode {path} ({first_line(error)}). Save it as UTF-8, or name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except Exception as error:  # zip, XML, JSON and Arrow each raise their own
        raise InputError(f"Cannot read {path} as {path.suffix} ({first_line(error)}). Save it again.") from error


def _check_rows(name: str, count: int) -> None:
    if not 0 < count <= MAX_ROWS:
        raise InputError(f"{name} has {count:,} rows of data. Give it from 1 to {MAX_ROWS:,}.")


def _worksheet(path: Path, sheet: str | None, expected: Collection[str]) -> Grid:
    """The sheet named, or the only one with data, or the only one with the expected columns."""
    grids = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for page in book.worksheets:
            if sheet is None or plain_name(sheet) == plain_name(page.title):
                page.reset_dimensions()  # some programs record them wrongly
                rows = enumerate(map(list, page.iter_rows(values_only=True)), 1)
                if grid := [(number, cells) for number, cells in rows if filled(cells)]:
                    grids[page.title] = grid
        grids = {title: grid for title, grid in grids.items() if max(_hits(grid, expected)) >= 2} or grids
        if len(grids) != 1:
            raise InputError(
                f"Found data on {len(grids)} sheets of {path.name}. Name one of {listing(book.sheetnames)} "
                "with sheet= (--sheet)."
            )
    return grids.popitem()[1]


def _hits(grid: Grid, expected: Collection[str]) -> list[int]:
    """How many expected column names each of the first rows holds. A cell that recurs in its column is data."""
    known = set(map(plain_name, expected))
    counts = Counter((column, plain_name(cell)) for _, cells in grid[:200] for column, cell in enumerate(cells))
    return [
        sum(name in known and counts[column, name] == 1 for column, name in enumerate(map(plain_name, cells)))
        for _, cells in grid[:_TITLE_ROWS]
    ]


def _from_grid(name: str, grid: Grid, unit: str, expected: Collection[str], headerless: Sequence[str] | None) -> Table:
    _check_rows(name, len(grid))
    width = Counter(filled(cells) for _, cells in grid[-200:]).most_common(1)[0][0]
    # A title mostly fills fewer cells than a row of data; a header may lack one, above an index.
    counts = (filled(cells) + (len(cells) == width == 2 and is_empty(cells[0])) for _, cells in grid[:200])
    wide = [row for row, count in enumerate(counts) if count >= min(width, max(2, width - 1))] or [0]
    hits = dict(enumerate(_hits(grid, expected)))
    # One known name is enough to pass over a title with a separator in it, but not over rows of data.
    start = max((row for row in wide if row in wide[:2] or hits.get(row, 0) > 1), key=lambda row: hits.get(row, 0))
    if headerless:
        whole = (row for row, (_, cells) in enumerate(grid) if filled(cells[len(headerless) - 1 :]))
        first = next(whole, None)
        if first is not None and _lacks_header(grid[first][1], len(headerless), expected):
            grid.insert(start := first, (0, list(headerless)))
    header, rows = grid[start][1], grid[start + 1 :]
    last = max(column for column, title in enumerate(header) if not is_empty(title))
    if long := [number for number, cells in rows if filled(cells[last + 1 :])]:
        remedy = "Name every column in the header, and put quotes around a text that holds the separator."
        raise RowError(f"More cells than the header ({listing(header[: last + 1])}) has", long, remedy, unit)
    _check_distinct(name, header)
    return _from_records(name, [(number, dict(zip(header, cells, strict=False))) for number, cells in rows], unit)


def _lacks_header(first: list[Any], width: int, expected: Collection[str]) -> bool:
    """A header may end in one letter too, if that names an option, but then it has expected names and more letters."""
    cells = list(map(plain_name, first))
    is_header = len(set(map(plain_name, expected)).intersection(cells)) > 1 and len(cells[width - 2]) == 1
    return len(cells[width - 1]) == 1 and not filled(first[width:]) and not is_header


def _from_json(name: str, text: str) -> Table:
    """One document or one a line, whatever the file is called."""
    decoder, values, end, line = json.JSONDecoder(), [], 0, 1
    while found := re.compile(r"\S").search(text, end):
        line += text.count("\n", end, found.start())
        value, end = decoder.raw_decode(text, found.start())
        values.append((line, value))
        line += text.count("\n", found.start(), end)
    return _from_object(name, values[0][1]) if len(values) == 1 else _from_records(name, values, "line")


def _from_object(name: str, source: Any) -> Table:
    if isinstance(source, pd.DataFrame):
        _check_rows(name, len(source))
        _check_distinct(name, list(source.columns))
        source = source.to_dict("records")
    elif hasattr(source, "column_names"):  # a Hugging Face data set
        if isinstance(source, Mapping):
            raise InputError(f"The data set has the splits {listing(source)}. Pass one, as in data['train'].")
        source = _dataset_records(source)
    elif isinstance(source, Mapping):
        source = _mapping_records(name, source)
    if not isinstance(source, Sequence) or isinstance(source, str):
        raise InputError(f"{name} holds a {type(source).__name__}. Give a file, a DataFrame or a list of rows.")
    return _from_records(name, [(number, _as_record(row)) for number, row in enumerate(source)])


def _dataset_records(dataset: Any) -> list[dict[str, Any]]:
    records = list(dataset.with_format(None))
    for column, feature in (dataset.features or {}).items():
        names = getattr(getattr(feature, "feature", feature), "names", None)  # of a ClassLabel, or of a list of them
        for record in records if names else ():
            record[column] = _named(record[column], names)
    return records


def _named(index: Any, names: Any) -> Any:
    if isinstance(index, list):
        return [_named(own, names) for own in index]
    return None if index is None or index < 0 else names[index]  # -1 is unlabelled


def _mapping_records(name: str, source: Mapping[str, Any]) -> list[Any]:
    """Columns by name, pandas's "split" layout, or one list of records beside other facts."""
    if {"columns", "data"} <= source.keys():
        return [dict(zip(source["columns"], row, strict=True)) for row in source["data"]]
    lists = [key for key, rows in source.items() if isinstance(rows, list) and rows and isinstance(rows[0], Mapping)]
    if len(lists) > 1:
        raise InputError(f"{name} holds several lists of rows: {listing(lists)}. Save one of them alone.")
    if lists:
        return source[lists[0]]
    if any(map(pd.api.types.is_scalar, source.values())):
        return [source]
    try:
        return pd.DataFrame(dict(source), dtype=object).to_dict("records")
    except ValueError as error:
        raise InputError(f"{name} is no table ({first_line(error)}). Give columns of one length.") from error


def _as_record(row: Any) -> Any:
    if isinstance(row, list | tuple) and len(row) in (2, 3):
        return dict(zip(("text", "label", "group"), row, strict=False))
    return {"text": row} if isinstance(row, str) else row


def _from_records(name: str, records: list[tuple[int, Any]], unit: str = "row") -> Table:
    if odd := [number for number, record in records if not isinstance(record, Mapping | None)]:
        raise RowError("No named fields", odd, 'Write each row as {"text": ..., "label": ...}.', unit)
    records = [(number, record) for number, record in records if record and not all(map(is_empty, record.values()))]
    _check_rows(name, len(records))
    columns: dict[str, list[Any]] = {}
    for layout in dict.fromkeys(tuple(record) for _, record in records):
        _check_distinct(name, layout)
        columns |= {key: [None] * len(records) for key in map(plain_name, layout) if key and key not in columns}
    cells_of = {key: columns.get(plain_name(key)) for key in {key for _, record in records for key in record}}
    for row, (_, record) in enumerate(records):
        for key, cell in record.items():
            if (cells := cells_of[key]) is not None:
                cells[row] = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    return Table(name, columns, [number for number, _ in records], unit)


def _check_distinct(name: str, header: Sequence[Any]) -> None:
    if twice := [title for title, count in Counter(map(plain_name, header)).items() if title and count > 1]:
        raise InputError(f"{name} has more than one column called {listing(twice)}. Rename or remove the others.")
