"""Labels of words and spans: reading them, aligning them, and probing them."""

from functools import partial

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import layerprobe as lp


def line(id, form, upos="_", feats="_", misc="_"):
    return "\t".join([id, form, "_", upos, "_", feats, "_", "_", "_", misc])


CONLLU = "\n".join(
    [
        "# newdoc id = a",
        "# text = We can't go  to New York.",
        line("1", "We", "PRON", "Number=Plur|Person=1"),
        line("2-3", "can't"),
        line("2", "ca", "AUX"),
        line("3", "n't", "PART"),
        line("4", "go", "VERB"),
        line("4.1", "go", "VERB"),
        line("5", "to", "ADP"),
        line("6", "New York", "PROPN", "Form=Len|Number=Sing", "SpaceAfter=No"),
        line("7", ".", "PUNCT"),
        "",
        line("1-2", "du"),
        line("1", "de", "ADP"),
        line("2", "le", "DET"),
        line("3", "_", "SYM", misc="SpaceAfter=No"),
        line("4", "#", "SYM"),
        "",
    ]
)


def held(examples):
    return [text[start:stop] for text, (start, stop) in zip(examples.texts, examples.spans, strict=True)]


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff\n" + text.replace("\n", " \r\n") + "\n\n"])
def test_conllu_with_multiword_tokens_and_empty_nodes(saved, tmp_path):
    (path := tmp_path / "trees.CoNLLU").write_text(saved(CONLLU), newline="")
    examples = lp.read_examples(path)
    assert held(examples) == ["We", "ca", "n't", "go", "to", "New York", ".", "du", "du", "_", "#"]
    assert examples.labels == "PRON AUX PART VERB ADP PROPN PUNCT ADP DET SYM SYM".split()  # noqa: SIM905
    assert examples.texts[-1] == "du _#"
    assert lp.read_examples(path, label="Number").labels[:6] == ["Plur", "_", "_", "_", "_", "Sing"]
    assert lp.read_examples(path, label="feat_form").labels[5] == "Len"
    assert len(lp.read_examples(path, limit=1)) in (7, 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("We can't", "You can't", "'We' is not next.* line 3"), ("5\tto\t", "5 to ", "No CoNLL-U word in line 9")],
)
def test_a_broken_conllu_names_its_line(old, new, message, tmp_path):
    (path := tmp_path / "trees.conllu").write_text(CONLLU.replace(old, new))
    with pytest.raises(lp.InputError, match=message):
        lp.read_examples(path)


def test_a_list_of_labels_is_one_for_each_word(tmp_path):
    words, tags = ["unbelievable", ",", "unbelievable"], ["ADJ", "PUNCT", "INTJ"]
    kinds = datasets.Features(
        tokens=datasets.List(datasets.Value("string")), tags=datasets.List(datasets.ClassLabel(names=tags))
    )
    pd.DataFrame({"tokens": [words], "tags": [tags]}).to_csv(tmp_path / "tags.csv", index=False)
    spans = {"text": [" ".join(words)] * 3, "label": tags, "from": ["0", " 13.0", 15], "to": [12, 14, 27]}
    for examples in (
        lp.read_examples([{"text": " ".join(words), "label": tags}]),
        lp.read_examples(
            datasets.Dataset.from_dict({"tokens": [words], "tags": [[0, 1, 2]]}, kinds), text="tokens", label="tags"
        ),
        lp.read_examples(tmp_path / "tags.csv", text="tokens", label="tags"),
        lp.read_examples(spans, span="from,to"),
    ):
        assert (held(examples), examples.labels, examples.spans[2]) == (words, tags, (15, 27))
    with pytest.raises(lp.InputError, match="not one a word, in row 0"):
        lp.read_examples([{"text": "two words", "label": tags}])
    with pytest.raises(lp.InputError, match="span outside its text in row 2"):
        lp.read_examples(spans | {"to": [12, 14, 28]}, span="from,to")


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_each_word_gets_its_own_tokens_from_one_pass(family, passes):
    model, text = tiny.model(family), "unbelievable , unbelievable"
    examples = lp.read_examples([{"text": text, "label": ["a", "b", "c"]}])
    encoding = model.tokenizer(text, return_offsets_mapping=True)
    states = tiny.states_alone(model, encoding.input_ids)
    tokens = [
        [n for n, (a, b) in enumerate(encoding.offset_mapping) if a < stop and b > start]
        for start, stop in examples.spans
    ]
    assert len(tokens[0]) > 1
    for position, pool in {
        "first": lambda own: own[:, 0],
        "last": lambda own: own[:, -1],
        "mean": lambda own: own.mean(1),
    }.items():
        passes.clear()
        found = lp.capture(model, examples, position=position).tensor()
        assert tiny.relative_error(found, torch.stack([pool(states[:, own]) for own in tokens], 1)) < 1e-4
        assert len(passes[-1]) <= 2  # the sentence, and the phrase that a model is known by


def test_several_positions_are_each_position_alone(llama, texts):
    edit = lp.Ablate("mean", at=(0, 3), layers=1)
    for edits in ((), edit):
        found = lp.capture(llama, texts[:8], position=[1, -2], edits=edits).tensor()
        wanted = torch.stack([lp.capture(llama, texts[:8], position=own, edits=edits).tensor() for own in (1, -2)], 2)
        assert tiny.relative_error(found, wanted) < 1e-4
    cut = partial(lp.capture, llama, texts[:8], max_length=6, truncate=True)
    wanted = torch.stack([cut(position=own).tensor() for own in (1, -2)], 2)
    assert tiny.relative_error(cut(position=[1, -2]).tensor(), wanted) < 1e-4
    with pytest.raises(lp.InputError, match="no token in row 1"):
        lp.capture(llama, ["The city of Paris", "Hi"], position=range(-6, 0))


def test_a_conllu_sweep_holds_sentences_out_and_its_probe_tags_raw_text(cli, llama_folder, tmp_path):
    tags = {"The": "DET", "city": "NOUN", "of": "ADP", "is": "AUX", "in": "ADP", ".": "PUNCT"}
    sentences = [text.replace(".", " .").split() for text in lp.cities(60).texts]
    blocks = (
        "\n".join(line(str(n), word, tags.get(word, "PROPN")) for n, word in enumerate(own, 1)) for own in sentences
    )
    (path := tmp_path / "cities.conllu").write_text("\n\n".join(blocks))
    extras = "--selectivity", "--mdl", "--random-weights", "--layers", "0,1"
    code, said = cli("sweep", path, "--label", "upos", "--model", llama_folder, *extras, "--out", tmp_path / "out")
    assert code == 0 and all(
        part in said for part in ("commonest label", "random weights", "Selectivity", "Compression")
    )
    result = lp.load_result(tmp_path / "out")
    assert result.examples.groupby("text").split.nunique().max() == 1
    tagged = lp.score(tmp_path / "out", "The city of Lyon is in France .")
    assert tagged.predictions.predicted.tolist() == [tags.get(word, "PROPN") for word in tagged.predictions.word]
    assert "<rt>NOUN</rt>" in tagged._repr_html_()

    examples = lp.read_examples(path)
    with pytest.raises(lp.InputError, match=r"capture\(model, examples\)"):
        lp.sweep(lp.capture(llama_folder, examples.texts), examples)


def test_the_per_word_majority_baseline():
    chance = np.random.default_rng(0)
    words = chance.zipf(1.5, 900) % 200
    labels = np.where(chance.random(900) < 0.8, words % 3, 0)
    result = lp.sweep(chance.normal(size=(1, 900, 2)), labels, words=words)
    train = result.examples.query("split == 'train'")
    counts = pd.crosstab(train.word, train.label)
    tested = result.predictions.query("variant == 'word majority'").merge(result.examples[["example", "word"]])
    for word, predicted in zip(tested.word, tested.predicted, strict=True):
        seen = counts.loc[word] if word in counts.index else counts.sum()
        assert seen[predicted] == seen.max()
