"""Activations with their labels, groups and texts, however they were given."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerprobe.analysis.result import digest
from layerprobe.analysis.sweep.protocol import Protocol, make_protocol
from layerprobe.data.examples import Examples
from layerprobe.errors import InputError, RowError
from layerprobe.hooks.activations import Activations
from layerprobe.probes.estimators import Scaling
from layerprobe.probes.splits import Split
from layerprobe.texts import as_string, content


@dataclass(frozen=True)
class Rows:
    acts: Activations
    labels: Any
    groups: Any
    split: Any
    texts: list[str] | None
    words: list[str] | None  # what each row's span holds
    examples: Examples | None

    @classmethod
    def of(
        cls, activations: Any, labels: Any, groups: Any = None, split: Any = None, texts: Any = None, words: Any = None
    ) -> Self:
        examples = labels if isinstance(labels, Examples) else None
        if examples is not None:
            labels, texts = examples.labels, examples.texts if texts is None else texts
            groups, split = examples.groups if groups is None else groups, examples.split if split is None else split
        acts = activations if isinstance(activations, Activations) else Activations.of_array(activations, texts)
        _check_same_rows(acts, examples, labels, groups, split)
        spans = acts.spans or (examples and examples.spans)
        if words is None and spans and acts.texts:
            words = [content(text)[start:stop] for text, (start, stop) in zip(acts.texts, spans, strict=True)]
        if words is not None and len(words := list(map(str, words))) != len(acts):
            raise InputError(f"Got {len(words):,} words for {len(acts):,} examples. Pass one each, in the same order.")
        labels, groups, split = (_listed(own) for own in (labels, groups, split))
        return cls(acts, labels, groups, split, acts.texts and list(map(as_string, acts.texts)), words, examples)

    def protocol(self, folds: int | None, test_size: float, seed: int, numeric: bool = False) -> Protocol:
        identities = [self.acts.keys, self.texts or self.acts.keys]
        return make_protocol(self.labels, identities, self.groups, self.split, folds, test_size, seed, numeric)

    def settings(self, folds: int | None, test_size: float, seed: int) -> dict[str, Any]:
        return self.acts.settings | {
            "site": self.acts.site,
            "layers": list(self.acts.layers),
            "grouped": self.groups is not None,
            "own_split": self.split is not None,
            "folds": folds,
            "test_size": test_size if self.split is None and folds is None else None,
            "seed": seed,
        } | (self.examples.settings if self.examples is not None else {})  # fmt: skip

    def data_hash(self, protocol: Protocol) -> str:
        data = repr((self.texts or self.acts.keys, protocol.classes + protocol.rare, *filter(None, [self.words])))
        numbers = np.concatenate([protocol.labels.view(np.int64), protocol.groups, protocol.tested])
        return digest(data.encode() + numbers.astype("<i8").tobytes())

    def notes(self, protocol: Protocol) -> list[str]:
        notes = [*protocol.notes, *(self.examples.doubts() if self.examples is not None else ())]
        if truncated := self.acts.settings.get("truncated"):
            notes.append(f"{truncated:,} of the {len(self.acts):,} texts were truncated.")
        return notes

    def frame(self, protocol: Protocol) -> pd.DataFrame:
        """examples.csv."""
        parts = np.full(len(protocol.labels), "train", dtype=object)
        for number, split in enumerate(protocol.splits):
            parts[split.test] = f"fold {number}" if number else "test"
        first_of_group = np.unique(protocol.groups, return_index=True)[1][protocol.groups]
        names = pd.Series(protocol.classes + protocol.rare).array
        columns: dict[str, Any] = {
            "example": np.arange(len(parts)),
            "source": np.arange(len(parts)) if self.examples is None else self.examples.table.numbers,
            "label": names.take(protocol.labels) if protocol.classes else protocol.labels,
            "group": protocol.groups
            if self.groups is None
            else pd.Series(list(self.groups)).map(str).array[first_of_group],
            "split": list(parts),
        }
        return pd.DataFrame(columns | {name: own for name, own in (("word", self.words), ("text", self.texts)) if own})


def features_of(acts: Activations, layer: int, device: torch.device) -> Float[Tensor, "example *unit"]:
    features = acts.layer(layer).detach().to(device, torch.float32)
    if not (finite := (flat := features.flatten(1)).amax(1).isfinite() & flat.amin(1).isfinite()).all():
        remedy = "Capture in bfloat16 or float32, which do not overflow, or remove those rows."
        raise RowError(f"Non-finite activations at layer {layer}", np.flatnonzero(~finite.cpu()), remedy)
    return features


def standardised(features: Float[Tensor, "example *unit"], split: Split) -> tuple[Scaling, Tensor, Tensor]:
    """The scaling of the training rows, and with it those and the test rows."""
    train = features[split.train].flatten(1)
    scaling = Scaling.of(train)
    return scaling, scaling(train), scaling(features[split.test].flatten(1))


def _listed(values: Any) -> Any:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, Sized) else values


def _check_same_rows(acts: Activations, examples: Examples | None, *columns: Any) -> None:
    same = examples is None or acts.texts is None or examples.texts == acts.texts
    for column in columns:
        if acts.index is not None and isinstance(column, pd.Series) and len(column) == len(acts):
            # A fresh index over other rows says nothing, but the same rows in another order is a mistake.
            same &= column.index.equals(acts.index) or set(column.index) != set(acts.index)
    if not same:
        raise InputError(
            "The labels or groups are not in the order of the texts that were captured. "
            "Capture from this table again; with a store, that costs no forward pass."
        )
    if examples is not None and examples.spans and "spans" in acts.settings and acts.spans != examples.spans:
        raise InputError("These labels are of words, and other places were captured. Use capture(model, examples).")
