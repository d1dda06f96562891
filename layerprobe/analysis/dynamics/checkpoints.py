"""Finding a run's checkpoints, and their steps."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from layerprobe.errors import InputError, listing
from layerprobe.hooks.checkpoint import Checkpoint
from layerprobe.hooks.model import Model

MAX_CHECKPOINTS = 2000
_STEP = re.compile(r"(?<![a-z])(?:step|checkpoint|ckpt|iter)s?[-_=]?(\d+)(?![\da-z]|[._]\d)", re.IGNORECASE)
_MARKS = ("config.json", "adapter_config.json")


class Stage(NamedTuple):
    step: int | None  # a single checkpoint need not have one
    source: Any
    revision: str | None = None

    def __str__(self) -> str:
        name = self.source if isinstance(self.source, str | Path) else type(self.source).__name__
        return f"{name}@{self.revision}" if self.revision else str(name)


def find_stages(checkpoints: Any) -> list[Stage]:
    """In order of step."""
    if isinstance(checkpoints, Mapping):
        checkpoints = list(checkpoints.items())
    stages = [
        own for one in (checkpoints if isinstance(checkpoints, list | tuple) else [checkpoints]) for own in _stages(one)
    ]
    if not 0 < len(stages) <= MAX_CHECKPOINTS:
        raise InputError(f"Got {len(stages):,} checkpoints. Give from 1 to {MAX_CHECKPOINTS:,}.")
    steps = [own.step for own in stages]
    if len(stages) > 1 and (unclear := [str(own) for own in stages if own.step is None or steps.count(own.step) > 1]):
        raise InputError(
            f"The checkpoints {listing(unclear)} have no step, or share one. Give each its own, as in "
            "{1000: folder} (--checkpoint 1000=FOLDER)."
        )
    return sorted(stages, key=lambda own: own.step or 0)


def checked_step(step: Any) -> int:
    if not str(step).isdecimal():
        raise InputError(f"Got the step {step!r}. Give a whole number from 0.")
    return int(step)


def tokenizer_of(source: Any, trusted: bool = False) -> Any:
    """A tokenizer, or that of a model or of its name."""
    if isinstance(source, str | Path):
        return Checkpoint(str(source), None, trusted).tokenizer()
    return source.tokenizer if isinstance(source, Model) else source


def _stages(given: Any) -> Iterator[Stage]:
    step, source = (checked_step(given[0]), given[1]) if isinstance(given, tuple) else (None, given)
    if not isinstance(source, str | Path):
        yield Stage(step, source)
    elif not (folder := Path(source).expanduser()).is_dir():
        name, _, revision = str(source).partition("@")
        yield Stage(_step_in(revision or Path(name).name) if step is None else step, name, revision or None)
    elif step is None and (inner := [own for own in folder.iterdir() if _is_checkpoint(own)]):
        yield from (Stage(_step_of(own), own) for own in inner)
    else:
        yield Stage(_step_of(folder) if step is None else step, folder)


def _is_checkpoint(folder: Path) -> bool:
    return any((folder / mark).is_file() for mark in _MARKS) and _step_of(folder) is not None


def _step_of(folder: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError):
        return json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    return int(folder.name) if folder.name.isdecimal() else _step_in(folder.absolute().name)


def _step_in(name: str) -> int | None:
    return int(found[0]) if len(found := _STEP.findall(name)) == 1 else None
