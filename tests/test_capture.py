"""Captured values against one text at a time through plain Hugging Face, and against transformer-lens."""

import copy
import random

import numpy as np
import pytest
import tiny
import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module

import layerprobe as lp
from layerprobe import kernels
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import find_taps

POOLS = {
    "last": lambda states: states[:, -1],
    "first": lambda states: states[:, 0],
    "mean": lambda states: states.mean(1),
    1: lambda states: states[:, 1],
    -2: lambda states: states[:, -2],
}
UNPACKABLE = {"bert", "bloom", "mamba", "mpt", "gpt_neo"}


def runner_for(model, ids, **options):
    return Runner(model, ids, [Read(row, len(one) - 1, len(one)) for row, one in enumerate(ids)], **options)


def encoded(model, texts):
    return [np.array(ids) for ids in model.tokenizer(texts).input_ids]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_values_match_one_text_at_a_time(family, texts):
    model = tiny.model(family)
    states = [tiny.states_alone(model, ids) for ids in encoded(model, texts)]
    assert min(state.shape[1] for state in states[:24]) > tiny.WINDOW
    chance = random.Random(0)
    for position, pool in POOLS.items():
        order = chance.sample(range(len(texts)), len(texts))
        model.batch_tokens, model.tokenizer.padding_side = chance.choice([40, 1024]), chance.choice(["left", "right"])
        found = lp.capture(model, [texts[row] for row in order], position=position).tensor()
        assert tiny.relative_error(found, torch.stack([pool(states[row]) for row in order], dim=1)) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_prefixes_are_shared_just_where_that_is_exact(family, texts):
    model = tiny.model(family)
    batches = runner_for(model, encoded(model, texts)).batches
    assert any(batch.branches for batch in batches) == (family not in UNPACKABLE)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_long_shared_prefix_runs_once(family, texts):
    model, shots = tiny.model(family), [" ".join(texts[:5]), " ".join(texts[5:9])]
    model.batch_tokens = 128
    prompts = [f"{shot} {text}" for shot in shots for text in texts[:14]] + shots
    stems = sum(batch.is_stem for batch in runner_for(model, encoded(model, prompts)).batches)
    assert stems == (0 if family in UNPACKABLE else 2)
    for position in ("last", "mean"):
        found = lp.capture(model, prompts, position=position).tensor()
        assert tiny.relative_error(found, tiny.expected(model, prompts, POOLS[position])) < 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_tokens_with_any_reads(seed):
    chance = np.random.default_rng(seed)
    model = tiny.model(["llama", "mistral", "gemma3_text"][seed % 3])
    model.batch_tokens = int(chance.choice([16, 64, 1024]))
    ids = [chance.integers(2, 6, 40)]
    for _ in range(25):
        parent = ids[chance.integers(len(ids))]
        tail = chance.integers(2, 6, chance.integers(20))
        ids.append(np.concatenate([parent[: chance.integers(1, len(parent) + 1)], tail]))
    reads = [
        Read(row, *np.sort(chance.choice(len(ids[row]) + 1, 2, replace=False))) for row in chance.integers(26, size=40)
    ]
    owners = list(chance.integers(2, size=len(ids))) if seed % 2 else None
    runner, taps = Runner(model, ids, reads, owners), find_taps(model, "resid_post", [3])
    wanted = torch.stack([tiny.states_alone(model, ids[row])[3, start:stop].mean(0) for row, start, stop in reads])
    for layer in (0, 1, 3, 2):
        assert tiny.relative_error(runner.run(taps, resume_at=layer)[0], wanted) < 1e-4


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "original_max_position_embeddings": 14,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
        },
    ],
)
def test_rope_that_depends_on_the_length(rope, texts):
    model = tiny.model(rope_parameters={"rope_theta": 10000.0, **rope})
    assert tiny.relative_error(lp.capture(model, texts).tensor(), tiny.expected(model, texts)) < 1e-4


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_neox", "qwen3", "gemma3_text", "mistral", "granitemoe", "bert", "bloom", "mamba"]
)
def test_every_site_matches_transformer_lens(family, texts):
    model, texts = tiny.model(family), texts[:4]
    twin = copy.deepcopy(model.module)
    bridge = build_bridge_from_module(twin, type(twin).__name__, hf_config=twin.config)
    caches = [bridge.run_with_cache(torch.tensor(ids)[None])[1] for ids in encoded(model, texts)]
    names = {site: f"hook_{site}" for site in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")}
    names["z"] = "attn.hook_z"
    known = [site for site, name in names.items() if f"blocks.0.{name}" in caches[0]]
    assert len(known) == {"mamba": 2, "gpt_neox": 5}.get(family, 6)

    acts = lp.capture(model, texts, site=known)
    for site in known:
        wanted = [[cache[f"blocks.{layer}.{names[site]}"][0, -1] for cache in caches] for layer in range(tiny.LAYERS)]
        assert tiny.relative_error(acts[site].tensor(), torch.stack(list(map(torch.stack, wanted)))) < 1e-4, site
    for site in names.keys() - known:
        with pytest.raises(lp.InputError, match="has no site"):
            lp.capture(model, texts, site=site)


def test_the_last_layer_is_raw_and_the_normed_state_has_its_own_name(llama, texts):
    acts = lp.capture(llama, texts[:1], site=["resid_post", "ln_final"], layers=-1)
    output = llama.module(**llama.tokenizer(texts[:1], return_tensors="pt"), output_hidden_states=True)
    normed = output.hidden_states[-1][None, :, -1].detach()
    assert tiny.relative_error(acts["ln_final"].tensor(), normed) < 1e-4
    assert tiny.relative_error(acts["resid_post"].tensor(), normed) > 0.1


def test_nothing_runs_past_the_last_layer_asked_for(llama, texts):
    called = []
    for part in (llama.blocks[3], llama.module.lm_head):
        part.register_forward_hook(lambda part, *_: called.append(part))
    assert lp.capture(llama, texts, layers=[0, 2]).layers == (0, 2)
    assert not called


def test_the_model_comes_back_as_it_was_after_an_error(texts):
    model = tiny.model("granitemoe")
    module, ids = model.module.train(), torch.tensor([[0, 5, 6]])
    before, experts, failing = module(ids).logits, module.config._experts_implementation, [True]

    def theirs(*_):
        if failing:
            raise KeyboardInterrupt

    model.blocks[1].register_forward_hook(theirs)
    with pytest.raises(KeyboardInterrupt):
        lp.capture(model, texts)
    failing.clear()
    hooks = [hook for part in module.modules() for hook in (part._forward_hooks | part._forward_pre_hooks).values()]
    assert [hook for hook in hooks if not hook.__module__.startswith("transformers")] == [theirs]
    assert all(part.training for part in module.modules())
    assert module.config._experts_implementation == experts
    assert torch.equal(module(ids).logits, before)


def test_dropout_is_off_in_a_model_that_is_training(texts):
    model = tiny.model("gpt2", resid_pdrop=0.5)
    wanted = tiny.expected(model, texts)
    model.module.train()
    assert tiny.relative_error(lp.capture(model, texts).tensor(), wanted) < 1e-4


def test_batches_shrink_when_memory_runs_out(llama, texts):
    wanted, room = tiny.expected(llama, texts), [150]

    def scarce(_, args):
        if args[0].numel() > room[0]:
            raise torch.OutOfMemoryError

    llama.module.get_input_embeddings().register_forward_pre_hook(scarce)
    assert tiny.relative_error(lp.capture(llama, texts).tensor(), wanted) < 1e-4
    assert llama.batch_tokens < 1024
    room[0] = 20
    with pytest.raises(lp.InputError, match=f"out of memory on a single text, in row {len(texts) - 1}"):
        lp.capture(llama, texts)


def test_overflow_names_the_layer_and_row():
    model = tiny.model()
    model.module.half()
    with torch.no_grad():
        model.module.get_input_embeddings().weight[model.tokenizer("Q").input_ids[-1]] = 70000 / 1.1
        model.blocks[0].mlp.down_proj.weight *= 1e4
    with pytest.raises(lp.InputError, match=r"Non-finite resid_post at layer \d in row 1\..*bfloat16"):
        lp.capture(model, ["a", "Q"])


def test_half_precision_is_pooled_in_float32(texts):
    model = tiny.model()
    wanted = tiny.expected(model, texts, POOLS["mean"])
    model.module.bfloat16()
    found = lp.capture(model, texts, position="mean").tensor()
    assert found.dtype == torch.float32
    assert tiny.relative_error(found, wanted) < 0.05


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_other_linear_kernel_gives_the_same_values(family, texts, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    calls, onednn = [], kernels._onednn
    monkeypatch.setattr(kernels, "_SMALL", 0)
    for home in ("layerprobe.kernels", "layerprobe.hooks.forward"):
        monkeypatch.setattr(f"{home}.onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "_onednn", lambda *args: calls.append(1) or onednn(*args))
    model = tiny.model(family)
    assert tiny.relative_error(lp.capture(model, texts).tensor(), tiny.expected(model, texts)) < 1e-4
    assert calls


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models(name, texts):
    model = lp.load_model(name, device="cpu")
    assert tiny.relative_error(lp.capture(model, texts[:10]).tensor(), tiny.expected(model, texts[:10])) < 1e-4


def test_the_transposed_product_gives_the_same_values(texts, monkeypatch):
    model, calls, product = tiny.model("gpt_neox"), [], kernels._transposed  # its layers have biases
    for name, value in {"_SMALL": 0, "_LARGE": 0, "onednn_is_faster": lambda: False}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(kernels, "_transposed", lambda *args: calls.append(1) or product(*args))
    assert tiny.relative_error(lp.capture(model, texts[:3]).tensor(), tiny.expected(model, texts[:3])) < 1e-4
    assert calls


@pytest.mark.parametrize("after_an_easy_job", [False, True])
def test_the_check_finds_a_window_that_counts_columns(after_an_easy_job, monkeypatch):
    monkeypatch.setattr("layerprobe.hooks.runner.may_pack", lambda model: True)  # as if it were an unknown family
    model, chance = tiny.model("gpt_neo", window_size=64), np.random.default_rng(0)
    pairs = [np.array([first] * 4 + [last]) for first in range(10, 50) for last in (3, 4)]  # a wide row of small trees
    rooted = [np.array([2, 2, 2, *chance.integers(3, 500, 5)]) for _ in range(25)] + [np.arange(400, 412)]
    if after_an_easy_job:
        assert any(batch.branches for batch in runner_for(model, pairs).batches)
    (found,) = runner_for(model, rooted).run(find_taps(model, "resid_post", [3]))
    assert tiny.relative_error(found, torch.stack([tiny.states_alone(model, own)[3, -1] for own in rooted])) < 1e-4


def test_a_check_is_not_repeated_until_the_config_changes(texts, passes):
    model = tiny.model("mistral", sliding_window=None)

    def is_checked():
        passes.clear()
        return runner_for(model, encoded(model, texts)).batches and bool(passes)

    assert is_checked() and not is_checked()
    model.config.sliding_window = tiny.WINDOW
    assert is_checked()
