"""What the benchmarks share: their inputs, a stopwatch, and a description of the machine."""

import argparse
import os
import platform
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import torch
import transformers

import layerprobe as lp
from layerprobe.kernels import linear

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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


def parser(description, gpu=True):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder of public data sets, as in docs/performance.md")
    if gpu:
        arguments.add_argument("--gpu", action="store_true", help="run a random model of 7B shape in bfloat16 on CUDA")
    return arguments


def random_7b(family="llama"):
    """With the tokenizer of our small model. Speed hardly depends on the weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **SHAPES_7B[family])
    torch.manual_seed(0)
    with torch.device("cuda"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return lp.load_model(module.eval(), tokenizer=tokenizer)


def at_best_batch(model, work):
    """``work(batch size)``, timed. On a GPU the size matters, so the best of several counts, after a run to warm up."""
    sizes = (32,) if model.device.type == "cpu" else (128, 32, 128, 512)
    runs = []
    for size in sizes:
        with suppress(torch.OutOfMemoryError):
            runs.append(timed(work, size))
    return min(runs, key=lambda run: run[0])


def warm(model, work):
    """``work()``, timed. On a GPU it runs twice, as the peers do."""
    return [timed(work) for _ in range(1 if model.device.type == "cpu" else 2)][-1]


def timed(work, *args, **kwargs):
    start = time.perf_counter()
    outcome = work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, outcome


def timed_process(*command, **variables):
    """The seconds, peak GB and output of a command. Memory counts its worker processes, and shared pages once."""
    start, finished = time.perf_counter(), threading.Event()
    job = psutil.Popen(list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    peaks = []

    def watch():
        while not finished.wait(0.5):
            with suppress(psutil.Error):
                if children := job.children(recursive=True):
                    peaks.append(sum(part.memory_full_info().pss for part in (job, *children)))

    threading.Thread(target=watch).start()
    output = job.stdout.read()
    _, status, usage = os.wait4(job.pid, 0)
    finished.set()
    assert status == 0, command
    return time.perf_counter() - start, max([usage.ru_maxrss * 1024, *peaks]) / 1e9, output.strip()


def peak_flops(model):
    """The best matrix-product rate of either kernel, on large operands."""
    size = 2048 if model.device.type == "cpu" else 8192
    inputs, weight = torch.randn(2, size, size, device=model.device, dtype=model.dtype)
    kernels = (linear, torch.nn.functional.linear)
    return 2 * size**3 / min(timed(kernel, inputs, weight)[0] for kernel in kernels for _ in range(20))


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text())[1] if info.exists() else platform.processor()
    kind = torch.backends.cpu.get_cpu_capability()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{name} ({kind}), {torch.get_num_threads()} threads, {gpu}, torch {torch.__version__}", flush=True)


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), flush=True)


def cities(data):
    return lp.read_examples(data / "true_false/cities.csv", group="city")


def trec(data, limit):
    lines = (data / "trec/train_5500.label").read_text("latin-1").splitlines()
    return lp.read_examples([(line.split(" ", 1)[1], line.split(":")[0]) for line in lines], limit=limit)
