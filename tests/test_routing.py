"""Sampled routing against the stock model, the closed form, and a plain full pass with the same draws."""

import copy
import dataclasses
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.special import log_softmax, softmax
from sklearn.metrics import roc_auc_score
from transformer_lens.model_bridge import TransformerBridge

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.analysis.routing.passes import Pass, Passes
from layerprobe.data.samples import CITIES
from layerprobe.hooks.options import OptionScorer
from layerprobe.hooks.packing import padded
from layerprobe.hooks.rerouting import RANDOM_K, DrawExperts
from layerprobe.hooks.routers import Decision, find_routers
from layerprobe.hooks.token_noise import TokenNoise, identities
from layerprobe.probes.calibration import cross_scaled

FAMILIES = ["granitemoe", "mixtral", "olmoe", "qwen3_moe", "gpt_oss", "deepseek_v3"]
QUESTIONS = lp.city_questions(12)
QUICK = {"temperatures": [1.0], "repeats": 1, "layers": [1, 3]}


@pytest.fixture
def granite():
    return tiny.model("granitemoe")


def passes_of(model, questions=QUESTIONS, score="text"):
    return Passes(model, find_routers(model), MultipleChoice.of(model, questions, score, None, None), None, seed=0)


def alone(ids):
    return next(padded([ids], [0]).batches([ids], 10**6))


def plain_scores(passes, reroute=None):
    """One whole forward pass for each option. `reroute(question, ids)` gives the hooks of that pass."""
    scores = []
    for question, choice in enumerate(passes.task.choices):
        for option in choice.options:
            ids = np.concatenate([choice.prompt, option])
            hooks = reroute(question, ids) if reroute else []
            with torch.no_grad():
                logs = passes.model.module(torch.tensor(ids)[None].long()).logits[0].log_softmax(-1)
            scores.append(sum(logs[at - 1, ids[at]].item() for at in range(len(choice.prompt), len(ids))))
            for hook in hooks:
                hook.remove()
    return np.reshape(scores, (len(passes.task.choices), -1))


def rows(result, variant, metric):
    return result.table.query("variant == @variant and metric == @metric")


@pytest.mark.parametrize("family", FAMILIES)
def test_temperature_0_is_the_stock_model_and_others_are_not(family):
    passes = passes_of(tiny.model(family))
    layers, stock = tuple(passes.routers), plain_scores(passes)
    assert layers == ((1, 2, 3) if family == "deepseek_v3" else (0, 1, 2, 3))
    cold, warm, uniform = passes.drawn([Pass(layers, 0, 0, 0), Pass((2,), 1, 0, 0), Pass((2,), RANDOM_K, 0, 0)])[
        ..., :4
    ]
    np.testing.assert_allclose(cold, stock, atol=2e-5)
    np.testing.assert_allclose(passes.stock().scores[:, :4], stock, atol=2e-5)
    assert min(abs(warm - stock).max(), abs(uniform - stock).max()) > 1e-2
    np.testing.assert_allclose(plain_scores(passes), stock, atol=0)


@pytest.mark.parametrize("score", ["text", "letter"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_cell_equals_a_full_pass_with_the_same_draws(family, score):
    model = tiny.model(family)
    passes = passes_of(model, score=score)

    def reroute(layer, question, ids):
        """The family's own router picks from the noisy logits, and its own gate rule weighs them by the clean ones."""
        router = passes.routers[layer].module
        block = next(part for part in model.module.modules() if router in part.children())
        uniform = TokenNoise([ids], [passes.identities[question]]).uniform(alone(ids), 8, "DrawExperts", layer, 0, 2, 0)
        on_logits = copy.deepcopy(router)
        on_logits.weight.data, on_logits.hidden_dim = torch.eye(8), 8
        if hasattr(on_logits, "bias"):
            on_logits.bias.data.zero_()

        def hook(_, args):
            logits = router(args[0])[0]
            experts = on_logits(logits - 0.7 * torch.tensor(np.log(-np.log(uniform))).float())[2]
            gates = (logits.sigmoid() if family == "deepseek_v3" else logits.softmax(-1)).gather(1, experts)
            gates = gates if family == "olmoe" else gates / gates.sum(1, keepdim=True)
            return args[0], experts, gates * (2.5 if family == "deepseek_v3" else 1)

        return [block.experts.register_forward_pre_hook(hook)]

    found = passes.drawn([Pass((layer,), 0.7, 2, 0) for layer in (3, 1)])
    for layer, scores in zip((3, 1), found, strict=True):
        wanted = plain_scores(passes, lambda question, ids, layer=layer: reroute(layer, question, ids))
        np.testing.assert_allclose(scores[:, :4], wanted, atol=5e-5)


def test_draw_frequencies_and_gates_are_the_closed_forms(granite):
    ids = np.arange(60_000) % 7
    logits, router = torch.tensor([[2.0, 1.0, 0.0]]).expand(len(ids), -1), find_routers(granite)[0]
    stock = router.gates(logits, router.chosen(logits))
    for temperature, wanted in {1.0: [0.702, 0.245, 0.053], 2.0: [0.540, 0.307, 0.153], RANDOM_K: [1 / 3] * 3}.items():
        edit = DrawExperts([router], TokenNoise([ids], [5]), (0,), temperature)
        gates, experts = edit.route(alone(ids), router, Decision(None, logits, stock, None))
        pairs = Counter(experts.sum(1).tolist())
        assert [pairs[total] / len(ids) for total in (1, 2, 3)] == pytest.approx(wanted, abs=0.007)
        outer = gates[experts.sum(1) == 2].sort().values
        assert torch.allclose(outer, torch.tensor([0.5, 0.5] if temperature == RANDOM_K else [0.119, 0.881]), atol=1e-3)


def test_noise_is_uniform_and_no_two_questions_layers_or_seeds_share_it():
    ids = np.arange(2000) % 3
    first, twin = identities([b"the same question"] * 2)
    streams = [(first, 0, 0), (twin, 0, 0), (first, 1, 0), (first, 0, 1)]
    draws = np.stack([TokenNoise([ids], [key]).uniform(alone(ids), 8, *rest).ravel() for key, *rest in streams])
    assert len(np.unique(draws)) == draws.size
    assert abs(np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], 8)]) - np.eye(6)).max() < 0.03
    assert np.quantile(draws, [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.01)


def test_batching_order_and_company_change_no_draw(granite, monkeypatch):
    plan, table = [Pass((0, 2), 1.0, 0, 0)], pd.read_csv(CITIES.with_name("city_questions.csv"))[:12]
    (wanted,) = passes_of(granite, lp.read_questions(table)).drawn(plan)
    granite.batch_tokens = 30
    monkeypatch.setattr("layerprobe.analysis.routing.passes._CHUNK_TOKENS", 100)
    order = [7, 2, 11, 0, 5, 7]
    (found,) = passes_of(granite, lp.read_questions(table.iloc[order])).drawn(plan)
    np.testing.assert_allclose(found[:5], wanted[order[:5]], atol=5e-5)
    assert abs(found[5] - found[0]).max() > 1e-2  # a second copy of a question has draws of its own


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_router_statistics_match_plain_hooks_on_the_prompts(family, monkeypatch):
    monkeypatch.setattr("layerprobe.analysis.routing.passes._CHUNK_TOKENS", 900)
    model, questions = tiny.model(family), lp.city_questions(60)
    model.module.get_input_embeddings().weight.data *= 30  # so that the noise is strong
    result, router, seen = lp.routing(model, questions, **QUICK), find_routers(model)[2].module, []
    with (
        router.register_forward_hook(lambda _, args, out: seen.append((args[0].view(-1, tiny.WIDTH), *out))),
        torch.no_grad(),
    ):
        for stem in questions.stems:
            model.module(**model.tokenizer(f"Question: {stem}\nAnswer:", return_tensors="pt"))
    inputs, logits, _, experts = map(torch.cat, zip(*seen, strict=True))

    assert result.experts.query("layer == 2").tokens.tolist() == experts.flatten().bincount(minlength=8).tolist()
    shares = torch.distributions.Categorical(logits.sigmoid() if family == "deepseek_v3" else logits.softmax(-1))
    assert rows(result, "router", "entropy").query("layer == 2").value.item() == pytest.approx(
        shares.entropy().mean().item()
    )
    scale = model.module.get_input_embeddings().weight.norm(dim=1).mean().item()
    assert result.run["embedding_norm"] == pytest.approx(scale)
    for gamma in (0.01, 0.05):
        noisy = router(inputs.repeat(20, 1) + gamma * scale * torch.randn(20 * len(inputs), tiny.WIDTH))[2]
        common = (noisy[:, :, None] == experts.repeat(20, 1)[:, None]).sum((1, 2))
        found = rows(result, f"noise (gamma={gamma})", "jaccard").query("layer == 2").value.item()
        assert found == pytest.approx((common / (4 - common)).mean().item(), abs=0.025)
        assert found < 0.97
        histogram = result.frame("overlap").query("layer == 2 and gamma == @gamma")
        assert np.average(histogram.jaccard, weights=histogram.tokens) == pytest.approx(found)


def test_ties_in_half_precision_are_not_taken_for_brittleness(granite):
    router = find_routers(granite)[0].module
    router.weight.data = router.weight.data[:1] + 0.02 * router.weight.data  # logits that differ in their last bits
    granite.module.get_input_embeddings().weight.data *= 0.1
    granite.module.bfloat16()
    result = lp.routing(granite, QUESTIONS, **QUICK)
    assert rows(result, "noise (gamma=0.001)", "jaccard").value.min() > 0.995


def test_repeats_are_scored_apart_and_samples_are_averaged_first(granite):
    questions = lp.city_questions(40)
    result = lp.routing(granite, questions, layers=[0], temperatures=[2], repeats=2, mc_samples=3)
    drawn = passes_of(granite, questions).drawn([Pass((0,), 2.0, *draw) for draw in np.ndindex(2, 3)])
    members = softmax(drawn[..., :4].astype(float), -1).reshape(2, 3, 40, 4)
    mean, answers = members.mean(1), np.array(questions.answers)
    spread = (members * np.log(members / mean[:, None])).sum(-1).mean(1)
    correct = mean.argmax(-1) == answers

    found = result.predictions.query("layer == 0")
    np.testing.assert_allclose(found.filter(like="p_"), mean.reshape(80, 4), atol=1e-6)
    np.testing.assert_allclose(found.disagreement, spread.ravel(), atol=1e-6)
    scores = result.table.query("layer == 0 and temperature == 2").set_index("metric")
    eces = [lp.ece(mean[repeat].max(1), correct[repeat]) for repeat in range(2)]
    assert scores.loc["ece_repeats", ["value", "low", "high"]].tolist() == pytest.approx([np.mean(eces), *sorted(eces)])
    assert scores.value["accuracy"] == pytest.approx(correct.mean())
    assert scores.value["auroc_disagreement"] == pytest.approx(
        np.mean(list(map(roc_auc_score, ~correct, spread, strict=True)))
    )
    assert scores.value["ece_vs_top_k"] == pytest.approx(
        np.mean(eces) - rows(result, "all layers top_k", "ece").value.item()
    )


def test_differences_are_paired(granite):
    result = lp.routing(granite, QUESTIONS, layers=[2], temperatures=[0], repeats=1)
    assert (rows(result, "top_k", "accuracy").eval("high - low") > 0.2).all()
    for metric in ("accuracy", "ece", "nll"):
        assert rows(result, "top_k", f"{metric}_vs_top_k")[["value", "low", "high"]].abs().max(axis=None) < 1e-4


def test_output_scaling_never_sees_a_questions_own_answer():
    chance, folds = np.random.default_rng(0), np.arange(2000) % 5
    logits = np.column_stack([chance.normal(size=(2000, 3)), np.full(2000, -np.inf)])
    labels = (logits + chance.gumbel(size=logits.shape)).argmax(1)
    found = cross_scaled(3 * logits, labels, folds)
    np.testing.assert_allclose(np.exp(found), np.exp(log_softmax(logits, 1)), atol=0.04)
    assert np.array_equal(
        cross_scaled(3 * logits, np.where(folds == 0, 0, labels), folds)[folds == 0], found[folds == 0]
    )


def test_scoring_over_the_whole_vocabulary(granite):
    task = MultipleChoice.of(granite, QUESTIONS, "vocabulary", None, None)
    letters = [option[0] for option in task.choices[0].options]
    granite.module.lm_head.weight.data[letters] *= 4
    with torch.no_grad():
        logits = [granite.module(torch.tensor(choice.prompt)[None].long()).logits[0, -1] for choice in task.choices]
    wanted = torch.stack(logits).softmax(-1).numpy()
    found = lp.routing(granite, QUESTIONS, score="vocabulary", **QUICK).predictions.query(
        "variant == 'all layers top_k'"
    )
    np.testing.assert_allclose(found.confidence, wanted.max(1), rtol=1e-4)
    np.testing.assert_allclose(found.letter_mass, wanted[:, letters].sum(1), rtol=1e-4)
    assert found.predicted.tolist() == [letters.index(token) if token in letters else -1 for token in wanted.argmax(1)]


def test_finished_passes_survive_and_start_from_their_layer(granite, tmp_path, monkeypatch, caplog):
    options, run, calls = {"temperatures": [0.3, 1], "repeats": 2}, OptionScorer.run, []
    wanted = lp.routing(granite, QUESTIONS, **options)

    def interrupted(self, width, edits, resume_at=0):
        calls.append(resume_at)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return run(self, width, edits, resume_at)

    monkeypatch.setattr(OptionScorer, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lp.routing(granite, QUESTIONS, store=tmp_path, **options)
    with caplog.at_level("INFO", "layerprobe"):
        assert lp.routing(granite, QUESTIONS, store=tmp_path, **options).table.equals(wanted.table)
    assert calls == [0] + [0] * 4 + [1] * 5 + [2] * 4 + [3] * 4  # the stock pass comes first
    assert "10 passes to run: expect about 0:00:" in caplog.text
    assert not lp.routing(granite, QUESTIONS, store=tmp_path, seed=1, **options).predictions.equals(wanted.predictions)


@pytest.mark.parametrize("more", [[], ["--together", "--score", "letter", "--mc-samples", 2]])
def test_the_command_writes_a_folder_that_reopens(cli, tmp_path, more):
    model, out = tiny.saved(tmp_path / "model", "deepseek_v3"), tmp_path / "out"
    table = pd.read_csv(CITIES.with_name("city_questions.csv"))[:14]
    table.loc[table.answer != "D", "D"] = None
    table[:12].to_csv(tmp_path / "q.csv", index=False)
    table[12:].to_csv(tmp_path / "shots.csv", index=False)
    options = "--temperatures", "0.3,1", "--repeats", 2, "--random-k", "--shots", tmp_path / "shots.csv", *more
    code, said = cli("routing", tmp_path / "q.csv", "--model", model, "--out", out, *options)
    assert code == 0, said
    result = lp.load_result(out)
    assert result.summary() in said
    assert list(result.table) == ["variant", "layer", "temperature", "metric", "value", "low", "high"]
    assert (result.settings["layers"], result.settings["shots"]) == ([1, 2, 3], 2)
    assert np.allclose(result.predictions.filter(like="p_").sum(axis=1), 1)
    accuracy = dataclasses.replace(result, frames={}).plot().axes[0]
    assert accuracy.lines[0].get_xdata().tolist() == ([0.3, 1] if more else [1, 2, 3])
    assert accuracy.lines[-1].get_ydata()[0] == rows(result, "all layers top_k", "accuracy").value.item()


def test_a_bridge_routes_as_its_model_does(tmp_path):
    bridge = TransformerBridge.boot_transformers(str(tiny.saved(tmp_path, "mixtral")), device="cpu")
    found, wanted = (lp.routing(source, QUESTIONS, **QUICK).predictions.p_0 for source in (bridge, tmp_path))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_dense_model_is_pointed_to_the_sweep_before_it_loads(llama_folder):
    model = lp.load_model(llama_folder, lazy=True)
    with pytest.raises(lp.InputError, match="sweep --sample-k"):
        lp.routing(model, QUESTIONS)
    assert not model.loaded


def test_a_router_with_another_rule_or_none_is_refused(granite):
    halved = find_routers(granite)[1].module.register_forward_hook(lambda _, args, out: (out[0], out[1] / 2, out[2]))
    with halved, pytest.raises(lp.InputError, match="rule that layerprobe does not know"):
        lp.routing(granite, QUESTIONS, **QUICK)
    granite.blocks[1].block_sparse_moe.forward = lambda states: states
    with pytest.raises(lp.InputError, match="bypasses its router in layer 1"):
        lp.routing(granite, QUESTIONS, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperatures": [-1]}, "0 or above"),
        ({"layers": [0]}, "Layer 0 .* has no experts"),
        ({"repeats": 0}, "whole number from 1"),
        ({"repeats": 10**6}, "limit is 100,000,000"),
        ({"score": "vibes"}, "Unknown score"),
        ({"score": "vocabulary", "mc_samples": 2}, "score by 'letter'"),
        ({"questions": lp.city_questions(4)}, "4 distinct"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lp.InputError, match=message):
        lp.routing(tiny.model("deepseek_v3"), **{"questions": QUESTIONS} | options)


def test_the_committed_result_still_opens(tmp_path):
    result = lp.load_result(
        shutil.copytree(Path(__file__).parents[1] / "docs/results/routing-granite", tmp_path / "old")
    )
    assert [len(line.get_xdata()) for line in result.plot().axes[0].lines[:5]] == [24] * 5
