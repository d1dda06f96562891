"""Hugging Face at its best: sorted batches, hooks that pool, no layer past the last one read, and few logits."""

from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import torch
from common import sorted_batches


class Enough(Exception):
    pass


def stop(*_):
    raise Enough


@torch.inference_mode()
def plain_loop(model, texts, spans, size, depth=None):
    """At each text's last token, or at the last token of each of its `spans`."""
    batches, back = sorted_batches(model.tokenizer(texts).input_ids, size)
    options, found = {"padding": True, "padding_side": "right", "return_tensors": "pt"}, []
    for rows in batches:
        inputs, states = model.tokenizer([texts[row] for row in rows], **options), []
        if spans:
            tokens = [[inputs.char_to_token(n, stop - 1) for _, stop in spans[row]] for n, row in enumerate(rows)]
        else:
            tokens = (inputs.attention_mask.sum(1, keepdim=True) - 1).tolist()
        where = tuple(
            torch.tensor([(n, token) for n, own in enumerate(tokens) for token in own], device=model.device).T
        )
        keep = partial(lambda states, where, _, args, out: states.append(out[where]), states, where)
        with ExitStack() as hooks, suppress(Enough):
            for block in model.blocks[:depth]:
                hooks.enter_context(block.register_forward_hook(keep))
            hooks.enter_context(block.register_forward_hook(stop))
            model.module.base_model(**inputs.to(model.device), use_cache=False)
        found += torch.stack(states).split(list(map(len, tokens)), dim=1)
    return torch.cat([found[row] for row in back], dim=1).float().cpu()


@torch.inference_mode()
def plain_options(model, choices, size):
    """Each option's probability. Options of one token take one sequence."""
    sequences = {}
    for question, choice in enumerate(choices):
        for column, option in enumerate(choice.options):
            sequences.setdefault((*choice.prompt.tolist(), *option[:-1].tolist()), []).append(
                (question, column, option)
            )
    ordered, scores = (
        sorted(sequences, key=len),
        np.full((len(choices), max(len(own.options) for own in choices)), -np.inf),
    )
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
