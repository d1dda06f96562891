"""The result of a routing study."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.report import ranges, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.routing import figures
from layerprobe.analysis.routing.tables import ROUTER, SCALED
from layerprobe.analysis.style import blank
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
        def moves(metric: str) -> tuple[int, int]:
            rows = self.table[self.table.metric == f"{metric}_joint"]
            return int((rows.high < 0).sum()), int((rows.low > 0).sum())

        stock, scaled = (self.table[self.table.variant == name].set_index("metric") for name in (REFERENCE, SCALED))
        accuracy = stock.loc["accuracy"]
        text = (
            f"With top_k in every layer, accuracy is {accuracy.value:.3f} (95% interval {accuracy.low:.3f} to "
            f"{accuracy.high:.3f}) on {self.run['n_questions']:,} questions, and ECE is {stock.value['ece']:.3f}."
        )
        if len(scaled):
            text += (
                f" Output temperature scaling gives ECE {scaled.value['ece']:.3f}, where perfect calibration would "
                f"show {scaled.value['ece_floor']:.3f}."
            )
        if count := (self.table.metric == "accuracy_vs_top_k_joint").sum():
            where = f" in layers {ranges(self.settings['layers'])} together" * self.settings["together"]
            gaps = self.table.value[self.table.metric == "accuracy_vs_top_k_joint"]
            text += (
                " The {} sample_k settings{} move accuracy by {:+.3f} to {:+.3f}. By paired 95% intervals that allow "
                "for their number, {} clearly lower it and {} raise it; {} lower ECE and {} raise it."
            ).format(count, where, gaps.min(), gaps.max(), *moves("accuracy_vs_top_k"), *moves("ece_vs_top_k"))
            text += f" {moves('ece_vs_scaled')[0]} beat output temperature scaling on ECE." * (len(scaled) > 0)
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
        yield "layers", self.plot(figure=blank()), caption
        caption = (
            "Each setting minus top_k on the same questions. Each bar holds on its own, so among many some miss zero "
            "by luck, often together; the finding above allows for that."
        )
        yield "differences", self.plot_differences(figure=blank()), caption
        if {"experts", "overlap"} <= self.frames.keys():
            caption = (
                "The unchanged routers on the prompts' tokens. Jaccard similarity compares a token's experts with and "
                f"without noise on the router's input, of standard deviation gamma x {self.run['embedding_norm']:.3g}, "
                "the mean length of a token embedding."
            )
            yield "routers", self.plot_routers(figure=blank()), caption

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
