"""The result of a layer sweep."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.metrics import Bins
from layerprobe.analysis.report import interval, ranges, with_intervals
from layerprobe.analysis.result import Result
from layerprobe.analysis.style import blank
from layerprobe.analysis.sweep import figures
from layerprobe.analysis.sweep.saved import SavedProbe
from layerprobe.analysis.sweep.tasks import METRICS
from layerprobe.analysis.sweep.variants import NESTED, RANDOM_WEIGHTS, WORD_MAJORITY
from layerprobe.errors import InputError, listing
from layerprobe.probes.estimators import LogisticProbe, MassMeanProbe, RidgeProbe

_CONTROLS = {
    "shuffled": "shuffled labels",
    "majority": "the majority class",
    "mean": "the mean",
    "words": "the words alone",
    WORD_MAJORITY: "each word's commonest label",
    RANDOM_WEIGHTS: "random weights",
}


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult(Result):
    """``table`` has ``variant, layer, metric, value, low, high``."""

    estimators: list[Any] = field(default_factory=list)  # a user's own kind, which only a pickle could save

    FRAMES = ("predictions", "examples", "fits")
    FIGURES = ("layers", "reliability", "projection", "selectivity", "predicted")
    FITTED = SavedProbe
    HEADLINE: ClassVar[str] = "accuracy"

    @property
    def best_layer(self) -> int:
        """The layer of least log loss on the inner folds. Test rows had no say."""
        return self.run["best_layer"]

    @property
    def tied_layers(self) -> list[int]:
        """The layers whose test accuracy is not distinguishable from the best layer's, itself included."""
        gaps = self.table[self.table.metric == f"{self.HEADLINE}_vs_best"]
        return gaps.layer[(gaps.low <= 0) & (gaps.high >= 0)].tolist()

    @property
    def examples(self) -> pd.DataFrame:
        """Each example's label, group, part of the split and text."""
        return self.frame("examples")

    @property
    def fits(self) -> pd.DataFrame:
        """Each fit's chosen C, temperature and inner log loss, and whether it converged."""
        return self.frame("fits")

    def probe(self, layer: int | None = None, *, calibrated: bool = False) -> Any:
        """A layer's fitted scikit-learn estimator, by default the best layer's. It takes raw activations.

        With ``calibrated``, a linear probe's probabilities are temperature-scaled.
        """
        layer = self._checked(layer)
        index = self.settings["layers"].index(layer)
        if self.estimators and not calibrated:
            return copy.deepcopy(self.estimators[index])
        if "coef" not in self.arrays:
            raise InputError(
                "Only logistic and mass-mean probes can be calibrated here, or reopened from a folder's "
                "arrays.safetensors. Take any other from the result that sweep() returned, uncalibrated."
            )
        if not self.run["classes"]:
            ridge = RidgeProbe(tuple(self.settings["alphas"]))
            return ridge.with_weights(self.arrays["coef"][index], self.arrays["intercept"][index])
        fit = self.fits.query("variant == 'probe' and layer == @layer").iloc[0]
        estimator: Any = MassMeanProbe()
        if self.settings["Cs"]:
            estimator = LogisticProbe(tuple(self.settings["Cs"]), calibrated=calibrated)
            estimator.C_ = fit.C
        estimator.temperature_ = fit.temperature
        coef, intercept = (
            self.arrays[name][index] / (fit.temperature if calibrated else 1) for name in ("coef", "intercept")
        )
        return estimator.with_weights(coef, intercept, self.run["classes"])

    def summary(self) -> str:
        best, tied = self._scores("probe", self.best_layer), [n for n in self.tied_layers if n != self.best_layer]
        name, headline = self.HEADLINE.replace("r2", "R²"), best.loc[self.HEADLINE]
        text = (
            f"Layer {self.best_layer} is best on the inner folds: {name} {interval(headline)} on "
            f"{self.run['n_test']:,} held-out examples, with {self._besides(best.value)}."
        )
        others = self.table[
            (self.table.metric == self.HEADLINE) & (self.table.layer.fillna(self.best_layer) == self.best_layer)
        ]
        others = dict(zip(others.variant, others.value, strict=True))
        if tied:
            text += f" Not distinguishable from it in {name}: layer{'s' * (len(tied) > 1)} {ranges(tied)}."
        if NESTED in others:
            text += f" With the layer chosen anew in each outer fold, {name} is {others[NESTED]:.3f}."
        if controls := {words: others[variant] for variant, words in _CONTROLS.items() if variant in others}:
            text += " Controls: " + ", ".join(f"{words} {value:z.3f}" for words, value in controls.items()) + "."
            text += " The probe is not clearly above them." * bool(headline.low <= max(controls.values()))
        if "mlp" in others:
            text += f" An MLP probe reaches {others['mlp']:.3f} there."
        for metric, digits in (("selectivity", 3), ("compression", 2)):
            text += f" {metric.capitalize()} is {interval(best.loc[metric], digits)}." if metric in best.index else ""
        return text

    def _besides(self, scores: pd.Series) -> str:
        return (
            f"ECE {scores['ece']:.3f} ({scores['ece_scaled']:.3f} after temperature scaling; perfect calibration would "
            f"show {scores['ece_floor']:.3f})"
        )

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Accuracy and ECE by layer; for a regression, R² and Spearman's rho."""
        return figures.by_layer(self.table, figure, figures.SHOWN[self.HEADLINE])

    def plot_selectivity(self, *, figure: Figure | None = None) -> Figure:
        """Selectivity and compression by layer, whichever were asked for."""
        if not self._capacities:
            raise InputError("This sweep has neither. Run it with selectivity=True or mdl=True.")
        return figures.probe_metrics(self.table, self._capacities, figure)

    def plot_reliability(
        self, layer: int | None = None, variant: str = "probe", *, figure: Figure | None = None
    ) -> Figure:
        """Accuracy against confidence at one layer, by default the best."""
        layer = self._checked(layer)
        bins = Bins(self.settings["bins"], self.settings["equal_mass"])
        return figures.reliability(self._predicted(variant, layer), bins, f"Layer {layer}, {variant}", figure)

    def plot_projection(self, layers: Iterable[int] | None = None, *, figure: Figure | None = None) -> Figure:
        """Examples on the first two principal components of some layers. Labels only colour the points."""
        swept, labels = self.settings["layers"], self.examples.label
        if "projection" not in self.arrays:
            raise InputError("A projection needs classes, and the folder's arrays.safetensors. This result lacks one.")
        if layers is None:
            layers = sorted({swept[0], swept[len(swept) // 4], self.best_layer, swept[-1]})
        points = {
            layer: self.arrays["projection"][swept.index(self._checked(layer))] for layer in np.ravel(list(layers))
        }
        return figures.projection(points, labels.iloc[self.arrays["projected"]], figure)

    def mistakes(self, count: int = 10, layer: int | None = None) -> pd.DataFrame:
        """The held-out examples that a layer's probe gets wrong most confidently."""
        rows = self._predicted("probe", self._checked(layer))
        wrong = rows[~rows.correct].nlargest(count, "confidence")[["example", "label", "predicted", "confidence"]]
        return wrong.merge(self.examples.filter(["example", "word", "text"]), on="example")

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = (
            "Held-out accuracy and expected calibration error (ECE) by layer. The band is a 95% bootstrap "
            "interval over groups. The floor is the ECE that a perfectly calibrated probe would show on this many rows."
        )
        yield "layers", self.plot(figure=blank()), caption
        if self._capacities:
            caption = (
                "Selectivity is accuracy less that on random labels for each word type. Compression is how many times "
                "shorter the labels' online code is than a uniform one. Both are low if the probe does the work."
            )
            yield "selectivity", self.plot_selectivity(figure=blank()), caption
        if "predictions" in self.frames:
            caption = "Reliability of the best layer's probe: points below the diagonal are overconfident."
            yield "reliability", self.plot_reliability(figure=blank()), caption
        if "projection" in self.arrays and "examples" in self.frames:
            caption = "The first two principal components of the standardised activations, coloured by label."
            yield "projection", self.plot_projection(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        known = (*METRICS, "ece_floor", "selectivity", "mdl_bits", "compression", "r2", "spearman", "rmse")
        metrics, is_probe = [own for own in known if (self.table.metric == own).any()], self.table.variant == "probe"
        at_best = self.table.layer.fillna(self.best_layer) == self.best_layer
        tables = {
            "The probe at each layer, with 95% intervals": with_intervals(self.table[is_probe], ["layer"], metrics),
            f"Every variant at layer {self.best_layer}": with_intervals(self.table[at_best], ["variant"], metrics),
        }
        if {"predictions", "examples"} <= self.frames.keys():
            tables["The most confident mistakes"] = self.mistakes().round(3)
        return tables

    @classmethod
    def _replaces(cls, other: type | None) -> bool:
        return other in (SweepResult, RegressionResult)  # one command writes both

    @property
    def _capacities(self) -> list[str]:
        return [metric for metric in ("selectivity", "compression") if (self.table.metric == metric).any()]

    def _checked(self, layer: int | None) -> int:
        if layer is not None and layer not in self.settings["layers"]:
            raise InputError(f"Layer {layer} was not swept. Choose from {ranges(self.settings['layers'])}.")
        return self.best_layer if layer is None else int(layer)

    def _scores(self, variant: str, layer: int | None = None) -> pd.DataFrame:
        rows = self.table[self.table.variant == variant]
        return rows[rows.layer.isna() | (rows.layer == (-1 if layer is None else layer))].set_index("metric")

    def _predicted(self, variant: str, layer: int) -> pd.DataFrame:
        rows = self.predictions[self.predictions.variant == variant]
        if rows.empty:
            raise InputError(f"Unknown variant {variant!r}. Choose from {listing(self.table.variant.unique(), 20)}.")
        return rows[rows.layer.fillna(layer) == layer]


@dataclass(frozen=True, eq=False, repr=False)
class RegressionResult(SweepResult):
    """A sweep with the ridge probe. Its metrics are ``r2``, ``spearman`` and ``rmse``."""

    HEADLINE = "r2"

    def plot_reliability(
        self, layer: int | None = None, variant: str = "probe", *, figure: Figure | None = None
    ) -> Figure:
        """Held-out predictions against their labels at one layer, by default the best."""
        layer = self._checked(layer)
        return figures.predicted(self._predicted(variant, layer), f"Layer {layer}, {variant}", figure)

    def mistakes(self, count: int = 10, layer: int | None = None) -> pd.DataFrame:
        """The held-out examples with the largest errors."""
        rows = self._predicted("probe", self._checked(layer))
        worst = rows.loc[(rows.predicted - rows.label).abs().nlargest(count).index, ["example", "label", "predicted"]]
        return worst.merge(self.examples.filter(["example", "word", "text"]), on="example")

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        yield "layers", self.plot(figure=blank()), "Held-out fit by layer. The band is a 95% bootstrap interval."
        if "predictions" in self.frames:
            yield "predicted", self.plot_reliability(figure=blank()), "The best layer's held-out predictions."

    def _besides(self, scores: pd.Series) -> str:
        return f"Spearman's rho {scores['spearman']:.3f} and a root mean squared error of {scores['rmse']:.3g}"
