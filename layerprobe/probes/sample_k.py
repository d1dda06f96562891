"""sample_k for probes: is a concept held in a few units, or would almost any do?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.gumbel import TEMPERATURES, checked_temperatures, draw_k, gumbel, variant_name
from layerprobe.probes.penalties import training_rows
from layerprobe.probes.splits import Codes


@dataclass(frozen=True)
class SampleK:
    """Probes on ``k`` units: the best, and ``draws`` random sets at each temperature, averaged."""

    k: int = 32
    temperatures: Sequence[float] = TEMPERATURES
    draws: int = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "temperatures", checked_temperatures(self.temperatures))
        if self.k < 1 or self.draws < 1:
            raise InputError(f"Got k={self.k} and draws={self.draws}. Make both 1 or more.")

    def check_width(self, units: int) -> None:
        if self.k > units:
            raise InputError(f"k={self.k}, but a layer has {units} units. Choose a smaller k.")

    def variants(
        self, scores: Float[Tensor, "fit unit"], seed: Sequence[int]
    ) -> Iterator[tuple[str, Int[Tensor, "draw fit k"]]]:
        """Each variant's units. A draw has the same noise in every fit, so the folds test like units."""
        scores = ((scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True, correction=0)).nan_to_num(0)
        uniform = np.random.default_rng(seed).random((self.draws, 1, scores.shape[1]))
        noise = gumbel(torch.from_numpy(uniform)).float().to(scores)
        for temperature in dict.fromkeys([0.0, *self.temperatures]):
            yield (
                variant_name(temperature),
                draw_k(scores, self.k, temperature, noise if temperature else noise[:1]),
            )


def unit_scores(features: Float[Tensor, "example unit"], labels: Codes, folds: Codes) -> Float[Tensor, "fit unit"]:
    """The root of each standardised unit's one-way ANOVA F, on the rows of each fit."""
    rows = training_rows(torch.tensor(folds)).to(features)
    members = rows[:, None] * F.one_hot(torch.tensor(labels)).T.to(features)
    counts, sums = members.sum(2, keepdim=True), members @ features
    size, classes = counts.sum(1), counts.shape[1]
    explained = (sums.square() / counts).sum(1)
    between = (explained - sums.sum(1).square() / size).clamp_min(0)
    within = (rows @ features.square() - explained).clamp_min(1e-6 * size)  # the rest would be rounding
    return (between / (classes - 1) / (within / (size - classes).clamp_min(1))).sqrt()


def chosen_units(
    train: Float[Tensor, "train unit"], test: Float[Tensor, "test unit"], units: Int[Tensor, "draw fit k"]
) -> tuple[Float[Tensor, "draw fit train k"], Float[Tensor, "draw test k"]]:
    return train.T[units].mT, test.T[units[:, -1]].mT  # gathering whole rows is far faster than columns
