"""The result of a grounding experiment."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from layerprobe.analysis.dynamics import figures
from layerprobe.analysis.dynamics.result import DynamicsResult
from layerprobe.analysis.lens.result import TUNED, by_condition, lens_lines
from layerprobe.analysis.style import blank, draw, legend_below, panels
from layerprobe.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class GroundingResult(DynamicsResult):
    """As for :func:`dynamics`, with ``cooccurrence_r2`` and ``slope`` for the co-occurrence control."""

    FRAMES = ("predictions", "layers", "nouns")
    FIGURES = ("surprisal", "logit-lens", "tuned-lens", "cooccurrence")

    @property
    def ideal(self) -> dict[str, float]:
        """What a model that knew how the corpus was generated would score. Empty for your own episodes."""
        if (link := self.settings.get("link")) is None:
            return {}
        with np.errstate(divide="ignore"):
            match, mismatch = -np.log(np.array([link, 0]) + (1 - link) / self.settings["nouns"])
        return {"match": float(match), "mismatch": float(mismatch), "gain": float(mismatch - match)}

    def summary(self) -> str:
        last = self.table[self.table.step == self.table.step.max()].set_index("metric").value
        text = f"{super().summary()} Across nouns, the gain's R² on co-occurrence is {last['cooccurrence_r2']:.2f}."
        if self.ideal:
            text += (
                f" The ideal gain is {self.ideal['gain']:.2f}. The link is planted, so this tests the measurements and "
                "replicates no finding."
            )
        return text

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Surprisal and gain against the training step."""
        return figures.curves(by_condition(self.table), self.ideal, figure)

    def plot_tuned_lens(self, *, figure: Figure | None = None) -> Figure:
        """Surprisal and gain by layer, at the three steps where a lens was fitted."""
        rows = self.layers[self.layers.variant == TUNED]
        if rows.empty:
            raise InputError("A model of one layer has no tuned lens. Train a deeper one.")
        return lens_lines({f"step {step:,}": own for step, own in rows.groupby("step")}, figure)

    def plot_cooccurrence(self, *, figure: Figure | None = None) -> Figure:
        """How well a line on ln(1 + episodes with the noun both seen and spoken) explains each noun's gain."""
        labels = {"cooccurrence_r2": "R² of gain on co-occurrence", "slope": "Slope (nats per e-fold)"}
        with panels(figure, 2, (7.2, 2.7)) as (figure, axes):
            for ax, (metric, label) in zip(axes, labels.items(), strict=True):
                rows = self.table[self.table.metric == metric]
                draw(ax, rows, "least squares over nouns", band=True, x="step", color="black", marker="o")
                ax.set(ylabel=label)
                figures.step_axis(ax, rows.step)
            legend_below(figure, axes, title="Bands: 95% intervals over nouns and seeds")
        return figure

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        for name, figure, caption in super().pictures():
            yield name, self.plot_tuned_lens(figure=blank()) if name == "tuned-lens" else figure, caption
        caption = "A low R² rules out this one linear account of the gain. It does not show more than statistics."
        yield "cooccurrence", self.plot_cooccurrence(figure=blank()), caption
