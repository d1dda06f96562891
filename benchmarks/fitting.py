"""Probes against scikit-learn at its best: the same folds and penalties, a thread for each fit, layers in parallel.

Our times include the metrics and their intervals. Its times do not.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from capture import plain_loop
from common import BERT, GPT2, SMOL, TREEBANK, Case, product_flops
from joblib import Parallel, delayed, parallel_config
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.model_selection import PredefinedSplit
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from layerprobe.analysis.sweep.rows import Rows
from layerprobe.probes.penalties import CS
from layerprobe.probes.ridge import ALPHAS


def logistic(train, labels, folds, test):
    options = {"cv": PredefinedSplit(folds), "scoring": "neg_log_loss", "l1_ratios": (0,), "max_iter": 1000}
    return LogisticRegressionCV(alphas=1 / np.array(CS), **options).fit(train, labels).predict_proba(test)


def ridge(train, labels, folds, test):
    """A copy of the target for each alpha, so that X'X is made once a fold. RidgeCV would make it for each alpha."""
    train, errors = train.astype(float), 0
    for held in (folds == fold for fold in np.unique(folds)):
        fitted = Ridge(np.array(ALPHAS)).fit(train[~held], np.tile(labels[~held, None], len(ALPHAS)))
        errors += np.square(fitted.predict(train[held]) - labels[held, None]).sum(0)
    return Ridge(ALPHAS[errors.argmin()]).fit(train, labels).predict(test)


def with_mlp(train, labels, folds, test):
    """One fit for each fold, which a temperature needs, and one for the test rows."""
    for rows in (folds != fold for fold in range(folds.max() + 2)):
        MLPClassifier((128,), batch_size=128, early_stopping=True, random_state=0).fit(train[rows], labels[rows])
    return logistic(train, labels, folds, test)


def with_mdl(train, labels, folds, test):
    for known in (len(train) >> power for power in range(1, 11) if len(train) >> power >= 8):
        if len(set(labels[:known])) > 1:
            LogisticRegression(alpha=100, max_iter=1000).fit(train[:known], labels[:known]).predict_proba(
                train[known : 2 * known]
            )
    return logistic(train, labels, folds, test)


def scaled(fit, train, labels, folds, test):
    scaler = StandardScaler().fit(train)
    return fit(scaler.transform(train), labels, folds, scaler.transform(test))


def in_parallel(fit, layers, protocol, size=None):
    (train, test, folds), labels = protocol.splits[0], protocol.labels
    with parallel_config("loky", inner_max_num_threads=1):
        jobs = (delayed(scaled)(fit, own[train], labels[train], folds, own[test]) for own in layers)
        return np.concatenate(Parallel(torch.get_num_threads())(jobs))


def predictions_gap(result, theirs):
    """The mean difference in the predictions. Most of it is scikit-learn's looser convergence."""
    rows = result.predictions.query("variant == 'probe'") if "variant" in result.predictions else result.predictions
    ours = rows.filter(like="p_") if theirs.ndim == 2 else rows.predicted
    return float(np.abs(ours.to_numpy() - theirs).reshape(len(ours), -1).max(1).mean())


def fitted(feature, input, acts, examples, fit, command=None, **options):
    protocol = Rows.of(acts, examples).protocol(None, 0.25, 0, numeric=fit is ridge)
    layers, names = acts.tensor().numpy(), [f"{acts.site}.{layer}" for layer in acts.layers]
    acts = replace(acts, read=dict(zip(names, layers, strict=True)).get, signature=None)  # in memory, as its are
    is_map, noise = layers.ndim == 4, np.random.default_rng(0).normal(size=(len(acts), 2))
    layers = [part for own in layers for part in own.swapaxes(0, 1)] if is_map else layers
    in_parallel(lambda train, labels, folds, test: test, [noise] * 16, protocol)  # so that its workers have started
    ours = (
        partial(lp.locate, acts, examples) if is_map else partial(lp.sweep, acts, examples, controls=False, **options)
    )
    peers = {"scikit-learn": partial(in_parallel, fit, layers, protocol)}
    return Case(feature, input, ours, peers, command, predictions_gap, batched=False)


def cities(bench):
    if bench.scale > 1:
        return
    model, file = bench.model(SMOL), bench.data / "true_false/cities.csv"
    examples = lp.read_examples(file, group="city")
    protocol = Rows.of(np.arange(len(examples))[None, :, None], examples).protocol(None, 0.25, 0)
    yield Case(
        "Capture and sweep",
        f"{len(examples):,} cities",
        lambda: lp.sweep(lp.capture(model, examples), examples, controls=False),
        {
            "plain loop, scikit-learn": lambda size: in_parallel(
                logistic, plain_loop(model, examples.texts, None, size).numpy(), protocol
            )
        },
        bench.command("sweep", file, "--group", "city", "--model", SMOL, "--no-controls"),
        predictions_gap,
        product_flops(model, model.tokenizer(examples.texts).input_ids),
    )


def cases(bench):
    lines = (bench.data / "trec/train_5500.label").read_text("latin-1").splitlines()[: 400 * bench.scale]
    fine, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    acts = lp.capture(
        bench.model(GPT2), texts, site=["resid_post", "z"], layers=[1, 4], store=None if bench.gpu else bench.store
    )
    kinds, people = (
        lp.read_examples({"text": texts, "label": own}) for own in (fine, [own[:3] == "HUM" for own in fine])
    )
    input, states = f"{len(texts):,} of TREC, 2 layers", acts["resid_post"]
    yield fitted("Sweep, many classes", input, states, kinds, logistic)
    yield fitted("Sweep with an MLP", input, states, people, with_mlp, mlp=True)
    yield fitted("Sweep with MDL", input, states, people, with_mdl, mdl=True)
    yield fitted("Head map", input, acts["z"], people, logistic)


def words(bench):
    model, store = bench.model(BERT), None if bench.gpu else bench.store
    examples = lp.read_examples(bench.data / TREEBANK, limit=200 * bench.scale)
    layers = range(0, 12, 3) if bench.gpu else None
    acts = lp.capture(model, examples, position="mean", layers=layers, store=store)
    places = lp.read_examples(bench.data / TREEBANK, label="id", limit=200 * bench.scale)
    yield fitted("Ridge sweep", f"{len(acts):,} words, {len(acts.layers)} layers", acts, places, ridge, probe="ridge")
    if bench.scale > 1:  # scikit-learn takes minutes a layer
        acts = lp.capture(model, examples, position="mean", layers=[3, 9], store=store)
    yield fitted("Word-level sweep", f"{len(acts):,} words, {len(acts.layers)} layers", acts, examples, logistic)
