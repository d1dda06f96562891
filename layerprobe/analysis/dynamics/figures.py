"""Figures against the training step. They only draw: nothing here fits, shows or saves."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from layerprobe.analysis.style import LABELS, draw, heat_map, legend_below, panels, series_style

_BLACK = {"color": "black", "marker": "o"}
_SERIES = {  # by panel, each line's condition and metric, and its label and style
    "surprisal": {
        ("match", "match"): ("match", series_style(0)),
        ("mismatch", "mismatch"): ("mismatch", series_style(1)),
    },
    "gain": {("both", "gain"): ("match against mismatch", _BLACK)},
    "accuracy": {
        ("both", "accuracy"): ("match against mismatch", _BLACK),
        ("probe", "accuracy"): ("the best layer's probe", series_style(2)),
    },
}


def curves(table: pd.DataFrame, ideal: Mapping[str, float], figure: Figure | None) -> Figure:
    series = dict(list(table.assign(step=table.step.fillna(0)).groupby(["condition", "metric"])))
    shown = {name: lines for name, lines in _SERIES.items() if lines.keys() & series.keys()}
    with panels(figure, len(shown), (min(7.2, 3.6 * len(shown)), 2.9)) as (figure, axes):
        for ax, (name, lines) in zip(axes, shown.items(), strict=True):
            for key in filter(series.__contains__, lines):
                label, style = lines[key]
                draw(ax, series[key], label, band=True, x="step", **style)
                if key[1] in ideal:
                    ax.axhline(ideal[key[1]], color="#505A64", linestyle=":", label="the ideal predictor")
            ax.set(ylabel=LABELS[name])
            step_axis(ax, table.step)
        legend_below(figure, axes, title="Bands: 95% intervals")
    return figure


def layer_by_step(rows: pd.DataFrame, variant: str, metric: str, figure: Figure | None) -> Figure:
    cells = rows.pivot(index="layer", columns="step", values="value").rename_axis(
        columns="training step, a column for each one measured"
    )
    with panels(figure, 1, (4.8, 2.9)) as (figure, (ax,)):
        heat_map(
            ax, cells, LABELS.get(metric, f"{metric.capitalize()} surprisal (nats)" if "match" in metric else metric)
        )
        ax.set(title=variant.capitalize())
    return figure


def step_axis(ax: Axes, steps: pd.Series) -> None:
    """Logarithmic if most steps would otherwise crowd at the start, as Pythia's do."""
    known = np.unique(steps.dropna().to_numpy(float))
    ax.set(xlabel="Training step" if len(known) else "One checkpoint")
    if len(known) < 2:
        ax.set_xticks(known)
    elif np.quantile(known, 0.4) < 0.02 * known[-1] and len(known) > 3:
        ax.set_xscale("symlog", linthresh=known[known > 0][0], linscale=0.5)
        ax.set_xticks(
            [tick for tick in (0, *10 ** np.arange(1, 10, 1 + (known[-1] > 1e4))) if known[0] <= tick <= known[-1]]
        )
    else:
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter("{x:,.0f}")
