"""Edits against the same edits in transformer-lens, and against what they must leave unchanged."""

import copy
import random

import numpy as np
import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import layerprobe as lp

ATTENDING = [family for family in tiny.FAMILIES if family != "mamba"]
SHOTS = "The city of Lima is in Peru. The city of Oslo is in Norway. "
DIRECTION = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))


def bridged(model):
    twin = copy.deepcopy(model.module)
    twin.set_attn_implementation("eager")
    return build_bridge_from_module(twin, type(twin).__name__, hf_config=twin.config)


def tokens_in(model, text, span):
    offsets = model.tokenizer(text, return_offsets_mapping=True).offset_mapping
    return [token for token, (a, b) in enumerate(offsets) if max(a, span[0]) < min(b, span[1])]


def last_states(bridge, ids, hooks):
    """[layer, d_model], and the last token's logits."""
    states = []
    reads = [(f"blocks.{n}.hook_resid_post", lambda own, hook: states.append(own[0, -1].clone())) for n in range(4)]
    with torch.no_grad():
        logits = bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=[*hooks, *reads])
    return torch.stack(states), logits[0, -1]


def blocking(sources, targets, layers, heads=range(4), zero_pattern=False):
    def block(scores, hook):
        for target in range(scores.shape[-2]):
            if target in targets if targets is not None else target not in sources:
                for head in heads:
                    scores[0, head, target, [own for own in sources if own != target]] = 0 if zero_pattern else -1e30
        return scores

    return [(f"blocks.{n}.attn.hook_{'pattern' if zero_pattern else 'attn_scores'}", block) for n in layers]


def changing(name, layers, tokens, change):
    def hook(states, hook):
        states = states.clone()
        states[0, tokens] = change(states[0, tokens], hook.layer())
        return states

    return [(f"blocks.{n}.{name}", hook) for n in layers]


def random_spans(texts, seed):
    chance = random.Random(seed)
    return [tuple(sorted(chance.sample(range(len(text) + 1), 2))) for text in texts]


@pytest.mark.parametrize("family", ATTENDING)
@pytest.mark.parametrize("attention", ["default", "eager"])
def test_a_span_masked_in_all_layers_moves_nothing_after_it(family, attention):
    model = tiny.model(family)
    if attention == "eager":
        model.module.set_attn_implementation("eager")
    model.batch_tokens = 96  # so that the shots become a stem
    texts = [f"{SHOTS}The {word} of {rest}" for rest in lp.cities().texts[:8] for word in ("#%", "&!")]
    span = len(SHOTS) + 3, len(SHOTS) + 6
    assert len({len(tokens_in(model, text, span)) for text in texts}) == 1
    clean, masked = (lp.capture(model, texts, position=-2, edits=own).tensor() for own in ([], lp.Knockout(span)))
    assert (
        tiny.relative_error(masked[:, ::2], masked[:, 1::2])
        < 1e-5
        < 1e-3
        < tiny.relative_error(clean[:, ::2], clean[:, 1::2])
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "bloom"])
def test_an_empty_edit_changes_nothing(family, texts):
    model, nowhere = tiny.model(family), [[] for _ in texts]
    edits = [lp.Knockout((0, 0)), lp.Knockout(nowhere, zero_pattern=True), lp.Ablate("mean", at=nowhere)]
    edits += [lp.AddDirection(DIRECTION, 0), lp.Patch(texts[::-1], at=nowhere), lp.Patch(texts, layers=[0, 2])]
    for edit in edits:
        assert tiny.relative_error(lp.capture(model, texts, edits=edit).tensor(), tiny.expected(model, texts)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe", "mamba"])
def test_patching_a_whole_layer_gives_the_donors_logits(family):
    model, prompts, donors = tiny.model(family), ["#%&! is in", "#%!! is in"], ["!&%# is in", "%%%% is in"]
    options = ["the", "China", "India"]
    assert all(len(model.tokenizer(f" {option}").input_ids) == 2 for option in options)
    clean, wanted = (lp.score_options(model, own, options) for own in (prompts, donors))
    assert np.abs(clean - wanted).max() > 1e-3
    np.testing.assert_allclose(
        lp.score_options(model, prompts, options, edits=lp.Patch(donors, layers=1)), wanted, atol=1e-4
    )
    np.testing.assert_allclose(lp.score_by_layer(model, prompts, options, lp.Patch(donors)), [wanted] * 4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("seed", range(4))
def test_knockout_matches_transformer_lens(family, seed, texts):
    model, texts = tiny.model(family), [SHOTS * (seed > 1) + text for text in texts[:12] * 2]
    model.batch_tokens, bridge = 96, bridged(model)
    sources = [(4, 16)] * len(texts) if seed == 3 else random_spans(texts, seed)
    targets = [(10, len(text)) for text in texts] if seed % 2 else None
    options = {"layers": [[0, 1, 2, 3], [1, 2]][seed % 2], "heads": [range(4), [0, 3]][seed // 2]}
    for zero in (False, True):
        found = lp.capture(model, texts, edits=lp.Knockout(sources, targets, **options, zero_pattern=zero)).tensor()
        for row, text in enumerate(texts):
            hidden, seeing = tokens_in(model, text, sources[row]), targets and tokens_in(model, text, targets[row])
            hooks = blocking(hidden, seeing, **options, zero_pattern=zero)
            wanted, _ = last_states(bridge, model.tokenizer(text).input_ids, hooks)
            assert tiny.relative_error(found[:, row], wanted) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe"])
@pytest.mark.parametrize("site", ["resid_pre", "resid_post", "attn_out", "mlp_out", "z"])
def test_state_edits_match_transformer_lens(family, site, texts):
    model, texts, donors = tiny.model(family), texts[:6] * 2, texts[6:18]
    bridge, name, spans = bridged(model), "attn.hook_z" if site == "z" else f"hook_{site}", random_spans(texts, 0)
    ids, where = model.tokenizer(texts).input_ids, [tokens_in(model, *pair) for pair in zip(texts, spans, strict=True)]
    clean, theirs = (
        [bridge.run_with_cache(torch.tensor([own]))[1] for own in model.tokenizer(some).input_ids]
        for some in (texts, donors)
    )
    shape, unit = (4, 8) if site == "z" else (32,), DIRECTION / DIRECTION.norm()

    def mean(layer):
        return torch.cat([own[f"blocks.{layer}.{name}"][0, at] for own, at in zip(clean, where, strict=True)]).mean(0)

    def projected(states):
        return states - (states.flatten(1) @ unit).outer(unit).view_as(states)

    common = {"site": site, "layers": [1, 2]}
    pairs = {
        lp.Ablate(at=spans, **common): lambda row: (where[row], lambda states, n: 0 * states),
        lp.Ablate("mean", at=spans, **common): lambda row: (where[row], lambda states, n: mean(n)),
        lp.AddDirection(DIRECTION, 2, **common): lambda row: (slice(None), lambda x, n: x + 2 * DIRECTION.view(shape)),
        lp.ProjectOut(DIRECTION, at=spans, **common): lambda row: (where[row], lambda x, n: projected(x)),
        lp.Patch(donors, at="last", **common): lambda row: (
            [-1],
            lambda x, n: theirs[row][f"blocks.{n}.{name}"][0, -1],
        ),
    }
    if site == "z":
        keep = torch.tensor([[1], [0], [1], [1]])
        pairs[lp.Ablate(heads=1, **common)] = lambda row: (slice(None), lambda states, n: states * keep)
    for edit, same in pairs.items():
        found = lp.capture(model, texts, edits=edit, layers=3).tensor()[0]
        wanted = [last_states(bridge, own, changing(name, [1, 2], *same(row)))[0][3] for row, own in enumerate(ids)]
        assert tiny.relative_error(found, torch.stack(wanted)) < 1e-4, edit


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "granitemoe", "bloom"])
def test_an_edit_of_resid_mid_reaches_the_skip_connection(family, texts):
    model, sites = tiny.model(family), ["resid_mid", "mlp_out", "resid_post"]
    acts = lp.capture(model, texts, site=sites, layers=1, edits=lp.AddDirection(DIRECTION, site="resid_mid", layers=1))
    middle, added, after = (acts[site].tensor() for site in sites)
    assert tiny.relative_error(middle, lp.capture(model, texts, site="resid_mid", layers=1).tensor() + DIRECTION) < 1e-4
    assert tiny.relative_error(after, middle + added) < 1e-4


def composed(model, prompts, row):
    """Three edits for us, and the same on one prompt for transformer-lens."""
    spans, donors = random_spans(prompts, 1), prompts[::-1]
    edits = [
        lp.Knockout(spans, layers=[0, 2]),
        lp.Patch(donors, at="last", layers=1),
        lp.AddDirection(DIRECTION, 0.3, layers=2),
    ]
    state = tiny.states_alone(model, model.tokenizer(donors[row]).input_ids)[1, -1]
    last = len(model.tokenizer(prompts[row]).input_ids) - 1
    hooks = blocking(tokens_in(model, prompts[row], spans[row]), None, [0, 2])
    hooks += changing("hook_resid_post", [1], [last], lambda states, n: state)
    return edits, hooks + changing("hook_resid_post", [2], slice(None), lambda states, n: states + 0.3 * DIRECTION)


@pytest.mark.parametrize(("family", "cached"), [("llama", True), ("mistral", True), ("llama", False)])
def test_generation_and_options_under_several_edits(family, cached, texts, monkeypatch):
    if not cached:
        monkeypatch.setattr("layerprobe.hooks.decoding._may_cache", lambda *args: False)
    model, prompts, option = tiny.model(family), [SHOTS + text for text in texts[:11]], "Peru or Norway"
    model.batch_tokens, bridge, edits = 96, bridged(model), composed(model, prompts, 0)[0]
    said, scores = lp.generate(model, prompts, 5, edits=edits), lp.score_options(model, prompts, [option], edits=edits)
    assert [own.text for (own,) in said] != [own.text for (own,) in lp.generate(model, prompts, 5)]
    for row, prompt in enumerate(prompts):
        hooks, ids = composed(model, prompts, row)[1], model.tokenizer(prompt).input_ids
        tokens = said[row][0].tokens.tolist()
        assert tokens == [int(last_states(bridge, ids + tokens[:n], hooks)[1].argmax()) for n in range(len(tokens))]
        whole = model.tokenizer(f"{prompt} {option}").input_ids
        logs = [last_states(bridge, whole[:n], hooks)[1].log_softmax(0)[whole[n]] for n in range(len(ids), len(whole))]
        assert scores[row, 0] == pytest.approx(float(sum(logs)), abs=1e-3)


def test_by_layer_equals_a_full_pass_for_each(llama, texts, tmp_path):
    prompts, options, spans = [SHOTS + text for text in texts[:12]], ["yes", "not at all"], (64, 70)
    llama.batch_tokens = 96
    for make in (
        lambda layers: lp.Knockout(spans, layers=layers),
        lambda layers: lp.Patch(prompts[::-1], at="last", layers=layers, site="attn_out"),
        lambda layers: lp.Ablate("mean", at=spans, layers=layers, site="resid_pre"),
    ):
        wanted = [lp.score_options(llama, prompts, options, edits=make(layer), store=tmp_path) for layer in (1, 2, 3)]
        found = lp.score_by_layer(llama, prompts, options, make([3, 1, 2]), store=tmp_path)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        assert np.abs(found[0] - found[1]).max() > 1e-3


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"bert", "mamba"}))
@pytest.mark.parametrize("prefix", ["", SHOTS], ids=["plain", "with a stem"])
def test_skipping_the_tokens_before_an_edit_changes_nothing(family, prefix, texts):
    model, options = tiny.model(family), ["yes", "not at all"]
    model.batch_tokens, prompts = 96, [f"{prefix}{row} {text}" for row, text in enumerate(texts[:8])]
    late = [[(len(text) - 12, len(text) - 9)] * (row != 3) for row, text in enumerate(prompts)]
    for make in (
        lambda layers: [lp.Knockout(late, layers=layers)],
        lambda layers: [lp.Patch(prompts[::-1], at="last", layers=layers)],
        lambda layers: [lp.Ablate(at=(len(prefix) // 2, len(prefix) // 2 + 5), layers=layers, site="resid_pre")],
        lambda layers: [lp.Knockout(late, "last", layers=layers), lp.Ablate(at="last", layers=layers)],
    ):
        wanted = [lp.score_options(model, prompts, options, edits=make(layer)) for layer in range(tiny.LAYERS)]
        np.testing.assert_allclose(lp.score_by_layer(model, prompts, options, make(None)), wanted, atol=2e-4)


def test_a_sweep_at_the_last_token_reruns_no_other(llama, texts, passes):
    lp.score_by_layer(llama, texts[:24], ["in"], lp.Ablate(at="last"))
    assert all(24 <= ids.numel() < 48 for ids in passes[-tiny.LAYERS :])


def test_spans_are_characters_of_the_text_within_a_template_or_chat(llama):
    texts, options = ["user #% is in", "user &! is in"], {"template": "user: {text}?", "chat": True}
    states = lp.capture(llama, texts, **options, edits=lp.Knockout((4, 7))).tensor()
    assert tiny.relative_error(states[:, 0], states[:, 1]) < 1e-5
    scores = lp.score_options(llama, texts, ["a"], chat=True, edits=lp.Knockout([[(4, 6), (6, 7)]] * 2))
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_donors_get_the_chat_template_too(llama, texts):
    chats, same = [[{"role": "user", "content": text}] for text in texts[:2]], lp.Patch(texts[:2], at="last")
    wanted = lp.score_options(llama, chats, ["a"])
    np.testing.assert_allclose(lp.score_options(llama, texts[:2], ["a"], chat=True, edits=same), wanted, atol=1e-5)
    assert tiny.relative_error(*(lp.capture(llama, chats, edits=own).tensor() for own in (same, []))) < 1e-5


def test_an_edit_keeps_its_own_copy_of_what_it_is_given(llama, texts):
    direction, spans = DIRECTION.numpy().copy(), [(4, 8), (0, 3)]
    wanted = lp.capture(llama, texts[:2], edits=[lp.Knockout(spans, layers=[0, 1]), lp.AddDirection(DIRECTION)])
    forms = iter(spans), [iter([own]) for own in spans], torch.tensor(spans)
    edits = [[lp.Knockout(own, layers=iter([0, 1])), lp.AddDirection(direction)] for own in forms]
    direction *= 2
    for own in edits * 2:
        assert torch.equal(lp.capture(llama, texts[:2], edits=own).tensor(), wanted.tensor())


@pytest.mark.parametrize("zero_pattern", [False, True])
def test_some_heads_of_a_lone_sequence_while_generating(llama, texts, zero_pattern):
    edit = lp.Knockout((4, 17), heads=1, zero_pattern=zero_pattern)
    (alone,), (among, *_) = (lp.generate(llama, own, 4, edits=edit)[0] for own in (texts[:1], texts[:9]))
    assert alone.log_probability == pytest.approx(among.log_probability, abs=1e-5)


def test_knockout_reaches_attention_that_lies_deep_in_a_block():
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    model, texts = lp.load_model(transformers.T5EncoderModel(config), tokenizer=tiny.tokenizer()), ["a#%b", "a&!b"]
    clean, masked = (lp.capture(model, texts, edits=own).tensor() for own in ([], lp.Knockout((1, 3))))
    assert tiny.relative_error(*masked.unbind(1)) < 1e-5 < 1e-3 < tiny.relative_error(*clean.unbind(1))


def test_tokens_that_are_edited_alike_are_shared(llama, texts, passes):
    prompts = [SHOTS + text for text in texts[:24]]
    lp.capture(llama, prompts)
    clean = sum(ids.numel() for ids in passes)
    passes.clear()
    lp.capture(
        llama, prompts, edits=[lp.Knockout([(len(text) - 9, len(text)) for text in prompts]), lp.ProjectOut(DIRECTION)]
    )
    assert sum(ids.numel() for ids in passes) < 1.3 * clean


def test_the_store_tells_every_edit_apart(llama, texts, tmp_path, passes):
    texts, span = texts[:6], (4, 11)
    edits = [
        [],
        [lp.Knockout(span)],
        [lp.Knockout((0, 3))],
        [lp.Knockout(span, "last")],
        [lp.Knockout(span, layers=0)],
        [lp.Knockout(span, heads=0)],
        [lp.Knockout(span, zero_pattern=True)],
        [lp.Patch(texts[::-1], at="last")],
        [lp.Patch(texts[::-1], at="last", donor_at=(0, 1))],
        [lp.Patch("Hi", at="last")],
        [lp.Ablate(at=span, layers=0)],
        [lp.Ablate(at=span, layers=0, site="mlp_out")],
        [lp.Ablate("mean", at=span, layers=0)],
        [lp.AddDirection(DIRECTION)],
        [lp.AddDirection(DIRECTION, 2)],
        [lp.AddDirection(DIRECTION.flip(0))],
        [lp.AddDirection(DIRECTION), lp.ProjectOut(DIRECTION)],
        [lp.ProjectOut(DIRECTION), lp.AddDirection(DIRECTION)],
    ]
    jobs = (
        lambda **options: lp.capture(llama, texts, **options).tensor().numpy(),
        lambda **options: lp.score_options(llama, texts, ["a b"], **options),
        lambda **options: [own.log_probability for (own,) in lp.generate(llama, texts, 2, **options)],
    )
    for job in jobs:
        wanted = [job(edits=own) for own in edits]
        np.testing.assert_allclose([job(edits=own, store=tmp_path) for own in edits], wanted, atol=1e-4)
        passes.clear()
        np.testing.assert_allclose([job(edits=own, store=tmp_path) for own in edits], wanted, atol=1e-4)
        assert not passes
    mean = lp.Ablate("mean", at="last")  # of other texts, so no row can be reused
    lp.capture(llama, texts, edits=mean, store=tmp_path)
    found, wanted = (lp.capture(llama, texts[:2], edits=mean, store=store).tensor() for store in (tmp_path, None))
    assert tiny.relative_error(found, wanted) < 1e-5


def test_a_model_that_cannot_honour_a_knockout_raises_and_is_left_as_it_was(texts):
    mamba, llama = tiny.model("mamba"), tiny.model()
    transformers.AttentionInterface.register(
        "opaque", lambda module, query, *args, **kwargs: (query.transpose(1, 2), None)
    )
    llama.module.config._attn_implementation = "opaque"
    for model, site, cause in ((mamba, "resid_post", "through a state"), (llama, "attn_out", "1 of .* no attention")):
        with pytest.raises(lp.InputError, match=cause):
            lp.capture(model, texts, site=site, layers=1, edits=lp.Knockout((0, 1), layers=1))
        assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.module.modules())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lp.Knockout((3, 99)), "span matches no token in rows 0, 1"),
        (lp.Knockout((5, 2)), "span matches no token"),
        (lp.Knockout([(0, 1)] * 3), "for each of the 2 texts"),
        (lp.Knockout("Paris"), "Cannot read the spans"),
        (lp.Knockout((0, 1), layers=9), "has 4"),
        (lp.Knockout((0, 1), heads=[4]), "from 0 to 3"),
        (lp.Ablate(heads=0), "Only the site z has heads"),
        (lp.Ablate(site="residual"), "Unknown site"),
        (lp.Patch(["a"]), "1 donors for 2 texts"),
        (lp.Patch(["a", "Hi there"]), "another number of tokens than are patched in row 0"),
        (lp.AddDirection([1.0, 2.0]), "Give 32 finite"),
        (lp.ProjectOut(np.zeros(32)), "not all may be zero"),
        (lp.AddDirection(DIRECTION, float("nan")), "Cannot use this direction"),
        (lp.AddDirection(lp.LogisticProbe()), "Cannot use this direction"),
        (lp.Knockout({0: (0, 1), 1: (0, 1)}), "Cannot read the spans"),
        (lp.Ablate(site=["z", "mlp_out"]), "Unknown site"),
        (lp.Ablate("median"), "Cannot ablate"),
        (lp.Patch(None), "Empty or missing text"),
        ("knockout", "Give edits as a list"),
    ],
)
def test_bad_edits_are_refused_before_the_model_loads(edit, message, llama_folder):
    model = lp.load_model(llama_folder, lazy=True)
    with pytest.raises(lp.InputError, match=message):
        lp.capture(model, ["The city of Paris", "Hi there"], edits=edit)
    assert not model.loaded


def test_a_sweep_on_blocks_that_also_return_their_attention(texts, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "gptj", tiny.FAMILIES["gpt2"] | {"rotary_dim": 4})
    job = tiny.model("gptj"), texts[:8], ["in"]
    wanted = [lp.score_options(*job, edits=lp.Ablate(at="last", layers=layer)) for layer in range(tiny.LAYERS)]
    np.testing.assert_allclose(lp.score_by_layer(*job, lp.Ablate(at="last")), wanted, atol=1e-4)
