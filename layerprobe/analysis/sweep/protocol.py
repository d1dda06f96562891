"""A sweep's labels, groups and splits, settled and checked before any model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from layerprobe.errors import InputError, RowError, listing
from layerprobe.probes.splits import INNER_FOLDS, Codes, Split, inner_folds, linked_groups, partition

MAX_CLASSES = 200
_MIN_GROUPS = 3  # for each class: one to test on, one to validate on, one to fit on
_MANY_CLASSES = 5  # among fewer, a rare class is more likely a slip of the pen
_FEW_TEST_GROUPS = 10
_IS_TEST = {"train": False, "test": True}


@dataclass(frozen=True)
class Protocol:
    """The first split gives the saved probes and every choice. With outer folds it has all rows and no test."""

    classes: list[Any]  # none for a regression
    rare: list[Any]  # too rare to fit, and so only tested on; their codes follow those of `classes`
    labels: np.ndarray  # codes, or for a regression the numbers
    groups: Codes
    splits: list[Split]
    notes: list[str]

    @property
    def tested(self) -> Codes:
        """The rows that get a prediction, split after split."""
        return np.concatenate([split.test for split in self.splits])

    def shuffled(self, split: Split, seed: int) -> np.ndarray:
        """Labels permuted among training rows and among test rows, so that neither moves the other."""
        labels, random = self.labels.copy(), np.random.default_rng(seed)
        # Within an inner fold, so that every fit keeps all the classes.
        for rows in (*(split.train[split.folds == fold] for fold in np.unique(split.folds)), split.test):
            labels[rows] = random.permutation(labels[rows])
        return labels


def make_protocol(
    labels: Iterable[Any],
    identities: Sequence[Sequence[Any]],
    groups: Iterable[Any] | None = None,
    split: Iterable[Any] | None = None,
    folds: int | None = None,
    test_size: float = 0.25,
    seed: int = 0,
    numeric: bool = False,
) -> Protocol:
    """Rows that agree in one of ``identities``, such as their texts, are one group whatever ``groups`` says."""
    size = len(identities[0])
    column = _column(labels, "label", size)
    numbers = _numbers(column) if numeric else None
    classes, codes = ([], np.zeros(size, dtype=np.int64)) if numeric else _encoded(column)
    linked = linked_groups(size, *identities, *([] if groups is None else [_column(groups, "group", size)]))
    _check_groups(classes, codes, linked)
    if split is not None and folds is not None:
        raise InputError("Got both a split and outer folds. Give one of them.")
    if folds is not None and folds not in range(2, 21):
        raise InputError(f"Got folds={folds}. Give a whole number from 2 to 20.")
    if not 0 < test_size < 1 or seed < 0:
        raise InputError(f"Got test_size={test_size} and seed={seed}. Give a share such as 0.25 and a seed from 0.")

    notes = []
    if split is not None:
        tests = [_test_rows(_column(split, "split", size))]
        if leaked := np.isin(linked[tests[0]], linked[~tests[0]]).sum():
            notes.append(
                f"{leaked:,} test rows share their text or group with a training row in the split that you "
                "gave, so the scores may reflect memory. Move each such group to one side."
            )
    elif folds is not None:
        parts = partition(codes, linked, [1] * folds, seed)
        tests = [parts < 0, *(parts == part for part in np.unique(parts))]
    else:
        tests = [partition(codes, linked, [1 - test_size, test_size], seed) == 1]
    if column[np.any(tests, axis=0)].nunique() < 2:
        raise InputError("The test rows hold fewer than two classes or values. Add examples, or test on more of them.")
    if (count := len(np.unique(linked[np.any(tests, axis=0)]))) < _FEW_TEST_GROUPS:
        notes.append(
            f"The test rows form only {count} group(s), so the intervals are wide and rough, or for one group "
            "missing. Outer folds (folds=, --folds) would test every group."
        )
    splits = [_split(test, codes, linked, seed) for test in tests]
    if numeric and not all(own.folds.any() for own in splits):
        raise InputError("The training rows form fewer than two groups, so none can validate. Hold out fewer rows.")
    if numbers is not None:
        return Protocol([], [], numbers, linked, splits, notes)
    return _without_rare(Protocol(classes, [], codes, linked, splits, notes))


def _numbers(labels: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(labels.replace("\N{MINUS SIGN}", "-", regex=True), errors="coerce").to_numpy(float)
    if not (finite := np.isfinite(numbers)).all():
        cause = f"The label {listing(labels[~finite].unique(), 3)} is no number"
        raise RowError(cause, np.flatnonzero(~finite), "Write numbers as in 1234.5, or use the logistic probe.")
    return numbers


def _column(values: Any, name: str, size: int) -> pd.Series:
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise InputError(f"Got a {type(values).__name__} for the {name}s. Pass a flat list, one for each example.")
    items = values.tolist() if hasattr(values, "tolist") else list(values)
    column = pd.Series([item.item() if isinstance(item, np.generic) else item for item in items], dtype=object)
    if len(column) != size:
        raise InputError(f"Got {len(column):,} {name}s for {size:,} examples. Pass one each, in the same order.")
    if (missing := column.isna() | (column == "")).any():
        raise RowError(f"No {name}", np.flatnonzero(missing), "Fill them in, or remove those rows.")
    if (nested := ~column.map(pd.api.types.is_scalar)).any():
        raise RowError(f"More than one {name}", np.flatnonzero(nested), "Give each example a single value.")
    return column


def _encoded(labels: pd.Series) -> tuple[list[Any], Codes]:
    kinds = {isinstance(label, int | float) for label in labels}
    if len(kinds) > 1:
        raise InputError(f"The labels mix numbers and words: {listing(labels.unique())}. Use one kind.")
    codes, classes = pd.factorize(labels.infer_objects() if True in kinds else labels.map(str), sort=True)
    if len(classes) < 2:
        raise InputError(f"Every label is {classes[0]!r}, and a probe needs two classes. Add examples of another.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} classes, and the limit is {MAX_CLASSES}. "
            "Check that this is the label column. For amounts, use probe='ridge' (--probe ridge)."
        )
    return np.array(list(classes)).tolist(), codes  # of one type, even if 1 and 2.5 were given


def _check_groups(classes: list[Any], labels: Codes, groups: Codes) -> None:
    if (count := groups.max() + 1) < INNER_FOLDS + 2:
        raise InputError(
            f"The examples form only {count} group(s), and a sweep needs {INNER_FOLDS + 2}: groups, and "
            "identical texts, are held out whole. Add examples, or choose a finer group column."
        )
    spread = pd.Series(groups).groupby(labels).nunique().to_numpy()
    if len(rare := np.flatnonzero(spread < _MIN_GROUPS)) and len(classes) - len(rare) < _MANY_CLASSES:
        raise RowError(
            f"Fewer than {_MIN_GROUPS} groups have the label {listing(classes[label] for label in rare)}, found",
            np.flatnonzero(np.isin(labels, rare)),
            "A class is needed on each side of every split: add examples of it, merge it or remove it. "
            "For amounts, use probe='ridge' (--probe ridge).",
        )


def _test_rows(split: pd.Series) -> np.ndarray:
    is_test = split.map(lambda value: _IS_TEST.get(str(value).strip().lower()))
    if is_test.isna().any():
        cause = f"The split is {listing(split[is_test.isna()].unique())}"
        raise RowError(cause, np.flatnonzero(is_test.isna()), "Mark each row 'train' or 'test'.")
    return is_test.to_numpy(dtype=bool)


def _split(is_test: np.ndarray, labels: Codes, groups: Codes, seed: int) -> Split:
    train = np.flatnonzero(~is_test)
    return Split(
        train, np.flatnonzero(is_test), inner_folds(labels[train], groups[train], seed) if len(train) else train
    )


def _without_rare(whole: Protocol) -> Protocol:
    """A class can be fitted if every split has it in two inner folds. Rows of the others still count as mistakes."""
    spreads = [pd.Series(own.folds).groupby(whole.labels[own.train]).nunique() for own in whole.splits]
    is_rare = np.any([own.reindex(range(len(whole.classes)), fill_value=0) < 2 for own in spreads], axis=0)
    if not is_rare.any():
        return whole
    order, known = np.argsort(is_rare, kind="stable"), int((~is_rare).sum())
    names, labels = [whole.classes[code] for code in order], np.argsort(order)[whole.labels]
    if known < _MANY_CLASSES:
        raise InputError(
            f"Too few training groups have the label {listing(names[known:])} to validate on some and fit on "
            "others. Add examples of it, merge it with another class, or hold out fewer rows."
        )
    splits = []
    for train, test, folds in whole.splits:
        kept = labels[train] < known
        splits.append(Split(train[kept], test, np.unique(folds[kept], return_inverse=True)[1]))
    note = (
        f"Too few training groups have the label {listing(names[known:])} to fit it. Such rows are left out of "
        f"training, and the {(labels[whole.tested] >= known).sum():,} test rows among them count as mistakes."
    )
    if all(isinstance(name, int | float) for name in names):
        note += " If the labels are amounts, use probe='ridge' (--probe ridge)."
    return Protocol(names[:known], names[known:], labels, whole.groups, splits, [*whole.notes, note])
