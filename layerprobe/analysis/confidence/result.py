"""The result of a confidence study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.confidence import figures
from layerprobe.analysis.confidence.estimator import Estimator, restored
from layerprobe.analysis.confidence.methods import Method
from layerprobe.analysis.metrics import risk_coverage
from layerprobe.analysis.report import with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import blank
from layerprobe.data.grading import Judge
from layerprobe.errors import InputError, listing
from layerprobe.hooks.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class ConfidenceResult(Result):
    """``table`` has ``method, size, metric, value, low, high``. An untrained method has no size."""

    # These three are not saved.
    model: Model | None = None
    judge: Judge | None = None
    methods: Sequence[Method] = ()

    FRAMES = ("predictions", "validation", "answers", "fits", "layers")
    FIGURES = ("methods", "sizes", "layers", "risk")

    @property
    def answers(self) -> pd.DataFrame:
        """Each question with its part of the split, the model's response and its verdict."""
        return self.frame("answers")

    @property
    def fits(self) -> pd.DataFrame:
        """Each fit's chosen layer, temperature and training time."""
        return self.frame("fits")

    @property
    def layers(self) -> pd.DataFrame:
        """The test scores of ``layer_probe`` at every layer."""
        if "layer_probe" not in self.settings["methods"]:
            raise InputError("Scores by layer come from the method layer_probe. Run the study with it.")
        return self.frame("layers")

    @property
    def best_method(self) -> str:
        """The one of least Brier score on the validation rows. Test rows had no say."""
        return self.run["best_method"]

    def summary(self) -> str:
        rows = figures.at_largest(self.table)
        best = rows[rows.method == self.best_method].set_index("metric")
        auroc, value = best.loc["auroc"], best.value
        text = (
            f"The model answers {value['answer_accuracy']:.1%} of {self.run['n_test']:,} test questions rightly. "
            f"{self.best_method} is best on the validation rows: test AUROC {auroc.value:.3f} (95% interval "
            f"{auroc.low:.3f} to {auroc.high:.3f}) and ECE {value['ece']:.3f}, where perfect calibration would show "
            f"{value['ece_floor']:.3f}."
        )
        gaps = best[best.index.str.startswith("auroc_vs_")]
        kinds = {
            "above": gaps.low > 0,
            "not distinguishable from": (gaps.low <= 0) & (gaps.high >= 0),
            "below": gaps.high < 0,
        }
        names = gaps.index.str.removeprefix("auroc_vs_")
        if found := [f"{kind} {', '.join(names[own])}" for kind, own in kinds.items() if own.any()]:
            text += f" In AUROC, by paired 95% intervals, it is {'; '.join(found)}."
        if "fits" in self.frames and "layer_probe" in self.settings["methods"]:
            text += f" layer_probe reads layer {self._fit('layer_probe').layer}."
        return text + " That AUROC is not clearly above chance." * bool(auroc.low <= 0.5)

    def estimator(
        self,
        method: str | Method | None = None,
        *,
        target_error: float | None = None,
        model: Model | str | None = None,
        judge: Judge | None = None,
    ) -> Estimator:
        """A method, by default the best, ready for new questions.

        With ``target_error`` it abstains below the lowest confidence at which the validation answers that remain are
        wrong no more often than that.
        """
        name, threshold = method.name if isinstance(method, Method) else method or self.best_method, 0.0
        if name not in self.settings["methods"]:
            raise InputError(f"The method {name!r} was not run. Choose from {listing(self.settings['methods'])}.")
        if "signature" not in self.arrays:
            raise InputError("This result was opened without its arrays.safetensors. Open the whole folder.")
        if target_error is not None:
            rows = self.frame("validation").query("method == @name")
            thresholds, _, risk = risk_coverage(rows.confidence.to_numpy(), rows.correct.to_numpy())
            if not risk.min() <= target_error <= 1:
                raise InputError(
                    f"Got target_error={target_error}, and on the validation rows {name} reaches {risk.min():.3f} at "
                    "best. Give a share from that to 1, or choose another method."
                )
            threshold = float(thresholds[risk <= target_error].min())
        weights = {key.partition("/")[2]: own for key, own in self.arrays.items() if key.startswith(f"{name}/")}
        chosen = {"method": name, "temperature": self._fit(name).temperature, "target_error": target_error}
        own = method if isinstance(method, Method) else next((own for own in self.methods if own.name == name), None)
        weights["signature"] = self.arrays["signature"]
        return restored(
            self.settings | chosen | {"threshold": threshold}, weights, model or self.model, judge or self.judge, own
        )

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """ECE and AUROC of each method."""
        return figures.plot_methods({self.settings["test_data"] or self.settings["data"]: self}, figure=figure)

    def plot_sizes(self, *, figure: Figure | None = None) -> Figure:
        """ECE and AUROC against the number of training answers."""
        return figures.plot_sizes({"": self}, figure=figure)

    def plot_layers(self, *, figure: Figure | None = None) -> Figure:
        """Accuracy, ECE and AUROC of ``layer_probe`` by layer."""
        return figures.layers(self.layers, self.table, figure)

    def plot_risk(self, *, figure: Figure | None = None) -> Figure:
        """The error rate among the answers that are kept, against their share."""
        return figures.risk(figures.at_largest(self.predictions).query("repeat == 0"), figure)

    def mistakes(self, count: int = 10, method: str | None = None) -> pd.DataFrame:
        """The wrong test answers that a method, by default the best, trusts most."""
        rows = figures.at_largest(self.predictions)
        rows = rows[(rows.method == (method or self.best_method)) & (rows.repeat == 0) & ~rows.correct]
        wrong = rows.nlargest(count, "log_odds")[["question", "confidence"]]
        return wrong.merge(self.answers[["question", "text", "gold", "response"]], on="question")

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "Expected calibration error (ECE; lower is better) and how well confidence tells right answers from wrong "
            "(AUROC; 0.5 is chance), on the same test answers. Any constant near the accuracy has a low ECE: read both."
        )
        yield "methods", self.plot(figure=blank()), caption
        if self.table["size"].nunique() > 1:
            yield "sizes", self.plot_sizes(figure=blank()), "The trained methods on nested sets of training answers."
        if "layers" in self.frames:
            caption = "layer_probe at every layer, on the test answers. They had no say in the choice of layer."
            yield "layers", self.plot_layers(figure=blank()), caption
        if "predictions" in self.frames:
            caption = "The share of wrong answers among those kept, when the least confident are dropped."
            yield "risk", self.plot_risk(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        metrics = ["auroc", "ece", "ece_floor", "ece_unscaled", "brier", "aurc", "failure_rate"]
        tables = {"Every method, with 95% intervals": with_intervals(self.table, ["method", "size"], metrics)}
        if len(self.settings["methods"]) > 1:
            gaps = [f"{metric}_vs_{self.best_method}" for metric in ("auroc", "ece", "brier")]
            tables["Paired differences"] = with_intervals(self.table, ["method", "size"], gaps)
        if {"predictions", "answers"} <= self.frames.keys():
            tables[f"The wrong answers that {self.best_method} trusts most"] = self.mistakes().round({"confidence": 3})
        return tables

    def _fit(self, method: str) -> pd.Series:
        return self.fits[(self.fits.method == method) & (self.fits.repeat == 0)].iloc[-1]
