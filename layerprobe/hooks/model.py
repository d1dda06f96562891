"""A Hugging Face model with its tokenizer, however it was given."""

import copy
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from layerprobe.errors import InputError
from layerprobe.hooks.checkpoint import Checkpoint
from layerprobe.workers import checked_device, seeded

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Model:
    """What :func:`load_model` returns. ``module`` is the plain Hugging Face model, never rewritten."""

    def __init__(
        self,
        name: str,
        config: Any,
        tokenizer: Any,
        load: Callable[[], nn.Module],
        *,
        dtype: torch.dtype,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        blocks: str | None = None,
    ) -> None:
        if config.is_encoder_decoder:
            raise InputError(
                f"{name} is an encoder-decoder model, which has two stacks of layers. "
                "Pass its encoder as a module, such as transformers.T5EncoderModel."
            )
        if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"Found no tokenizer for {name}. Save one beside it, or pass tokenizer=.")
        self.name, self.tokenizer, self.checkpoint = name, tokenizer, checkpoint
        self._config, self.chosen_device = config, device  # known before the weights load
        self.n_layers: int = self.config.num_hidden_layers
        self._load, self._dtype, self._block_path = load, dtype, blocks
        # About where matrix products reach their full rate. Halved when a GPU runs out of memory.
        self.batch_tokens = 8192 if device.type != "cpu" else 4096 if self.has_experts else 1024
        self.vetted: dict[str, Any] = {}  # see hooks/vetting.py

    @cached_property
    def module(self) -> Any:
        return self._load()

    @property
    def config(self) -> Any:
        """The module's own once it is loaded, since a user may edit that."""
        return (self.module.config if self.loaded else self._config).get_text_config()

    @property
    def has_experts(self) -> bool:
        return bool(getattr(self.config, "num_experts_per_tok", None))

    @property
    def loaded(self) -> bool:
        return "module" in vars(self)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype if self.loaded else self._dtype

    @property
    def device(self) -> torch.device:
        """Where the input goes. Offloaded weights have no device, and Accelerate moves their input."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @cached_property
    def blocks(self) -> nn.ModuleList:
        """The largest list of ``n_layers`` modules; a vision tower may have as many, but is smaller."""
        lists = [
            module
            for name, module in self.module.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.n_layers and self._block_path in (None, name)
        ]
        if not lists:
            raise InputError(
                f"Found no list of {self.n_layers} blocks in {self.name}. "
                "Give its path, as in load_model(..., blocks='model.layers')."
            )
        return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))

    @cached_property
    def slow_gelus(self) -> list[nn.Module]:
        """GPT-2 spells out in eight steps the tanh form of GELU, which torch has as one."""
        return [part for part in self.module.modules() if type(part) is transformers.activations.NewGELUActivation]

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.config, "max_position_embeddings", getattr(self.config, "max_seq_len", None))
        if limit is not None and limit - self.tokenizer.model_max_length == 2:
            return limit - 2  # RoBERTa's family reserves two positions
        return limit

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a turn: the tokenizer's, and any that the model lists for generation."""
        lazy = self.checkpoint and not self.loaded
        settings = self.checkpoint.generation_config if lazy else getattr(self.module, "generation_config", None)  # type: ignore[union-attr]
        listed = getattr(settings, "eos_token_id", None)
        return sorted({self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None})

    def checked_layers(self, layers: int | Iterable[int] | None) -> tuple[int, ...]:
        """Sorted layer numbers. ``None`` is all of them, and -1 the last."""
        if layers is None:
            return tuple(range(self.n_layers))
        asked = list(layers) if isinstance(layers, Iterable) else [layers]
        if not asked or any(layer not in range(-self.n_layers, self.n_layers) for layer in asked):
            raise InputError(
                f"Asked for layers {asked}, but {self.name} has {self.n_layers}. "
                f"Give numbers from 0 to {self.n_layers - 1}."
            )
        return tuple(sorted({int(layer) % self.n_layers for layer in asked}))

    def settings(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "revision": self.checkpoint and self.checkpoint.revision,
            "dtype": str(self.dtype).removeprefix("torch."),
            "n_layers": self.n_layers,
        }

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.n_layers} layers, {self.dtype})"


def load_model(
    source: str | Path | nn.Module | Model,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    blocks: str | None = None,
    lazy: bool = False,
) -> Model:
    """Load a hub name, a model or adapter folder, a Hugging Face or PEFT module, or a TransformerBridge.

    The default is the best device present, in float32 on a CPU and the checkpoint's dtype elsewhere.
    A module is used where and as it is. ``blocks`` is the path of the block list, should it not be
    found. With ``lazy``, the weights are read when first needed, which a stored run never does.
    """
    if isinstance(source, Model | nn.Module):
        if any(option is not None for option in (device, device_map, dtype, revision)):
            raise InputError("A loaded model is used as it is. Move or cast its module yourself, with .to(...).")
        return source if isinstance(source, Model) else _from_module(source, tokenizer, blocks)

    target = checked_device(device)
    if dtype is not None and DTYPES.get(str(dtype).removeprefix("torch.")) is None:
        raise InputError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
    checkpoint = Checkpoint(str(source), revision, trust_remote_code)
    default = checkpoint.config.dtype if target.type != "cpu" else None
    precision = DTYPES[str(dtype or default or "float32").removeprefix("torch.")]
    model = Model(
        str(source),
        checkpoint.config,
        tokenizer or checkpoint.tokenizer(),
        lambda: _unwrapped(checkpoint.load(precision, device_map or {"": target})),
        dtype=precision,
        device=target,
        checkpoint=checkpoint,
        blocks=blocks,
    )
    if not lazy:
        _ = model.blocks
    return model


def untrained(model: Model | str, seed: int = 0) -> Model:
    """The same architecture and tokenizer, with fresh random weights. No trained ones are read."""
    model = load_model(model, lazy=True)
    config, dtype, device = copy.deepcopy(model.config), model.dtype, model.chosen_device

    def build() -> nn.Module:
        with seeded(seed):  # on the CPU, so that the weights are the same on every device
            return transformers.AutoModel.from_config(config, dtype=dtype).to(device).eval()

    return Model(f"{model.name} (random weights)", config, model.tokenizer, build, dtype=dtype, device=device)


def _from_module(source: nn.Module, tokenizer: Any, blocks: str | None) -> Model:
    module = _unwrapped(source)
    name = module.config.name_or_path
    if tokenizer is None and name:  # not a bridge's own: that one adds a start token the model's does not
        tokenizer = Checkpoint(name, None, trust_remote_code=False).tokenizer()
    name = name or type(module).__name__
    model = Model(
        name,
        module.config,
        tokenizer,
        lambda: module,
        dtype=module.dtype,
        device=module.device,
        blocks=blocks,
    )
    _ = model.blocks
    return model


def _unwrapped(source: nn.Module) -> Any:
    """The Hugging Face model inside a bridge, a PEFT model, or a compiled or parallel wrapper."""
    adapters = getattr(source, "peft_config", {}).values()
    if any(adapter.is_prompt_learning for adapter in adapters):
        raise InputError("Prompt-tuning adapters add tokens of their own, and are not supported. Use LoRA.")
    for module in getattr(source, "original_model", source).modules():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise InputError(f"{type(source).__name__} holds no Hugging Face model. Pass one, or its name.")
