"""What takes gradient steps, against plain torch loops of as many steps. Their random numbers differ from ours."""

import copy
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from common import GPT2, IMPORTS_ALONE, Case, incomparable
from peft import LoraConfig, get_peft_model

import layerprobe as lp
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.data.episodes import spoken
from layerprobe.hooks.lenses import frozen
from layerprobe.hooks.scratch import small_gpt2, word_tokenizer
from layerprobe.probes import mlp

LENS_TOKENS, SEEDS, MEASURED_STEPS = 256, 3, 25


def train(weights, batches, loss_of):
    optimiser = torch.optim.Adam(weights, 1e-3, fused=True)
    for batch in batches:
        optimiser.zero_grad()
        loss_of(batch).backward()
        optimiser.step()


def plain_lens(model, texts, steps, size):
    """From the identity, as the paper has it. Ours first solves least squares, and so ends far nearer the model."""
    module, width = model.module, model.config.hidden_size
    norm = getattr(module.base_model, "ln_f", None) or module.base_model.norm
    maps = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in model.blocks[1:]).to(model.device, model.dtype)
    ids = torch.tensor(np.resize(np.concatenate(model.tokenizer(texts).input_ids), (steps, 8, LENS_TOKENS // 8)))

    def loss(batch):
        output = module(batch.to(model.device), use_cache=False, output_hidden_states=True)
        shares, pairs = output.logits.flatten(0, 1).softmax(-1), zip(maps, output.hidden_states[1:-1], strict=True)
        return sum(F.cross_entropy(module.lm_head(norm(own + f(own))).flatten(0, 1), shares) for f, own in pairs)

    with frozen(model):
        train(maps.parameters(), ids, loss)


def plain_lora(model, twin, texts, outcomes, size):
    head = mlp.head(model.config.hidden_size).to(model.device)

    def loss(rows):
        inputs = model.tokenizer([texts[row] for row in rows], padding=True, padding_side="right", return_tensors="pt")
        states = twin(**inputs.to(model.device), use_cache=False).last_hidden_state
        last = states[torch.arange(len(rows)), inputs.attention_mask.sum(1) - 1]
        return F.cross_entropy(head(last.float()), torch.tensor(outcomes[rows], device=model.device))

    weights = [own for own in (*twin.parameters(), *head.parameters()) if own.requires_grad]
    train(weights, np.random.default_rng(0).permutation(len(texts)).reshape(-1, mlp.BATCH), loss)


def plain_grounding(episodes, steps, device, size):
    """One model after another on all cores, with the logit lens at as many steps."""
    texts, prompts = list(map(str, episodes.rows)), list(map(str, episodes.trials.prompts))
    tokenizer = word_tokenizer(sorted({*" ".join(texts + prompts).split(), *map(spoken, episodes.trials.nouns)}))
    tokenizer.pad_token = tokenizer.unk_token
    data, trials = (tokenizer(own, padding=True, return_tensors="pt").to(device) for own in (texts, prompts))
    last = torch.arange(len(prompts)), trials.attention_mask.sum(1) - 1
    for _ in range(SEEDS):
        module = small_gpt2(tokenizer, 4, 64, 32, device).module

        def loss(rows, module=module):
            ids = data.input_ids[rows, : data.attention_mask[rows].sum(1).max()]
            return module(ids, labels=ids.masked_fill(ids == 0, -100), use_cache=False).loss

        train(module.parameters(), torch.randint(len(texts), (steps, 64)), loss)
        with torch.no_grad():
            for _ in range(min(steps, MEASURED_STEPS)):
                for states in module.base_model(trials.input_ids, output_hidden_states=True).hidden_states[1:]:
                    module.lm_head(module.base_model.ln_f(states[last])).log_softmax(-1)


def tuned_lens(bench):
    model, steps = bench.model(GPT2), 3 * bench.scale
    pairs = bench.data / "blimp/npi_present_1.jsonl", "--limit", 10, "--model", GPT2
    texts, head = lp.read_examples(file := bench.data / "sst2/train.tsv").texts, model.module.lm_head.weight.numel()
    yield Case(
        "Fitting a tuned lens",
        f"{steps} steps",
        partial(lp.fit_lens, model, texts, steps=steps),
        {"plain loop": partial(plain_lens, model, texts, steps)},
        bench.command("lens", *pairs, "--fit-on", file, "--lens-steps", steps),
        gap=incomparable,
        flops=2 * head * (2 * model.n_layers - 1) * steps * LENS_TOKENS,
        batched=False,
        loads=GPT2,
    )


def cases(bench):
    model = bench.model(GPT2)
    rows = lp.read_quiz(bench.data / "triviaqa/triviaqa_test.jsonl", limit=32 * bench.scale).rows
    said = {"question": rows.question, "response": rows.aliases.str[0], "correct": rows.index % 2}
    answers = Answers(model, lp.read_quiz(said), Asking("open", "text", False, [], 1, 1, 0), None, None)
    twin = get_peft_model(copy.deepcopy(model.module), LoraConfig(r=8, lora_alpha=32, lora_dropout=0.1))
    yield Case(
        "`lora`",
        f"{len(rows)} of TriviaQA",
        partial(lp.Lora().fit, answers, np.arange(len(rows)), 0),
        {
            "peft": partial(
                plain_lora,
                model,
                twin.get_base_model().base_model,
                answers.texts(rows.index),
                said["correct"].to_numpy(),
            )
        },
        gap=incomparable,
        batched=False,
    )

    episodes, steps = lp.planted_episodes(), 30 * bench.scale
    yield Case(
        "Grounding",
        f"{SEEDS} models, {steps} steps",
        partial(lp.grounding, episodes, steps=steps, lens_steps=1),
        {"Hugging Face": partial(plain_grounding, episodes, steps, model.device)},
        bench.command("grounding", "--steps", steps, "--lens-steps", 1),
        incomparable,
        batched=False,
        loads=IMPORTS_ALONE,
    )
