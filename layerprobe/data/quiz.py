"""Questions for a model to answer, with options or without, and any answers that the user brings."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from layerprobe.data.columns import named_column
from layerprobe.data.questions import MMLU, QUESTION_NAMES, Questions, has_options, read_questions
from layerprobe.data.tables import Table, as_typed, check_filled, parsed, plain_name, read_table
from layerprobe.errors import InputError, RowError, listing, renumbered

FORMATS = ("mc", "open")
_ALIAS_NAMES = ("answer", "answers", "possible_answers", "golden_answer", "golden_answers", "aliases", "gold", "target")
_VERDICTS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True, repr=False)
class Quiz:
    """``rows`` has ``question``, ``aliases`` and ``source``, the row's number there.

    Multiple choice adds ``options`` and ``answer``, an index; brought answers add ``response``, and maybe ``correct``.
    """

    rows: pd.DataFrame
    name: str
    unit: str = "row"
    table: Table | None = None  # all of the source's columns, if there is one source

    @classmethod
    def of(cls, questions: Questions) -> Self:
        aliases = [[own[answer]] for own, answer in zip(questions.options, questions.answers, strict=True)]
        columns = {"question": questions.stems, "aliases": aliases, "source": questions.table.numbers}
        rows = pd.DataFrame(columns | {"options": questions.options, "answer": questions.answers})
        return cls(rows, questions.table.name, questions.table.unit)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Quiz({len(self):,} questions from {self.name}, format {self.format!r})"

    def __add__(self, other: Self) -> Self:
        if set(self.rows) != set(other.rows):
            raise InputError(
                f"{self.name} and {other.name} are of different kinds: only one has options, responses or verdicts. "
                "Use format 'open', and bring answers in all the files or in none."
            )
        rows = pd.concat([self.rows, other.rows], ignore_index=True)
        return replace(self, rows=rows, name=f"{self.name}, {other.name}", table=None)

    @property
    def columns(self) -> Collection[str]:
        return self.table.columns if self.table else ()

    def column(self, name: str) -> list[Any]:
        if self.table is None:
            raise InputError(f"Only one file of open questions keeps columns such as {name!r}. Read each by itself.")
        cells = dict(zip(self.table.numbers, self.table.column(name), strict=True))
        return [cells[number] for number in self.rows.source]

    @property
    def format(self) -> str:
        return "mc" if "options" in self.rows else "open"

    def take(self, rows: Any) -> Self:
        return replace(self, rows=self.rows.iloc[rows].reset_index(drop=True))

    def sample(self, limit: int | None, seed: int) -> Self:
        return self.take(Table(self.name, {}, list(range(len(self)))).sample(limit, seed).numbers)

    def in_format(self, format: str | None) -> Self:
        """Asked openly, a multiple-choice question loses its options, and the right one is its alias."""
        if format not in (None, *FORMATS):
            raise InputError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
        if format == "mc" != self.format:
            raise InputError(f"Found no options in {self.name}. Use the format 'open', or name them (--options).")
        return (
            replace(self, rows=self.rows.drop(columns=["options", "answer"]))
            if format == "open" != self.format
            else self
        )

    def questions(self) -> Questions:
        stems, options, answers, numbers = (
            self.rows[name].tolist() for name in ("question", "options", "answer", "source")
        )
        return Questions(stems, options, answers, Table(self.name, {}, numbers, self.unit), {})

    def as_in_source(self) -> AbstractContextManager[None]:
        return renumbered(self.rows.source.tolist(), self.unit)


def read_quiz(
    source: Any,
    *,
    format: str | None = None,
    question: str | None = None,
    answer: str | None = None,
    options: str | list[str] | None = None,
    answer_as: str | None = None,
    response: str | None = None,
    correct: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Quiz:
    """Read TriviaQA, PopQA, NQ, HotpotQA, a plain table, or what :func:`read_questions` takes; or a list of those.

    ``answer`` names the column of right answers: a text, or a list of aliases. ``response`` names a column of answers
    that are already generated, and ``correct`` one of their verdicts.
    """

    def read(one: Any) -> Quiz:
        if isinstance(one, Quiz | Questions):
            return one if isinstance(one, Quiz) else Quiz.of(one)
        expected = [*filter(None, (question, answer, response, correct)), *QUESTION_NAMES, *_ALIAS_NAMES, "response"]
        table = read_table(one, expected, sheet=sheet, encoding=encoding, headerless=MMLU)
        asked = question or named_column(table, "question", QUESTION_NAMES)
        said = response or ("response" if "response" in table.columns.keys() - {plain_name(answer)} else None)
        if not (options or has_options(table, asked, answer)):
            return _open(table, asked, answer, said, correct)
        if said:
            raise InputError(
                f"{table.name} has both options and responses, and only open answers can be brought. Write the "
                "options into the question and add a column `correct`, or remove the responses."
            )
        columns: dict[str, Any] = {"question": question, "options": options, "answer": answer, "answer_as": answer_as}
        return Quiz.of(read_questions(one, **columns, sheet=sheet, encoding=encoding))

    is_several = isinstance(source, list | tuple) and source and isinstance(source[0], str | Path | Quiz | Questions)
    first, *others = (read(one).in_format(format) for one in (source if is_several else [source]))
    return sum(others, first).sample(limit, seed)


def _open(table: Table, question: str, answer: str | None, response: str | None, correct: str | None) -> Quiz:
    if correct and not response:
        raise InputError("Verdicts need the answers that they are about. Name that column with response= (--response).")
    correct = correct or ("correct" if response and "correct" in table.columns.keys() - {plain_name(answer)} else None)
    free = [name for name in _ALIAS_NAMES if name in table.columns and name != plain_name(response)]
    answer = answer or (named_column(table, "answer", tuple(free)) if free or not correct else None)
    rows = pd.DataFrame({"question": [as_typed(cell).strip() for cell in table.column(question)]})
    cells = table.column(answer) if answer else [None] * len(rows)
    rows["aliases"], rows["source"] = [_aliases(cell, plain_name(answer)) for cell in cells], table.numbers
    with renumbered(table.numbers, table.unit):
        check_filled(rows.question.tolist(), "Empty question")
        if response:
            rows["response"] = [as_typed(cell).strip() for cell in table.column(response)]
        if correct:
            rows["correct"] = [_VERDICTS.get(plain_name(as_typed(cell))) for cell in table.column(correct)]
            _refuse(rows.correct.isna(), "No verdict", f"Write {listing(_VERDICTS)}, or remove those rows.")
        else:
            _refuse(
                rows.aliases.map(len) == 0, "No readable answer", "Give a text or a JSON list, or remove those rows."
            )
    if not correct and len(rows) > 3 and all(own in [[mark] for mark in "ABCDEabcde"] for own in rows.aliases):
        raise InputError(f"The answers in {table.name} are letters. Name their options with options= (--options).")
    return Quiz(
        rows, table.name, table.unit, replace(table, columns=table.columns | {"question": table.column(question)})
    )


def _aliases(cell: Any, column: str) -> list[str]:
    cell = parsed(cell)
    if isinstance(cell, str) and cell.startswith(("['", '["')):  # a list that could not be read
        return []
    if isinstance(cell, Mapping):  # TriviaQA as Hugging Face has it
        cell = [cell.get("value"), *cell.get("aliases", ())]
    elif column == "golden_answer" and isinstance(cell, str):  # EVOUNA
        cell = cell.split("/")
    texts = (as_typed(alias).strip() for alias in (cell if isinstance(cell, list | tuple) else [cell]))
    return list(dict.fromkeys(filter(None, texts)))


def _refuse(faulty: pd.Series, cause: str, remedy: str) -> None:
    if faulty.any():
        raise RowError(cause, np.flatnonzero(faulty), remedy)
