"""The head and the training recipe of Kapoor et al. (2024)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerprobe.probes.training import descend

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


def train(weights: Iterable[Tensor], plan: Sequence[Any], loss_of: Callable[[Any], Tensor]) -> list[float]:
    """A cosine decay with no warm-up. Returns each step's loss."""
    rates = _RATE * (1 + np.cos(np.pi * np.arange(len(plan)) / len(plan))) / 2
    return list(descend(list(weights), plan, lambda batch: [loss_of(batch)], rates))
