"""From states after the final norm to log-probabilities, through the model's own head."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.hooks.forward import fastest, inference, replaced
from layerprobe.hooks.model import Model

_READS_AT_ONCE = 128  # enough for a matrix product's full rate


class _Decoded:
    """Stands in for the output of any family's decoder."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def check_predicts_tokens(model: Model) -> None:
    if not model.module.can_generate() or model.module.get_output_embeddings() is None:
        raise InputError(f"{model.name} does not predict the next token. Give a causal language model with its head.")


def next_token_log_probabilities(
    model: Model, states: Float[Tensor, "read d_model"]
) -> Iterator[Float[Tensor, "some_reads vocabulary"]]:
    """A block of reads at a time. The model's own forward runs, so its logit scaling and soft cap apply."""
    for block in states.split(_READS_AT_ONCE):
        with inference(model):
            logs = log_probabilities(model, block)
        yield logs


def log_probabilities(model: Model, states: Float[Tensor, "read d_model"]) -> Float[Tensor, "read vocabulary"]:
    """All at once, and with gradients if they are on."""
    unused = [_Decoded(states.to(model.device, model.dtype)[None])]

    def decoder(*args: Any, **kwargs: Any) -> _Decoded:
        return unused.pop()

    with fastest(model), replaced([model.module.get_decoder()], decoder):
        ids = torch.zeros(1, len(states), dtype=torch.long, device=model.device)
        # The class's forward, since a Trainer in mixed precision wraps the instance's in autocast.
        logits = type(model.module).forward(model.module, input_ids=ids, use_cache=False).logits[0]
    if unused:
        raise InputError(f"{model.name} does not call its own decoder, so its head cannot be run apart. Use another.")
    return logits.float().log_softmax(-1)
