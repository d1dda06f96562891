"""Each feature on a GPU against the same on the CPU, which the other tests hold to their oracles."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from test_confidence import judging, planted
from test_dynamics import SENTENCES, TEXTS

import layerprobe as lp
from layerprobe.analysis.confidence.cells import METHODS
from layerprobe.hooks.generation import generate
from layerprobe.hooks.sites import SITES

GPU = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(GPU is None, reason="needs a GPU")
PREFIX = "The city of Paris is in France. " * 4


def moved(model, dtype=torch.float32):
    return lp.load_model(model.module.to(GPU, dtype), tokenizer=model.tokenizer)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_states(family, texts):
    texts = [*texts, *(PREFIX + text for text in texts)]
    model = moved(tiny.model(family))
    model.batch_tokens = 256  # so that the shared prefix becomes a stem
    assert tiny.relative_error(lp.capture(model, texts).tensor(), tiny.expected(tiny.model(family), texts)) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.06)])
def test_every_site_and_dtype_through_a_store(dtype, tolerance, texts, tmp_path):
    wanted = lp.capture(tiny.model(), texts, site=SITES, position="mean")
    found = lp.capture(moved(tiny.model(), dtype), texts, site=SITES, position="mean", store=tmp_path)
    for site in SITES:
        assert tiny.relative_error(found[site].tensor().flatten(2), wanted[site].tensor().flatten(2)) < tolerance


def test_a_model_split_between_the_gpu_and_the_cpu(llama_folder, texts):
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    model = lp.load_model(llama_folder, device_map=places | {f"model.layers.{n}": [0, "cpu"][n % 2] for n in range(4)})
    assert tiny.relative_error(lp.capture(model, texts).tensor(), tiny.expected(tiny.model(), texts)) < 1e-4


@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "bloom"])
def test_generation(family, samples, texts):
    prompts = [*texts[-9:], *(PREFIX + text for text in texts[:12])]
    models = moved(tiny.model(family)), tiny.model(family)
    found, wanted = ([own.text for row in generate(m, prompts, 6, samples=samples) for own in row] for m in models)
    assert found == wanted


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "bloom"])
def test_edits(family, texts):
    prompts, direction = [PREFIX + text for text in texts[:12]], np.arange(tiny.WIDTH) / tiny.WIDTH
    edits = [lp.Knockout((4, 17), heads=[0, 2]), lp.Knockout((20, 30), zero_pattern=True), lp.ProjectOut(direction)]
    edits += [lp.Patch(prompts[::-1], at="last", layers=1), lp.Ablate("mean", at=(40, 50), site="z", heads=1)]
    models = moved(tiny.model(family)), tiny.model(family)
    assert tiny.relative_error(*(lp.capture(model, prompts, edits=edits).tensor() for model in models)) < 1e-4
    np.testing.assert_allclose(*(lp.score_by_layer(model, prompts, ["a b"], edits) for model in models), atol=1e-3)
    found, wanted = ([own.text for (own,) in lp.generate(model, prompts, 5, edits=edits)] for model in models)
    assert found == wanted


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("classes", [2, 5])
def test_sweep_even_where_the_user_allows_rough_products(classes, precision):
    chance = np.random.default_rng(0)
    labels, states = chance.integers(classes, size=600), chance.normal(size=(3, 600, 200)).astype(np.float32)
    states[1, :, :classes] += 2 * np.eye(classes)[labels]
    wanted = lp.sweep(states, labels, sample_k=True, device="cpu")
    torch.set_float32_matmul_precision(precision)
    try:
        found = lp.sweep(states, labels, sample_k=True, device=str(GPU))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found.fits.converged.all() and found.best_layer == 1
    pd.testing.assert_frame_equal(found.fits, wanted.fits, atol=1e-3, rtol=1e-2)
    np.testing.assert_allclose(found.predictions.filter(like="p_"), wanted.predictions.filter(like="p_"), atol=1e-4)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_routing_draws_the_same_experts(family):
    options = {"temperatures": [0, 1], "random_k": True, "repeats": 1, "layers": [1, 3]}
    models = moved(tiny.model(family)), tiny.model(family)
    found, wanted = (lp.routing(model, lp.city_questions(12), **options).predictions for model in models)
    np.testing.assert_allclose(found.filter(like="p_"), wanted.filter(like="p_"), atol=1e-4)


def test_confidence_methods_and_a_saved_estimator(tmp_path):
    model, table = moved(judging()), planted()
    options = {"methods": [*METHODS.keys() - {"lora"}, lp.Lora(epochs=8)], "max_new_tokens": 3}
    found, wanted = lp.confidence(model, table, **options), lp.confidence(judging(), table, **options)
    # Dropout draws other numbers on another device.
    ours, theirs = (result.predictions.query("~method.str.startswith('lora')") for result in (found, wanted))
    np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=0.02)
    assert found.table.query("method == 'lora' and metric == 'auroc'").value.item() > 0.9
    found.estimator("lora").save(tmp_path / "lora")
    asked = table.question[:4].tolist()
    here, there = (
        lp.load_estimator(tmp_path / "lora", own).ask(asked, responses=["France"] * 4) for own in (model, judging())
    )
    np.testing.assert_allclose(here.confidence, there.confidence, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "granitemoe"])
def test_surprisal_through_both_lenses(family):
    models = moved(tiny.model(family)), tiny.model(family)
    found, wanted = (lp.lens(model, SENTENCES, corpus=TEXTS, lens_steps=3).predictions for model in models)
    np.testing.assert_allclose(found.surprisal, wanted.surprisal, atol=0.02)


def test_grounding_learns_the_link():
    result = lp.grounding(lp.planted_episodes(0.8, 20_000, nouns=10), seeds=1, steps=600, depth=2, lens_steps=2)
    assert result.table.query("metric == 'gain'").value.iloc[-1] > 0.8 * result.ideal["gain"]


def test_the_further_analyses():
    chance = np.random.default_rng(0)
    words, states = chance.integers(40, size=600), chance.normal(size=(2, 600, 3, 20)).astype(np.float32)
    states[1, :, 1, :3] += 2 * np.eye(3)[labels := words % 3]
    extras = {"words": words, "mlp": True, "selectivity": True, "mdl": True, "class_weight": "balanced"}
    for study in (
        lambda device: lp.sweep(states, labels, **extras, device=device),
        lambda device: lp.sweep(states, labels, probe="ridge", mlp=True, device=device),
        lambda device: lp.sweep(states[:, :60], labels[:60], probe="ridge", device=device),
        lambda device: lp.locate(states, labels, device=device),
        lambda device: lp.transfer({"a": (states, labels)}, device=device),
    ):
        np.testing.assert_allclose(study(str(GPU)).table.value, study("cpu").table.value, atol=0.02, rtol=0.01)


def test_erasure_and_a_probe_that_was_fitted_on_the_cpu():
    examples, models = lp.cities(80), (moved(tiny.model()), tiny.model())
    found, wanted = (lp.intervene(model, examples).predictions.filter(regex="p_|target") for model in models)
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    swept = lp.sweep(lp.capture(models[1], examples), examples, device="cpu")
    np.testing.assert_allclose(*(lp.score(swept, TEXTS[:9], model=own).predictions.p_True for own in models), atol=1e-3)
