"""Sweeps of the same examples side by side, with paired differences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.report import interval, with_intervals
from layerprobe.analysis.result import Result, digest, load_result, run_record, stacked
from layerprobe.analysis.style import blank
from layerprobe.analysis.sweep import figures
from layerprobe.analysis.sweep.result import SweepResult
from layerprobe.errors import InputError
from layerprobe.probes.splits import linked_groups


@dataclass(frozen=True, eq=False, repr=False)
class CompareResult(Result):
    """``table`` has ``sweep, layer, metric, value, low, high``, with ``…_vs_first`` at each sweep's best layer."""

    FRAMES = ("predictions",)
    FIGURES = ("layers",)

    def summary(self) -> str:
        (first, *_), metric, sentences = self.run["best_layers"], self.run["headline"], []
        for name, rows in self._at_best().groupby("sweep", sort=False):
            scores = rows.set_index("metric")
            text = f"{name}, at layer {rows.layer.iloc[0]}: {metric.replace('r2', 'R²')} {interval(scores.loc[metric])}"
            gap = "" if name == first else f"; less {first}'s, {interval(scores.loc[f'{metric}_vs_first'])}"
            sentences.append(f"{text}{gap}.")
        return " ".join(sentences)

    def plot(self, *, figure: Figure | None = None) -> Figure:
        """Each sweep's probe by relative depth."""
        series = [(name, self.table[self.table.sweep == name], n) for name, n in self.run["n_layers"].items()]
        return figures.by_depth(series, figures.SHOWN[self.run["headline"]], figure)

    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        caption = "Depth 0 is the first block's output, and 1 the last's. Judge differences by the paired interval."
        yield "layers", self.plot(figure=blank()), caption

    def listings(self) -> dict[str, pd.DataFrame]:
        metrics = [*figures.SHOWN[self.run["headline"]], f"{self.run['headline']}_vs_first"]
        return {"Each best layer, with 95% intervals": with_intervals(self._at_best(), ["sweep", "layer"], metrics)}

    def _at_best(self) -> pd.DataFrame:
        return self.table[self.table.layer == self.table.sweep.map(self.run["best_layers"])]


def compare(sweeps: Mapping[str, SweepResult | str | Path]) -> CompareResult:
    """Set sweeps, or their folders, side by side by name. Each best layer is tested against the first sweep's."""
    given = sweeps.items() if isinstance(sweeps, Mapping) else ()
    results: dict[str, Any] = {str(k): load_result(own) if isinstance(own, str | Path) else own for k, own in given}
    if len(results) < 2 or not all(isinstance(own, SweepResult) for own in results.values()):
        raise InputError("Give two or more sweeps by name, as in {'small': result, 'large': folder}.")
    first = next(iter(results.values()))
    rows, metric = first.examples.filter(["label", "split", "word", "text"]), first.HEADLINE
    for name, own in results.items():
        if metric != own.HEADLINE or not own.examples.filter(rows.columns).equals(rows):
            raise InputError(
                f"{name} has other examples or test rows than the first sweep, so they cannot be paired. Sweep both "
                "with the same file, seed and groups, or with your own split."
            )

    query = "variant == 'probe' and layer == {}".format
    best = {name: own.predictions.query(query(own.best_layer)) for name, own in results.items()}
    tested = first.examples.iloc[next(iter(best.values())).example]
    groups = linked_groups(len(tested), *(own for _, own in tested.filter(["group", "text"]).items()))
    bootstrap, tables, reference = Bootstrap(groups, first.settings["seed"]), [], None
    for name, own in best.items():
        if metric == "r2":
            samples = bootstrap.regression(own.predicted.to_numpy(), own.label.to_numpy())[metric]
        else:
            samples = bootstrap.mean(own.correct.to_numpy())
        table = results[name].table.query("variant == 'probe'").drop(columns="variant")
        if reference is None:
            reference = samples
        else:
            gap = bootstrap.rows((results[name].best_layer,), {f"{metric}_vs_first": samples - reference})
            table = pd.concat([table, pd.DataFrame(gap, columns=table.columns)])
        tables.append(table.assign(sweep=name)[["sweep", *table.columns]])
    notes = [f"{name}: {note}" for name, own in results.items() for note in own.notes]
    by_key = {key: {name: own.settings.get(key) for name, own in results.items()} for key in first.settings}
    settings = {
        key: first.settings[key] if len(set(map(repr, own.values()))) == 1 else own for key, own in by_key.items()
    }
    settings["model"] = ", ".join(dict.fromkeys(own.settings.get("model", "an array") for own in results.values()))
    run = run_record("compare", settings, digest(first.run["data_hash"]), notes) | {"headline": metric}
    run["best_layers"] = {name: own.best_layer for name, own in results.items()}
    run["n_layers"] = by_key["n_layers"]
    frames = stacked({name: {"predictions": own.drop(columns="variant")} for name, own in best.items()}, ["sweep"])
    return CompareResult(pd.concat(tables, ignore_index=True), run, frames)
