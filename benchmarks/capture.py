"""States of every layer, against a plain loop: Hugging Face with hooks, sorted batches and no head."""

from functools import partial

import pandas as pd
from common import BERT, GPT2, TREEBANK, Case, product_flops
from plain import plain_loop

import layerprobe as lp


def mmlu(data, subject, part):
    table = pd.read_csv(data / f"mmlu/{part}/{subject}_{part}.csv", header=None, keep_default_na=False)
    return [("{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:".format(*row), row[5]) for row in table.to_numpy()]


def relative_error(ours, theirs):
    return float(((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).max())


def cases(bench):
    model, scale = bench.model(GPT2), bench.scale
    shots = "".join(f"{question} {answer}\n\n" for question, answer in mmlu(bench.data, "high_school_biology", "dev"))
    inputs = {
        "of SST-2": lp.read_examples(bench.data / "sst2/train.tsv", limit=150 * scale).texts,
        "long law questions": [own for own, _ in mmlu(bench.data, "professional_law", "test")[: 8 * scale]],
        "questions after five shots": [
            shots + own for own, _ in mmlu(bench.data, "high_school_biology", "test")[: 5 * scale]
        ],
    }
    for name, texts in inputs.items():
        yield Case(
            "Capture",
            f"{len(texts):,} {name}",
            lambda texts=texts: lp.capture(model, texts).tensor(),
            {"plain loop": partial(plain_loop, model, texts, None)},
            bench.command("capture", bench.file({"text": texts}), "--model", GPT2),
            relative_error,
            product_flops(model, model.tokenizer(texts).input_ids, depth=-1),
            loads=GPT2,
        )
    model, words, spans = bench.model(BERT), lp.read_examples(bench.data / TREEBANK, limit=60 * scale), {}
    for text, span in zip(words.texts, words.spans, strict=True):
        spans.setdefault(text, []).append(span)
    texts, flat = [text for text, own in spans.items() for _ in own], [span for own in spans.values() for span in own]
    yield Case(
        "Capture of words",
        f"{len(spans):,} sentences",
        lambda: lp.capture(model, texts, spans=flat).tensor(),
        {"plain loop": partial(plain_loop, model, list(spans), list(spans.values()))},
        bench.command("capture", bench.data / TREEBANK, "--limit", len(spans), "--model", BERT),
        relative_error,
        product_flops(model, model.tokenizer(list(spans)).input_ids),
        loads=BERT,
    )
