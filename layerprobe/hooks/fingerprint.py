"""A digest of everything about a model that changes its activations."""

import json
import site
import sys
from typing import Any

import torch
import transformers
import xxhash
from accelerate.utils import align_module_device
from torch import nn

from layerprobe.errors import InputError
from layerprobe.hooks.model import Model
from layerprobe.hooks.store import Shelf, Store

# Where a model came from, how it was called or which rank holds it changes no value.
_IDLE = {"training", "name_or_path", "_name_or_path", "transformers_version", "use_cache", "hf_device_map"}
_PRIVATE_SWITCHES = {"_disable_adapters", "_active_adapter"}
_LIBRARIES = ("transformers", "accelerate", "transformer_lens.model_bridge")


def known_shelf(store: Store, model: Model) -> Shelf | None:
    """The shelf of a checkpoint whose files are as they were when last read. It loads no weights."""
    if model.loaded or model.checkpoint is None:
        return None
    return store.find(_source(model, model.checkpoint.stamps()))


def shelf_of(store: Store, model: Model) -> Shelf:
    """The shelf of the weights now in memory, loading them if need be."""
    before = None if model.loaded or model.checkpoint is None else model.checkpoint.stamps()
    shelf = store.shelf(fingerprint(model), model.settings())
    # Files may have arrived from the hub during loading, but none may have changed.
    if before is not None and model.checkpoint and before <= (after := model.checkpoint.stamps()):
        shelf.remember(_source(model, after))
    return shelf


def fingerprint(model: Model) -> str:
    """Hashes every weight, each time: an edit through ``.data`` leaves no other trace."""
    digest = xxhash.xxh3_128()
    blocks = next(name for name, part in model.module.named_modules() if part is model.blocks)
    # Only now that the weights are loaded, since loading changes the config.
    config = {key: value for key, value in model.config.to_dict().items() if key not in _IDLE}
    digest.update(_encoded([config, blocks, model.config._attn_implementation, transformers.__version__]))
    for name, part in model.module.named_modules():
        _refuse_own_code(name, part)
        switches = {
            key: value
            for key, value in vars(part).items()
            if (key in _PRIVATE_SWITCHES or not key.startswith("_")) and key not in _IDLE and _is_plain(value)
        }
        digest.update(_encoded([name, type(part).__qualname__, switches]))
        with align_module_device(part):  # fetches offloaded weights
            loose = [(key, value) for key, value in vars(part).items() if isinstance(value, torch.Tensor)]
            for key, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False), *loose]:
                digest.update(_encoded([key, str(tensor.dtype), tensor.shape]))
                digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _refuse_own_code(name: str, part: nn.Module) -> None:
    """A user's code may read anything, such as a steering strength in a global variable."""
    everywhere = torch.nn.modules.module
    hooks = (
        part._forward_hooks,
        part._forward_pre_hooks,
        everywhere._global_forward_hooks,
        everywhere._global_forward_pre_hooks,
    )
    added = [function for table in hooks for function in table.values()] + list(
        filter(None, [vars(part).get("forward")])
    )
    own = [function for function in added if not _home(function).startswith(_LIBRARIES)]
    if own or not _is_installed(_home(type(part).forward)):
        raise InputError(
            f"The module {name or 'model'!r} has a hook or a forward of your own, and a store cannot tell "
            "what that does to the values. Remove it, or run without a store."
        )


def _home(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def _is_installed(module: str) -> bool:
    """Quantisation libraries, for one, bring layers of their own."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.startswith((*_LIBRARIES, "torch.", "peft.")) or file.startswith(tuple(site.getsitepackages()))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)


def _source(model: Model, stamps: set[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(_encoded([sorted(stamps), str(model.dtype), transformers.__version__]))


def _encoded(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
