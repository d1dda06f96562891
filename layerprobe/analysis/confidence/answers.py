"""A model's answers to a quiz: all that a confidence method may look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import softmax
from xxhash import xxh3_64_intdigest

from layerprobe import workers
from layerprobe.analysis.multiple_choice import MultipleChoice
from layerprobe.data.grading import Judge, matches, words
from layerprobe.data.prompts import OPEN_SHOTS, open_prompts, option_prompts, plain_question
from layerprobe.data.quiz import Quiz, read_quiz
from layerprobe.errors import RowError, renumbered
from layerprobe.hooks.activations import Activations
from layerprobe.hooks.capture import capture
from layerprobe.hooks.generation import Generation, generate
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, score_choices, tokenize_options
from layerprobe.hooks.tokens import Ids, encode_prompts, takes_system_message

SHOTS = 5

Rows = Int[np.ndarray, " row"]


@dataclass(frozen=True)
class Asking:
    """How questions are put. It is saved with an estimator, so that new questions are put in the same way."""

    format: str
    score: str
    chat: bool
    shots: list[dict[str, Any]]  # each has question and answer, and for multiple choice options
    max_new_tokens: int
    samples: int
    seed: int


class Answers:
    """Each part is computed when first needed, for all the rows."""

    def __init__(self, model: Model, quiz: Quiz, asking: Asking, judge: Judge | None, store: str | Path | None) -> None:
        self.model, self.quiz, self.asking, self.judge, self.store = model, quiz, asking, judge, store
        self.stems: list[str] = quiz.rows.question.tolist()
        self.notes: list[str] = []
        if asking.format == "mc":
            self._choose()
        else:
            self.prompts = list(map(plain_question, self.stems))
            brought = "response" in quiz.rows
            self.responses = quiz.rows.response.tolist() if brought else [own.text for own in self._greedy]
            pairs = zip(quiz.rows.aliases, self.responses, strict=True)
            self.golds = [aliases[0] if aliases else response for aliases, response in pairs]

    def texts(self, rows: Rows, query: str = "") -> list[str]:
        """Question and answer as plain text, without shots, and then the query."""
        return [f"{self.prompts[row]} {self.responses[row]}".rstrip() + query for row in rows]

    @cached_property
    def correct(self) -> Bool[np.ndarray, " row"]:
        rows = self.quiz.rows
        if self.asking.format == "mc":
            return self.outcomes == 0
        if "correct" in rows:
            return rows.correct.to_numpy(dtype=bool)
        judge = self.judge or (lambda question, answer, aliases: matches(answer, aliases))
        verdicts = list(map(judge, self.stems, self.responses, rows.aliases, strict=True)) if workers.is_main() else []
        return np.array(workers.gathered(verdicts)[0], dtype=bool)  # a judge need not say the same twice

    @cached_property
    def log_probability(self) -> Float[np.ndarray, " row"]:
        """Of the chosen option, or the mean over a free answer's tokens."""
        if self.asking.format == "mc":
            return self.option_logs[:, 0]
        if "response" not in self.quiz.rows:
            return np.array([own.log_probability for own in self._greedy])
        choices = self._brought()
        means = score_choices(self.model, choices, self.store)[:, 0] / [len(own.options[0]) for own in choices]
        return np.where([bool(text) for text in self.responses], means, -np.inf)

    def tokens(self) -> list[tuple[Ids, Ids]]:
        """Of each open prompt, and of its answer as it was generated."""
        if "response" in self.quiz.rows:
            return [(own.prompt, own.options[0]) for own in self._brought()]
        prompts, _ = encode_prompts(self.model, self.open_prompts)
        return [(prompt, own.tokens) for prompt, own in zip(prompts, self._greedy, strict=True)]

    @cached_property
    def activations(self) -> Activations:
        """At the last token of the answer."""
        texts = self.texts(np.arange(len(self.quiz)))
        return capture(self.model, texts, site=["resid_post", "ln_final"], store=self.store)

    def agreement(self, rows: Rows, weighted: bool) -> Float[np.ndarray, " row"]:
        """The share of sampled answers that say what the given one says."""
        count, seed = self.asking.samples, self.asking.seed
        if self.asking.format == "mc":
            chances = (np.random.default_rng([seed, xxh3_64_intdigest(self._identity(row))]) for row in rows)
            chosen = softmax(self.option_logs[rows], axis=1)[:, 0]
            return np.array([chance.binomial(count, p) for chance, p in zip(chances, chosen, strict=True)]) / count
        with renumbered(rows.tolist()):
            drawn = self._generated([self.open_prompts[row] for row in rows], samples=count, seed=seed)
        same = np.array([[self._agree(row, own.text) for own in lines] for row, lines in zip(rows, drawn, strict=True)])
        weights = np.array([[np.exp(own.log_probability) if weighted else 1 for own in lines] for lines in drawn])
        return (same * weights).sum(1) / weights.sum(1).clip(min=1e-300)

    def _agree(self, row: int, sample: str) -> bool:
        given = self.responses[row]
        if self.judge:
            return bool(self.judge(self.stems[row], sample, [given]))
        return matches(sample, [given]) or matches(given, [sample])

    def _brought(self) -> list[Choice]:
        return tokenize_options(self.model, self.open_prompts, [[text or "."] for text in self.responses])

    def _identity(self, row: int) -> bytes:
        return repr((self.stems[row], self.quiz.rows.options[row])).encode()

    @cached_property
    def _greedy(self) -> list[Generation]:
        return [own for (own,) in self._generated(self.open_prompts)]

    def _generated(self, prompts: Sequence[Any], **sampling: Any) -> list[list[Generation]]:
        return generate(self.model, prompts, self.asking.max_new_tokens, store=self.store, **sampling)

    @cached_property
    def open_prompts(self) -> list[Any]:
        chat, shots = self.asking.chat, [(shot["question"], shot["answer"]) for shot in self.asking.shots]
        return open_prompts(self.stems, shots, chat=chat, system=chat and takes_system_message(self.model.tokenizer))

    def _choose(self) -> None:
        asking, questions = self.asking, self.quiz.questions()
        shots = read_quiz(asking.shots, answer_as="text").questions() if asking.shots else None
        task = MultipleChoice.of(self.model, questions, asking.score, shots, asking.chat)
        scores = score_choices(self.model, task.choices, self.store)
        logs = task.log_probabilities(scores)
        chosen = logs.argmax(1)
        # Turned so that the chosen option comes first: outcome 0 is then "right", as for every other method.
        self.option_logs = np.take_along_axis(logs, (chosen[:, None] + np.arange(task.width)) % task.width, axis=1)
        self.outcomes, self.notes = (task.answers - chosen) % task.width, task.notes(scores)
        self.prompts, marks = option_prompts(questions, None, by_letter=asking.score == "letter", chat=False)
        self.responses, self.golds = (
            [own[i] for own, i in zip(marks, at, strict=True)] for at in (chosen, task.answers)
        )


def solved_shots(shots: Any, quiz: Quiz, seed: int) -> list[dict[str, Any]]:
    if shots is None:
        asked = {tuple(words(stem)) for stem in quiz.rows.question}
        pairs = OPEN_SHOTS if quiz.format == "open" else ()
        return [{"question": stem, "answer": answer} for stem, answer in pairs if tuple(words(stem)) not in asked]
    rows = read_quiz(shots, format=quiz.format, limit=None if isinstance(shots, Quiz) else SHOTS, seed=seed).rows
    if quiz.format == "open" and (given := quiz.rows.question.map(words).isin(rows.question.map(words))).any():
        cause = "A shot gives away the answer to the question"
        raise RowError(cause, quiz.rows.source[given], "Take the shots from another file.", quiz.unit)
    return rows.assign(answer=rows.aliases.str[0]).filter(["question", "options", "answer"]).to_dict("records")
