"""The result of a search by head or position."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.report import interval, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import LABELS, blank, heat_map, legend_below, panels
from layerprobe.errors import InputError, listing


@dataclass(frozen=True, eq=False, repr=False)
class LocateResult(Result):
    """``table`` has ``layer``, then ``head`` or ``position``, then ``metric, value, low, high``."""

    FRAMES = ("predictions", "examples")
    FIGURES = ("map",)

    @property
    def best(self) -> tuple[int, int]:
        """The layer, and the head or position, of least loss on the inner folds. Test rows had no say."""
        return tuple(self.run["best"])

    def summary(self) -> str:
        by, metric = self.run["by"], self.run["headline"]
        rows = self.table[self.table.metric == metric].set_index(["layer", by])
        return (
            f"{by.capitalize()} {self.best[1]} of layer {self.best[0]} is best on the inner folds: held-out "
            f"{metric.replace('r2', 'R²')} {interval(rows.loc[self.best])}. The median of all {len(rows):,} is "
            f"{rows.value.median():.3f}."
        )

    def plot(self, metric: str | None = None, *, figure: Figure | None = None) -> Figure:
        """A heat map, by default of accuracy or R²."""
        rows = self.table[self.table.metric == (metric := metric or self.run["headline"])]
        if rows.empty:
            raise InputError(f"There is no metric {metric!r}. Choose from {listing(self.table.metric.unique())}.")
        cells = rows.pivot(index=self.run["by"], columns="layer", values="value")
        with panels(figure, 1, (5.4, 3.2)) as (figure, (ax,)):
            heat_map(ax, cells, LABELS.get(metric, metric))
            place = cells.columns.get_loc(self.best[0]), cells.index.get_loc(self.best[1])
            ax.plot(*place, "o", color="black", mfc="white", markersize=4, label="the best on the inner folds")
            legend_below(figure, [ax])
        return figure

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = "A probe for each cell, on held-out rows. The brightest is partly luck: quote the marked one."
        yield "map", self.plot(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        keys, metrics = ["layer", self.run["by"]], ("accuracy", "auroc", "ece", "r2", "spearman")
        top = self.table[self.table.metric == self.run["headline"]].nlargest(20, "value")[keys].merge(self.table)
        shown = [metric for metric in metrics if (top.metric == metric).any()]
        return {"The highest on the test rows, with 95% intervals": with_intervals(top, keys, shown)}
