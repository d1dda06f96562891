"""Continuing prompts, greedily or by sampling, so that nothing is generated twice."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.errors import InputError, RowError, renumbered
from layerprobe.hooks.decoding import decoder_for
from layerprobe.hooks.editing import Editing
from layerprobe.hooks.edits import Edit
from layerprobe.hooks.head import check_predicts_tokens, next_token_log_probabilities
from layerprobe.hooks.keeping import Arrays, in_chunks, kept
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.placing import placed
from layerprobe.hooks.sites import find_taps
from layerprobe.hooks.tokens import Ids, encode_prompts
from layerprobe.texts import Text, as_chats, listed
from layerprobe.workers import gathered

TOP_P = 0.95
MAX_COUNT = 1000
_CACHE_BYTES = 4 * 2**30  # of keys and values in a chunk, should no answer end early
# A line that ends in a colon only announces the next, so the two are one.
_FIRST_LINE = re.compile(r"\s*((?:[^\n]*:[^\S\n]*\n\s*)*[^\n]*)")


class Generation(NamedTuple):
    text: str  # the first line
    tokens: Ids  # all that were drawn, with the one that ended the line or the turn
    log_probability: float  # the mean over the line's tokens, before any top-p; -inf if it is empty


def generate(
    model: Model | str,
    prompts: Iterable[Text],
    max_new_tokens: int = 30,
    *,
    chat: bool = False,
    edits: Edit | Iterable[Edit] = (),
    samples: int = 0,
    seed: int = 0,
    store: str | Path | None = None,
) -> list[list[Generation]]:
    """For each prompt its greedy line, or ``samples`` lines drawn at temperature 1 from the top 95% of the mass.

    A draw depends on the seed, the prompt and the sample's number alone.
    """
    if max_new_tokens not in range(1, MAX_COUNT + 1) or samples not in range(MAX_COUNT + 1):
        raise InputError(f"Give whole numbers up to {MAX_COUNT:,}: max_new_tokens from 1, and samples from 0.")
    model, prompts = load_model(model, lazy=True), as_chats(listed(prompts), chat)
    ids, _ = encode_prompts(model, prompts)
    editing = Editing(model, placed(model, edits, prompts, partial(encode_prompts, model), ids))
    limit = model.max_length or np.inf
    if rows := [row for row, own in enumerate(ids) if len(own) + max_new_tokens > limit]:
        remedy = "Shorten them, or use fewer shots or new tokens."
        raise RowError(f"Question and answer longer than the limit of {limit} tokens", rows, remedy)
    job = _Job(model, ids, max_new_tokens, samples, seed, model.end_tokens, editing)
    compute = in_chunks("Sampling" if samples else "Generating", job.chunks, job.run)
    read = kept(model, store, job.keys(), _Job.NAMES, 8 * max(1, samples) * max_new_tokens, compute)
    return [list(map(job.generation, *row, strict=True)) for row in zip(*map(read, _Job.NAMES), strict=True)]


@dataclass(frozen=True)
class _Job:
    model: Model
    ids: list[Ids]
    steps: int
    samples: int
    seed: int
    ends: list[int]
    editing: Editing

    NAMES = ("tokens", "token_log_probabilities")

    def keys(self) -> list[bytes]:
        settings = repr((self.steps, self.samples, self.samples and self.seed, self.ends)).encode()
        pairs = zip(self.ids, self.editing.keys(len(self.ids)), strict=True)
        return [xxhash.xxh3_128_digest(settings + own.astype("<i4").tobytes() + edited) for own, edited in pairs]

    def chunks(self, rows: list[int]) -> Iterator[list[int]]:
        config, heads = self.model.config, getattr(self.model.config, "num_attention_heads", 1)
        d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = d_head * (getattr(config, "num_key_value_heads", None) or heads)
        device = self.model.chosen_device  # a GPU takes as long over a step of few rows as of many
        room = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else _CACHE_BYTES
        token_bytes = 2 * self.model.n_layers * width * self.model.dtype.itemsize
        budget = min(min(gathered(room)) // token_bytes, 64 * self.model.batch_tokens)  # the same on every rank
        # Every row of a step is as wide as the widest, so far longer prompts get chunks of their own.
        lengths = np.array([len(own) for own in self.ids])
        ranks = np.log2(lengths / np.median(lengths)).clip(min=0).astype(int)
        for rank in np.unique(ranks[rows]):
            own = [row for row in rows if ranks[row] == rank]
            yield from self.editing.chunks(self.ids, own, budget, extra=self.steps * max(1, self.samples))

    def run(self, rows: list[int], progress: Any) -> Arrays:
        check_predicts_tokens(self.model)
        try:
            with renumbered(np.repeat(rows, max(1, self.samples)).tolist()):
                return dict(zip(self.NAMES, self._decoded(rows, progress), strict=True))
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                raise RowError("The device ran out of memory", rows, "Use fewer samples or new tokens.") from None
        halves = [self.run(half.tolist(), lambda share: None) for half in np.array_split(rows, 2)]
        return {name: np.concatenate([half[name] for half in halves]) for name in self.NAMES}

    def generation(self, tokens: Ids, logs: Float[np.ndarray, " token"]) -> Generation:
        tokens = tokens[tokens >= 0]
        text = " ".join(self._first_line(tokens)[0].split())
        closes = tokens[-1] in self.ends or not self.model.tokenizer.decode(tokens[-1:]).strip()
        return Generation(text, tokens, float(logs[: len(tokens) - closes].mean()) if text else -np.inf)

    def _decoded(self, rows: list[int], progress: Any) -> Iterator[np.ndarray]:
        copies = max(1, self.samples)
        ids = [self.ids[row] for row in rows for _ in range(copies)]
        chances = [np.random.default_rng([self.seed, number % copies, *own]) for number, own in enumerate(ids)]
        tokens, logs = np.full((len(ids), self.steps), -1, np.int32), np.zeros((len(ids), self.steps), np.float32)
        hooks = self.editing.hooks(np.repeat(rows, copies).tolist())
        decoder = decoder_for(self.model, ids, self.steps, find_taps(self.model, "ln_final", [])[0], hooks)
        states, alive = decoder.start(), np.arange(len(ids))
        for step in range(self.steps):
            first = 0
            for block in next_token_log_probabilities(self.model, states):
                own, first = alive[first : first + len(block)], first + len(block)
                best, chosen = block.max(1)
                if not (finite := best.isfinite().cpu().numpy()).all():
                    remedy = "float16 overflows past 65,504: use dtype bfloat16 or float32, or check the weights."
                    raise RowError("Non-finite log-probabilities", own[~finite], remedy)
                chosen = draw_top_p(block.exp(), [chances[number] for number in own]) if self.samples else chosen
                tokens[own, step], logs[own, step] = chosen.cpu(), block.gather(1, chosen[:, None])[:, 0].cpu()
            alive = alive[[not self._is_finished(tokens[number, : step + 1]) for number in alive]]
            progress(1 - len(alive) / len(ids))
            if not len(alive) or step + 1 == self.steps:
                break
            states = decoder.step(alive, tokens[alive, step])
        return (array.reshape(len(rows), copies, -1) for array in (tokens, logs))

    def _is_finished(self, tokens: Ids) -> bool:
        return tokens[-1] in self.ends or self._first_line(tokens)[1]

    def _first_line(self, tokens: Ids) -> tuple[str, bool]:
        """And whether it is complete."""
        said = tokens[:-1] if tokens[-1] in self.ends else tokens
        return first_line(self.model.tokenizer.decode(said, skip_special_tokens=True))


def first_line(text: str) -> tuple[str, bool]:
    found = _FIRST_LINE.match(text)
    assert found
    return found[1], found.end() < len(text)


def draw_top_p(
    probabilities: Float[Tensor, "row vocabulary"], chances: Sequence[np.random.Generator], top_p: float = TOP_P
) -> Int[Tensor, " row"]:
    """Draws from all tokens, and again where it hit the tail. Sorting the vocabulary would cost more than the model."""
    device = probabilities.device
    chosen, waiting = torch.empty(len(chances), dtype=torch.long, device=device), torch.arange(len(chances))
    while len(waiting):
        totals = probabilities.cumsum(1)
        uniform = totals.new_tensor([[chances[row].random()] for row in waiting.tolist()])
        drawn = torch.searchsorted(totals, uniform * totals[:, -1:], right=True).clamp_max(totals.shape[1] - 1)
        in_tail = probabilities.where(probabilities > probabilities.gather(1, drawn), 0).sum(1) >= top_p
        chosen[waiting] = drawn[:, 0]
        probabilities, waiting = probabilities[in_tail], waiting[in_tail.cpu()]
    return chosen
