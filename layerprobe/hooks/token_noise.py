"""Random numbers that belong to a token, so that no batching, order or rank can change them."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash
from jaxtyping import Float, UInt64

from layerprobe.hooks.packing import Batch
from layerprobe.hooks.tokens import Ids

Keys = UInt64[np.ndarray, "*shape"]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def identities(contents: Iterable[bytes]) -> list[int]:
    """A key for each question from its content. Copies of one question are told apart by their count."""
    seen: Counter[bytes] = Counter()
    keys = []
    for content in contents:
        keys.append(xxhash.xxh3_64_intdigest(content, seed=seen[content]))
        seen[content] += 1
    return keys


class TokenNoise:
    """A token's key hashes its question's identity and the tokens up to it."""

    def __init__(self, ids: Sequence[Ids], identities: Sequence[int]) -> None:
        self._keys = [
            _mixed(np.cumsum(_mixed((np.arange(len(tokens)) << 32 | tokens).astype(np.uint64) ^ np.uint64(identity))))
            for tokens, identity in zip(ids, identities, strict=True)
        ]

    def uniform(self, batch: Batch, count: int, *stream: object) -> Float[np.ndarray, "token count"]:
        """``count`` numbers in (0, 1) for each token of the batch. Each ``stream`` is independent of the others."""
        keys = np.zeros(batch.ids.numel(), dtype=np.uint64)
        for sequence, slots in batch.slots.items():
            keys[slots] = self._keys[sequence][batch.offset : batch.offset + len(slots)]
        seeds = _mixed(keys ^ np.uint64(xxhash.xxh3_64_intdigest(" ".join(map(str, stream)).encode())))
        bits = _mixed(seeds[:, None] + _GOLDEN * np.arange(count, dtype=np.uint64))
        return ((bits >> np.uint64(12)) + 0.5) / 2**52


def _mixed(keys: Keys) -> Keys:
    """SplitMix64 (Steele et al. 2014). numpy's and torch's generators cannot take a seed for each token."""
    keys = keys + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))
