"""A study's output folder: what is in it, and how it is replaced without harm."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from layerprobe.errors import InputError, listing
from layerprobe.files import PARTIAL

FORMAT, VERSION = "layerprobe-result", 1
RECORD = "run.json"
_READY = ".layerprobe-ready"


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None if it has none of ours."""
    with suppress(OSError):
        _move_in(folder)
    return _record(folder)


def check_folder(folder: Path, names: Collection[str]) -> None:
    """Refuse, before any work is done, a folder that cannot take these files without loss."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"Cannot write to {folder}: {existing} is not a writable folder. Choose another.")
    ours = (read_record(folder) or {}).get("files", [])
    if theirs := [name for name in names if (folder / name).exists() and name not in ours]:
        raise InputError(
            f"{folder} already has {listing(theirs)}, which layerprobe did not write. "
            "Move that away, or choose another folder."
        )


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """All files are written aside first. One rename then commits them, and moving them in can be redone."""
    check_folder(folder, files)
    fresh = not folder.exists()
    staging = (folder.absolute().parent if fresh else folder) / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        staging.mkdir(parents=True)
        for name, content in files.items():
            (staging / name).write_bytes(content)
        staging.rename(folder if fresh else folder / _READY)
        _move_in(folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Free space, or choose another.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_in(folder: Path) -> None:
    ready = folder / _READY
    if (new := _record(ready)) is not None:
        outdated = set((_record(folder) or {}).get("files", [])) - set(new["files"])
        for path in [path for path in folder.iterdir() if path.name in outdated]:
            path.unlink()
        for path in sorted(ready.iterdir(), key=lambda path: path.name == RECORD):
            path.replace(folder / path.name)
    with suppress(FileNotFoundError):
        ready.rmdir()


def _record(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return record if record["format"] == FORMAT else None
    except OSError, ValueError, KeyError, TypeError:
        return None
