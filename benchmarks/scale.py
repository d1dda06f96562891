"""Memory and time with a store, as the rows grow. Needs 12 GB of temporary disk."""

import sys
import tempfile

import numpy as np
import pandas as pd
from common import LAYERPROBE, describe_machine, show, timed_process

import layerprobe as lp
from layerprobe.hooks.store import Store

MODEL = "EleutherAI/pythia-70m"
LAYERS, ROWS, UNITS, SHARD = 32, 20_000, 4096, 400


def growing(scratch):
    """Random words, so that a larger file shares hardly more prefixes. The label is whether one word is there."""
    chance, rows = np.random.default_rng(0), []
    words = sorted(word[1:] for word in lp.load_model(MODEL, lazy=True).tokenizer.vocab if word[1:].isalpha())
    start_up = None
    for count in (50, 5_000, 50_000):
        labels, drawn = chance.integers(2, size=count), chance.integers(len(words), size=(count, 7))
        texts = [
            " ".join([*(words[i] for i in row), "not" * label, "true"])
            for row, label in zip(drawn, labels, strict=True)
        ]
        pd.DataFrame({"text": texts, "label": labels}).to_csv(file := f"{scratch}/{count}.csv", index=False)
        options = [file, "--model", MODEL, "--store", f"{scratch}/store-{count}", "--out", f"{scratch}/out"]
        seconds, memory, _ = timed_process(LAYERPROBE, "sweep", *options)
        start_up = start_up or seconds
        rows.append({"rows": count, "seconds": seconds, "ms a row": 1000 * (seconds - start_up) / count, "GB": memory})
    print("layerprobe sweep on pythia-70m (0.28 GB). Time a row leaves out the start-up, taken from 50 rows.")
    show(rows)


def sweep_synthetic_store(folder):
    chance, names = np.random.default_rng(0), [f"resid_post.{layer}" for layer in range(LAYERS)]
    keys, labels = [row.to_bytes(16) for row in range(ROWS)], chance.integers(2, size=ROWS)
    shelf = Store(folder).shelf("0" * 32, {})
    for first in range(0, ROWS, SHARD):
        states = chance.random((LAYERS, SHARD, UNITS), dtype=np.float32)
        states[20, :, :8] += 0.3 * labels[first : first + SHARD, None]
        shelf.write(keys[first : first + SHARD], dict(zip(names, states, strict=True)))
    del states
    acts = lp.Activations(shelf.select(keys, names).read, {"resid_post": tuple(range(LAYERS))}, keys, None, {})
    print(lp.sweep(acts, labels).summary())


def main():
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        growing(scratch)
        seconds, memory, summary = timed_process(sys.executable, __file__, scratch)
    print(f"Writing and sweeping {LAYERS} x {ROWS} x {UNITS}, signal in layer 20: {seconds:.0f} s, {memory:.2f} GB")
    print(summary)


if __name__ == "__main__":
    sweep_synthetic_store(sys.argv[1]) if sys.argv[1:] else main()
