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

import layerprobe as lp
from layerprobe.kernels import linear

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAYERPROBE = Path(sys.executable).with_name("layerprobe")


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder of public data sets, as in docs/performance.md")
    return arguments


def timed(work, *args, **kwargs):
    start = time.perf_counter()
    outcome = work(*args, **kwargs)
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


def peak_flops():
    """The best float32 matrix-product rate of either kernel, on large operands."""
    inputs, weight = torch.rand(2, 2048, 2048)
    kernels = (linear, torch.nn.functional.linear)
    return 2 * 2048**3 / min(timed(kernel, inputs, weight)[0] for kernel in kernels for _ in range(20))


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text())[1] if info.exists() else platform.processor()
    kind = torch.backends.cpu.get_cpu_capability()
    print(f"{name} ({kind}), {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), flush=True)


def cities(data):
    return lp.read_examples(data / "true_false/cities.csv", group="city")


def trec(data, limit):
    lines = (data / "trec/train_5500.label").read_text("latin-1").splitlines()
    return lp.read_examples([(line.split(" ", 1)[1], line.split(":")[0]) for line in lines], limit=limit)
