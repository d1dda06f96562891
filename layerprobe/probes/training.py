"""Gradient descent, for whatever has no closed form or convex solver."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe import workers
from layerprobe.errors import InputError


def batches(count: int, size: int, steps: int, seed: int) -> list[Int[np.ndarray, " batch"]]:
    """Passes over the rows, each in a new order."""
    chance = np.random.default_rng(seed)
    order = np.concatenate([chance.permutation(count) for _ in range(steps * size // count + 1)])
    return list(order[: steps * size].reshape(steps, size))


def ramp(steps: int) -> Float[np.ndarray, " step"]:
    """Up to 1 over the first fifteenth of the steps, and down to 0 over the rest."""
    warm = max(1, steps // 15)
    return np.interp(np.arange(steps), [-1, warm - 1, steps], [0, 1, 0])


def descend[Batch](
    weights: list[Tensor],
    plan: Sequence[Batch],
    losses_of: Callable[[Batch], Iterable[Tensor]],
    rates: Float[np.ndarray, " step"],
    clip: float | None = None,
) -> Iterator[float]:
    """Adam, yielding each step's loss. A loss may come in parts, so that only one part's graph is held."""
    optimiser = torch.optim.Adam(weights, fused=True)
    with workers.progress("Training", len(plan), "step") as bar:
        for batch, rate in zip(plan, rates, strict=True):
            total, optimiser.param_groups[0]["lr"] = 0.0, float(rate)
            optimiser.zero_grad()
            with torch.enable_grad():
                for loss in losses_of(batch):
                    loss.backward()
                    total += loss.item()
            if not np.isfinite(total):
                raise InputError("The training loss is not finite. float16 overflows: use dtype bfloat16 or float32.")
            if clip:
                torch.nn.utils.clip_grad_norm_(weights, clip, foreach=True)
            optimiser.step()
            bar.update()
            yield total
