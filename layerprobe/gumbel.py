"""The sample_k draw, shared by probes (which draw units) and routers (which draw experts)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.errors import InputError

TEMPERATURES = (0.3, 0.7, 1.0, 1.5, 2.0)
REFERENCE = "all layers top_k"


def gumbel(uniform: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return -torch.log(-torch.log(uniform))


def draw_k(
    scores: Float[Tensor, "*batch item"], k: int, temperature: float, noise: Float[Tensor, "*batch item"]
) -> Int[Tensor, "*batch k"]:
    """Draw k items without replacement from ``softmax(scores / temperature)``, given Gumbel noise.

    Scaling the noise and not the scores keeps temperature 0 exact: it is the top k.
    """
    return (scores + temperature * noise).topk(k, dim=-1).indices


def variant_name(temperature: float) -> str:
    return f"sample_k (T={float(temperature)})" if temperature else "top_k"


def checked_temperatures(temperatures: Any) -> tuple[float, ...]:
    several = isinstance(temperatures, Iterable) and not isinstance(temperatures, str)
    values = tuple(dict.fromkeys(map(float, temperatures if several else [temperatures])))
    if not values or not all(0 <= value < math.inf for value in values):
        raise InputError(f"Got the temperatures {list(values)}. Give one or more finite numbers, 0 or above.")
    return values
