"""The look that all figures share, and the marks that they are drawn with."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
lazy from matplotlib import pyplot

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
MARKERS = "os^Dv<P>X*"
REFERENCE_STYLE: dict[str, Any] = {"color": "#D55E00", "linestyle": "--"}
LABELS = {"accuracy": "Accuracy", "ece": "ECE", "auroc": "AUROC", "nll": "Log loss", "brier": "Brier score"}
LABELS |= {"surprisal": "Surprisal (nats)", "gain": "Gain (nats)", "r2": "R²", "spearman": "Spearman's rho"}

_UNSIZED = mpl.rcParamsDefault["figure.figsize"]
_COLUMN = 4.5  # inches, at most
_LETTERS = 17  # to an inch
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8EBEE",
    "lines.linewidth": 1.1,
    "lines.markersize": 2.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a user's "$" is a dollar sign
    "text.usetex": False,
}


@contextmanager
def panels(
    figure: Figure | None, columns: int, size: tuple[float, float], rows: int = 1
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Axes in our style, on the given figure or on a new one that pyplot will show.

    A figure that was given a size keeps it. In a paper's column, its panels stand one above another.
    """
    if figure is None:
        figure = pyplot.figure(figsize=size)
    elif np.allclose(figure.get_size_inches(), _UNSIZED):
        figure.set_size_inches(size)
    elif figure.get_figwidth() < min(_COLUMN, size[0]):
        rows, columns = rows * columns, 1
    with mpl.rc_context(_STYLE):
        figure.set_layout_engine("constrained")
        yield figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def blank() -> Figure:
    """For a report: unknown to pyplot, and of no size that a user's style has set."""
    return Figure(_UNSIZED)


def series_style(index: int) -> dict[str, Any]:
    """A colour and a marker, so that series also differ in greyscale."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def draw(ax: Axes, rows: pd.DataFrame, label: str, *, band: bool = False, x: str = "layer", **style: Any) -> None:
    """One series of a tidy table against depth; a level line if it has no layer."""
    if rows.empty:
        return
    if rows[x].isna().all():
        ax.axhline(rows.value.iloc[0], label=label, **style)
        return
    depth = rows[x].astype(float)
    (line,) = ax.plot(depth, rows.value, label=label, **style)
    if band and len(rows) > 1:
        ax.fill_between(depth, rows.low, rows.high, color=line.get_color(), alpha=0.14, linewidth=0)
    elif band:
        ax.vlines(depth, rows.low, rows.high, color=line.get_color(), alpha=0.4)
    if x == "layer":
        whole_ticks(ax.xaxis)


def heat_map(ax: Axes, cells: pd.DataFrame, label: str, **scale: Any) -> None:
    """A cell for each entry, evenly spaced, with the frame's index up the side and its columns along the foot."""
    image = ax.imshow(cells.astype(float), origin="lower", aspect="auto", cmap="cividis", **scale)
    ax.figure.colorbar(image, ax=ax, label=label, format="{x:g}")  # our style would not render math text
    for axis, names, most in ((ax.xaxis, cells.columns, 8), (ax.yaxis, cells.index, 12)):
        is_numbered = pd.api.types.is_numeric_dtype(names)
        places = range(0, len(names), -(-len(names) // most) if is_numbered else 1)
        axis.set_ticks(places, [f"{names[place]:,}" if is_numbered else str(names[place])[:20] for place in places])
        axis.set_label_text(str(names.name or "").replace("_", " ").capitalize())
    if sum(len(tick.get_text()) for tick in ax.get_xticklabels()) > 24:
        ax.tick_params("x", rotation=45, labelrotation_mode="xtick")
    ax.grid(False)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))


def rows_of(table: pd.DataFrame, variant: str, metric: str) -> pd.DataFrame:
    return table[(table.variant == variant) & (table.metric == metric)]


def legend_below(figure: Figure, axes: Sequence[Axes], columns: int = 4, title: str = "", **options: Any) -> None:
    # Collected by hand, because matplotlib would drop a user's label that starts with "_".
    marks = {str(mark.get_label()): mark for ax in axes for mark in ax.lines}
    marks = {label: mark for label, mark in marks.items() if not label.startswith("_child")}
    labels, room = [label if len(label) <= 48 else label[:47] + "…" for label in marks], _room(figure)

    def width(count: int) -> int:
        return sum(7 + max(map(len, part), default=0) for part in np.array_split(labels, count))

    columns = max(count for count in range(1, columns + 1) if count == 1 or width(count) <= room)
    options |= {"loc": "outside lower center", "ncols": columns, "title": wrapped(figure, title)}
    legend = figure.legend(marks.values(), [" "] * len(marks), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def wrapped(figure: Figure, text: str) -> str:
    return textwrap.fill(text, _room(figure))


def _room(figure: Figure) -> int:
    return max(20, int(_LETTERS * figure.get_figwidth()))


def rendered(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    file = io.BytesIO()
    with mpl.rc_context(_STYLE):
        figure.savefig(file, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    figure.set_layout_engine("none")  # it is laid out now, and doing so again would cost as much as drawing
    return file.getvalue()
