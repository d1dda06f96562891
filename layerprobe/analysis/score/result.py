"""A saved probe's predictions on new texts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from layerprobe.analysis.report import Passage, Picture, Piece, html, interval, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import COLOURS, blank, panels, whole_ticks


@dataclass(frozen=True, eq=False, repr=False)
class ScoreResult(Result):
    """``predictions`` has each text's probabilities. ``table`` has each class's share, and any labels' metrics."""

    FRAMES = ("predictions", "tokens")
    FIGURES = ("scores",)

    def summary(self) -> str:
        rows, known = self.table.set_index("metric"), self.settings
        unit = ("word" if known["spans"] else "text") + "s" * (known["n_scored"] > 1)
        text = f"Scored {known['n_scored']:,} {unit} at layer {known['layer']} of {known['model']}. "
        if known["classes"]:
            common = self.table[self.table.metric == "share"].nlargest(4, "value").query("value > 0")
            text += (
                "Predicted: " + ", ".join(f"{own.predicted} for {own.value:.0%}" for own in common.itertuples()) + "."
            )
        else:
            text += f"The mean prediction is {rows.value['mean']:.4g}."
        for metric, name in (("accuracy", "Accuracy"), ("ece", "ECE"), ("r2", "R²")):
            text += f" {name} is {interval(rows.loc[metric])}." if metric in rows.index else ""
        return text

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """The distribution of the probe's scores."""
        classes = self.settings["classes"]
        column, label = ("confidence", "Confidence") if classes else ("predicted", "Prediction")
        column, label = (
            (f"p_{classes[1]}", f"Probability of {str(classes[1])[:40]}") if len(classes) == 2 else (column, label)
        )
        with panels(figure, 1, (3.6, 2.6)) as (figure, (ax,)):
            ax.hist(self.predictions[column], 20, range=(0, 1) if classes else None, color=COLOURS[0])
            ax.set(xlabel=label, ylabel="Examples")
            whole_ticks(ax.yaxis)
        return figure

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        if "predictions" in self.frames:
            caption = "The probe was calibrated on its own training data, and may not be on texts unlike those."
            yield "scores", self.plot(figure=blank()), caption

    def _passages(self) -> list[Passage]:
        if not {"tokens", "predictions"} <= self.frames.keys():
            return []
        tokens, classes, found = self.frame("tokens"), self.settings["classes"], []
        levels = tokens.score if classes else (tokens.score - tokens.score.min()) / (np.ptp(tokens.score) or 1)
        # Pale halves of the scales, so that black text stays readable.
        colours = colormaps["Blues"](0.55 * levels) if len(classes) > 2 else colormaps["PuOr"](0.75 - 0.5 * levels)
        for row, own in tokens.assign(colour=list(map(to_hex, colours))).groupby("row"):
            tagged = self.settings["spans"] and len(classes) > 2
            pieces = [Piece(p.before, p.token, p.colour, p.score, p.shown if tagged else "") for p in own.itertuples()]
            found.append(Passage(pieces, "" if self.settings["spans"] else self._verdict(self.predictions.loc[row])))
        return found

    def _legend(self) -> str:
        classes = self.settings["classes"]
        if len(classes) > 2:
            scale = "Darker blue is a higher probability of the predicted class."
        else:
            scale = "Orange is {} and purple is {}.".format(*(classes[::-1] or ("high", "low")))
        if self.settings["spans"]:
            return scale
        return f"{scale} Each token is read where it stands, though the probe was fitted at one position only."

    def listings(self) -> dict[str, pd.DataFrame]:
        tables = {"Summary, with 95% intervals": with_intervals(self.table, ["predicted"], self.table.metric.unique())}
        if "predictions" in self.frames:
            shown = self.predictions.filter(["example", "predicted", "confidence", "label", "word", "text"])
            tables["The first predictions"] = shown.head(50).round(3)
        return tables

    def _verdict(self, row: pd.Series) -> str:
        return f"{row.predicted} ({row.confidence:.2f})" if self.settings["classes"] else f"{row.predicted:.4g}"

    def _report(self, pictures: list[Picture]) -> str:
        return html(self.run, self.summary(), pictures, self.listings(), self._passages(), self._legend())

    def _repr_html_(self) -> str:
        return html(self.run, self.summary(), [], None, self._passages(), self._legend())
