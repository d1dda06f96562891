"""Each further analysis recovers an answer that was planted, and agrees with scikit-learn where that has one."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import layerprobe as lp
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.data.samples import CITIES
from layerprobe.probes.controls import online_bits
from layerprobe.probes.ridge import fit_ridge


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def scores(result, metric, variant="probe"):
    return result.table.query("variant == @variant and metric == @metric").value.to_numpy()


@pytest.mark.parametrize(("rows", "units"), [(40, 100), (100, 60), (400, 10)], ids=["wide", "small folds", "tall"])
def test_the_ridge_path_is_scikit_learns(rows, units):
    x = noise(rows, units) @ noise(units, units, seed=1) + 3
    y, folds, alphas = (
        x[:, 0] + 8 * noise(rows, seed=2) + 50,
        np.arange(rows) ** 2 % 7 % 3,
        [0.1, 30, 1e3, 1e5],
    )
    held_out = {alpha: cross_val_predict(Ridge(alpha), x, y, cv=PredefinedSplit(folds)) for alpha in alphas}
    for path in (alphas, alphas[:1]):
        found = fit_ridge(*map(torch.tensor, (x, y, folds)), path)
        assert found.alpha == min(path, key=lambda alpha: metrics.mean_squared_error(y, held_out[alpha]))
        np.testing.assert_allclose(found.out_of_fold, held_out[found.alpha], atol=1e-6)
        np.testing.assert_allclose(x @ found.weights.numpy() + found.intercept, Ridge(found.alpha).fit(x, y).predict(x))


def test_the_ridge_probe_is_a_scikit_learn_estimator():
    check_estimator(lp.RidgeProbe())


def test_a_regression_finds_the_planted_layer(tmp_path):
    states = noise(3, 400, 20)
    labels = 100 + 3 * states[1, :, 0] + noise(400, seed=1).round()
    result = lp.sweep(states, labels, probe="ridge", mlp=True, texts=[f"row {row}" for row in range(400)])
    assert result.best_layer == 1 and scores(result, "r2")[1] == pytest.approx(0.9, abs=0.05)
    assert max(*scores(result, "r2")[::2], *scores(result, "r2", "shuffled"), *scores(result, "r2", "words")) < 0.05
    assert scores(result, "r2", "mlp")[1] > 0.75
    again = lp.load_result(result.save(tmp_path).parent)
    rows = again.predictions.query("variant == 'probe' and layer == 1")
    np.testing.assert_allclose(again.probe().predict(states[1, rows.example]), rows.predicted, atol=1e-4)
    assert scores(again, "r2")[1] == pytest.approx(metrics.r2_score(rows.label, rows.predicted))
    assert again.summary() == result.summary() and isinstance(again, lp.RegressionResult)
    with pytest.raises(lp.InputError, match="--probe ridge"):
        lp.sweep(states, labels)
    with pytest.raises(lp.InputError, match="'1,5' is no number in row 3"):
        lp.sweep(states, ["1,5" if row == 3 else str(own) for row, own in enumerate(labels)], probe="ridge")


def test_each_resample_of_a_regression_is_scored_as_a_sample_would_be():
    targets, predicted = noise(40).round(), (noise(40) + noise(40, seed=1)).round(1)
    bootstrap = Bootstrap(np.arange(40) // 2, 0, resamples=100)
    found, weights = bootstrap.regression(predicted, targets), bootstrap.samples(lambda own: own).astype(int)
    for resample in range(5):
        y, p = (np.repeat(own, weights[:, resample]) for own in (targets, predicted))
        wanted = metrics.r2_score(y, p), spearmanr(y, p).statistic, metrics.root_mean_squared_error(y, p)
        assert [found[name][resample] for name in ("r2", "spearman", "rmse")] == pytest.approx(wanted)


def test_rare_classes_are_tested_and_count_as_mistakes():
    labels = np.array([*np.arange(600) % 6, 6, 7, 7])
    states, split = noise(1, 603, 8) + 9 * np.eye(8)[labels], ["train"] * 480 + ["test"] * 122 + ["train"]
    result = lp.sweep(states, [f"class {9 - own}" for own in labels], split=split)
    assert scores(result, "accuracy") == pytest.approx(120 / 122) and np.isfinite(result.table.value).all()
    assert "'class 2', 'class 3'" in result.notes[0] and "2 test rows" in result.notes[0]
    assert result.mistakes().label.sort_values().tolist() == ["class 2", "class 3"]
    assert scores(result, "auroc") > 0.99
    assert result.probe().predict(states[0, :2]).tolist() == ["class 9", "class 8"]


@pytest.mark.parametrize("weight", ["balanced", {"rare": 9}])
def test_class_weights_are_scikit_learns(weight):
    labels = np.where(np.arange(800) % 10, "common", "rare")
    states = noise(1, 800, 5) + 0.5 * (labels == "rare")[:, None]
    plain, weighted = (lp.sweep(states, labels, class_weight=own) for own in (None, weight))
    assert scores(weighted, "balanced_accuracy") > scores(plain, "balanced_accuracy") + 0.08
    train = weighted.examples.split == "train"
    x = StandardScaler().fit(states[0, train]).transform(states[0])
    oracle = LogisticRegression(alpha=1 / weighted.fits.C[0], class_weight=weight, tol=1e-9).fit(
        x[train], labels[train]
    )
    np.testing.assert_allclose(weighted.probe().predict_proba(states[0]), oracle.predict_proba(x), atol=1e-4)


def test_an_mlp_finds_what_a_linear_probe_cannot():
    states = noise(2, 800, 6)
    result = lp.sweep(states, states[1, :, 0] * states[1, :, 1] > 0, mlp=True, controls=False)
    assert scores(result, "accuracy").max() < 0.62 and result.fits.converged.all()
    assert scores(result, "accuracy", "mlp")[0] < 0.6 and scores(result, "accuracy", "mlp")[1] > 0.92


def test_selectivity_tells_a_layer_that_knows_the_class_from_one_that_knows_the_word():
    words = np.random.default_rng(0).integers(60, size=1500)
    labels = words % 3
    states = 0.01 * noise(2, 1500, 60) + np.stack([np.eye(60)[words], np.eye(60)[labels]])
    result = lp.sweep(states, labels, words=words, selectivity=True, controls=False)
    assert scores(result, "accuracy").min() > 0.99
    assert abs(scores(result, "selectivity")[0]) < 0.02 and scores(result, "selectivity")[1] > 0.45
    with pytest.raises(lp.InputError, match="labels of words"):
        lp.sweep(states, labels, selectivity=True)


def test_description_length_nears_the_entropy_that_was_planted():
    labels = np.arange(6000) % 4
    noisy = np.where(
        np.random.default_rng(0).random(6000) < 0.8, labels, np.random.default_rng(1).integers(4, size=6000)
    )
    result = lp.sweep(noise(2, 6000, 4) * 0.01 + [[[0]], [[1]]] * np.eye(4)[labels], noisy, mdl=True, controls=False)
    entropy = -(0.85 * np.log2(0.85) + 0.15 * np.log2(0.05))
    np.testing.assert_allclose(scores(result, "compression"), [1, 2 / entropy], rtol=0.05)
    np.testing.assert_allclose(scores(result, "mdl_bits") * scores(result, "compression"), 2 * 4500)


def test_the_online_code_is_scikit_learns_block_by_block():
    x = noise(64, 3)
    labels = (x[:, 0] + noise(64, seed=1) > 0).astype(int)
    order, wanted = np.argsort(np.random.default_rng([0, 2]).permutation(64)), np.ones(64)
    for start, stop in ((9, 17), (17, 33), (33, 64)):
        known, block = order[:start], order[start:stop]
        shares = LogisticRegression(alpha=2, tol=1e-9).fit(x[known], labels[known]).predict_proba(x[block])
        wanted[block] = -np.log2((start * shares[range(len(block)), labels[block]] + 1) / (start + 2))
    np.testing.assert_allclose(online_bits(0.5, torch.tensor(x).float(), labels, np.arange(64), 0), wanted, atol=1e-4)


def test_random_weights_share_nothing_with_the_model(llama, texts):
    state, trained = torch.get_rng_state(), lp.capture(llama, texts).tensor()
    first, again, other = (lp.capture(lp.untrained(llama, seed), texts).tensor() for seed in (1, 1, 2))
    assert torch.equal(first, again) and torch.equal(state, torch.get_rng_state())
    assert min(tiny.relative_error(first, own) for own in (other, trained)) > 0.5
    labels, states = np.arange(200) % 2, noise(2, 200, 5)
    result = lp.sweep(states + 3 * labels[:, None], labels, untrained=states)
    assert scores(result, "accuracy").min() > 0.95 and scores(result, "accuracy", "random weights").max() < 0.65


def test_transfer_finds_which_sets_and_layers_share_a_direction(tmp_path):
    labels, groups = np.arange(400) % 2, np.arange(400) // 2

    def planted(seed, *directions):  # one for each layer; later layers are larger
        return (
            (noise(3, 400, 4, seed=seed) + 6 * (labels[:, None] - 0.5) * np.array(directions)[:, None])
            * [[[1]], [[30]], [[900]]],
            labels,
            groups,
        )

    x, y = np.eye(4)[:2]
    result = lp.transfer({"a": planted(0, x, x, y), "like": planted(1, x, x, y), "negated": planted(2, -x, -x, -y)})
    accuracy = result.table.query("metric == 'accuracy'").set_index(["train", "test", "train_layer", "layer"]).value
    assert accuracy["a", "like", 1, 1] > 0.95 and accuracy["a", "negated", 1, 1] < 0.05
    assert accuracy["a", "a", 0, 1] > 0.95 and abs(accuracy["a", "a", 0, 2] - 0.5) < 0.2
    assert result.frame("examples").groupby("group").split.nunique().max() == 1
    again = lp.load_result(result.save(tmp_path).parent)
    assert again.summary() == result.summary()
    assert again.plot().axes[0].images[0].get_array().round().tolist() == [[0, 0, 1], [1, 1, 0], [1, 1, 0]]
    with pytest.raises(lp.InputError, match="other classes"):
        lp.transfer({"a": planted(0, x, x, y), "b": (noise(3, 400, 4), labels + 1)})


def test_a_map_finds_the_planted_cell(tmp_path):
    labels, states = np.arange(300) % 2, noise(3, 300, 4, 6)
    states[2, :, 1] += 2 * labels[:, None]
    result = lp.load_result(lp.locate(states, labels).save(tmp_path).parent)
    cells = result.plot().axes[0].images[0].get_array()
    assert result.best == (2, 1) and cells[1, 2] > 0.95 and np.sort(cells, axis=None)[-2] < 0.7
    assert cells[1, 2] == scores(lp.sweep(states[:, :, 1], labels), "accuracy")[2]
    assert lp.locate(states, states[0, :, 3, 0], probe="ridge").best == (0, 3)


def test_a_position_map_sees_a_word_only_from_where_it_stands(cli, llama_folder, tmp_path):
    cities = [text.rpartition(" is")[0] for text in lp.cities(120).texts]
    rows = [(f"{city} {['is', 'in'][row % 2]} of of", row % 2) for row, city in enumerate(cities)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(file := tmp_path / "rows.csv")
    job = "locate", file, "--model", llama_folder, "--layers", 0, "--out", tmp_path / "out"
    assert cli(*job, "--by", "position", "--last", 4)[0] == 0
    accuracy = lp.load_result(tmp_path / "out").table.query("metric == 'accuracy'").set_index("position").value
    assert accuracy[-3] == 1 and accuracy[-4] < 0.75
    assert cli(*job)[0] == 0 and lp.load_result(tmp_path / "out").table["head"].unique().tolist() == [0, 1, 2, 3]


def test_a_test_file_and_transfer_from_the_command_line(cli, llama_folder, tmp_path):
    table = pd.read_csv(CITIES)
    table[:80].to_csv(train := tmp_path / "train.csv")
    table[80:120].assign(label=table.label.map({True: "TRUE", False: "FALSE"})).to_csv(
        test := tmp_path / "test.tsv", sep="\t"
    )
    assert cli("sweep", train, "--test", test, "--model", llama_folder, "--out", tmp_path / "sweep")[0] == 0
    examples = lp.load_result(tmp_path / "sweep").examples
    assert examples.query("split == 'test'").text.tolist() == table.statement[80:120].tolist()
    code, said = cli(
        "transfer", train, test, "--group", "city", "--model", llama_folder, "--out", tmp_path / "transfer"
    )
    assert code == 0 and "Fitted on train" in said and "on test" in said


@pytest.mark.parametrize("classes", [2, 4])
def test_after_erasure_a_fresh_probe_is_at_chance(classes):
    labels = np.arange(20_000) % classes
    states = (noise(20_000, 12) + 2 * np.eye(12)[labels]) @ noise(12, 12, seed=1) + 5
    edit = lp.erasure(states[:18_000], labels[:18_000])
    erased = edit.changed(torch.tensor(states).float(), None).numpy()
    before, after = (lp.sweep(own[None, 18_000:], labels[18_000:], controls=False, folds=2) for own in (states, erased))
    assert scores(before, "auroc") > 0.9 and scores(after, "auroc") == pytest.approx(0.5, abs=0.04)
    # The paper's closed form, which shrinkage barely changes with this many rows.
    x = states[:18_000] - states[:18_000].mean(0)
    spectrum, basis = np.linalg.eigh(x.T @ x)
    whiten = basis / np.sqrt(spectrum) @ basis.T
    cross = whiten @ x.T @ np.eye(classes)[labels[:18_000]]
    removed = x @ (np.linalg.inv(whiten) @ cross @ np.linalg.pinv(cross, 1e-8) @ whiten).T
    assert np.linalg.norm(states[:18_000] - erased[:18_000] - removed) < 0.1 * np.linalg.norm(removed)


def copying_model():
    """Layer 1 copies a mark from anywhere in the text to every token, and the head answers from that copy."""
    model = tiny.model(tie_word_embeddings=False)
    yes, no, first, second = (model.tokenizer(word).input_ids[-1] for word in ("+", "-", " is", " in"))
    module = model.module.requires_grad_(False)
    for block in model.blocks:
        block.self_attn.o_proj.weight.zero_(), block.mlp.down_proj.weight.zero_(), block.input_layernorm.weight.fill_(1)
    embedding, attention = module.model.embed_tokens.weight, model.blocks[1].self_attn
    embedding[:, :2], embedding[yes, 0], embedding[no, 0] = 0, 1, -1
    attention.q_proj.weight.zero_(), attention.v_proj.weight.zero_(), module.lm_head.weight.zero_()
    attention.v_proj.weight[0, 0], attention.o_proj.weight[1, 0], module.model.norm.weight[1] = 1, 1, 1
    module.lm_head.weight[first, 1], module.lm_head.weight[second, 1] = 1, -1
    return model


def test_erasure_and_steering_matter_only_where_the_model_reads_the_concept(tmp_path):
    texts = [f"{'-+'[row % 2]}{text}" for row, text in enumerate(lp.cities(1000).texts)]
    rows, options = [(text, row % 2) for row, text in enumerate(texts)], {1: "is", 0: "in"}
    result = lp.load_result(lp.intervene(copying_model(), rows, options).save(tmp_path).parent)
    assert scores(result, "auroc", "no edit") == 1 and scores(result, "target_probability", "no edit") < 0.2
    erased, steered = scores(result, "auroc", "erased"), scores(result, "target_probability", "steered")
    assert erased[0] == 1 and erased[1:].max() < 0.6 and scores(result, "auroc", "erased at random").min() > 0.95
    odds = result.predictions.assign(odds=np.log(result.predictions.p_1 / result.predictions.p_0))
    gaps = odds.query("variant == 'erased'").groupby(["layer", "label"]).odds.mean().unstack().diff(axis=1)[1]
    assert gaps[1:].abs().max() < 0.05 * gaps[0]  # erasure equates the means; skew can still move the AUROC
    assert (
        steered[0] < 0.2
        and steered[1:].min() > 0.8
        and scores(result, "target_probability", "steered at random").max() < 0.4
    )
    assert "random direction at layers 1-3" in result.summary()
    everywhere = lp.intervene(copying_model(), rows, options, position="mean", layers=0)
    assert scores(everywhere, "auroc", "erased") < 0.7


def test_the_intervene_command(cli, llama_folder, tmp_path):
    job = (
        "intervene",
        CITIES,
        "--model",
        llama_folder,
        "--limit",
        80,
        "--template",
        "{text} That is",
        "--out",
        tmp_path / "out",
    )
    code, said = cli(*job, "--option", "true=right")
    assert code == 1 and "another option for each" in said
    assert cli(*job, "--option", "true=right", "--option", "FALSE=wrong")[0] == 0
    assert lp.load_result(tmp_path / "out").settings["options"] == {"False": "wrong", "True": "right"}


def test_transfer_checks_the_splits_that_sets_bring():
    rows = [{"text": f"text {row}", "label": row % 2, "split": ["train", "test"][row // 40]} for row in range(80)]
    swapped = [own | {"split": rows[-1 - row]["split"]} for row, own in enumerate(rows)]
    first, second = ((noise(1, 80, 3), lp.read_examples(own, split="split")) for own in (rows, swapped))
    assert "80 test rows share" in lp.transfer({"a": first, "b": second}).notes[0]
    with pytest.raises(lp.InputError, match="Only some"):
        lp.transfer({"a": first, "b": (noise(1, 80, 3), lp.read_examples(rows))})


def test_an_eraser_takes_tensors():
    assert len(lp.erasure(torch.tensor(noise(40, 5)), torch.arange(40) % 2).direction) == 1


@pytest.mark.parametrize(("probe", "metric"), [("logistic", "accuracy"), ("ridge", "r2")])
def test_two_sweeps_are_compared_row_by_row(probe, metric, cli, tmp_path):
    labels, states = np.arange(400) % 2, noise(2, 400, 3)
    weak, strong = (lp.sweep(states + size * labels[:, None], labels, probe=probe) for size in (0.6, 2))
    folders = [own.save(tmp_path / name).parent for name, own in (("weak", weak), ("strong", strong), ("same", weak))]
    assert cli("compare", *folders, "--out", tmp_path / "out")[0] == 0
    gaps = lp.load_result(tmp_path / "out").table.query("metric.str.endswith('_vs_first')").set_index("sweep")
    wanted = scores(strong, metric)[strong.best_layer] - scores(weak, metric)[weak.best_layer]
    assert gaps.value["strong"] == pytest.approx(wanted) and gaps.low["strong"] > 0
    assert gaps.low["same"] == gaps.high["same"] == 0
    with pytest.raises(lp.InputError, match="cannot be paired"):
        lp.compare({"a": weak, "b": lp.sweep(states, labels, probe=probe, seed=1)})
