"""The result of a transfer study."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.report import interval, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import LABELS, blank, draw, heat_map, legend_below, panels, series_style
from layerprobe.errors import InputError, listing

KEYS = ["train", "test", "train_layer", "layer"]


@dataclass(frozen=True, eq=False, repr=False)
class TransferResult(Result):
    """``table`` has ``train, test, train_layer, layer, metric, value, low, high``. ``layer`` is the one tested."""

    FRAMES = ("predictions", "examples")
    FIGURES = ("datasets", "layers", "by-layer")

    @property
    def best_layers(self) -> dict[str, int]:
        """Each data set's layer of least log loss on its own inner folds."""
        return self.run["best_layers"]

    def summary(self) -> str:
        sentences = []
        for name, best in self.best_layers.items():
            rows = self._at_best("accuracy").query("train == @name").set_index("test")
            text = f"Fitted on {name} at layer {best}, accuracy is {interval(rows.loc[name])} there"
            if len(others := rows.drop(name)):
                text += f" and {interval(others.loc[others.value.idxmin()])} on {others.value.idxmin()}"
                text += ", the least of the others" * (len(others) > 1)
            elif len(moved := self._across_layers(name).loc[best].drop(best)):
                text += f", and from {moved.min():.3f} to {moved.max():.3f} with that probe at other layers"
            sentences.append(text + ".")
        return " ".join(sentences)

    def plot(self, metric: str = "accuracy", *, figure: Figure | None = None) -> Figure:
        """Data set by data set, each probe at its own best layer. For one data set, layer by layer."""
        if len(names := list(self.best_layers)) == 1:
            return self.plot_layers(figure=figure)
        cells = self._at_best(metric).pivot(index="train", columns="test", values="value").loc[names[::-1], names]
        side = min(7.2, 2.6 + 0.5 * len(names))
        with panels(figure, 1, (side, 0.75 * side)) as (figure, (ax,)):
            heat_map(ax, cells, LABELS.get(metric, metric), vmin=0, vmax=max(1, cells.max(axis=None)))
            for (row, column), value in np.ndenumerate(cells):
                ax.text(
                    column, row, f"{value:.2f}", ha="center", va="center", color="white" if value < 0.6 else "black"
                )
            ax.set_yticks(ax.get_yticks(), [f"{name[:20]}\nlayer {self.best_layers[name]}" for name in cells.index])
            ax.set(xlabel="Tested on", ylabel="Fitted on")
        return figure

    def plot_layers(self, *, figure: Figure | None = None) -> Figure:
        """Within each data set, the accuracy of each layer's probe at every layer."""
        columns, lines = min(2, len(self.best_layers)), math.ceil(len(self.best_layers) / 2)
        with panels(figure, columns, (3.6 * columns, 2.9 * lines), lines) as (figure, axes):
            for ax, name in zip(axes, self.best_layers, strict=False):
                heat_map(ax, self._across_layers(name), "Accuracy")
                ax.set(xlabel="Tested at layer", ylabel="Fitted at layer", title=name[:40])
            for ax in axes[len(self.best_layers) :]:
                ax.set_axis_off()
        return figure

    def plot_by_layer(self, train: str | None = None, *, figure: Figure | None = None) -> Figure:
        """How one data set's probes, by default the first's, do on every data set at their own layer."""
        train = train or next(iter(self.best_layers))
        if train not in self.best_layers:
            raise InputError(f"There is no data set {train!r}. Choose from {listing(self.best_layers)}.")
        table = self.table[(self.table.train == train) & (self.table.train_layer == self.table.layer)]
        with panels(figure, 2, (7.2, 3.0)) as (figure, axes):
            for ax, metric in zip(axes, ("accuracy", "auroc"), strict=True):
                for index, (name, rows) in enumerate(table[table.metric == metric].groupby("test", sort=False)):
                    draw(ax, rows, f"tested on {name}", band=True, **series_style(index))
                ax.set(xlabel="Layer", ylabel=LABELS[metric], ylim=(-0.02, 1.02))
            legend_below(figure, axes, 3, title=f"Fitted on {train[:40]}. Bands: 95% intervals")
        return figure

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        if len(self.best_layers) > 1:
            caption = "Held-out accuracy of each data set's best probe."
            yield "datasets", self.plot(figure=blank()), caption
            caption = "A low accuracy with a high AUROC means the right direction and the wrong threshold."
            yield "by-layer", self.plot_by_layer(figure=blank()), caption
        caption = "Each layer's probe on the states of every layer, which are standardised by their own training rows."
        yield "layers", self.plot_layers(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        metrics = ["accuracy", "auroc", "ece"]
        rows = pd.concat(map(self._at_best, metrics))
        return {"Each set's best probe, with 95% intervals": with_intervals(rows, ["train", "layer", "test"], metrics)}

    def _at_best(self, metric: str) -> pd.DataFrame:
        table, best = self.table, self.table.train.map(self.best_layers)
        if not (table.metric == metric).any():
            raise InputError(f"There is no metric {metric!r}. Choose from {listing(table.metric.unique())}.")
        return table[(table.metric == metric) & (table.layer == best) & (table.train_layer == best)]

    def _across_layers(self, name: str) -> pd.DataFrame:
        rows = self.table[(self.table.train == name) & (self.table.test == name) & (self.table.metric == "accuracy")]
        return rows.pivot(index="train_layer", columns="layer", values="value")
