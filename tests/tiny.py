"""Tiny random models of many families, one tokenizer for them all, and the plain way to read their states."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import layerprobe as lp

VOCABULARY, WIDTH, LAYERS, WINDOW = 512, 32, 4, 6
CHAT = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = _SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 512}
_MIXED = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MOE = _DECODER | {"num_experts_per_tok": 2}
_GRANITE = {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
FAMILIES = {
    "llama": _DECODER,
    "gpt2": {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": 512},
    "gpt_neox": _SIZES,
    "qwen3": _DECODER | {"head_dim": 8},
    "gemma2": _DECODER | _MIXED | {"final_logit_softcapping": 2.0},
    "gemma3_text": _DECODER | _MIXED,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "bert": _SIZES,
    "bloom": {"hidden_size": WIDTH, "n_layer": LAYERS, "n_head": 4},
    "mamba": {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "state_size": 4},
    "mpt": {"d_model": WIDTH, "n_layers": LAYERS, "n_heads": 4},
    "gpt_neo": {
        "hidden_size": WIDTH,
        "num_layers": LAYERS,
        "num_heads": 4,
        "window_size": WINDOW,
        "attention_types": [[["global", "local"], 2]],
    },
    "granitemoe": _MOE | _GRANITE | {"num_local_experts": 8},
    "mixtral": _MOE | {"num_local_experts": 8},
    "olmoe": _MOE | {"num_experts": 8},
    "qwen3_moe": _MOE | {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "gpt_oss": _MOE | _MIXED | {"num_local_experts": 8},
    "deepseek_v3": _MOE | _DEEPSEEK,
}


@cache
def _trained():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(lp.cities().texts, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return core.to_str()


def tokenizer(**options):
    """It adds a start token, and pads with its end token."""
    options = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": CHAT} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained()), **options)


def module(family="llama", seed=0, **changes):
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **special | FAMILIES[family] | changes)
    torch.manual_seed(seed)
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    built = kind.from_config(config).eval()
    with torch.no_grad():  # fresh weights are so small, and norms so plain, that a wrong mask or site barely shows
        for name, weight in [*built.named_parameters(), *built.named_buffers()]:
            if isinstance(weight, torch.nn.Parameter) or "correction_bias" in name:
                weight += 0.1 * torch.randn_like(weight)
    return built


def model(family="llama", seed=0, **changes):
    return lp.load_model(module(family, seed, **changes), tokenizer=tokenizer())


def saved(folder, family="llama", seed=0, **changes):
    module(family, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def states_alone(model, ids):
    """Each block's output for one sequence, from plain Hugging Face hooks: [layer, token, d_model]."""
    states = []
    hooks = [
        block.register_forward_hook(lambda _, args, out: states.append((out if torch.is_tensor(out) else out[0])[0]))
        for block in model.blocks
    ]
    with torch.no_grad():
        model.module(torch.tensor([list(ids)], device=model.device))
    for hook in hooks:
        hook.remove()
    return torch.stack(states).cpu()


def expected(model, texts, pool=lambda states: states[:, -1]):
    return torch.stack([pool(states_alone(model, model.tokenizer(text).input_ids)) for text in texts], dim=1)


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
