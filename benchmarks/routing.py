"""The routing sweep on evenly spread layers, against a plain loop that makes a full pass for each cell."""

import numpy as np
import torch
from common import describe_machine, parser, show, timed

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.gumbel import TEMPERATURES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = (2, 7, 11, 12, 16, 21)  # their mean is that of all 24
BATCH = 32


@torch.inference_mode()
def plain_pass(model, choices, layer, temperature):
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
        for first in range(0, len(ordered), BATCH):
            batch = ordered[first : first + BATCH]
            inputs = model.tokenizer.pad(
                {"input_ids": list(map(list, batch))}, padding_side="left", return_tensors="pt"
            )
            keep = max(len(option) for ids in batch for *_, option in sequences[ids])
            positions = (inputs.attention_mask.cumsum(1) - 1).clamp_min(0)
            output = model.module(**inputs, position_ids=positions, use_cache=False, logits_to_keep=keep)
            for ids, logs in zip(batch, output.logits.float().log_softmax(-1), strict=True):
                for question, column, option in sequences[ids]:
                    scores[question, column] = logs[range(-len(option), 0), option.tolist()].sum()
    return torch.tensor(scores).softmax(-1).numpy()


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--dtype", default="float32")
    arguments.add_argument("--questions", type=int, default=32)
    options = arguments.parse_args()
    describe_machine()
    model, rows = lp.load_model(MODEL, device="cpu", dtype=options.dtype), []
    questions = lp.read_questions(options.data / "arc/ARC-Easy-train.jsonl", limit=options.questions)
    passes = len(LAYERS) * len(TEMPERATURES) + 1  # with the stock model's
    for score in ("text", "letter"):
        choices = MultipleChoice.of(model, questions, score, None, None).choices
        plain_pass(model, choices[:4], 0, 1.0)  # to warm up
        seconds, result = timed(lp.routing, model, questions, layers=LAYERS, repeats=1, score=score)
        ours = result.predictions.query("variant == 'all layers top_k'").filter(like="p_").to_numpy()
        for experts in ("grouped_mm", "eager"):
            model.module.set_experts_implementation(experts)
            # Every pass of the plain loop does the same work, so the faster of two stands for all.
            (cold, theirs), (warm, _) = (timed(plain_pass, model, choices, 11, temperature) for temperature in (0, 1))
            rows.append(
                {
                    "score": score,
                    "plain loop's experts": experts,
                    "layerprobe s": seconds,
                    "plain loop s": passes * min(cold, warm),
                    "ratio": passes * min(cold, warm) / seconds,
                    "largest difference at T=0": np.abs(ours - theirs[:, : ours.shape[1]]).max(),
                }
            )
    show(rows)


if __name__ == "__main__":
    main()
