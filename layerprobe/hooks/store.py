"""Arrays on disk, found by the model that made them and a key for each row. See docs/formats.md.

A shard describes and checks itself, is never changed, and appears by an atomic rename. So there is no
index to corrupt and no lock to leave behind, and any number of processes can share a store.
"""

import json
import logging
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from layerprobe.errors import InputError, first_line
from layerprobe.files import PARTIAL, write_atomically

log = logging.getLogger(__name__)

FORMAT, VERSION = "layerprobe-store", 1
KEY_BYTES = 16
_OURS = re.compile(rf"[0-9a-f]{{32}}(\.safetensors|\.source|{re.escape(PARTIAL)})")
_DAMAGE = (OSError, SafetensorError, KeyError, TypeError, ValueError)


class Store:
    """A folder with one shelf for each model."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()

    def shelf(self, fingerprint: str, about: Mapping[str, Any]) -> "Shelf":
        shelf = Shelf(self.folder / fingerprint)
        try:
            shelf.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep a store in {self.folder}: {error.strerror}. Choose another.") from error
        if shelf.manifest() is None:
            manifest = {"format": FORMAT, "version": VERSION, **about}
            write_atomically(shelf.folder / "manifest.json", json.dumps(manifest, indent=2).encode())
        for partial in shelf.folder.glob(f"*{PARTIAL}"):
            with suppress(OSError):
                if partial.stat().st_mtime < time.time() - 3600:  # a killed run's, not a live one's
                    partial.unlink()
        return shelf

    def shelves(self) -> list["Shelf"]:
        folders = sorted(self.folder.glob("[0-9a-f]" * 32))
        return [shelf for shelf in map(Shelf, folders) if shelf.manifest() is not None]

    def find(self, source: str) -> "Shelf | None":
        marked = (Shelf(marker.parent) for marker in self.folder.glob(f"*/{source}.source"))
        return next((shelf for shelf in marked if shelf.manifest() is not None), None)


class Shelf:
    """One model's shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sound: set[tuple[Path, str]] = set()

    def manifest(self) -> dict[str, Any] | None:
        """None if it is missing or damaged. Shards check themselves, so it can then be written anew."""
        try:
            manifest = json.loads((self.folder / "manifest.json").read_bytes())
            if manifest["format"] != FORMAT:
                return None
            newer = manifest["version"] > VERSION
        except _DAMAGE:
            return None
        if newer:
            raise InputError(f"{self.folder} was written by a newer layerprobe. Upgrade, or use another store.")
        return manifest

    def remember(self, source: str) -> None:
        write_atomically(self.folder / f"{source}.source", b"")

    def write(self, keys: Sequence[bytes], arrays: Mapping[str, Float[np.ndarray, "row ..."]]) -> None:
        joined = b"".join(keys)
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        checksums = {name: _checksum(joined, name, array) for name, array in arrays.items()}
        key_array = np.frombuffer(joined, dtype=np.uint8).reshape(-1, KEY_BYTES)
        path = self.folder / f"{xxhash.xxh3_128_hexdigest(joined + ' '.join(arrays).encode())}.safetensors"
        write_atomically(path, save({**arrays, "keys": key_array}, metadata=checksums))
        self._sound |= {(path, name) for name in arrays}

    def select(self, keys: Sequence[bytes], names: Sequence[str]) -> "Selection":
        """Where these rows are, among the sound shards that hold all these arrays."""
        rows_of: dict[bytes, list[int]] = {}
        for row, key in enumerate(keys):
            rows_of.setdefault(key, []).append(row)
        parts = []
        for path in sorted(filter(_is_ours, self.folder.glob("*.safetensors"))):
            try:
                held = _keys_held(path, names)
                found = {key: index for index, key in enumerate(held) if key in rows_of}
                for name in names if found else ():
                    if (path, name) not in self._sound:
                        _read(path, name)
                        self._sound.add((path, name))
            except OSError as error:  # it may be sound, and another user's
                log.warning("Skipping the shard %s: %s.", path, first_line(error))
                continue
            except _DAMAGE:
                log.warning("The shard %s is damaged, so its rows will be computed again.", path)
                with suppress(OSError):
                    path.unlink()
                continue
            if pairs := [(row, index) for key, index in found.items() for row in rows_of.pop(key)]:
                parts.append((path, np.array(pairs).T))
        return Selection(len(keys), parts, sorted(rows[0] for rows in rows_of.values()))

    def files(self) -> list[Path]:
        return sorted(filter(_is_ours, self.folder.iterdir()))

    def clear(self) -> None:
        for path in [*self.files(), self.folder / "manifest.json"]:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # someone else's files are in it
            self.folder.rmdir()


class Selection:
    """Stored rows in the order asked for, read one array at a time. ``missing`` has a row for each absent key."""

    def __init__(self, n_rows: int, parts: list[tuple[Path, np.ndarray]], missing: list[int]) -> None:
        self.n_rows, self.parts, self.missing = n_rows, parts, missing

    def read(self, name: str) -> Float[np.ndarray, "row ..."]:
        assert not self.missing
        whole = None
        for path, (rows, indices) in self.parts:
            try:
                part = _read(path, name)
            except _DAMAGE as error:
                raise InputError(f"{path} was removed or damaged while in use. Run the capture again.") from error
            if whole is None:
                whole = np.empty((self.n_rows, *part.shape[1:]), dtype=part.dtype)
            whole[rows] = part[indices]
        assert whole is not None
        return whole


def _is_ours(path: Path) -> bool:
    return _OURS.fullmatch(path.name) is not None and path.is_file()


def _keys_held(path: Path, names: Sequence[str]) -> list[bytes]:
    with safe_open(path, "numpy") as shard:
        return list(map(bytes, shard.get_tensor("keys"))) if set(names) <= set(shard.keys()) else []


def _read(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "numpy") as shard:
        array = shard.get_tensor(name)
        if shard.metadata()[name] != _checksum(shard.get_tensor("keys").tobytes(), name, array):
            raise ValueError("checksum")
    return array


def _checksum(keys: bytes, name: str, array: np.ndarray) -> str:
    digest = xxhash.xxh3_128(keys + f"{name} {array.dtype} {list(array.shape)}".encode())
    digest.update(array.data)
    return digest.hexdigest()
