"""Is it the model or the probe? What can be had without a model, from random labels, and from few examples."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from layerprobe.probes.calibration import LogProbabilities, log_loss
from layerprobe.probes.crossfit import Fit, averaged, fit_any
from layerprobe.probes.penalties import fit_logistic
from layerprobe.probes.solver import log_probabilities
from layerprobe.probes.splits import Codes

_WORD_CS = (0.01, 1.0, 10.0, 100.0)
_FIRST_BLOCK = 8  # examples, at least


def fit_majority(labels: Codes, n_test: int) -> Fit:
    prior = np.log(np.bincount(labels) / len(labels))
    return Fit(np.tile(prior, (n_test, 1)), float(-prior[labels].mean()), temperature=1.0)


def fit_word_majority(train: Codes, test: Codes, labels: Codes) -> Fit:
    """Each word's labels in training, and one more count that is spread as all labels are."""
    shape = np.append(train, test).max() + 1, labels.max() + 1
    counts = coo_array((np.ones(len(labels)), (train, labels)), shape).tocsr()[test] + np.bincount(labels) / len(labels)
    return Fit(np.log(counts / counts.sum(1, keepdims=True)), np.nan, temperature=1.0)


def fit_words(
    train: Sequence[str], test: Sequence[str], labels: np.ndarray, folds: Codes, class_weight: object = None
) -> Fit:
    """What the words give away without any model: logistic regression on TF-IDF, or for numbers ridge."""
    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]")
    features, held_out = words.fit_transform(train), words.transform([*test, ""])  # it refuses an empty list
    if labels.dtype.kind == "f":
        splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
        ridge = linear_model.RidgeCV(1 / np.array(_WORD_CS), cv=splits, scoring="neg_mean_squared_error")
        return Fit(ridge.fit(features, labels).predict(held_out)[:-1], -ridge.best_score_, C=1 / ridge.alpha_)
    fits, plain = [features] * (int(folds.max()) + 2), {"max_iter": 1000, "class_weight": class_weight}
    probes = {C: linear_model.LogisticRegression(alpha=1 / C, **plain) for C in _WORD_CS}
    tried = {C: fit_any(probe, fits, held_out[:-1], labels, folds) for C, probe in probes.items()}
    C = min(tried, key=lambda C: log_loss(tried[C][0], labels))
    return averaged(tried[C][0][None], tried[C][1][None], labels, C=C)


def control_labels(words: Codes, labels: Codes, seed: int) -> Codes:
    """Hewitt and Liang's control task: one label for each word type, drawn as the real labels are distributed."""
    return np.random.default_rng([seed, 1]).choice(labels, words.max() + 1)[words]


def fit_at(C: float, train: Tensor, labels: Codes, test: Tensor, classes: int) -> LogProbabilities:
    """One fit, with no folds. Each class gets one more count's worth of probability, as some may not have been seen."""
    seen, codes = np.unique(labels, return_inverse=True)
    probabilities = np.zeros((len(test), classes))
    if len(seen) > 1:
        own = torch.tensor(codes, device=train.device)
        weights = fit_logistic(train[None, None], own, torch.zeros_like(own), [C]).weights[0]
        probabilities[:, seen] = log_probabilities(weights @ F.pad(test, (0, 1), value=1.0).T).exp().cpu()
    else:
        probabilities[:, seen] = 1
    return np.log((len(labels) * probabilities + 1) / (len(labels) + classes))


def online_bits(
    C: float, features: Float[Tensor, "example unit"], labels: Codes, groups: Int[np.ndarray, " example"], seed: int
) -> Float[np.ndarray, " example"]:
    """Each label's length in Voita and Titov's online code. Groups come whole, in a random order."""
    ranks = np.random.default_rng([seed, 2]).permutation(groups.max() + 1)[groups]
    order, classes = np.argsort(ranks, kind="stable"), labels.max() + 1
    halves = [len(order) >> power for power in range(1, 11) if len(order) >> power >= _FIRST_BLOCK]
    edges = np.unique([*np.searchsorted(ranks[order], ranks[order[halves]], "right"), len(order)])
    bits = np.full(len(order), np.log2(classes))
    for start, stop in pairwise(edges):
        known, block = order[:start], order[start:stop]
        logs = fit_at(C, features[known], labels[known], features[block], classes)
        bits[block] = -logs[np.arange(len(block)), labels[block]] / np.log(2)
    return bits
