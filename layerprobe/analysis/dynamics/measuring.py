"""What is measured at each step, whether the model comes from a checkpoint or from a training loop."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerprobe import __version__, workers
from layerprobe.analysis.dynamics.result import PROBE, DynamicsResult
from layerprobe.analysis.lens.result import LOGIT, TUNED
from layerprobe.analysis.lens.study import by_layer
from layerprobe.analysis.lens.tasks import PairTask
from layerprobe.analysis.lens.tuned import fit_lens
from layerprobe.analysis.result import SCORE_COLUMNS, Frames, digest, run_record, stacked
from layerprobe.analysis.sweep.jobs import protocol_of
from layerprobe.analysis.sweep.study import sweep
from layerprobe.data.examples import Examples, read_examples
from layerprobe.data.pairs import read_pairs
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.capture import capture
from layerprobe.hooks.keeping import Arrays, kept
from layerprobe.hooks.lenses import lens_scores
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, score_choices
from layerprobe.hooks.tokens import encoded
from layerprobe.texts import Text, as_string, check_texts, listed

Folder = str | Path | None

_SWEPT = ("accuracy", "balanced_accuracy", "auroc", "nll", "ece")


@dataclass(eq=False)
class Measures:
    """The arguments that :func:`dynamics` and :class:`Recorder` share."""

    pairs: Any = None
    examples: Any = None
    capturing: Any = None
    lens: bool = False
    corpus: Iterable[Text] | None = None
    lens_steps: int = 200
    layers: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_counts(10**6, lens_steps=self.lens_steps, seed=self.seed)
        self.capturing = dict(self.capturing or {})
        self.layers, self.notes = self.capturing.pop("layers", self.layers), list[str]()
        self.lens = self.lens or self.corpus is not None
        if self.pairs is None and (self.examples is None or self.lens):
            raise InputError("Got no pairs. Give some; only a sweep of labelled examples (--sweep) needs none.")
        self.task = None if self.pairs is None else PairTask(read_pairs(self.pairs), self.seed)
        self.layers = list(self.layers) if isinstance(self.layers, Iterable) else self.layers
        if self.corpus is not None:
            check_texts(corpus := listed(self.corpus))
            self.corpus = corpus
        if self.examples is not None:
            self.examples = self.examples if isinstance(self.examples, Examples) else read_examples(self.examples)
            self.notes = protocol_of(self.examples, {"seed": self.seed}).notes + self.examples.doubts()

    def at(self, model: Model, store: Folder) -> Frames:
        frames, deep = {}, []
        if self.task:
            layers = model.checked_layers(self.layers)
            with self.task.pairs.as_in_source():
                frames = self.task.frames(score_choices(model, choices := self.task.choices(model), store))
            if self.lens:
                scores = {LOGIT: lens_scores(model, choices, layers, {}, store)}
                scores |= {} if self.corpus is None else {TUNED: self._tuned(model, choices, layers, store)}
                deep.append(by_layer(self.task, layers, scores)["metrics"])
        if self.examples is not None:
            table, best = self._swept(model, store)
            deep.append(table)
            chosen = table[table.layer == best].drop(columns=["variant", "layer"])
            chosen.loc[len(table)] = (PROBE, "layer", best, np.nan, np.nan)
            frames["metrics"] = pd.concat([frames.get("metrics"), chosen])
        return frames | ({"layers": pd.concat(deep)} if deep else {})

    def result(self, records: dict[Any, Frames], settings: dict[str, Any]) -> DynamicsResult:
        frames = {kind: own.astype({"step": "Int64"}) for kind, own in stacked(records, ["step"]).items()}
        frames |= self.task.listing() if self.task else {}
        run = run_record("dynamics", settings | self.settings, self.data_hash, self.notes)
        return DynamicsResult(frames.pop("metrics"), run, frames)

    @property
    def settings(self) -> dict[str, Any]:
        swept = None if self.examples is None else self.examples.settings | self.capturing
        tuned = None if self.corpus is None else self.lens_steps
        own = {"sweep": swept, "lens": self.lens, "lens_steps": tuned, "layers": self.layers, "seed": self.seed}
        return (self.task.pairs.settings if self.task else {}) | own

    @cached_property
    def data_hash(self) -> str:
        pairs, own = self.task and self.task.pairs.rows.drop(columns=["file", "source"]).values.tolist(), self.examples
        return digest([pairs, self.corpus, own and (own.texts, own.labels, own.groups, own.split, own.spans)])

    def _tuned(self, model: Model, choices: list[Choice], layers: Sequence[int], store: Folder) -> np.ndarray:
        def scores() -> np.ndarray:
            tuned = fit_lens(model, self.corpus or (), steps=self.lens_steps, seed=self.seed)
            return lens_scores(model, choices, layers, tuned.translators(model), None)

        return self._once(model, store, TUNED, [own.content() for own in choices], scores)

    def _swept(self, model: Model, store: Folder) -> tuple[pd.DataFrame, int]:
        own = self.examples
        layers = model.checked_layers(-1 if self.capturing.get("site") == "ln_final" else self.layers)

        def scores() -> np.ndarray:
            with own.as_in_source():
                result = sweep(
                    capture(model, own, layers=layers, **self.capturing), own, controls=False, seed=self.seed
                )
            rows = result.table.set_index(["layer", "metric"]).loc[list(product(layers, _SWEPT)), SCORE_COLUMNS[1:]]
            return np.vstack([rows, [result.best_layer] * 3])

        tokens = [ids.tolist() for ids, _, _ in encoded(model, list(map(as_string, own.texts)), chat=False)]
        *found, best = self._once(model, store, PROBE, (tokens, model.tokenizer.chat_template), scores)
        rows = [(PROBE, n, PROBE, name, *row) for (n, name), row in zip(product(layers, _SWEPT), found, strict=True)]
        return pd.DataFrame(rows, columns=["variant", "layer", "condition", *SCORE_COLUMNS]), int(best[0])

    def _once(self, model: Model, store: Folder, job: str, tokens: Any, scores: Any) -> np.ndarray:
        """The store keeps a job's few scores, not the gigabytes of activations or lenses behind them."""

        def compute(missing: list[int]) -> Iterator[tuple[list[int], Arrays]]:
            if missing:
                found = scores()  # every rank has a part in it
                if workers.is_main():
                    yield missing, {"step_scores": found[None]}

        key = bytes.fromhex(digest([job, __version__, self.data_hash, self.settings, tokens]))
        return kept(model, store, [key], ["step_scores"], 2**16, compute)("step_scores")[0]
