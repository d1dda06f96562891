"""The result of a routing study."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis import routing_figures as figures
from layerprobe.analysis.report import ranges, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.routing_tables import ROUTER, SCALED
from layerprobe.analysis.style import rows_of
from layerprobe.gumbel import REFERENCE


@dataclass(frozen=True, eq=False, repr=False)
class RoutingResult(Result):
    """``table`` has ``variant, layer, temperature, metric, value, low, high``."""

    FRAMES = ("predictions", "questions", "experts", "overlap")
    FIGURES = ("layers", "differences", "routers")

    @property
    def experts(self) -> pd.DataFrame:
        """How many prompt tokens each expert of each layer takes in the unchanged model."""
        return self.frame("experts")

    def summary(self) -> str:
        def shown(variant: str, metric: str) -> str:
            row = rows_of(self.table, variant, metric).iloc[0]
            return f"{row.value:.3f}" + (f" (95% interval {row.low:.3f} to {row.high:.3f})" * (metric == "accuracy"))

        def moves(metric: str) -> tuple[int, int]:
            rows = cells[cells.metric == metric]
            return int((rows.high < 0).sum()), int((rows.low > 0).sum())

        cells = self.table[self.table.variant.str.startswith("sample_k")]
        text = (
            f"With top_k in every layer, accuracy is {shown(REFERENCE, 'accuracy')} on {self.run['n_questions']:,} "
            f"questions and ECE is {shown(REFERENCE, 'ece')}; output temperature scaling gives ECE "
            f"{shown(SCALED, 'ece')}, where perfect calibration would show {shown(SCALED, 'ece_floor')}."
        )
        if count := (cells.metric == "accuracy").sum():
            where = f" in layers {ranges(self.settings['layers'])} together" * self.settings["together"]
            text += (
                " Of {} sample_k settings{}, by paired 95% intervals, {} lower accuracy and {} raise it; {} lower ECE "
                "and {} raise it; and {} beat output temperature scaling on ECE. Chance alone would move about 1 in 40 "
                "each way."
            ).format(count, where, *moves("accuracy_vs_top_k"), *moves("ece_vs_top_k"), moves("ece_vs_scaled")[0])
        return text

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Accuracy and ECE against the layer that samples, or against temperature if several sample together."""
        return figures.by_layer(self.table, self.settings, figure)

    def plot_differences(self, *, figure: Figure | None = None) -> Figure:
        """Each setting's paired difference from top_k, with its 95% interval."""
        return figures.differences(self.table, self.settings, figure)

    def plot_routers(self, *, figure: Figure | None = None) -> Figure:
        """Brittleness under noise, entropy and expert load of the unchanged routers, by layer."""
        return figures.routers(self.table, self.frame("overlap"), self.experts, figure)

    def mistakes(self, count: int = 10) -> pd.DataFrame:
        """The questions that the unchanged model gets wrong most confidently."""
        rows = self.predictions[(self.predictions.variant == REFERENCE) & ~self.predictions.correct]
        wrong = rows.nlargest(count, "confidence")[["question", "label", "predicted", "confidence"]]
        return wrong.merge(self.frame("questions"), on="question")

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "Accuracy and expected calibration error (ECE) when the layers named sample their experts and all others "
            "take the top k. The dashed line is the unchanged model, not a ceiling: an ECE below it is a gain."
        )
        yield "layers", self.plot(figure=Figure()), caption
        caption = "Each setting minus top_k on the same questions. A bar that crosses zero shows no clear effect."
        yield "differences", self.plot_differences(figure=Figure()), caption
        if {"experts", "overlap"} <= self.frames.keys():
            caption = (
                "The unchanged routers on the prompts' tokens. Jaccard similarity compares a token's experts with and "
                f"without noise on the router's input, of standard deviation gamma x {self.run['embedding_norm']:.3g}, "
                "the mean length of a token embedding."
            )
            yield "routers", self.plot_routers(figure=Figure()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        wanted = "accuracy ece nll auroc accuracy_vs_top_k ece_vs_top_k ece_vs_scaled letter_mass auroc_disagreement"
        metrics = [metric for metric in wanted.split() if (self.table.metric == metric).any()]
        routers = self.table[self.table.variant.isin([ROUTER, f"noise (gamma={figures.SHOWN_GAMMA})"])]
        tables = {
            "Every setting, with 95% intervals": with_intervals(self.table, ["variant", "layer"], metrics),
            f"The routers (Jaccard at gamma {figures.SHOWN_GAMMA})": with_intervals(
                routers, ["layer"], ["entropy", "peak_load", "jaccard"]
            ),
        }
        if {"predictions", "questions"} <= self.frames.keys():
            tables["The unchanged model's most confident mistakes"] = self.mistakes().round({"confidence": 3})
        return tables
