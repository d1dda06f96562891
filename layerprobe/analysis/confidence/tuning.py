"""The confidence methods that train LoRA adapters. Answers still come from the untuned model."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Float
from torch import Tensor, nn

from layerprobe.analysis.confidence.answers import Answers, Rows
from layerprobe.analysis.confidence.methods import (
    Logits,
    Method,
    Weights,
    ZeroShot,
    head_logits,
    verdict_choices,
    verdict_logits,
)
from layerprobe.data.prompts import VERDICT_QUERY
from layerprobe.errors import InputError, renumbered
from layerprobe.hooks.capture import capture
from layerprobe.hooks.head import log_probabilities
from layerprobe.hooks.keeping import Arrays, kept
from layerprobe.hooks.lora import adapter_dropouts, adapter_weights, with_adapters
from layerprobe.hooks.model import Model
from layerprobe.hooks.options import Choice, tokenize_options
from layerprobe.hooks.positions import tokenize
from layerprobe.hooks.runner import Read, Runner
from layerprobe.hooks.sites import find_taps
from layerprobe.hooks.tokens import Ids
from layerprobe.probes import mlp
from layerprobe.probes.training import batches
from layerprobe.workers import seeded

Loss = Callable[[Rows], Tensor]  # from places among the training rows


class _Tuned(Method):
    def __init__(self, epochs: float = 1) -> None:
        if not 0 < epochs <= 1000:
            raise InputError(f"Got {epochs} epochs. Give a number above 0, up to 1,000.")
        self.epochs = epochs

    def check(self, model: Model) -> None:
        with seeded(0):
            with_adapters(model)

    @abstractmethod
    def objective(self, tuned: Model, answers: Answers, rows: Rows) -> tuple[Loss, nn.Module]:
        """The loss, and any module to train beside the adapters."""

    def fit(self, answers: Answers, rows: Rows, seed: int) -> Weights:
        """Training is slow, so its outcome is stored."""

        def compute(missing: list[int]) -> Iterator[tuple[list[int], Arrays]]:
            if missing:
                packed = safetensors.numpy.save(self._trained(answers, rows, seed))
                yield missing, {"adapters": np.frombuffer(packed, dtype=np.uint8)[None]}

        data = answers.texts(rows, VERDICT_QUERY), [answers.golds[row] for row in rows], answers.correct[rows].tolist()
        tokens = answers.model.tokenizer(data[0] + data[1]).input_ids
        key = xxhash.xxh3_128_digest(repr((self.name, float(self.epochs), seed, tokens, data[2])).encode())
        read = kept(answers.model, answers.store, [key], ["adapters"], 2**26, compute)
        return safetensors.numpy.load(read("adapters").tobytes())

    def _trained(self, answers: Answers, rows: Rows, seed: int) -> Weights:
        start, plan = (
            time.perf_counter(),
            batches(len(rows), mlp.BATCH, math.ceil(self.epochs * len(rows) / mlp.BATCH), seed),
        )
        with seeded(seed):
            tuned = with_adapters(answers.model)
            with renumbered(rows.tolist()):
                loss_of, extra = self.objective(tuned, answers, rows)
            weights = adapter_weights(tuned) | dict(extra.named_parameters())
            adapter_dropouts(tuned).train()
            try:
                losses = mlp.train(weights.values(), plan, loss_of)
            except torch.OutOfMemoryError:
                raise InputError(
                    f"The device ran out of memory while training {self.name}. Remove the longest questions, use a "
                    "smaller dtype, or spread the model with device_map='auto'. What is in the store is kept."
                ) from None
        arrays = {name: weight.detach().cpu().numpy() for name, weight in weights.items()}
        return arrays | {"loss": np.array(losses), "seconds": np.array([time.perf_counter() - start])}

    def _restored(self, answers: Answers, weights: Weights) -> Model:
        with seeded(0):
            return with_adapters(answers.model, weights)


class Lora(_Tuned):
    name = "lora"

    def objective(self, tuned: Model, answers: Answers, rows: Rows) -> tuple[Loss, nn.Module]:
        ids, outcomes = tokenize(tuned, answers.texts(rows)).ids, torch.from_numpy(self.outcomes(answers)[rows])
        head = mlp.head(tuned.config.hidden_size)

        def loss(batch: Rows) -> Tensor:
            own = [ids[place] for place in batch]
            return F.cross_entropy(head(_final_states(tuned, own, [1] * len(own)).cpu()), outcomes[batch])

        return loss, head

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        with renumbered(rows.tolist()):
            states = capture(self._restored(answers, weights), answers.texts(rows), site="ln_final").tensor()[0]
        return head_logits(states, weights)


class LoraPrompt(_Tuned):
    name = "lora_prompt"

    def check(self, model: Model) -> None:
        ZeroShot.check(self, model)  # type: ignore[arg-type]
        super().check(model)

    def objective(self, tuned: Model, answers: Answers, rows: Rows) -> tuple[Loss, nn.Module]:
        terms = self.terms(tuned, answers, rows)
        return lambda batch: terms(batch).sum(), nn.Module()

    def terms(self, tuned: Model, answers: Answers, rows: Rows) -> Callable[[Rows], Float[Tensor, " 2"]]:
        """The cross-entropy of the verdict, and the divergence from the untuned model along the right answer."""
        queries = verdict_choices(tuned, answers.texts(rows, VERDICT_QUERY))
        golds = tokenize_options(
            tuned, *zip(*((answers.prompts[r], [answers.golds[r] or "."]) for r in rows), strict=True)
        )
        ids, lengths = [_forced(gold) for gold in golds], [len(gold.options[0]) for gold in golds]
        untuned = _runner(answers.model, ids, lengths).run(find_taps(answers.model, "ln_final", []))[0].split(lengths)
        outcomes = torch.from_numpy(self.outcomes(answers)[rows]).to(tuned.device)
        verdicts = torch.tensor(np.array([np.concatenate(query.options) for query in queries])).long().to(tuned.device)

        def terms(batch: Rows) -> Tensor:
            count, own = len(batch), [queries[place].prompt for place in batch] + [ids[place] for place in batch]
            logs = log_probabilities(tuned, _final_states(tuned, own, [1] * count + [lengths[p] for p in batch]))
            with torch.no_grad():
                before = log_probabilities(answers.model, torch.cat([untuned[place] for place in batch]))
            verdict = F.cross_entropy(logs[:count].gather(1, verdicts[batch]), outcomes[batch])
            return torch.stack([verdict, jensen_shannon(logs[count:], before).sum() / count])

        return terms

    def logits(self, answers: Answers, rows: Rows, weights: Weights) -> Logits:
        return verdict_logits(self._restored(answers, weights), answers, rows, None)


def jensen_shannon(
    first: Float[Tensor, "token vocabulary"], second: Float[Tensor, "token vocabulary"]
) -> Float[Tensor, " token"]:
    """In nats, between two sets of log-probabilities."""
    middle = torch.logaddexp(first, second) - math.log(2)
    return (first.exp() * (first - middle) + second.exp() * (second - middle)).sum(1) / 2


def _forced(gold: Choice) -> Ids:
    return np.concatenate([gold.prompt, gold.options[0][:-1]])


def _runner(model: Model, ids: Sequence[Ids], counts: Sequence[int]) -> Runner:
    """Reads the last ``counts[s]`` tokens of each sequence."""
    reads = [Read(s, t, t + 1) for s, own in enumerate(ids) for t in range(len(own) - counts[s], len(own))]
    return Runner(model, ids, reads)


def _final_states(tuned: Model, ids: Sequence[Ids], counts: Sequence[int]) -> Float[Tensor, "read d_model"]:
    return _runner(tuned, ids, counts).run_with_gradients(find_taps(tuned, "ln_final", [])[0])
