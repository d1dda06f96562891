"""From a site's transformer-lens name to the Hugging Face module that holds its value."""

import copy
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from layerprobe.errors import InputError, listing
from layerprobe.hooks.model import Model

SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z", "ln_final")


@dataclass(frozen=True)
class Tap:
    """A place to read: the input or output of a module, times the scale its block applies to it."""

    module: nn.Module
    reads_input: bool = False
    scale: float = 1.0

    def attach(self, reader: Callable[[Tensor], None]) -> RemovableHandle:
        if self.reads_input:
            return self.module.register_forward_pre_hook(
                lambda _, args, kwargs: reader(args[0] if args else kwargs["hidden_states"]), with_kwargs=True
            )
        return self.module.register_forward_hook(
            lambda _, args, output: reader(output if isinstance(output, Tensor) else output[0])
        )


def checked_sites(site: str | Iterable[str]) -> tuple[str, ...]:
    sites = (site,) if isinstance(site, str) else tuple(dict.fromkeys(site))
    if not sites or not set(sites) <= set(SITES):
        raise InputError(f"Unknown site in [{listing(sites)}]. Choose from {', '.join(SITES)}.")
    return sites


def find_taps(model: Model, site: str, layers: Iterable[int]) -> list[Tap]:
    if site == "ln_final":
        return [Tap(model.module.base_model)]
    if site in ("resid_pre", "resid_post"):
        return [Tap(model.blocks[layer], reads_input=site == "resid_pre") for layer in layers]
    locate = partial(_inner_tap, _block_map(model), site)
    taps = []
    for layer in layers:
        try:
            taps.append(locate(model.blocks[layer]))
        except KeyError, AttributeError:
            raise InputError(
                f"Layer {layer} of {model.name} has no site {site!r} that transformer-lens knows of. "
                "Every model has resid_pre, resid_post and ln_final."
            ) from None
    return taps


def _inner_tap(block_map: Any, site: str, block: nn.Module) -> Tap:
    scale, part = 1.0, block_map
    if site in ("attn_out", "mlp_out") and hasattr(block_map, "residual_contribution_scale"):
        # Granite scales these inside the block, so no module's output is the site itself.
        is_attention = site == "attn_out"
        scale = block_map.residual_contribution_scale if is_attention else block_map.mlp_contribution_scale
        alias = f"{block_map.scaled_attn_submodule if is_attention else block_map.scaled_mlp_submodule}.hook_out"
    else:
        alias = "attn.o.hook_in" if site == "z" else block_map.hook_aliases[f"hook_{site}"]
    *keys, side = alias.split(".")
    for key in keys:
        part = part.submodules[key]
        block = block.get_submodule(part.name or "")
    return Tap(block, side == "hook_in", scale)


def _block_map(model: Model) -> Any:
    """transformer-lens's description of one block, or None for a class that it does not list."""
    logger = logging.getLogger("transformers")
    level = logger.level
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    logger.setLevel(level)  # the import silences it for the whole process
    config, name = model.module.config, type(model.module).__name__
    family = type(model.module.base_model).__name__.removesuffix("Model")
    for architecture in (name, *(family + head for head in ("ForCausalLM", "LMHeadModel", "ForMaskedLM"))):
        try:
            settings = build_bridge_config_from_hf(copy.deepcopy(config), architecture, name, model.dtype)
            return ArchitectureAdapterFactory.select_architecture_adapter(settings).component_mapping["blocks"]
        except ValueError, KeyError:
            continue
    return None
