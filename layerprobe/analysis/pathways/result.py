"""The result of a pathways study."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.pathways import figures
from layerprobe.analysis.pathways.tables import GROUPS
from layerprobe.analysis.report import with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import blank


@dataclass(frozen=True, eq=False, repr=False)
class PathwaysResult(Result):
    """``table`` has ``dataset, group, patch, metric, value, low, high``. Flip rates are percentages."""

    FRAMES = ("predictions", "answers", "detectors", "layers", "bins")
    FIGURES = ("flips", "layers")

    @property
    def answers(self) -> pd.DataFrame:
        """Each question with its exact words, its part of the split, the model's response and its verdict."""
        return self.frame("answers")

    @property
    def layers(self) -> pd.DataFrame:
        """The probe's AUROC, and each group's size and change under knockout, at every layer."""
        return self.frame("layers")

    @property
    def bins(self) -> pd.DataFrame:
        """Flip rates within bins of the clean probability that the answer is wrong."""
        return self.frame("bins")

    def summary(self) -> str:
        return " ".join(_finding(str(name), rows) for name, rows in self.table.groupby("dataset", sort=False))

    def plot(self, patch: str = "exact_question", *, figure: Figure | None = None) -> Figure:
        """Each group's flip rate, by data set."""
        return figures.plot_flips({self.settings["model"].split("/")[-1]: self}, patch, figure=figure)

    def plot_layers(self, *, figure: Figure | None = None) -> Figure:
        """The change under knockout in the probability of the class first predicted, by layer."""
        return figures.layers(self.layers, self.table, figure)

    def mistakes(self, count: int = 10) -> pd.DataFrame:
        """The wrong test answers that the probe trusts most."""
        scored = self.frame("detectors").query("~correct").nsmallest(count, "probe")[["dataset", "question", "group"]]
        return scored.merge(self.answers[["dataset", "question", "text", "gold", "response"]])

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "How often the probe's verdict on a right answer flips when the question's exact tokens are another "
            "question's. Samples are Q-Anchored if hiding those tokens flips it. A flip is not a change of answer."
        )
        yield "flips", self.plot(figure=blank()), caption
        if "layers" in self.frames:
            caption = (
                "Each layer's probe sorts the samples anew. The groups are defined by a flip, so they must differ."
            )
            yield "layers", self.plot_layers(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        table, keys = self.table, ["dataset", "patch", "group"]
        detectors = ["auroc", "auroc_mixture", "auroc_mixture_vs_probe", "auroc_random_gate", "auroc_plain_experts"]
        moved = table[(table.patch != "none") & (table.group != "all")]
        tables = {
            "Each intervention, with 95% intervals": with_intervals(
                moved, keys, ["n", "tokens", "flip_rate", "probability_change"], 1
            ),
            "Q-Anchored less A-Anchored": with_intervals(
                table, keys[:2], ["flip_rate_gap", "flip_rate_gap_within_bins"], 1
            ),
            "The plain probe and Mixture-of-Probes": with_intervals(table, keys[:1], [*detectors, "auroc_gate"]),
        }
        if "bins" in self.frames:
            rows = self.bins.query("patch == 'exact_question'")
            tables["Within bins of the clean probability of being wrong"] = with_intervals(
                rows, ["dataset", "clean_probability", "group"], ["n", "flip_rate"], 1
            )
        if {"detectors", "answers"} <= self.frames.keys():
            tables["The wrong answers that the probe trusts most"] = self.mistakes()
        return tables


def _finding(name: str, table: pd.DataFrame) -> str:
    rows = table.set_index(["group", "patch", "metric"]).sort_index()
    value, clean = rows.value, rows.value["all", "none"]
    text = (
        f"{name}: the probe at layer {clean['layer']:.0f} has AUROC {clean['auroc']:.3f} (Mixture-of-Probes "
        f"{clean['auroc_mixture']:.3f}), and {value[GROUPS[0], 'none', 'n']:,.0f} of {clean['n']:,.0f} test answers "
        "are Q-Anchored. "
    )
    gaps = rows.reindex([("all", "exact_question", f"flip_rate_gap{own}") for own in ("", "_within_bins")])
    (gap, low, high), (within, *ends) = gaps[["value", "low", "high"]].to_numpy()
    if pd.isna(low):
        return text + "A group has too few patched answers to compare flip rates."
    first, second = (value[group, "exact_question", "flip_rate"] for group in GROUPS)
    verdict = "more often" if low > 0 else "less often" if high < 0 else "neither clearly more nor less often"
    text += (
        f"Patching the exact question flips those {verdict}: {first:.0f}% against {second:.0f}%, a gap of {gap:.0f} "
        f"points (95% interval {low:.0f} to {high:.0f})"
    )
    return (
        text + f", or {within:.0f} ({ends[0]:.0f} to {ends[1]:.0f}) at like clean probability" * pd.notna(ends[0]) + "."
    )
