"""What is fitted to one model and used later: saved as JSON and safetensors, and refused by any other model."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
import xxhash
from jaxtyping import Float

from layerprobe import workers
from layerprobe.errors import InputError, first_line
from layerprobe.files import write_atomically
from layerprobe.texts import PHRASE
lazy from layerprobe.hooks.capture import capture
lazy from layerprobe.hooks.model import Model

FORMAT, VERSION = "layerprobe-fitted", 1
_SAME = {"float32": 1e-3}  # relative error; half precision rounds by a few per cent


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """``weights["signature"]`` is a state of the model that it was fitted to."""

    settings: dict[str, Any]
    weights: dict[str, np.ndarray]

    KIND: ClassVar[str]

    @classmethod
    def file_names(cls) -> tuple[str, str]:
        return f"{cls.KIND}.safetensors", f"{cls.KIND}.json"

    def files(self) -> dict[str, bytes]:
        weights = safetensors.numpy.save({name: np.ascontiguousarray(own) for name, own in self.weights.items()})
        record = {"format": FORMAT, "version": VERSION, "digest": xxhash.xxh3_128_hexdigest(weights)} | self.settings
        return dict(zip(self.file_names(), (weights, json.dumps(record, indent=2).encode() + b"\n"), strict=True))

    def save(self, folder: str | Path) -> None:
        """As JSON and safetensors, in place of an earlier one. The model is not copied."""
        folder = Path(folder).expanduser()
        if not workers.is_main():
            return
        if any((folder / name).exists() for name in self.file_names()) and self._record(folder) is None:
            raise InputError(f"{folder} already has a {self.KIND} that layerprobe did not write. Choose another.")
        with suppress(OSError):  # writing says why
            folder.mkdir(parents=True)
        for name, content in self.files().items():
            write_atomically(folder / name, content)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        folder = Path(folder).expanduser()
        if (record := cls._record(folder)) is None:
            raise InputError(f"{folder} has no {cls.KIND}.json from layerprobe. Give a folder that holds a {cls.KIND}.")
        try:
            if record.pop("version") > VERSION:
                raise ValueError("it is from a newer layerprobe")
            content = (folder / cls.file_names()[0]).read_bytes()
            if xxhash.xxh3_128_hexdigest(content) != record.pop("digest"):
                raise ValueError("its weights are damaged, or belong to another")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot open the {cls.KIND} in {folder} ({first_line(error)}). Fit it again.") from error
        return cls(record, safetensors.numpy.load(content))

    @classmethod
    def _record(cls, folder: Path) -> dict[str, Any] | None:
        try:
            record = json.loads((folder / cls.file_names()[1]).read_bytes())
            return record if record.pop("format") == FORMAT else None
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            return None


def signature(model: Model, store: str | Path | None) -> Float[np.ndarray, " d_model"]:
    """The final state for one phrase. Unlike a name, it changes with the weights and the tokenizer."""
    return capture(model, [PHRASE], site="ln_final", store=store).tensor()[0, 0].numpy()


def check_same_model(model: Model, found: np.ndarray, wanted: np.ndarray, settings: dict[str, Any]) -> None:
    tolerance = max(_SAME.get(own["dtype"], 0.15) for own in (settings, model.settings()))
    if found.shape != wanted.shape or not np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted):
        raise InputError(
            f"This was fitted on {settings['model']} as it was then, and {model.name} gives other states. "
            "Pass the same model, or fit it again."
        )
