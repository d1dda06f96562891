"""Laying token sequences out in batches, so that a shared prefix is computed once.

Sorted sequences are the depth-first walk of their prefix tree. A row holds a stretch of that walk, and
a token attends to its ancestors alone. A long prefix of many sequences (a stem) is run first, and the
rows below it attend to its keys and values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerprobe.hooks.tokens import Ids

_MIN_ROW = 96  # below this, attention costs less than the padding that short rows would need
_MIN_STEM = 24  # below this, repeating a prefix in each row costs less than a pass of its own


@dataclass
class Row:
    """``paths[s]`` holds the column of each token of sequence ``s``, from the end of the stem on."""

    paths: dict[int, Int[np.ndarray, " token"]] = field(default_factory=dict)
    width: int = 0

    @property
    def branches(self) -> bool:
        return any(len(path) and path[-1] >= len(path) for path in self.paths.values())

    def reaches(self, stem: int) -> dict[int, int]:
        """Over how many columns each sequence is spread, or 0 if no other's tokens come between its own."""
        spreads = {own: stem + int(path[-1] - (0 if stem else path[0])) + 1 for own, path in self.paths.items()}
        return {own: spread * (spread > stem + len(self.paths[own])) for own, spread in spreads.items()}


@dataclass(frozen=True)
class Batch:
    """One forward pass. ``slots[s]`` indexes the flattened grid, for the tokens of ``s`` from ``offset`` on."""

    ids: Int[Tensor, "row column"]
    positions: Int[Tensor, "row column"]
    ends: Int[Tensor, "row column"]  # the column after a token's last descendant
    sequences: Int[Tensor, "row column"]  # a sequence that the token belongs to; -1 for padding
    slots: dict[int, Int[np.ndarray, " token"]]
    offset: int  # the length of the stem that comes before this batch
    is_stem: bool
    branches: bool

    @classmethod
    def of(cls, rows: Sequence[Row], ids: Sequence[Ids], offset: int = 0, is_stem: bool = False) -> Self:
        width = max(row.width for row in rows)
        grid = np.zeros((4, len(rows), width), dtype=np.int64)
        tokens, positions, ends, owners = grid
        ends[:], owners[:] = np.arange(1, width + 1), -1
        slots = {}
        for index, row in enumerate(rows):
            for sequence, path in row.paths.items():
                tokens[index, path] = ids[sequence][offset : offset + len(path)]
                positions[index, path] = np.arange(offset, offset + len(path))
                ends[index, path] = np.maximum(ends[index, path], path[-1] + 1)
                owners[index, path] = sequence
                slots[sequence] = index * width + path
        a, b, c, d = torch.from_numpy(grid)
        return cls(a, b, c, d, slots, offset, is_stem, any(row.branches for row in rows))

    @property
    def real(self) -> Bool[Tensor, "row column"]:
        return self.sequences >= 0

    @property
    def key_positions(self) -> Int[Tensor, "row key"]:
        return torch.cat([torch.arange(self.offset).expand(len(self.ids), -1), self.positions], dim=-1)

    def visible(self, device: torch.device, window: int | None = None) -> Bool[Tensor, "row query key"]:
        """Which keys a token attends to: the stem and its ancestors, within the window if there is one."""
        rows, width = self.ids.shape
        columns = torch.arange(width, device=device)
        own = (columns <= columns[:, None]) & (columns[:, None] < self.ends.to(device)[:, None, :])
        visible = torch.cat([own.new_ones(rows, width, self.offset), own], dim=-1)
        if window is not None:
            visible &= self.positions.to(device)[:, :, None] - window < self.key_positions.to(device)[:, None, :]
        return visible


@dataclass(frozen=True)
class Group:
    """Rows whose sequences all begin with the same ``stem`` tokens."""

    rows: list[Row]
    stem: int = 0

    def batches(self, ids: Sequence[Ids], budget: int) -> Iterator[Batch]:
        if self.stem:
            path = np.arange(self.stem)
            stem = Row({sequence: path for row in self.rows for sequence in row.paths}, self.stem)
            yield Batch.of([stem], ids, is_stem=True)
        batch: list[Row] = []
        for row in sorted(self.rows, key=lambda row: -row.width):  # widest first: memory fails early
            width = batch[0].width if batch else 0
            wasteful = row.width < 0.85 * width and len(batch) * width >= budget / 4
            if wasteful or (len(batch) + 1) * width > budget:
                yield Batch.of(batch, ids, self.stem)
                batch = []
            batch.append(row)
        yield Batch.of(batch, ids, self.stem)


def padded(ids: Sequence[Ids], members: Sequence[int]) -> Group:
    """One sequence a row, which is right for every architecture."""
    return Group([Row({member: np.arange(len(ids[member]))}, len(ids[member])) for member in members])


def tree_order(ids: Sequence[Ids], members: Sequence[int]) -> list[int]:
    return sorted(members, key=lambda sequence: ids[sequence].astype(">i8").tobytes())


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def chunks(
    ids: Sequence[Ids], members: Sequence[int], budget: int, most: float = math.inf, extra: int = 0
) -> Iterator[list[int]]:
    """Stretches of the prefix tree with about ``budget`` tokens, counting ``extra`` for each sequence.

    Each cut depends only on the sequences since the last. So a resumed run, or one on more ranks, forms
    the same batches as an uninterrupted one, and rounds alike.
    """
    chunk: list[int] = []
    size = 0
    for member in tree_order(ids, members):
        size += extra + len(ids[member]) - (shared_length(ids[member], ids[chunk[-1]]) if chunk else 0)
        chunk.append(member)
        if size >= budget or len(chunk) >= most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def packed(ids: Sequence[Ids], members: Sequence[int], d_model: int, budget: int) -> list[Group]:
    """Prefix trees."""

    def shared(first: int, second: int) -> int:
        return shared_length(ids[first], ids[second])

    def groups(members: list[int], stem: int) -> Iterator[Group]:
        overlaps = [0, *(shared(*pair) for pair in pairwise(members))]
        cuts = [index for index, overlap in enumerate(overlaps) if overlap < stem + _MIN_STEM]
        rest = []
        for first, stop in pairwise([*cuts, len(members)]):
            run, inner = members[first:stop], overlaps[first + 1 : stop]
            if sum(len(ids[member]) for member in run[1:]) - sum(inner) >= budget / 4:
                # Each sequence keeps a token of its own, so that it has a place in a row.
                longer = min(*inner, *(len(ids[member]) - 1 for member in run))
                yield from groups(run, longer)
            else:
                rest += run
        if rest:
            built = rows(rest, stem, _MIN_ROW)
            size = sum(row.width for row in built)  # a few uneven rows lose more to padding than one does to attention
            yield Group(rows(rest, stem, size) if size <= min(budget, 4 * _MIN_ROW) else built, stem)

    def rows(members: list[int], stem: int, least: int) -> list[Row]:
        built, path = [Row()], np.arange(0)
        for previous, member in pairwise([members[0], *members]):
            row, length = built[-1], len(ids[member]) - stem
            common = shared(previous, member) - stem if row.paths else 0
            # A new row repeats `common` tokens, while attention makes each token of a row of width w
            # dearer by about w / (3 d_model). The two costs balance at the square root.
            room = max(least, stem // 2, common + min(budget, math.sqrt(3 * d_model * common)))
            if row.paths and length > common and row.width + length - common > room:
                built.append(row := Row())
                common = 0
            path = np.concatenate([path[:common], np.arange(row.width, row.width + length - common)])
            row.paths[member] = path
            row.width += length - common
        return built

    return list(groups(tree_order(ids, members), 0))
