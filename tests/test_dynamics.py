"""Surprisal and lenses against plain Hugging Face, over checkpoints, during training, and on a planted link."""

import json
import random
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import layerprobe as lp
from layerprobe.analysis.dynamics.checkpoints import find_stages
from layerprobe.data.episodes import Episode
from layerprobe.hooks import head
from layerprobe.hooks.checkpoint import Checkpoint
from layerprobe.hooks.lenses import Lenses

TEXTS = lp.cities().texts
SENTENCES = pd.DataFrame({"sentence_good": TEXTS[:24:2], "sentence_bad": TEXTS[1:24:2]})
CONTEXTS = pd.DataFrame(
    {
        "match": [text.rpartition(" is in ")[0] + " is in" for text in TEXTS[:24:2]],
        "mismatch": [text.rpartition(" is in ")[0] + " is in" for text in TEXTS[200:224:2]],
        "target": [text.rpartition(" is in ")[2] for text in TEXTS[:24:2]],
    }
)
DECODERS = sorted(tiny.FAMILIES.keys() - {"bert"})


@torch.no_grad()
def direct(model, text, context=""):
    """The surprisal of what follows the context, from one plain forward pass. The tokenizer adds the start token."""
    ids, known = torch.tensor(model.tokenizer(text).input_ids), len(model.tokenizer(context).input_ids)
    logs = model.module(ids[None]).logits[0].double().log_softmax(-1)
    return -float(logs[torch.arange(known - 1, len(ids) - 1), ids[known:]].sum())


def value(table, metric, **keys):
    rows = table[table.metric == metric]
    return rows[(rows[list(keys)] == pd.Series(keys)).all(axis=1)].value.item() if keys else rows.value.item()


@pytest.mark.parametrize("family", DECODERS)
def test_surprisal_and_the_last_layers_lens_are_the_models_own(family):
    model = tiny.model(family)
    wanted = [direct(model, text) for text in [*SENTENCES.sentence_good, *SENTENCES.sentence_bad]]
    np.testing.assert_allclose(lp.dynamics(model, SENTENCES).predictions.surprisal, wanted, atol=1e-4, rtol=0)
    lensed = lp.lens(model, SENTENCES).predictions
    np.testing.assert_allclose(lensed[lensed.layer == 3].surprisal, wanted, atol=1e-4, rtol=0)
    assert np.abs(lensed[lensed.layer == 0].surprisal - wanted).max() > 0.1


def test_a_target_is_scored_after_each_context(llama):
    result = lp.dynamics(llama, CONTEXTS)
    match, mismatch = (
        np.array(
            [direct(llama, f"{own} {target}", own) for own, target in zip(CONTEXTS[name], CONTEXTS.target, strict=True)]
        )
        for name in ("match", "mismatch")
    )
    np.testing.assert_allclose(result.predictions.surprisal, [*match, *mismatch], atol=1e-4)
    assert value(result.table, "surprisal", condition="match") == pytest.approx(match.mean(), abs=1e-4)
    assert value(result.table, "gain") == pytest.approx((mismatch - match).mean(), abs=1e-4)
    assert value(result.table, "accuracy") == (mismatch > match).mean()
    assert (result.table.low < result.table.value).all() and (result.table.value < result.table.high).all()


def test_the_start_token_comes_once_whether_or_not_the_tokenizer_adds_it(llama):
    bare = tiny.tokenizer()
    bare.backend_tokenizer.post_processor = None
    assert bare("Hi").input_ids[0] != bare.bos_token_id
    found = lp.dynamics(lp.load_model(llama.module, tokenizer=bare), SENTENCES).predictions
    pd.testing.assert_frame_equal(found, lp.dynamics(llama, SENTENCES).predictions)


def test_a_tie_counts_half(llama):
    assert value(lp.dynamics(llama, SENTENCES.assign(sentence_bad=SENTENCES.sentence_good)).table, "accuracy") == 0.5


def test_the_logit_lens_is_the_final_norm_and_head_on_a_layers_state(llama):
    ids = llama.tokenizer(TEXTS[0]).input_ids
    with torch.no_grad():
        logs = llama.module.lm_head(llama.module.model.norm(tiny.states_alone(llama, ids))).log_softmax(-1)
    found = lp.lens(llama, SENTENCES).predictions.query("pair == 0 and condition == 'match'").surprisal
    np.testing.assert_allclose(found, -logs[:, range(len(ids) - 1), ids[1:]].sum(1), atol=1e-4)
    states, lenses = torch.randn(5, tiny.WIDTH), Lenses(llama)
    torch.testing.assert_close(lenses.normed(states), lenses.normed(10 * states), atol=1e-4, rtol=1e-4)


def test_logits_are_held_for_few_positions_at_a_time(llama, monkeypatch):
    sizes, whole = [], head.log_probabilities
    monkeypatch.setattr(head, "log_probabilities", lambda model, own: sizes.append(len(own)) or whole(model, own))
    lp.lens(llama, pd.DataFrame({"good": TEXTS[:200:2], "bad": TEXTS[1:200:2]}))
    assert sum(sizes) > 3000 and max(sizes) <= 128


def test_multiple_choice_by_layer_ends_at_the_models_answers(llama, tmp_path):
    questions = lp.city_questions(40)
    result = lp.lens(llama, questions)
    prompts = [f"Question: {stem}\nAnswer:" for stem in questions.stems]
    shares = torch.tensor(lp.score_options(llama, prompts, questions.options)).softmax(1).numpy()
    correct = shares.argmax(1) == questions.answers
    assert value(result.table, "accuracy", layer=3) == correct.mean()
    assert value(result.table, "ece", layer=3) == pytest.approx(lp.ece(shares.max(1), correct), abs=1e-4)
    assert lp.load_result(result.save(tmp_path).parent).summary() == result.summary()


def test_a_tuned_lens_nears_the_model_reopens_and_refuses_another(llama, tmp_path):
    state, tuned = torch.get_rng_state(), lp.fit_lens(llama, TEXTS[100:], steps=80)
    assert torch.equal(state, torch.get_rng_state())
    assert all(own.requires_grad and own.grad is None for own in llama.module.parameters())
    lenses, held_out = Lenses(llama), [np.array(ids) for ids in llama.tokenizer(TEXTS[:20]).input_ids]
    with torch.no_grad():
        plain, fitted = (
            torch.stack(list(lenses.divergences(held_out, own.get))) for own in ({}, tuned.translators(llama))
        )
    assert (fitted < 0.7 * plain).all()

    tuned.save(tmp_path / "lens")
    result = lp.lens(llama, SENTENCES, tuned=tmp_path / "lens")
    pd.testing.assert_frame_equal(result.table, lp.lens(llama, SENTENCES, corpus=TEXTS[100:], lens_steps=80).table)
    last = result.predictions.query("layer == 3").groupby("variant").surprisal.agg(list)
    assert last["tuned lens"] == last["logit lens"]
    assert np.array_equal(lp.load_lens(result.save(tmp_path / "out").parent).weights["weight"], tuned.weights["weight"])
    with pytest.raises(lp.InputError, match="gives other states"):
        lp.lens(tiny.model(seed=1), SENTENCES, tuned=tuned)
    (tmp_path / "lens/lens.safetensors").write_bytes(b"cut")
    with pytest.raises(lp.InputError, match="damaged"):
        lp.load_lens(tmp_path / "lens")


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for step in (1000, 20, 300):
        tiny.saved(folder / f"checkpoint-{step}", seed=step)
    return folder


def test_checkpoints_are_ordered_by_step(run_folder, tmp_path):
    assert [own.step for own in find_stages(run_folder)] == [20, 300, 1000]
    hub = find_stages(["org/model@step1000", "org/model@step64-tokens1B", (5, "org/model")])
    assert [(own.step, own.revision) for own in hub] == [(5, None), (64, "step64-tokens1B"), (1000, "step1000")]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 7}))
    assert find_stages([run_folder / "checkpoint-20", tmp_path])[0].step == 7
    for unclear in (["org/a", "org/b@step1"], ["a@step1", "b@step1"], ["a@step-50K", "a@step1"]):
        with pytest.raises(lp.InputError, match="no step, or share one"):
            find_stages(unclear)


def test_checkpoints_load_one_at_a_time_and_finished_ones_are_kept(run_folder, tmp_path, monkeypatch):
    options = {"examples": lp.cities(80), "corpus": TEXTS[100:], "lens_steps": 3, "layers": [1, 3]}
    wanted, load, loaded = lp.dynamics(run_folder, SENTENCES, **options), Checkpoint.load, {}

    def watched(self, *arguments):
        assert not any(own() for own in loaded.values())
        if self.name.endswith("1000") and len(loaded) == 2:
            raise KeyboardInterrupt
        loaded[self.name] = weakref.ref(module := load(self, *arguments))
        return module

    monkeypatch.setattr(Checkpoint, "load", watched)
    with pytest.raises(KeyboardInterrupt):
        lp.dynamics(run_folder, SENTENCES, **options, store=tmp_path)
    loaded.clear()
    found = lp.dynamics(run_folder, SENTENCES, **options, store=tmp_path)
    assert list(loaded) == [str(run_folder / "checkpoint-1000")]
    pd.testing.assert_frame_equal(found.layers, wanted.layers)

    model, examples = tiny.model(seed=300), options["examples"]
    assert value(found.table, "surprisal", step=300, condition="match") == pytest.approx(
        np.mean([direct(model, text) for text in SENTENCES.sentence_good]), abs=1e-4
    )
    swept = lp.sweep(lp.capture(model, examples), examples).table.query("variant == 'probe' and metric == 'auroc'")
    drawn = found.plot_layers(metric="auroc").axes[0].images[0].get_array()
    np.testing.assert_allclose(drawn[:, 1], swept.value.to_numpy()[[1, 3]], atol=0.02)


def test_the_commands(run_folder, cli, tmp_path):
    SENTENCES.to_json(pairs := tmp_path / "pairs.jsonl", orient="records", lines=True)
    pd.DataFrame(lp.cities(60).table.columns).to_csv(texts := tmp_path / "texts.csv")
    code, said = cli("dynamics", pairs, "--checkpoint", run_folder, "--lens", "--out", tmp_path / "all")
    assert code == 0 and "at step 1,000" in said
    for name in ("layers.csv", "predictions.csv", "pairs.csv"):
        (tmp_path / "all" / name).unlink()
    again = lp.load_result(tmp_path / "all")
    assert [line.get_label() for line in again.plot().axes[0].lines] == ["match", "mismatch"]
    assert again.plot().axes[0].lines[0].get_xdata().tolist() == [20, 300, 1000]

    one = shutil.copytree(run_folder / "checkpoint-20", tmp_path / "model")
    assert cli("dynamics", pairs, "--checkpoint", one, "--lens", "--out", tmp_path / "one")[0] == 0
    assert lp.load_result(tmp_path / "one").table.value.tolist() == again.table.query("step == 20").value.tolist()
    swept = (
        "--sweep",
        texts,
        "--group",
        "city",
        "--checkpoint",
        f"5={one}",
        "--checkpoint",
        run_folder / "checkpoint-300",
    )
    assert "against" in cli("dynamics", *swept, "--out", tmp_path / "swept")[1]
    assert cli("lens", pairs, "--model", one, "--fit-on", texts, "--lens-steps", 2, "--out", tmp_path / "lens")[0] == 0
    assert (
        "tuned lens" in cli("lens", pairs, "--model", one, "--tuned", tmp_path / "lens", "--out", tmp_path / "lens")[1]
    )
    code, said = cli("lens", pairs, "--model", one, "--out", tmp_path / "all")
    assert code == 1 and "holds the result of 'dynamics'" in said


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (SENTENCES.rename(columns={"sentence_bad": "other"}), "holds the mismatch"),
        (SENTENCES.assign(sentence_bad=[*TEXTS[:11], " "]), "Empty or missing text in The table, row 11"),
        (SENTENCES.assign(sentence_bad=["Hi " * 400, *TEXTS[:11]]), "limit of 512 tokens in The table, row 0"),
    ],
)
def test_bad_pairs_are_refused_before_the_weights_load(table, message, llama_folder, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(lp.InputError, match=message):
        lp.dynamics(llama_folder, table)


def trained(folder, callbacks, **options):
    rows = [{"input_ids": ids[:10], "labels": ids[:10]} for ids in tiny.tokenizer()(TEXTS[:64]).input_ids]
    settings = {"max_steps": 5, "save_steps": 2, "use_cpu": True, "disable_tqdm": True, "learning_rate": 1e-2}
    trainer = transformers.Trainer(
        tiny.module("gpt2"),  # which has dropout
        transformers.TrainingArguments(folder, per_device_train_batch_size=4, **settings),
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
    )
    trainer.train(**options)
    return trainer.model


def test_the_callback_leaves_training_as_it_was_and_records_what_the_checkpoints_give(tmp_path):
    options = {"corpus": TEXTS[100:120], "lens_steps": 2}
    callback = lp.DynamicsCallback(SENTENCES, every=2, **options)
    watched, plain = trained(tmp_path / "run", [callback]), trained(tmp_path / "plain", [])
    assert all(map(torch.equal, watched.parameters(), plain.parameters(), strict=True))
    result, later = callback.result(), lp.dynamics(tmp_path / "run", SENTENCES, **options)
    assert result.table.step.unique().tolist() == [0, 2, 4, 5]
    for found, wanted in ((result.table, later.table), (result.layers, later.layers)):
        pd.testing.assert_frame_equal(found[found.step > 0].reset_index(drop=True), wanted, atol=1e-3)


def test_a_recorder_disturbs_nothing_and_resumes(tmp_path):
    module, options = tiny.module("gpt2").train(), {"tokenizer": tiny.tokenizer(), "out": tmp_path}
    module.transformer.h[0].eval()

    def states():
        modes = [part.training for part in module.modules()]
        return modes, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, recorder = states(), lp.Recorder(CONTEXTS, **options)
    first, _, third = (recorder.record(module, step) for step in (0, 10, 20))
    assert states() == before and first == third and first["gain"] == pytest.approx(first["mismatch"] - first["match"])
    resumed = lp.Recorder(CONTEXTS, **options)
    resumed.record(module, 15)
    assert lp.load_result(tmp_path).table.step.unique().tolist() == [0, 10, 15]


SMALL = {"seeds": 1, "steps": 600, "depth": 2, "width": 64, "lens_steps": 5}


def gains(result):
    return result.table[result.table.metric == "gain"].set_index("step").value


def test_a_planted_link_is_learnt(tmp_path):
    result = lp.grounding(lp.planted_episodes(0.8, 20_000, nouns=10), **SMALL)
    assert result.ideal["gain"] == pytest.approx(np.log(0.82 / 0.02))
    assert abs(gains(result)[0]) < 0.1 and gains(result)[600] > 0.8 * result.ideal["gain"]
    wide = result.predictions.query("step == 600").pivot(index="noun", columns="condition", values="surprisal")
    by_noun, counts = wide.mismatch - wide.match, np.log1p(result.frame("nouns").set_index("noun").cooccurrences)
    assert by_noun.mean() == pytest.approx(gains(result)[600])
    assert value(result.table, "cooccurrence_r2", step=600) == pytest.approx(by_noun.corr(counts) ** 2)
    assert value(result.table, "slope", step=600) == pytest.approx(by_noun.cov(counts) / counts.var())
    assert result.layers.query("variant == 'tuned lens'").step.unique().tolist() == [120, 320, 600]
    assert "replicates no finding" in lp.load_result(result.save(tmp_path).parent).summary()


def test_no_link_gives_no_gain():
    result = lp.grounding(lp.planted_episodes(0, 20_000, nouns=10), **SMALL)
    assert gains(result).abs().max() < 0.1
    assert value(result.table, "surprisal", step=600, condition="match") == pytest.approx(np.log(10), abs=0.2)


def test_the_generated_corpus_is_as_described():
    episodes = lp.planted_episodes(count=20_000)
    rows, trials = episodes.split(None, 0)
    assert len(set(trials.nouns)) == 100 and len(trials.prompts) == 1000
    assert np.mean([own.scene[-1] == own.utterance[-1] for own in rows]) == pytest.approx(0.802, abs=0.01)
    assert all(len(words := str(own).split()) <= 24 and sum(w.startswith("the:") for w in words) == 2 for own in rows)
    tested = {(own.scene[:-1], own.utterance) for own in trials.prompts}
    assert len(tested) == 10
    assert not any(
        (own.scene[:-1], own.utterance[-len(said) - 1 : -1]) == (scene, said) for own in rows for scene, said in tested
    )


def test_a_users_episodes_are_tested_on_held_out_ones(cli, tmp_path):
    rows = lp.planted_episodes(0.9, 8000, nouns=8).rows
    table = pd.DataFrame(
        {
            "Scene": [" ".join(own.scene) for own in rows],
            "Utterance": [" ".join(own.utterance).title() + "!" for own in rows],
        }
    )
    episodes = lp.read_episodes(table)
    assert episodes.rows == rows
    nouns = lp.planted_episodes(count=1, nouns=8).trials.nouns
    training, trials = episodes.split(nouns, 0)
    matched = [
        (own, trials.nouns[g])
        for own, g, asks in zip(trials.prompts, trials.grounds, trials.asks, strict=True)
        if asks[g]
    ]
    assert len(matched) == 80 and not {Episode(own.scene, (*own.utterance, noun)) for own, noun in matched} & set(
        training
    )
    with pytest.raises(lp.InputError, match="Cannot test 'zebra'"):
        episodes.split([*nouns, "zebra"], 0)
    table.to_csv(tmp_path / "talk.csv", index=False)
    small = "--seeds", 1, "--steps", 600, "--depth", 1, "--nouns", ",".join(nouns)
    assert cli("grounding", tmp_path / "talk.csv", *small, "--out", tmp_path / "out")[0] == 0
    assert gains(lp.load_result(tmp_path / "out"))[600] > 2


@pytest.mark.parametrize("name", ["step_1_000", "step1e5", "step50k_tok", "iter2-step500", "jupiter-7b"])
def test_a_step_is_never_guessed(name):
    assert find_stages(f"org/model@{name}")[0].step is None


def test_records_and_lenses_are_never_lost(llama, tmp_path):
    lp.Recorder(SENTENCES, tokenizer=llama, out=tmp_path / "run").record(llama.module, 3)
    with pytest.raises(lp.InputError, match="would be lost"):
        lp.Recorder(SENTENCES, lens=True, out=tmp_path / "run")
    with pytest.raises(lp.InputError, match="whole number"):
        lp.Recorder(SENTENCES).record(llama, 0.5)
    lp.lens(llama, SENTENCES, corpus=lp.cities(20), lens_steps=1).save(tmp_path / "lens")
    with pytest.raises(lp.InputError, match="would be lost"):
        lp.lens(llama, SENTENCES).save(tmp_path / "lens")


def test_a_run_that_stops_early_is_recorded_at_its_end(tmp_path):
    class Stopper(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    trained(tmp_path, [callback := lp.DynamicsCallback(SENTENCES, every=100), Stopper()])
    assert callback.result().table.step.unique().tolist() == [0, 2]
