"""One batch through the Hugging Face module: its masks, its stem, and where it starts and stops."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import DynamicCache

from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import Batch
from layerprobe.kernels import FastLinear, full_precision, keep_freed_memory, onednn_is_faster

KeysOrValues = Float[Tensor, "row head token d_head"]


class Stop(Exception):
    """Raised by a hook to end a pass that has yielded all that was asked of it."""


class StemCache(DynamicCache):
    """Keeps a stem's keys and values for every batch below it. Hugging Face's own would grow with each."""

    keeps_all = False  # whether it also wants the batches that have no stem

    def __init__(self) -> None:
        super().__init__()
        self.stem: dict[int, tuple[KeysOrValues, KeysOrValues]] = {}
        self.length = 0  # 0 while the stem itself runs

    def begin(self, batch: Batch) -> None:
        self.length = batch.offset

    def update(
        self, keys: KeysOrValues, values: KeysOrValues, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[KeysOrValues, KeysOrValues]:
        if not self.length:
            self.stem[layer_idx] = keys, values
            return keys, values
        stem_keys, stem_values = (part.expand(len(keys), -1, -1, -1) for part in self.stem[layer_idx])
        return torch.cat([stem_keys, keys], dim=2), torch.cat([stem_values, values], dim=2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


def forward(model: Model, batch: Batch, cache: StemCache) -> None:
    """Run the model without its head. Hooks take what they need."""
    device = model.device
    inputs: dict[str, Any] = {"input_ids": batch.ids.to(device), "use_cache": False}
    if batch.is_stem or batch.offset or cache.keeps_all:
        cache.begin(batch)
        inputs |= {"past_key_values": cache, "use_cache": True}
    if batch.branches or batch.offset:
        mask = tree_mask(model, partial(batch.visible, device), int(batch.positions.max()))
        inputs |= {"position_ids": batch.positions.to(device), "attention_mask": mask}
    else:  # padded on the right, whatever the tokenizer prefers, so that no position moves
        inputs["attention_mask"] = batch.real.long().to(device)
    run_module(model, inputs)


def run_module(model: Model, inputs: dict[str, Any]) -> None:
    with suppress(Stop):
        model.module.base_model(**inputs)


def attention_kinds(model: Model) -> list[str]:
    kind = "sliding_attention" if getattr(model.config, "sliding_window", None) else "full_attention"
    return getattr(model.config, "layer_types", None) or [kind] * model.n_layers


def tree_mask(
    model: Model, visible: Callable[[int | None], Bool[Tensor, "row query key"]], last_position: int
) -> Tensor | dict[str, Tensor]:
    """Additive, as eager attention misreads a boolean mask. It replaces the model's window, so it has one."""

    def mask(window: int | None) -> Float[Tensor, "row 1 query key"]:
        hidden = ~visible(window)[:, None]
        return torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, torch.finfo(model.dtype).min)

    kinds = set(attention_kinds(model))
    if "sliding_attention" not in kinds or last_position < model.config.sliding_window:
        return mask(None)
    near = mask(model.config.sliding_window)
    return near if len(kinds) == 1 else {"full_attention": mask(None), "sliding_attention": near}


@contextmanager
def inference(model: Model) -> Iterator[None]:
    """No dropout, no gradients and the fastest kernels; afterwards the model is as it was."""
    with ExitStack() as stack, torch.no_grad(), fastest(model):
        for part in model.module.modules():
            if part.training:
                stack.callback(setattr, part, "training", True)
                part.training = False
        yield


@contextmanager
def fastest(model: Model) -> Iterator[None]:
    module = model.module
    with ExitStack() as stack, full_precision():
        stack.enter_context(replaced(model.slow_gelus, partial(F.gelu, approximate="tanh")))
        if model.device.type == "cpu":
            keep_freed_memory()
            onednn_is_faster()  # settled here, since within FastLinear both kernels would time alike
            stack.enter_context(FastLinear())
            # On a CPU, a loop over the experts beats their grouped product, and can use FastLinear.
            if model.has_experts:
                stack.callback(module.set_experts_implementation, module.config._experts_implementation)
                module.set_experts_implementation("eager")
        yield


@contextmanager
def replaced(modules: Iterable[nn.Module], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Skip these modules, calling ``stand_in`` for each."""
    with ExitStack() as stack:
        for own in map(vars, modules):  # not setattr, which a bridge passes on to the module that it wraps
            if "forward" in own:  # Accelerate has put its own there
                stack.callback(own.update, forward=own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = stand_in
        yield
