"""Multiple-choice questions from a table, in the layouts that they are published in."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import zip_longest
from string import ascii_lowercase
from typing import Any

from layerprobe.data.columns import named_column
from layerprobe.data.tables import Table, as_typed, check_filled, is_empty, parsed, plain_name, read_table
from layerprobe.errors import InputError, RowError, listing, renumbered

MAX_OPTIONS = 1000
QUESTION_NAMES = ("question", "question_stem", "stem", "prompt", "query")
_ANSWER_NAMES = (
    "answerkey",
    "answer_key",
    "answer key",
    "answer",
    "correct answer",
    "correct_answer",
    "label",
    "correct",
    "gold",
    "target",
)
_LIST_NAMES = ("choices", "options", "endings")
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice|answer|ending|opt|op)[ _-]?(?:([a-z])|(\d+))|([a-z]))")
MMLU = ("question", "a", "b", "c", "d", "answer")

Options = list[tuple[str, str]]  # each option's own label, if it has one, and its text
# The ways to write an answer: each gives what the answer cell would hold for every option.
_SPELLINGS: dict[str, Callable[[Options], list[Any]]] = {
    "label": lambda options: [label for label, _ in options],
    "letter": lambda options: list(ascii_lowercase[: len(options)]),
    "text": lambda options: [text for _, text in options],
    "from0": lambda options: [str(index) for index in range(len(options))],
    "from1": lambda options: [str(index + 1) for index in range(len(options))],
}


@dataclass(frozen=True, repr=False)
class Questions:
    """``answers[i]`` is the index, from 0, of the right one of ``options[i]``."""

    stems: list[str]
    options: list[list[str]]
    answers: list[int]
    table: Table
    settings: dict[str, Any]

    def __len__(self) -> int:
        return len(self.stems)

    def __repr__(self) -> str:
        return f"Questions({len(self):,} rows, {self.settings})"

    def as_in_source(self) -> AbstractContextManager[None]:
        """Within this block, errors name rows as the source does, such as by the lines of a file."""
        return renumbered(self.table.numbers, self.table.unit)


def read_questions(
    source: Any,
    *,
    question: str | None = None,
    options: str | list[str] | None = None,
    answer: str | None = None,
    answer_as: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Questions:
    """Read ARC, OpenBookQA, headerless MMLU or a plain table, from whatever :func:`read_examples` takes.

    ``question``, ``options`` and ``answer`` name columns, if they are not obvious; ``options`` is one
    column of lists or a column for each option. ``answer_as`` is ``"letter"``, ``"text"``, ``"from0"``
    or ``"from1"``, and is needed only if the answers can be read in more than one way.
    """
    if answer_as not in (None, *_SPELLINGS):
        raise InputError(f"Unknown answer_as {answer_as!r}. Choose from {', '.join(_SPELLINGS)}.")
    expected = [*filter(None, (question, answer)), *QUESTION_NAMES, *_ANSWER_NAMES]
    table = read_table(source, expected, sheet=sheet, encoding=encoding, headerless=MMLU)
    question, answer = (
        question or named_column(table, "question", QUESTION_NAMES),
        answer or named_column(table, "answer", _ANSWER_NAMES),
    )
    with renumbered(table.numbers, table.unit):
        cells = table.column(question)
        stems = [as_typed(cell.get("stem") if isinstance(cell, Mapping) else cell).strip() for cell in cells]
        check_filled(stems, "Empty question")
        listed = [_options(cell) for cell in _option_cells(table, cells, options, (question, answer))]
        if rows := [row for row, own in enumerate(listed) if not 2 <= len(own) <= MAX_OPTIONS]:
            remedy = f"Give each question 2 to {MAX_OPTIONS:,}: a column for each, or one column of JSON lists."
            raise RowError("Too few or too many readable options", rows, remedy)
        if rows := [row for row, own in enumerate(listed) if not all(text for _, text in own)]:
            raise RowError("An empty option", rows, "Fill them in; only the last options may be left out.")
        # From all rows, so that a sample cannot change how the answers are read.
        answers = _answers([as_typed(cell).strip() for cell in table.column(answer)], listed, answer_as)
    columns = {"stem": stems, "options": [[text for _, text in own] for own in listed], "answer": answers}
    sample = Table(table.name, columns, table.numbers, table.unit).sample(limit, seed)  # type: ignore[arg-type]
    stems, texts, answers = sample.columns.values()
    return Questions(stems, texts, answers, sample, {"data": table.name, "limit": limit, "sample_seed": limit and seed})


def has_options(table: Table, question: str, answer: str | None) -> bool:
    lettered = sum(
        bool(_OPTION_COLUMN.fullmatch(name))
        for name in table.columns.keys() - {plain_name(question), plain_name(answer)}
    )
    return isinstance(table.column(question)[0], Mapping) or lettered > 1 or any(map(table.columns.get, _LIST_NAMES))


def _option_cells(
    table: Table, questions: list[Any], names: str | list[str] | None, taken: tuple[str, str]
) -> list[Any]:
    if not names and isinstance(questions[0], Mapping):
        return [cell.get("choices") if isinstance(cell, Mapping) else None for cell in questions]
    if not names:
        free = table.columns.keys() - set(map(plain_name, taken))
        names = [name for name in _LIST_NAMES if name in free][:1] or _option_columns(table, free)
    columns = [table.column(name) for name in ([names] if isinstance(names, str) else names)]
    return columns[0] if len(columns) == 1 else list(map(list, zip(*columns, strict=True)))


def _option_columns(table: Table, free: set[str]) -> list[str]:
    """Columns such as A, B, C or option1, option2, in the order of their names."""
    marks = {name: "".join(found.groups("")) for name in free if (found := _OPTION_COLUMN.fullmatch(name))}
    names = sorted(marks, key=lambda name: (len(marks[name]), marks[name]))
    runs = [list(ascii_lowercase[: len(names)]), *([str(start + n) for n in range(len(names))] for start in (0, 1))]
    if len(names) < 2 or [marks[name] for name in names] not in runs:
        raise InputError(
            f"Cannot tell which columns of {table.name} hold the options. "
            f"Name them in order, from {listing(table.columns, 20)}, with options= (--options)."
        )
    return names


def _options(cell: Any) -> Options:
    cell = parsed(cell)
    if isinstance(cell, Mapping):  # Hugging Face's parallel lists, or texts by their labels
        is_parallel = all(isinstance(cell.get(key), list) for key in ("label", "text"))
        pairs = list(zip_longest(cell["label"], cell["text"]) if is_parallel else cell.items())
    else:
        items = cell if isinstance(cell, list | tuple) else []
        pairs = [(item.get("label"), item.get("text")) if isinstance(item, Mapping) else (None, item) for item in items]
    if any(isinstance(text, list | tuple | Mapping) for _, text in pairs):
        return []
    while pairs and is_empty(pairs[-1][1]):
        pairs.pop()
    return [(as_typed(label), as_typed(text).strip()) for label, text in pairs]


def _answers(cells: list[str], listed: list[Options], answer_as: str | None) -> list[int]:
    def read(spelling: str) -> list[int]:
        return list(map(_index, cells, map(_SPELLINGS[spelling], listed), strict=True))

    readings = {spelling: read(spelling) for spelling in ([answer_as] if answer_as else _SPELLINGS)}
    closest = min(readings, key=lambda spelling: readings[spelling].count(-1))
    if rows := [row for row, index in enumerate(readings[closest]) if index < 0]:
        remedy = "Write every answer in one way: as its option's letter, its number or its text."
        raise RowError(f"The answer {listing({cells[row]: 0 for row in rows}, 3)} names no option", rows, remedy)
    rivals = [spelling for spelling, indices in readings.items() if -1 not in indices and indices != readings[closest]]
    if rivals and closest != "label":
        raise InputError(
            f"The answers can be read as {listing([closest, *rivals])}: by the option's letter or text, or counting "
            "from 0 or from 1. Say which, with answer_as= (--answer-as)."
        )
    return readings[closest]


def _index(answer: str, spellings: list[Any]) -> int:
    """The option that is spelt just so, or else the only one that differs by case or spacing; otherwise -1."""
    if answer in spellings:
        return spellings.index(answer)
    alike = [
        index for index, spelling in enumerate(spellings) if spelling and plain_name(spelling) == plain_name(answer)
    ]
    return alike[0] if len(alike) == 1 else -1
