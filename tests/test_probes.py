"""The solver and the estimators against scikit-learn and closed forms."""

from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import layerprobe as lp
from layerprobe.gumbel import draw_k, gumbel
from layerprobe.probes import penalties, solver
from layerprobe.probes.calibration import fit_temperature
from layerprobe.probes.penalties import CS, fit_logistic
from layerprobe.probes.sample_k import unit_scores
from layerprobe.probes.splits import linked_groups, partition


def problem(rows, units, classes, seed=0):
    """Correlated units of very different scales, as in a residual stream."""
    chance = np.random.default_rng(seed)
    latent = chance.normal(size=(rows, units))
    labels = (latent[:, :classes] * 2 + chance.gumbel(size=(rows, classes))).argmax(1)
    mixed = latent / np.arange(1, units + 1) ** 0.7 @ chance.normal(size=(units, units))
    return (mixed * np.exp(chance.normal(size=units)) + chance.normal(size=units) * 5).astype(np.float32), labels


def tight(C):
    return LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-10, max_iter=10_000)


@pytest.mark.parametrize("C", CS)
@pytest.mark.parametrize(
    ("rows", "units", "classes"),
    [(400, 20, 2), (200, 300, 2), (400, 150, 2), (300, 160, 5), (150, 400, 2), (60, 300, 3)],
)
def test_probabilities_match_tightly_converged_scikit_learn(rows, units, classes, C):
    X, y = problem(rows + 100, units, classes)
    ours = lp.LogisticProbe(Cs=[C]).fit(X[:rows], y[:rows])
    theirs = make_pipeline(StandardScaler(), tight(C)).fit(X[:rows].astype(float), y[:rows])
    assert np.abs(ours.predict_proba(X) - theirs.predict_proba(X.astype(float))).max() < 1e-3


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 4])
def test_classes_that_lie_far_apart_converge_too(classes):
    chance, y = np.random.default_rng(0), np.arange(300) % classes
    X = chance.normal(size=(300, 200)) + chance.normal(size=(classes, 200))[y]
    ours, theirs = lp.LogisticProbe().fit(X, y), make_pipeline(StandardScaler(), tight(100)).fit(X, y)
    between = (X[1:] + X[:-1]) / 2  # where the probabilities are not saturated
    assert ours.C_ == 100 and np.abs(ours.predict_proba(between) - theirs.predict_proba(between)).max() < 1e-3


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 2), (2, 3), (3, 4)])
def test_the_penalty_and_inner_predictions_are_those_of_cross_validation(seed, classes):
    X, y = problem(250, 30 + 50 * seed, classes, seed)
    X, folds = StandardScaler().fit_transform(X.astype(float)), np.arange(250) % 5
    inner = {C: cross_val_predict(tight(C), X, y, cv=PredefinedSplit(folds), method="predict_proba") for C in CS}
    chosen = fit_logistic(torch.tensor(X).float()[None, None], torch.tensor(y), torch.tensor(folds))
    assert min(CS, key=lambda C: log_loss(y, inner[C])) == chosen.C
    assert chosen.converged
    assert np.abs(chosen.out_of_fold[0].exp().numpy() - inner[chosen.C]).max() < 1e-3


@parametrize_with_checks([lp.LogisticProbe(), lp.MassMeanProbe()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("probe", [lp.LogisticProbe(), lp.MassMeanProbe()])
def test_probes_work_in_a_pipeline(probe):
    X, y = problem(300, 20, 3)
    pipeline = make_pipeline(StandardScaler(), PCA(10, whiten=True), probe)
    assert cross_val_score(pipeline, X, np.array(["a", "b", "c"])[y], cv=3).mean() > 0.6


def test_a_fit_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning):
        lp.LogisticProbe().fit(*problem(100, 20, 2))


def test_mass_mean_is_discriminant_analysis_along_the_difference_of_means():
    X, y = problem(2000, 10, 2)
    direction = X[y == 1].mean(0) - X[y == 0].mean(0)
    along = (X @ direction)[:, None].astype(float)
    wanted = LinearDiscriminantAnalysis().fit(along, y).predict_proba(along)
    assert np.abs(lp.MassMeanProbe().fit(X, y).predict_proba(X) - wanted).max() < 1e-3


def test_a_planted_temperature_is_recovered():
    chance = np.random.default_rng(0)
    logits = chance.normal(size=(20_000, 3)) * 2
    labels = (logits + chance.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits * 2.5, labels) == pytest.approx(2.5, rel=0.03)


def test_unit_scores_are_the_root_of_anova_f_inside_each_fold():
    X, y = problem(200, 12, 3)
    X, folds = StandardScaler().fit_transform(X), np.arange(200) % 5
    wanted = [np.sqrt(f_classif(X[folds != fold].astype(float), y[folds != fold])[0]) for fold in range(6)]
    np.testing.assert_allclose(unit_scores(torch.tensor(X), y, folds), wanted, rtol=2e-3)


def test_draws_follow_sampling_without_replacement():
    scores = torch.tensor([2.0, 1.0, 0.0])
    noise = gumbel(torch.rand(100_000, 3, generator=torch.Generator().manual_seed(0)))
    for temperature, wanted in {0: [1, 0, 0], 1: [0.702, 0.245, 0.053], 1e6: [1 / 3] * 3}.items():
        pairs = Counter(draw_k(scores, 2, temperature, noise).sum(1).tolist())
        assert [pairs[total] / 100_000 for total in (1, 2, 3)] == pytest.approx(wanted, abs=0.005)


@pytest.mark.parametrize("seed", range(10))
def test_partitions_keep_groups_whole_and_classes_in_proportion(seed):
    chance = np.random.default_rng(seed)
    groups, labels = chance.integers(200, size=800), chance.choice(3, 800, p=[0.7, 0.2, 0.1])
    parts = partition(labels, groups, [0.75, 0.25], seed)
    assert not set(groups[parts == 0]) & set(groups[parts == 1])
    assert [parts[labels == label].mean() for label in range(3)] == pytest.approx([0.25] * 3, abs=0.04)
    assert not np.array_equal(parts, partition(labels, groups, [0.75, 0.25], seed + 1))


def test_rows_linked_through_other_rows_are_one_group():
    assert linked_groups(4, ["a", "a", "b", "c"], [1, 2, 2, 3]).tolist() == [0, 0, 0, 1]


def test_rows_without_a_mistake_leave_the_temperature_alone():
    logits = np.array([[2.0, 0.0]] * 10)
    assert fit_temperature(logits, np.zeros(10, dtype=int)) == 1
    assert fit_temperature(logits, np.arange(10) // 9) == pytest.approx(2 / np.log(9), rel=1e-3)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("Cs", [[100.0], [0.01, 0.011, 1.0]])
def test_many_rows_with_their_own_preconditioner_match_scikit_learn(classes, Cs):
    chance = np.random.default_rng(0)
    labels, mixing = chance.geometric(0.5, 1400) % classes, np.eye(130) + 0.1 * chance.normal(size=(130, 130))
    X = (chance.normal(size=(1400, 130)) + 2 * np.eye(130)[labels]) @ mixing
    X = (X - X.mean(0)) / X.std(0)
    probe = lp.LogisticProbe(Cs).fit(X, labels)
    oracle = LogisticRegression(alpha=1 / probe.C_, solver="newton-cholesky", tol=1e-10).fit(X, labels)
    np.testing.assert_allclose(probe.predict_proba(X), oracle.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("signal", [0, 0.15, 3])
def test_one_large_fold_rules_out_no_penalty_that_all_folds_would_choose(signal):
    chance = np.random.default_rng(0)
    labels, folds = chance.integers(3, size=5000), np.arange(5000) % 5
    X = chance.normal(size=(5000, 130)) + signal * np.eye(130)[labels]
    job = torch.tensor(X).float()[None, None], torch.tensor(labels), torch.tensor(folds)
    each = {C: fit_logistic(*job, [C]).out_of_fold[0] for C in CS[:5]}
    wanted, found = max(each, key=lambda C: each[C][range(5000), labels].mean()), fit_logistic(*job)
    assert wanted == found.C
    torch.testing.assert_close(found.out_of_fold[0].exp(), each[wanted].exp(), atol=1e-3, rtol=0)


def test_copies_and_constant_rows_in_a_wide_layer():
    X, y = problem(80, 400, 2)
    copies, labels = np.tile(X[:40], (2, 1)), np.tile(y[:40], 2)
    theirs = make_pipeline(StandardScaler(), tight(1)).fit(copies.astype(float), labels).predict_proba(X.astype(float))
    assert np.abs(lp.LogisticProbe(Cs=[1]).fit(copies, labels).predict_proba(X) - theirs).max() < 1e-3
    flat = fit_logistic(torch.zeros(1, 1, 80, 400), torch.tensor(y), torch.arange(80) % 5).weights[0, 0]
    assert not flat[:-1].any() and flat[-1].sigmoid() == pytest.approx(y.mean(), abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_giving_up_on_a_penalty_never_loses_the_best(seed):
    X, y = problem(240, [30, 200][seed % 2], 2 + seed % 3, seed)
    X[:, :4] += seed * X.std(0)[:4] * np.eye(4)[y] / 2  # from overlapping classes to separate ones
    job = torch.tensor(StandardScaler().fit_transform(X))[None, None], torch.tensor(y), torch.arange(240) % 5
    losses = [-fit_logistic(*job, [C]).out_of_fold[0, range(240), y].mean() for C in CS]
    assert CS[np.argmin(losses)] == fit_logistic(*job).C


@pytest.mark.parametrize("seed", [1, 3])
def test_a_penalty_whose_first_steps_overshoot_is_not_given_up(seed):
    chance = np.random.default_rng(seed)
    latent = chance.normal(size=(600, 768))
    X = StandardScaler().fit_transform(latent / np.arange(1, 769) ** 0.8 @ chance.normal(size=(768, 768)))
    job = torch.tensor(X).float()[None, None], torch.tensor(latent[:, :3].argmax(1)), torch.arange(600) % 5
    chosen, stronger = (fit_logistic(*job, Cs).out_of_fold[0, range(600), job[1]].mean() for Cs in (CS, [0.01]))
    assert chosen > 0.9 * stronger


def test_a_penalty_that_only_its_rough_solution_favours_is_not_chosen(monkeypatch):
    X, y = problem(200, 100, 2)
    job = torch.tensor(StandardScaler().fit_transform(X))[None, None], torch.tensor(y), torch.arange(200) % 5
    wanted, rank = fit_logistic(*job).C, penalties._Problem.finalists
    monkeypatch.setattr(
        penalties._Problem, "finalists", lambda *given: ([CS[-1]], (own := rank(*given))[1][:, :, :1], own[2])
    )
    assert fit_logistic(*job).C == wanted < CS[-1]
