"""Generation and the confidence methods, against sorted, batched Hugging Face at the same dtype."""

from functools import partial

import numpy as np
import torch
from common import GPT2, Case, incomparable, product_flops, sorted_batches
from fitting import in_parallel, logistic
from plain import plain_loop, plain_options
from scipy.special import softmax

import layerprobe as lp
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.analysis.confidence.methods import Sampling, ZeroShot
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.analysis.sweep.protocol import make_protocol
from layerprobe.data.prompts import OPEN_SHOTS, VERDICT_QUERY, open_prompts, plain_question
from layerprobe.hooks.generation import TOP_P, first_line
from layerprobe.hooks.tokens import rendered_prompts

NEW_TOKENS, SAMPLES = 30, 10


def in_sorted_batches(run, tokenizer, texts, size):
    batches, back = sorted_batches(tokenizer(texts).input_ids, size)
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt", "add_special_tokens": False}
    found = [one for rows in batches for one in run(tokenizer([texts[row] for row in rows], **options))]
    return [found[row] for row in back]


@torch.inference_mode()
def plain_generation(model, texts, size, samples=0):
    """It stops at a line break as well, by token, which is cheaper than `stop_strings`."""
    tokenizer, copies = model.tokenizer, max(1, samples)
    ends = [*model.end_tokens, *(number for token, number in tokenizer.vocab.items() if "Ċ" in token)]
    drawing = {"do_sample": True, "top_p": TOP_P, "top_k": 0, "num_return_sequences": samples} if samples else {}

    def run(inputs):
        inputs = inputs.to(model.device)
        ending = {"eos_token_id": ends, "pad_token_id": tokenizer.pad_token_id}
        tokens = model.module.generate(**inputs, max_new_tokens=NEW_TOKENS, **ending, **drawing)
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


def plain_study(model, task, answers, protocol, size):
    in_parallel(logistic, plain_loop(model, answers, None, size).numpy(), protocol)
    return plain_options(model, task.choices, size)


def study(bench, model):
    questions = lp.read_questions(file := bench.data / "arc/ARC-Easy-train.jsonl", limit=100 * bench.scale)
    task, methods = MultipleChoice.of(model, questions, "text", None, None), ["logits", "layer_probe"]
    pairs = zip(questions.stems, questions.options, strict=True)
    answers = [f"{plain_question(stem)} {options[0]}" for stem, options in pairs]
    protocol = make_protocol(task.answers == 0, [answers], test_size=0.4)

    def gap(result, theirs):
        ours = result.predictions.query("method == 'logits'")
        return float(np.median(np.abs(ours.unscaled - theirs.max(1)[ours.question])))  # overlapping options differ

    return Case(
        "`logits` and `layer_probe`",
        f"{len(questions):,} of ARC-Easy",
        partial(lp.confidence, model, questions, methods=methods),
        {"Hugging Face, scikit-learn": partial(plain_study, model, task, answers, protocol)},
        bench.command("confidence", file, "--limit", len(questions), "--methods", ",".join(methods), "--model", GPT2),
        gap,
        loads=GPT2,
    )


def cases(bench):
    model, file, count = bench.model(GPT2), bench.data / "triviaqa/triviaqa_test.jsonl", 30 * bench.scale
    quiz, chat = lp.read_quiz(file, limit=count), bool(model.tokenizer.chat_template)
    shots = [{"question": stem, "answer": answer} for stem, answer in OPEN_SHOTS]
    texts, _ = rendered_prompts(model, open_prompts(quiz.rows.question, OPEN_SHOTS, chat=chat, system=chat))
    answer = partial(Answers, model, quiz, Asking("open", "text", chat, shots, NEW_TOKENS, SAMPLES, 0), None, None)
    answers, rows, few = answer(), np.arange(count), np.arange(count // 10)
    yield Case(
        "Generation",
        f"{count} of TriviaQA",
        answer,
        {"Hugging Face": partial(plain_generation, model, texts)},
        gap=lambda ours, theirs: np.mean(np.not_equal(ours.responses, theirs)),
    )
    yield Case(
        "`sampling`",
        f"{len(few)} of TriviaQA, 10 samples",
        partial(Sampling().logits, answers, few, {}),
        {"Hugging Face": partial(plain_generation, model, texts[: len(few)], samples=SAMPLES)},
        gap=incomparable,  # they draw other random numbers
    )
    queries = answers.texts(rows, VERDICT_QUERY)
    yield Case(
        "`zero_shot`",
        f"{count} of TriviaQA",
        lambda: softmax(ZeroShot().logits(answers, rows, {}), 1)[:, 0],
        {"Hugging Face": partial(plain_verdicts, model, queries)},
        flops=product_flops(model, model.tokenizer(queries).input_ids, depth=-1),
    )
    yield study(bench, model)
