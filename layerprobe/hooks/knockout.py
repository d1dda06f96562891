"""Blocking attention where it is computed, in the fused kernel or an eager softmax, whatever mask the model built."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerprobe.errors import InputError
from layerprobe.hooks.model import Model

Blocked = Bool[Tensor, "row #head query key"]


@contextmanager
def knocked_out(model: Model, layers: Iterable[int], blocked: Blocked, zero_pattern: bool) -> Iterator[None]:
    if getattr(model.module, "_is_stateful", False):
        raise InputError(f"{model.name} also passes tokens on through a state, which no knockout hides. Use Patch.")
    mode = _Blocking(blocked, zero_pattern)
    with ExitStack() as stack, mode:
        for layer in layers:
            stack.enter_context(model.blocks[layer].register_forward_hook(mode.leave))
            for part in list(model.blocks[layer].modules())[1:]:  # not the block, which a pass may enter only to stop
                stack.enter_context(part.register_forward_pre_hook(partial(mode.enter, layer)))
        yield
    if missed := mode.entered - mode.honoured:
        raise InputError(
            f"Layer {min(missed)} of {model.name} has no attention that can be knocked out. If it has attention, "
            "load the model with attn_implementation='sdpa' or 'eager'; if not, choose other layers."
        )


class _Blocking(TorchFunctionMode):
    def __init__(self, blocked: Blocked, zero_pattern: bool) -> None:
        self.blocked, self.zero_pattern = blocked, zero_pattern
        self.layer: int | None = None
        self.entered: set[int] = set()
        self.honoured: set[int] = set()

    def enter(self, layer: int, *_: Any) -> None:
        self.layer = layer
        self.entered.add(layer)

    def leave(self, *_: Any) -> None:
        self.layer = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.layer is not None and func is F.scaled_dot_product_attention:
            self.honoured.add(self.layer)
            return self._fused(*args, **kwargs or {})
        if self.layer is not None and func in (F.softmax, torch.softmax, Tensor.softmax) and args[0].ndim == 4:
            self.honoured.add(self.layer)
            return self._pattern(args[0], lambda scores: func(scores, *args[1:], **kwargs or {}))
        return func(*args, **kwargs or {})

    def _blocked_for(self, by_query: Tensor) -> Blocked:
        """Given a single query, transformers turns the heads that share keys into queries."""
        blocked = self.blocked.to(by_query.device)
        return blocked if blocked.shape[1] == 1 else blocked.reshape(*by_query.shape[:3], -1)

    def _pattern(self, scores: Tensor, softmax: Callable[[Tensor], Tensor]) -> Tensor:
        sinks = scores.shape[-1] - self.blocked.shape[-1]  # GPT-OSS adds a column
        blocked = F.pad(self._blocked_for(scores), (0, sinks))
        if self.zero_pattern:
            return softmax(scores).masked_fill(blocked, 0)
        return softmax(scores.masked_fill(blocked, torch.finfo(scores.dtype).min))

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        lowest, mask = torch.finfo(query.dtype).min, attn_mask
        if mask is None:
            mask = query.new_ones(self.blocked.shape[-2:], dtype=torch.bool)
            mask = mask.tril() if is_causal else mask
        if mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill_(~mask, lowest)
        if not self.zero_pattern:
            mask = torch.where(self._blocked_for(query), lowest, mask)
            return F.scaled_dot_product_attention(query, key, value, mask, **options)
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        scores = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT + mask
        return self._pattern(scores, lambda scores: scores.softmax(-1, torch.float32)).to(value) @ value
