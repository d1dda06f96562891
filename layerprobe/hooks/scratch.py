"""A small transformer to train from scratch, on a vocabulary of whole words."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.tokens import Ids

UNKNOWN = "[UNK]"
D_HEAD = 16


def word_tokenizer(words: Sequence[str]) -> transformers.PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate([UNKNOWN, *words])}, UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token=UNKNOWN)


def small_gpt2(
    tokenizer: transformers.PreTrainedTokenizerFast, depth: int, width: int, length: int, device: torch.device
) -> Model:
    shape = {"n_layer": depth, "n_embd": width, "n_head": width // D_HEAD, "n_positions": length}
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.GPT2Config(vocab_size=len(tokenizer), activation_function="gelu", **shape, **plain)
    return load_model(transformers.GPT2LMHeadModel(config).to(device), tokenizer=tokenizer)


def next_token_loss(model: Model, sequences: Sequence[Ids]) -> Tensor:
    """Padding comes last, so no token attends to it, and it is left out of the loss."""
    ids = pad_sequence([torch.from_numpy(own) for own in sequences], True, -1).to(model.device, torch.long)
    states, real = model.module.base_model(ids[:, :-1].clamp_min(0), use_cache=False)[0], ids[:, 1:] >= 0
    return F.cross_entropy(model.module.lm_head(states[real]), ids[:, 1:][real])
