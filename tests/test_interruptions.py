"""Killed runs and launchers with several ranks end with the result of one uninterrupted process."""

import multiprocessing
import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from itertools import count

import pytest
import tiny
import torch

import layerprobe as lp
from layerprobe.data.samples import CITIES

TABLES = ("metrics.csv", "predictions.csv")
# Small chunks, so that a short run has many shards. Rank 1 dies, if asked to, before its second shard.
RANK = """
import os, sys
from layerprobe.analysis.routing import passes as routing_passes
from layerprobe.cli import program
from layerprobe.hooks import capture

capture._CHUNK_BYTES, routing_passes._CHUNK_TOKENS, shards = 10_000, 300, []
def watch(event, args):
    if event == "os.rename" and str(args[1]).endswith(".safetensors") and "store" in str(args[1]):
        shards.append(print("shard by rank", os.environ.get("RANK"), flush=True))
        if len(shards) == 2 and os.environ.get("RANK") == os.environ.get("DOOMED", "nobody"):
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
program()
"""


def tables(folder):
    return [(folder / name).read_bytes() for name in TABLES]


def test_twenty_kills_each_resume_to_the_same_result(llama_folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("layerprobe.hooks.capture._CHUNK_BYTES", 10_000)
    monkeypatch.setattr(lp.SweepResult, "pictures", lambda self: [])  # drawing is slow, and touches no file

    def run(name, *more):
        places = "--store", tmp_path / name / "store", "--out", tmp_path / name / "out"
        assert cli("sweep", CITIES, "--model", llama_folder, "--limit", 120, "--group", "city", *places, *more)[0] == 0
        return tables(tmp_path / name / "out")

    def run_until(name, last_change):
        changes = count()

        def watch(event, args):
            if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(changes) == last_change:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        run(name)

    wanted, chance, killed = run("whole"), random.Random(0), 0
    start = time.perf_counter()
    run("timed")
    duration = time.perf_counter() - start
    for name in map(str, count()):
        # Half die at a random time, and half at a random change to a file, some over an earlier result.
        by_clock = killed % 2
        earlier = run(name, "--bins", 3) if killed % 4 == 2 else None
        last_change = None if by_clock else chance.randrange(14)
        job = multiprocessing.get_context("fork").Process(target=run_until, args=(name, last_change))
        job.start()
        job.join(chance.uniform(0, duration) if by_clock else None)
        job.kill()
        job.join()
        assert job.exitcode in (0, -signal.SIGKILL)
        if (out := tmp_path / name / "out").exists():
            assert lp.load_result(out).settings["bins"] == (3 if tables(out) == earlier else 10)
            assert tables(out) in (earlier, wanted)
        assert run(name) == wanted
        if (killed := killed + bool(job.exitcode)) == 20:
            break


def by_torchrun(script, arguments, variables, ranks=2):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = list(map(str, [sys.executable, *launcher, script, *arguments]))
    return subprocess.run(command, env=os.environ | variables).returncode


def by_forks(script, arguments, variables, ranks=2):
    """As a launcher would, but with torch imported already. A GPU's driver does not survive a fork."""
    if torch.cuda.is_available():
        return by_torchrun(script, arguments, variables, ranks)
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}

    def run(rank):
        os.environ.update({name: str(own) for name, own in (variables | {"RANK": rank, "LOCAL_RANK": rank}).items()})
        sys.argv = list(map(str, [script, *arguments]))
        runpy.run_path(str(script))

    jobs = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
    for job in jobs:
        job.start()
    return sum(job.join() or abs(job.exitcode) for job in jobs)


@pytest.mark.parametrize(("study", "launch"), [("sweep", by_torchrun), ("routing", by_forks), ("confidence", by_forks)])
def test_two_ranks_give_one_processs_result_even_after_one_is_killed(study, launch, tmp_path, capfd):
    (script := tmp_path / "rank.py").write_text(RANK)
    model = tiny.saved(tmp_path / "model", "llama" if study == "confidence" else "granitemoe")
    job = {
        "sweep": [CITIES, "--limit", 160, "--group", "city", "--sample-k", "--k", 4],
        "routing": [CITIES.with_name("city_questions.csv"), "--limit", 16, "--temperatures", 1, "--repeats", 2],
        "confidence": [CITIES.with_name("city_questions.csv"), "--methods", "logits,layer_probe,lora", "--sizes", 32],
    }[study]

    def run(name, launch, **variables):
        places = "--store", tmp_path / name / "store", "--out", tmp_path / name / "out"
        variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        return launch(script, [study, *job, "--model", model, *places], variables), *capfd.readouterr()

    status, alone, errors = run("alone", partial(by_forks, ranks=1))
    assert status == 0, errors
    assert run("ranks", by_forks, DOOMED="1")[0] != 0
    assert not (tmp_path / "ranks/out").exists()
    status, again, errors = run("ranks", launch)
    assert status == 0, errors
    assert tables(tmp_path / "ranks/out") == tables(tmp_path / "alone/out")
    assert again.count("Report:") == 1
    assert all(f"shard by rank {rank}" in again for rank in (0, 1))
    assert again.count("shard") < alone.count("shard")
