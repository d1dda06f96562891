"""The routing study's figures."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from layerprobe.analysis.report import ranges
from layerprobe.analysis.routing.tables import ROUTER, SCALED
from layerprobe.analysis.style import (
    LABELS,
    REFERENCE_STYLE,
    draw,
    heat_map,
    legend_below,
    panels,
    rows_of,
    series_style,
)
from layerprobe.gumbel import REFERENCE

SHOWN_GAMMA = 0.01
_SCALED_STYLE: dict[str, Any] = {"color": "black", "linestyle": "-."}
_RANDOM_STYLE: dict[str, Any] = {"color": "#8A9299", "marker": "x"}


def by_layer(table: pd.DataFrame, settings: Mapping[str, Any], figure: Figure | None) -> Figure:
    repeats = settings["repeats"]
    with panels(figure, 2, (7.2, 3.4)) as (figure, axes):
        for ax, metric in zip(axes, ("accuracy", "ece"), strict=True):
            for label, rows, style in _series(ax, table, settings, f"{metric}_repeats" if repeats > 1 else metric):
                draw(ax, rows, label, band=repeats > 1, **style)
            draw(ax, rows_of(table, REFERENCE, metric), REFERENCE, **REFERENCE_STYLE)
            ax.set(ylabel=LABELS[metric])
        draw(axes[1], rows_of(table, SCALED, "ece"), SCALED, **_SCALED_STYLE)
        draw(axes[1], rows_of(table, SCALED, "ece_floor"), "its ECE floor", color="black", linestyle=":")
        axes[1].set(ylim=(0, None))
        title = f"Lines: mean of {repeats} repeats. Bands: their range" if repeats > 1 else "One draw for each point"
        legend_below(figure, axes, title=title)
    return figure


def differences(table: pd.DataFrame, settings: Mapping[str, Any], figure: Figure | None) -> Figure:
    with panels(figure, 1, (7.2, 4.8), rows=2) as (figure, axes):
        for ax, metric in zip(axes, ("accuracy", "ece"), strict=True):
            series = list(_series(ax, table, settings, f"{metric}_vs_top_k"))
            for index, (label, rows, style) in enumerate(series):
                x = style.pop("x")
                dodge = 0 if settings["together"] else 0.7 * ((index + 0.5) / len(series) - 0.5)
                rows = rows.assign(**{x: rows[x].astype(float) + dodge})
                draw(ax, rows, label, x=x, linestyle="none" if rows[x].notna().any() else "-", **style)
                ax.vlines(rows[x], rows.low, rows.high, color=style["color"], linewidth=0.7)
            ax.axhline(0, label=REFERENCE, **REFERENCE_STYLE)
            ax.set(ylabel=f"{LABELS[metric]} minus top_k's")
        draw(axes[1], rows_of(table, SCALED, "ece_vs_top_k"), SCALED, **_SCALED_STYLE)
        legend_below(figure, axes, title="Bars: paired 95% intervals over questions")
    return figure


def routers(table: pd.DataFrame, overlap: pd.DataFrame, experts: pd.DataFrame, figure: Figure | None) -> Figure:
    noises = table.variant[table.metric == "jaccard"].unique()
    with panels(figure, 2, (7.2, 5.4), rows=2) as (figure, (mean, spread, entropy, load)):
        for index, (variant, shade) in enumerate(zip(noises, np.linspace(0, 0.9, len(noises)), strict=True)):
            style: dict[str, Any] = series_style(index) | {"color": colormaps["viridis"](shade)}
            draw(mean, rows_of(table, variant, "jaccard"), variant, band=True, **style)
        mean.set(xlabel="Layer", ylabel="Mean Jaccard similarity", title="Brittleness")

        counts = overlap[overlap.gamma == SHOWN_GAMMA].pivot(index="jaccard", columns="layer", values="tokens")
        heat_map(spread, _all_layers(counts / counts.sum()), "Share of tokens", norm=LogNorm(1e-4, 1, clip=True))
        ticks = np.unique(np.linspace(0, len(counts) - 1, 9).round().astype(int))
        spread.set_yticks(ticks, [f"{value:.2f}" for value in counts.index[ticks]])
        spread.set(ylabel="Jaccard similarity", title=f"Its distribution at gamma = {SHOWN_GAMMA}")

        counts = experts.pivot(index="expert", columns="layer", values="tokens")
        draw(entropy, rows_of(table, ROUTER, "entropy"), "router entropy", band=True, color="black", marker="o")
        entropy.axhline(np.log(len(counts)), label="entropy of a uniform router", color="#8A9299", linestyle=":")
        entropy.set(xlabel="Layer", ylabel="Mean entropy (nats)", title="Router entropy")
        heat_map(load, _all_layers(counts / counts.mean()), "Load (1 is an even share)", vmin=0)
        load.set(ylabel="Expert", title="Expert load")
        legend_below(figure, [mean, entropy], title="Bands: 95% intervals over questions")
    return figure


def _series(
    ax: Axes, table: pd.DataFrame, settings: Mapping[str, Any], metric: str
) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """The lines of a panel, whose x axis this labels: one for each rule, or for layers together just one."""
    rows = table[(table.metric == metric) & ~table.variant.isin([REFERENCE, SCALED])]
    x = "temperature" if settings["together"] else "layer"
    ax.set(
        xlabel=f"Temperature in layers {ranges(settings['layers'])}" if settings["together"] else "Layer that samples"
    )
    drawn = rows[rows.variant != "random_k"]
    lines = [("sample_k", drawn.sort_values(x))] if settings["together"] else drawn.groupby("variant", sort=False)
    for index, (label, own) in enumerate(lines):
        yield str(label), own, series_style(index) | {"x": x}
    if settings["random_k"]:
        level = {"marker": None} if settings["together"] else {}
        yield "random_k", rows[rows.variant == "random_k"], _RANDOM_STYLE | level | {"x": x}


def _all_layers(by_layer: pd.DataFrame) -> pd.DataFrame:
    return by_layer.reindex(columns=range(by_layer.columns.min(), by_layer.columns.max() + 1))  # dense ones stay blank
