"""Which questions train, validate and test. No answer or verdict has a say, so all models get the same parts."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from layerprobe.analysis.confidence.answers import Rows
from layerprobe.data.grading import words
from layerprobe.data.quiz import Quiz
from layerprobe.errors import InputError, listing
from layerprobe.probes.splits import Codes, linked_groups, partition

MAX_QUESTIONS = 200_000
_MIN_PART = 10
_MIN_SIZE = 20
_SHARES = (0.6, 0.15, 0.25)
_MAX_VALIDATION = 2000


@dataclass(frozen=True)
class Parts:
    """``quiz`` has just the rows that are used. ``orders[r][:size]`` are the training rows of repeat ``r``."""

    quiz: Quiz
    groups: Codes
    orders: list[Rows]
    validation: Rows
    test: Rows
    sizes: list[int]
    notes: list[str]


def make_parts(
    quiz: Quiz,
    test: Quiz | None,
    validation_size: int | None,
    sizes: Iterable[int] | None,
    repeats: int,
    seed: int,
) -> Parts:
    """With no ``repeats``, nothing is trained."""
    whole = quiz if test is None else quiz + test
    if len(whole) > MAX_QUESTIONS:
        raise InputError(f"Got {len(whole):,} questions, and the limit is {MAX_QUESTIONS:,}. Take a sample (--limit).")
    groups, notes = linked_groups(len(whole), [tuple(words(stem)) for stem in whole.rows.question]), []
    rows, zeros = np.arange(len(whole)), np.zeros(len(whole), dtype=int)
    is_test = partition(zeros, groups, [1 - _SHARES[2], _SHARES[2]], seed) == 1 if test is None else rows >= len(quiz)
    rest = rows[~np.isin(groups, groups[is_test])]
    if leaked := (~is_test).sum() - len(rest):
        notes.append(f"{leaked:,} questions were left out of training and validation, as the test set has them too.")
    wanted = validation_size or min(_MAX_VALIDATION, len(rest) * _SHARES[1] / (1 - _SHARES[2]))
    if not _MIN_PART <= wanted <= len(rest) - _MIN_SIZE or len(set(groups[is_test])) < _MIN_PART:
        raise InputError(
            f"Got {is_test.sum():,} questions to test on, and {len(rest):,} of which to validate on {int(wanted):,}. "
            f"Each needs {_MIN_PART} distinct questions, and training {_MIN_SIZE} more. Add questions."
        )
    is_validation = partition(zeros[rest], groups[rest], [len(rest) - wanted, wanted], seed) == 1
    train = rest[~is_validation]
    sizes = [len(train)] if sizes is None else sorted(set(sizes if isinstance(sizes, Iterable) else [sizes]))
    if not sizes or not all(isinstance(size, Integral) and _MIN_SIZE <= size <= len(train) for size in sizes):
        raise InputError(
            f"Got the sizes [{listing(sizes)}], and there are {len(train):,} training questions. "
            f"Give whole numbers from {_MIN_SIZE} to that."
        )
    orders = [np.random.default_rng([seed, repeat]).permutation(train)[: sizes[-1]] for repeat in range(repeats)]
    used = np.unique(np.concatenate([*orders, rest[is_validation], rows[is_test]]))
    *orders, validation, tested = (np.searchsorted(used, own) for own in (*orders, rest[is_validation], rows[is_test]))
    return Parts(whole.take(used), groups[used], orders, validation, tested, list(map(int, sizes)), notes)
