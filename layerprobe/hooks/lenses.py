"""What the model would predict if a layer were its last: that layer's state, through the final norm and the head."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Float
from torch import Tensor, nn

from layerprobe.errors import InputError, renumbered
from layerprobe.hooks.editing import Hooks
from layerprobe.hooks.head import check_predicts_tokens, log_probabilities
from layerprobe.hooks.keeping import CHUNK_BATCHES, Arrays, in_chunks, kept
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, OptionScorer
from layerprobe.hooks.packing import chunks
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import find_taps
from layerprobe.hooks.tokens import Ids
from layerprobe.kernels import full_precision

States = Float[Tensor, "read d_model"]
# By layer, the weight and bias of what a tuned lens adds to a state. The logit lens has none.
Translators = Mapping[int, tuple[Float[Tensor, "d_model d_model"], Float[Tensor, " d_model"]]]

_CHUNK_BYTES = 2**29
_TOKENS_AT_ONCE = 144  # a gradient holds several copies of their logits


class Lenses:
    """The final norm is whatever the model calls after its last block. That is found by watching, and checked."""

    def __init__(self, model: Model) -> None:
        check_predicts_tokens(model)
        self.model, base, inside = model, model.module.base_model, set(model.blocks.modules())
        called: list[nn.Module] = []

        def note(part: nn.Module, *_: Any) -> None:
            if not any(part in outer.modules() for outer in called):
                called.append(part)

        with ExitStack() as stack:
            stack.enter_context(model.blocks[-1].register_forward_hook(lambda *_: called.clear()))
            for part in set(base.modules()) - inside - {base}:
                stack.enter_context(part.register_forward_pre_hook(note))
            taps = find_taps(model, "resid_post", [-1]) + find_taps(model, "ln_final", [])
            last, final = Runner(model, [np.arange(2, 5)], [Read(0, 2, 3)]).run(taps)
        self._norm = nn.Sequential(*called)
        with torch.no_grad():
            ours = self.normed(last)
        if ours.shape != final.shape or (ours - final).norm() > 0.02 * final.norm():
            raise InputError(f"{model.name} does more than a norm after its last block, so no lens fits it.")

    @full_precision()
    def normed(self, states: States, translator: tuple[Tensor, Tensor] | None = None) -> States:
        if translator:
            states = states + F.linear(states, *(part.to(states) for part in translator))
        return self._norm(states.to(self.model.dtype)).float()

    @torch.no_grad()
    def scores(
        self, scorer: OptionScorer, width: int, layers: Sequence[int], translators: Translators
    ) -> Float[np.ndarray, "question layer width+1"]:
        pairs = zip(layers, scorer.states(find_taps(self.model, "resid_post", layers)), strict=True)
        return np.stack([scorer.scores(self.normed(own, translators.get(n)), width) for n, own in pairs], axis=1)

    def states(self, sequences: Sequence[Ids]) -> list[States]:
        """Of every token, at every layer."""
        reads = [Read(row, token, token + 1) for row, ids in enumerate(sequences) for token in range(len(ids))]
        return Runner(self.model, sequences, reads).run(find_taps(self.model, "resid_post", range(self.model.n_layers)))

    def divergences(self, sequences: Sequence[Ids], translator_of: Callable[[int], Any]) -> Iterator[Tensor]:
        """In parts, the sum over layers of the mean KL divergence from the model's prediction to the lens's."""
        whole = self.states(sequences)
        count = len(whole[0])
        for *inner, last in zip(*(own.tensor_split(-(-count // _TOKENS_AT_ONCE)) for own in whole), strict=True):
            wanted = log_probabilities(self.model, self.normed(last))
            shares = wanted.exp().div_(count)
            least = (shares * wanted).sum()
            for layer, states in enumerate(inner):
                found = log_probabilities(self.model, self.normed(states, translator_of(layer)))
                yield least - (shares * found).sum()  # a dot product of this length rounds by 0.002


def lens_scores(
    model: Model, choices: Sequence[Choice], layers: Sequence[int], translators: Translators, store: str | Path | None
) -> Float[np.ndarray, "question layer width+1"]:
    """:func:`score_choices` through a lens. Logits exist for one layer and a few positions at a time."""
    width, digest = max(len(own.options) for own in choices), xxhash.xxh3_128(repr(("lens", layers)).encode())
    for layer in sorted(translators):
        digest.update(b"".join(part.cpu().numpy().tobytes() for part in translators[layer]))

    def run(rows: list[int], progress: Callable[[float], None]) -> Arrays:
        with renumbered(rows):
            scorer = OptionScorer(model, [choices[row] for row in rows], Hooks(model))
            found = Lenses(model).scores(scorer, width, layers, translators)
        progress(1)
        return {"option_scores": found}

    room = min(CHUNK_BATCHES * model.batch_tokens, _CHUNK_BYTES // (4 * model.config.hidden_size * len(layers)))
    cut = partial(chunks, [own.joined for own in choices], budget=room)
    keys = [xxhash.xxh3_128_digest(own.content() + digest.digest(), width) for own in choices]
    compute = in_chunks("Scoring by layer", cut, run)
    return kept(model, store, keys, ["option_scores"], 4 * (width + 1) * len(layers), compute)("option_scores")


@contextmanager
def frozen(model: Model) -> Iterator[None]:
    """So that gradients pass through the model, and leave none on it."""
    with ExitStack() as stack:
        for weight in model.module.parameters():
            if weight.requires_grad:
                stack.callback(weight.requires_grad_)
                weight.requires_grad_(False)
        yield
