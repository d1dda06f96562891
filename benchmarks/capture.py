"""Last-token states of every layer: layerprobe, a plain loop, and on a CPU also lmprobe and run_with_cache."""

from functools import partial

import pandas as pd
import torch
from common import MODEL, at_best_batch, cities, describe_machine, parser, peak_flops, random_7b, show, warm

import layerprobe as lp

BATCH = 32


def five_shot_mmlu(data, subject="high_school_biology", count=32):
    def questions(part):
        table = pd.read_csv(data / f"mmlu/{part}/{subject}_{part}.csv", header=None, keep_default_na=False)
        return [("{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:".format(*row), row[5]) for row in table.to_numpy()]

    shots = "".join(f"{question} {answer}\n\n" for question, answer in questions("dev"))
    return [shots + question for question, _ in questions("test")[:count]]


@torch.inference_mode()
def in_sorted_batches(last_states, tokenizer, texts, size):
    """Every peer gets batches sorted by length, which is its best case."""
    order = torch.tensor([len(ids) for ids in tokenizer(texts).input_ids]).argsort()
    states = torch.cat([last_states([texts[row] for row in rows]) for rows in order.split(size)], dim=1)
    return states[:, order.argsort()].cpu()


def last_real(states, mask):
    return states[torch.arange(len(mask), device=mask.device), mask.cumsum(1).argmax(1)]


def plain_loop(model):
    def run(texts):
        inputs, states = model.tokenizer(texts, padding=True, return_tensors="pt").to(model.device), []
        hooks = [
            block.register_forward_hook(lambda _, args, out: states.append(last_real(out, inputs.attention_mask)))
            for block in model.blocks
        ]
        try:
            model.module.base_model(**inputs, use_cache=False)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.stack(states)

    return run


def with_lmprobe(model):
    from lmprobe.extraction import ActivationExtractor

    extractor = ActivationExtractor(MODEL, "cpu", "all", BATCH, dtype=torch.float32)

    def run(texts):
        states, mask = extractor.extract_batch(texts, list(range(model.n_layers)))
        return last_real(states, mask).view(len(texts), model.n_layers, -1).transpose(0, 1)

    return run


def run_with_cache(model):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(MODEL, device="cpu")
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.n_layers)]

    def run(texts):
        ids, mask = (
            model.tokenizer(texts, padding=True, return_tensors="pt")[k] for k in ("input_ids", "attention_mask")
        )
        _, cache = bridge.run_with_cache(ids, attention_mask=mask, names_filter=names, return_type=None)
        return torch.stack([last_real(cache[name], mask) for name in names])

    return run


def main():
    options = parser(__doc__).parse_args()
    describe_machine()
    model = random_7b() if options.gpu else lp.load_model(MODEL, device="cpu")
    data, peak, more = options.data, peak_flops(model), 6 if options.gpu else 1
    print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s")
    weights = sum(weight.numel() for weight in model.blocks.parameters() if weight.ndim == 2)
    peers = {"plain loop": plain_loop(model)}
    if not options.gpu:  # these load a checkpoint
        peers |= {"lmprobe": with_lmprobe(model), "run_with_cache": run_with_cache(model)}
    for warm_up in (*peers.values(), lambda texts: lp.capture(model, texts)):
        warm_up(lp.cities().texts[:BATCH])
    inputs = {
        "cities": cities(data).texts,
        "SST-2": lp.read_examples(data / "sst2/train.tsv", limit=1000 * more).texts,
        "MMLU 5-shot": five_shot_mmlu(data, count=32 * more),
    }
    for name, texts in inputs.items():
        ids = model.tokenizer(texts).input_ids
        distinct = len({tuple(one[: end + 1]) for one in ids for end in range(len(one))})
        seconds, ours = warm(model, lambda texts=texts: lp.capture(model, texts).tensor())
        print(f"\n{name}: {len(texts)} texts, {sum(map(len, ids))} tokens, {distinct} distinct prefixes")
        print(f"layerprobe: {seconds:.3g} s, {2 * weights * distinct / seconds / peak:.0%} of the peak")
        rows = []
        for peer, run in peers.items():
            taken, theirs = at_best_batch(model, partial(in_sorted_batches, run, model.tokenizer, texts))
            error = float(((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).max())
            rows.append({"peer": peer, "seconds": taken, "ratio": taken / seconds, "largest relative error": error})
        show(rows)


if __name__ == "__main__":
    main()
