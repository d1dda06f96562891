"""Writing files so that an interruption leaves the old state or the new one."""

import shutil
import uuid
from pathlib import Path

from layerprobe.errors import InputError

PARTIAL = ".layerprobe-partial"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{uuid.uuid4().hex}{PARTIAL}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write to {path.parent}: {error.strerror}. Finished work is kept: "
            "free some space or choose another folder, then run the same command again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"This run needs {needed / 1e9:.2f} GB in {folder}, which has {free / 1e9:.2f} GB free. "
            "Choose a store on a larger disk, ask for fewer layers, or run `layerprobe cache clear`."
        )
