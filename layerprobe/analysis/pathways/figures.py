"""The pathways study's figures. They only draw: nothing here fits, shows or saves."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerprobe.analysis.pathways.samples import PATCHES
from layerprobe.analysis.pathways.tables import GROUPS
from layerprobe.analysis.style import draw, legend_below, panels, series_style
from layerprobe.errors import InputError, listing

if TYPE_CHECKING:
    from layerprobe.analysis.pathways.result import PathwaysResult

_WIDTH = 0.38


def plot_flips(
    results: Mapping[str, PathwaysResult], patch: str = "exact_question", *, figure: Figure | None = None
) -> Figure:
    """Each group's flip rate under a patch, by data set, with a panel for each result, such as one for each model."""
    if not isinstance(results, Mapping) or not results or not all("patch" in own.table for own in results.values()):
        raise InputError("Pass results of pathways() by name, as in {'small': result}.")
    table = pd.concat([own.table for own in results.values()])
    if patch not in (known := [*PATCHES, "random_knockout", "answer_only"]):
        raise InputError(f"There are no flip rates for {patch!r}. Choose from {listing(known)}.")
    names, control = list(table.dataset.unique()), "random" if patch == "exact_question" else None
    shape = {"columns": 1, "rows": len(results), "size": (min(7.2, 3.2 + len(names)), 0.9 + 2.3 * len(results))}
    with panels(figure, **shape) as (figure, axes):  # type: ignore[arg-type]
        for ax, (title, result) in zip(axes, results.items(), strict=True):
            _bars(ax, result.table, names, patch, control)
            ax.set(title=title[:60], ylabel=f"Flip rate, {patch} (%)")
            ax.set_ylim(0, 102)
            if figure.get_figwidth() < 1.1 * len(names):
                ax.tick_params("x", rotation=55, labelrotation_mode="xtick")
        legend_below(figure, axes, 3, title="Whiskers: 95% intervals. n: samples in each group")
    return figure


def layers(rows: pd.DataFrame, table: pd.DataFrame, figure: Figure | None) -> Figure:
    names = rows.dataset.unique()
    columns, lines = min(3, len(names)), math.ceil(len(names) / 3)
    with panels(figure, columns, (min(7.2, 1.6 + 2.8 * columns), 0.9 + 2.2 * lines), lines) as (figure, axes):
        for ax, name in zip(axes, names, strict=False):
            own = rows[(rows.dataset == name) & (rows.metric == "probability_change")]
            for index, group in enumerate(GROUPS):
                draw(ax, own[own.group == group], group, band=True, **series_style(index))
            best = table.value[(table.dataset == name) & (table.metric == "layer")].iloc[0]
            ax.axvline(best, color="black", linestyle=":", label="the chosen layer")
            ax.set(title=name[:30], xlabel="Probe layer")
            ax.sharey(axes[0])
            ax.autoscale(axis="y")
        figure.supylabel("Probability change (points)", size=8)
        for ax in axes[len(names) :]:
            ax.set_axis_off()
        legend_below(figure, axes, 3, title="Knockout up to the probe's layer. Bands: 95% intervals")
    return figure


def _bars(ax: Axes, table: pd.DataFrame, names: list[str], patch: str, control: str | None) -> None:
    def picked(group: str, patch: str | None, metric: str) -> pd.DataFrame:
        rows = table[(table.group == group) & (table.patch == patch) & (table.metric == metric)]
        return rows.set_index("dataset").reindex(names)

    for index, group in enumerate(GROUPS):
        rates, colour = picked(group, patch, "flip_rate"), series_style(index)["color"]
        places = np.arange(len(names)) + (index - 0.5) * _WIDTH
        ax.bar(places, rates.value, _WIDTH, color=colour, alpha=0.85)
        ax.vlines(places, rates.low, rates.high, color="black", linewidth=1)
        ax.plot([], [], "s", color=colour, markersize=7, label=group)
    for index, group in enumerate(GROUPS if control else ()):
        places, rates = np.arange(len(names)) + (index - 0.5) * _WIDTH + _WIDTH / 4, picked(group, control, "flip_rate")
        ax.plot(
            places, rates.value, "D", color="black", mfc="white", markersize=4, clip_on=False, label="random control"
        )
    counts = zip(*(picked(group, patch, "n").value for group in GROUPS), strict=True)
    below = ["no result" if np.isnan(q) else f"n = {q:,.0f} and {a:,.0f}" for q, a in counts]
    ax.set_xticks(range(len(names)), [f"{name[:20]}\n{own}" for name, own in zip(names, below, strict=True)])
    ax.set_xlim(-0.6, len(names) - 0.4)
    ax.grid(visible=False, axis="x")
