"""A mixture-of-experts model's routers, each with its family's rule for choosing and weighting experts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from layerprobe.errors import InputError
from layerprobe.hooks.model import Model

Logits = Float[Tensor, "token expert"]
Experts = Int[Tensor, "token k"]
Gates = Float[Tensor, "token k"]


class Decision(NamedTuple):
    """What a router read, and what it made of it."""

    inputs: Float[Tensor, "token d_model"]
    logits: Logits
    gates: Gates
    experts: Experts


@dataclass(frozen=True)
class Router:
    """The rule is read from the settings, and checked against the router's own output in every pass."""

    layer: int
    module: Any
    config: Any

    @property
    def k(self) -> int:
        return self.config.num_experts_per_tok

    @property
    def n_experts(self) -> int:
        return len(self.module.weight)

    @property
    def _bias(self) -> Tensor | None:
        """DeepSeek's: it moves the choice of experts, and marks a router that scores by sigmoid."""
        return getattr(self.module, "e_score_correction_bias", None)

    def probabilities(self, logits: Logits) -> Logits:
        return (logits if self._bias is None else nn.functional.logsigmoid(logits)).softmax(-1)

    def chosen(self, logits: Logits) -> Experts:
        if self._bias is None:
            return logits.topk(self.k).indices
        groups = (logits.sigmoid() + self._bias).unflatten(1, (self.config.n_group, -1))
        best = groups.topk(2).values.sum(-1).topk(self.config.topk_group, sorted=False).indices
        closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
        return groups.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(self.k, sorted=False).indices

    def gates(self, logits: Logits, experts: Experts) -> Gates:
        logs = (logits.log_softmax(-1) if self._bias is None else nn.functional.logsigmoid(logits)).gather(1, experts)
        gates = logs.softmax(-1) if getattr(self.config, "norm_topk_prob", True) else logs.exp()
        return gates * getattr(self.config, "routed_scaling_factor", 1.0)

    @contextmanager
    def hooked(self, route: Callable[[Decision], tuple[Gates, Experts]]) -> Iterator[None]:
        """Within one pass, ``route`` sees the stock decision and returns the one to use."""
        calls = []

        def hook(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, Gates, Experts]:
            calls.append(module)
            self._check_rule(output)
            logits, stock_gates, stock_experts = output
            gates, experts = route(Decision(args[0].flatten(0, -2), logits.float(), stock_gates.float(), stock_experts))
            return logits, gates.to(stock_gates.dtype), experts

        with self.module.register_forward_hook(hook):
            yield
        if not calls:
            raise InputError(
                f"The model bypasses its router in layer {self.layer}, as fused and quantised kernels do. "
                "Load it unquantised."
            )

    def _check_rule(self, output: Any) -> None:
        try:
            logits, gates, experts = output
            logits = logits.float().nan_to_num()
            # Gates and not experts are compared, so that ties may fall either way.
            ours = self.gates(logits, self.chosen(logits)).sort().values, self.gates(logits, experts)
            theirs = gates.sort().values, gates
            same = not any(((a - b).abs() > 0.02 * b + 1e-4).any() for a, b in zip(ours, theirs, strict=True))
        except AttributeError, IndexError, RuntimeError, TypeError, ValueError:
            same = False
        if not same:
            raise InputError(
                f"The router of layer {self.layer} follows a rule that layerprobe does not know. It knows those of "
                "GraniteMoe, Mixtral, OLMoE, Qwen3-MoE, GPT-OSS and DeepSeek-V3."
            )


def find_routers(model: Model) -> dict[int, Router]:
    """By layer. A router is the ``router`` or ``gate`` beside a module called ``experts``."""
    routers = {}
    if model.has_experts:  # otherwise the weights need not load
        for layer, block in enumerate(model.blocks):
            for children in (dict(part.named_children()) for part in block.modules()):
                if "experts" in children and (router := children.get("router", children.get("gate"))) is not None:
                    routers[layer] = Router(layer, router, model.config)
    if not routers:
        raise InputError(
            f"{model.name} has no mixture-of-experts routers. For a dense model, `layerprobe sweep --sample-k` "
            "samples a layer's units as routing samples its experts."
        )
    return routers
