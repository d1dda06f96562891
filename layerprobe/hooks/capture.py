"""Hidden states for a list of texts: tokenise, look in the store, and run what is missing."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from layerprobe.errors import InputError, RowError, renumbered
from layerprobe.hooks.activations import Activations
from layerprobe.hooks.editing import Editing
from layerprobe.hooks.edits import Edit
from layerprobe.hooks.keeping import CHUNK_BATCHES, Arrays, in_chunks, kept
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.placing import placed
from layerprobe.hooks.positions import Position, Tokens, checked_places, tokenize
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import checked_sites, find_taps
from layerprobe.hooks.tokens import Ids, Offsets, Span, text_offsets
from layerprobe.texts import PHRASE, Text, listed

log = logging.getLogger(__name__)

MAX_TEXTS = 2_000_000
_CHUNK_BYTES = 192 * 2**20


def capture(
    model: Model | str,
    texts: Any,
    *,
    site: str | Iterable[str] = "resid_post",
    layers: int | Iterable[int] | None = None,
    position: Position | Sequence[int] | Sequence[Span] = "last",
    spans: Sequence[Span] | None = None,
    template: str | None = None,
    chat: bool = False,
    edits: Edit | Iterable[Edit] = (),
    store: str | Path | None = None,
    max_length: int | None = None,
    truncate: bool = False,
) -> Activations:
    """Run the model over the texts and keep one vector for each site, layer and text.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        texts: Strings, lists of chat messages, or the result of :func:`read_examples`, which brings its spans.
        site: One or more of ``resid_pre``, ``resid_mid``, ``resid_post``, ``attn_out``, ``mlp_out``,
            ``z`` and ``ln_final``.
        layers: Block numbers from 0; by default all.
        position: ``"last"``, ``"first"``, ``"mean"`` or a token index. Several indices add an axis after the texts'.
        spans: One ``(start, stop)`` in characters for each text, such as a word. ``position`` is then within its
            tokens. Spans given as ``position`` are averaged.
        template: A prompt that holds ``{text}``.
        chat: Send each text as a user's turn in the model's chat template.
        edits: Changes to the pass, such as a :class:`Knockout`. See docs/edits.md.
        store: A folder that keeps the values, so that no row is computed twice.
        max_length: The most tokens in a text, if fewer than the model's own limit.
        truncate: Cut longer texts around the probed tokens, instead of refusing them.
    """
    sites = checked_sites(site)
    spans = getattr(texts, "spans", None) if spans is None else spans
    index, texts = texts.index if isinstance(texts, pd.Series) else None, listed(texts)
    position, spans = checked_places(position, spans, len(texts))
    if len(texts) > MAX_TEXTS:
        raise InputError(f"Got {len(texts):,} texts, and the limit is {MAX_TEXTS:,}. Take a sample.")
    model = load_model(model, lazy=True)
    asked = model.checked_layers(layers)
    site_layers = {site: (model.n_layers - 1,) if site == "ln_final" else asked for site in sites}
    options: dict[str, Any] = {"template": template, "chat": chat, "max_length": max_length, "truncate": truncate}
    places = position if isinstance(position, list) else [position]
    tokens = tokenize(model, texts, position, spans=spans, **options)
    if tokens.truncated:
        log.warning("Truncated %d of %d texts.", len(tokens.truncated), len(texts))

    def encode(own: Sequence[Text]) -> tuple[list[Ids], Callable[[], list[Offsets]]]:
        if tokens.truncated:
            raise RowError("Spans and donors cannot follow the truncation", tokens.truncated, "Shorten those texts.")
        ids = tokenize(model, own, template=template, chat=chat, max_length=max_length).ids
        return ids, lambda: text_offsets(model, own, template, chat)

    is_chat = chat or not all(isinstance(text, str) for text in texts)
    edited = placed(model, edits, texts, encode, tokens.ids[: len(texts)])
    # One more row shows which model this is, to a probe that is saved. Edited states are no model's own.
    parts = [tokens, *([] if edited else [tokenize(model, [PHRASE], chat=is_chat, truncate=True)])]
    rows = Tokens([ids for own in parts for ids in own.ids], [span for own in parts for span in own.spans], [])
    repeated = [replace(own, roles=own.roles * len(places), reference=[*own.reference] * len(places)) for own in edited]
    job = Capture(model, rows, site_layers, Editing(model, repeated))
    with renumbered([*range(len(texts))] * len(places) + [0]):
        read = job.reader(store)

    def by_text(name: str) -> np.ndarray:
        values = read(name)[: len(places) * len(texts)]
        return np.stack(np.split(values, len(places)), axis=1) if isinstance(position, list) else values

    settings = model.settings() | {
        "position": position if isinstance(position, list) else str(position),
        "spans": spans is not None,
        "template": template,
        "chat": is_chat,
        "max_length": max_length,
        "truncated": len(tokens.truncated),
    }
    settings |= {"edits": [own.settings for own in edited]} if edited else {}
    keys = [b"".join(job.keys[row : len(places) * len(texts) : len(texts)]) for row in range(len(texts))]
    signature = None if edited else lambda name: read(name)[-1].flatten()
    return Activations(by_text, site_layers, keys, texts, settings, index, spans, signature)


@dataclass(frozen=True)
class Capture:
    """The same for sequences that are tokens already."""

    model: Model
    tokens: Tokens
    site_layers: dict[str, tuple[int, ...]]
    editing: Editing

    def reader(self, store: str | Path | None, description: str = "Capturing") -> Callable[[str], np.ndarray]:
        edited = zip(self.keys, self.editing.keys(len(self.keys)), strict=True)
        keys = [xxhash.xxh3_128_digest(key + more) if more else key for key, more in edited]
        return kept(self.model, store, keys, self.names, self.row_bytes, in_chunks(description, self.chunks, self.run))

    @property
    def names(self) -> list[str]:
        return [f"{site}.{layer}" for site, layers in self.site_layers.items() for layer in layers]

    @property
    def row_bytes(self) -> int:
        return 4 * self.model.config.hidden_size * len(self.names)

    @cached_property
    def keys(self) -> list[bytes]:
        return [
            xxhash.xxh3_128_digest(np.concatenate([span, ids]).astype("<i4").tobytes())
            for ids, span in zip(self.tokens.ids, self.tokens.spans, strict=True)
        ]

    def chunks(self, rows: list[int]) -> Iterator[list[int]]:
        room = _CHUNK_BYTES * (3 if self.model.chosen_device.type == "cuda" else 1)  # its batches take more to fill
        return self.editing.chunks(
            self.tokens.ids, rows, CHUNK_BATCHES * self.model.batch_tokens, room / self.row_bytes
        )

    def run(self, rows: list[int], progress: Callable[[float], None]) -> Arrays:
        taps = [tap for site, layers in self.site_layers.items() for tap in find_taps(self.model, site, layers)]
        # Rows that differ only in what they read, as the words of a sentence do, share a pass.
        owners = {row: row if self.editing.placed else self.tokens.ids[row].tobytes() for row in rows}
        running = {owner: row for row, owner in owners.items()}
        sequences = {owner: sequence for sequence, owner in enumerate(running)}
        reads = [Read(sequences[owners[row]], *self.tokens.spans[row]) for row in rows]
        with renumbered(run := list(running.values())):
            ids, hooks, arrays = [self.tokens.ids[row] for row in run], self.editing.hooks(run), {}
            found = Runner(self.model, ids, reads, hooks.marks(ids)).run(taps, [hooks], on_progress=progress)
        with renumbered(rows):
            for name, values in zip(self.names, found, strict=True):
                site, layer = name.split(".")
                if not (finite := values.abs().amax(1).isfinite().cpu().numpy()).all():
                    remedy = "float16 overflows past 65,504: use dtype bfloat16 or float32, or check the weights."
                    raise RowError(f"Non-finite {site} at layer {layer}", np.flatnonzero(~finite), remedy)
                if site == "z":
                    values = values.unflatten(1, (self.model.config.num_attention_heads, -1))
                arrays[name] = values.cpu().numpy()
        return arrays
