"""The sweep's figures. They only draw: nothing here fits, shows or saves."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.special import betaincinv

from layerprobe.analysis.metrics import Bins
from layerprobe.analysis.style import (
    COLOURS,
    LABELS,
    REFERENCE_STYLE,
    draw,
    legend_below,
    panels,
    rows_of,
    series_style,
)
from layerprobe.analysis.sweep.variants import CONTROL_TASK, RANDOM_WEIGHTS, WORD_MAJORITY
from layerprobe.errors import InputError, listing
from layerprobe.gumbel import REFERENCE

if TYPE_CHECKING:
    from layerprobe.analysis.sweep.result import SweepResult

_STYLES: dict[str, dict[str, Any]] = {
    "probe": {"color": "black", "linewidth": 1.7, "marker": "o", "zorder": 3},
    "mlp": {"color": "#332288", "marker": "*", "markersize": 4},
    "top_k": {"color": REFERENCE_STYLE["color"], "marker": "x"},
    REFERENCE: REFERENCE_STYLE,
    "shuffled": {"color": "#8A9299", "linewidth": 0.8},
    "majority": {"color": "#8A9299", "linestyle": ":"},
    "mean": {"color": "#8A9299", "linestyle": ":"},
    "words": {"color": "#505A64", "linestyle": "-."},
    WORD_MAJORITY: {"color": "#505A64", "linestyle": "-."},
    CONTROL_TASK: {"color": "#882255", "marker": "1", "markersize": 5},
    RANDOM_WEIGHTS: {"color": "#997700", "marker": "+", "markersize": 4},
}
SHOWN = {"accuracy": ("accuracy", "ece"), "r2": ("r2", "spearman")}  # by a task's headline
_CONTROLS = ("shuffled", "majority", "mean", "words", WORD_MAJORITY, CONTROL_TASK, RANDOM_WEIGHTS)


def by_layer(table: pd.DataFrame, figure: Figure | None, metrics: Sequence[str]) -> Figure:
    sampled = [variant for variant in table.variant.unique() if variant.startswith("sample_k")]
    styles = _STYLES | {variant: series_style(index) for index, variant in enumerate(sampled)}
    with panels(figure, 2, (7.2, 3.5)) as (figure, axes):
        for ax, metric in zip(axes, metrics, strict=True):
            for variant in ("probe", "mlp", "top_k", REFERENCE, *sampled, *(() if metric == "ece" else _CONTROLS)):
                rows = rows_of(table, variant, metric).dropna(subset="value")
                draw(ax, rows, variant, band=variant == "probe", **styles[variant])
            ax.set(xlabel="Layer", ylabel=LABELS[metric])
        if metrics[1] == "ece":
            draw(axes[1], rows_of(table, "probe", "ece_floor"), "ECE floor of the probe", color="black", linestyle=":")
            axes[1].set(ylim=(0, None))
        legend_below(figure, axes, title="Band: the probe's 95% interval")
    return figure


def probe_metrics(table: pd.DataFrame, metrics: Sequence[str], figure: Figure | None) -> Figure:
    with panels(figure, len(metrics), (3.6 * len(metrics), 2.8)) as (figure, axes):
        for ax, metric in zip(axes, metrics, strict=True):
            draw(ax, rows_of(table, "probe", metric), "probe", band=True, **_STYLES["probe"])
            ax.set(xlabel="Layer", ylabel=metric.capitalize())
        legend_below(figure, axes, title="Bands: 95% intervals")
    return figure


def predicted(rows: pd.DataFrame, title: str, figure: Figure | None) -> Figure:
    with panels(figure, 1, (3.6, 3.6)) as (figure, (ax,)):
        ax.plot(rows.label, rows.predicted, "o", color=COLOURS[0], alpha=0.4, markeredgewidth=0, rasterized=True)
        ax.axline((rows.label.mean(),) * 2, slope=1, color="#8A9299", linestyle="--", label="no error")
        ax.set(xlabel="Label", ylabel="Prediction", title=title)
        legend_below(figure, [ax])
    return figure


def reliability(predictions: pd.DataFrame, bins: Bins, title: str, figure: Figure | None) -> Figure:
    series = {"confidence": "as fitted", "confidence_scaled": "temperature-scaled"}
    with panels(figure, 2, (7.2, 3.1)) as (figure, (diagram, sizes)):
        diagram.axline((0, 0), slope=1, color="#8A9299", linestyle="--", label="perfect calibration")
        for index, (column, label) in enumerate(series.items()):
            members = bins.members(predictions[column].to_numpy())
            members = members[members.any(1)]
            counts, hits = members.sum(1), members @ predictions.correct.to_numpy()
            confidence = members @ predictions[column].to_numpy() / counts
            low, high = betaincinv(hits + 0.5, counts - hits + 0.5, [[0.025], [0.975]])
            style: dict[str, Any] = series_style(index) | {"markersize": 4}
            diagram.plot(confidence, hits / counts, label=label, **style)
            diagram.vlines(
                confidence,
                np.where(hits, low, 0),
                np.where(hits < counts, high, 1),
                color=style["color"],
                alpha=0.4,
            )
            sizes.plot(confidence, counts, **style)
        start = np.floor(10 * predictions[list(series)].min().min()) / 10
        diagram.set(xlabel="Confidence", ylabel="Accuracy", xlim=(start - 0.01, 1.01), ylim=(-0.02, 1.02))
        sizes.set(xlabel="Confidence", ylabel="Examples in the bin", xlim=diagram.get_xlim(), ylim=(0, None))
        figure.suptitle(title)
        legend_below(figure, [diagram], title="Bars: 95% Jeffreys intervals")
    return figure


def projection(
    points: Mapping[int, Float[np.ndarray, "example 2"]], labels: pd.Series, figure: Figure | None
) -> Figure:
    columns = min(4, len(points))
    rows = -(-len(points) // columns)
    common = sorted(labels.value_counts().index[: len(COLOURS)])
    others = ~labels.isin(common).to_numpy()
    with panels(figure, columns, (max(3.4, 1.8 * columns), 0.5 + 1.9 * rows), rows) as (figure, axes):
        for ax, (layer, xy) in zip(axes, points.items(), strict=False):
            dots: dict[str, Any] = {
                "linestyle": "none",
                "markersize": 2.2,
                "markeredgewidth": 0,
                "alpha": 0.6,
                "rasterized": True,
            }
            if others.any():
                ax.plot(*xy[others].T, label="other classes", color="#BCC2C7", marker="o", **dots)
            for index, label in enumerate(common):
                ax.plot(*xy[(labels == label).to_numpy()].T, label=str(label), **series_style(index), **dots)
            ax.set(title=f"Layer {layer}", xlabel="Component 1", ylabel="Component 2", xticks=[], yticks=[])
        for ax in axes[len(points) :]:
            ax.set_axis_off()
        legend_below(figure, axes, markerscale=2.5)
    return figure


def plot_models(
    results: "Mapping[str, SweepResult] | Sequence[SweepResult]",
    *,
    variant: str = "probe",
    metrics: Sequence[str] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Several sweeps overlaid by relative depth: 0 is the first block's output and 1 the last's."""
    named = (
        results.items() if isinstance(results, Mapping) else [(r.settings.get("model", "array"), r) for r in results]
    )
    series = []
    for name, result in named:
        metrics, rows = metrics or SHOWN[result.HEADLINE], result.table[result.table.variant == variant]
        if missing := set(metrics) - set(rows.metric):
            known = listing(result.table.variant.unique())
            raise InputError(f"{name} has no {listing(missing)} for {variant!r}. It has {known}.")
        series.append((name, rows, result.settings["n_layers"]))
    if not metrics or not series:
        raise InputError("Got no sweeps. Pass results by name, as in {'small': result}.")
    return by_depth(series, metrics, figure)


def by_depth(series: Sequence[tuple[str, pd.DataFrame, int]], metrics: Sequence[str], figure: Figure | None) -> Figure:
    """Each series is a name, one variant's rows, and its model's number of layers."""
    with panels(figure, len(metrics), (3.6 * len(metrics), 3.1)) as (figure, axes):
        for index, (name, table, n_layers) in enumerate(series):
            label = f"{name} ({index + 1})" if name in [own[0] for own in series[:index]] else name
            for ax, metric in zip(axes, metrics, strict=True):
                rows = table[table.metric == metric].assign(depth=lambda own, n=n_layers: own.layer / max(1, n - 1))
                draw(ax, rows, label, band=True, x="depth", **series_style(index))
                ax.set(xlabel="Relative depth", ylabel=LABELS.get(metric, metric))
        legend_below(figure, axes, title="Bands: 95% intervals", columns=2)
    return figure
