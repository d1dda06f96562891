"""The confidence study's figures. They only draw: nothing here fits, shows or saves."""

from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from layerprobe.analysis.metrics import risk_coverage
from layerprobe.analysis.style import COLOURS, LABELS, MARKERS, draw, legend_below, panels, series_style, wrapped
from layerprobe.errors import InputError

if TYPE_CHECKING:
    from layerprobe.analysis.confidence.result import ConfidenceResult

_GREY = "#8A9299"
_COLOURS = {
    "logits": COLOURS[2],
    "verbal": COLOURS[4],
    "zero_shot": COLOURS[5],
    "sampling": COLOURS[3],
    "probe": COLOURS[1],
    "lora": "#B8AC1E",
    "lora_prompt": COLOURS[0],
    "layer_probe": "#30363C",
}
_PANELS = {"ece": "ECE (lower is better)", "auroc": "AUROC (higher is better)"}


def at_largest(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["size"].isna() | (table["size"] == table["size"].max()).fillna(False)]


def plot_methods(results: Mapping[str, ConfidenceResult], *, figure: Figure | None = None) -> Figure:
    """Bars of ECE and AUROC for each method, with a column for each result, such as multiple choice and open."""
    count = _counted(results)
    shape = {"columns": 2, "size": (7.2, 3.3)} if count == 1 else {"columns": count, "rows": 2, "size": (7.2, 5.2)}
    with panels(figure, **shape) as (figure, axes):  # type: ignore[arg-type]
        for index, (metric, (title, result)) in enumerate(product(_PANELS, results.items())):
            ax, table, base = axes[index], at_largest(result.table), 0.5 * (metric == "auroc")
            rows = table[table.metric == metric]
            places, colours = np.arange(len(rows)), [_COLOURS.get(name, _GREY) for name in rows.method]
            ax.bar(places, rows.value - base, bottom=base, color=colours, alpha=0.85)
            ax.vlines(places, rows.low, rows.high, color="black", linewidth=1)
            ax.set_xticks(places, rows.method, rotation=45, ha="right", rotation_mode="anchor")
            ax.axhline(base, color=_GREY, linewidth=0.8)
            ax.grid(visible=False, axis="x")
            ax.use_sticky_edges = metric == "ece"
            if index % count:
                ax.sharey(axes[index - 1])
                ax.autoscale(axis="y")  # sharing alone keeps the first panel's limits
            if ax.get_position().x0 == axes[0].get_position().x0 or count == 1:
                ax.set(ylabel=_PANELS[metric])
            ax.set(title=title[:40])
        note = "Whiskers: 95% bootstrap intervals over test questions. AUROC bars start at chance."
        figure.supxlabel(wrapped(figure, note), size=8)
    return figure


def plot_sizes(
    results: Mapping[str, ConfidenceResult], method: str | None = None, *, figure: Figure | None = None
) -> Figure:
    """ECE and AUROC against training-set size: a line and band for each result and trained method, or for ``method``.

    ``zero_shot`` and ``sampling`` are dashed, as the mean over the results.
    """
    _counted(results)
    table = pd.concat([result.table.assign(name=name) for name, result in results.items()], ignore_index=True)
    trained = table[table["size"].notna() & (table.method == (method or table.method))]
    if trained.empty:
        raise InputError(f"These results have no {method or 'trained method'}. Run the study with it, and with sizes.")
    series = trained.groupby(["name", "method"], sort=False)
    repeated = all(rows.metric.str.endswith("_repeats").any() for _, rows in series)
    with panels(figure, 2, (7.2, 3.6)) as (figure, axes):
        for ax, metric in zip(axes, _PANELS, strict=True):
            for index, ((name, own), rows) in enumerate(series):
                style: dict[str, Any] = {"color": _COLOURS.get(own, _GREY), "marker": MARKERS[index % len(MARKERS)]}
                style = style if len(results) == 1 else series_style(index)
                rows, label = rows[rows.metric == metric + "_repeats" * repeated], f"{name} {own}".strip()
                draw(ax, rows, label, band=True, x="size", markersize=3.5, **style)
            for baseline, colour, dashes in (("zero_shot", "black", (5, 2)), ("sampling", _GREY, (2, 2))):
                if len(values := table.value[(table.method == baseline) & (table.metric == metric)]):
                    ax.axhline(
                        values.mean(), label=baseline + " (mean)" * (len(values) > 1), color=colour, dashes=dashes
                    )
            ax.set(xlabel="Training answers", ylabel=_PANELS[metric], xscale="log")
            ax.xaxis.set_major_locator(FixedLocator(sorted(set(trained["size"])), nbins=6))
            ax.xaxis.set_major_formatter("{x:,.0f}")
            ax.minorticks_off()
        title = "Bands: the range of the repeats" if repeated else "Bands: 95% bootstrap intervals over test questions"
        legend_below(figure, axes, 3, title=title)
    return figure


def layers(rows: pd.DataFrame, table: pd.DataFrame, figure: Figure | None) -> Figure:
    right = table.value[table.metric == "answer_accuracy"].iloc[0]
    with panels(figure, 3, (7.2, 2.8)) as (figure, axes):
        for ax, metric in zip(axes, ("accuracy", "ece", "auroc"), strict=True):
            own = rows[(rows.metric == metric) & (rows.method == rows.method.iloc[0])]
            draw(ax, own, own.method.iloc[0], band=True, color="black", marker="o")
            ax.set(xlabel="Layer", ylabel=LABELS[metric])
        axes[0].axhline(max(right, 1 - right), color=_GREY, linestyle=":", label="the commoner verdict")
        axes[1].set_ylim(0, None)
        legend_below(figure, axes, title="Band: 95% interval")
    return figure


def risk(predictions: pd.DataFrame, figure: Figure | None) -> Figure:
    with panels(figure, 1, (4.8, 3.8)) as (figure, (ax,)):
        for index, (method, rows) in enumerate(predictions.groupby("method", sort=False)):
            _, coverage, error = risk_coverage(rows.log_odds.to_numpy(), rows.correct.to_numpy())
            style: dict[str, Any] = series_style(index) | {"color": _COLOURS.get(str(method), _GREY)}
            ax.plot(coverage, error, label=method, markevery=max(1, len(error) // 12), markersize=3.5, **style)
        ax.set(xlabel="Coverage (share of answers kept)", ylabel="Risk (share of those wrong)", xlim=(0, 1.01))
        legend_below(figure, [ax])
    return figure


def _counted(results: Any) -> int:
    if not isinstance(results, Mapping) or not results or not all("method" in r.table for r in results.values()):
        raise InputError("Pass results of confidence() by name, as in {'open': result}.")
    return len(results)
