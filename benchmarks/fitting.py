"""Choosing the penalty and fitting a probe at every layer: layerprobe against LogisticRegressionCV."""

import tempfile

import numpy as np
import torch
from common import MODEL, cities, describe_machine, parser, random_7b, show, timed, trec
from joblib import Parallel, delayed, parallel_config
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from layerprobe.analysis.sweep.protocol import make_protocol
from layerprobe.probes.crossfit import cross_fit
from layerprobe.probes.estimators import Scaling
from layerprobe.probes.penalties import CS
from layerprobe.workers import share


def cross_validated(train, labels, folds, test):
    scaler = StandardScaler().fit(train)
    search = LogisticRegressionCV(
        alphas=1 / np.array(CS),
        cv=PredefinedSplit(folds),
        scoring="neg_log_loss",
        l1_ratios=(0,),
        max_iter=1000,
    ).fit(scaler.transform(train), labels)
    return 1 / float(search.alpha_), search.predict_proba(scaler.transform(test))


def converged(train, labels, C, test):
    scaler = StandardScaler().fit(train.astype(float))
    fit = LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-9, max_iter=1000).fit(
        scaler.transform(train), labels
    )
    return fit.predict_proba(scaler.transform(test))


def batched(train, labels, folds, test, device):
    train, test = torch.from_numpy(train).to(device), torch.from_numpy(test).to(device)
    scaling = Scaling.of(train)
    fit = cross_fit(lp.LogisticProbe(), scaling(train)[None, None], scaling(test)[None], labels, folds)
    return fit.C, np.exp(fit.test)


def compare(name, acts, examples, device):
    protocol = make_protocol(examples.labels, [acts.keys], examples.groups)
    (train, test, folds), array = protocol.splits[0], acts.tensor().numpy()
    labels, cores = protocol.labels[train], torch.get_num_threads()

    def fit(layer):
        return batched(layer[train], labels, folds, layer[test], device)

    if device == "cuda":
        fit(array[0])  # to warm up
    seconds, ours = timed(share, fit, list(array), name, "layer", cores if device == "cpu" else 1)
    whole, _ = timed(lp.sweep, acts, examples, controls=False, device=device)
    checked = range(1, len(array), 6)  # converging scikit-learn tightly is slow
    with parallel_config("loky", inner_max_num_threads=1), Parallel(cores) as parallel:
        # First, so that the workers have started before the timing does.
        exact = parallel(delayed(converged)(array[i, train], labels, ours[i][0], array[i, test]) for i in checked)
        taken, theirs = timed(parallel, (delayed(cross_validated)(x[train], labels, folds, x[test]) for x in array))
    return {
        "data": f"{name}, {len(train)} x {array.shape[2]}",
        "layerprobe s": seconds,
        "scikit-learn s": taken,
        "ratio": taken / seconds,
        "with metrics and intervals s": whole,
        "same C": sum(np.isclose(mine[0], other[0]) for mine, other in zip(ours, theirs, strict=True)),
        "our error": np.abs(np.array([ours[i][1] for i in checked]) - exact).max(),
        "their error": np.abs(np.array([theirs[i][1] for i in checked]) - exact).max(),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--store", help="keeps the activations between runs")
    options = arguments.parse_args()
    describe_machine()
    model, device = (random_7b(), "cuda") if options.gpu else (lp.load_model(MODEL, lazy=True), "cpu")
    inputs = {"cities": cities(options.data), "TREC": trec(options.data, 2000)}
    with tempfile.TemporaryDirectory() as scratch:
        store = options.store or scratch
        for name, rows in inputs.items():
            show([compare(name, lp.capture(model, rows.texts, store=store), rows, device)])


if __name__ == "__main__":
    main()
