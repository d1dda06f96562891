"""The pathways study, on a model whose anchoring is planted, and against plain Hugging Face and scikit-learn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tokenizers import Tokenizer, models, pre_tokenizers

import layerprobe as lp
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.pathways import detectors
from layerprobe.analysis.pathways.samples import EXACT, Role, exact_answer, make_samples, patched
from layerprobe.analysis.pathways.tables import Tables
from layerprobe.analysis.pathways.tracing import Trace
from layerprobe.data.prompts import OPEN_SHOTS, open_prompts

COUNT = 400
KINDS = {"known": ("plain", True), "unknown": ("plain", False), "sure": ("sure", True), "silly": ("silly", False)}


@pytest.fixture(scope="module")
def planted():
    """Attention carries "this subject is known" to the answer, and the words sure and silly speak for themselves.

    So just the right answers about known subjects hang on the question.
    """
    kinds = np.random.default_rng(0).choice(list(KINDS), COUNT)
    names = ["[UNK]", "plain", "sure", "silly", "who", "is", "it", "?", *(f"s{row}" for row in range(COUNT))]
    core = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    module = tiny.module(num_hidden_layers=2)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.fill_("norm" in name)
        embeddings, attention = module.get_input_embeddings().weight, module.model.layers[1].self_attn
        embeddings[:, 0], embeddings[2, 1], embeddings[3, 1] = 1, 1, -1
        embeddings[8 + np.flatnonzero(kinds == "known"), 2] = 1
        attention.v_proj.weight[0, 2] = attention.o_proj.weight[3, 0] = 1
    model = lp.load_model(module, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    table = pd.DataFrame([KINDS[kind] for kind in kinds], columns=["response", "correct"])
    table["question"] = [f"who is it s{row} ?" for row in range(COUNT)]
    return lp.pathways(model, {"<b>$x$": table}, template="who is it {subject} ?", site="resid_post"), kinds


def brought(count=240):
    """Answers that name France are mostly right."""
    chance, facts = np.random.default_rng(0), lp.city_facts(count)
    right = chance.random(count) < 0.5
    said = np.where(right ^ (chance.random(count) < 0.3), "It is France.", "China, I think!")
    columns = {name: facts.column(name) for name in ("question", "subject", "property")}
    return pd.DataFrame(columns | {"response": said, "correct": right})


def value(result, group, patch, metric):
    return result.table.query("group == @group and patch == @patch and metric == @metric").value.item()


def samples_of(model, table, chat=True, **marking):
    marked = lp.mark_questions(table, **marking)
    answers = Answers(model, marked.quiz, Asking("open", "text", chat, [], 6, 1, 0), None, None)
    return make_samples(answers, marked), answers


def test_a_planted_model_is_sorted_correctly(planted):
    result, kinds = planted
    sorted_ = result.frame("detectors")
    assert value(result, "all", "none", "layer") == 1 and value(result, "all", "none", "auroc") == 1
    assert ((sorted_.group == "Q-Anchored") == (kinds[sorted_.question] == "known")).all()
    for patch in ("subject", "exact_question"):  # three donors in four are unknown
        assert value(result, "Q-Anchored", patch, "flip_rate") == pytest.approx(75, abs=10)
        assert value(result, "A-Anchored", patch, "flip_rate") == value(result, "all", patch, "flips_to_right") == 0
    assert value(result, "all", "random", "flip_rate") == value(result, "all", "random_knockout", "flip_rate") == 0
    assert value(result, "all", "random", "tokens") == value(result, "all", "subject", "tokens") == 1
    assert [value(result, group, "answer_only", "flip_rate") for group in ("Q-Anchored", "A-Anchored")] == [100, 0]
    assert value(result, "all", "none", "auroc_gate") == 1
    assert value(result, "all", "subject", "n") == sorted_.correct.sum()
    assert result.layers.query("layer == 0 and group == 'Q-Anchored' and metric == 'n'").value.item() == 0
    assert "flips those more often" in result.summary()
    assert (
        0
        < result.table.query("group == 'A-Anchored' and patch == 'subject' and metric == 'flip_rate'").high.item()
        < 15
    )


@pytest.mark.parametrize("zero_pattern", [False, True])
def test_probabilities_are_those_of_a_plain_probe_on_captured_states(llama, zero_pattern):
    table = brought()
    result = lp.pathways(llama, table, chat=False, draws=1, zero_pattern=zero_pattern)
    prompts = open_prompts(table.question, OPEN_SHOTS, chat=False, system=False)
    texts = [f"{prompt} {said[:-1]}" for prompt, said in zip(prompts, table.response, strict=True)]
    spans = [
        [
            (text.rindex(word, 0, text.rindex("?")), text.rindex(word, 0, text.rindex("?")) + len(word))
            for word in ("country", city)
        ]
        for text, city in zip(texts, table.subject, strict=True)
    ]
    clean, knocked = (
        lp.capture(llama, texts, site="mlp_out", edits=edits).tensor().double().numpy()
        for edits in ([], lp.Knockout(spans, zero_pattern=zero_pattern))
    )
    train = (result.answers.split == "train").to_numpy()
    for layer, rows in result.predictions.query("patch == 'knockout'").groupby("layer"):
        probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=5000))
        probe.fit(clean[layer, train], ~table.correct[train])
        for column, states in (("before", clean), ("after", knocked)):
            np.testing.assert_allclose(rows[column], probe.predict_proba(states[layer, rows.question])[:, 1], atol=2e-3)
    assert not train[result.predictions.question].any()


def test_every_figure_can_be_recomputed_from_the_predictions(llama):
    result = lp.pathways(llama, brought(), draws=3)
    best, scored = value(result, "all", "none", "layer"), result.frame("detectors")
    rows = result.predictions[result.predictions.layer == best]
    assert (rows.flipped == ((rows.before > 0.5) != (rows.after > 0.5))).all()
    for (group, patch), own in rows.groupby(["group", "patch"]):
        change = np.where(own.before > 0.5, 1, -1) * (own.after - own.before)
        assert value(result, group, patch, "probability_change") == pytest.approx(100 * change.mean())
        assert patch == "knockout" or value(result, group, patch, "flip_rate") == pytest.approx(
            100 * own.flipped.mean()
        )
    own = rows[rows.patch == "exact_question"]
    cells = own.groupby([pd.cut(own.before, [0, 0.01, 0.1, 0.5, 0.9, 0.99, 1]), "group"]).flipped
    rates, runs = cells.mean().unstack().dropna(), cells.size().unstack().dropna()
    within = np.average(rates["Q-Anchored"] - rates["A-Anchored"], weights=runs.prod(axis=1) / runs.sum(axis=1))
    assert value(result, "all", "exact_question", "flip_rate_gap_within_bins") == pytest.approx(100 * within)
    binned = result.bins.query("patch == 'exact_question' and metric == 'flip_rate'")
    np.testing.assert_allclose(sorted(binned.value), sorted(100 * cells.mean()))
    assert value(result, "all", "none", "auroc_mixture") == pytest.approx(
        roc_auc_score(~scored.correct, scored.mixture)
    )


def test_the_control_changes_as_many_tokens_as_the_patch_and_a_set_without_donors_is_saved(llama, tmp_path):
    result = lp.pathways(llama, {"one": brought(), "yes": brought().assign(answer="yes")}, layers=1, draws=1)
    tokens = result.table.query("group == 'all' and metric == 'tokens'").set_index(["dataset", "patch"]).value
    assert (
        tokens["one", "subject"] == tokens["one", "exact_question"] == pytest.approx(tokens["one", "random"], abs=0.1)
    )
    assert "subject" not in tokens["yes"] and result.save(tmp_path).exists()


def test_no_interval_claims_more_than_its_samples_show():
    def gaps(*kinds):  # how many samples, their clean log-odds, if they are Q-Anchored, and if the patch flips them
        rows = [kind[1:] for kind in kinds for _ in range(kind[0])]
        moves = pd.DataFrame(
            (sample, patch, 0, 1, odds, -odds if flips else odds)
            for sample, (odds, *flipped) in enumerate(rows)
            for patch, flips in zip(("knockout", "subject"), flipped, strict=True)
        ).set_axis(["sample", "patch", "layer", "tokens", "before", "after"], axis=1)
        odds, samples = dict.fromkeys(("probe", "mixture"), np.zeros(len(rows))), np.arange(len(rows))
        table = Tables(Trace(0, moves, odds, []), samples % 2 == 0, Bootstrap(samples, 0, resamples=200)).metrics()
        return table.set_index("metric").loc[["flip_rate_gap", "flip_rate_gap_within_bins"], ["low", "high"]].to_numpy()

    overall, within = gaps((36, -1, True, True), (4, -1, True, False), (1, -1, False, False), (50, -9, False, False))
    assert overall[0] > 50 and np.isnan(within).all()
    overall, within = gaps((10, -1, True, False), (90, -1, False, False))
    assert overall == pytest.approx([-4.09, 27.75], abs=0.01) and np.isnan(within).all()  # Wilson's bounds


def test_mixture_of_probes_finds_what_one_probe_cannot():
    chance = np.random.default_rng(0)
    anchored, wrong = chance.random((2, 600)) < 0.5
    features = torch.tensor(np.c_[anchored, anchored == wrong] * 4 + chance.normal(size=(600, 2))).float()
    plain = detectors.fit(features[:300], wrong[:300]).probe.decision_function(features[300:].numpy())
    found = detectors.mixtures(features[:300], wrong[:300], anchored[:300], features[300:], plain, seed=0)
    areas = {name: roc_auc_score(wrong[300:], odds) for name, odds in (found | {"plain": plain}).items()}
    assert areas["mixture"] > 0.95 and max(areas["plain"], areas["random_gate"], areas["plain_experts"]) < 0.65
    gate, first, second = chance.normal(size=(3, 9))
    wanted = expit(gate) * expit(first) + expit(-gate) * expit(second)
    np.testing.assert_allclose(expit(detectors.mixed(gate, first, second)), wanted)


@pytest.mark.parametrize("chat", [False, True])
def test_samples_hold_the_generated_tokens_and_mark_the_exact_ones(llama, chat):
    facts = lp.city_facts(30)
    samples, answers = samples_of(llama, facts, chat)
    said = lp.generate(llama, answers.open_prompts, 6)
    assert len(samples) == sum(bool(exact_answer(own.text)) for (own,) in said) > 10
    for sample in samples:
        subject, asked = (llama.tokenizer.decode(sample.ids[sample.places(role)]) for role in EXACT[:2])
        assert (subject.strip(), asked.strip()) == (facts.column("subject")[sample.row], "country")
        answer, (whole,) = sample.ids[sample.places(Role.ANSWER)], said[sample.row]
        assert answer.tolist() == whole.tokens[: len(answer)].tolist()
        texts = [
            " ".join(llama.tokenizer.decode(own, skip_special_tokens=True).split()) for own in (answer, answer[:-1])
        ]
        assert [exact_answer(whole.text) in text for text in texts] == [True, False]
        assert sample.answer_only(0).tolist() == [0, *answer]


def test_patches_splice_part_for_part_and_keep_the_answer(llama):
    rows = [("capital", "Peru", "Lima"), ("currency", "New Zealand", "dollar"), ("money", "Australia", "The Dollar")]
    table = pd.DataFrame(
        [(f"What is the {asked} of {subject}?", answer, "No idea.") for asked, subject, answer in rows],
        columns=["question", "answer", "response"],
    )
    samples, _ = samples_of(llama, table, chat=False, template="What is the {property} of {subject}?")

    def texts(patch):
        return [llama.tokenizer.decode(ids) for ids, _ in patched(samples[1], samples, patch, 5, 0)]

    wanted = {"subject": "currency of Peru", "property": "capital of New Zealand", "exact_question": "capital of Peru"}
    for patch, middle in wanted.items():  # the third shares an alias, so it is no donor
        assert texts(patch) == [f"<s>Question: What is the {middle}?\nAnswer: No idea"]
    ((ids, count),) = patched(samples[1], samples, "random", 5, 0)
    changed = samples[1].roles[ids != samples[1].ids]
    assert set(changed) == {Role.OTHER}
    assert len(changed) == count == min(len(samples[1].places(Role.OTHER)), len(samples[1].places(*EXACT)))


QUESTION = "In what city was Ada King born?"
BY_SUBJECT = {"subject": ["Ada King"], "property": ["city", "born"]}


@pytest.mark.parametrize(
    ("columns", "options", "rule", "words"),
    [
        ({}, {}, "content words", {"content words": ["city", "Ada", "King", "born"]}),
        ({"subject": "history"}, {}, "content words", {"content words": ["city", "Ada", "King", "born"]}),
        ({"subj": "Ada King", "prop": "place of birth"}, {}, "columns", BY_SUBJECT),
        ({"Who ": "ada king", "Property": "born"}, {"subject": "who"}, "columns", BY_SUBJECT | {"property": ["born"]}),
        ({"Subject Start": 18, "subject_end": 26.0}, {}, "span columns", BY_SUBJECT),
        ({}, {"template": ["Who is {subject}?", "In what city was {subject} born?"]}, "template", BY_SUBJECT),
    ],
)
def test_exact_words(columns, options, rule, words):
    marked = lp.mark_questions([{"question": f" {QUESTION}", "answer": "London"} | columns], **options)
    assert (marked.rule, marked.words()) == (rule, [words])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "Who wrote {subject}?"}, "fits no template in rows 0, 1"),
        ({"template": "Who wrote {}?"}, "must hold {subject} once"),
        ({"template": "{subject}", "subject": "subject"}, "one or the other"),
        ({"subject": "response"}, "subject is not found in the question in rows 0, 1"),
        ({"subject": "city"}, "no column"),
        ({"draws": 0}, "draws=0"),
        ({"site": "ln_final"}, "no layers"),
        ({"layers": 7}, "has 4"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(options, message, llama_folder):
    model = lp.load_model(llama_folder, lazy=True)
    with pytest.raises(lp.InputError, match=message):
        lp.pathways(model, brought(), **options)
    assert not model.loaded


def test_content_words_keep_names_and_numbers_and_a_bad_span_is_refused():
    row = {"question": "Who was the first US president in May?", "answer": "Washington"}
    assert lp.mark_questions([row]).words() == [{"content words": ["first", "US", "president", "May"]}]
    for end in (99, 28):
        with pytest.raises(lp.InputError, match="subject_end are no span of whole words in row 0"):
            lp.mark_questions([row | {"subject_start": 18, "subject_end": end}])
    assert lp.mark_questions([row | {"question": "谁写了红楼梦", "subject": "红楼梦"}]).spans[0]["subject"] == [(3, 6)]


def test_too_few_right_answers_get_the_counts(llama):
    table, options = brought(), {"layers": 0, "draws": 1}
    hopeless = table.assign(correct=table.index < 9)
    with pytest.raises(lp.InputError, match=r"Of 120 training answers, \d are right and 11\d wrong, and 50 of each"):
        lp.pathways(llama, hopeless)
    with pytest.raises(lp.InputError, match="has 99 questions"):
        lp.pathways(llama, table[:99])
    table.loc[:2, "response"] = "..."
    result = lp.pathways(llama, {"hard": hopeless, "easy": table}, **options)
    assert set(result.table.dataset) == {"easy"} and result.notes[0].startswith("hard: Not studied.")
    assert result.answers.split[:3].eq("dropped").all() and "3 of 240 answers are empty" in result.notes[-1]


def test_a_subject_stays_on_one_side(llama):
    table = brought(130)
    table = pd.concat([table, table.assign(question=table.question.str.replace("In which", "In what"))])
    split = lp.pathways(llama, table, layers=0, draws=1).answers.split.to_numpy()
    assert (split[:130] == split[130:]).all()


def test_the_folder_reopens_and_draws_from_its_metrics_alone(planted, tmp_path):
    result, _ = planted
    assert "<b>$x$" not in result.save(tmp_path).read_text()
    again = lp.load_result(tmp_path)
    for name, frame in {"metrics": result.table, **result.frames}.items():
        pd.testing.assert_frame_equal(again.frames.get(name, again.table), frame)
    for path in tmp_path.iterdir():
        if path.name not in ("metrics.csv", "run.json"):
            path.unlink()
    bare = lp.load_result(tmp_path)
    assert bare.summary() == result.summary()
    bars = lp.plot_flips({"one": bare, "two": bare}, "subject").axes[1].patches
    assert [bar.get_height() for bar in bars] == [value(result, "Q-Anchored", "subject", "flip_rate"), 0]


def test_version_1_still_opens(tmp_path):
    old = lp.load_result(shutil.copytree(Path(__file__).with_name("fixtures") / "pathways-v1", tmp_path / "old"))
    assert len(list(old.pictures())) == 2 and len(old.listings()) == 5
    rows = old.predictions.query("patch == 'subject' and group == 'Q-Anchored'")
    assert value(old, "Q-Anchored", "subject", "flip_rate") == pytest.approx(100 * rows.flipped.mean())


def test_the_command_gives_the_functions_result_and_repeats_without_a_pass(cli, llama_folder, tmp_path, passes):
    brought().to_csv(file := tmp_path / "cities.csv", index=False, sep=";")
    command = ["pathways", file, "--model", llama_folder, "--draws", 2, "--layers", "1-2", "--out", tmp_path / "out"]
    code, said = cli(*command)
    assert code == 0 and "are Q-Anchored" in said
    passes.clear()
    assert cli(*command)[0] == 0 and not passes
    wanted = lp.pathways(str(llama_folder), {"cities": brought()}, draws=2, layers=[1, 2])
    pd.testing.assert_frame_equal(lp.load_result(tmp_path / "out").table, wanted.table, atol=1e-3)
    assert json.loads((tmp_path / "out/run.json").read_text())["settings"]["exact_question"] == {"cities": "columns"}
