"""A sweep's saved probe, on new texts."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny

import layerprobe as lp

EXAMPLES = lp.read_examples([(text, "China" in text or "India" in text) for text in lp.cities().texts[:160]])
NEW = ["The city of <b>Lyon</b> is in France. \N{EARTH GLOBE EUROPE-AFRICA}", *lp.cities().texts[200:204]]
READING = {"template": "Fact: {text}", "chat": True, "position": "mean", "site": "mlp_out", "layers": [0, 1]}


@pytest.fixture(scope="module")
def swept(llama_folder, tmp_path_factory):
    result = lp.sweep(lp.capture(llama_folder, EXAMPLES, **READING), EXAMPLES)
    return result, result.save(tmp_path_factory.mktemp("sweep")).parent


def test_a_new_process_gives_the_sweeps_calibrated_probabilities(swept, llama_folder, tmp_path):
    result, folder = swept
    for name in ("probe.json", "probe.safetensors"):
        shutil.copy(folder / name, tmp_path)
    record = json.loads((tmp_path / "probe.json").read_text())
    assert {"model", "revision", "template", "site", "layer", "pooling", "temperature"} <= record.keys()
    assert abs(record["temperature"] - 1) > 0.02
    pd.DataFrame({"claim": NEW}).to_csv(tmp_path / "new.csv")
    command = "score", tmp_path, tmp_path / "new.csv", "--text", "claim", "--out", tmp_path / "out"
    subprocess.run([sys.executable, "-m", "layerprobe", *command], check=True)
    states = lp.capture(llama_folder, NEW, **READING).layer(result.best_layer)
    wanted = result.probe(calibrated=True).predict_proba(states)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/predictions.csv")[["p_False", "p_True"]], wanted, atol=1e-5)
    page = (tmp_path / "out/report.html").read_text()
    assert "<ruby" in page and "<b>" not in page


def test_labels_are_scored_as_the_sweep_scored_them(swept):
    result, folder = swept
    test = result.examples.query("split == 'test'")
    found = lp.score(folder, lp.read_examples(test[["text", "label"]])).table.set_index("metric").value
    wanted = result.table.query("variant == 'probe' and layer == @result.best_layer").set_index("metric").value
    assert (found["accuracy"], found["ece"]) == pytest.approx((wanted["accuracy"], wanted["ece_scaled"]), abs=1e-4)


def test_later_layers_never_run_and_another_model_is_refused(swept, llama):
    llama.blocks[3].forward = None
    assert len(lp.score(swept[0], NEW, model=llama).predictions) == len(NEW)
    for other in (tiny.model(seed=1), tiny.model(hidden_size=16)):
        with pytest.raises(lp.InputError, match="gives other states"):
            lp.score(swept[1], NEW, model=other)


def test_each_token_is_coloured_by_the_probe_on_its_own_state(llama):
    result = lp.sweep(lp.capture(llama, EXAMPLES), EXAMPLES)
    scored = lp.score(result, NEW, model=llama, highlight=2)
    tokens = scored.frame("tokens")
    assert (tokens.before + tokens.token).groupby(tokens.row).sum().tolist() == NEW[:2]
    states = tiny.states_alone(llama, llama.tokenizer(NEW[1]).input_ids)[result.best_layer, 1:]
    np.testing.assert_allclose(
        tokens.query("row == 1").score, result.probe(calibrated=True).predict_proba(states)[:, 1], atol=1e-4
    )
    assert tokens.score.iloc[-1] == pytest.approx(scored.predictions.p_True[1], abs=1e-4)


def test_a_regression_is_saved_too(llama, tmp_path):
    acts = lp.capture(llama, EXAMPLES, position=-2)
    result = lp.sweep(acts, list(map(len, EXAMPLES.texts)), probe="ridge")
    scored = lp.score(result.save(tmp_path / "sweep").parent, EXAMPLES.texts[:5], model=llama)
    np.testing.assert_allclose(
        scored.predictions.predicted, result.probe().predict(acts.layer(result.best_layer)[:5]), atol=1e-3
    )
    assert lp.load_result(scored.save(tmp_path / "out").parent).summary() == scored.summary()


def test_scores_never_replace_the_probe_and_edited_states_save_none(swept, llama, cli, tmp_path):
    pd.DataFrame({"text": NEW}).to_csv(tmp_path / "new.csv")
    code, said = cli("score", swept[1], tmp_path / "new.csv", "--out", swept[1])
    assert code == 1 and "would replace" in said and (swept[1] / "probe.json").exists()
    edited = lp.sweep(lp.capture(llama, EXAMPLES, edits=lp.Ablate(at=(0, 3))), EXAMPLES)
    with pytest.raises(lp.InputError, match=r"no probe\.json"):
        lp.score(edited.save(tmp_path / "edited").parent, NEW)


def test_other_prompts_than_the_sweeps_are_refused(swept, llama):
    other = lp.load_model(llama.module, tokenizer=tiny.tokenizer(chat_template=tiny.CHAT.replace("[assistant]", "A:")))
    with pytest.raises(lp.InputError, match="gives other states"):
        lp.score(swept[1], NEW, model=other)
    plain = lp.sweep(lp.capture(llama, EXAMPLES), EXAMPLES)
    with pytest.raises(lp.InputError, match=r"A chat.* row 1"):
        lp.score(plain, ["Hi", [{"role": "user", "content": "Hi"}]], model=llama)


def test_labels_match_by_their_spelling_and_rare_ones_are_mistakes(llama):
    names = ["true", "false", "half", "1.0", "2.0"]
    examples = lp.read_examples([(text, names[row % 5] if row else "rare") for row, text in enumerate(EXAMPLES.texts)])
    result = lp.sweep(lp.capture(llama, examples), examples)
    for labels in (["true", "false"], ["1.0", "2.0"], ["rare", "rare"]):
        scored = lp.score(result, lp.read_examples(list(zip(NEW, labels, strict=False))), model=llama)
        assert scored.table.set_index("metric").value["accuracy"] == np.mean(scored.predictions.predicted == labels)
