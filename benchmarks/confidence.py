"""Generation, `sampling` and `zero_shot` on TriviaQA, against sorted, batched Hugging Face at the same dtype."""

from functools import partial

import numpy as np
import torch
from common import MODEL, at_best_batch, describe_machine, parser, random_7b, show, warm
from scipy.special import softmax

import layerprobe as lp
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.analysis.confidence.methods import Sampling, ZeroShot
from layerprobe.data.prompts import OPEN_SHOTS, VERDICT_QUERY, open_prompts
from layerprobe.hooks.generation import TOP_P, first_line
from layerprobe.hooks.tokens import rendered_prompts

NEW_TOKENS, SAMPLES = 30, 10


def in_sorted_batches(run, tokenizer, texts, size):
    order = np.argsort([len(ids) for ids in tokenizer(texts).input_ids])
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt", "add_special_tokens": False}
    batches = (order[first : first + size] for first in range(0, len(order), size))
    found = [one for rows in batches for one in run(tokenizer([texts[row] for row in rows], **options))]
    return [found[row] for row in order.argsort()]


@torch.inference_mode()
def plain_generation(model, texts, size, samples=0):
    """It stops at a line break as well, by token, which is cheaper than `stop_strings`."""
    tokenizer, copies = model.tokenizer, max(1, samples)
    ends = [*model.end_tokens, *(number for token, number in tokenizer.vocab.items() if "Ċ" in token)]
    drawing = {"do_sample": True, "top_p": TOP_P, "top_k": 0, "num_return_sequences": samples} if samples else {}

    def run(inputs):
        inputs = inputs.to(model.device)
        tokens = model.module.generate(**inputs, max_new_tokens=NEW_TOKENS, eos_token_id=ends, **drawing)
        said = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [" ".join(first_line(text)[0].split()) for text in said[::copies]]

    return in_sorted_batches(run, tokenizer, texts, -(-size // copies))


@torch.inference_mode()
def plain_verdicts(model, texts, size):
    verdicts = [model.tokenizer(word).input_ids[0] for word in (" ii", " i")]

    def run(inputs):
        inputs = inputs.to(model.device)
        positions = (inputs.attention_mask.cumsum(1) - 1).clamp_min(0)
        logits = model.module(**inputs, position_ids=positions, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1, verdicts].float().softmax(1)[:, 0].tolist()

    return np.array(in_sorted_batches(run, model.tokenizer, texts, size))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--dtype", default="float32")
    arguments.add_argument("--questions", type=int, default=96)
    options = arguments.parse_args()
    describe_machine()
    model = random_7b() if options.gpu else lp.load_model(MODEL, device="cpu", dtype=options.dtype)
    quiz = lp.read_quiz(options.data / "triviaqa/triviaqa_test.jsonl", limit=options.questions)
    shots = [{"question": stem, "answer": answer} for stem, answer in OPEN_SHOTS]
    texts, _ = rendered_prompts(model, open_prompts(quiz.rows.question, OPEN_SHOTS, chat=True, system=True))
    asking, rows = Asking("open", "text", True, shots, NEW_TOKENS, SAMPLES, 0), np.arange(len(quiz))
    Answers(model, quiz.take([0, 1]), asking, None, None), plain_generation(model, texts[:2], 2)  # to warm up

    ours, answers = warm(model, partial(Answers, model, quiz, asking, None, None))
    theirs, said = at_best_batch(model, partial(plain_generation, model, texts))
    table = [("generation", len(rows), ours, theirs, f"{np.mean(np.equal(said, answers.responses)):.0%} the same")]
    few = rows[: len(rows) // 8]
    ours, _ = warm(model, partial(Sampling().logits, answers, few, {}))
    theirs, _ = at_best_batch(model, partial(plain_generation, model, texts[: len(few)], samples=SAMPLES))
    table.append(("sampling", len(few), ours, theirs, ""))
    ours, logits = warm(model, partial(ZeroShot().logits, answers, rows, {}))
    theirs, wanted = at_best_batch(model, partial(plain_verdicts, model, answers.texts(rows, VERDICT_QUERY)))
    table.append(
        ("zero_shot", len(rows), ours, theirs, f"within {np.abs(softmax(logits, 1)[:, 0] - wanted).max():.0e}")
    )
    show(
        [
            {"job": j, "questions": n, "layerprobe s": a, "plain s": b, "ratio": b / a, "results": r}
            for j, n, a, b, r in table
        ]
    )


if __name__ == "__main__":
    main()
