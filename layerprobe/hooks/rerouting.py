"""Edits on routers: drawing the experts, and watching the stock choice."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor

from layerprobe.gumbel import gumbel
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import OptionScorer
from layerprobe.hooks.packing import Batch
from layerprobe.hooks.routers import Decision, Experts, Gates, Router
from layerprobe.hooks.token_noise import TokenNoise

RANDOM_K = math.inf  # as a temperature
GAMMAS = (0.001, 0.002, 0.005, 0.007, 0.01, 0.02, 0.05)


@dataclass(frozen=True)
class RouterEdit(ABC):
    routers: Sequence[Router]
    noise: TokenNoise
    stream: tuple[int, ...]

    @property
    def first_layer(self) -> int:
        return min(router.layer for router in self.routers)

    @contextmanager
    def applied(self, batch: Batch) -> Iterator[None]:
        with ExitStack() as stack:
            for router in self.routers:
                stack.enter_context(router.hooked(partial(self.route, batch, router)))
            yield

    @abstractmethod
    def route(self, batch: Batch, router: Router, stock: Decision) -> tuple[Gates, Experts]: ...

    def uniform(self, batch: Batch, router: Router, count: int) -> Float[Tensor, "token count"]:
        return torch.from_numpy(self.noise.uniform(batch, count, type(self).__name__, router.layer, *self.stream))


@dataclass(frozen=True)
class DrawExperts(RouterEdit):
    """sample_k: Gumbel noise moves the choice of experts, and never their gates."""

    temperature: float

    def route(self, batch: Batch, router: Router, stock: Decision) -> tuple[Gates, Experts]:
        _, logits, gates, _ = stock
        noise = gumbel(self.uniform(batch, router, logits.shape[1])).float().to(logits.device)
        if self.temperature == RANDOM_K:  # equal gates with the stock total, which is 1 in most families
            return gates.mean(1, keepdim=True).expand_as(gates).contiguous(), noise.topk(router.k).indices
        drawn = router.chosen(logits + self.temperature * noise)
        return router.gates(logits, drawn), drawn


@dataclass(frozen=True)
class WatchRouters(RouterEdit):
    """Changes nothing, and measures each router on the tokens of the prompts."""

    scorer: OptionScorer
    noise_scale: float
    seen: dict[int, dict[str, np.ndarray]]  # by layer and measure, a value for each token

    def route(self, batch: Batch, router: Router, stock: Decision) -> tuple[Gates, Experts]:
        slots, tokens = self._prompt_tokens(batch)
        with align_module_device(router.module):
            weight, bias = router.module.weight.float().to(stock.inputs.device), getattr(router.module, "bias", None)
            # Anew in float32: half-precision logits often tie, and then any noise at all would change the choice.
            clean = stock.inputs[slots].float() @ weight.T + (0 if bias is None else bias.to(weight))
        # Noise on the router's input moves its logits by W e, which is distributed as R' z for W' = QR.
        spread = torch.linalg.qr(weight.T.cpu(), mode="r").R
        normal = torch.special.ndtri(self.uniform(batch, router, len(spread))[slots]).float()
        shift = self.noise_scale * (normal @ spread).to(clean.device)
        chosen = router.chosen(clean)
        noisy = torch.stack([router.chosen(clean + gamma * shift) for gamma in GAMMAS], dim=1)
        found = {
            "entropy": torch.special.entr(router.probabilities(clean)).sum(1),
            "experts": stock.experts[slots].short(),
            "kept": (noisy[..., None] == chosen[:, None, None]).sum((2, 3)).short(),
        }
        total = sum(len(choice.prompt) for choice in self.scorer.choices)
        record = self.seen.setdefault(router.layer, {})
        for name, tensor in found.items():
            values = tensor.cpu().numpy()
            record.setdefault(name, np.zeros((total, *values.shape[1:]), values.dtype))[tokens] = values
        return stock.gates, stock.experts

    def _prompt_tokens(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Where the batch holds tokens of prompts, and their numbers among those of all prompts end to end."""
        starts = np.cumsum([0, *(len(choice.prompt) for choice in self.scorer.choices)])
        slots, tokens = [np.arange(0)], [np.arange(0)]
        for question, path in {self.scorer.owners[sequence]: path for sequence, path in batch.slots.items()}.items():
            tokens.append(np.arange(starts[question] + batch.offset, starts[question + 1])[: len(path)])
            slots.append(path[: len(tokens[-1])])
        return np.concatenate(slots), np.concatenate(tokens)


def embedding_norm(model: Model) -> float:
    """The mean length of the raw token embeddings, which sets the scale of the noise on a router's input."""
    embeddings = model.module.get_input_embeddings()
    with align_module_device(embeddings):
        return float(torch.linalg.vector_norm(embeddings.weight.detach(), dim=1, dtype=torch.float32).mean())
