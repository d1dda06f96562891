"""The result of erasing and steering."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.report import interval, ranges, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import blank, draw, legend_below, panels, rows_of, series_style

NONE, ERASED, STEERED, AT_RANDOM = "no edit", "erased", "steered", " at random"


@dataclass(frozen=True, eq=False, repr=False)
class InterveneResult(Result):
    """``table`` has ``variant, layer, metric, value, low, high``. Every metric is of the model's own answers."""

    FRAMES = ("predictions", "examples")
    FIGURES = ("layers",)

    def summary(self) -> str:
        clean = self.table[self.table.variant == NONE].set_index("metric")
        erased, steered = (rows_of(self.table, *own) for own in ((ERASED, "auroc"), (STEERED, "target_probability")))
        lower = rows_of(self.table, ERASED, "auroc_vs_random").query("high < 0").layer.tolist()
        higher = rows_of(self.table, STEERED, "target_probability_vs_random").query("low > 0").layer.tolist()

        def where(layers: list[int]) -> str:
            return f"layer{'s' * (len(layers) > 1)} {ranges(layers)}" if layers else "no layer"

        return (
            f"The model's own answers have AUROC {interval(clean.loc['auroc'])}. Erasure takes that as low as "
            f"{erased.value.min():.3f}, and clearly below a random erasure at {where(lower)}. Steering moves the "
            f"probability of another class from {clean.value['target_probability']:.3f} to as much as "
            f"{steered.value.max():.3f}, and clearly above a random direction at {where(higher)}."
        )

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """The model's AUROC after erasure, and its probability of the class that it was steered towards."""
        shown = (
            (ERASED, "auroc", "AUROC of the model's answers"),
            (STEERED, "target_probability", "Probability of the target class"),
        )
        with panels(figure, 2, (7.2, 3.0)) as (figure, axes):
            for ax, (variant, metric, label) in zip(axes, shown, strict=True):
                for index, (suffix, name) in enumerate(
                    (("", "the concept's direction"), (AT_RANDOM, "a random direction"))
                ):
                    draw(ax, rows_of(self.table, variant + suffix, metric), name, band=True, **series_style(index))
                draw(ax, rows_of(self.table, NONE, metric), NONE, color="black", linestyle="--")
                ax.set(xlabel="Edited layer", ylabel=label, title=variant.capitalize())
            legend_below(figure, axes, title="Bands: 95% intervals")
        return figure

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "One layer is edited at a time, on held-out rows. No effect does not show that the model ignores the "
            "concept: later layers may read it again from other tokens."
        )
        yield "layers", self.plot(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        metrics = ["accuracy", "auroc", "auroc_vs_random", "target_probability", "target_probability_vs_random"]
        return {"Each edit, with 95% intervals": with_intervals(self.table, ["layer", "variant"], metrics)}
