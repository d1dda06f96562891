"""What follows a sweep: transfer, a saved probe on new texts, and erasure with steering."""

from functools import partial

import numpy as np
import pandas as pd
from common import GPT2, Case, Measured, largest_difference, product_flops, timed
from fitting import in_parallel, logistic
from plain import plain_loop, plain_options

import layerprobe as lp
from layerprobe.analysis.sweep.jobs import protocol_of
from layerprobe.hooks.options import tokenize_options

TEMPLATE, WORDS, SCORED_LAYER = "Review: {text}\nSentiment:", {0: "negative", 1: "positive"}, 3


def transfer(bench, model):
    """The peer only fits, which is nearly all the work."""
    sets, files = {}, []
    for name in ("cities", "neg_cities"):
        rows = pd.read_csv(bench.data / f"true_false/{name}.csv")[: 148 * bench.scale]
        files.append(bench.file(rows.assign(part=np.where(rows.index // 2 % 4, "train", "test")), name))
        examples = lp.read_examples(files[-1], group="city", split="part")
        sets[name] = lp.capture(model, examples, store=bench.kept()), examples
    jobs = [(acts.tensor().numpy(), protocol_of(examples, {})) for acts, examples in sets.values()]
    in_parallel(logistic, *jobs[0])  # so that its workers have started
    return Case(
        "Transfer",
        f"2 sets of {len(rows):,} cities",
        partial(lp.transfer, sets),
        {"scikit-learn": lambda size: [in_parallel(logistic, *job) for job in jobs]},
        bench.command(
            "transfer", *files, "--group", "city", "--split", "part", "--model", GPT2, "--store", bench.store
        ),
        lambda ours, theirs: np.mean(
            np.abs(ours.predictions.query("train == test == 'cities'").confidence - theirs[0].max(1))
        ),
        batched=False,
    )


def score(bench, model, reviews):
    known, texts = reviews(limit=100, seed=1), reviews(limit=150 * bench.scale).texts
    result = lp.sweep(lp.capture(model, known, layers=SCORED_LAYER), known, controls=False)
    probe, folder = result.probe(calibrated=True), result.save(bench.scratch / "probe").parent
    return Case(
        "`score`",
        f"{len(texts):,} of SST-2",
        lambda: lp.score(result, texts, model=model, highlight=0).predictions.filter(like="p_"),
        {"plain loop": lambda size: probe.predict_proba(plain_loop(model, texts, None, size, SCORED_LAYER + 1)[-1])},
        bench.command("score", folder, bench.file({"text": texts}), "--highlight", 0),
        flops=product_flops(model, model.tokenizer(texts).input_ids, depth=SCORED_LAYER),
        loads=GPT2,
    )


def plain_intervention(model, examples, size):
    """A layer has six edits, whose passes cost the same. So erasure stands for all, and for the clean pass."""
    (train, test, _), prompts = (
        protocol_of(examples, {}).splits[0],
        [TEMPLATE.format(text=own) for own in examples.texts],
    )
    choices = tokenize_options(model, [prompts[row] for row in test], [list(WORDS.values())] * len(test))

    def fitted():
        states = plain_loop(model, [prompts[row] for row in train], None, size)
        return [lp.erasure(own, np.array(examples.labels)[train]) for own in states]

    def erased(block, eraser):
        def hook(_, args, states):
            states[:, -1] = eraser.changed(states[:, -1].float(), None)

        with block.register_forward_hook(hook):
            return plain_options(model, choices, size)

    once, erasers = timed(fitted)
    seconds, found = timed(lambda: np.concatenate(list(map(erased, model.blocks, erasers, strict=True))))
    return Measured(once + seconds * (6 + 1 / model.n_layers), found)


def cases(bench):
    model, reviews = bench.model(GPT2), partial(lp.read_examples, file := bench.data / "sst2/train.tsv")
    yield transfer(bench, model)
    yield score(bench, model, reviews)
    examples = reviews(limit=60 * bench.scale)
    options = [part for label, word in WORDS.items() for part in ("--option", f"{label}={word}")]
    yield Case(
        "Erasure and steering",
        f"{len(examples):,} of SST-2",
        lambda: lp.intervene(model, examples, WORDS, template=TEMPLATE).predictions.query("variant == 'erased'"),
        {"Hugging Face": partial(plain_intervention, model, examples)},
        bench.command("intervene", file, "--limit", len(examples), "--template", TEMPLATE, *options, "--model", GPT2),
        lambda ours, theirs: largest_difference(ours.filter(like="p_"), theirs),
        loads=GPT2,
    )
