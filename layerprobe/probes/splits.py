"""Stratified splits that keep groups whole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Codes = Int[np.ndarray, " example"]

INNER_FOLDS = 5


class Split(NamedTuple):
    train: Int[np.ndarray, " train"]
    test: Int[np.ndarray, " test"]
    folds: Int[np.ndarray, " train"]  # each training row's inner fold


def linked_groups(n_rows: int, *columns: Sequence[Any] | np.ndarray) -> Codes:
    """Rows that agree in any one column are in one group, directly or through other rows."""
    rows = np.arange(n_rows)
    firsts = [rows]
    for column in columns:
        codes, _ = pd.factorize(pd.Series(list(column), dtype=object))
        firsts.append(np.unique(codes, return_index=True)[1][codes])
    ends = np.tile(rows, len(firsts)), np.concatenate(firsts)
    links = coo_array((np.ones(len(ends[0])), ends), shape=(n_rows, n_rows))
    return connected_components(links, directed=False)[1].astype(np.int64)


def partition(labels: Codes, groups: Codes, shares: Sequence[float], seed: int) -> Codes:
    """Each row's part, so that part ``i`` has about ``shares[i]`` of every class.

    Groups go, in random order with the largest first, to the part that most lacks their classes.
    scikit-learn's StratifiedGroupKFold has the same aim, but takes only equal shares.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    counts = coo_array((np.ones(len(labels)), (groups, labels))).tocsr()
    totals = np.maximum(counts.sum(0), 1)
    order = np.random.default_rng(seed).permutation(counts.shape[0])
    # Only much larger groups go first: an exact order by size would fix the split, whatever the seed.
    order = order[np.argsort(-(20 * counts.sum(1)[order] // len(labels)), kind="stable")]
    wanted = np.asarray(shares) / sum(shares)
    filled, parts = np.zeros((len(shares), len(totals))), np.empty(len(order), dtype=np.int64)
    for group in order:
        held = slice(*counts.indptr[group : group + 2])
        classes = counts.indices[held]
        added = counts.data[held] / totals[classes]
        fullness = (filled[:, classes] + added / 2) @ added / wanted
        parts[group] = part = (fullness + 1e-9 * filled.sum(1)).argmin()
        filled[part, classes] += added
    return parts[groups]


def inner_folds(labels: Codes, groups: Codes, seed: int, n_folds: int = INNER_FOLDS) -> Codes:
    return np.unique(partition(labels, groups, [1] * n_folds, seed), return_inverse=True)[1]
