"""Open questions in their published layouts, and how answers are graded."""

import json

import pandas as pd
import pytest

import layerprobe as lp
from layerprobe.data.grading import matches

STEMS, ALIASES = ["Who, me?", "007", "Where?"], [["NA", "Ann O'Lee"], ["1.10"], ["Zürich", "ZH"]]


def rows(name, spelt=lambda aliases: aliases, **more):
    return [{"question": stem, name: spelt(own), **more} for stem, own in zip(STEMS, ALIASES, strict=True)]


@pytest.mark.parametrize(
    "records",
    [
        rows("answer"),
        rows("answers", id="q", question_id=1),
        rows("possible_answers", json.dumps, subj="x", obj="y", o_aliases="[]"),
        rows("golden_answer", "/".join, answer_fid="x", judge_fid=True),
        rows("answer", lambda own: {"value": own[0], "aliases": own}),
    ],
)
def test_published_layouts(records, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps(records))
    quiz = lp.read_quiz(tmp_path / "q.json")
    assert (quiz.rows.question.tolist(), quiz.rows.aliases.tolist(), quiz.format) == (STEMS, ALIASES, "open")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_lists_as_pandas_saves_them_under_a_title(separator, tmp_path):
    table = pd.DataFrame(rows(" Answer ")).to_csv(sep=separator, index=False, lineterminator="\r\n")
    (tmp_path / "q.csv").write_text(f"\ufeffMy quiz\n\n{table}\n\n", newline="")
    quiz = lp.read_quiz(tmp_path / "q.csv")
    assert (quiz.rows.question.tolist(), quiz.rows.aliases.tolist()) == (STEMS, ALIASES)


def test_multiple_choice_can_be_asked_openly_and_joined_to_other_files(tmp_path):
    (tmp_path / "mmlu.csv").write_text("Two?,1,2,3,4,B\nNothing?,All,Some,Many,None,D\n")
    assert lp.read_quiz(tmp_path / "mmlu.csv").rows.answer.tolist() == [1, 3]
    both = lp.read_quiz([tmp_path / "mmlu.csv", lp.read_quiz(rows("answer"))], format="open")
    assert both.rows.aliases.tolist() == [["2"], ["None"], *ALIASES]
    with pytest.raises(lp.InputError, match="different kinds"):
        lp.read_quiz([tmp_path / "mmlu.csv", lp.read_quiz(rows("answer"))])


def test_named_columns_of_one_letter_are_no_options():
    assert lp.read_quiz({"q": STEMS, "a": ALIASES}, question="q", answer="a").rows.aliases.tolist() == ALIASES


def test_brought_answers_need_no_aliases():
    quiz = lp.read_quiz(
        {"question": STEMS, "said": ["a", "", "c"], "ok": [1, "No", "TRUE "]}, response="said", correct="ok"
    )
    assert (quiz.rows.response.tolist(), quiz.rows.correct.tolist()) == (["a", "", "c"], [True, False, True])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"answer": ["x", " ", []]}, {}, "No readable answer in rows 1, 2"),
        ({"answer": ["x", "['a' 'b']", "z"]}, {}, "No readable answer in row 1"),
        ({"gold": ["x"] * 3, "target": ["y"] * 3}, {}, "holds the answer"),
        ({"answer": ["x"] * 3}, {"format": "mc"}, "no options"),
        ({"a": ["x"] * 3, "b": ["y"] * 3, "answer": ["A"] * 3, "response": ["x"] * 3}, {}, "both options and"),
        ({"answer": ["x"] * 3}, {"format": "oe"}, "Unknown format"),
        ({"response": ["x"] * 3, "correct": [1, 0.5, None]}, {}, "No verdict in rows 1, 2"),
        ({"answer": ["x"] * 3, "ok": [1] * 3}, {"correct": "ok"}, "response="),
        ({"question": list("wxyz"), "first": list("1234"), "answer": list("ABBA")}, {}, "are letters"),
    ],
)
def test_bad_tables(table, options, message):
    with pytest.raises(lp.InputError, match=message):
        lp.read_quiz({"question": STEMS} | table, **options)


@pytest.mark.parametrize(
    ("answer", "alias", "right"),
    [
        ("It is the Beatles.", "Beatles", True),
        ("beatles", "The Beatles", True),
        ("Zurich", "ZÜRICH", True),
        ("Campbell Bannerman", "Campbell-Bannerman", True),
        ("$85000", "85,000", True),
        ("1914-1918", "1918", True),
        ("Vitamin A", "A", True),
        ("+", "+", True),
        ("a police officer", "pol", False),
        ("Vitamin A, of course", "vitamin A", True),
        ("dog", "A dog", True),
        ("Vitamin C", "Vitamin A", False),
        ("C", "C++", False),
        ("5", ".5", False),
        ("x > 3", "x < 3", False),
        ("1918", "18", False),
        ("3.14", "14", False),
        ("-5", "5", False),
        ("York is new", "New York", False),
        ("It is a fruit", "A", False),
        ("", "The", False),
        ("Paris", "?", False),
        ("Paris", "", False),
    ],
)
def test_grading(answer, alias, right):
    assert matches(answer, ["nothing like it", alias]) == right
