"""Rows of arrays that cost a forward pass: computed once, by whichever rank, and kept in memory or in a store."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from layerprobe import workers
from layerprobe.errors import InputError
from layerprobe.files import check_space
from layerprobe.hooks.activations import check_memory
from layerprobe.hooks.fingerprint import known_shelf, shelf_of
from layerprobe.hooks.model import Model
from layerprobe.hooks.store import Selection, Store

CHUNK_BATCHES = 16  # the work that an interruption can lose

Arrays = dict[str, np.ndarray]
# Given the missing rows, yields this rank's share of them, a few at a time, with their arrays.
Compute = Callable[[list[int]], Iterator[tuple[list[int], Arrays]]]


def kept(
    model: Model, store: str | Path | None, keys: list[bytes], names: Sequence[str], row_bytes: int, compute: Compute
) -> Callable[[str], np.ndarray]:
    """A reader that gives each named array with a row for each key. A key covers all but the model."""
    workers.check_ranks_agree(b"".join(keys) + repr((names, model.settings(), store is None)).encode())
    if store is None:
        check_memory(len(keys) * row_bytes, "Pass store= (--store) to keep the values on disk.")
        return _in_memory(keys, compute)
    return _in_store(model, Store(store), keys, names, row_bytes, compute).read


def in_chunks(
    description: str,
    cut: Callable[[list[int]], Iterator[list[int]]],
    run: Callable[[list[int], Callable[[float], None]], Arrays],
) -> Compute:
    """Runs this rank's share of the chunks under a progress bar. ``run`` reports the share of a chunk that is done."""

    def compute(rows: list[int]) -> Iterator[tuple[list[int], Arrays]]:
        def advance(share: float) -> None:
            bar.update(done + round(share * len(chunk)) - bar.n)

        chunks, done = workers.my_share(list(cut(rows))), 0
        with workers.progress(description, sum(map(len, chunks)), "text") as bar:
            for chunk in chunks:
                yield chunk, run(chunk, advance)
                done += len(chunk)

    return compute


def _in_memory(keys: list[bytes], compute: Compute) -> Callable[[str], np.ndarray]:
    first_with: dict[bytes, int] = {}
    sources = torch.tensor([first_with.setdefault(key, row) for row, key in enumerate(keys)])
    whole: dict[str, torch.Tensor] = {}  # torch copies on all cores, and a GPU would wait for one
    for rows, arrays in workers.from_all_ranks(compute(list(first_with.values()))):
        for name, values in arrays.items():
            if name not in whole:
                whole[name] = torch.from_numpy(np.empty((len(keys), *values.shape[1:]), dtype=values.dtype))
            whole[name].index_copy_(0, torch.tensor(rows), torch.from_numpy(np.require(values, requirements="W")))
    return lambda name: whole[name].index_select(0, sources).numpy()


def _in_store(
    model: Model, store: Store, keys: list[bytes], names: Sequence[str], row_bytes: int, compute: Compute
) -> Selection:
    shelf = known_shelf(store, model)
    found = shelf.select(keys, names) if shelf else None
    if all(workers.gathered(found is not None and not found.missing)):
        assert found is not None
        return found
    shelf = shelf_of(store, model)
    workers.check_ranks_agree(shelf.folder.name.encode())
    # Gathered, so that every rank plans the same chunks even if another job is writing.
    missing = workers.gathered(shelf.select(keys, names).missing)[0]
    check_space(shelf.folder, len(missing) * row_bytes)
    for rows, arrays in compute(missing):
        shelf.write([keys[row] for row in rows], arrays)
    workers.wait_for_ranks()
    found = shelf.select(keys, names)
    if found.missing:
        raise InputError(
            f"{len(found.missing):,} rows are missing from {store.folder} after being written. Either it "
            "was cleared meanwhile, or the ranks do not share it: use a folder that all machines see."
        )
    return found
