"""The exact words of a question: its subject and property, or failing those its content words."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from layerprobe.data.quiz import Quiz, read_quiz
from layerprobe.data.tables import as_typed, plain_name
from layerprobe.errors import InputError, RowError

Span = tuple[int, int]

PARTS = ("subject", "property")
CONTENT = "content words"
_NAMES = {"subject": ("subject", "subj"), "property": ("property", "prop")}
_LETTER = r"[^\W\u0e00-\U0010ffff]"  # of the scripts before Thai, which put spaces between words
FUNCTION_WORDS = """
    a an the this that these those it its he him his she her they them their we us our you your i me my s there
    what which who whom whose when where why how many much
    am is are was were be been being do does did has have had can could may might must shall should will would
    about after against among as at before between by during for from in into of on onto over than through to under with
    also and both but if nor or so then while
""".split()  # noqa: SIM905


@dataclass(frozen=True, repr=False)
class Marked:
    """``spans[row]`` has the character spans of the ``subject`` and ``property``, or of the ``content words``."""

    quiz: Quiz
    spans: list[dict[str, list[Span]]]
    rule: str

    def words(self) -> list[dict[str, list[str]]]:
        """What the spans hold."""
        pairs = zip(self.quiz.rows.question, self.spans, strict=True)
        return [{part: [text[a:b] for a, b in own] for part, own in spans.items()} for text, spans in pairs]

    def __repr__(self) -> str:
        return f"Marked({len(self.quiz):,} questions from {self.quiz.name}, by {self.rule})"


def mark_questions(
    questions: Marked | Quiz | Any,
    *,
    subject: str | None = None,
    property: str | None = None,
    template: str | Iterable[str] | None = None,
) -> Marked:
    """Find each question's exact words by templates, by columns, or as its content words. See docs/pathways.md."""
    if isinstance(questions, Marked):
        return questions
    quiz = read_quiz(questions, format="open")
    if template and (subject or property):
        raise InputError("Got both a template and columns for the exact words. Give one or the other.")
    with quiz.as_in_source():
        if template:
            rule, found = "template", _by_templates(quiz, [template] if isinstance(template, str) else list(template))
        else:
            rule, found = _by_columns(quiz, {"subject": subject, "property": property})
    spans = []
    for text, (named, about) in zip(quiz.rows.question, found, strict=True):
        words = [word.span() for word in re.finditer(r"\w+", text) if _has_content(word)]
        rest = [word for word in words if not named or word[1] <= named[0] or word[0] >= named[1]]
        spans.append({"subject": [named], "property": [about] if about else rest} if named else {CONTENT: words})
    return Marked(quiz, spans, rule)


def _has_content(word: re.Match[str]) -> bool:
    """A capital after the first word marks a name, as in US or May."""
    return (word[0] if word.start() else word[0].lower()) not in FUNCTION_WORDS


def _by_templates(quiz: Quiz, templates: Sequence[str]) -> list[tuple[Span | None, ...]]:
    patterns = []
    for template in templates:
        if template.count("{subject}") != 1 or template.count("{property}") > 1:
            raise InputError(f"The template {template!r} must hold {{subject}} once, as in 'Who wrote {{subject}}?'.")
        fields = re.sub(r"\\{(subject|property)\\}", r"(?P<\1>.+?)", re.escape(template.strip()))
        patterns.append(re.compile(fields, re.IGNORECASE | re.DOTALL))
    matches = [next(filter(None, (own.fullmatch(text) for own in patterns)), None) for text in quiz.rows.question]
    if rows := [row for row, match in enumerate(matches) if not match]:
        raise RowError("The question fits no template", rows, "Add a template for it, or remove those rows.")
    return [tuple(own.span(part) if part in own.groupdict() else None for part in PARTS) for own in matches if own]


def _by_columns(quiz: Quiz, given: dict[str, str | None]) -> tuple[str, list[tuple[Span | None, ...]]]:
    subjects, properties = (_column_spans(quiz, part, given[part]) for part in PARTS)
    by_offsets = bool(_offset_columns(quiz, "subject")) and not given["subject"]
    # A column of this name may hold topics, as MMLU's does.
    if not (by_offsets or any(given.values())) and sum(map(bool, subjects)) <= len(quiz) / 2:
        return CONTENT, [(None, None)] * len(quiz)
    if rows := [row for row, span in enumerate(subjects) if not span]:
        remedy = "Name its column with subject= (--subject), and write it as the question does."
        raise RowError("The subject is not found in the question", rows, remedy)
    return "span columns" if by_offsets else "columns", list(zip(subjects, properties, strict=True))


def _column_spans(quiz: Quiz, part: str, given: str | None) -> list[Span | None]:
    if not given and (names := _offset_columns(quiz, part)):
        cells = zip(*map(quiz.column, ("question", *names)), strict=True)
        typed = [list(map(as_typed, own)) for own in cells]
        spans = [_span(*own) for own in typed]
        if rows := [row for row, own in enumerate(typed) if not spans[row] and (own[1] + own[2]).strip()]:
            remedy = "Count characters from 0, and leave out the end."
            raise RowError(f"{part}_start and {part}_end are no span of whole words", rows, remedy)
        return spans
    name = given or next((name for name in _NAMES[part] if name in quiz.columns), None)
    if name is None:
        return [None] * len(quiz)
    return list(map(_found, quiz.rows.question, map(as_typed, quiz.column(plain_name(name))), strict=True))


def _offset_columns(quiz: Quiz, part: str) -> list[str]:
    names = {re.sub(r"[\s_-]", "", name): name for name in quiz.columns}
    return [names.get(f"{part}{edge}", f"{part}_{edge}") for edge in ("start", "end") if f"{part}start" in names]


def _span(typed: str, start: str, end: str) -> Span | None:
    """In the question without its outer spaces. A span that cuts a word is taken for miscounted."""
    edges = [re.fullmatch(r"(\d{1,9})(\.0)?", edge.strip()) for edge in (start, end)]
    first, last = (int(edge[1]) - (len(typed) - len(typed.lstrip())) if edge else -1 for edge in edges)
    cuts = (re.fullmatch(_LETTER * 2, typed.strip()[max(0, edge - 1) : edge + 1]) for edge in (first, last))
    return (first, last) if 0 <= first < last <= len(typed.strip()) and not any(cuts) else None


def _found(question: str, words: str) -> Span | None:
    whole = f"(?<!{_LETTER}){re.escape(words.strip())}(?!{_LETTER})"
    match = re.search(whole, question) or re.search(whole, question, re.IGNORECASE)
    return match.span() if match and words.strip() else None
