"""From one data set's trace to the study's tidy tables. Rates are percentages, and changes are points."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.pathways.detectors import Flags
from layerprobe.analysis.pathways.samples import PATCHES
from layerprobe.analysis.pathways.tracing import Trace
from layerprobe.analysis.resampling import Estimate, Samples, Weights
from layerprobe.analysis.result import SCORE_COLUMNS

GROUPS = ("Q-Anchored", "A-Anchored")
EDGES = (0, 0.01, 0.1, 0.5, 0.9, 0.99, 1)  # of the clean probability; these probes are mostly sure

_FEW = 10  # samples: resampling fewer gives no interval worth the name

Row = tuple[Any, ...]


class Tables:
    def __init__(self, trace: Trace, wrong: Flags, bootstrap: Bootstrap) -> None:
        self.trace, self.wrong, self.bootstrap = trace, wrong, bootstrap
        moves, called_wrong = trace.moves, trace.moves.before > 0
        flipped, shift = called_wrong != (moves.after > 0), expit(moves.after) - expit(moves.before)
        moves = moves.assign(flipped=flipped, change=shift.where(called_wrong, -shift))
        # A group belongs to a sample and a probe.
        sorting = moves[moves.patch == "knockout"].set_index(["layer", "sample"]).flipped
        anchored = sorting[pd.MultiIndex.from_frame(moves[["layer", "sample"]])].to_numpy()
        bins = np.searchsorted(EDGES[1:-1], expit(moves.before))
        self.moves = moves.assign(group=np.where(anchored, *GROUPS), bin=bins)
        self.anchored = sorting[trace.layer].to_numpy()

    def metrics(self) -> pd.DataFrame:
        rows = list(self._clean())
        for patch, moves in self._at_best().groupby("patch", sort=False):
            for group, own in _by_group(moves):
                rows += [
                    (group, patch, *row)
                    for row in self._moved(own, by_definition=patch == "knockout" and group != "all")
                ]
            if patch != "knockout":
                rows += [("all", patch, *row) for row in self._gaps(moves)]
        return pd.DataFrame(rows, columns=["group", "patch", *SCORE_COLUMNS])

    def layers(self) -> pd.DataFrame:
        rows: list[Row] = []
        for layer, moves in self.moves[self.moves.patch == "knockout"].groupby("layer"):
            auroc = self.bootstrap.auroc(moves.before.to_numpy(), self.wrong)
            rows.append(("all", layer, "auroc", *self.bootstrap.estimate("auroc", auroc)))
            for group, own in _by_group(moves):
                rows += [
                    (group, layer, "n", *_count(len(own))),
                    (group, layer, "probability_change", *self._change(own)),
                ]
        return pd.DataFrame(rows, columns=["group", "layer", *SCORE_COLUMNS])

    def bins(self) -> pd.DataFrame:
        rows, names = [], [f"{low:g} to {high:g}" for low, high in pairwise(EDGES)]
        moves = self._at_best()
        for (patch, place, group), own in moves[moves.patch.isin(PATCHES)].groupby(["patch", "bin", "group"]):
            scores = {"flip_rate": self._rate(own), "n": _count(own["sample"].nunique())}
            rows += [(group, patch, names[place], metric, *score) for metric, score in scores.items()]
        types = dict.fromkeys(["group", "patch", "clean_probability", "metric"], "str") | dict.fromkeys(
            SCORE_COLUMNS[1:], "float"
        )
        return pd.DataFrame(rows, columns=list(types)).astype(types)  # there may be no rows to tell them by

    def _at_best(self) -> pd.DataFrame:
        return self.moves[self.moves.layer == self.trace.layer]

    def _clean(self) -> Iterator[Row]:
        bootstrap, ones = self.bootstrap, np.ones(len(self.wrong))
        for group, members in (("all", ones > 0), *zip(GROUPS, (self.anchored, ~self.anchored), strict=True)):
            yield group, "none", "n", *_count(size := int(members.sum()))
            accuracy = bootstrap.ratio(members & ~self.wrong, members * 1.0)
            yield group, "none", "answer_accuracy", *self._estimate("accuracy", accuracy, size)
        yield "all", "none", "layer", *_count(self.trace.layer)
        areas = {}
        for name, odds in self.trace.detectors.items():
            positive = self.anchored if name == "gate" else self.wrong
            areas["auroc" if name == "probe" else f"auroc_{name}"] = bootstrap.auroc(odds, positive)
        areas["auroc_mixture_vs_probe"] = areas["auroc_mixture"] - areas["auroc"]
        for name, own in areas.items():
            sizes = np.bincount(self.anchored if name == "auroc_gate" else self.wrong, minlength=2)
            yield "all", "none", name, *self._estimate(name, own, int(sizes.min()))

    def _moved(self, moves: pd.DataFrame, by_definition: bool) -> Iterator[Row]:
        if not by_definition:
            yield "flip_rate", *self._rate(moves)
        yield "probability_change", *self._change(moves)
        yield "n", *_count(moves["sample"].nunique())
        yield "runs", *_count(len(moves))
        yield "flips_to_wrong", *_count((moves.flipped & (moves.after > 0)).sum())
        yield "flips_to_right", *_count((moves.flipped & (moves.after <= 0)).sum())
        yield "tokens", *_count(moves.tokens.mean())

    def _gaps(self, moves: pd.DataFrame) -> Iterator[Row]:
        """Q-Anchored less A-Anchored, overall and within bins."""
        q, a = (self._rate(moves[moves.group == group]) for group in GROUPS)
        gap = self._gap(moves.assign(bin=0))
        if {q.value, a.value} & {0, 100}:  # resamples of such a rate all agree, so Newcombe's interval stands in
            reach = np.hypot([q.value - q.low, q.high - q.value], [a.high - a.value, a.value - a.low])
            gap = Estimate(gap.value, gap.value - reach[0], gap.value + reach[1])
        yield "flip_rate_gap", *gap
        yield "flip_rate_gap_within_bins", *self._gap(moves)

    def _gap(self, moves: pd.DataFrame) -> Estimate:
        """Under Mantel and Haenszel's weights, so only bins that hold both groups count."""
        cells = [moves[(moves.bin == n) & (moves.group == group)] for group in GROUPS for n in range(len(EDGES) - 1)]
        sums = np.array([self._sums(own, own.flipped) for own in cells]).reshape(2, -1, 2, len(self.wrong))

        def gap(weights: Weights) -> Samples:
            (q_flips, q_runs), (a_flips, a_runs) = (sums @ weights).swapaxes(1, 2)
            runs = np.maximum(q_runs + a_runs, 1)
            return ((q_flips * a_runs - a_flips * q_runs) / runs).sum(0) / (q_runs * a_runs / runs).sum(0)

        matched = np.reshape([own["sample"].nunique() for own in cells], (2, -1)).min(0).sum()
        found = self._percent("q_vs_a", self.bootstrap.samples(gap), matched)
        return found if found.low < found.high else _count(found.value)

    def _rate(self, moves: pd.DataFrame) -> Estimate:
        count = moves["sample"].nunique()
        value, low, high = self._percent("rate", self.bootstrap.ratio(*self._sums(moves, moves.flipped)), count)
        if value in (0, 100) and count >= _FEW:  # every resample agrees, so Wilson's bound takes their place
            reach = 100 * 1.96**2 / (count + 1.96**2)
            low, high = max(0, value - reach), min(100, value + reach)
        return Estimate(value, low, high)

    def _change(self, moves: pd.DataFrame) -> Estimate:
        samples = self.bootstrap.ratio(*self._sums(moves, moves.change))
        return self._percent("after_vs_before", samples, moves["sample"].nunique())

    def _sums(self, moves: pd.DataFrame, values: pd.Series) -> list[np.ndarray]:
        """For each test sample, the sum over its runs, and their number."""
        return [np.bincount(moves["sample"], own, len(self.wrong)) * 1.0 for own in (values * 1.0, None)]

    def _percent(self, kind: str, samples: Samples, count: int) -> Estimate:
        return Estimate(*100 * np.array(self._estimate(kind, samples, count)))

    def _estimate(self, kind: str, samples: Samples, count: int) -> Estimate:
        return self.bootstrap.estimate(kind, samples if count >= _FEW else samples[:1])


def _by_group(moves: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [*((group, moves[moves.group == group]) for group in GROUPS), ("all", moves)]


def _count(value: float) -> Estimate:
    return Estimate(float(value), np.nan, np.nan)
