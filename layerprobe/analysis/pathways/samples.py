"""Answered questions as tokens, and the changed copies of them that the study runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import cycle, islice

import numpy as np
from jaxtyping import Int

from layerprobe.analysis.confidence.answers import Answers
from layerprobe.data.grading import words
from layerprobe.data.marking import CONTENT, Marked
from layerprobe.hooks.model import Model
from layerprobe.hooks.tokens import Ids, covered, encode_prompts
from layerprobe.texts import content


class Role(IntEnum):
    FRAME = 0  # the chat template and the shots
    ANSWER = 1
    OTHER = 2  # the rest of the question
    SUBJECT = 3
    PROPERTY = 4
    CONTENT = 5


EXACT = (Role.SUBJECT, Role.PROPERTY, Role.CONTENT)
PATCHES = {"subject": EXACT[:1], "property": EXACT[1:2], "exact_question": EXACT, "random": EXACT}
_ROLES = {CONTENT: Role.CONTENT, "property": Role.PROPERTY, "subject": Role.SUBJECT}  # the last wins a shared token
_CANDIDATES = 200  # donors tried for a sample


@dataclass(frozen=True, eq=False)
class Sample:
    """The prompt, and the answer as it was generated, up to its last exact token: that is where probes read."""

    row: int
    ids: Ids
    roles: Int[np.ndarray, " token"]
    aliases: frozenset[tuple[str, ...]]

    def places(self, *roles: Role) -> Int[np.ndarray, " place"]:
        return np.flatnonzero(np.isin(self.roles, roles))

    def runs(self) -> Iterator[tuple[int, Ids]]:
        pieces = np.split(self.ids, cuts := np.flatnonzero(np.diff(self.roles)) + 1)
        return zip(self.roles[[0, *cuts]], pieces, strict=True)

    def random_places(self, count: int, chance: np.random.Generator) -> Int[np.ndarray, " place"]:
        """Of the question's other tokens; all of them if there are fewer."""
        return chance.permutation(self.places(Role.OTHER))[:count]

    def answer_only(self, start: int | None) -> Ids:
        return self.ids[[0] * int(self.ids[0] == start) + self.places(Role.ANSWER).tolist()]


def exact_answer(response: str) -> str:
    """From the first letter or digit to the last. It never looks at the aliases, or its end would leak the label."""
    found = re.search(r"[^\W_](.*[^\W_])?", " ".join(response.split()))
    return found[0] if found else ""


def make_samples(answers: Answers, marked: Marked) -> list[Sample]:
    """All that have an exact answer and an exact question."""
    offsets, samples = encode_prompts(answers.model, answers.open_prompts)[1](), []
    for row, (prompt, said) in enumerate(answers.tokens()):
        stem, exact = answers.stems[row], exact_answer(answers.responses[row])
        own = offsets[row][: len(prompt)] - content(answers.open_prompts[row]).rfind(stem)
        roles = np.where(covered(own, [(0, len(stem))])[0], Role.OTHER, Role.FRAME)
        for part, role in _ROLES.items():
            roles[covered(own, marked.spans[row].get(part, [])).any(0)] = role
        if exact and np.isin(roles, EXACT).any():
            said = said[: _tokens_to_say(answers.model, said, exact)]
            aliases = frozenset(
                tuple(word for word in words(alias) if word != "the") for alias in marked.quiz.rows.aliases[row]
            )
            samples.append(Sample(row, np.append(prompt, said), np.append(roles, [Role.ANSWER] * len(said)), aliases))
    return samples


def patched(sample: Sample, pool: Sequence[Sample], patch: str, draws: int, seed: int) -> Iterator[tuple[Ids, int]]:
    """The sample with tokens of each of ``draws`` donors, and how many of its own gave way."""
    chance, roles = np.random.default_rng([seed, *sample.ids]), PATCHES[patch]
    own = sample.ids[sample.places(*roles)]
    candidates = (pool[int(place)] for place in chance.choice(len(pool), min(len(pool), _CANDIDATES), replace=False))
    donors = (
        donor
        for donor in candidates
        if len(theirs := donor.ids[donor.places(*roles)])
        and not (donor.aliases & sample.aliases or np.array_equal(own, theirs))
    )
    for donor in islice(donors, draws if len(own) else 0):
        ids, count = _spliced(sample, donor, roles)
        if patch == "random":
            ids, count = _scrambled(sample, donor, count, chance)
        if count:
            yield ids, count


def _spliced(sample: Sample, donor: Sample, roles: Sequence[Role]) -> tuple[Ids, int]:
    """Subject for subject and property for property. Several runs of one role take the donor's in turn."""
    theirs: dict[int, Iterator[Ids]] = {
        role: cycle([ids for own, ids in donor.runs() if own == role]) for role in roles
    }
    pairs = [(ids, next(theirs[role], ids) if role in theirs else ids) for role, ids in sample.runs()]
    return np.concatenate([new for _, new in pairs]), sum(
        len(old) for old, new in pairs if not np.array_equal(old, new)
    )


def _scrambled(sample: Sample, donor: Sample, count: int, chance: np.random.Generator) -> tuple[Ids, int]:
    ids, theirs = sample.ids.copy(), donor.ids[donor.places(Role.OTHER)]
    for place in sample.random_places(count, chance):
        if len(others := theirs[theirs != ids[place]]):
            ids[place] = chance.choice(others)
    return ids, int((ids != sample.ids).sum())


def _tokens_to_say(model: Model, said: Ids, exact: str) -> int:
    texts = (model.tokenizer.decode(said[:count], skip_special_tokens=True) for count in range(1, len(said)))
    return next((count for count, text in enumerate(texts, 1) if exact in " ".join(text.split())), len(said))
