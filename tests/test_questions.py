"""Reading multiple-choice questions, and scoring their options against plain Hugging Face."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import layerprobe as lp
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.hooks.options import OptionScorer, tokenize_options

STEMS = ["Which is a letter?", "How many moons has Venus,\nif any?", "Which code?"]
OPTIONS = [["A", "7", "B", "?"], ["One", "Two", "None"], ["NA", "007", "7", "x", "y"]]
ANSWERS = [0, 2, 1]


def ai2(stem, options, labels):
    return {
        "stem": stem,
        "choices": [{"text": text, "label": label} for text, label in zip(options, labels, strict=True)],
    }


LAYOUTS = {
    "AI2": lambda s, o, a: {"id": "x", "question": ai2(s, o, "ABCDE"[: len(o)]), "answerKey": "ABCDE"[a]},
    "Hugging Face ARC": lambda s, o, a: {
        "question": s,
        "choices": {"text": o, "label": (labels := list("123" if len(o) == 3 else "ABCDE"[: len(o)]))},
        "answerKey": labels[a],
    },
    "a list and an index": lambda s, o, a: {"question": s, "choices": o, "answer": a},
    "a list in a cell": lambda s, o, a: {"Question": s, "Options": json.dumps(o), "Answer": o[a]},
    "letter columns": lambda s, o, a: {"question": s, **dict(zip("ABCDE", o, strict=False)), "answer": " abcde"[a + 1]},
    "numbered columns": lambda s, o, a: {"prompt": s, "gold": o[a]} | {f"Option {n + 1}": t for n, t in enumerate(o)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts_and_plain_tables(layout, tmp_path):
    rows = list(map(LAYOUTS[layout], STEMS, OPTIONS, ANSWERS, strict=True))
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "q.parquet")
    if "column" in layout or "cell" in layout:
        pd.DataFrame(rows).to_csv(tmp_path / "q.csv", sep=";", index=False)
        pd.DataFrame(rows).to_excel(tmp_path / "q.xlsx", index=False, startrow=2)
    for source in (rows, pd.DataFrame(rows), *tmp_path.iterdir()):
        found = lp.read_questions(source)
        assert (found.stems, found.options, found.answers) == (STEMS, OPTIONS, ANSWERS)


def test_mmlu_has_no_header(tmp_path):
    options = [["A", "B", "C", "D"], ["One", "Two", "None", "NA"], ["1", "007", "7", "x"]]
    with (tmp_path / "q.csv").open("w", newline="") as file:
        csv.writer(file).writerows([s, *o, "ABCD"[a]] for s, o, a in zip(STEMS, options, ANSWERS, strict=True))
    found = lp.read_questions(tmp_path / "q.csv")
    assert (found.stems, found.options, found.answers) == (STEMS, options, ANSWERS)


def test_headerless_rows_are_never_taken_for_a_title_or_a_header(tmp_path):
    rows = "Up?,True,False,,,A\nWhich metal?,gold,stem,tin,lead,A\n" + "Which?,w,x,y,z,B\n" * 5
    for text in (rows, "Physics\n" + rows, "Question,Option A,Option B,Option C,Option D,Correct Answer\n" + rows):
        (tmp_path / "q.csv").write_text(text)
        assert lp.read_questions(tmp_path / "q.csv").answers == [0, 0, 1, 1, 1, 1, 1]
    (tmp_path / "q.csv").write_text("question,answer,A,B,C,D\nWhich?,C,w,x,y,z\n")
    assert lp.read_questions(tmp_path / "q.csv").answers == [2]
    assert lp.read_questions(pd.DataFrame([["Which?", *"wxyzB"]])).answers == [1]


def test_answers_as_text_respect_case_where_it_matters():
    rows = [{"question": "q", "choices": ["AA", "Aa", "aa", "Neither"], "answer": a} for a in ("aa", "Aa", "neither")]
    assert lp.read_questions(rows).answers == [2, 1, 3]
    with pytest.raises(lp.InputError, match="'aA' names no option in row 3"):
        lp.read_questions([*rows, rows[0] | {"answer": "aA"}])


def test_an_option_that_another_begins_can_still_win(llama):
    asked = lp.read_questions([{"question": "q", "choices": ["1", "13", "137", "2", "2"], "answer": "E"}])
    task = MultipleChoice.of(llama, asked, "text", None, None)
    found = np.exp(task.log_probabilities(np.log([[0.4, 0.35, 0.1, 0.1, 0.1, 0.4]])))
    np.testing.assert_allclose(found, [[0.1, 0.5, 0.2, 0.2, 0]], atol=1e-6)
    assert task.answers.tolist() == [3]


def test_numbers_that_could_count_from_0_or_1_are_not_guessed():
    rows = [{"question": "q", "choices": list("wxyz"), "answer": answer} for answer in (1, 3)]
    with pytest.raises(lp.InputError, match=r"'from0', 'from1'.*--answer-as"):
        lp.read_questions(rows)
    assert lp.read_questions(rows, answer_as="from1").answers == [0, 2]
    assert lp.read_questions([*rows, rows[0] | {"answer": 4}], limit=1).answers in ([0], [2], [3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,A,B,answer\nq,x,y,A\nq,x,y,C\n", "'C' names no option in line 3"),
        ("question,A,B,C,answer\nq,x,,z,A\n", "empty option in line 2"),
        ("question,A,B,answer\nq,x,,A\n", "Too few or too many readable options in line 2"),
        ("question,A,B,answer\n,x,y,A\n", "Empty question in line 2"),
        ("question,A,C,answer\nq,x,y,A\n", "which columns .* hold the options"),
        ("text,label\nq,1\n", "holds the question"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, content, message):
    (tmp_path / "q.csv").write_text(content)
    with pytest.raises(lp.InputError, match=message):
        lp.read_questions(tmp_path / "q.csv")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "granitemoe", "bloom", "mamba"])
def test_option_scores_match_plain_hugging_face(family):
    model, prompts = tiny.model(family), ["The city of Paris is in", "Say:", "The city of Paris is in"]
    options = [["the United States", "the United Kingdom", "the", "India"], ["a", "zzz"], ["China", "China", "Peru"]]
    found = OptionScorer(model, tokenize_options(model, prompts, options)).run(width=4)
    wanted = np.full((3, 5), -np.inf)
    for row, prompt in enumerate(prompts):
        start = len(model.tokenizer(prompt).input_ids)
        for column, option in enumerate(options[row]):
            ids = torch.tensor(model.tokenizer(f"{prompt} {option}").input_ids)
            logs = model.module(ids[None]).logits[0, start - 1 : -1].detach().log_softmax(-1)
            wanted[row, [column, -1]] = logs.gather(1, ids[start:, None]).sum(), logs[0].max()
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_letters_take_their_leading_space_in_plain_text_and_none_after_a_chat_header(llama):
    gpt2 = lp.load_model("distilbert/distilgpt2", lazy=True)
    assert tokenize_options(gpt2, ["Answer:"], [["A", "B"]])[0].options[0].tolist() == [317]
    (choice,) = tokenize_options(llama, [[{"role": "user", "content": "Answer:"}]], [["A", "B"]])
    assert [llama.tokenizer.decode(option) for option in choice.options] == ["A", "B"]
    assert llama.tokenizer.decode(choice.prompt) == "<s>[user]Answer:</s>[assistant]"


def test_a_token_that_merges_with_one_option_is_scored_for_all(llama):
    llama.tokenizer = tiny.tokenizer(chat_template="{{ bos_token }}{{ messages[0].content }}")
    (choice,) = tokenize_options(llama, [[{"role": "user", "content": "The cit"}]], [["y", "?"]])
    assert llama.tokenizer.decode(choice.prompt) == "<s>The"
    assert [llama.tokenizer.decode(option) for option in choice.options] == [" city", " cit?"]


def test_shots_come_first_and_may_not_be_questions(llama):
    shots = lp.read_questions([{"question": "Up?", "choices": ["no", "yes"], "answer": "B"}])
    asked = lp.read_questions([{"question": "Down?", "choices": ["so", "not"], "answer": "A"}])

    def prompt(score, chat=None):
        return llama.tokenizer.decode(MultipleChoice.of(llama, asked, score, shots, chat).choices[0].prompt)

    assert prompt("text") == "<s>Question: Up?\nAnswer: yes\n\nQuestion: Down?\nAnswer:"
    assert (
        prompt("letter", False)
        == "<s>Question: Up?\nA. no\nB. yes\nAnswer: B\n\nQuestion: Down?\nA. so\nB. not\nAnswer:"
    )
    assert prompt("letter").startswith("<s>[system]")
    assert "Answer:</s>[assistant]B</s>[user]Question: Down?" in prompt("letter")
    llama.tokenizer = tiny.tokenizer(
        chat_template=tiny.CHAT.replace("in messages", "in messages if message.role != 'system'")
    )
    assert prompt("letter").startswith("<s>[user]Answer the")
    with pytest.raises(lp.InputError, match="gives away the answer"):
        MultipleChoice.of(llama, shots, "text", shots, None)


def test_letter_bias_and_low_mass_are_named(llama):
    task = MultipleChoice.of(llama, lp.city_questions(40), "letter", None, None)
    fair = np.log(np.eye(5)[task.answers] * 0.8 + 0.02)
    assert task.notes(fair) == []
    bias, mass = task.notes(np.log(np.tile([0.01, 0.01, 0.1, 0.01, 0.5], (40, 1))))
    assert "picks C for 100%" in bias
    assert "only 13%" in mass
