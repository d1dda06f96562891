"""Which tokens a text becomes, and which of them are read."""

import pandas as pd
import pytest
import tiny

import layerprobe as lp
from layerprobe.hooks.positions import tokenize


def probed(model, tokens):
    return [model.tokenizer.decode(ids[slice(*span)]) for ids, span in zip(tokens.ids, tokens.spans, strict=True)]


def test_chat_and_plain_text_each_get_one_start_token(llama):
    turn = [{"role": "user", "content": "hi"}]
    wanted = llama.tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids
    assert tokenize(llama, ["hi"], chat=True).ids[0].tolist() == tokenize(llama, [turn]).ids[0].tolist() == wanted
    assert wanted.count(0) == tokenize(llama, ["hi"]).ids[0].tolist().count(0) == 1


def test_a_template_leaves_other_braces_alone(llama):
    (ids,) = tokenize(llama, ["{x}"], template='{"a": {text}}').ids
    assert llama.tokenizer.decode(ids) == '<s>{"a": {x}}'


@pytest.mark.parametrize("options", [{}, {"template": "Say: {text}!"}, {"chat": True, "template": "Say: {text}"}])
def test_spans_follow_characters_wherever_a_word_splits(llama, options):
    text = "unbelievable , unbelievable"
    tokens = tokenize(llama, [text] * 3, "mean", spans=[(0, 12), (13, 14), (15, 27)], **options)
    assert [word.strip() for word in probed(llama, tokens)] == text.split()
    assert tokens.spans[0][1] <= tokens.spans[1][0] < tokens.spans[2][0]


def test_a_span_never_lands_in_the_chat_template(llama):
    tokens = tokenize(llama, ["ant", "us"], "mean", spans=[(0, 3), (0, 2)], chat=True)
    assert [llama.tokenizer.decode(ids[:start]) for ids, (start, _) in zip(tokens.ids, tokens.spans, strict=True)] == [
        "<s>[user]"
    ] * 2


@pytest.mark.parametrize("options", [{"template": "True? {text}"}, {"template": "{text} True?"}, {"chat": True}])
def test_truncation_keeps_the_task(llama, options):
    (ids,), (short,) = (tokenize(llama, ["q" * n], max_length=30, truncate=True, **options).ids for n in (99, 1))
    assert len(ids) == 30
    assert llama.tokenizer.decode(ids).replace("q", "") == llama.tokenizer.decode(short).replace("q", "")


def test_ids_beyond_the_embeddings_are_explained(llama):
    llama.tokenizer.add_tokens(["<new>"])
    with pytest.raises(lp.InputError, match="resize its embeddings"):
        lp.capture(llama, ["a <new>"])


def test_a_span_is_the_mean_of_its_tokens(llama):
    ids = llama.tokenizer("The city of Zzz is").input_ids
    found = lp.capture(llama, ["The city of Zzz is"], position=[(12, 15)]).tensor()[:, 0]
    assert tiny.relative_error(found, tiny.states_alone(llama, ids)[:, 4:-1].mean(1)) < 1e-4


def test_long_texts_are_refused_unless_truncation_is_asked_for(llama, caplog):
    texts = ["ok", "q" * 11 + "x", "q" * 11 + "z"]
    with pytest.raises(lp.InputError, match=r"limit of 8 tokens in rows 1, 2\..*truncate"):
        lp.capture(llama, texts, max_length=8)
    tokens = tokenize(llama, texts, max_length=8, truncate=True)
    assert probed(llama, tokens)[1:] == ["x", "z"]
    assert [(len(ids), ids[0]) for ids in tokens.ids[1:]] == [(8, 0), (8, 0)]
    assert lp.capture(llama, texts, max_length=8, truncate=True).settings["truncated"] == 2
    assert "Truncated 2 of 3" in caplog.text


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", " ", None], {}, "Empty or missing text in rows 1, 2"),
        (pd.Series(["a", float("nan")]), {}, "Empty or missing text in row 1"),
        ([], {}, "no texts"),
        ([["split", "words"], [{"from": "human", "value": "hi"}], {"en": "hi"}], {}, "nor a chat in rows 0, 1, 2"),
        (["cut \ud83d"], {}, "Half of a character"),
        ("one string", {}, "Pass a list"),
        (["a", "q" * 600], {}, "limit of 512 tokens in row 1"),
        (["q" * 2_000_001], {}, "2,000,000 characters in row 0"),
        (["a"] * 2_000_001, {}, "limit is 2,000,000"),
        (["a"], {"layers": [4]}, "from 0 to 3"),
        (["a"], {"site": "resid"}, "Choose from resid_pre"),
        (["a"], {"position": "middle"}, "Unknown position"),
        (["a b c d", "a"], {"position": 3}, "no token in row 1"),
        (["abc"], {"position": [(2, 9)]}, "no token in row 0"),
        (["a"], {"template": "no slot"}, "must hold"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(llama_folder, texts, options, message):
    model = lp.load_model(llama_folder, lazy=True)
    with pytest.raises(lp.InputError, match=message):
        lp.capture(model, texts, **options)
    assert not model.loaded
