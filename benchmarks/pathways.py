"""The pathways study on brought answers, against plain passes over the same sequences, with masks of like cost."""

from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from common import GPT2, Case, Measured, incomparable, sorted_batches, timed
from plain import Enough, stop

import layerprobe as lp
from layerprobe.analysis.pathways.tracing import Tracer

LAYER, TIMED_BATCHES = 2, 10


@torch.inference_mode()
def plain_passes(model, runs, size):
    """Evenly spread batches stand for all. It fits no probe."""
    batches = sorted_batches([own.ids for own in runs], size)[0]

    def passed(rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(runs[row].ids) for row in rows], True).long()
        hidden = torch.ones(len(rows), 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        for place, row in enumerate(rows):
            hidden[place, :, runs[row].hidden.max(initial=0) + 1 :, runs[row].hidden] = True
        with suppress(Enough), model.blocks[LAYER].register_forward_hook(stop):
            mask = (hidden * torch.finfo(model.dtype).min).to(model.device, model.dtype)
            model.module.base_model(ids.to(model.device), attention_mask=mask, use_cache=False)

    chosen = batches[:-1][:: max(1, len(batches) // TIMED_BATCHES)]
    return Measured(timed(lambda: list(map(passed, chosen)))[0] * len(runs) / sum(map(len, chosen)), None)


def cases(bench):
    model, runs = bench.model(GPT2), []
    rows = lp.read_quiz(bench.data / "nq_open/NQ-open.dev.jsonl", limit=260 * bench.scale).rows
    answers = rows.aliases.str[0]
    said = answers.where(rows.index % 2 == 0, answers.shift())  # every other one is wrong
    file, states = bench.file({"question": rows.question, "answer": answers, "response": said}), Tracer._states

    def ours():
        runs.clear()
        with patch.object(Tracer, "_states", lambda *given: runs.extend(given[2]) or states(*given)):
            return lp.pathways(model, file, site="resid_post", layers=LAYER, draws=1)

    yield Case(
        "Pathways",
        f"{len(rows):,} of NQ, 1 layer",
        ours,
        {"Hugging Face": partial(plain_passes, model, runs)},
        bench.command("pathways", file, "--site", "resid_post", "--layers", LAYER, "--draws", 1, "--model", GPT2),
        incomparable,
        loads=GPT2,
    )
