"""The tuned lens of Belrose et al. (2023): an affine map for each layer, fitted to the model's own predictions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layerprobe import workers
from layerprobe.analysis.fitted import Fitted, check_same_model, signature
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.lenses import Lenses, Translators, frozen
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.tokens import Ids, started
from layerprobe.kernels import full_precision
from layerprobe.probes.estimators import Scaling
from layerprobe.probes.training import descend, ramp
from layerprobe.texts import Text, as_string, check_texts, listed

_RATE = 0.03  # in the layer's typical unit, for a step of the bias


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
    """Fit a tuned lens, starting from the logit lens. It needs no labels, only texts that it will not be tested on.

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
    order = np.random.default_rng(seed).permutation(len(texts))[: steps * tokens]
    plan = list(islice(_batches(model, [as_string(texts[row]) for row in order], tokens), steps))
    lenses = Lenses(model)

    # Steps are taken on standardised inputs and in each layer's own units, so one rate suits all layers and models.
    first = lenses.states(plan[0])[:-1]
    scalings = list(map(Scaling.of, first))
    units, width = [states.square().mean(1).median().sqrt() for states in first], first[0].shape[1]
    maps = [states.new_zeros(width, width + 1, requires_grad=True) for states in first]

    @full_precision()
    def translator(layer: int) -> tuple[Tensor, Tensor]:
        (mean, factor), own = scalings[layer], units[layer] * maps[layer]
        weight = own[:, :-1] * (factor / width**0.5)
        return weight, own[:, -1] - weight @ mean

    with frozen(model), full_precision():
        losses = list(descend(maps, plan, lambda own: lenses.divergences(own, translator), _RATE * ramp(steps)))
    parts = zip(*([part.detach().cpu().numpy() for part in translator(n)] for n in range(len(maps))), strict=True)
    weights = dict(zip(("weight", "bias"), map(np.stack, parts), strict=True))
    with workers.alone():
        weights |= {"divergence": np.array(losses) / len(maps), "signature": signature(model, None)}
    return TunedLens(model.settings() | {"steps": steps, "tokens": tokens, "texts": len(texts), "seed": seed}, weights)


def _batches(model: Model, texts: Sequence[str], tokens: int) -> Iterator[list[Ids]]:
    longest, batch = min(tokens, model.max_length or tokens), []
    for ids in cycle(started(model, texts)):
        for start in range(0, len(ids), longest):
            batch.append(ids[start : start + longest])
            if sum(map(len, batch)) >= tokens:
                yield batch
                batch = []
