"""Extending many token sequences a token at a time, with the keys and values of a shared prefix kept once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from layerprobe.hooks.editing import Hooks
from layerprobe.hooks.forward import KeysOrValues, StemCache, Stop, inference, run_module, tree_mask
from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import Batch
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import Tap
from layerprobe.hooks.tokens import Ids
from layerprobe.hooks.vetting import agrees, checked_tap, may_pack, rope_switch

States = Float[Tensor, "sequence d_model"]
Alive = Int[np.ndarray, " sequence"]

_ROW = 8  # neighbours attend in one row, so that the keys which they share are fetched once


class Decoder(Protocol):
    def start(self) -> States:
        """The tap's value at the last token of each sequence."""

    def step(self, alive: Alive, tokens: Ids) -> States:
        """The same, after adding a token to each of these sequences. The others are finished."""


class _Step(NamedTuple):
    sequences: Int[Tensor, "row query"]
    positions: Int[Tensor, "row query"]
    key_positions: Int[Tensor, "row key"]


def decoder_for(model: Model, ids: Sequence[Ids], steps: int, tap: Tap, hooks: Hooks) -> Decoder:
    return (CachedDecoder if _may_cache(model, ids, steps) else PlainDecoder)(model, ids, tap, hooks)


class PlainDecoder:
    """Runs each sequence whole at every step: slow, and right for every architecture."""

    def __init__(self, model: Model, ids: Sequence[Ids], tap: Tap, hooks: Hooks) -> None:
        self.model, self.ids, self.tap, self.hooks = model, list(ids), tap, hooks

    def start(self) -> States:
        return _last_states(self.model, self.ids, self.tap, self.hooks)

    def step(self, alive: Alive, tokens: Ids) -> States:
        for sequence, token in zip(alive, tokens, strict=True):
            self.ids[sequence] = np.append(self.ids[sequence], token)
        return _last_states(self.model, [self.ids[sequence] for sequence in alive], self.tap, self.hooks.of(alive))


class CachedDecoder:
    """The runner fills a pool of keys and values. Each step adds to it, and fetches what the living sequences see."""

    def __init__(self, model: Model, ids: Sequence[Ids], tap: Tap, hooks: Hooks) -> None:
        self.model, self.ids, self.tap, self.hooks = model, ids, tap, hooks
        self.pool = _Pool(len(ids), model.device)

    def start(self) -> States:
        return _last_states(self.model, self.ids, self.tap, self.hooks, self.pool)

    def step(self, alive: Alive, tokens: Ids) -> States:
        model, count = self.model, len(alive)
        filled = np.minimum(np.arange(count + -count % min(count, _ROW)), count - 1)  # the last row repeats one
        grid = filled.reshape(-1, min(count, _ROW))
        visible, positions, key_positions = (part.to(model.device) for part in self.pool.extend(alive, grid))

        def seen(window: int | None) -> Bool[Tensor, "row query key"]:
            return visible if window is None else visible & (positions[:, :, None] - window < key_positions[:, None])

        found = []

        def keep(states: Tensor) -> None:
            found.append(states.flatten(0, 1)[:count])
            raise Stop

        inputs = {"input_ids": torch.from_numpy(tokens[grid]).long().to(model.device), "position_ids": positions}
        mask = tree_mask(model, seen, int(positions.max()))
        places = _Step(torch.from_numpy(alive[grid]).to(model.device), positions, key_positions)
        with inference(model), self.hooks.applied(places), self.tap.attach(keep):
            run_module(model, inputs | {"attention_mask": mask, "past_key_values": self.pool, "use_cache": True})
        return found[0]


class _Pool(StemCache):
    """``paths[s]`` holds the slot of each token of sequence ``s``."""

    keeps_all = True

    def __init__(self, sequences: int, device: torch.device) -> None:
        super().__init__()
        self.device = device  # indices go there once a pass, since a GPU waits for each transfer
        self.paths = [np.arange(0)] * sequences
        self.used = 0
        self.kept: dict[int, list[Float[Tensor, "slot head d_head"]]] = {}
        self._new: Any = None  # which tokens of this pass to keep, which go into the slots just before `used`
        self._fetched: Int[Tensor, "row key"] | None = None

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        real = batch.real.flatten()
        slots = self.used + real.cumsum(0).numpy() - 1
        for sequence, own in batch.slots.items():
            self.paths[sequence] = np.concatenate([self.paths[sequence][: batch.offset], slots[own]])
        self._add(real.nonzero()[:, 0])

    def extend(self, alive: Alive, grid: Int[np.ndarray, "row query"]) -> tuple[Tensor, Tensor, Tensor]:
        """Make room for a token of each sequence. Returns what each query sees, its position, and those of the keys."""
        for number, sequence in enumerate(alive):
            self.paths[sequence] = np.append(self.paths[sequence], self.used + number)
        self._add(torch.arange(len(alive)))
        rows = [[self.paths[sequence] for sequence in row] for row in alive[grid]]
        unions = [np.unique(np.concatenate(row)) for row in rows]
        fetched, key_positions = np.zeros((2, len(rows), max(map(len, unions))), dtype=np.int64)
        visible = np.zeros((*grid.shape, fetched.shape[1]), dtype=bool)
        for number, (row, union) in enumerate(zip(rows, unions, strict=True)):
            fetched[number, : len(union)] = union
            for query, path in enumerate(row):
                columns = np.searchsorted(union, path)
                visible[number, query, columns], key_positions[number, columns] = True, np.arange(len(path))
        self._fetched, self.length = torch.from_numpy(fetched).to(self.device), fetched.shape[1] - grid.shape[1]
        positions = torch.tensor([[len(path) - 1 for path in row] for row in rows])
        return torch.from_numpy(visible), positions, torch.from_numpy(key_positions)

    def update(
        self, keys: KeysOrValues, values: KeysOrValues, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[KeysOrValues, KeysOrValues]:
        parts = [rearrange(part, "row head token d_head -> (row token) head d_head") for part in (keys, values)]
        pools, first = self.kept.setdefault(layer_idx, [part[:0] for part in parts]), self.used - len(self._new)
        for index, part in enumerate(parts):
            if len(pools[index]) < self.used:
                pools[index], full = part.new_empty(3 * self.used // 2, *part.shape[1:]), pools[index]
                pools[index][:first] = full[:first]
            pools[index][first : self.used] = part[self._new.to(part.device)]
        if self._fetched is None:
            return super().update(keys, values, layer_idx)
        slots = self._fetched.flatten().to(keys.device)
        keys, values = (pool.index_select(0, slots).unflatten(0, self._fetched.shape).transpose(1, 2) for pool in pools)
        return keys, values

    def _add(self, new: Int[Tensor, " token"]) -> None:
        self._new, self.used = new.to(self.device), self.used + len(new)


def _last_states(model: Model, ids: Sequence[Ids], tap: Tap, hooks: Hooks, cache: StemCache | None = None) -> States:
    reads = [Read(sequence, len(own) - 1, len(own)) for sequence, own in enumerate(ids)]
    return Runner(model, ids, reads, hooks.marks(ids)).run([tap], [hooks], cache=cache)[0]


def _may_cache(model: Model, ids: Sequence[Ids], steps: int) -> bool:
    """As for packing, the job's longest sequences, at their full length, must agree with themselves run alone."""
    longest = [np.resize(own, len(own) + max(0, steps - 1)) for own in sorted(ids, key=len)[-_ROW:]]
    if not may_pack(model) or len(longest[-1]) >= rope_switch(model):
        return False
    tap, alive, tokens = checked_tap(model), np.arange(len(longest)), np.array([own[0] for own in longest])

    def states() -> tuple[Tensor, Tensor]:
        decoder = CachedDecoder(model, longest, tap, Hooks(model))
        decoder.start()
        whole = [np.append(own, token) for own, token in zip(longest, tokens, strict=True)]
        alone = [_last_states(model, [own], tap, Hooks(model)) for own in (whole[0], whole[-1])]
        return decoder.step(alive, tokens)[[0, -1]].float(), torch.cat(alone)

    return agrees(model, states)
