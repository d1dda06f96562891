"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest

import layerprobe as lp
from layerprobe.data import tables

TEXTS = ["NA", "None", "007", 'He said "no"; then, yes', "two\nlines", "naïve 東京", "=1+1", "tab\there", "null", "1e3"]
LABELS = ["good", "bad"] * 5
HEADER, ROWS = ["text", "label"], [list(row) for row in zip(TEXTS, LABELS, strict=True)]
GRIDS, RECORDS = ["csv", "tsv", "xlsx"], ["json", "jsonl", "parquet"]


def written(folder, kind, header=HEADER, rows=ROWS, above=(), separator=None):
    path, grid = folder / f"data.{kind}", [*above, header, *rows]
    records = [dict(zip(header, row or [None] * len(header), strict=True)) for row in rows if kind in RECORDS]
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in grid:
            book.active.append(row)
        for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(path)
    elif kind == "parquet":
        pd.DataFrame(records).to_parquet(path)
    elif kind in RECORDS:
        path.write_text(json.dumps(records, indent=1) if kind == "json" else "\n".join(map(json.dumps, records)))
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=separator or {"csv": ",", "tsv": "\t"}[kind], lineterminator="\n").writerows(grid)
        path.write_bytes(text.getvalue().encode())
    return path


def assert_clean(source, **options):
    examples = lp.read_examples(source, **options)
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)


FORMS = {
    "clean": {},
    "header case": {"header": ["TEXT", "Label"]},
    "spaces around headers": {"header": [" text ", "label "]},
    "spaces around labels": {"rows": [[text, f" {label} "] for text, label in ROWS]},
    "empty rows": {"rows": [[], *ROWS[:3], [], [None, None], *ROWS[3:], []]},
    "other columns": {"header": ["id", "label", "text"], "rows": [[str(n), *row[::-1]] for n, row in enumerate(ROWS)]},
}


@pytest.mark.parametrize("kind", GRIDS + RECORDS)
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_every_format(tmp_path, kind, form):
    path = written(tmp_path, kind, **FORMS[form])
    assert_clean(path)
    assert_clean(path.rename(path.with_suffix(path.suffix.upper())), text="Text", label="LABEL")


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize(
    "above", [[["Reviews"]], [["Reviews, 2024", None], []], [["Text"], ["Exported", "Monday"], []]]
)
def test_a_title_above_the_header(tmp_path, kind, above):
    assert_clean(written(tmp_path, kind, above=above))


@pytest.mark.parametrize("kind", ["csv", "tsv"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_any_separator(tmp_path, kind, separator):
    assert_clean(written(tmp_path, kind, separator=separator, above=[["Reviews"]]))


@pytest.mark.parametrize("kind", ["csv", "tsv", "json", "jsonl"])
def test_a_byte_order_mark_and_crlf(tmp_path, kind):
    path = written(tmp_path, kind)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert_clean(path)


def test_another_encoding_is_named_and_never_guessed(tmp_path):
    path = written(tmp_path, "csv")
    path.write_bytes(path.read_bytes().decode().encode("utf-16"))
    with pytest.raises(lp.InputError, match="--encoding"):
        lp.read_examples(path)
    assert_clean(path, encoding="utf-16")


def test_quotation_marks_in_a_tsv_that_does_not_quote(tmp_path):
    texts = ['" the best', "plain words", 'ends here "', 'a 5" nail']
    (path := tmp_path / "glue.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert lp.read_examples(path).texts == texts


def test_python_objects():
    frame = pd.DataFrame(ROWS, columns=["Text ", "label"], index=range(10, 0, -1))
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS}).class_encode_column("label")
    for source in (frame, frame.to_dict("records"), frame.to_dict("list"), ROWS, dataset):
        assert_clean(source)
    with pytest.raises(lp.InputError, match="has the splits"):
        lp.read_examples(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize("kind", GRIDS + RECORDS)
@pytest.mark.parametrize("labels", [[0, 1], [True, False], [0.5, -2.0], ["01", "1"], ["NA", "EU"]])
def test_labels_keep_their_kind(tmp_path, kind, labels):
    found = lp.read_examples(written(tmp_path, kind, rows=list(zip(TEXTS, labels * 5, strict=True)))).labels
    assert [(type(label), label) for label in found] == [(type(label), label) for label in labels * 5]


def test_unusual_names_are_found_when_there_is_one_choice():
    frame = pd.DataFrame({"n": range(30), "claim": [f"claim number {n}" for n in range(30)], "verdict": [1, 0] * 15})
    assert lp.read_examples(frame).settings.items() >= {"text_column": "claim", "label_column": "verdict"}.items()
    with pytest.raises(lp.InputError, match="one of 'verdict', 'topic' with label="):
        lp.read_examples(frame.assign(topic=list("abc") * 10))


@pytest.mark.parametrize("title", ["", "Results, March 2024\n"])
@pytest.mark.parametrize("row", [0, 20])
def test_data_that_looks_like_a_header_is_data(tmp_path, title, row):
    rows = [f"word{n},{'YN'[n % 2]}\n" for n in range(40)]
    rows[row] = "question,Y\n"
    (tmp_path / "a.csv").write_text(f"{title}word,label\n{''.join(rows)}")
    assert lp.read_examples(tmp_path / "a.csv", text="word").texts == [line.split(",")[0] for line in rows]


def test_groups_in_tuples_chats_in_cells_and_doubtful_columns(tmp_path):
    assert lp.read_examples([("a", 1, "x"), ("b", 0, "y")]).groups == ["x", "y"]
    chat = [{"role": "user", "content": "hi"}]
    pd.DataFrame({"messages": [json.dumps(chat)], "label": "NA", "split": "test"}).to_csv(
        tmp_path / "a.csv", index=False
    )
    examples = lp.read_examples(tmp_path / "a.csv")
    assert examples.texts == [chat]
    assert [doubt.split(".")[0] for doubt in examples.doubts()] == [
        "The column 'split' was not used",
        "The label 'NA' is taken as a class",
    ]


def test_a_larger_sample_holds_the_smaller_one():
    assert set(lp.cities(limit=50).texts) < set(lp.cities(limit=80).texts)
    assert lp.cities(limit=50).texts != lp.cities(limit=50, seed=1).texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\n\n,0\n", "Empty or missing text in line 4"),
        ("a.csv", "text,label\na,1.1\nb,1.10\nc,2\n", "one number .* lines 2, 3"),
        ("a.csv", 'text,label\n"a\nb",1\nc,\n', "No label in line 4"),
        ("a.csv", "text,label\na,1\nb,NA\nc,0\n", "missing value in line 3"),
        ("a.csv", "text,label\na,Good\nb,good\nc,bad\n", "differ only by case"),
        ("a.csv", "text,label\na,1\nb, and c,0\nd,0\n", "More cells than the header.* line 3"),
        ("a.csv", 'text,label\na,1\n"b,0\nd,0\n', "quotation mark in line 3"),
        ("a.csv", "text,Text,label\na,b,1\n", "more than one column called 'text'"),
        ("a.csv", "".join(f"some words {n},{n % 2}\n" for n in range(20)), "no header"),
        ("a.csv", "text,sentence,label\na,b,1\n", "one of 'text', 'sentence'"),
        ("a.csv", "text,label\n", "0 rows"),
        ("a.csv", "", "0 rows"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 3"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n{"text": "b", "label": 1}', "More than one label in line 1"),
        ("a.xlsx", "text,label", "Cannot read"),
        ("a.parquet", "text,label", "Cannot read"),
        ("a.doc", "text,label", "Save it as one of"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(lp.InputError, match=message):
        lp.read_examples(tmp_path / name)


def test_a_missing_column_lists_the_others(tmp_path):
    with pytest.raises(lp.InputError, match=r"no column 'city'\. Its columns are 'text', 'label'"):
        lp.read_examples(written(tmp_path, "csv"), group="city")


def test_one_number_spelt_in_several_ways_is_one_class():
    assert lp.read_examples([("a", label) for label in ("1", "1.0", "1E+00", "\uff11", "0")]).labels == [1, 1, 1, 1, 0]


def test_a_workbook_with_two_tables_needs_a_name(tmp_path):
    book = openpyxl.load_workbook(path := written(tmp_path, "xlsx"))
    book.create_sheet("Notes").append(["Read me first"])
    book.save(path)
    assert_clean(path)
    book["Notes"].append(["text", "label"])
    book.save(path)
    with pytest.raises(lp.InputError, match="'Sheet', 'Notes'"):
        lp.read_examples(path)
    assert_clean(path, sheet="sheet")


def test_limits(tmp_path, monkeypatch):
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(lp.InputError, match="limit of 2 GB"):
        lp.read_examples(huge)
    monkeypatch.setattr(tables, "MAX_ROWS", 9)
    for kind in GRIDS + RECORDS:
        with pytest.raises(lp.InputError, match="from 1 to 9"):
            lp.read_examples(written(tmp_path, kind))


def test_one_column_of_texts(tmp_path):
    texts = ["The first text, with a comma.", "The second text of all.", "And here is a third."]
    pd.DataFrame({"claim": texts}).to_csv(tmp_path / "indexed.csv")
    assert lp.read_examples(tmp_path / "indexed.csv", labelled=False).texts == texts
    pd.DataFrame({"text": (more := [*texts, "First; second."])}).to_csv(tmp_path / "marks.csv", index=False)
    assert lp.read_examples(tmp_path / "marks.csv", labelled=False).texts == more
    (tmp_path / "bare.txt").write_text("\n".join(texts[1:] * 2).replace("second", "first", 1))
    with pytest.raises(lp.InputError, match="no header"):
        lp.read_examples(tmp_path / "bare.txt", labelled=False)
