"""Knockout and patching, a layer at a time, against the same with transformer-lens's hooks."""

from functools import partial

import numpy as np
import torch
from common import MODEL, at_best_batch, describe_machine, parser, random_7b, show, warm
from transformer_lens.model_bridge.sources import build_bridge_from_module

import layerprobe as lp
from layerprobe.data.prompts import plain_question

OPTIONS = ["the", "a", "no"]


class Bridged:
    """At its best: sorted batches, and logits at the last token alone. Its `start_at_layer` skips no work."""

    def __init__(self, model, bridge, prompts, spans, layers):
        self.bridge, self.layers, self.device = bridge, layers, model.device
        self.options = [model.tokenizer(f" {option}").input_ids[0] for option in OPTIONS]
        self.encode = partial(model.tokenizer, padding=True, padding_side="right", return_tensors="pt")
        self.prompts, self.spans = np.array(prompts, dtype=object), torch.tensor(spans, device=model.device)
        self.order = np.argsort([len(ids) for ids in model.tokenizer(prompts).input_ids])

    def knockout(self, size):
        def hooks(rows, inputs):
            offsets, spans = inputs.offset_mapping, self.spans[rows, None]
            source = torch.maximum(offsets[..., 0], spans[..., 0]) < torch.minimum(offsets[..., 1], spans[..., 1])
            blocked = (~source[:, :, None] & source[:, None])[:, None]

            def block(scores, hook):
                return scores.masked_fill(blocked, -torch.inf)

            return lambda layer: (f"blocks.{layer}.attn.hook_attn_scores", block)

        return self.swept(hooks, size)

    @torch.no_grad()
    def patching(self, size):
        donated = {layer: [] for layer in self.layers}
        for _, inputs, last in self.batches(size):
            reads = [
                (f"blocks.{layer}.hook_attn_out", lambda x, hook, own=own, last=last: own.append(x[last]))
                for layer, own in donated.items()
            ]
            self.bridge.run_with_hooks(inputs.input_ids, fwd_hooks=reads, stop_at_layer=self.layers[-1] + 1)
        donated = {layer: torch.cat(own)[self.order.argsort()].roll(1, 0) for layer, own in donated.items()}

        def hooks(rows, inputs):
            last = torch.arange(len(rows), device=self.device), inputs.attention_mask.sum(1) - 1
            return lambda n: (f"blocks.{n}.hook_attn_out", lambda x, hook: x.index_put(last, donated[n][rows]))

        return self.swept(hooks, size)

    def batches(self, size):
        for rows in np.split(self.order, range(size, len(self.order), size)):
            inputs = self.encode(list(self.prompts[rows]), return_offsets_mapping=True).to(self.device)
            yield rows, inputs, (torch.arange(len(rows), device=self.device), inputs.attention_mask.sum(1) - 1)

    @torch.no_grad()
    def swept(self, hooks, size):
        scores = []
        for rows, inputs, last in self.batches(size):
            edit, read = hooks(rows, inputs), ("ln_final.hook_out", lambda x, hook, last=last: x[last][:, None])
            logits = [self.bridge.run_with_hooks(inputs.input_ids, fwd_hooks=[edit(n), read]) for n in self.layers]
            scores.append(torch.stack(logits)[:, :, 0].float().log_softmax(-1)[..., self.options])
        return torch.cat(scores, 1)[:, self.order.argsort()].cpu().numpy()


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--questions", type=int, default=32)
    arguments.add_argument("--every", type=int, default=4, help="the step between the layers that are swept")
    options = arguments.parse_args()
    describe_machine()
    model, twin = (random_7b() if options.gpu else lp.load_model(MODEL, device="cpu") for _ in range(2))
    twin.module.set_attn_implementation("eager")
    bridge = build_bridge_from_module(twin.module, "LlamaForCausalLM", hf_config=twin.module.config)
    layers, count, rows = list(range(options.every // 2, model.n_layers, options.every)), options.questions, []
    trivia = lp.read_quiz(options.data / "triviaqa/triviaqa_test.jsonl", limit=count)
    for name, quiz in (("cities", lp.city_facts(count)), ("TriviaQA", trivia)):
        prompts, start = list(map(plain_question, quiz.rows.question)), len("Question: ")
        firsts = (next(iter(own.values())) for own in lp.mark_questions(quiz).spans)
        spans = [tuple(start + edge for edge in own[0]) for own in firsts]  # the subject, or the first content word
        peer = Bridged(model, bridge, prompts, spans, layers)
        edits = {
            "knockout": lp.Knockout(spans, layers=layers),
            "patching": lp.Patch([prompts[-1], *prompts[:-1]], at="last", site="attn_out", layers=layers),
        }
        lp.score_options(model, prompts[:2], OPTIONS, edits=lp.Ablate(site="attn_out", layers=0))  # to warm up
        for job, edit in edits.items():
            seconds, ours = warm(model, partial(lp.score_by_layer, model, prompts, OPTIONS, edit))
            taken, theirs = at_best_batch(model, getattr(peer, job))
            times = {"layerprobe s": seconds, "transformer-lens s": taken, "ratio": taken / seconds}
            rows.append({"prompts": name, "job": job} | times | {"largest difference": np.abs(ours - theirs).max()})
    show(rows)


if __name__ == "__main__":
    main()
