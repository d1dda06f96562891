"""The routing sweep on evenly spread layers, against a plain loop that makes a full pass for each cell."""

from functools import partial

import numpy as np
import torch
from common import at_best_batch, describe_machine, parser, random_7b, show, warm

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.gumbel import TEMPERATURES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = {24: (2, 7, 11, 12, 16, 21), 16: (1, 4, 7, 8, 11, 14)}  # by depth; their mean is that of all layers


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


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--dtype", default="float32")
    arguments.add_argument("--questions", type=int, default=32)
    options = arguments.parse_args()
    describe_machine()
    model = random_7b("granitemoe") if options.gpu else lp.load_model(MODEL, device="cpu", dtype=options.dtype)
    layers, rows = LAYERS[model.n_layers], []
    questions = lp.read_questions(options.data / "arc/ARC-Easy-train.jsonl", limit=options.questions)
    passes = len(layers) * len(TEMPERATURES) + 1  # with the stock model's
    for score in ("text", "letter"):
        choices = MultipleChoice.of(model, questions, score, None, None).choices
        plain_pass(model, choices[:4], 0, 1.0, 32)  # to warm up
        seconds, result = warm(model, partial(lp.routing, model, questions, layers=layers, repeats=1, score=score))
        ours = result.predictions.query("variant == 'all layers top_k'").filter(like="p_").to_numpy()
        for experts in ("grouped_mm",) if options.gpu else ("grouped_mm", "eager"):  # a loop starves a GPU
            model.module.set_experts_implementation(experts)
            # Every pass of the plain loop does the same work, so the faster of two stands for all.
            (one, theirs), (two, _) = (at_best_batch(model, partial(plain_pass, model, choices, 11, T)) for T in (0, 1))
            rows.append(
                {
                    "score": score,
                    "plain loop's experts": experts,
                    "layerprobe s": seconds,
                    "plain loop s": passes * min(one, two),
                    "ratio": passes * min(one, two) / seconds,
                    "largest difference at T=0": np.abs(ours - theirs[:, : ours.shape[1]]).max(),
                }
            )
    show(rows)


if __name__ == "__main__":
    main()
