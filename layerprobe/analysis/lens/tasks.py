"""What a model is scored on without labels being fitted: pairs, or multiple-choice questions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from layerprobe.analysis.metrics import Bootstrap, top_label
from layerprobe.analysis.multiple_choice import MultipleChoice, Scores
from layerprobe.analysis.resampling import Samples
from layerprobe.analysis.result import SCORE_COLUMNS, Frames
from layerprobe.data.pairs import CONDITIONS, Pairs
from layerprobe.data.questions import Questions
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, tokenize_options, tokenize_sentences
from layerprobe.probes.splits import linked_groups

BOTH = "both"  # the condition of a metric that compares the two


@dataclass(frozen=True)
class PairTask:
    pairs: Pairs
    seed: int

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """Pairs with the same match are resampled together."""
        rows = self.pairs.rows
        links = [
            list(rows.filter(["match", "target"]).itertuples(index=False)),
            *([rows.group] if "group" in rows else []),
        ]
        return Bootstrap(linked_groups(len(rows), *links), self.seed)

    def choices(self, model: Model) -> list[Choice]:
        """All of ``match``, and then all of ``mismatch``."""
        rows = self.pairs.rows
        texts = [*rows.match, *rows.mismatch]
        if "target" in rows:
            return tokenize_options(model, texts, [[target] for target in rows.target] * 2)
        return tokenize_sentences(model, texts)

    def frames(self, scores: Scores) -> Frames:
        match, mismatch = surprisals = -scores[:, 0].astype(float).reshape(2, -1)
        rows = surprisal_rows(self.bootstrap.mean(surprisals), self.bootstrap)
        rows += self.bootstrap.rows((BOTH,), {"accuracy": self.bootstrap.mean((1 + np.sign(mismatch - match)) / 2)})
        predictions = {"pair": np.tile(np.arange(len(match)), 2), "condition": np.repeat(CONDITIONS, len(match))}
        return {
            "metrics": pd.DataFrame(rows, columns=["condition", *SCORE_COLUMNS]),
            "predictions": pd.DataFrame(predictions | {"surprisal": surprisals.ravel()}),
        }

    def listing(self) -> Frames:
        return {"pairs": self.pairs.rows.rename_axis("pair").reset_index()}


@dataclass(frozen=True)
class QuestionTask:
    questions: Questions
    asked: MultipleChoice
    bootstrap: Bootstrap

    def choices(self, model: Model) -> list[Choice]:
        return self.asked.choices

    def frames(self, scores: Scores) -> Frames:
        logs, answers = self.asked.log_probabilities(scores), self.asked.answers
        confidence, correct = top_label(logs, answers)
        rows = self.bootstrap.rows((), self.bootstrap.score(logs, answers))
        rows.append(("ece_floor", *self.bootstrap.ece_floor(confidence)))
        predictions = {"question": np.arange(len(logs)), "label": answers, "predicted": logs.argmax(1)}
        return {
            "metrics": pd.DataFrame(rows, columns=SCORE_COLUMNS),
            "predictions": pd.DataFrame(predictions | {"correct": correct, "confidence": confidence}),
        }

    def listing(self) -> Frames:
        own = self.questions
        answers = [options[answer] for options, answer in zip(own.options, own.answers, strict=True)]
        rows = pd.DataFrame({"source": own.table.numbers, "text": own.stems, "answer": answers})
        return {"questions": rows.rename_axis("question").reset_index()}


def surprisal_rows(samples: Float[np.ndarray, "condition resample"], bootstrap: Bootstrap) -> list[tuple[Any, ...]]:
    gain: Samples = samples[1] - samples[0]
    named = zip(
        (*CONDITIONS, BOTH), ({"surprisal": samples[0]}, {"surprisal": samples[1]}, {"gain": gain}), strict=True
    )
    return [row for condition, own in named for row in bootstrap.rows((condition,), own)]
