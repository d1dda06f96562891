"""Captured states, in memory or in a store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import psutil
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from layerprobe.errors import InputError, listing


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """One float32 vector for each site, layer and example. With several sites, ``acts["z"]`` picks one."""

    read: Callable[[str], np.ndarray]  # from a name such as "resid_post.12"
    site_layers: dict[str, tuple[int, ...]]
    keys: Sequence[bytes]  # equal for examples that the model cannot tell apart
    texts: list[Any] | None  # strings or chats, as given
    settings: dict[str, Any]
    index: Any = None  # of the pandas Series that the texts came in
    spans: list[tuple[int, int]] | None = None  # the characters of each text that were read
    signature: Callable[[str], np.ndarray] | None = None  # like `read`, for a fixed phrase

    @classmethod
    def of_array(cls, array: Any, texts: Iterable[str] | None = None) -> Self:
        """Activations from elsewhere, as ``[layer, example, unit]``. A memory map is read layer by layer."""
        array = array if hasattr(array, "shape") else np.asarray(array)
        texts = None if texts is None else [text if isinstance(text, list) else str(text) for text in texts]
        if len(array.shape) < 3 or 0 in array.shape or (texts is not None and len(texts) != array.shape[1]):
            raise InputError(
                f"Got activations of shape {tuple(array.shape)}. Pass [layer, example, unit], with one "
                "example for each label and text. For a single layer, pass array[None]."
            )

        def read(name: str) -> np.ndarray:
            layer = array[int(name.split(".")[1])]
            return layer.detach().cpu().float().numpy() if isinstance(layer, Tensor) else np.array(layer, np.float32)

        digests = [xxhash.xxh3_128() for _ in range(array.shape[1])]
        for layer in {len(array) // 2, len(array) - 1}:  # deep enough to have seen the whole text
            for digest, row in zip(digests, read(f"array.{layer}"), strict=True):
                digest.update(row.tobytes())
        keys = [digest.digest() for digest in digests]
        return cls(read, {"array": tuple(range(len(array)))}, keys, texts, {"n_layers": len(array)})

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, site: str) -> Self:
        if site not in self.site_layers:
            raise InputError(f"Site {site!r} was not captured. Choose from {listing(self.site_layers)}.")
        return replace(self, site_layers={site: self.site_layers[site]})

    @property
    def site(self) -> str:
        first, *others = self.site_layers
        if others:
            raise InputError(f"These activations hold {listing(self.site_layers)}. Pick one: acts[{first!r}].")
        return first

    @property
    def layers(self) -> tuple[int, ...]:
        return self.site_layers[self.site]

    def layer(self, layer: int) -> Float[Tensor, "example *unit"]:
        """One layer, in input order: ``[example, d_model]``, or with an axis of heads or positions between."""
        if layer not in self.layers:
            raise InputError(f"Layer {layer} was not captured. Choose from {listing(self.layers)}.")
        return torch.from_numpy(self.read(f"{self.site}.{layer}"))

    def tensor(self) -> Float[Tensor, "layer example *unit"]:
        first = self.layer(self.layers[0])
        check_memory(first.nbytes * len(self.layers), "Read one layer at a time, with acts.layer(i).")
        whole = first.new_empty(len(self.layers), *first.shape)
        for index, layer in enumerate(self.layers):
            whole[index] = self.layer(layer) if index else first
        return whole

    def __repr__(self) -> str:
        sites = ", ".join(f"{site} at {len(layers)} layers" for site, layers in self.site_layers.items())
        return f"Activations({len(self):,} examples, {sites})"


def check_memory(needed: int, remedy: str) -> None:
    free = psutil.virtual_memory().available
    if needed > free:
        raise InputError(f"This needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. {remedy}")
