"""From edits with spans in characters to the tokens that they touch. All is checked here, before the model loads."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Bool, Int

from layerprobe.errors import InputError, RowError
from layerprobe.hooks.edits import Ablate, Directed, Edit, Knockout, Patch, ProjectOut, Spans, StateEdit
from layerprobe.hooks.model import Model
from layerprobe.hooks.sites import checked_sites
from layerprobe.hooks.tokens import Ids, Offsets, covered
from layerprobe.texts import Text, as_chats, content

TARGET, SOURCE = 1, 2

Flags = Bool[np.ndarray, " token+1"]  # the last entry stands for every token after the prompt
# From texts to their ids, and to their offsets, which only a span needs.
Encode = Callable[[Sequence[Text]], tuple[list[Ids], Callable[[], list[Offsets]]]]


@dataclass(frozen=True, eq=False)
class Placed:
    """An edit on a job's texts. ``roles[row]`` says of each token if it is a ``TARGET``, a ``SOURCE``, or both."""

    edit: Edit
    layers: tuple[int, ...]
    roles: list[Int[np.ndarray, " token+1"]]
    heads: tuple[int, ...] | None = None
    reference: Sequence[tuple[Ids, Flags]] = ()  # for each row, the tokens that it is patched from or adds to the mean

    @classmethod
    def knockout(
        cls, edit: Knockout, layers: tuple[int, ...], sources: list[Flags], targets: list[Flags] | None = None
    ) -> Placed:
        # Only tokens that differ in role stop sharing a pass, so an empty source leaves no targets.
        pairs = zip(sources, targets or [~own for own in sources], strict=True)
        return cls(edit, layers, [(SOURCE * source + TARGET * target) * source.any() for source, target in pairs])

    @property
    def settings(self) -> dict[str, Any]:
        """For a result's record. The digest covers the spans, donors and direction."""
        return self._plain | {"digest": xxhash.xxh3_128_hexdigest(b"".join(self.keys()))}

    @property
    def _plain(self) -> dict[str, Any]:
        plain = {name: own for name, own in vars(self.edit).items() if name in ("site", "to", "zero_pattern")}
        scale = {"scale": float(self.edit.scale)} if hasattr(self.edit, "scale") else {}
        return {"edit": type(self.edit).__name__, "layers": self.layers, "heads": self.heads} | plain | scale

    def keys(self) -> list[bytes]:
        """All that the edit does to each row."""
        shared = xxhash.xxh3_128(repr(self._plain).encode())
        if isinstance(self.edit, Directed):
            shared.update(self.edit.vector.numpy().tobytes())
        references = [_digest(*pair) for pair in self.reference]
        if not isinstance(self.edit, Patch):
            shared.update(b"".join(sorted(references)))
            references = [b""] * len(self.roles)
        return [shared.digest() + _digest(own) + more for own, more in zip(self.roles, references, strict=True)]


def placed(
    model: Model, edits: Edit | Iterable[Edit], texts: Sequence[Text], encode: Encode, ids: Sequence[Ids]
) -> list[Placed]:
    """``ids`` are those that will run: ``encode``'s, or their beginnings."""
    edits = list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Edit) and type(edit) is not StateEdit for edit in edits):
        raise InputError("Give edits as a list of Knockout, Patch, Ablate, AddDirection, ProjectOut or Erase values.")
    offsets = cache(lambda: encode(texts)[1]())

    def place(edit: Edit) -> Placed:
        layers, heads = model.checked_layers(edit.layers), _checked_heads(model, edit)
        if isinstance(edit, Knockout):
            sources = _flags(edit.source, texts, ids, offsets)
            targets = None if edit.target is None else _flags(edit.target, texts, ids, offsets)
            return replace(Placed.knockout(edit, layers, sources, targets), heads=heads)
        (site,), flags, reference = checked_sites([str(edit.site)]), _flags(edit.at, texts, ids, offsets), []
        if isinstance(edit, Patch):
            flags = [np.append(own[:-1], False) for own in flags]  # a donor has no later tokens
            reference = _donated(edit, flags, encode, chat=not all(isinstance(text, str) for text in texts))
        elif isinstance(edit, Ablate) and edit.to != "zero":
            if edit.to != "mean":
                raise InputError(f"Cannot ablate to {edit.to!r}. Choose from zero, mean.")
            reference = list(zip(ids, flags, strict=True))
        elif isinstance(edit, Directed):
            _check_direction(edit, model)
        return Placed(
            edit,
            (model.n_layers - 1,) if site == "ln_final" else layers,
            [TARGET * own for own in flags],
            heads,
            reference,
        )

    return list(map(place, edits))


def _flags(
    spans: Spans | None, texts: Sequence[Text], ids: Sequence[Ids], offsets: Callable[[], list[Offsets]]
) -> list[Flags]:
    if spans is None or (isinstance(spans, str) and spans == "last"):
        return [(np.arange(len(own) + 1) == len(own) - 1) | (spans is None) for own in ids]
    flags, unplaced = [], []
    for row, own in enumerate(_for_each_text(spans, len(texts))):
        hits, (starts, stops) = covered(offsets()[row][: len(ids[row])], own), np.reshape(own, (-1, 2)).T
        inside = (starts >= 0) & (stops <= len(content(texts[row])))
        if not (inside & (hits.any(1) | (starts == stops))).all():
            unplaced.append(row)
        flags.append(np.append(hits.any(0), False))
    if unplaced:
        raise RowError("An edit's span matches no token", unplaced, "Give (start, stop) characters inside each text.")
    return flags


def _for_each_text(spans: Any, count: int) -> list[Any]:
    def is_span(one: Any) -> bool:
        return isinstance(one, tuple) and [isinstance(edge, Integral) for edge in one] == [True, True]

    each = [spans] * count if is_span(spans) else spans if isinstance(spans, tuple) else []
    each = [own if isinstance(own, tuple) and not is_span(own) else [own] for own in each]
    if len(each) != count or not all(is_span(span) for own in each for span in own):
        raise InputError(
            f"Cannot read the spans {str(spans)[:60]}. Give 'last', one (start, stop) in characters, or a span or a "
            f"list of spans for each of the {count} texts."
        )
    return each


def _donated(edit: Patch, flags: list[Flags], encode: Encode, chat: bool) -> list[tuple[Ids, Flags]]:
    donors: Any = edit.donors if isinstance(edit.donors, tuple) else [edit.donors] * len(flags)
    if len(donors) != len(flags):
        raise InputError(f"Got {len(donors)} donors for {len(flags)} texts. Give one for each, or one string for all.")
    ids, offsets = encode(as_chats(donors, chat))
    given = _flags(edit.at if edit.donor_at is None else edit.donor_at, donors, ids, cache(offsets))
    given = [theirs & own.any() for own, theirs in zip(flags, given, strict=True)]
    if rows := [row for row, own in enumerate(flags) if own.sum() != given[row][:-1].sum()]:
        remedy = "Choose spans of equally many tokens, or at='last'."
        raise RowError("The donor gives another number of tokens than are patched", rows, remedy)
    return list(zip(ids, given, strict=True))


def _checked_heads(model: Model, edit: Edit) -> tuple[int, ...] | None:
    if (heads := getattr(edit, "heads", None)) is None:
        return None
    asked, count = (
        list(heads) if isinstance(heads, Iterable) else [heads],
        getattr(model.config, "num_attention_heads", 0),
    )
    if getattr(edit, "site", "z") != "z":
        raise InputError("Only the site z has heads. Pass site='z', or leave out heads.")
    if not asked or any(head not in range(count) for head in asked):
        raise InputError(f"Asked for heads {asked}, but {model.name} has {count}. Give numbers from 0 to {count - 1}.")
    return tuple(sorted(set(map(int, asked))))


def _check_direction(edit: Directed, model: Model) -> None:
    config = model.config
    d_head = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    width = config.num_attention_heads * d_head if edit.site == "z" and d_head else config.hidden_size
    with suppress(TypeError, ValueError, RuntimeError):
        scaled = edit.vector * float(getattr(edit, "scale", 1))
        if scaled.shape[-1] == width and scaled.isfinite().all() and (scaled.any() or not isinstance(edit, ProjectOut)):
            return
    raise InputError(
        f"Cannot use this direction. Give {width} finite numbers, as {edit.site} has, such as a probe's coef_, and one "
        "number as any scale. To project out, not all may be zero."
    )


def _digest(*arrays: np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(np.concatenate([list(map(len, arrays)), *arrays]).astype("<i4").tobytes())
