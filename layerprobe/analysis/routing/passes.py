"""The forward passes of a routing study: ordered to reuse each layer's input, shared among ranks, and kept."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from jaxtyping import Float, Int

from layerprobe import workers
from layerprobe.analysis.multiple_choice import MultipleChoice, Scores
from layerprobe.errors import renumbered
from layerprobe.hooks.keeping import Arrays, kept
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import OptionScorer
from layerprobe.hooks.rerouting import GAMMAS, DrawExperts, WatchRouters, embedding_norm
from layerprobe.hooks.routers import Router
from layerprobe.hooks.token_noise import TokenNoise, identities

log = logging.getLogger(__name__)

_CHUNK_TOKENS = 2**15  # one layer's input is held for this many tokens at a time


class Pass(NamedTuple):
    layers: tuple[int, ...]
    temperature: float
    repeat: int
    sample: int


class Stock(NamedTuple):
    """The unchanged model's scores, and its routers on the tokens of the prompts."""

    layers: list[int]
    scores: Scores
    entropy: Float[np.ndarray, "question layer"]  # this and the next are sums over a prompt's tokens
    jaccard: Float[np.ndarray, "question layer gamma"]
    load: Int[np.ndarray, "layer expert"]
    overlap: Int[np.ndarray, "layer gamma k+1"]  # how many tokens keep 0, 1, ... k of their experts


class Passes:
    """A stored row is one pass over one chunk of the questions."""

    def __init__(
        self, model: Model, routers: dict[int, Router], task: MultipleChoice, store: str | Path | None, seed: int
    ) -> None:
        self.model, self.routers, self.task, self.store, self.seed = model, routers, task, store, seed
        self.identities = identities(choice.content() for choice in task.choices)
        self.sizes = np.array([choice.size for choice in task.choices])
        ends = np.cumsum(self.sizes) - 1
        parts = ends * (ends[-1] // _CHUNK_TOKENS + 1) // (ends[-1] + 1)
        self.chunks = [np.flatnonzero(parts == part) for part in np.unique(parts)]
        self.noise_scale = embedding_norm(model)
        self._current: tuple[int, OptionScorer, TokenNoise] | None = None

    def drawn(self, passes: Sequence[Pass]) -> Float[np.ndarray, "pass question width+1"]:
        jobs = [(chunk, one) for chunk in range(len(self.chunks)) for one in passes]

        def compute(missing: list[int]) -> Iterator[tuple[list[int], Arrays]]:
            mine = workers.my_share(sorted(missing, key=jobs.__getitem__))
            costs = [self._cost(chunk, one.layers[0]) for chunk, one in map(jobs.__getitem__, mine)]
            start = time.perf_counter()
            with workers.progress("Routing", sum(costs), "token-layer") as bar:
                for row, cost in zip(mine, costs, strict=True):
                    yield [row], {"option_scores": self._padded(self._drawn(*jobs[row]))}
                    if row == mine[0] and workers.is_main():  # the first pass ran every layer, to reach its own
                        seconds = (time.perf_counter() - start) * sum(costs) / self._cost(jobs[row][0], 0)
                        log.info("%d passes to run: expect about %s.", len(missing), timedelta(seconds=round(seconds)))
                    bar.update(cost)

        keys = [self._key(chunk, tuple(one)) for chunk, one in jobs]
        row_bytes = 4 * max(map(len, self.chunks)) * (self.task.width + 1)
        rows = kept(self.model, self.store, keys, ["option_scores"], row_bytes, compute)("option_scores")
        return np.stack([self._joined(rows[index :: len(passes)]) for index in range(len(passes))])

    def stock(self) -> Stock:
        def compute(missing: list[int]) -> Iterator[tuple[list[int], Arrays]]:
            mine = workers.my_share(missing)
            with workers.progress("Stock routing", len(mine), "chunk") as bar:
                for chunk in mine:
                    yield [chunk], self._watched(chunk)
                    bar.update()

        keys = [self._key(chunk, GAMMAS) for chunk in range(len(self.chunks))]
        row_bytes = 8 * max(map(len, self.chunks)) * len(self.routers) * (len(GAMMAS) + 1)
        read = kept(self.model, self.store, keys, Stock._fields[1:], row_bytes, compute)
        scores, entropy, jaccard, load, overlap = map(read, Stock._fields[1:])
        scores, entropy, jaccard = map(self._joined, (scores, entropy, jaccard))
        return Stock(list(self.routers), scores, entropy, jaccard, load.sum(0), overlap.sum(0))

    def _cost(self, chunk: int, first_layer: int) -> int:
        """Tokens times layers, with the head as one more, so that the time left holds as the passes shorten."""
        return int(self.sizes[self.chunks[chunk]].sum()) * (self.model.n_layers + 1 - first_layer)

    def _drawn(self, chunk: int, one: Pass) -> Scores:
        scorer, noise = self._prepared(chunk)
        routers = [self.routers[layer] for layer in one.layers]
        edit = DrawExperts(routers, noise, (self.seed, one.repeat, one.sample), one.temperature)
        with self._numbered(chunk):
            return scorer.run(self.task.width, [edit], resume_at=edit.first_layer)

    def _watched(self, chunk: int) -> Arrays:
        scorer, noise = self._prepared(chunk)
        routers = list(self.routers.values())
        watch = WatchRouters(routers, noise, (self.seed,), scorer, self.noise_scale, seen={})
        with self._numbered(chunk):
            scores = scorer.run(self.task.width, [watch])
        entropy, experts, common = (
            np.stack([watch.seen[layer][name] for layer in self.routers], axis=1)
            for name in ("entropy", "experts", "kept")
        )
        starts, k = np.cumsum([0, *(len(choice.prompt) for choice in scorer.choices)])[:-1], routers[0].k
        return {
            "scores": self._padded(scores),
            "entropy": self._padded(np.add.reduceat(entropy.astype(float), starts)),
            "jaccard": self._padded(np.add.reduceat(common / (2 * k - common), starts)),
            "load": np.stack(
                [np.bincount(own.ravel(), minlength=routers[0].n_experts) for own in experts.swapaxes(0, 1)]
            )[None],
            "overlap": (common[..., None] == np.arange(k + 1)).sum(0)[None],
        }

    def _prepared(self, chunk: int) -> tuple[OptionScorer, TokenNoise]:
        if self._current is None or self._current[0] != chunk:
            rows = self.chunks[chunk]
            scorer = OptionScorer(self.model, [self.task.choices[row] for row in rows])
            self._current = chunk, scorer, TokenNoise(scorer.ids, [self.identities[rows[own]] for own in scorer.owners])
        return self._current[1:]

    def _numbered(self, chunk: int) -> AbstractContextManager[None]:
        return renumbered(self.chunks[chunk].tolist())

    def _key(self, chunk: int, what: Any) -> bytes:
        shape = max(map(len, self.chunks)), self.task.width
        questions = [self.identities[row] for row in self.chunks[chunk]]
        return xxhash.xxh3_128_digest(repr((questions, shape, what, self.seed)).encode())

    def _padded(self, values: np.ndarray) -> np.ndarray:
        """A chunk's values as one stored row, of the same shape for every chunk."""
        row = np.zeros((1, max(map(len, self.chunks)), *values.shape[1:]), dtype=values.dtype)
        row[0, : len(values)] = values
        return row

    def _joined(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([row[: len(chunk)] for row, chunk in zip(rows, self.chunks, strict=True)])
