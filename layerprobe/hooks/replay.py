"""An edit changes no token before it. So after one clean pass, each edited pass runs only the tokens from there on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerprobe.hooks.forward import KeysOrValues, StemCache, forward
from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import Batch


@dataclass(frozen=True, eq=False)
class Narrowed(Batch):
    """Some columns of each row of a batch. They still attend to all of it."""

    whole: Batch
    columns: Int[Tensor, "row live"]

    @classmethod
    def to(cls, whole: Batch, firsts: Sequence[int]) -> Self:
        """Keeps each sequence's tokens from ``firsts[sequence]`` on. Others fill the rows up, to no effect."""
        live = np.zeros(whole.ids.shape, dtype=bool)
        for sequence, path in whole.slots.items():
            live.flat[path[max(0, firsts[sequence] - whole.offset) :]] = True
        kept = np.sort(np.argsort(~live, axis=1, kind="stable")[:, : max(1, live.sum(1).max())], axis=1)
        moved = np.full(live.shape, -1)
        np.put_along_axis(moved, kept, np.arange(kept.size).reshape(kept.shape), axis=1)
        slots, columns = {sequence: moved.flat[path] for sequence, path in whole.slots.items()}, torch.from_numpy(kept)
        a, b, c, d = (grid.gather(1, columns) for grid in (whole.ids, whole.positions, whole.ends, whole.sequences))
        return cls(a, b, c, d, slots, whole.offset, whole.is_stem, True, whole, columns)

    @property
    def key_positions(self) -> Int[Tensor, "row key"]:
        return self.whole.key_positions

    def visible(self, device: torch.device, window: int | None = None) -> Bool[Tensor, "row query key"]:
        return self.taken(self.whole.visible(device, window))

    def taken(self, grid: Tensor) -> Tensor:
        return grid[torch.arange(len(grid))[:, None], self.columns]


class Replay(StemCache):
    """The clean pass's keys and values, and for each layer that a pass may start at, its input."""

    keeps_all = True

    def __init__(self, model: Model, batches: Sequence[Narrowed], starts: Iterable[int]) -> None:
        super().__init__()
        self.clean: dict[tuple[int, int], tuple[KeysOrValues, KeysOrValues]] = {}
        self.inputs: dict[int, list[Any]] = defaultdict(list)
        starts = set(starts) - {0}
        for batch in batches:
            with ExitStack() as stack:
                for layer in starts:
                    keep = partial(self._keep, layer, batch.taken)
                    stack.enter_context(model.blocks[layer - 1].register_forward_hook(keep))
                forward(model, batch.whole, self)

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        self.batch = batch

    def update(
        self, keys: KeysOrValues, values: KeysOrValues, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[KeysOrValues, KeysOrValues]:
        if isinstance(self.batch, Narrowed):
            columns = self.batch.columns.to(keys.device)[:, None, :, None]
            pairs = zip(self.clean[id(self.batch.whole), layer_idx], (keys, values), strict=True)
            keys, values = (old.scatter(2, columns.expand_as(new), new) for old, new in pairs)
        else:
            self.clean[id(self.batch), layer_idx] = keys, values
        return super().update(keys, values, layer_idx)

    def _keep(self, layer: int, taken: Callable[[Tensor], Tensor], block: Any, args: Any, output: Any) -> None:
        self.inputs[layer].append(taken(output) if isinstance(output, Tensor) else (taken(output[0]), *output[1:]))
