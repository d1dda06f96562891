"""A probe with one hidden layer. All folds train side by side, as one wide network."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.kernels import linear
from layerprobe.probes.penalties import training_rows
from layerprobe.probes.training import batches, descend

HIDDEN = 128
_BATCH, _RATE = 128, 1e-3
_LEAST_STEPS, _EPOCHS = 3000, 50  # the most that it trains is the larger
_PATIENCE = 150, 2  # steps and epochs without progress; likewise
_OVERFITTED = 1.05  # a loss this far above the least, some checks later, does not come back

Outputs = Float[Tensor, "*fit example output"]


def fit_mlp(
    train: Float[Tensor, "train unit"],
    test: Float[Tensor, "test unit"],
    folds: Int[Tensor, " train"],
    outputs: int,
    losses_of: Callable[[Outputs, Tensor], Float[Tensor, "*fit example"]],
    seed: int,
) -> tuple[Outputs, Outputs, bool]:
    """Out-of-fold and test outputs at the step of least out-of-fold loss, and whether that loss stopped falling.

    ``losses_of(outputs, rows)`` gives each of these training rows' loss.
    """
    rows, chance, everyone = training_rows(folds), torch.Generator().manual_seed(seed), torch.arange(len(train))
    fits, units, epoch = len(rows), train.shape[1], -(-len(train) // _BATCH)
    shapes = {
        (fits, HIDDEN, units): units**-0.5,
        (fits, HIDDEN): 0.1,
        (fits, HIDDEN, outputs): 0.01,
        (fits, 1, outputs): 0,
    }
    weights = [
        (scale * torch.randn(shape, generator=chance)).to(train).requires_grad_() for shape, scale in shapes.items()
    ]

    def forward(features: Tensor, which: slice) -> Outputs:
        first, bias, second, offset = (part[which] for part in weights)
        hidden = linear(features, first.flatten(0, 1), bias.flatten()).relu_()
        return torch.baddbmm(offset, hidden.unflatten(1, bias.shape).transpose(0, 1), second)

    def loss(batch: np.ndarray) -> list[Tensor]:
        own = torch.from_numpy(batch)
        return [(losses_of(forward(train[own], slice(None)), own) * rows[:, own]).sum() / len(own)]

    steps, interval = max(_LEAST_STEPS, _EPOCHS * epoch), max(5, epoch // 2)
    best, plan = (torch.inf, 0, train, test), batches(len(train), _BATCH, steps, seed)
    for step, _ in enumerate(descend(weights, plan, loss, np.full(steps, _RATE))):
        if step % interval:
            continue
        with torch.no_grad():
            inner = train.new_empty(len(train), outputs)
            for fold in range(fits - 1):
                inner[folds == fold] = forward(train[folds == fold], slice(fold, fold + 1))[0]
            if (found := float(losses_of(inner, everyone).mean())) < best[0] - 1e-4:
                best = found, step, inner, forward(test, slice(-1, None))[0]
        patience = 2 * interval if found > _OVERFITTED * best[0] else max(_PATIENCE[0], _PATIENCE[1] * epoch)
        if step - best[1] > patience:
            return best[2], best[3], True
    return best[2], best[3], False
