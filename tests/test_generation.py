"""Generation against Hugging Face's own, and its draws against their distribution."""

import numpy as np
import pytest
import tiny
import torch
from transformers import TopPLogitsWarper

import layerprobe as lp
from layerprobe.hooks import decoding, generation
from layerprobe.hooks.generation import draw_top_p, first_line, generate

PREFIX = "The city of Paris is in France. " * 4
UNCACHED = {"bloom", "mamba", "mpt", "gpt_neo"}


@pytest.fixture(scope="module")
def prompts(texts):
    return [*texts[-9:], *(PREFIX + text for text in texts[:12])]


def with_many_ends(family):
    """A random model hardly ever stops by itself."""
    model = tiny.model(family)
    model.module.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY, 9))
    return model


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"bert"}))
def test_greedy_answers_and_their_probabilities_equal_hugging_faces(family, prompts, monkeypatch):
    model, kinds, choose = with_many_ends(family), set(), decoding.decoder_for
    monkeypatch.setattr(generation, "decoder_for", lambda *args: kinds.add(type(found := choose(*args))) or found)
    model.batch_tokens = 256  # so that the shared prefix becomes a stem
    for prompt, (ours,) in zip(prompts, generate(model, prompts, 8), strict=True):
        ids = torch.tensor([model.tokenizer(prompt).input_ids])
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        theirs = model.module.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        tokens = theirs.sequences[0, ids.shape[1] :].tolist()
        assert ours.tokens.tolist() == (
            tokens[: len(ours.tokens)] if "\n" in model.tokenizer.decode(tokens) else tokens
        )
        if ours.text and model.tokenizer.decode(ours.tokens[-1:]).strip():
            logs = torch.cat(theirs.logits).log_softmax(1).amax(1)[: len(ours.tokens)]
            ended = ours.tokens[-1] in model.end_tokens
            assert ours.log_probability == pytest.approx(float(logs[: len(logs) - ended].mean()), abs=1e-4)
    assert kinds == {decoding.PlainDecoder if family in UNCACHED else decoding.CachedDecoder}


def test_finished_rows_are_dropped_and_samples_share_their_prompt(prompts):
    model, seen = with_many_ends("llama"), []
    model.blocks[-1].register_forward_hook(lambda _, args, output: seen.append(output.shape[:2].numel()))
    drawn = generate(model, prompts, 12, samples=10)
    lengths = [len(own.tokens) for row in drawn for own in row]
    assert min(lengths) < 3 and max(lengths) == 12
    prompt_tokens = sum(map(len, model.tokenizer(prompts).input_ids))
    assert sum(seen) < prompt_tokens + sum(lengths)


def test_a_sample_depends_on_its_seed_prompt_and_number_alone(llama, prompts):
    def drawn(prompts, samples=3, seed=0):
        return [[own.tokens.tolist() for own in row] for row in generate(llama, prompts, 5, samples=samples, seed=seed)]

    together = drawn(prompts)
    assert together == drawn(prompts[::-1])[::-1] == [drawn([prompt])[0] for prompt in prompts]
    assert drawn(prompts, samples=2) == [row[:2] for row in together]
    assert drawn(prompts, seed=1) != together
    assert all(row[0] != row[1] for row in together)


def test_a_samples_probability_is_that_of_its_own_tokens_before_top_p(llama):
    ids = llama.tokenizer("The city of").input_ids
    for own in generate(llama, ["The city of"], 3, samples=6)[0]:
        logs = llama.module(torch.tensor([[*ids, *own.tokens.tolist()]])).logits[0, len(ids) - 1 : -1].log_softmax(1)
        assert own.log_probability == pytest.approx(logs[range(3), own.tokens.tolist()].mean().item(), abs=1e-4)


def test_draws_follow_hugging_faces_top_p():
    logits = torch.tensor([[0.02, 0.5, 0.01, 0.3, 0.13, 0.04]]).log()
    wanted = TopPLogitsWarper(0.95)(None, logits).softmax(1)[0]
    drawn = draw_top_p(logits.exp().expand(20_000, -1), [np.random.default_rng(0)] * 20_000)
    shares = drawn.bincount(minlength=6) / len(drawn)
    assert (shares - wanted).abs().max() < 0.01 and torch.equal(shares == 0, wanted == 0)


@pytest.mark.parametrize(
    ("text", "line", "complete"),
    [
        ("Paris", "Paris", False),
        ("\n\n Paris\nRome", "Paris", True),
        ("\n", "", False),
        ("It is: \n\n", "It is: \n\n", False),
        ("It is:\n\nParis\n", "It is:\n\nParis", True),
    ],
)
def test_an_answer_is_its_first_line(text, line, complete):
    assert first_line(text) == (line, complete)


def test_nothing_is_generated_twice(llama_folder, prompts, passes, tmp_path):
    def run(prompts, steps=4):
        model = lp.load_model(llama_folder, lazy=True)
        return [own.text for (own,) in generate(model, prompts, steps, store=tmp_path)], model.loaded

    first, _ = run(prompts)
    passes.clear()
    assert run(prompts[::-1]) == (first[::-1], False) and not passes
    assert run(prompts, steps=5)[0] != first


def test_running_out_of_memory_halves_the_chunk(llama, prompts):
    wanted = [own.text for (own,) in generate(llama, prompts, 4)]

    refused = []

    def scarce(_, args):
        if args[0].shape[1] == 8 and len(args[0]) > 1:  # a step of more than eight sequences
            refused.append(args[0].shape)
            raise torch.OutOfMemoryError

    llama.blocks[-1].register_forward_pre_hook(scarce)
    assert [own.text for (own,) in generate(llama, prompts, 4)] == wanted and refused


def test_a_prompt_without_room_for_its_answer_is_refused(llama):
    with pytest.raises(lp.InputError, match="limit of 512 tokens in row 1"):
        generate(llama, ["Hi", "x" * 505], 10)


def test_a_checkpoints_own_sampling_settings_reach_no_probability(llama, prompts):
    wanted = [own.log_probability for (own,) in generate(llama, prompts, 3)]
    llama.module.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=2.0)
    assert [own.log_probability for (own,) in generate(llama, prompts, 3)] == wanted
    assert max(wanted) < -1  # after top_k=1 it would be 0
