"""The routing sweep on evenly spread layers, against a plain loop that makes a full pass for each cell."""

from functools import partial

import numpy as np
import torch
from common import Case, Measured, largest_difference, timed

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.gumbel import TEMPERATURES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = {24: (5, 18), 16: (1, 4, 7, 8, 11, 14)}  # by depth; their mean is that of all layers


@torch.inference_mode()
def plain_pass(model, choices, layer, temperature, size):
    """Sorted batches, a hook on the experts, and logits only where they are read. Letters take one sequence."""
    moe = model.blocks[layer].block_sparse_moe

    def sample(_, args):
        logits = moe.router(args[0])[0]
        experts = (logits - temperature * torch.empty_like(logits).exponential_().log()).topk(args[1].shape[1]).indices
        return args[0], experts, logits.gather(1, experts).softmax(-1).to(args[0].dtype)

    sequences = {}
    for question, choice in enumerate(choices):
        for column, option in enumerate(choice.options):
            sequences.setdefault((*choice.prompt.tolist(), *option[:-1].tolist()), []).append(
                (question, column, option)
            )
    ordered, scores = sorted(sequences, key=len), np.full((len(choices), 5), -np.inf)
    with moe.experts.register_forward_pre_hook(sample):
        for first in range(0, len(ordered), size):
            batch = ordered[first : first + size]
            inputs = model.tokenizer.pad(
                {"input_ids": list(map(list, batch))}, padding_side="left", return_tensors="pt"
            ).to(model.device)
            keep = max(len(option) for ids in batch for *_, option in sequences[ids])
            positions = (inputs.attention_mask.cumsum(1) - 1).clamp_min(0)
            output = model.module(**inputs, position_ids=positions, use_cache=False, logits_to_keep=keep)
            terms = [
                (question, column, row, place - len(option), token)
                for row, ids in enumerate(batch)
                for question, column, option in sequences[ids]
                for place, token in enumerate(option)
            ]
            questions, columns, *where = np.array(terms).T
            scores[questions, columns] = 0
            np.add.at(scores, (questions, columns), output.logits.float().log_softmax(-1)[*where].cpu().numpy())
    return torch.tensor(scores).softmax(-1).numpy()


def plain_sweep(model, choices, experts, passes, size):
    """Every pass does the same work, so the faster of two stands for all."""
    model.module.set_experts_implementation(experts)
    (one, stock), (two, _) = (timed(plain_pass, model, choices, 11, temperature, size) for temperature in (0, 1))
    return Measured(passes * min(one, two), stock)


def stock_gap(result, theirs):
    ours = result.predictions.query("variant == 'all layers top_k'").filter(like="p_").to_numpy()
    return largest_difference(ours, theirs[:, : ours.shape[1]])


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
    )
