"""Multiple choice, for every study: from questions to tokens, and from option scores to probabilities."""

from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

from layerprobe.data.prompts import option_prompts
from layerprobe.data.questions import Questions
from layerprobe.errors import InputError, RowError
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, tokenize_options
from layerprobe.hooks.tokens import takes_system_message
from layerprobe.probes.splits import Codes, linked_groups

MIN_QUESTIONS = 10
SCORES = ("text", "letter", "vocabulary")
_SEVERE_BIAS = 0.25  # how much more often a letter is picked than it is right
_LOW_MASS = 0.5
_NOTHING = 1e-9  # the least share that an option keeps, so that its log loss is finite

Scores = Float[np.ndarray, "*batch question width+1"]  # as OptionScorer gives them


@dataclass(frozen=True)
class MultipleChoice:
    choices: list[Choice]
    answers: np.ndarray
    score: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: Model, questions: Questions, score: str, shots: Questions | None, chat: bool | None) -> Self:
        """By default letters are asked for in the chat template, if there is one, and option texts without it."""
        if score not in SCORES:
            raise InputError(f"Unknown score {score!r}. Choose from {', '.join(SCORES)}.")
        by_letter = score != "text"
        chat = by_letter and bool(model.tokenizer.chat_template) if chat is None else chat
        system = chat and takes_system_message(model.tokenizer)
        choices = tokenize_options(
            model, *option_prompts(questions, shots, by_letter=by_letter, chat=chat, system=system)
        )
        split = [row for row, choice in enumerate(choices) if max(map(len, choice.options)) > 1]
        if score == "vocabulary" and split:
            raise RowError("A letter takes more than one token", split, "Score by 'letter' instead.")
        settings = {"score": score, "chat": chat, "shots": len(shots or ()), "shots_data": shots and shots.table.name}
        tokens = ([option.tolist() for option in choice.options] for choice in choices)
        answers = [
            own.index(own[answer]) for own, answer in zip(tokens, questions.answers, strict=True)
        ]  # the first copy
        return cls(choices, np.array(answers), score, settings | questions.settings)

    @property
    def width(self) -> int:
        return max(len(choice.options) for choice in self.choices)

    @cached_property
    def overlaps(self) -> list[tuple[int, int, list[int]]]:
        """Each option that begins others, with those others, the longest option first.

        The probability of "1" includes that of "13", which could then never win. So that share is taken
        from it, and in the same way a copy of an option leaves all to the first.
        """
        found = []
        for question, choice in enumerate(self.choices):
            texts = [option.tobytes() for option in choice.options]
            order = sorted(range(len(texts)), key=lambda option: -len(texts[option]))
            for rank, option in enumerate(order):
                if longer := [other for other in order[:rank] if texts[other].startswith(texts[option])]:
                    found.append((question, option, longer))
        return found

    def log_probabilities(self, scores: Scores) -> Float[np.ndarray, "*batch question outcome"]:
        """Over the options. Over the vocabulary, one more column holds the likeliest token if it is no option."""
        logs = scores.astype(float)
        for question, option, longer in self.overlaps:
            own, rest = logs[..., question, option], np.logaddexp.reduce(logs[..., question, longer], axis=-1)
            logs[..., question, option] = own + np.log(np.maximum(-np.expm1(rest - own), _NOTHING))
        if self.score != "vocabulary":
            return log_softmax(logs[..., :-1], axis=-1)
        logs[..., -1] = np.where(logs[..., -1] > logs[..., :-1].max(-1), logs[..., -1], -np.inf)
        return logs

    def mass(self, scores: Scores) -> Float[np.ndarray, "*batch question"]:
        """The probability that the model gives to all the options together."""
        return np.exp(scores[..., :-1].astype(float)).sum(-1)

    def notes(self, scores: Scores) -> list[str]:
        if self.score == "text":
            return []
        picked, right = (
            np.bincount(options, minlength=self.width) / len(options)
            for options in (scores[:, :-1].argmax(1), self.answers)
        )
        notes, favourite = [], int((picked - right).argmax())
        if picked[favourite] - right[favourite] > _SEVERE_BIAS:
            notes.append(
                f"Letter bias is severe: the model picks {ascii_uppercase[favourite]} for {picked[favourite]:.0%} of "
                f"the questions, and it is right for {right[favourite]:.0%}. Score by option text instead."
            )
        if (mass := self.mass(scores).mean()) < _LOW_MASS:
            notes.append(
                f"The letters hold only {mass:.0%} of the model's probability, so it would mostly answer in some other "
                "way. Give shots, switch the chat template on or off, or score by option text."
            )
        return notes


def question_groups(questions: Questions) -> Codes:
    """Copies of a question are resampled, and held out, together."""
    wordings = [(stem, *sorted(options)) for stem, options in zip(questions.stems, questions.options, strict=True)]
    groups = linked_groups(len(questions), wordings)
    if (distinct := groups.max() + 1) < MIN_QUESTIONS:
        raise InputError(f"Got {distinct} distinct question(s), and intervals need {MIN_QUESTIONS}. Add more.")
    return groups
