"""Sharing work among the ranks of a launcher and the cores of a machine, with a progress bar."""

import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, cast

import cloudpickle
import torch
import xxhash
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader
lazy from accelerate import PartialState
lazy from accelerate.utils import gather_object

from layerprobe.errors import InputError, first_line
from layerprobe.kernels import full_precision, keep_freed_memory

_LARGE_LAYER = 96 * 2**20
_FIT_MEMORY = 4 * 2**30  # for the layers that are fitted side by side
_COPIES = 5  # of a layer, while it is fitted
_ENOUGH_PROCESSES = 4  # fewer, of one thread each, lose to one process on all of a large machine's cores
_RANKS: ContextVar[Any] = ContextVar("ranks", default=None)


@contextmanager
def distributed() -> Iterator[None]:
    """Under ``torchrun`` or ``accelerate launch``, split every call in this block among the ranks.

    All ranks must make the same calls. It is opt-in because a training script that probes on one
    rank only would otherwise wait for the others for ever. Without a launcher it does nothing.
    """
    state = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=24))
    token = _RANKS.set(state)
    try:
        yield
        wait_for_ranks()
    finally:
        _RANKS.reset(token)


@contextmanager
def alone() -> Iterator[None]:
    """For one rank's share of a job, whose parts must not wait for the other ranks."""
    token = _RANKS.set(None)
    try:
        yield
    finally:
        _RANKS.reset(token)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For initial weights and dropout, which take no generator. The user's random state is put back."""
    with torch.random.fork_rng(range(torch.accelerator.device_count())):
        torch.manual_seed(seed)
        yield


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


def gathered[Outcome](value: Outcome) -> list[Outcome]:
    """Each rank's value, in rank order."""
    if _RANKS.get() is None:
        return [value]
    return gather_object([value])


def wait_for_ranks() -> None:
    gathered(None)


def from_all_ranks[Outcome](mine: Iterator[Outcome]) -> Iterator[Outcome]:
    """What all ranks' iterators yield, exchanged an item at a time to bound the memory."""
    while items := [item for item in gathered(next(mine, None)) if item is not None]:
        yield from items


def check_ranks_agree(job: bytes) -> None:
    if len(set(gathered(xxhash.xxh3_128_hexdigest(job)))) > 1:
        raise InputError(
            "The ranks were given different data, models or settings. Give every rank the whole job: "
            "layerprobe does the splitting."
        )


def my_share[Item](items: Sequence[Item]) -> Sequence[Item]:
    state = _RANKS.get()
    return items if state is None else items[state.process_index :: state.num_processes]


def layers_at_once(layer_bytes: int, device: torch.device, trains: bool = False) -> int:
    """How many to fit side by side. A GPU, or a large layer, keeps all the cores busy by itself."""
    may_fork = not (trains and torch.accelerator.is_available())  # a GPU's autograd threads forbid it
    is_small = device.type == "cpu" and layer_bytes <= _LARGE_LAYER
    return _FIT_MEMORY // (_COPIES * layer_bytes) if is_small and may_fork else 1


def share[Item, Outcome](
    work: Callable[[Item], Outcome], items: Sequence[Item], description: str, unit: str, side_by_side: int = 1
) -> list[Outcome]:
    """``[work(item) for item in items]`` on every rank, each having computed only its share.

    ``side_by_side`` is how many items there is memory for at once, on a CPU.
    """
    mine, outcomes = my_share(items), []
    keep_freed_memory()
    # The limit keeps numpy's pool and torch's from fighting for the cores.
    with progress(description, len(mine), unit) as bar, threadpool_limits(1, user_api="blas"), full_precision():
        for outcome in _mapped(work, mine, side_by_side):
            outcomes.append(outcome)
            bar.update()
    parts = gathered(outcomes)
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]


def _mapped[Item, Outcome](
    work: Callable[[Item], Outcome], items: Sequence[Item], side_by_side: int
) -> Iterator[Outcome]:
    """A process on each core. Small tensors cannot keep several cores busy, and threads queue for the interpreter."""
    cores = torch.get_num_threads()
    processes = min(side_by_side, cores, len(items))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or processes < max(2, min(cores, _ENOUGH_PROCESSES)):
        yield from map(work, items)
        return

    def in_child(item: Any) -> bytes:
        with threadpool_limits(1):  # OpenMP's threads do not survive a fork
            try:
                return cloudpickle.dumps(work(item))
            except InputError as error:
                return cloudpickle.dumps(error)

    # A DataLoader's workers inherit `work` without a copy, and exit when this process is killed.
    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    options["worker_init_fn"] = lambda _: gc.freeze()  # a collection would touch, and so copy, every shared object
    for message in DataLoader(cast(Any, items), None, num_workers=processes, collate_fn=in_child, **options):
        if isinstance(outcome := cloudpickle.loads(message), InputError):
            raise outcome
        yield outcome


def progress(description: str, total: int, unit: str) -> Any:
    """A bar for a terminal or a notebook. ``TQDM_DISABLE=1`` hides it."""
    with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets the text bar
        from tqdm.auto import tqdm

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    options: dict[str, Any] = {} if interactive else {"mininterval": 30, "delay": 30}  # spare log files
    if not (is_main() and total) or multiprocessing.current_process().daemon:
        options["disable"] = True
    return tqdm(desc=description, total=total, unit=unit, unit_scale=total > 9999, leave=False, **options)
