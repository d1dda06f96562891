"""Ridge regression, cross-validated along the whole path of penalties from one decomposition."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.linalg import lapack
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.kernels import gram

ALPHAS = tuple(10 ** (power / 2) for power in range(-2, 13))

Features = Float[Tensor, "example unit"]
Targets = Float[Tensor, " example"]


class Ridge(NamedTuple):
    alpha: float
    weights: Float[Tensor, " unit"]
    intercept: float
    out_of_fold: Targets


def fit_ridge(features: Features, targets: Targets, folds: Int[Tensor, " example"], alphas: Sequence[float]) -> Ridge:
    """Minimises ``|Xw + b - y|^2 + alpha |w|^2``, at the alpha of least out-of-fold squared error."""
    if not len(alphas) or not all(0 < alpha < torch.inf for alpha in alphas):
        raise InputError(f"Got alphas={list(alphas)}. Give one or more finite numbers above 0.")
    device = "cpu" if features.is_mps else features.device  # X'X squares the condition number, so float64 it is
    folds, order = folds.sort(stable=True)  # so that each fold's rows are a view
    x, y = (part[order.to(part.device)].to(device).double() for part in (features, targets))
    centre, level = x.mean(0), y.mean()
    x, y, path = x.sub_(centre), y.sub_(level), y.new_tensor(alphas)
    held = list(starmap(slice, pairwise([0, *folds.unique(return_counts=True)[1].cumsum(0).tolist()])))
    has_small_folds = len(x) <= x.shape[1] or 2 * max(len(y[rows]) for rows in held) <= x.shape[1]
    out_of_fold, weights = (_by_leverage if has_small_folds else _by_fold)(x, y, held, path)
    best = int((out_of_fold - y[:, None]).square().sum(0).argmin())
    chosen = weights[:, best]
    return Ridge(
        float(alphas[best]),
        chosen,
        float(level - centre @ chosen),
        out_of_fold[order.argsort().to(device), best] + level,
    )


def _by_leverage(x: Features, y: Targets, held: list[slice], path: Tensor) -> tuple[Tensor, Tensor]:
    """One fit on all rows. Leaving a fold out multiplies its residuals by the inverse of its block of 1 - H."""
    is_wide = len(x) <= x.shape[1]
    spectrum, basis = torch.linalg.eigh(gram(x.T if is_wide else x))
    spectrum[spectrum < 1e-14 * spectrum[-1]] = 0  # such as the mode that centring took
    scores = basis * spectrum.sqrt() if is_wide else x @ basis
    damped = spectrum[:, None] + path
    residuals = y[:, None] - scores @ ((y @ scores)[:, None] / damped)
    out_of_fold = torch.empty_like(residuals)
    for rows in held:
        own = scores[rows]
        unit = torch.eye(len(own)).to(own) - 1 / len(x)
        for index, scale in enumerate(damped.rsqrt().T):
            root = torch.linalg.cholesky(unit - gram((own * scale).T))
            out_of_fold[rows, index] = y[rows] - torch.cholesky_solve(residuals[rows, index, None], root)[:, 0]
    return out_of_fold, x.T @ residuals / path


def _by_fold(x: Features, y: Targets, held: list[slice], path: Tensor) -> tuple[Tensor, Tensor]:
    """With many rows that block is larger than X'X. So each fold's X'X is the whole less its own, decomposed once."""

    parts = [x[rows] for rows in held]
    grams, moments, out_of_fold = list(map(gram, parts)), y @ x, y.new_empty(len(y), len(path))
    whole = sum(grams[1:], grams[0])
    for rows, own, products in zip(held, parts, grams, strict=True):
        rest = len(x) - len(own)
        centre, level = -own.sum(0) / rest, -y[rows].sum() / rest  # of the other rows, as all sum to zero
        weights = _solutions(
            whole - products - rest * centre.outer(centre), moments - y[rows] @ own - rest * level * centre, path
        )
        out_of_fold[rows] = own @ weights + (level - centre @ weights)
    return out_of_fold, _solutions(whole, moments, path)


def _solutions(products: Tensor, moments: Tensor, path: Tensor) -> Float[Tensor, "unit alpha"]:
    """Tridiagonal form serves every alpha as well as diagonal form does, and on a CPU it costs a quarter as much."""
    if not products.is_cpu or len(products) < 3:
        spectrum, basis = torch.linalg.eigh(products)
        return basis @ ((moments @ basis)[:, None] / (spectrum.clamp_min(0)[:, None] + path))
    packed, diagonal, beside, scales, _ = lapack.dsytrd(products.numpy().T, lower=1, lwork=32 * len(products))
    reflectors = np.asfortranarray(packed[1:, :-1])

    def rotated(columns: np.ndarray, how: str) -> np.ndarray:
        return np.vstack([columns[:1], lapack.dormqr("L", how, reflectors, scales, columns[1:], len(path))[0]])

    right = rotated(moments.numpy()[:, None], "T")
    solved = [lapack.dgtsv(beside, diagonal + alpha, beside, right)[3] for alpha in path.tolist()]
    return torch.from_numpy(rotated(np.hstack(solved), "N"))
