"""Scores against scikit-learn, and intervals against their coverage."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics

import layerprobe as lp
from layerprobe.analysis.metrics import Bootstrap


def looped_ece(confidence, correct, weights):
    inside = [(confidence > low / 10) & (confidence <= (low + 1) / 10) for low in range(10)]
    return sum(abs((weights * (confidence - correct))[rows].sum()) for rows in inside) / weights.sum()


def test_ece_at_the_edges_of_its_bins():
    assert lp.ece([0.92, 1.0], [1, 0]) == pytest.approx(0.46)
    assert lp.ece([0.0, 0.08], [1, 0]) == pytest.approx(0.46)
    assert lp.ece([0.25, 0.3, 0.7, 0.65], [1, 0, 0, 1]) == pytest.approx((0.45 + 0.35) / 4)
    assert lp.ece([0.6, 0.7, 0.8, 0.9], [1, 1, 0, 1], 2, equal_mass=True) == pytest.approx(0.35)


@pytest.mark.parametrize("arguments", [([30, 40], [0, 1]), ([0.5], [2]), ([0.5], [0, 1]), ([], []), ([np.nan], [1])])
def test_ece_refuses_what_is_not_confidence_and_correctness(arguments):
    with pytest.raises(lp.InputError):
        lp.ece(*arguments)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_sample_and_each_resample_score_as_in_scikit_learn(classes):
    chance = np.random.default_rng(classes)
    logs = log_softmax(chance.normal(size=(200, classes)) * 2, axis=1)[chance.integers(200, size=300)]  # with ties
    labels, groups = (logs + chance.gumbel(size=logs.shape)).argmax(1), chance.integers(100, size=300)
    bootstrap = Bootstrap(groups, 0, resamples=100)
    scores, all_weights = bootstrap.score(logs, labels, ranked=True), bootstrap.samples(lambda weights: weights)
    p, predicted = np.exp(logs), logs.argmax(1)
    assert (all_weights[:, 0] == 1).all()
    for resample in (0, 1, 100):
        weights = all_weights[:, resample]
        assert all(len(set(weights[groups == group])) == 1 for group in set(groups))
        weighted = {"sample_weight": weights}
        wanted = {
            "accuracy": metrics.accuracy_score(labels, predicted, **weighted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **weighted),
            "auroc": metrics.roc_auc_score(labels, p if classes > 2 else p[:, 1], multi_class="ovr", **weighted),
            "nll": metrics.log_loss(labels, p, **weighted),
            "brier": metrics.brier_score_loss(labels, p, scale_by_half=False, **weighted),
            "ece": looped_ece(p.max(1), predicted == labels, weights),
        }
        assert {name: values[resample] for name, values in scores.items()} == pytest.approx(wanted)


def test_auroc_survives_saturated_probabilities():
    logs = log_softmax(np.array([[0.0, 30], [0, 40], [0, 800], [0, 900]]), axis=1)
    scores = Bootstrap(np.arange(4), 0, resamples=100).score(logs, np.array([0, 0, 0, 1]), ranked=True)
    assert scores["auroc"][0] == 1


@pytest.mark.parametrize("count", [3, 8, 80])
def test_intervals_cover_the_truth_when_rows_come_in_groups(count):
    chance, groups, covered = np.random.default_rng(0), np.repeat(np.arange(count), 20), 0
    bootstrap, logs = Bootstrap(groups, 0), np.log(np.tile([0.9, 0.1], (len(groups), 1)))
    for _ in range(200):
        wrong = chance.random(len(groups)) > chance.uniform(0.45, 0.95, count)[groups]
        _, low, high = bootstrap.estimate("accuracy", bootstrap.score(logs, wrong * 1)["accuracy"])
        covered += low <= 0.7 <= high
    assert 180 <= covered <= 198


def test_joint_intervals_allow_for_many_settings_with_one_reference():
    chance, bootstrap, alarms = np.random.default_rng(0), Bootstrap(np.arange(128), 0, resamples=500), 0
    weights = bootstrap.samples(lambda weights: weights)
    for _ in range(200):
        reference, *settings = chance.random((41, 128)) < chance.random(128)
        joint = bootstrap.joint_estimates((np.array(settings, float) - reference) @ weights / 128)
        alarms += any(low > 0 or high < 0 for _, low, high in joint)
    assert 2 <= alarms <= 20


def test_the_floor_is_the_ece_of_a_calibrated_predictor():
    chance = np.random.default_rng(0)
    confidence = chance.uniform(0.5, 1, 300)
    simulated = np.mean([lp.ece(confidence, chance.random(300) < confidence) for _ in range(1000)])
    assert Bootstrap(np.arange(300), 0, resamples=100).ece_floor(confidence).value == pytest.approx(simulated, rel=0.08)
