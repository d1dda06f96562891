"""The tuned lens of Belrose et al. (2023): an affine map for each layer, fitted to the model's own predictions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from layerprobe import workers
from layerprobe.analysis.fitted import Fitted, check_same_model, signature
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.lenses import Lenses, States, Translators, frozen
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.tokens import Ids, started
from layerprobe.kernels import full_precision
from layerprobe.probes.estimators import Scaling
from layerprobe.probes.training import descend, ramp
from layerprobe.texts import Text, as_string, check_texts, listed

_RATE = 0.005  # in the layer's typical unit, for a step of the bias
_START_TOKENS = 8  # for each unit of width


class TunedLens(Fitted):
    """``weights`` has each layer's ``weight`` and ``bias`` but the last's, and each step's mean ``divergence``."""

    KIND = "lens"

    def translators(self, model: Model, store: str | Path | None = None) -> Translators:
        check_same_model(model, signature(model, store), self.weights["signature"], self.settings)
        return dict(enumerate(zip(*(torch.tensor(self.weights[own]) for own in ("weight", "bias")), strict=True)))

    def __repr__(self) -> str:
        return f"TunedLens({self.settings})"


def load_lens(folder: str | Path) -> TunedLens:
    """Reopen what :meth:`TunedLens.save` wrote, or the lens in the folder of a lens study."""
    return TunedLens.load(folder)


def fit_lens(
    model: Model | str, texts: Iterable[Text], *, steps: int = 200, tokens: int = 256, seed: int = 0
) -> TunedLens:
    """Fit a tuned lens. It needs no labels, only texts that it will not be tested on.

    Args:
        model: From :func:`load_model`, or anything that it takes.
        texts: Long ones are cut into pieces that fit a step.
        steps: How many steps of Adam.
        tokens: About how many tokens each step sees.
    """
    check_counts(10**6, steps=steps, tokens=tokens, seed=seed)
    check_texts(texts := listed(texts))
    model = load_model(model, lazy=True)
    if model.n_layers < 2:
        raise InputError(f"{model.name} has one layer, whose lens is the model itself. Use the logit lens.")
    order = np.random.default_rng(seed).permutation(len(texts))[
        : steps * tokens + _START_TOKENS * model.config.hidden_size
    ]
    batches, lenses = _batches(model, [as_string(texts[row]) for row in order], tokens), Lenses(model)
    plan = list(islice(batches, steps))
    with frozen(model), full_precision():
        maps = list(map(_Map, lenses.states(plan[0])[:-1]))
        for batch in islice(batches, max(1, _START_TOKENS * model.config.hidden_size // tokens)):
            *inner, last = lenses.states(batch)
            for own, states in zip(maps, inner, strict=True):
                own.watch(states, last)
        weights, losses_of = (
            [own.start() for own in maps],
            partial(lenses.divergences, translator_of=lambda n: maps[n]()),
        )
        losses = list(descend(weights, plan, losses_of, _RATE * ramp(steps)))
        parts = zip(*([part.detach().cpu().numpy() for part in own()] for own in maps), strict=True)
    arrays = dict(zip(("weight", "bias"), map(np.stack, parts), strict=True))
    with workers.alone():
        arrays |= {"divergence": np.array(losses) / len(maps), "signature": signature(model, None)}
    return TunedLens(model.settings() | {"steps": steps, "tokens": tokens, "texts": len(texts), "seed": seed}, arrays)


class _Map:
    """One layer's translator. It works on standardised inputs and in the layer's own unit, so one rate suits all."""

    def __init__(self, sample: States) -> None:
        self.scaling, self.unit, width = Scaling.of(sample), _size(sample).median(), sample.shape[1]
        self.scaling.factor.div_(width**0.5)
        self.gram, self.moments = torch.eye(width + 1).to(sample), sample.new_zeros(width + 1, width)

    def watch(self, states: States, last: States) -> None:
        """The norm ignores length, so the aim is the last layer's direction, and long states count no more."""
        inputs = F.pad(self.scaling(states), (0, 1), value=1.0) * self.unit / _size(states)
        self.gram.addmm_(inputs.T, inputs)
        self.moments.addmm_(inputs.T, last.to(states) / _size(last).to(states) - states / _size(states))

    def start(self) -> Tensor:
        """Least squares needs no logits, so it covers most of the way at a small part of the cost."""
        self.weights = torch.linalg.solve(self.gram, self.moments).T.contiguous().requires_grad_()
        del self.gram, self.moments
        return self.weights

    def __call__(self) -> tuple[Tensor, Tensor]:
        weight = self.unit * self.weights[:, :-1] * self.scaling.factor
        return weight, self.unit * self.weights[:, -1] - weight @ self.scaling.mean


def _size(states: States) -> Float[Tensor, "read 1"]:
    return states.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)


def _batches(model: Model, texts: Sequence[str], tokens: int) -> Iterator[list[Ids]]:
    longest, batch = min(tokens, model.max_length or tokens), []
    for ids in cycle(started(model, texts)):
        for start in range(0, len(ids), longest):
            batch.append(ids[start : start + longest])
            if sum(map(len, batch)) >= tokens:
                yield batch
                batch = []
