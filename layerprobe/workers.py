"""Sharing work among the ranks of a launcher and the cores of a machine, with a progress bar."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import xxhash
from threadpoolctl import threadpool_limits

from layerprobe.errors import InputError, first_line

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_MAX_THREADS = 8  # more would queue for the interpreter
_RANKS: ContextVar[Any] = ContextVar("ranks", default=None)


@contextmanager
def distributed() -> Iterator[None]:
    """Under ``torchrun`` or ``accelerate launch``, split every call in this block among the ranks.

    All ranks must make the same calls. It is opt-in because a training script that probes on one
    rank only would otherwise wait for the others for ever. Without a launcher it does nothing.
    """
    state = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=24))
    token = _RANKS.set(state)
    try:
        yield
        wait_for_ranks()
    finally:
        _RANKS.reset(token)


def is_main() -> bool:
    return _RANKS.get() is None or _RANKS.get().is_main_process


def checked_device(device: str | torch.device | None) -> torch.device:
    """The device asked for; by default this rank's own, or the best one present."""
    if device is None and _RANKS.get() is not None:
        return _RANKS.get().device
    try:
        best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return torch.empty(0, device=device or best).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error


def gathered(value: Outcome) -> list[Outcome]:
    """Each rank's value, in rank order."""
    if _RANKS.get() is None:
        return [value]
    from accelerate.utils import gather_object

    return gather_object([value])


def wait_for_ranks() -> None:
    gathered(None)


def from_all_ranks(mine: Iterator[Outcome]) -> Iterator[Outcome]:
    """What all ranks' iterators yield, exchanged an item at a time to bound the memory."""
    while items := [item for item in gathered(next(mine, None)) if item is not None]:
        yield from items


def check_ranks_agree(job: bytes) -> None:
    if len(set(gathered(xxhash.xxh3_128_hexdigest(job)))) > 1:
        raise InputError(
            "The ranks were given different data, models or settings. Give every rank the whole job: "
            "layerprobe does the splitting."
        )


def my_share(items: Sequence[Item]) -> Sequence[Item]:
    state = _RANKS.get()
    return items if state is None else items[state.process_index :: state.num_processes]


def share(
    work: Callable[[Item], Outcome], items: Sequence[Item], description: str, unit: str, threads: int = 1
) -> list[Outcome]:
    """``[work(item) for item in items]`` on every rank, each having computed only its share."""
    mine, outcomes = my_share(items), []
    with progress(description, len(mine), unit) as bar, _mapping(min(threads, len(items))) as mapped:
        for outcome in mapped(work, mine):
            outcomes.append(outcome)
            bar.update()
    parts = gathered(outcomes)
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]


@contextmanager
def _mapping(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A ``map`` that divides the cores among threads, since small tensors cannot keep several busy."""
    cores = torch.get_num_threads()
    threads = min(threads, cores, _MAX_THREADS)
    with threadpool_limits(1, user_api="blas"):  # or numpy's pool and torch's fight for the cores
        if threads <= 1:
            yield map
            return
        pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)


def progress(description: str, total: int, unit: str) -> Any:
    """A bar for a terminal or a notebook. ``TQDM_DISABLE=1`` hides it."""
    with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets the text bar
        from tqdm.auto import tqdm

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    options: dict[str, Any] = {} if interactive else {"mininterval": 30, "delay": 30}  # spare log files
    if not (is_main() and total):
        options["disable"] = True
    return tqdm(desc=description, total=total, unit=unit, unit_scale=total > 9999, leave=False, **options)
