"""Whether a model computes the same when sequences share a row. On some architectures that is silently wrong."""

import inspect
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from layerprobe.hooks.forward import attention_kinds
from layerprobe.hooks.model import Model
from layerprobe.hooks.sites import Tap

log = logging.getLogger(__name__)

# Relative error of a token's state, a few blocks in. Rounding stays below it; a wrong layout is far above.
_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.03}
_FLOAT32_TOLERANCE = 5e-5


def may_pack(model: Model) -> bool:
    """Packing needs tokens to meet only in causal attention, at the positions in ``position_ids``."""
    return (
        "position_ids" in inspect.signature(model.module.base_model.forward).parameters
        and set(attention_kinds(model)) <= {"full_attention", "sliding_attention"}
        and all(getattr(part, "is_causal", True) for part in model.blocks[0].modules())
        and not getattr(model.config, "alibi", False)
        and "local" not in getattr(model.config, "attention_layers", ())  # GPT-Neo's window counts columns
        and not getattr(model.module, "_is_stateful", False)
    )


def may_skip_blocks(model: Model) -> bool:
    """Gemma's later layers may take their keys and values from earlier ones."""
    return not getattr(model.config, "num_kv_shared_layers", 0)


def rope_switch(model: Model) -> float:
    """Past this length LongRoPE changes the frequencies for a whole batch, shared prefixes included."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def checked_tap(model: Model) -> Tap:
    """A few blocks in, and past one block of each kind."""
    kinds = attention_kinds(model)
    return Tap(model.blocks[max(min(2, model.n_layers - 1), *map(kinds.index, kinds))])


def passed_checks(model: Model) -> dict[tuple[str, bool], tuple[int, ...]]:
    """The hardest rows that have agreed, with the model set up as it is now."""
    return model.vetted.setdefault(repr((model.dtype, model.config._attn_implementation, vars(model.config))), {})


def agrees(model: Model, states: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    """``states`` gives the same tokens' states twice: sharing a row, and alone."""
    try:
        together, alone = states()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as refusal:
        log.debug("Not packing: the model refused (%s).", refusal)
        return False
    error = float(((together - alone).norm(dim=1) / alone.norm(dim=1).clamp_min(1e-30)).nan_to_num(1).max())
    log.debug("Packed and unpacked states differ by %.1e.", error)
    return error <= _TOLERANCE.get(model.dtype, _FLOAT32_TOLERANCE)
