"""Scenes with what was said in them, and the trials that test whether a model has linked the two."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from layerprobe.data.columns import named_column
from layerprobe.data.marking import FUNCTION_WORDS
from layerprobe.data.tables import as_typed, plain_name, read_table
from layerprobe.errors import InputError, RowError, listing, renumbered

MAX_TOKENS = 512  # of an episode
MAX_NOUNS, MIN_NOUNS = 1000, 5
_NAMES = {"scene": ("scene", "env", "environment", "caption"), "utterance": ("utterance", "lan", "speech", "dialogue")}
_HELD_OUT, _NOUNS, _TEMPLATES, _MISMATCHES = 0.1, 100, 10, 5


class Episode(NamedTuple):
    scene: tuple[str, ...]
    utterance: tuple[str, ...]

    def __str__(self) -> str:
        """A word has one token in a scene and an unrelated one in speech."""
        return " ".join(["<CHI>", *map(seen, self.scene), "<CHI>", *map(spoken, self.utterance)])


@dataclass(frozen=True)
class Trials:
    """Each prompt has one noun, its ground, in the scene, and stops just before a noun is spoken."""

    nouns: list[str]
    prompts: list[Episode]
    grounds: Int[np.ndarray, " prompt"]
    asks: Bool[np.ndarray, "prompt noun"]  # the nouns whose surprisal counts


@dataclass(frozen=True, repr=False)
class Episodes:
    """A generated corpus brings its own trials; another's are made from episodes that are then held out."""

    rows: list[Episode]
    settings: dict[str, Any]
    trials: Trials | None = None

    def __repr__(self) -> str:
        return f"Episodes({len(self.rows):,} rows, {self.settings})"

    def split(self, nouns: Sequence[str] | None, seed: int) -> tuple[list[Episode], Trials]:
        if self.trials and nouns:
            raise InputError("The generated corpus has its own nouns. Leave out nouns, or bring your own episodes.")
        if self.trials:
            return self.rows, self.trials
        chance, distinct = np.random.default_rng(seed), list(dict.fromkeys(self.rows))
        held = dict.fromkeys(
            distinct[row] for row in chance.permutation(len(distinct))[: int(_HELD_OUT * len(distinct))]
        )
        training = [own for own in self.rows if own not in held]
        return training, _trials(training, list(held), nouns, chance)


def seen(word: str) -> str:
    return f"{word}:<ENV>"


def spoken(word: str) -> str:
    return f"{word}:<LAN>"


def together(episodes: Sequence[Episode]) -> Counter[str]:
    """How many episodes have each word in both their scene and their speech."""
    return Counter(word for own in episodes for word in sorted(set(own.scene) & set(own.utterance)))


def read_episodes(
    source: Any,
    *,
    scene: str | None = None,
    utterance: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Episodes:
    """Read a table with a ``scene`` and an ``utterance`` column. Case and punctuation go; a scene may be empty."""
    if isinstance(source, Episodes):
        return source
    expected = [*filter(None, (scene, utterance)), *_NAMES["scene"], *_NAMES["utterance"]]
    table = read_table(source, expected, sheet=sheet, encoding=encoding).sample(limit, seed)
    names = [
        name or named_column(table, role, _NAMES[role]) for role, name in zip(_NAMES, (scene, utterance), strict=True)
    ]
    if plain_name(names[0]) == plain_name(names[1]):
        raise InputError(f"The column {names[0]!r} is both the scene and the utterance. Name another for one.")
    rows = list(map(Episode, *(map(_words, table.column(name)) for name in names), strict=True))
    with renumbered(table.numbers, table.unit):
        if long := [row for row, own in enumerate(rows) if 2 + sum(map(len, own)) > MAX_TOKENS]:
            raise RowError(f"An episode of more than {MAX_TOKENS} words", long, "Split them.")
    return Episodes(rows, {"data": table.name, "limit": limit, "sample_seed": limit and seed})


def _words(cell: Any) -> tuple[str, ...]:
    # Combining marks are no word characters to `re`, but many scripts spell with them.
    return tuple(
        re.findall(
            r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0eff]+(?:'\w+)*", as_typed(cell).lower().replace("\u2019", "'")
        )
    )


def _trials(training: list[Episode], held: list[Episode], asked: Sequence[str] | None, chance: Any) -> Trials:
    in_scenes, in_speech = ({word for own in training for word in own[part]} for part in (0, 1))
    templates: dict[str, list[Episode]] = defaultdict(list)
    for scene, utterance in held:
        for word in dict.fromkeys(utterance):
            if scene.count(word) == 1 and word in in_scenes and word in in_speech:
                templates[word].append(Episode(scene, utterance[: utterance.index(word)]))
    common = [word for word, _ in together(training).most_common() if word in templates and word not in FUNCTION_WORDS]
    nouns = list(dict.fromkeys(word.strip().lower() for word in asked)) if asked else common[:_NOUNS]
    rule = "in training, and in both the scene and the utterance of a held-out episode (a tenth are held out)"
    if missing := [noun for noun in nouns if noun not in templates]:
        raise InputError(f"Cannot test {listing(missing)}: a noun must occur {rule}. Leave them out, or add episodes.")
    if not MIN_NOUNS <= len(nouns) <= MAX_NOUNS:
        raise InputError(f"Got {len(nouns)} nouns to test. Give {MIN_NOUNS} to {MAX_NOUNS:,} that occur {rule}.")
    found = []
    for target, noun in enumerate(nouns):
        for scene, start in templates[noun][:_TEMPLATES]:
            others = [index for index, other in enumerate(nouns) if other not in scene]
            for ground in [target, *chance.permutation(others)[:_MISMATCHES]] if others else ():
                swapped = tuple(nouns[ground] if word == noun else word for word in scene)
                found.append((Episode(swapped, start), ground, target))
    if untested := set(nouns) - {nouns[target] for _, _, target in found}:
        raise InputError(f"Every scene with {listing(untested)} holds all the other nouns too. Choose other nouns.")
    prompts, grounds, targets = zip(*found, strict=True)
    return Trials(nouns, list(prompts), np.array(grounds), np.array(targets)[:, None] == np.arange(len(nouns)))
