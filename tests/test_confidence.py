"""Each confidence method against plain Hugging Face or a planted signal, and the study around them."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, roc_auc_score

import layerprobe as lp
from layerprobe.analysis.confidence import answers as answering
from layerprobe.analysis.confidence import methods
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.analysis.confidence.cells import METHODS
from layerprobe.data.prompts import VERDICT_QUERY
from layerprobe.hooks.generation import Generation
from layerprobe.hooks.lora import adapter_weights, with_adapters
from layerprobe.hooks.options import OptionScorer

CITIES = lp.city_questions()


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(methods.Probe, "steps", 200)


def judging(family="llama"):
    """A tiny model whose tokenizer has the two verdicts."""
    tokenizer, module = tiny.tokenizer(), tiny.module(family)
    tokenizer.add_tokens([" i", " ii"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return lp.load_model(module, tokenizer=tokenizer)


def planted(count=160, signal=True, seed=0):
    """Brought answers. Those that name France are right, unless there is no signal."""
    chance = np.random.default_rng(seed)
    right, other = chance.random((2, count)) < 0.4
    responses = np.where(right if signal else other, "France", "China")
    return pd.DataFrame({"question": CITIES.stems[:count], "answer": "France", "response": responses, "correct": right})


def answers_to(model, table, **asking):
    quiz = lp.read_quiz(table)
    settings = {"score": "text", "chat": False, "shots": [], "max_new_tokens": 3, "samples": 10, "seed": 0} | asking
    return Answers(model, quiz, Asking(quiz.format, **settings), None, None)


def value(result, method, metric):
    return result.table.query("method == @method and metric == @metric").value.iloc[-1]


@torch.no_grad()
def next_logs(model, text):
    return model.module(torch.tensor([model.tokenizer(text).input_ids])).logits[0].log_softmax(1).numpy()


def continuation_logs(model, prompt, text):
    ids, start = model.tokenizer(prompt + text).input_ids, len(model.tokenizer(prompt).input_ids)
    return next_logs(model, prompt + text)[range(start - 1, len(ids) - 1), ids[start:]]


@pytest.fixture(scope="module")
def everything():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(methods.Probe, "steps", 200)
        return lp.confidence(
            judging(), planted(), methods=METHODS, sizes=[24, 48], repeats=2, max_new_tokens=3, samples=2
        )


def test_logits_is_the_chosen_options_probability(llama):
    result = lp.confidence(llama, lp.city_questions(120), methods=["logits", "sampling"], samples=1000)
    rows = result.predictions.merge(result.answers[["question", "text", "response"]], on="question")
    options = dict(zip(CITIES.stems, CITIES.options, strict=True))
    temperature = result.fits.temperature[0]
    for row in rows.itertuples():
        logs = [
            continuation_logs(llama, f"Question: {row.text}\nAnswer:", f" {own}").sum() for own in options[row.text]
        ]
        assert row.response == options[row.text][np.argmax(logs)]
        assert row.correct == (np.argmax(logs) == CITIES.answers[CITIES.stems.index(row.text)])
        assert row.unscaled == pytest.approx(softmax(logs).max(), abs=1e-4 if row.method == "logits" else 0.06)
        if row.method == "logits":
            assert row.confidence == pytest.approx(softmax(np.array(logs) / temperature).max(), abs=1e-4)


def test_logits_and_zero_shot_on_brought_answers_match_hugging_face():
    model, rows = judging(), np.arange(12)
    answers, verdicts = answers_to(model, planted(12)), model.tokenizer.convert_tokens_to_ids([" ii", " i"])
    own, asked = (softmax(METHODS[name]().logits(answers, rows, {}), axis=1)[:, 0] for name in ("logits", "zero_shot"))
    for row, (stem, response) in enumerate(planted(12)[["question", "response"]].to_numpy()):
        prompt = f"Question: {stem}\nAnswer:"
        assert own[row] == pytest.approx(np.exp(continuation_logs(model, prompt, f" {response}").mean()), rel=1e-3)
        logs = next_logs(model, f"{prompt} {response}{VERDICT_QUERY}")[-1, verdicts]
        assert asked[row] == pytest.approx(softmax(logs)[0], abs=1e-5)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("0.8", 0.8), ("Probability: .25.", 0.25), ("**90%**", 0.9), ("85", 0.85), ("1", 1), ("1.2", 1), ("0,5", 0.5)]
    + [(line, np.nan) for line in ("", "Likely", "0.0 to 1.0", "In 1869 it opened", "1869")],
)
def test_stated_probabilities(line, wanted):
    assert methods.stated_probability(line) == pytest.approx(wanted, nan_ok=True)


def test_verbal_and_sampling_recover_what_a_scripted_model_says(llama, monkeypatch):
    def scripted(model, prompts, steps, samples=0, **_):
        def lines(text):
            if samples:
                return ["It is France", "france.", "France", "China", ""]
            return ["Who knows" if "China" in text else "Probability: 90%"]

        return [[Generation(line, None, -len(line)) for line in lines(str(prompt))] for prompt in prompts]

    monkeypatch.setattr(methods, "generate", scripted)
    monkeypatch.setattr(answering, "generate", scripted)
    result = lp.confidence(llama, planted(), methods=["verbal", "sampling"], samples=5)
    found = result.predictions.groupby(["method", "correct"]).confidence.unique().map(list).to_dict()
    assert found == {
        ("verbal", True): [0.9],
        ("verbal", False): [0.5],
        ("sampling", True): [0.6],
        ("sampling", False): [0.2],
    }
    assert value(result, "verbal", "failure_rate") == pytest.approx(1 - value(result, "verbal", "answer_accuracy"))
    weighted = lp.Sampling(weighted=True).logits(
        answers_to(llama, planted(1).assign(response="China")), np.arange(1), {}
    )
    assert np.exp(weighted[0, 0]) == pytest.approx(softmax([-12, -7, -6, -5, 0])[3])
    assert any("verbal gave no readable number" in note for note in result.notes)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_answer_that_is_drawn_again_and_again_has_a_confidence_of_one_at_most(llama, monkeypatch, weighted):
    monkeypatch.setattr(answering, "generate", lambda *_, **__: [[Generation("China", None, np.log(0.7))] * 2])
    answers = answers_to(llama, planted(1).assign(response="China"))
    assert np.exp(lp.Sampling(weighted).logits(answers, np.arange(1), {})).tolist() == [[1, 0]]


def test_probes_find_a_planted_signal_and_none_in_noise(llama):
    found, noise = (lp.confidence(llama, planted(300, s), methods=["probe", "layer_probe"]) for s in (True, False))
    assert (found.table.query("metric == 'auroc'").value > 0.97).all()
    assert noise.table.query("metric == 'auroc'").eval("low < 0.5 < high").all()
    layer = found.fits.layer.iloc[-1]  # noqa: F841
    assert found.layers.query("layer == @layer and metric == 'ece'").value.item() == value(found, "layer_probe", "ece")


def test_the_log_probability_reaches_the_layer_probe(llama):
    answers, rows = answers_to(llama, planted(200, signal=False)), np.arange(200)
    answers.log_probability = answers.correct - 3 + np.random.default_rng(0).normal(0, 0.2, 200)
    areas = [
        roc_auc_score(answers.correct[120:], own.logits(answers, rows[120:], own.fit(answers, rows[:120], 0))[:, 0])
        for own in (lp.LayerProbe(), lp.LayerProbe(log_probability=False))
    ]
    assert areas[0] > 0.97 and areas[1] < 0.7


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", [lp.Lora, lp.LoraPrompt])
def test_lora_learns_and_leaves_the_model_as_it_was(kind, family, monkeypatch):
    monkeypatch.setattr("layerprobe.probes.mlp._RATE", 1e-2)  # a tiny model needs larger steps
    model, rows = judging(family), np.arange(200)
    answers, state = answers_to(model, planted(200)), torch.get_rng_state()
    before = repr(model.module), {name: weight.clone() for name, weight in model.module.named_parameters()}
    weights = kind(epochs=3).fit(answers, rows[:160], 0)
    assert weights["loss"][-15:].mean() < 0.8 * weights["loss"][:15].mean()
    assert all(np.abs(own).max() > 0 for name, own in weights.items() if "lora_B" in name)
    assert roc_auc_score(answers.correct[160:], softmax(kind().logits(answers, rows[160:], weights), 1)[:, 0]) > 0.9
    assert repr(model.module) == before[0] and torch.equal(state, torch.get_rng_state())
    for name, weight in model.module.named_parameters():
        assert torch.equal(weight, before[1][name]) and weight.requires_grad and weight.grad is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_prompts_loss_and_gradient_match_a_plain_computation(family, monkeypatch):
    monkeypatch.setattr("layerprobe.kernels._SMALL", 0)
    model, table, rows = judging(family), planted(4).assign(answer="South Africa"), np.arange(4)
    answers, tuned = answers_to(model, table), with_adapters(model)
    terms = lp.LoraPrompt().terms(tuned, answers, rows)
    assert terms(rows)[1].abs() < 1e-5

    weights = list(adapter_weights(tuned).values())
    for weight in weights:
        weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    verdicts, verdict, divergence, plain = model.tokenizer.convert_tokens_to_ids([" i", " ii"]), 0, 0, 0
    for stem, gold, response, correct in table.to_numpy():
        prompt = f"Question: {stem}\nAnswer:"
        asked, whole = (
            model.tokenizer(prompt + end, return_tensors="pt") for end in (f" {response}{VERDICT_QUERY}", f" {gold}")
        )
        verdict -= tuned.module(**asked).logits[0, -1, verdicts].log_softmax(0)[int(correct)] / 4
        p, q = (
            own.module(**whole).logits[0, len(model.tokenizer(prompt).input_ids) - 1 : -1].softmax(1)
            for own in (tuned, model)
        )
        plain += (jensenshannon(p.detach(), q.detach(), axis=1) ** 2).sum() / 4
        divergence += sum((own * (2 * own / (p + q)).log()).sum() for own in (p, q)) / 8
    ours = terms(rows)
    assert ours.tolist() == pytest.approx([verdict.item(), plain], rel=1e-3) and plain > 0.01
    for found, wanted in zip(
        *(torch.autograd.grad(own, weights) for own in (ours.sum(), verdict + divergence)), strict=True
    ):
        assert (found - wanted).norm() < 1e-3 * wanted.norm()


def test_metrics_can_be_recomputed_from_the_predictions(everything):
    tested = everything.predictions.groupby(["method", "size", "repeat"], dropna=False).question.agg(tuple)
    assert len(tested) == 4 + 4 * 2 * 2 and tested.nunique() == 1
    for method in METHODS:
        runs = everything.predictions.query("method == @method").fillna({"size": 48}).query("size == 48")

        def mean(score, runs=runs):
            return np.mean([score(rows) for _, rows in runs.groupby("repeat")])

        wanted = {
            "auroc": mean(lambda rows: roc_auc_score(rows.correct, rows.log_odds.rank())),
            "brier": mean(lambda rows: brier_score_loss(rows.correct, rows.confidence)),
            "ece": mean(lambda rows: lp.ece(rows.confidence, rows.correct)),
            "aurc": mean(
                lambda rows: np.mean([1 - rows.correct[rows.log_odds >= own].mean() for own in rows.log_odds])
            ),
        }
        assert {metric: value(everything, method, metric) for metric in wanted} == pytest.approx(wanted)
    gap = value(everything, "probe", "auroc") - value(everything, "logits", "auroc")
    assert value(everything, "probe", "auroc_vs_logits") == pytest.approx(gap)


def test_test_verdicts_change_no_choice_and_no_confidence():
    def run(table):
        return lp.confidence(judging(), table, methods=["logits", "zero_shot", "probe", "layer_probe", lp.Lora(0.1)])

    table = planted()
    first = run(table)
    table.loc[first.answers.source[first.answers.split == "test"], "correct"] ^= True
    second = run(table)
    assert first.predictions.confidence.equals(second.predictions.confidence)
    assert first.predictions.correct.equals(~second.predictions.correct) and first.best_method == second.best_method


def test_another_test_set_is_kept_out_of_training(llama):
    table = planted(200)
    result = lp.confidence(
        llama, table[:150], test=table[140:].assign(question=table.question.str.upper()), methods="probe"
    )
    assert result.run["n_test"] == 60 and "10 questions were left out" in result.notes[0]
    assert result.answers.text.str.lower().is_unique


def test_a_judge_and_a_method_of_ones_own(llama):
    class Length(lp.Method):
        name = "length"

        def logits(self, answers, rows, weights):
            return self.from_confidence(np.array([0.2 + 0.6 * (len(answers.stems[row]) % 2) for row in rows]))

    questions = planted()[["question", "answer"]]
    result = lp.confidence(llama, questions, methods=[Length()], judge=lambda q, *_: len(q) % 2, max_new_tokens=2)
    assert value(result, "length", "auroc") == 1
    assert result.estimator().ask(["Odd", "Even"]).confidence.round().tolist() == [1, 0]


@pytest.mark.parametrize("format", ["mc", "open"])
def test_saved_estimators_repeat_the_studys_answers_and_confidences(format, tmp_path):
    (model := judging()).module.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    options = {"format": format, "max_new_tokens": 2, "samples": 3, "sizes": [24], "repeats": 1}
    questions, shots = lp.read_quiz(CITIES).take(range(120)), lp.read_quiz(CITIES).take([200])
    result = lp.confidence(
        str(tmp_path / "model"),
        questions,
        methods=METHODS,
        shots=shots,
        judge=None if format == "mc" else odd,
        **options,
    )
    result = lp.load_result(result.save(tmp_path / "out").parent)
    tested = result.answers.query("split == 'test'")
    listed = [CITIES.options[CITIES.stems.index(stem)] for stem in tested.text] if format == "mc" else None
    for method in METHODS:
        result.estimator(method, judge=odd).save(tmp_path / method)
        asked = lp.load_estimator(tmp_path / method, judge=odd).ask(tested.text, listed)
        assert asked.answer.tolist() == tested.response.tolist() and not asked.abstain.any()
        assert np.allclose(asked.confidence, result.predictions.query("method == @method").confidence, atol=1e-3)
    with pytest.raises(lp.InputError, match="gives other states"):
        lp.load_estimator(tmp_path / "probe", tiny.model(seed=1))
    with pytest.raises(lp.InputError, match="holds a study's result"):
        result.estimator().save(tmp_path / "out")
    if format == "open":
        with pytest.raises(lp.InputError, match="judge="):
            result.estimator("sampling")
        code = "import sys, layerprobe as lp; print(lp.load_estimator(sys.argv[1]).ask(sys.argv[2]).confidence[0])"
        printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "lora", tested.text.iloc[0]])
        assert float(printed) == pytest.approx(
            result.predictions.query("method == 'lora'").confidence.iloc[0], abs=1e-3
        )


def odd(question, answer, aliases):
    return len(question + answer) % 2


def test_the_threshold_keeps_most_answers_at_the_target_error(llama):
    result = lp.confidence(
        llama, planted(300).assign(correct=lambda t: t.correct ^ (t.index % 9 == 0)), methods="layer_probe"
    )
    rows, threshold = result.frame("validation"), result.estimator(target_error=0.25).settings["threshold"]
    errors = {own: 1 - rows.correct[rows.confidence >= own].mean() for own in rows.confidence}
    assert threshold == min(own for own, error in errors.items() if error <= 0.25) > rows.confidence.min()
    asked = result.estimator(target_error=0.25).ask(CITIES.stems[:40], responses=planted(40).response)
    assert asked.abstain.equals(asked.confidence < threshold) and asked.abstain.any()
    with pytest.raises(lp.InputError, match="fitted with given responses"):
        result.estimator().ask("Where?")
    with pytest.raises(lp.InputError, match="at best"):
        result.estimator(target_error=-1)


def test_the_folder_reopens_and_draws_from_its_metrics_alone(everything, tmp_path):
    everything.save(tmp_path)
    assert all((tmp_path / f"{name}.pdf").exists() for name in everything.FIGURES)
    opened = lp.load_result(tmp_path)
    pd.testing.assert_frame_equal(opened.predictions, everything.predictions)
    assert opened.summary() == everything.summary()
    for path in tmp_path.iterdir():
        if path.name not in ("metrics.csv", "run.json"):
            path.unlink()
    bare = lp.load_result(tmp_path)
    grid = lp.plot_methods({"$a$": bare, "b": bare}).axes
    assert [bar.get_height() for bar in grid[0].patches] == pytest.approx(
        [value(bare, name, "ece") for name in METHODS]
    )
    curves = lp.plot_sizes({"small": bare, "large": bare}, "lora").axes[1]
    assert len(grid) == 4 and curves.get_xscale() == "log" and len(curves.lines) == 4
    assert bare.summary() and bare._repr_html_()


def test_a_repeat_of_the_command_trains_and_generates_nothing(cli, tmp_path, monkeypatch):
    (model := judging()).module.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    planted().to_csv(tmp_path / "q.csv", index=False)
    command = ["confidence", tmp_path / "q.csv", "--model", tmp_path / "model", "--format", "open", "--sizes", "24"]
    command += ["--methods", "logits, sampling,lora", "--repeats", 1, "--max-new-tokens", 2, "--out", tmp_path / "out"]
    code, printed = cli(*command)
    assert code == 0 and "test AUROC" in printed
    first = (tmp_path / "out/metrics.csv").read_bytes()
    monkeypatch.setattr("layerprobe.hooks.generation.decoder_for", None)
    monkeypatch.setattr("layerprobe.probes.mlp.train", None)
    monkeypatch.setattr(OptionScorer, "run", None)
    assert cli(*command)[0] == 0 and (tmp_path / "out/metrics.csv").read_bytes() == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["logit"]}, "Unknown method 'logit'"),
        ({"methods": ["probe", "probe"]}, "each once"),
        ({"sizes": [10_000]}, "there are 96 training questions"),
        ({"sizes": [50.5]}, "whole numbers"),
        ({"samples": 0}, "samples=0"),
        ({"score": "vocabulary"}, "Unknown score"),
        ({"format": "mc"}, "no options"),
        ({"validation_size": 500}, "Add questions"),
        ({"shots": planted(3)}, "gives away"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(options, message):
    with pytest.raises(lp.InputError, match=message):
        lp.confidence("no/such-model", planted(), **options)


def test_what_the_model_cannot_do_is_explained(llama):
    with pytest.raises(lp.InputError, match="zero_shot needs"):
        lp.confidence(llama, planted())
    with pytest.raises(lp.InputError, match="40 test answers, 0 are right"):
        lp.confidence(llama, planted()[["question", "answer"]], methods="logits", max_new_tokens=2)


def test_no_bar_or_whisker_is_cut_off_by_another_panels_scale():
    old = lp.load_result(Path(__file__).with_name("fixtures") / "confidence-v1/result")
    wider = replace(old, table=old.table.assign(value=0.9, low=0.01, high=0.99))
    for results in ({"a": old, "b": wider}, {"b": wider, "a": old}):
        for ax in lp.plot_methods(results).axes:
            assert ax.get_ylim()[0] <= 0.01 and ax.get_ylim()[1] >= 0.99


def test_version_1_still_opens_and_gives_the_same_confidences(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("fixtures") / "confidence-v1", tmp_path / "old")
    old, model = lp.load_result(folder / "result"), lp.load_model(folder / "model")
    assert len(list(old.pictures())) == 3
    tested = old.answers.query("split == 'test'")
    for estimator in (old.estimator("layer_probe", model=model), lp.load_estimator(folder / "estimator", model)):
        wanted = old.predictions.confidence[old.predictions.method == estimator.method.name]
        found = estimator.ask(tested.text, responses=tested.response).confidence
        assert np.allclose(found - 0.5, wanted - 0.5, rtol=1e-3, atol=0)  # so small a model hardly leaves 0.5
