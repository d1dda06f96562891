"""Knockout and patching, a layer at a time, against the same with transformer-lens's hooks."""

import copy
from functools import partial

import numpy as np
import torch
from common import SMOL, Case, Measured, largest_difference, sorted_batches, timed
from transformer_lens.model_bridge.sources import build_bridge_from_module

import layerprobe as lp
from layerprobe.data.prompts import plain_question

OPTIONS = ["the", "a", "no"]


class Bridged:
    """At its best: sorted batches, and logits at the last token alone. Its `start_at_layer` skips no work,
    so each pass costs the same, and it makes only one in `every`."""

    def __init__(self, model, bridge, prompts, spans, layers, every):
        self.bridge, self.layers, self.every, self.device = bridge, layers[::every], every, model.device
        self.options = [model.tokenizer(f" {option}").input_ids[0] for option in OPTIONS]
        self.encode = partial(model.tokenizer, padding=True, padding_side="right", return_tensors="pt")
        self.prompts, self.spans = np.array(prompts, dtype=object), torch.tensor(spans, device=model.device)
        self.ids = model.tokenizer(prompts).input_ids
        self.back = sorted_batches(self.ids, 1)[1]

    def knockout(self, size):
        def hooks(rows, inputs):
            offsets, spans = inputs.offset_mapping, self.spans[rows, None]
            source = torch.maximum(offsets[..., 0], spans[..., 0]) < torch.minimum(offsets[..., 1], spans[..., 1])
            blocked = (~source[:, :, None] & source[:, None])[:, None]

            def block(scores, hook):
                return scores.masked_fill(blocked, -torch.inf)

            return lambda layer: (f"blocks.{layer}.attn.hook_attn_scores", block)

        return self.whole(hooks, size)

    @torch.no_grad()
    def donated(self, size):
        donated = {layer: [] for layer in self.layers}
        for _, inputs, last in self.batches(size):
            reads = [
                (f"blocks.{layer}.hook_attn_out", lambda x, hook, own=own, last=last: own.append(x[last]))
                for layer, own in donated.items()
            ]
            self.bridge.run_with_hooks(inputs.input_ids, fwd_hooks=reads, stop_at_layer=self.layers[-1] + 1)
        return {layer: torch.cat(own)[self.back].roll(1, 0) for layer, own in donated.items()}

    def patching(self, size):
        once, donated = timed(self.donated, size)

        def hooks(rows, inputs):
            last = torch.arange(len(rows), device=self.device), inputs.attention_mask.sum(1) - 1
            return lambda n: (f"blocks.{n}.hook_attn_out", lambda x, hook: x.index_put(last, donated[n][rows]))

        return self.whole(hooks, size, once)

    def whole(self, hooks, size, once=0):
        seconds, scores = timed(self.swept, hooks, size)
        return Measured(once + self.every * seconds, scores)

    def batches(self, size):
        for rows in sorted_batches(self.ids, size)[0]:
            inputs = self.encode(list(self.prompts[rows]), return_offsets_mapping=True).to(self.device)
            yield rows, inputs, (torch.arange(len(rows), device=self.device), inputs.attention_mask.sum(1) - 1)

    @torch.no_grad()
    def swept(self, hooks, size):
        scores = []
        for rows, inputs, last in self.batches(size):
            edit, read = hooks(rows, inputs), ("ln_final.hook_out", lambda x, hook, last=last: x[last][:, None])
            logits = [self.bridge.run_with_hooks(inputs.input_ids, fwd_hooks=[edit(n), read]) for n in self.layers]
            scores.append(torch.stack(logits)[:, :, 0].float().log_softmax(-1)[..., self.options])
        return torch.cat(scores, 1)[:, self.back].cpu().numpy()


def swept(bench, name, count, layers, every):
    model, quiz = bench.model(name), lp.read_quiz(bench.data / "triviaqa/triviaqa_test.jsonl", limit=count)
    twin = copy.deepcopy(model.module)  # the bridge rewrites what it is given
    twin.set_attn_implementation("eager")
    bridge = build_bridge_from_module(twin, "LlamaForCausalLM", hf_config=twin.config)
    prompts, start, layers = (
        list(map(plain_question, quiz.rows.question)),
        len("Question: "),
        range(model.n_layers)[layers],
    )
    firsts = (next(iter(own.values())) for own in lp.mark_questions(quiz).spans)
    spans = [tuple(start + edge for edge in own[0]) for own in firsts]  # the first content word
    peer = Bridged(model, bridge, prompts, spans, layers, every)
    edits = {
        "Knockout": lp.Knockout(spans, layers=layers),
        "Patching": lp.Patch([prompts[-1], *prompts[:-1]], at="last", site="attn_out", layers=layers),
    }
    lp.score_options(model, prompts[:2], OPTIONS, edits=lp.Ablate(site="attn_out", layers=0))  # to warm up
    for job, edit in edits.items():
        yield Case(
            f"{job} by layer",
            f"{count} of TriviaQA, {len(layers)} of {model.n_layers} layers",
            partial(lp.score_by_layer, model, prompts, OPTIONS, edit),
            {"transformer-lens": getattr(peer, job.lower())},
            gap=lambda ours, theirs: largest_difference(ours[::every], theirs),
            goal=3,
        )


def cases(bench):
    yield from swept(bench, SMOL.replace("360M", "135M"), 8 * bench.scale, slice(None), 2 if bench.gpu else 5)
    if bench.scale == 1:  # with few layers, the one clean pass weighs more
        yield from swept(bench, SMOL, 16, slice(2, None, 4), 2)
