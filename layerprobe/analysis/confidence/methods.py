"""The confidence methods that leave the model's weights alone."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from layerprobe import workers
from layerprobe.analysis.confidence.answers import Answers, Rows
from layerprobe.data.grading import words
from layerprobe.data.prompts import VERBAL_QUERY, VERDICT_QUERY, VERDICTS
from layerprobe.errors import InputError, renumbered
from layerprobe.hooks.generation import generate
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, score_choices, tokenize_options
from layerprobe.probes import mlp
from layerprobe.probes.crossfit import Fit, cross_fit
from layerprobe.probes.estimators import LogisticProbe, Scaling
from layerprobe.probes.splits import inner_folds, linked_groups
from layerprobe.probes.training import batches
from layerprobe.workers import seeded

Weights = dict[str, np.ndarray]
Logits = Float[np.ndarray, "row outcome"]  # outcome 0 is that the answer is right

_NUMBER = re.compile(r"\W*?(\d+(?:[.,]\d+)?|\.\d+)\s*(%|percent)?\W*")
_UNPENALISED = 10  # one feature among a thousand would otherwise be shrunk to nothing


class Method(ABC):
    """A subclass with a ``name`` and ``logits`` is a method; with ``fit`` too, it is a trained one."""

    name: ClassVar[str]
    scaled: ClassVar[bool] = True  # whether it gets a temperature
    reads_states: ClassVar[bool] = False

    @property
    def trained(self) -> bool:
        return type(self).fit is not Method.fit

    def check(self, model: Model) -> None:  # noqa: B027
        """Raise before any work if the model will not do."""

    def fit(self, answers: Answers, rows: Rows, seed: int) -> Weights:
        return {}

    @abstractmethod
    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        """NaN marks a row that the method failed on. It is counted, and gets the confidence 0.5."""

    def outcomes(self, answers: Answers) -> Rows:
        return (~answers.correct).astype(int)

    def from_confidence(self, confidence: Float[np.ndarray, " row"]) -> Logits:
        both = np.column_stack([confidence, 1 - np.asarray(confidence)])
        with np.errstate(divide="ignore"):  # no temperature could soften a certainty that is wrong
            return np.log(both.clip(min=1e-9 * self.scaled))


class OwnLogits(Method):
    name = "logits"

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        if answers.asking.format == "mc":
            return answers.option_logs[rows]
        return self.from_confidence(np.exp(answers.log_probability[rows]))

    def outcomes(self, answers: Answers) -> Rows:
        return answers.outcomes if answers.asking.format == "mc" else super().outcomes(answers)


class Verbal(Method):
    name, scaled = "verbal", False

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        texts, chat = answers.texts(rows, VERBAL_QUERY), bool(answers.model.tokenizer.chat_template)
        prompts = [[{"role": "user", "content": text}] if chat else text for text in texts]
        with renumbered(rows.tolist()):
            said = generate(answers.model, prompts, 30, store=answers.store)
        return self.from_confidence(np.array([stated_probability(own.text) for (own,) in said]))


class ZeroShot(Method):
    name = "zero_shot"

    def check(self, model: Model) -> None:
        if max(map(len, verdict_choices(model, [VERDICT_QUERY])[0].options)) > 1:
            raise InputError(f"{self.name} needs ' i' and ' ii' to be single tokens of {model.name}. Leave it out.")

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        return verdict_logits(answers.model, answers, rows, answers.store)


class Sampling(Method):
    """With ``weighted``, a free sample counts by e to the mean log-probability of its tokens."""

    name, scaled = "sampling", False

    def __init__(self, weighted: bool = False) -> None:
        self.weighted = weighted

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        return self.from_confidence(answers.agreement(rows, self.weighted))


class Probe(Method):
    """The paper's MLP, on the state after the final norm or on the output of ``layer``."""

    name, reads_states = "probe", True
    steps = 5000

    def __init__(self, layer: int | None = None) -> None:
        self.layer = layer

    def check(self, model: Model) -> None:
        model.checked_layers(self.layer)

    def fit(self, answers: Answers, rows: Rows, seed: int) -> Weights:
        states, outcomes = self._states(answers, rows), torch.from_numpy(self.outcomes(answers)[rows])
        with seeded(seed):
            head = mlp.head(states.shape[1])
        plan = batches(len(rows), mlp.BATCH, self.steps, seed)
        losses = mlp.train(head.parameters(), plan, lambda own: F.cross_entropy(head(states[own]), outcomes[own]))
        return {name: weight.numpy() for name, weight in head.state_dict().items()} | {"loss": np.array(losses)}

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        return head_logits(self._states(answers, rows), weights)

    def _states(self, answers: Answers, rows: Rows) -> Float[Tensor, "row d_model"]:
        site, layer = ("ln_final", -1) if self.layer is None else ("resid_post", self.layer)
        return answers.activations[site].layer(layer % answers.model.n_layers)[rows]


class LayerProbe(Method):
    """A logistic probe at every layer, with the answer's log-probability beside the units. Inner folds pick one."""

    name, reads_states = "layer_probe", True

    def __init__(self, log_probability: bool = True) -> None:
        self.log_probability = log_probability

    def fit(self, answers: Answers, rows: Rows, seed: int) -> Weights:
        labels = answers.correct[rows].astype(int)
        folds = inner_folds(labels, linked_groups(len(rows), [tuple(words(answers.stems[row])) for row in rows]), seed)

        def fitted(layer: int) -> Fit:
            features = self._features(answers, rows, layer)
            scaling = Scaling.of(features)
            scaling.factor[-1] *= _UNPENALISED * self.log_probability
            train = scaling(features)[None].to(device)
            fit = cross_fit(LogisticProbe(), train[None], train[:, :0], labels, folds)
            fit.estimator.unscaled(scaling)
            return fit

        device = answers.model.chosen_device
        room = workers.layers_at_once(answers.activations["resid_post"].layer(0).nbytes, device)
        fits = workers.share(fitted, range(answers.model.n_layers), "Fitting", "layer", room)
        return {
            "coef": np.concatenate([fit.estimator.coef_ for fit in fits]),
            "intercept": np.concatenate([fit.estimator.intercept_ for fit in fits]),
            "layer": np.argmin([[fit.loss for fit in fits]], axis=1),
        }

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        layer = int(weights["layer"][0])
        margins = self._features(answers, rows, layer).numpy() @ weights["coef"][layer] + weights["intercept"][layer]
        return np.column_stack([margins, np.zeros(len(rows))])

    def _features(self, answers: Answers, rows: Rows, layer: int) -> Float[Tensor, "row unit"]:
        own = torch.tensor(answers.log_probability[rows].clip(min=-10), dtype=torch.float32)  # -inf if empty
        return torch.column_stack([answers.activations["resid_post"].layer(layer)[rows], own])


def stated_probability(line: str) -> float:
    """The number after the last colon, if nothing else is there. From 2 to 100 it is a percentage."""
    if not (found := _NUMBER.fullmatch(line.rpartition(":")[2])):
        return np.nan
    number = float(found[1].replace(",", "."))
    return np.nan if number > 100 else min(1.0, number / 100 if found[2] or number >= 2 else number)


def verdict_choices(model: Model, queries: Sequence[str]) -> list[Choice]:
    return tokenize_options(model, queries, [VERDICTS] * len(queries))


def verdict_logits(model: Model, answers: Answers, rows: Rows, store: str | Path | None) -> Logits:
    with renumbered(rows.tolist()):
        return score_choices(model, verdict_choices(model, answers.texts(rows, VERDICT_QUERY)), store)[:, :2]


@torch.no_grad()
def head_logits(states: Float[Tensor, "row d_model"], weights: Weights) -> Logits:
    with seeded(0):
        return mlp.head(states.shape[1], weights)(states).numpy()
