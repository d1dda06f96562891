"""The log-probability of each option that may follow a prompt."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from layerprobe.errors import InputError, RowError, renumbered
from layerprobe.hooks.editing import Editing, Hooks, Turn
from layerprobe.hooks.head import check_predicts_tokens, next_token_log_probabilities
from layerprobe.hooks.keeping import CHUNK_BATCHES, Arrays, in_chunks, kept
from layerprobe.hooks.model import Model
from layerprobe.hooks.packing import shared_length
from layerprobe.hooks.runner import Hooked, Read, Runner
from layerprobe.hooks.sites import Tap, find_taps
from layerprobe.hooks.tokens import Ids, open_ended, rendered_prompts, start_token, started
from layerprobe.texts import Text

_KEPT_BATCHES = 3  # a sweep holds their keys and values in every layer


@dataclass(frozen=True)
class Choice:
    """A prompt's tokens, and the tokens of each option after it."""

    prompt: Ids
    options: list[Ids]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(option) - 1 for option in self.options)

    @property
    def joined(self) -> Ids:
        """For cutting choices into chunks: it begins as the passes do, and is about as long."""
        return np.concatenate([self.prompt, *self.options])

    def content(self) -> bytes:
        parts = [self.prompt, *self.options]
        return np.concatenate([[len(parts), *map(len, parts)], *parts]).astype("<i4").tobytes()


def tokenize_options(model: Model, prompts: Sequence[Text], options: Sequence[Sequence[str]]) -> list[Choice]:
    """Each option is tokenised in context: after a space, or directly after a chat's header.

    If an option merges with the prompt's last token, that token is scored as part of every option.
    """
    texts, chat = rendered_prompts(model, prompts)
    gap = "" if chat else " "
    wholes = [
        whole for text, own in zip(texts, options, strict=True) for whole in (text, *(text + gap + o for o in own))
    ]
    sequences = open_ended(model, wholes, chat)
    choices = []
    for own in options:
        prompt, *continued = islice(sequences, 1 + len(own))
        start = min(shared_length(prompt, ids[:-1]) for ids in continued)
        choices.append(Choice(prompt[:start], [ids[start:] for ids in continued]))
    return _within_limit(model, choices)


def tokenize_sentences(model: Model, sentences: Sequence[str]) -> list[Choice]:
    """Each sentence as the one option after the model's start token."""
    if start_token(model) is None:
        raise InputError(f"{model.name} has no start token, so nothing predicts a sentence's first. Give contexts.")
    return _within_limit(model, [Choice(ids[:1], [ids[1:]]) for ids in started(model, sentences)])


def _within_limit(model: Model, choices: list[Choice]) -> list[Choice]:
    limit = model.max_length or np.inf
    if rows := [row for row, c in enumerate(choices) if len(c.prompt) + max(map(len, c.options)) > limit]:
        raise RowError(f"Text longer than the limit of {limit} tokens", rows, "Shorten them, or any shots.")
    return choices


def score_choices(
    model: Model, choices: Sequence[Choice], store: str | Path | None = None
) -> Float[np.ndarray, "question width+1"]:
    """The unchanged model's scores, as :meth:`OptionScorer.run` gives them."""
    return edited_scores(Editing(model), choices, store)


def edited_scores(
    editing: Editing, choices: Sequence[Choice], store: str | Path | None, turns: Sequence[Turn] = ()
) -> Float[np.ndarray, "question *turn width+1"]:
    """With ``turns``, in rising order of layer, there is a pass for each."""
    model, width, ids = editing.model, max(len(own.options) for own in choices), [own.joined for own in choices]

    def run(rows: list[int], progress: Callable[[float], None]) -> Arrays:
        with renumbered(rows):
            scorer = OptionScorer(model, [choices[row] for row in rows], editing.hooks(rows))
            found = np.stack(scorer.in_turns(width, turns), axis=1) if turns else scorer.run(width, [scorer.hooks])
        progress(1)
        return {"option_scores": found}

    def cut(rows: list[int]) -> Iterator[list[int]]:
        return editing.chunks(ids, rows, (_KEPT_BATCHES if turns else CHUNK_BATCHES) * model.batch_tokens)

    pairs, swept = zip(choices, editing.keys(len(choices)), strict=True), repr(turns).encode() if turns else b""
    keys = [xxhash.xxh3_128_digest(own.content() + edited + swept, width) for own, edited in pairs]
    row_bytes = 4 * (width + 1) * max(1, len(turns))
    return kept(model, store, keys, ["option_scores"], row_bytes, in_chunks("Scoring", cut, run))("option_scores")


class OptionScorer:
    """Options share their question's tokens. Questions share what ``hooks`` treats alike, and without it nothing."""

    def __init__(self, model: Model, choices: Sequence[Choice], hooks: Hooks | None = None) -> None:
        check_predicts_tokens(model)
        self.model, self.choices = model, choices
        self.ids: list[Ids] = []
        self.owners: list[int] = []  # each sequence's question
        reads: list[Read] = []
        read_after: dict[Hashable, int] = {}
        terms = []
        for question, choice in enumerate(choices):
            prompt = choice.prompt.tobytes() if hooks and not hooks.bound else question
            for option, tokens in enumerate(choice.options):
                known = len(reads)
                before: Hashable = prompt
                for stop, token in enumerate(tokens.tolist(), len(choice.prompt)):
                    if (read := read_after.setdefault(before, len(reads))) == len(reads):
                        reads.append(Read(len(self.ids), stop - 1, stop))
                    terms.append((read, token, question, option))
                    before = read, token
                if len(reads) > known:  # an option's last token is only predicted, so it need not run
                    self.ids.append(np.concatenate([choice.prompt, tokens[:-1]]))
                    self.owners.append(question)
        self._terms = np.array(terms).T
        self.hooks = (hooks or Hooks(model)).of(self.owners)
        self._runner = Runner(model, self.ids, reads, self.hooks.marks(self.ids) if hooks else self.owners)

    def in_turns(self, width: int, turns: Sequence[Turn]) -> list[Float[np.ndarray, "question width+1"]]:
        passes = [self.hooks.during(turn) for turn in turns]
        if len(passes) > 2:  # enough to repay a clean pass
            self._runner.skip_before(self.hooks.first_changed(self.ids), (own.first_layer for own in passes))
        return [self.run(width, [own], own.first_layer) for own in passes]

    def run(
        self, width: int, edits: Sequence[Hooked] = (), resume_at: int = 0
    ) -> Float[np.ndarray, "question width+1"]:
        """Each option's summed log-probability, -inf where there is none, and last that of the likeliest next token."""
        return self.scores(self.states(find_taps(self.model, "ln_final", []), edits, resume_at)[0], width)

    def states(self, taps: Sequence[Tap], edits: Sequence[Hooked] = (), resume_at: int = 0) -> list[Tensor]:
        """At each token that an option's token follows."""
        with renumbered(self.owners):
            return self._runner.run(taps, edits, resume_at=resume_at)

    def scores(self, states: Float[Tensor, "read d_model"], width: int) -> Float[np.ndarray, "question width+1"]:
        """As :meth:`run` gives them, from states after the final norm."""
        reads, tokens, questions, options = self._terms
        picked, likeliest, first = np.empty(len(reads)), np.empty(len(states)), 0
        for block in next_token_log_probabilities(self.model, states):
            inside = (first <= reads) & (reads < first + len(block))
            picked[inside] = (
                block[torch.from_numpy(reads[inside] - first), torch.from_numpy(tokens[inside])].cpu().numpy()
            )
            likeliest[first : first + len(block)] = block.amax(1).cpu().numpy()
            first += len(block)
        if not (finite := np.isfinite(picked)).all():
            remedy = "float16 overflows past 65,504: use dtype bfloat16 or float32, or check the weights."
            raise RowError("Non-finite log-probabilities", np.unique(questions[~finite]), remedy)
        scores = np.full((len(self.choices), width + 1), -np.inf)
        scores[questions, options] = 0
        np.add.at(scores, (questions, options), picked)
        scores[:, -1] = likeliest[reads[np.unique(questions, return_index=True)[1]]]
        return scores.astype(np.float32)
