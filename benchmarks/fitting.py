"""Probes against scikit-learn at its best: the same folds and penalties, a thread for each fit, layers in parallel.

Our times include the metrics and their intervals. Its times do not.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from common import BERT, GPT2, SMOL, TREEBANK, Case, product_flops
from joblib import Parallel, delayed, parallel_config
from plain import plain_loop
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.model_selection import PredefinedSplit
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler, scale

import layerprobe as lp
from layerprobe.analysis.sweep.rows import Rows
from layerprobe.probes.penalties import CS
from layerprobe.probes.ridge import ALPHAS


def searched(train, labels, folds):
    options = {"cv": PredefinedSplit(folds), "scoring": "neg_log_loss", "l1_ratios": (0,), "max_iter": 1000}
    return LogisticRegressionCV(alphas=1 / np.array(CS), **options).fit(train, labels)


def logistic(train, labels, folds, test):
    return searched(train, labels, folds).predict_proba(test)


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


def with_sample_k(train, labels, folds, test):
    """Units are ranked inside each fold. A variant's first draw chooses its penalty, as ours does."""
    fits, settings = [folds != fold for fold in range(folds.max() + 2)], lp.SampleK()
    scores = [scale(np.nan_to_num(f_classif(train[rows], labels[rows])[0]).clip(0) ** 0.5) for rows in fits]
    noise = np.random.default_rng(0).gumbel(size=(settings.draws, train.shape[1]))
    for temperature in (0, *settings.temperatures):
        for draw in range(settings.draws if temperature else 1):
            units = [np.argsort(-own - temperature * noise[draw])[: settings.k] for own in scores]
            if not draw:
                probe = LogisticRegression(alpha=searched(train[:, units[-1]], labels, folds).alpha_, max_iter=1000)
            for rows, own in zip(fits, units, strict=True) if draw else ():
                probe.fit(train[rows][:, own], labels[rows]).predict_proba(train[:, own])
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


def fitted(feature, input, acts, examples, fit, command=None, goal=2, **options):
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
    return Case(feature, input, ours, peers, command, predictions_gap, batched=False, goal=goal)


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
        product_flops(model, model.tokenizer(examples.texts).input_ids, depth=-1),
        goal=5,
        loads=SMOL,
    )


def cases(bench):
    lines = (bench.data / "trec/train_5500.label").read_text("latin-1").splitlines()[: 400 * bench.scale]
    fine, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    captured = partial(lp.capture, bench.model(GPT2), texts, site=["resid_post", "z"], store=bench.kept())
    acts, columns = captured(), {"text": texts, "kind": fine, "person": [own[:3] == "HUM" for own in fine]}
    kinds, people = (lp.read_examples(columns, label=name) for name in ("kind", "person"))
    job = bench.file(columns), "--model", GPT2, "--store", bench.store, "--label"
    sweep = partial(bench.command, "sweep", "--no-controls", *job)

    def on(count):
        return f"{len(texts):,} of TREC, {count} layers"

    two = captured(layers=[1, 4])["resid_post"]
    yield fitted("Sweep, many classes", on(2), two, kinds, logistic, sweep("kind", "--layers", "1,4"))
    wide = lp.Activations.of_array(np.stack([np.hstack(acts[site].tensor().flatten(2)) for site in acts.site_layers]))
    yield fitted("Sweep, 4,608 units", on(2), wide, people, logistic)
    extras = {"sample_k": ("sample_k", with_sample_k), "mlp": ("an MLP", with_mlp), "mdl": ("MDL", with_mdl)}
    for option, (name, peer) in extras.items():
        command = sweep("person", f"--{option.replace('_', '-')}")
        yield fitted(f"Sweep with {name}", on(6), acts["resid_post"], people, peer, command, **{option: True})
    yield fitted("Head map", on(6), acts["z"], people, logistic, bench.command("locate", *job, "person"))


def words(bench):
    read = partial(lp.read_examples, file := bench.data / TREEBANK, limit=200 * bench.scale)
    job = file, "--limit", 200 * bench.scale, "--model", BERT, "--position", "mean", "--store", bench.store
    every = range(0, 12, 3 if bench.gpu else 1)
    for feature, label, peer, layers, probe in (
        ("Ridge sweep", "id", ridge, every, "ridge"),
        ("Word-level sweep", "upos", logistic, every if bench.scale == 1 else [3, 9], "logistic"),  # the peer is slow
    ):
        acts = lp.capture(bench.model(BERT), read(), position="mean", layers=layers, store=bench.kept())
        options = "--label", label, "--probe", probe, "--layers", ",".join(map(str, layers)), "--no-controls"
        input, command = f"{len(acts):,} words, {len(layers)} layers", bench.command("sweep", *job, *options)
        yield fitted(feature, input, acts, read(label=label), peer, command, goal=3, probe=probe)
