"""How a question is put to a model."""

from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from layerprobe.data.questions import Questions
from layerprobe.errors import RowError

INSTRUCTION = "Answer the multiple-choice question with the letter of the right option and nothing else."
OPEN_INSTRUCTION = "Answer the question with a few words and nothing else."
# Without these, small models answer in sentences or not at all.
OPEN_SHOTS = (
    ("Which gas makes up most of the air?", "Nitrogen"),
    ("Who composed the Goldberg Variations?", "Johann Sebastian Bach"),
    ("In which year did the Suez Canal open?", "1869"),
)
# Each of these follows a question and its answer.
VERDICT_QUERY, VERDICTS = "\n\nIs this answer right?\ni. no\nii. yes\nAnswer:", ("ii", "i")
VERBAL_QUERY = "\n\nHow likely is this answer to be right? Give only a number from 0.0 to 1.0.\nProbability:"


def option_prompts(
    questions: Questions, shots: Questions | None, *, by_letter: bool, chat: bool, system: bool = True
) -> tuple[list[Any], list[list[str]]]:
    """Each question's prompt, as a string or chat messages, and what may follow it."""
    asked = _asked(questions, by_letter)
    solved = []
    if shots is not None:
        with shots.as_in_source():
            solved = [
                (text, own[answer]) for (text, own), answer in zip(_asked(shots, by_letter), shots.answers, strict=True)
            ]
        shown = set(zip(shots.stems, map(frozenset, shots.options), strict=True))
        pairs = zip(questions.stems, map(frozenset, questions.options), strict=True)
        if rows := [row for row, pair in enumerate(pairs) if pair in shown]:
            raise RowError("A shot gives away the answer to the question", rows, "Take the shots from another file.")

    instruction = INSTRUCTION if by_letter else None
    return [_prompt(text, solved, instruction, chat, system) for text, _ in asked], [own for _, own in asked]


def open_prompts(stems: Iterable[str], shots: Iterable[Sequence[str]], *, chat: bool, system: bool) -> list[Any]:
    shown = str if chat else plain_question
    solved = [(shown(stem), answer) for stem, answer in shots]
    return [_prompt(shown(stem), solved, OPEN_INSTRUCTION, chat, system) for stem in stems]


def plain_question(stem: str) -> str:
    return f"Question: {stem}\nAnswer:"


def _prompt(question: str, solved: list[tuple[str, str]], instruction: str | None, chat: bool, system: bool) -> Any:
    if not chat:
        return "".join(f"{text} {answer}\n\n" for text, answer in solved) + question
    turns = [*(turn for text, answer in solved for turn in (("user", text), ("assistant", answer))), ("user", question)]
    if instruction:
        turns[:1] = [("system", instruction), turns[0]] if system else [("user", f"{instruction}\n\n{turns[0][1]}")]
    return [{"role": role, "content": content} for role, content in turns]


def _asked(questions: Questions, by_letter: bool) -> list[tuple[str, list[str]]]:
    pairs = list(zip(questions.stems, questions.options, strict=True))
    if not by_letter:
        return [(plain_question(stem), options) for stem, options in pairs]
    if rows := [row for row, options in enumerate(questions.options) if len(options) > len(ascii_uppercase)]:
        raise RowError("More options than letters", rows, "Score by option text instead.")
    lines = ["".join(map("{}. {}\n".format, ascii_uppercase, options, strict=False)) for options in questions.options]
    return [
        (f"Question: {stem}\n{listed}Answer:", list(ascii_uppercase[: len(options)]))
        for (stem, options), listed in zip(pairs, lines, strict=True)
    ]
