"""The result of a lens study."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.lens.tuned import TunedLens
from layerprobe.analysis.report import interval, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import LABELS, blank, draw, legend_below, panels, series_style
from layerprobe.errors import InputError

LOGIT, TUNED = "logit lens", "tuned lens"


@dataclass(frozen=True, eq=False, repr=False)
class LensResult(Result):
    """``table`` has ``variant, layer, metric, value, low, high``, and for pairs ``condition``."""

    FRAMES = ("predictions", "pairs", "questions")
    FIGURES = ("layers",)
    FITTED = TunedLens

    def summary(self) -> str:
        sentences = []
        for variant, rows in self.table[self.table.metric == "accuracy"].groupby("variant", sort=False):
            last = rows.iloc[-1]
            settled = rows.layer[(rows.high >= last.value)[::-1].cummin()].min()
            sentences.append(
                f"Through the {variant}, accuracy is {rows.value.iloc[0]:.3f} at layer {rows.layer.iloc[0]} and "
                f"{interval(last)} at layer {last.layer}"
                + (f"; from layer {settled} on, it is not clearly below that." if settled < last.layer else ".")
            )
        return " ".join(sentences)

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Surprisal, gain and pair accuracy by layer; for questions, accuracy and ECE."""
        return lens_lines(dict(list(self.table.groupby("variant", sort=False))), figure)

    def save(self, folder: str | Path) -> Path:
        """As for any result, but a tuned lens in the folder is never replaced by none."""
        if self.fitted is None and (Path(folder).expanduser() / TunedLens.file_names()[0]).exists():
            raise InputError(f"{folder} holds a tuned lens, which would be lost. Use it (--tuned), or choose another.")
        return super().save(folder)

    def mistakes(self, count: int = 10) -> pd.DataFrame:
        """What the last layer that was read gets wrong most confidently."""
        rows = self.predictions[self.predictions.variant == LOGIT]
        rows = rows[rows.layer == rows.layer.max()]
        if "pair" in rows:
            return worst_pairs(rows, self.frame("pairs"), count)
        return (
            rows[~rows.correct].nlargest(count, "confidence")[["question", "confidence"]].merge(self.frame("questions"))
        )

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "Each layer's state, read through the model's final norm and head. The last is the model's own output. "
            "A poor score may be the lens's fault, and does not show that a layer lacks the information."
        )
        yield "layers", self.plot(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        rows = by_condition(self.table)
        tables = {"Each layer, with 95% intervals": with_intervals(rows, ["variant", "layer"], rows.metric.unique())}
        if len(self.frames) > 1:
            tables["The most confident mistakes"] = self.mistakes().round(3)
        return tables


def lens_lines(series: dict[str, pd.DataFrame], figure: Figure | None) -> Figure:
    present = set(pd.concat(series.values()).metric)
    metrics = [metric for metric in ("surprisal", "gain", "accuracy", "ece") if metric in present]
    with panels(figure, len(metrics), (7.2, 2.9)) as (figure, axes):
        for ax, metric in zip(axes, metrics, strict=True):
            for index, (name, rows) in enumerate(series.items()):
                rows = by_condition(rows)
                draw(
                    ax,
                    rows[rows.metric == metric.replace("surprisal", "match")],
                    name,
                    band=True,
                    **series_style(index),
                )
                if metric == "surprisal":
                    dashed: dict[str, Any] = series_style(index) | {"linestyle": "--", "marker": None}
                    draw(ax, rows[rows.metric == "mismatch"], f"{name}, mismatch", **dashed)
            ax.set(xlabel="Layer", ylabel=LABELS[metric])
        legend_below(figure, axes, min(4, 2 * len(series)) if len(series) < 3 else 3, title="Bands: 95% intervals")
    return figure


def by_condition(table: pd.DataFrame) -> pd.DataFrame:
    """With each surprisal named after its condition, so that a metric's name is enough."""
    return table.assign(metric=table.metric.mask(table.metric == "surprisal", table.get("condition", "")))


def worst_pairs(predictions: pd.DataFrame, pairs: pd.DataFrame, count: int) -> pd.DataFrame:
    wide = predictions.pivot(index="pair", columns="condition", values="surprisal")
    gains = (wide.mismatch - wide.match).rename("gain")
    return gains[gains < 0].nsmallest(count).reset_index().merge(pairs.filter(["pair", "match", "mismatch", "target"]))
