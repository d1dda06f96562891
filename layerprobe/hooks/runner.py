"""The one runner: these token sequences, with these edits, read at these places."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerprobe.errors import InputError, RowError
from layerprobe.hooks.forward import StemCache, Stop, fastest, forward, inference, replaced
from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import Batch, Group, Row, packed, padded
from layerprobe.hooks.replay import Narrowed, Replay
from layerprobe.hooks.sites import Tap
from layerprobe.hooks.tokens import Ids
from layerprobe.hooks.vetting import agrees, checked_tap, may_pack, may_skip_blocks, passed_checks, rope_switch

log = logging.getLogger(__name__)

_HARDNESS: dict[str, Callable[[int, Row], tuple[int, ...]]] = {
    "width": lambda stem, row: (row.branches, row.width),
    "depth": lambda stem, row: (stem + max(map(len, row.paths.values())),),
    "reach": lambda stem, row: (max(row.reaches(stem).values()),),
}


class Read(NamedTuple):
    """The mean state of tokens ``[start, stop)`` of a sequence."""

    sequence: int
    start: int
    stop: int


class Hooked(Protocol):
    """Hooks that change or watch a pass. Nothing before ``first_layer`` is touched."""

    @property
    def first_layer(self) -> int: ...

    def applied(self, batch: Batch) -> AbstractContextManager[Any]: ...


class Runner:
    """Plans the batches once, and runs them as often as asked.

    ``marks`` has a number for each sequence, or for each of its tokens. Tokens that differ in it are never shared,
    for edits that must treat them differently.
    """

    def __init__(
        self, model: Model, ids: Sequence[Ids], reads: Sequence[Read], marks: Sequence[int | Ids] | None = None
    ) -> None:
        self.model, self.ids, self.reads, self.marks = model, ids, reads, marks
        self._reads_of = defaultdict(list)
        for index, read in enumerate(reads):
            self._reads_of[read.sequence].append(index)
        self._batches: list[Batch] | None = None
        self._start = 0
        self._saved: list[Any] = []  # for each batch, the output of block `_start - 1`
        self._replay: Replay | None = None

    @property
    def batches(self) -> list[Batch]:
        if self._batches is None:
            self._batches = self._plan()[0]
        return self._batches

    def skip_before(self, changed: Sequence[int], starts: Iterable[int]) -> None:
        """For many runs that resume at ``starts``, and whose edits change nothing before ``changed[sequence]``."""
        firsts = [min([first, *(self.reads[r].start for r in self._reads_of[s])]) for s, first in enumerate(changed)]
        self._batches, is_packed = self._plan(worth=np.inf)
        narrowed = [Narrowed.to(batch, firsts) for batch in self._batches]
        if is_packed and may_skip_blocks(self.model) and _size(narrowed) < 0.95 * _size(self._batches):
            with suppress(torch.OutOfMemoryError), inference(self.model):  # whole passes need less memory
                self._replay, self._batches = Replay(self.model, narrowed, starts), list(narrowed)

    def run(
        self,
        taps: Sequence[Tap],
        edits: Sequence[Hooked] = (),
        *,
        resume_at: int = 0,
        cache: StemCache | None = None,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> list[Float[Tensor, "read width"]]:
        """Each tap's value at each read, in float32 on the device that computed it.

        With ``resume_at``, the unedited input of that layer is kept, and this run and later ones
        start from it. Ask for layers in rising order: only one layer's input is held at a time.
        Whoever passes a ``cache`` to be filled also deals with running out of memory.
        """
        assert all(edit.first_layer >= resume_at for edit in edits)
        while True:
            try:
                with inference(self.model):
                    self._advance(resume_at if may_skip_blocks(self.model) else 0)
                    return self._run(self.batches, taps, edits, on_progress, self._replay if cache is None else cache)
            except torch.OutOfMemoryError:
                if cache is not None:
                    raise
                self._shrink()

    def run_with_gradients(self, tap: Tap) -> Float[Tensor, "read width"]:
        """For training: dropout is on wherever the caller has switched it on."""
        batches = self.batches
        with fastest(self.model):
            return self._run(batches, [tap])[0]

    def _run(
        self,
        batches: Sequence[Batch],
        taps: Sequence[Tap],
        edits: Sequence[Hooked] = (),
        on_progress: Callable[[float], None] = lambda share: None,
        cache: StemCache | None = None,
    ) -> list[Tensor]:
        sums: dict[int, Tensor] = {}
        cache, done = StemCache() if cache is None else cache, np.cumsum([batch.ids.numel() for batch in batches])
        for number, batch in enumerate(batches):
            reads, slots, offsets = self._gather_plan(batch)
            pooled = self._pass(number, batch, cache, taps, edits, partial(_summed, batch, slots, offsets))
            for tap, values in enumerate(pooled):
                if tap not in sums:
                    sums[tap] = values.new_zeros(len(self.reads), values.shape[1])
                sums[tap].index_add_(0, reads.to(values.device), values)
            on_progress(done[number] / done[-1])
        counts = torch.tensor([[read.stop - read.start] for read in self.reads], device=self.model.device)
        return [sums[index].div_(counts.to(sums[index].device)).mul_(tap.scale) for index, tap in enumerate(taps)]

    def _pass(
        self,
        number: int,
        batch: Batch,
        cache: StemCache,
        taps: Sequence[Tap],
        edits: Sequence[Hooked],
        pool: Callable[[Tensor], Tensor],
    ) -> list[Tensor]:
        pooled: dict[int, Tensor] = {}

        def keep(tap: int, states: Tensor) -> None:
            pooled[tap] = pool(states)
            if len(pooled) == len(taps):
                raise Stop

        with ExitStack() as stack:
            stack.enter_context(self._resumed(number))
            for edit in edits:
                stack.enter_context(edit.applied(batch))
            for index, tap in enumerate(taps):
                stack.enter_context(tap.attach(partial(keep, index)))
            forward(self.model, batch, cache)
        if len(pooled) < len(taps):
            raise InputError(f"{self.model.name} never calls the module behind this site. Choose another.")
        return [pooled[index] for index in range(len(taps))]

    def _gather_plan(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The reads that touch a batch, their slots in it end to end, and where each read's slots begin."""
        reads, slots = [], []
        for sequence, path in batch.slots.items():
            for index in self._reads_of[sequence]:
                _, start, stop = self.reads[index]
                if len(part := path[max(0, start - batch.offset) : max(0, stop - batch.offset)]):
                    reads.append(index)
                    slots.append(part)
        offsets = np.cumsum([0, *map(len, slots)])[:-1]
        flat = np.concatenate([np.arange(0), *slots])
        on_device = partial(torch.as_tensor, dtype=torch.long, device=self.model.device)  # once: a GPU waits for each
        return on_device(reads), on_device(flat), on_device(offsets)

    def _resumed(self, number: int) -> AbstractContextManager[None]:
        # A copy each time, because some blocks add to their input in place.
        saved = tree_map_only(Tensor, Tensor.clone, self._saved[number]) if self._start else None
        return replaced(list(self.model.blocks)[: self._start], lambda *args, **kwargs: saved)

    def _advance(self, layer: int) -> None:
        if self._replay is not None:
            self._start, self._saved = layer, self._replay.inputs[layer]
        if layer < self._start:
            self._start, self._saved = 0, []
        if layer == self._start:
            return
        saved, cache = [], StemCache()

        def keep(block: Any, args: Any, output: Any) -> None:
            saved.append(output)
            raise Stop

        for number, batch in enumerate(self.batches):
            with self._resumed(number), self.model.blocks[layer - 1].register_forward_hook(keep):
                forward(self.model, batch, cache)
        self._start, self._saved = layer, saved

    def _shrink(self) -> None:
        longest = max(range(len(self.ids)), key=lambda sequence: len(self.ids[sequence]))
        if self.model.batch_tokens <= len(self.ids[longest]):
            remedy = "Shorten the text, use a smaller dtype, or spread the model with device_map='auto'."
            raise RowError("The device ran out of memory on a single text,", [longest], remedy) from None
        self.model.batch_tokens //= 2
        log.info("Out of device memory: trying batches of %d tokens.", self.model.batch_tokens)
        self._batches, self._start, self._saved, self._replay = None, 0, [], None

    def _plan(self, worth: float = 0.95) -> tuple[list[Batch], bool]:
        """The batches, and if all are packed. They are if that leaves under ``worth`` of the tokens, and is exact."""
        model, budget, switch = self.model, self.model.batch_tokens, rope_switch(self.model)
        short = [sequence for sequence, ids in enumerate(self.ids) if len(ids) <= switch]
        long = [sequence for sequence, ids in enumerate(self.ids) if len(ids) > switch]

        groups, is_packed = [padded(self.ids, short)], False
        if short and may_pack(model):
            # Attention looks back only (the check confirms it), so tokens after the last read are idle.
            needed = [
                (np.asarray(mark, np.int64) << 32 | ids)[
                    : max((self.reads[r].stop for r in self._reads_of[sequence]), default=1)
                ]
                for sequence, (ids, mark) in enumerate(zip(self.ids, self.marks or [0] * len(self.ids), strict=True))
            ]
            trees = packed(needed, short, model.config.hidden_size, budget)
            size = sum(tree.stem + sum(row.width for row in tree.rows) for tree in trees)
            if size < worth * sum(len(self.ids[sequence]) for sequence in short) and self._is_exact(trees):
                groups, is_packed = trees, not long
        groups.append(padded(self.ids, long))
        return [batch for group in groups if group.rows for batch in group.batches(self.ids, budget)], is_packed

    def _is_exact(self, groups: list[Group]) -> bool:
        """Compare this job's hardest rows with their sequences run alone, through the first few blocks.

        Packing is silently wrong on some architectures, and on some only past a certain length, so
        a fixed example would prove too little. Only a row no harder than one that has passed is spared.
        """
        rows, passed = [(group.stem, row) for group in groups for row in group.rows], passed_checks(self.model)
        for name, hardness in _HARDNESS.items():
            stem, row = max(rows, key=lambda pair: hardness(*pair))
            if hardness(stem, row) > passed.get((name, stem > 0), ()):
                if not agrees(self.model, partial(self._together_and_alone, stem, row)):
                    return False
                for kind, own in _HARDNESS.items():
                    passed[kind, stem > 0] = max(passed.get((kind, stem > 0), ()), own(stem, row))
        return True

    def _together_and_alone(self, stem: int, row: Row) -> tuple[Tensor, Tensor]:
        longest = max(row.paths, key=lambda sequence: len(row.paths[sequence]))
        chosen = list({longest, next(reversed(row.paths)), max(row.paths, key=row.reaches(stem).__getitem__)})
        reads = [Read(s, token, token + 1) for s in chosen for token in range(stem + len(row.paths[s]))]
        runner, taps = Runner(self.model, self.ids, reads), [checked_tap(self.model)]
        budget = self.model.batch_tokens
        with inference(self.model):
            # The tree mask even for a lone sequence: that is what exposes attention that looks ahead.
            batches = Group([row], stem).batches(self.ids, budget)
            (together,) = runner._run([replace(batch, branches=not batch.is_stem) for batch in batches], taps)
            (alone,) = runner._run(list(padded(self.ids, chosen).batches(self.ids, budget)), taps)
        return together, alone


def _size(batches: Sequence[Batch]) -> int:
    return sum(batch.ids.numel() for batch in batches)


def _summed(batch: Batch, slots: Tensor, offsets: Tensor, states: Tensor) -> Float[Tensor, "read width"]:
    states = states.reshape(batch.ids.numel(), -1)
    slots, offsets = slots.to(states.device), offsets.to(states.device)
    if len(slots) == len(offsets):
        return states[slots].float()
    return F.embedding_bag(slots, states.float(), offsets, mode="sum")
