"""The protocol, on planted signals and on noise."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from layerprobe.probes import solver


def planted(rows=400, units=40, classes=2, seed=0, strengths=(0, 0.7, 2.5, 0.7)):
    """Noise, with the class in the first few units."""
    chance = np.random.default_rng(seed)
    labels = chance.integers(classes, size=rows)
    acts = chance.normal(size=(len(strengths), rows, units)).astype(np.float32)
    acts[:, np.arange(rows), labels] += np.array(strengths)[:, None]
    return acts, labels


def scores(result, variant="probe", metric="accuracy"):
    return result.table.query("variant == @variant and metric == @metric").set_index("layer")


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("probe", ["logistic", "mass_mean", RidgeClassifier(), LogisticRegression()])
def test_a_planted_layer_is_found_and_its_probe_takes_raw_activations(classes, probe):
    acts, labels = planted(classes=classes)
    acts, labels = acts * 7 + 3, labels + 1
    result = lp.sweep(acts, labels, probe=probe)
    assert (result.best_layer, result.tied_layers) == (2, [2])
    assert scores(result).value[2] > 0.85
    rows = result.predictions.query("variant == 'probe' and layer == 2")
    assert (result.probe().predict(acts[2, rows.example]) == rows.predicted).all()
    assert (rows.label == labels[rows.example]).all()
    assert rows.correct.mean() == scores(result).value[2]
    assert lp.ece(rows.confidence, rows.correct) == pytest.approx(scores(result, metric="ece").value[2])
    assert lp.ece(rows.confidence_scaled, rows.correct) == pytest.approx(scores(result, metric="ece_scaled").value[2])


def test_predictions_are_scikit_learns_on_the_training_rows():
    acts, labels = planted(classes=3)
    result = lp.sweep(acts, labels)
    train = (result.examples.split == "train").to_numpy()
    assert train.mean() == pytest.approx(0.75, abs=0.01)
    for fit in result.fits.query("variant == 'probe'").itertuples():
        oracle = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / fit.C, tol=1e-9, max_iter=5000))
        wanted = oracle.fit(acts[fit.layer, train].astype(float), labels[train]).predict_proba(acts[fit.layer, ~train])
        rows = result.predictions.query("variant == 'probe' and layer == @fit.layer")
        assert np.abs(rows[["p_0", "p_1", "p_2"]].to_numpy() - wanted).max() < 1e-3
        calibrated = result.probe(fit.layer, calibrated=True).predict_proba(acts[fit.layer, ~train])
        np.testing.assert_allclose(calibrated.max(1), rows.confidence_scaled, atol=1e-5)


def test_noise_scores_at_chance_in_every_variant():
    acts, labels = planted(rows=600, units=300, strengths=[0] * 4)
    result = lp.sweep(acts, labels, sample_k=lp.SampleK(k=8, draws=2), folds=3)
    accuracy = result.table.query("metric == 'balanced_accuracy'")
    assert accuracy.value.between(0.42, 0.58).all()
    assert accuracy.value.mean() == pytest.approx(0.5, abs=0.02)
    assert (result.fits.inner_nll > 0.66).all()  # units chosen outside the inner folds would score far better
    assert sorted(result.predictions.query("variant == 'probe' and layer == 0").example) == list(range(600))


def test_test_rows_change_no_choice():
    acts, labels = planted()
    test, texts = np.arange(400) % 4 == 0, [f"word{row % 7} other{row}" for row in range(400)]
    options = {"split": np.where(test, "test", "train"), "sample_k": lp.SampleK(k=4, draws=2), "texts": texts}
    first = lp.sweep(acts, labels, **options)
    relabelled = lp.sweep(acts, np.where(test, np.roll(labels, 1), labels), **options)
    moved = lp.sweep(np.where(test[:, None], acts * 3 + 1, acts), labels, **options)
    for other in (relabelled, moved):
        assert other.best_layer == first.best_layer
        pd.testing.assert_frame_equal(other.fits, first.fits, check_exact=True)
    assert relabelled.predictions.p_1.equals(first.predictions.p_1)


def test_copies_stay_on_one_side():
    chance = np.random.default_rng(0)
    acts, labels = chance.normal(size=(1, 20, 64)).repeat(5, axis=1), np.arange(20).repeat(5) % 2
    result = lp.sweep(acts, labels, folds=5)
    assert result.examples.groupby("group").split.nunique().tolist() == [1] * 20
    assert scores(result).value[0] < 0.75
    assert result.fits.query("variant == 'probe'").inner_nll.min() > 0.5  # and in the inner folds
    leaky = lp.sweep(acts, labels, split=["train", "train", "train", "train", "test"] * 20)
    assert "20 test rows share" in leaky.notes[0]


def test_an_array_takes_its_texts_and_source_rows_from_the_examples():
    table = pd.DataFrame({"text": [f"text {row // 5}" for row in range(300)], "label": np.arange(300) // 5 % 2})
    examples = lp.read_examples(table.assign(book=np.arange(300) // 10), group="book", limit=200)
    acts = planted(rows=200)[0]
    found = lp.sweep(acts, examples).examples
    assert found.text.tolist() == table.text[found.source].tolist()
    assert found.group.tolist() == [str(row // 10) for row in found.source]
    assert lp.sweep(acts, lp.read_examples(table[:200])).examples.groupby("text").split.nunique().max() == 1


def test_below_chance_names_the_column_that_cures_it():
    chance = np.random.default_rng(0)
    table = pd.DataFrame({"text": [f"text {row}" for row in range(300)], "label": [0, 1] * 150})
    table["city"] = np.arange(300) // 2
    acts = chance.normal(size=(2, 150, 400)).repeat(2, axis=1) + 0.01 * chance.normal(size=(2, 300, 400))
    assert "could serve: 'city'" in lp.sweep(acts, lp.read_examples(table)).notes[0]
    assert not lp.sweep(acts, lp.read_examples(table, group="city")).notes


def test_controls():
    acts, labels = planted()
    labels = np.where(np.arange(400) < 100, 0, labels)
    result = lp.sweep(acts, labels, texts=[f"{['bad', 'good'][label]} film {row}" for row, label in enumerate(labels)])
    prior = (labels == 0).mean()
    assert scores(result, "words").value.item() == 1
    assert scores(result, "majority").value.item() == pytest.approx(prior, abs=0.01)
    assert scores(result, "majority").index.isna().all()
    assert scores(result, "shuffled", "auroc").value.between(0.33, 0.67).all()
    assert "not clearly above" in result.summary()


def test_sample_k_tells_a_concentrated_concept_from_a_spread_one():
    acts, labels = planted(rows=600, units=400, strengths=(3, 0))
    acts[1] += 1.5 * labels[:, None]
    result = lp.sweep(acts, labels, sample_k=lp.SampleK(k=6, temperatures=[0.3, 100], draws=1), controls=False)
    assert (scores(result, "top_k").value > 0.9).all()
    assert (scores(result, "sample_k (T=0.3)").value > 0.9).all()
    assert (scores(result, "sample_k (T=100.0)").value > 0.7).tolist() == [False, True]
    assert scores(result, "all layers top_k").value.item() > 0.95


def test_all_layers_top_k_joins_what_no_one_layer_holds():
    acts = np.random.default_rng(0).normal(size=(2, 600, 30))
    result = lp.sweep(acts, acts[0, :, 3] + acts[1, :, 7] > 0, sample_k=lp.SampleK(k=2, temperatures=[0]))
    assert scores(result, "all layers top_k").value.item() > 0.95 > 0.85 > scores(result, "top_k").value.max()


def test_the_seed_alone_fixes_the_result():
    acts, labels = planted()
    state, options = torch.get_rng_state(), {"sample_k": lp.SampleK(k=4, draws=2)}
    first = lp.sweep(acts, labels, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert lp.sweep(torch.tensor(acts), list(labels), **options).table.equals(first.table)
    assert not lp.sweep(acts, labels, seed=1, **options).table.equals(first.table)


def test_fits_that_do_not_converge_are_named(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 1)
    assert "did not converge" in lp.sweep(*planted()).notes[0]


def test_labels_in_another_order_than_the_capture_are_refused(llama):
    table = pd.DataFrame({"text": lp.cities().texts[:60], "label": [1, 0] * 30})
    acts = lp.capture(llama, table.text)
    for labels in (table[::-1].label, lp.read_examples(table[::-1])):
        with pytest.raises(lp.InputError, match="not in the order"):
            lp.sweep(acts, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1] * 400}, "needs two classes"),
        ({"labels": [0, 1] * 100}, "200 labels for 400"),
        ({"labels": [0, 1] * 199 + [None, np.nan]}, "No label in rows 398, 399"),
        ({"labels": [0, 1] * 199 + [2, 2]}, "label 2, found in rows 398, 399"),
        ({"labels": [0, "a"] * 200}, "mix numbers and words"),
        ({"labels": range(400)}, "limit is 200"),
        ({"groups": [1, 2, 3, 4] * 100}, "only 4 group"),
        ({"split": ["train", "dev"] * 200}, "'dev' in rows 1, 3"),
        ({"sample_k": lp.SampleK(k=41)}, "has 40 units"),
        ({"split": np.arange(400) < 300}, "Mark each row 'train' or 'test'"),
        ({"probe": lp.LogisticProbe(cv=2)}, "only Cs"),
        ({"probe": "forest"}, "Unknown probe"),
        ({"activations": np.zeros((400, 3))}, r"array\[None\]"),
        ({"activations": np.where(np.arange(400)[:, None] == 5, np.inf, planted()[0])}, "layer 0 in row 5"),
    ],
)
def test_bad_input(options, message):
    acts, labels = planted()
    with pytest.raises(lp.InputError, match=message):
        lp.sweep(**{"activations": acts, "labels": labels} | options)


def test_a_training_scripts_rough_products_reach_no_fit():
    acts, labels = planted(units=200)
    wanted, alone = lp.sweep(acts, labels, sample_k=True), lp.LogisticProbe().fit(acts[2], labels)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found, probe = lp.sweep(acts, labels, sample_k=True), lp.LogisticProbe().fit(acts[2], labels)
            assert torch.is_autocast_enabled("cpu") and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    pd.testing.assert_frame_equal(found.table, wanted.table)
    np.testing.assert_array_equal(probe.coef_, alone.coef_)
