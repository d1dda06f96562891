"""The head and the training recipe of Kapoor et al. (2024)."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from layerprobe import workers
from layerprobe.errors import InputError

BATCH = 4
_WIDTHS = (256, 128, 64, 2)
_RATE = 1e-4


def head(d_model: int, weights: Mapping[str, np.ndarray] | None = None) -> nn.Module:
    layers = [nn.Linear(*shape, dtype=torch.float32) for shape in pairwise((d_model, *_WIDTHS))]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
    built = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]
    if weights is not None:
        built.load_state_dict({name: torch.tensor(weights[name]) for name in built.state_dict()})
    return built


def batches(count: int, steps: int, seed: int) -> list[Int[np.ndarray, " batch"]]:
    """Passes over the rows, each in a new order."""
    chance = np.random.default_rng(seed)
    order = np.concatenate([chance.permutation(count) for _ in range(steps * BATCH // count + 1)])
    return list(order[: steps * BATCH].reshape(steps, BATCH))


def train(weights: Iterable[Tensor], plan: Sequence[Any], loss_of: Callable[[Any], Tensor]) -> list[float]:
    """AdamW with a cosine decay, no warm-up and no weight decay. Returns each step's loss."""
    optimiser = torch.optim.AdamW(weights, _RATE, weight_decay=0, fused=True)
    schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(plan)), []
    with workers.progress("Training", len(plan), "step") as bar, torch.enable_grad():
        for batch in plan:
            optimiser.zero_grad()
            (loss := loss_of(batch)).backward()
            losses.append(loss.item())
            if not np.isfinite(losses[-1]):
                raise InputError("The training loss is not finite. float16 overflows: use dtype bfloat16 or float32.")
            optimiser.step()
            schedule.step()
            bar.update()
    return losses


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For initial weights and dropout, which take no generator. The user's random state is put back."""
    with torch.random.fork_rng(range(torch.accelerator.device_count())):
        torch.manual_seed(seed)
        yield
