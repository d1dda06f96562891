"""The self-contained HTML report, and its short form for a notebook."""

import base64
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import pandas as pd

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("layerprobe.analysis", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Picture(NamedTuple):
    png: bytes
    caption: str

    @property
    def address(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


class Piece(NamedTuple):
    before: str  # what lies between it and the piece before
    text: str
    colour: str
    score: float
    tag: str


class Passage(NamedTuple):
    """A text, coloured piece by piece."""

    pieces: list[Piece]
    verdict: str


def html(
    run: Mapping[str, Any],
    summary: str,
    pictures: Sequence[Picture],
    listings: Mapping[str, pd.DataFrame] | None = None,
    passages: Sequence[Passage] = (),
    legend: str = "",
) -> str:
    """A whole page, or without ``listings`` only the finding and the pictures."""
    page = _PAGES.get_template("finding.html" if listings is None else "report.html")
    return page.render(run=run, summary=summary, pictures=pictures, listings=listings, passages=passages, legend=legend)


def with_intervals(table: pd.DataFrame, keys: Sequence[str], metrics: Collection[str], digits: int = 3) -> pd.DataFrame:
    """A tidy table turned for reading: a column for each metric, with cells such as ``0.912 [0.884, 0.939]``."""
    rows: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in table[table.metric.isin(metrics)].to_dict("records"):
        key = tuple("" if pd.isna(row[name]) else row[name] for name in keys)
        interval = (
            "" if pd.isna(row["low"]) else f" [{row['low']:z.{digits}f},\N{NO-BREAK SPACE}{row['high']:z.{digits}f}]"
        )
        value = f"{row['value']:,.0f}" if row["metric"] in ("n", "layer") else f"{row['value']:z.{digits}f}"
        rows.setdefault(key, dict.fromkeys(metrics, ""))[row["metric"]] = value + interval
    return pd.DataFrame([[*key, *cells.values()] for key, cells in rows.items()], columns=[*keys, *metrics])


def interval(row: Any, digits: int = 3) -> str:
    """A row of a tidy table, for a sentence."""
    ends = f" (95% interval {row.low:z.{digits}f} to {row.high:z.{digits}f})" if pd.notna(row.low) else ""
    return f"{row.value:z.{digits}f}{ends}"


def ranges(numbers: Sequence[int]) -> str:
    """``[1, 2, 3, 7]`` as ``1-3, 7``."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
