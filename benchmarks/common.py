"""What the benchmarks share: their inputs, a stopwatch, and a description of the machine."""

import argparse
import ctypes
import gc
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
import transformers

import layerprobe as lp
from layerprobe.kernels import linear

SMOL, GPT2, BERT = "HuggingFaceTB/SmolLM2-360M-Instruct", "distilbert/distilgpt2", "google-bert/bert-base-cased"
IMPORTS_ALONE = "no model"
TREEBANK = "ud_english_ewt/en_ewt-ud-dev.conllu"
SHAPES_7B = {
    "llama": {},  # the defaults are Llama-2-7B's
    "granitemoe": {  # OLMoE-1B-7B's
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "attention_multiplier": 128**-0.5,
    },
}
LAYERPROBE = Path(sys.executable).with_name("layerprobe")


class Measured(NamedTuple):
    """A peer that does only a share of its work returns one itself, with the seconds that the whole would take."""

    seconds: float
    outcome: object
    memory: float = np.nan
    is_scaled: bool = True


def largest_difference(ours, theirs):
    return float(np.abs(np.asarray(ours) - np.asarray(theirs)).max())


def incomparable(ours, theirs):
    return np.nan


@dataclass
class Case:
    feature: str
    input: str
    ours: object
    peers: dict  # each takes a batch size
    command: list | None = None
    gap: object = largest_difference
    flops: float | None = None  # in the matrix products that no method can avoid
    batched: bool = True
    goal: int = 2
    loads: str | None = None  # the model that the peer would load, as a program of its own


@dataclass
class Bench:
    data: Path
    scale: int
    gpu: bool
    scratch: Path
    store: str

    def model(self, name, family="llama"):
        return _model(family if self.gpu else name, self.gpu)

    def file(self, columns, name="input"):
        pd.DataFrame(columns).to_csv(path := self.scratch / f"{name}.csv", index=False)
        return path

    def command(self, name, *arguments):
        return [name, *arguments, *(() if name == "capture" else ("--out", tempfile.mkdtemp(dir=self.scratch)))]

    def kept(self):
        return None if self.gpu else self.store


@lru_cache(1)
def _model(name, gpu):
    model = random_7b(name) if gpu else lp.load_model(name, device="cpu")
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    lp.capture(model, lp.cities().texts[:32], site="z" if name == GPT2 else "resid_post")  # to warm up
    return model


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder of public data sets, as in docs/performance.md")
    return arguments


def random_7b(family="llama"):
    """With the tokenizer of our small model. Speed hardly depends on the weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **SHAPES_7B[family])
    torch.manual_seed(0)
    with torch.device("cuda"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return lp.load_model(module.eval(), tokenizer=tokenizer)


def measured(work, *args):
    """Memory is the peak of this process and its children, with shared pages once; on a GPU, the device's."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the last contender's freed memory would count
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    own = psutil.Process().memory_info()
    with watching(psutil.Process(), own.rss - getattr(own, "shared", 0)) as peaks:
        seconds, outcome = timed(work, *args)
    found = outcome if isinstance(outcome, Measured) else Measured(seconds, outcome, is_scaled=False)
    return found._replace(
        memory=(torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else max(peaks)) / 1e9
    )


@contextmanager
def watching(process, held=0):
    """Its mapped files, what it `held`, and the growth in the machine's use. Reading page tables would slow it down."""
    finished, peaks, before = threading.Event(), [process.memory_info().rss], psutil.virtual_memory().used

    def watch():
        while not finished.wait(0.1):
            with suppress(psutil.Error):
                own = process.memory_info()
                peaks.append(max(own.rss, getattr(own, "shared", 0) + held + psutil.virtual_memory().used - before))

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    finished.set()


def timed(work, *args, **kwargs):
    start = time.perf_counter()
    outcome = work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, outcome


def timed_process(*command, **variables):
    """The seconds, peak GB and output of a command. Memory counts its worker processes, and shared pages once."""
    start = time.perf_counter()
    job = psutil.Popen(list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    with watching(job) as peaks:
        output = job.stdout.read()
    assert job.wait() == 0, command
    return time.perf_counter() - start, max(peaks[1:] or peaks) / 1e9, output.strip()


@cache
def start_up(model, fits):
    """The seconds that a peer takes to import its libraries and load its model."""
    lines = ["import sklearn.linear_model, joblib"] * fits
    if model == IMPORTS_ALONE:
        lines += ["from transformers import GPT2LMHeadModel"]
    elif model:
        lines += ["import transformers as t", "t.logging.set_verbosity_error()", f"name = {model!r}"]
        lines += ["t.AutoTokenizer.from_pretrained(name), t.AutoModel.from_pretrained(name, dtype='float32')"]
    return timed_process(sys.executable, "-c", "\n".join(lines), HF_HUB_DISABLE_PROGRESS_BARS="1")[0]


def peak_flops(gpu):
    """The best matrix-product rate of either kernel, on large operands."""
    size, place = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if gpu else (2048, {})
    inputs, weight = torch.randn(2, size, size, **place)
    kernels = (linear, torch.nn.functional.linear)
    return 2 * size**3 / min(timed(kernel, inputs, weight)[0] for kernel in kernels for _ in range(10))


def product_flops(model, sequences, head=0, depth=None):
    """Of the linear layers, on each distinct prefix once. An encoder can share none.

    Where only last tokens are read, most of the last block could be skipped, so ``depth`` leaves it out.
    """
    weights = sum(weight.numel() for weight in model.blocks[:depth].parameters() if weight.ndim == 2)
    weights += head * model.config.hidden_size * model.config.vocab_size
    prefixes = {hash(tuple(ids[: end + 1])) for ids in sequences for end in range(len(ids))}
    return 2 * weights * (len(prefixes) if model.module.can_generate() else sum(map(len, sequences)))


def sorted_batches(sequences, size):
    """Every peer gets its rows sorted by length, which is its best case. Returns them, and the order that undoes it."""
    order = np.argsort(list(map(len, sequences)), kind="stable")
    return np.split(order, range(size, len(order), size)), order.argsort()


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text())[1] if info.exists() else platform.processor()
    kind = torch.backends.cpu.get_cpu_capability()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{name} ({kind}), {torch.get_num_threads()} threads, {gpu}, torch {torch.__version__}", flush=True)


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), flush=True)
