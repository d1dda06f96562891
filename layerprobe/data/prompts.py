"""How a multiple-choice question is put to a model."""

from string import ascii_uppercase
from typing import Any

from layerprobe.data.questions import Questions
from layerprobe.errors import RowError

INSTRUCTION = "Answer the multiple-choice question with the letter of the right option and nothing else."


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

    def prompt(question: str) -> Any:
        if not chat:
            return "".join(f"{text} {answer}\n\n" for text, answer in solved) + question
        turns = [
            *(turn for text, answer in solved for turn in (("user", text), ("assistant", answer))),
            ("user", question),
        ]
        if by_letter:
            turns[:1] = [("system", INSTRUCTION), turns[0]] if system else [("user", f"{INSTRUCTION}\n\n{turns[0][1]}")]
        return [{"role": role, "content": content} for role, content in turns]

    return [prompt(text) for text, _ in asked], [own for _, own in asked]


def _asked(questions: Questions, by_letter: bool) -> list[tuple[str, list[str]]]:
    pairs = list(zip(questions.stems, questions.options, strict=True))
    if not by_letter:
        return [(f"Question: {stem}\nAnswer:", options) for stem, options in pairs]
    if rows := [row for row, options in enumerate(questions.options) if len(options) > len(ascii_uppercase)]:
        raise RowError("More options than letters", rows, "Score by option text instead.")
    lines = ["".join(map("{}. {}\n".format, ascii_uppercase, options)) for options in questions.options]
    return [
        (f"Question: {stem}\n{listed}Answer:", list(ascii_uppercase[: len(options)]))
        for (stem, options), listed in zip(pairs, lines, strict=True)
    ]
