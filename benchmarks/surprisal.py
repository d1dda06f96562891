"""BLiMP's pairs, and the logit lens on them, against minicons and sorted, batched Hugging Face."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from common import GPT2, Case, product_flops, sorted_batches

import layerprobe as lp


@torch.inference_mode()
def plain_surprisals(model, sequences, by_layer, size):
    """The last token is not run, and padding gets no logits."""
    batches, back = sorted_batches(sequences, size)
    base, found = model.module.base_model, []
    for rows in batches:
        inputs = model.tokenizer.pad(
            {"input_ids": [sequences[row] for row in rows]}, padding_side="right", return_tensors="pt"
        )
        ids, real = inputs.input_ids.to(model.device), inputs.attention_mask[:, 1:].bool().to(model.device)
        *inner, last = base(ids[:, :-1], use_cache=False, output_hidden_states=True).hidden_states[1:]
        norm, losses = getattr(base, "ln_f", None) or base.norm, []
        for states in [*(map(norm, inner) if by_layer else ()), last]:
            each = F.cross_entropy(model.module.lm_head(states[real]).float(), ids[:, 1:][real], reduction="none")
            losses.append(each.new_zeros(real.shape).masked_scatter_(real, each).sum(1))
        found.append(torch.stack(losses))
    return torch.cat(found, 1)[:, back].flatten().cpu().numpy()


def with_minicons(model, sentences, sequences):
    from minicons.scorer import IncrementalLMScorer

    scorer = IncrementalLMScorer(model.module, "cpu", tokenizer=model.tokenizer)

    def run(size):
        batches, back = sorted_batches(sequences, size)
        score = partial(scorer.sequence_score, reduction=lambda logs: -logs.sum().item(), bos_token=True)
        return np.concatenate([score([sentences[row] for row in rows]) for rows in batches])[back]

    return run


def cases(bench):
    model, files = bench.model(GPT2), sorted(bench.data.glob("blimp/*.jsonl"))
    for study, count in (("dynamics", 150 * bench.scale), ("lens", 20 * bench.scale)):
        pairs, by_layer = lp.read_pairs(files, limit=count), study == "lens"
        sentences = [*pairs.rows.match, *pairs.rows.mismatch]
        sequences = [[model.tokenizer.bos_token_id, *ids] for ids in model.tokenizer(sentences).input_ids]
        peers = {"Hugging Face": partial(plain_surprisals, model, sequences, by_layer)}
        if bench.scale == 1 and not (by_layer or bench.gpu):
            peers["minicons"] = with_minicons(model, sentences, sequences)
        yield Case(
            "Logit lens" if by_layer else "Pairs",
            f"{len(pairs):,} of BLiMP",
            lambda study=study, pairs=pairs: getattr(lp, study)(model, pairs).predictions.surprisal,
            peers,
            bench.command(study, *files, "--limit", count, "--model" if by_layer else "--checkpoint", GPT2),
            flops=product_flops(model, [ids[:-1] for ids in sequences], head=model.n_layers if by_layer else 1),
            loads=GPT2,
        )
