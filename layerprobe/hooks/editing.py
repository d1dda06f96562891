"""Placed edits as the runner's hooks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.hooks.edits import Knockout, Patch, StateEdit
from layerprobe.hooks.keeping import CHUNK_BATCHES
from layerprobe.hooks.knockout import knocked_out
from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import chunks
from layerprobe.hooks.placing import SOURCE, TARGET, Flags, Placed
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import Tap, find_taps
from layerprobe.hooks.tokens import Ids

_DONOR_BYTES = 2**29


class Places(Protocol):
    """Where the tokens of a pass, and the keys that they may attend to, stand in their sequences."""

    @property
    def sequences(self) -> Int[Tensor, "row query"]: ...
    @property
    def positions(self) -> Int[Tensor, "row query"]: ...
    @property
    def key_positions(self) -> Int[Tensor, "row key"]: ...


class Turn(NamedTuple):
    """One pass of a sweep: these of a job's edits, in this layer alone."""

    layer: int
    edits: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Editing:
    """A job's edits, in the order in which they act on one site."""

    model: Model
    placed: Sequence[Placed] = ()

    def keys(self, count: int) -> list[bytes]:
        """What each row's key in the store must also cover; nothing if there is no edit."""
        return [b"".join(parts) for parts in zip([b""] * count, *(own.keys() for own in self.placed), strict=True)]

    def chunks(
        self, ids: Sequence[Ids], rows: list[int], budget: int, most: float = math.inf, extra: int = 0
    ) -> Iterator[list[int]]:
        """:func:`chunks`, allowing for the tokens that edits keep from being shared, and for the donors' states."""
        marked, donated = list(ids), 1
        for own in self.placed:
            patch = isinstance(own.edit, Patch)
            donated += patch * len(own.layers) * max(roles.sum() for roles in own.roles)
            for row in rows:
                roles = own.roles[row].take(np.arange(len(ids[row])), mode="clip").astype(np.int64)
                marked[row] = marked[row] + (roles * (1 + patch * row) << 32)
        return chunks(
            marked, rows, budget, min(most, _DONOR_BYTES / (4 * self.model.config.hidden_size * donated)), extra
        )

    def hooks(self, rows: Sequence[int]) -> Hooks:
        """For sequences that begin with these rows' prompts."""
        distinct, sequences = np.unique(rows, return_inverse=True)
        return Hooks(self.model, [self._bound(own, distinct) for own in self.placed]).of(sequences)

    def _bound(self, own: Placed, rows: Int[np.ndarray, " row"]) -> _Bound:
        longest = max(len(own.roles[row]) for row in rows)
        table = np.zeros((len(rows) + 1, longest), dtype=np.int64)
        for place, row in enumerate(rows):
            table[place], table[place, : len(own.roles[row])] = own.roles[row][-1], own.roles[row]
        if isinstance(own.edit, Knockout):
            return _Bound(own, table, {})
        taps, references = find_taps(self.model, own.edit.site, own.layers), self._means.get(own, [])
        if isinstance(own.edit, Patch) and table.any():
            table *= table.cumsum().reshape(table.shape)  # each token's place among the donors' states, from 1
            references = self._states(taps, [own.reference[row] for row in rows], apart=True)[0]
        sites = zip_longest(taps, references)
        return _Bound(own, table, dict(zip(own.layers, sites, strict=True)))

    @cached_property
    def _means(self) -> dict[Placed, list[Float[Tensor, " width"]]]:
        return {own: self._mean(own) for own in self.placed if own.reference and not isinstance(own.edit, Patch)}

    def _mean(self, own: Placed) -> list[Float[Tensor, " width"]]:
        assert isinstance(own.edit, StateEdit)
        taps, ids = find_taps(self.model, own.edit.site, own.layers), [ids for ids, _ in own.reference]
        rows, sums, total = [row for row, (_, flags) in enumerate(own.reference) if flags[:-1].any()], [], 0
        for chunk in chunks(ids, rows, CHUNK_BATCHES * self.model.batch_tokens, most=256):
            means, counts = self._states(taps, [own.reference[row] for row in chunk], apart=False)
            sums.append(torch.stack([torch.tensor(counts).double() @ mean.cpu().double() for mean in means]))
            total += sum(counts)
        return list(torch.stack(sums).sum(0) / total) if rows else []

    def _states(self, taps: list[Tap], texts: list[tuple[Ids, Flags]], apart: bool) -> tuple[list[Tensor], list[int]]:
        """The unedited states of the flagged tokens, or their mean over each run, and how many tokens each is of."""
        reads = []
        for sequence, (_, flags) in enumerate(texts):
            runs = np.flatnonzero(np.diff(flags[:-1], prepend=False, append=False)).reshape(-1, 2)
            spans = np.flatnonzero(flags[:-1])[:, None] + np.arange(2) if apart else runs
            reads += [Read(sequence, start, stop) for start, stop in spans.tolist()]
        return Runner(self.model, [ids for ids, _ in texts], reads).run(taps), [r.stop - r.start for r in reads]


class _Bound(NamedTuple):
    placed: Placed
    table: Int[np.ndarray, "sequence+1 position"]  # the last row is for padding, and the last column for later tokens
    sites: dict[int, tuple[Tap, Any]]  # by layer, with the donors' states or the mean

    def at(self, sequences: Tensor, positions: Tensor) -> Tensor:
        table = torch.from_numpy(self.table).to(positions.device)
        return table[sequences, positions.clamp_max(table.shape[1] - 1)]


@dataclass(frozen=True)
class Hooks:
    """Edits on some sequences, as :class:`Runner` takes them."""

    model: Model
    bound: Sequence[_Bound] = ()

    @property
    def first_layer(self) -> int:
        """A block's output can be edited even if the block is skipped."""
        firsts = (own.placed.layers[0] + (getattr(own.placed.edit, "site", "") == "resid_post") for own in self.bound)
        return min(firsts, default=self.model.n_layers)

    def first_changed(self, ids: Sequence[Ids]) -> list[int]:
        """For each sequence, the first token whose states may change, if attention looks back only."""
        firsts = np.array(list(map(len, ids)))
        for own in self.bound:
            changed = own.table[:-1] > 0
            if isinstance(own.placed.edit, Knockout):
                changed = (own.table[:-1] & TARGET > 0) & (np.cumsum(own.table[:-1] & SOURCE, axis=1) > 0)
            firsts = np.where(changed.any(1), np.minimum(firsts, changed.argmax(1)), firsts)
        return firsts.tolist()

    def of(self, sequences: Any) -> Self:
        return replace(self, bound=[own._replace(table=own.table[[*sequences, -1]]) for own in self.bound])

    def during(self, turn: Turn) -> Self:
        bound = (self.bound[edit] for edit in turn.edits)
        return replace(self, bound=[own._replace(placed=replace(own.placed, layers=(turn.layer,))) for own in bound])

    def marks(self, ids: Sequence[Ids]) -> list[Ids] | None:
        """A number for each token, equal just where the edits treat tokens alike. Only those may share a pass."""
        if not self.bound:
            return None
        lengths = list(map(len, ids))
        sequences, positions = np.repeat(np.arange(len(ids)), lengths), np.concatenate(list(map(np.arange, lengths)))
        marks = np.zeros_like(positions)
        for own in self.bound:
            roles = own.at(torch.from_numpy(sequences), torch.from_numpy(positions)).numpy()
            marks = np.unique(marks * (roles.max() + 1) + roles, return_inverse=True)[1]
        return np.split(marks, np.cumsum(lengths)[:-1])

    @contextmanager
    def applied(self, places: Places) -> Iterator[None]:
        with ExitStack() as stack:
            for own in self.bound:
                edit, layers = own.placed.edit, own.placed.layers
                if isinstance(edit, Knockout):
                    stack.enter_context(knocked_out(self.model, layers, self._blocked(own, places), edit.zero_pattern))
                elif (roles := own.at(places.sequences, places.positions).to(self.model.device)).any():
                    where = roles.nonzero(as_tuple=True)
                    for tap, reference in map(own.sites.__getitem__, layers):
                        stack.enter_context(tap.attach(partial(self._change, own.placed, tap, reference, roles, where)))
            yield

    def _blocked(self, own: _Bound, places: Places) -> Tensor:
        parts = places.sequences[:, :, None], places.positions[:, :, None], places.key_positions[:, None]
        sequences, queries, keys = (part.to(self.model.device) for part in parts)
        # A visible key is in the query's own sequence, so its position is enough to know it by.
        flags = [own._replace(table=own.table & role > 0) for role in (TARGET, SOURCE)]
        blocked = flags[0].at(sequences, queries) & flags[1].at(sequences, keys) & (queries != keys)
        return blocked[:, None] & self._heads(own.placed)[:, None, None]

    def _change(
        self, own: Placed, tap: Tap, reference: Any, roles: Tensor, where: tuple[Tensor, ...], states: Tensor
    ) -> None:
        """In place, so that a change to ``resid_mid`` also reaches the skip connection."""
        assert isinstance(own.edit, StateEdit)
        if isinstance(own.edit, Patch):
            reference = reference[(roles[where] - 1).to(reference.device)]
        grid, where = states.view(*roles.shape, -1), tuple(part.to(states.device) for part in where)
        old, heads = grid[where], self._heads(own).to(states.device)
        new = own.edit.changed(old.float() * tap.scale, reference) / tap.scale
        grid[where] = torch.where(heads.repeat_interleave(old.shape[1] // len(heads)), new.to(old), old)

    def _heads(self, own: Placed) -> Tensor:
        chosen = [True] if own.heads is None else np.isin(range(self.model.config.num_attention_heads), own.heads)
        return torch.tensor(chosen, device=self.model.device)
