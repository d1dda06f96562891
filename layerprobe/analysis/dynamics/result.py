"""The result of a dynamics study."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.dynamics import figures
from layerprobe.analysis.lens.result import LOGIT, TUNED, by_condition, lens_lines, worst_pairs
from layerprobe.analysis.report import interval, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import blank
from layerprobe.errors import InputError, listing

PROBE = "probe"


@dataclass(frozen=True, eq=False, repr=False)
class DynamicsResult(Result):
    """``table`` has ``step, condition, metric, value, low, high``. Surprisal is in nats."""

    FRAMES: ClassVar[tuple[str, ...]] = ("predictions", "layers", "pairs")
    FIGURES: ClassVar[tuple[str, ...]] = ("surprisal", "logit-lens", "tuned-lens", "probe")

    @property
    def layers(self) -> pd.DataFrame:
        """The lenses and the sweep: ``step, variant, layer, condition, metric, value, low, high``."""
        return self.frame("layers")

    def summary(self) -> str:
        table, sentences = by_condition(self.table), []
        first, last = (table[table.step.fillna(0) == end] for end in table.step.fillna(0).agg(["min", "max"]))
        when = "" if last.step.isna().all() else f" at step {last.step.iloc[0]:,}"
        if len(own := last[last.condition != PROBE].set_index("metric")):
            sentences.append(
                f"Surprisal{when} is {own.value['match']:.2f} nats on match and {own.value['mismatch']:.2f} on "
                f"mismatch, a gain of {interval(own.loc['gain'], 2)}."
            )
            if "accuracy" in own.index:
                sentences.append(f"Pair accuracy is {interval(own.loc['accuracy'])}.")
            if table.step.nunique() > 1:
                sentences.append(_onset(table[table.metric == "gain"]))
        if len(own := last[last.condition == PROBE].set_index("metric")):
            start = first[first.condition == PROBE].set_index("metric").loc["accuracy"]
            sentences.append(
                f"The best probe{when} is at layer {own.value['layer']:.0f}, with accuracy "
                + interval(own.loc["accuracy"])
                + (f", against {start.value:.3f} at step {start.step:,}." if table.step.nunique() > 1 else ".")
            )
        return " ".join(sentences)

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Surprisal, gain and accuracy against the training step."""
        return figures.curves(by_condition(self.table), {}, figure)

    def plot_layers(
        self, variant: str | None = None, metric: str | None = None, *, figure: Figure | None = None
    ) -> Figure:
        """A layer-by-step heat map: by default of the probe's accuracy, or else of the logit lens's gain.

        A lens also has ``match``, ``mismatch`` and ``accuracy``.
        """
        table = by_condition(self.layers)
        variant = variant or (PROBE if (table.variant == PROBE).any() else LOGIT)
        metric = metric or ("accuracy" if variant == PROBE else "gain")
        rows = table[(table.variant == variant) & (table.metric == metric)]
        if rows.empty:
            raise InputError(
                f"There is no {metric!r} for {variant!r}. There are the variants {listing(table.variant.unique())}, "
                f"and the metrics {listing(table.metric.unique())}."
            )
        if rows.step.nunique() > 1:
            return figures.layer_by_step(rows, variant, metric, figure)
        return lens_lines({variant: self.layers[self.layers.variant == variant]}, figure)

    def mistakes(self, count: int = 10) -> pd.DataFrame:
        """The pairs on which the last checkpoint most prefers the mismatch."""
        steps = self.predictions.step.fillna(0)
        return worst_pairs(self.predictions[steps == steps.max()], self.frame("pairs"), count)

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "Match and mismatch are two tests of one model. The gain is mismatch less match, pair by pair, so its "
            "interval is narrower than theirs."
        )
        yield "surprisal", self.plot(figure=blank()), caption
        captions = {
            LOGIT: "Each layer's state, read through the final norm and the head. The last is the model's output.",
            TUNED: "The same after an affine map, fitted at each of these steps to the model's own predictions.",
            PROBE: "A linear probe on held-out rows, with the same split at every step.",
        }
        for variant in self.layers.variant.unique() if "layers" in self.frames else ():
            yield variant.replace(" ", "-"), self.plot_layers(variant, figure=blank()), captions[variant]

    def listings(self) -> dict[str, pd.DataFrame]:
        rows = by_condition(self.table)
        parts = {"Each step": rows[rows.condition != PROBE], "Each step's best probe": rows[rows.condition == PROBE]}
        tables = {
            f"{title}, with 95% intervals": with_intervals(own, ["step"], own.metric.unique())
            for title, own in parts.items()
            if len(own)
        }
        if {"predictions", "pairs"} <= self.frames.keys():
            tables["The most confident mistakes"] = self.mistakes().round(3)
        return tables


def _onset(gains: pd.DataFrame) -> str:
    lasting = gains.step[(gains.low > 0)[::-1].cummin()]
    clear = f"is clearly above 0 from step {lasting.min():,} on" if len(lasting) else "does not end clearly above 0"
    return f"The gain starts at {gains.value.iloc[0]:.2f}, and {clear}."
