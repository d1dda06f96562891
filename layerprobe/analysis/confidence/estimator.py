"""A fitted confidence method, put to use on new questions."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from layerprobe import workers
from layerprobe.analysis import folder as folders
from layerprobe.analysis.confidence.answers import Answers, Asking
from layerprobe.analysis.confidence.cells import METHODS, Scores
from layerprobe.analysis.confidence.methods import Method, Weights
from layerprobe.analysis.fitted import check_same_model, signature
from layerprobe.data.grading import Judge
from layerprobe.data.quiz import read_quiz
from layerprobe.errors import InputError, first_line
from layerprobe.hooks.model import Model, load_model
from layerprobe.texts import check_texts

_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Estimator:
    """``settings`` are the study's, with ``method``, ``temperature``, ``target_error`` and ``threshold``."""

    model: Model
    method: Method
    weights: Weights
    settings: dict[str, Any]
    judge: Judge | None = None

    def ask(
        self, questions: str | Iterable[str], options: Sequence[Any] | None = None, *, responses: Any = None
    ) -> pd.DataFrame:
        """Each question's ``answer``, its ``confidence``, and whether to ``abstain``.

        Multiple choice needs each question's ``options``. If the study's answers were brought, so are ``responses``.
        """
        single, asking = isinstance(questions, str), Asking(**{f.name: self.settings[f.name] for f in fields(Asking)})
        stems = [questions] if isinstance(questions, str) else list(questions)
        check_texts(stems)
        columns: dict[str, Any] = {"question": stems, "answer": ["A" if options is not None else "none"] * len(stems)}
        needs = {"options": asking.format == "mc", "response": "response" in self.settings["brought"]}
        for (name, needed), given in zip(needs.items(), (options, responses), strict=True):
            listed = [] if given is None else [given] if single else list(given)
            if len(listed) != needed * len(stems):
                raise InputError(
                    f"This estimator was fitted {'with' if needed else 'without'} given {name.rstrip('s')}s, and got "
                    f"them for {len(listed)} of {len(stems)} questions. Give them for {'each' if needed else 'none'}."
                )
            columns |= {name: listed} if needed else {}
        quiz = read_quiz(columns, answer_as="letter")
        answers = Answers(self.model, quiz, asking, self.judge, None)
        logits = self.method.logits(answers, np.arange(len(stems)), self.weights)
        confidence = Scores.of(logits, self.settings["temperature"]).confidence
        columns = {"question": stems, "answer": answers.responses, "confidence": confidence}
        return pd.DataFrame(columns | {"abstain": confidence < self.settings["threshold"]})

    def save(self, folder: str | Path) -> None:
        """As JSON and safetensors. The model is not copied."""
        folder = Path(folder).expanduser()
        if (folders.read_record(folder) or {}).get("study", "estimator") != "estimator":
            raise InputError(f"{folder} holds a study's result, which this would replace. Choose another folder.")
        record = {"format": folders.FORMAT, "version": folders.VERSION, "study": "estimator", "settings": self.settings}
        files = {_WEIGHTS: safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in self.weights.items()})}
        files[folders.RECORD] = json.dumps(record | {"files": [_WEIGHTS, folders.RECORD]}, indent=2).encode()
        if workers.is_main():
            folders.write_folder(folder, files)

    def __repr__(self) -> str:
        return f"Estimator({self.method.name} on {self.model.name}, abstaining below {self.settings['threshold']:.3f})"


def load_estimator(
    folder: str | Path, model: Model | str | None = None, *, judge: Judge | None = None, method: Method | None = None
) -> Estimator:
    """Reopen what :meth:`Estimator.save` wrote. A ``judge`` or ``method`` of your own is code, so pass it again."""
    folder = Path(folder).expanduser()
    record = folders.read_record(folder) or {}
    if record.get("study") != "estimator" or record["version"] > folders.VERSION:
        raise InputError(
            f"{folder} holds no estimator that this layerprobe can open. "
            "For a study's folder, use load_result(folder).estimator()."
        )
    try:
        weights = safetensors.numpy.load((folder / _WEIGHTS).read_bytes())
    except Exception as error:
        raise InputError(f"Cannot open {folder} ({first_line(error)}). Save the estimator again.") from error
    return restored(record["settings"], weights, model, judge, method)


def restored(
    settings: dict[str, Any], weights: Weights, source: Any, judge: Judge | None, method: Method | None
) -> Estimator:
    name = settings["method"]
    if method is None and name not in METHODS:
        raise InputError(f"The method {name!r} is your own. Pass it as method=.")
    if name == "sampling" and settings["judge"] and judge is None:
        raise InputError(f"Samples were compared by your judge {settings['judge']!r}. Pass it as judge=.")
    recorded = {"source": settings["model"], "revision": settings["revision"], "dtype": settings["dtype"]}
    model = load_model(**recorded) if source is None else load_model(source)
    check_same_model(model, signature(model, None), weights["signature"], settings)
    return Estimator(model, method or METHODS[name](**settings["methods"][name]), weights, settings, judge)
