"""CSV that a spreadsheet shows as text, and that reads back exactly."""

import io
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

# What starts a formula, and the apostrophe that defuses one, so that defusing can be undone.
_RISKY = r"^(\s*[=+\-@]|[\t\r'])"
_KINDS = {"b": "bool", "i": "int64", "f": "float64"}
_TYPES = {"str": pa.string(), "bool": pa.bool_(), "int64": pa.int64(), "Int64": pa.int64(), "float64": pa.float64()}


def column_types(frame: pd.DataFrame) -> dict[str, str]:
    """``Int64`` is a whole number that may be missing."""
    return {str(name): "Int64" if of == "Int64" else _KINDS.get(of.kind, "str") for name, of in frame.dtypes.items()}


def to_csv(frame: pd.DataFrame) -> bytes:
    defused = _on_text(frame, column_types(frame), lambda text: text.str.replace(_RISKY, r"'\1", regex=True))
    file = io.BytesIO()
    pyarrow.csv.write_csv(pa.Table.from_pandas(defused, preserve_index=False), file)
    return file.getvalue()


def read_csv(path: Path, types: dict[str, str]) -> pd.DataFrame:
    frame = pyarrow.csv.read_csv(
        path,
        read_options=pyarrow.csv.ReadOptions(block_size=2**26),  # a row must fit in one
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types={name: _TYPES[kind] for name, kind in types.items()}),
    ).to_pandas()
    frame = frame.astype({name: kind for name, kind in types.items() if kind != "str"})
    return _on_text(frame, types, lambda text: text.str.removeprefix("'"))


def _on_text(frame: pd.DataFrame, types: dict[str, str], change: Callable[[pd.Series], pd.Series]) -> pd.DataFrame:
    return frame.assign(**{name: change(frame[name]) for name, kind in types.items() if kind == "str"})
