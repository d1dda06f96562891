"""The routing sweep on evenly spread layers, against a plain loop that makes a full pass for each cell."""

from functools import partial

import torch
from common import Case, Measured, largest_difference, timed
from plain import plain_options

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.gumbel import TEMPERATURES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = {24: (5, 18), 16: (1, 4, 7, 8, 11, 14)}  # by depth; their mean is that of all layers


def plain_pass(model, choices, layer, temperature, size):
    moe = model.blocks[layer].block_sparse_moe

    def sample(_, args):
        logits = moe.router(args[0])[0]
        experts = (logits - temperature * torch.empty_like(logits).exponential_().log()).topk(args[1].shape[1]).indices
        return args[0], experts, logits.gather(1, experts).softmax(-1).to(args[0].dtype)

    with moe.experts.register_forward_pre_hook(sample):
        return plain_options(model, choices, size)


def plain_sweep(model, choices, experts, passes, size):
    """Every pass does the same work, so one stands for all. It draws its noise, and scales it by 0."""
    model.module.set_experts_implementation(experts)
    seconds, stock = timed(plain_pass, model, choices, 11, 0, size)
    return Measured(passes * seconds, stock)


def stock_gap(result, theirs):
    ours = result.predictions.query("variant == 'all layers top_k'").filter(like="p_").to_numpy()
    return largest_difference(ours, theirs)


def cases(bench):
    model, file, count = bench.model(MODEL, "granitemoe"), bench.data / "arc/ARC-Easy-train.jsonl", 10 * bench.scale
    layers, questions = LAYERS[model.n_layers], lp.read_questions(file, limit=count)
    choices, passes = (
        MultipleChoice.of(model, questions, "text", None, None).choices,
        len(layers) * len(TEMPERATURES) + 1,
    )
    kernels = ("grouped_mm",) if bench.gpu else ("grouped_mm", "eager")  # a loop starves a GPU
    options = "--model", MODEL, "--limit", count, "--repeats", 1, "--layers", ",".join(map(str, layers))
    yield Case(
        "Routing",
        f"{count} of ARC-Easy, {passes} passes",
        partial(lp.routing, model, questions, layers=layers, repeats=1),
        {f"plain loop, {own}": partial(plain_sweep, model, choices, own, passes) for own in kernels},
        bench.command("routing", file, *options),
        stock_gap,
        loads=MODEL,
    )
