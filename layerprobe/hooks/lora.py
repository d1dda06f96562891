"""LoRA adapters (Hu et al. 2021) on a twin of the model, which shares its weights and leaves it as it was."""

import copy
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
lazy from peft import LoraConfig, get_peft_model
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from layerprobe.errors import InputError, first_line
from layerprobe.hooks.model import Model, load_model


def with_adapters(model: Model, weights: Mapping[str, np.ndarray] | None = None) -> Model:
    """Rank 8 on peft's default modules, in float32. Fresh adapters change no output; ``weights`` are trained ones."""
    module = model.module
    if any(isinstance(part, BaseTunerLayer) for part in module.modules()):
        raise InputError(f"{model.name} has adapters already. Merge them first, with peft's merge_and_unload().")
    shared = {id(buffer): buffer for buffer in module.buffers()}
    shared |= {id(w): nn.Parameter(w.data, requires_grad=False) if w.requires_grad else w for w in module.parameters()}
    try:
        with warnings.catch_warnings(action="ignore"):  # about settings that peft has put right itself
            twin = get_peft_model(copy.deepcopy(module, shared), LoraConfig(r=8, lora_alpha=32, lora_dropout=0.1))
    except ValueError as error:
        raise InputError(f"peft cannot adapt {model.name} ({first_line(error)}). Choose other methods.") from error
    tuned = load_model(twin.eval(), tokenizer=model.tokenizer)
    for name, weight in adapter_weights(tuned).items() if weights is not None else ():
        weight.data.copy_(torch.tensor(weights[name]))  # type: ignore[index]
    return tuned


def adapter_weights(tuned: Model) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in tuned.module.named_parameters() if weight.requires_grad}


def adapter_dropouts(tuned: Model) -> nn.Module:
    """They alone are switched on for training: the model's own would move it away from its untuned self."""
    return nn.ModuleList(part for name, part in tuned.module.named_modules() if name.endswith("lora_dropout"))
