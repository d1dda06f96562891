"""Changes to a forward pass, as small values. See docs/edits.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from layerprobe.hooks.tokens import Span
from layerprobe.texts import Text

# In characters: one span for all texts, or for each text a span or a list of them. "last" is the last token.
Spans = Span | Sequence[Span | Sequence[Span]] | str
Numbers = int | Iterable[int] | None
States = Float[Tensor, "token width"]


class _Value:
    def __post_init__(self) -> None:
        """Copies, so that an iterator is not used up and a later change to an array changes no edit."""
        for name, given in vars(self).items():
            vars(self)[name] = _copied(given)


@dataclass(frozen=True, eq=False)
class Knockout(_Value):
    """Hides the ``source`` tokens from the ``target`` tokens, by default all others. A token always sees itself.

    ``zero_pattern`` zeroes the attention weights after the softmax, which leaves the source in its denominator.
    """

    source: Spans
    target: Spans | None = None
    _: KW_ONLY
    layers: Numbers = None
    heads: Numbers = None
    zero_pattern: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class StateEdit(_Value):
    """Changes a ``site`` at the tokens ``at``; by default at all, options and generated tokens too."""

    layers: Numbers = None
    site: str = "resid_post"
    at: Spans | None = None

    def changed(self, states: States, reference: Any) -> States:
        """``reference`` holds the donor's states, or the mean."""
        return reference.to(states).expand_as(states)


@dataclass(frozen=True, eq=False)
class Patch(StateEdit):
    """Puts in the states of each text's donor at ``donor_at``, by default the same place, token for token."""

    donors: Sequence[Text]
    _: KW_ONLY
    donor_at: Spans | None = None
    heads: Numbers = None


@dataclass(frozen=True, eq=False)
class Ablate(StateEdit):
    """Sets the states to ``"zero"``, or to their ``"mean"`` over these tokens of all the texts."""

    to: str = "zero"
    _: KW_ONLY
    heads: Numbers = None

    def changed(self, states: States, reference: Any) -> States:
        return torch.zeros_like(states) if self.to == "zero" else super().changed(states, reference)


@dataclass(frozen=True, eq=False)
class Directed(StateEdit):
    direction: Any

    @cached_property
    def vector(self) -> Float[Tensor, " width"]:
        return torch.tensor(self.direction, dtype=torch.float32).flatten()


@dataclass(frozen=True, eq=False)
class AddDirection(Directed):
    """Adds ``scale`` times the direction, at the length that it has."""

    scale: float = 1.0

    def changed(self, states: States, reference: Any) -> States:
        return states + self.scale * self.vector.to(states)


@dataclass(frozen=True, eq=False)
class ProjectOut(Directed):
    """Removes the part of each state that lies along the direction."""

    def changed(self, states: States, reference: Any) -> States:
        unit = torch.nn.functional.normalize(self.vector, dim=0).to(states)
        return states - (states @ unit)[:, None] * unit


@dataclass(frozen=True, eq=False)
class Erase(Directed):
    """Subtracts each row of ``direction``, by as much as that row of ``reader`` finds in the state less ``centre``.

    :func:`erasure` fits one.
    """

    reader: Any
    centre: Any

    @cached_property
    def vector(self) -> Float[Tensor, "row width"]:
        return torch.vstack(
            [torch.tensor(own, dtype=torch.float32) for own in (self.centre, self.direction, self.reader)]
        )

    def changed(self, states: States, reference: Any) -> States:
        rows = self.vector.to(states)
        directions, readers = rows[1:].chunk(2)
        return states - (states - rows[0]) @ readers.T @ directions


Edit = Knockout | StateEdit


def _copied(given: Any) -> Any:
    given = given.tolist() if hasattr(given, "tolist") else given
    keyed = isinstance(given, Mapping) or hasattr(given, "columns")  # going through these would give their keys
    return (
        tuple(map(_copied, given)) if isinstance(given, Iterable) and not (keyed or isinstance(given, str)) else given
    )
