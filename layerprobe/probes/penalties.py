"""Choosing each probe's penalty by cross-validation, and fitting it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.kernels import full_precision, gram
from layerprobe.probes.solver import Design, log_probabilities, solve

CS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
# How far a step may still move the margins. Penalties are solved until they can be ranked, the best and any close
# runner-up until their folds can fix a temperature, and their fits on all rows until they are exact.
_ROUGH, _FINE, _EXACT = 2e-2, 3e-4, 1.5e-5
_CLOSE = 1.05
_WAVE = 2**22  # multiplications in a product. Smaller problems take several penalties at once, to share the overhead
_WIDE = 2  # units for each row
_LARGE_FOLD = 1000  # rows

Rows = Float[Tensor, "fit example"]
Path = Float[Tensor, "probe fit C output unit"]


class Chosen(NamedTuple):
    C: float
    weights: Float[Tensor, "probe output unit"]  # fitted on all rows; the last unit is the intercept
    out_of_fold: Float[Tensor, "probe example class"]  # log-probabilities
    converged: bool


def training_rows(folds: Int[Tensor, " example"]) -> Float[Tensor, "fit example"]:
    """The rows of each fit: all but one fold's, for each fold in turn, and last of all every row."""
    return (folds != torch.arange(int(folds.max()) + 2, device=folds.device)[:, None]).float()


@full_precision()
@torch.inference_mode()  # the tensors are small enough for autograd's bookkeeping to count
def fit_logistic(
    features: Float[Tensor, "probe #fit example unit"],
    labels: Int[Tensor, " example"],
    folds: Int[Tensor, " example"],
    Cs: Sequence[float] = CS,
    row_weights: Float[Tensor, " example"] | None = None,
) -> Chosen:
    """Fit the probes with the C of least out-of-fold log loss. Each fit may have features of its own."""
    Cs, classes = sorted(map(float, Cs)), int(labels.max()) + 1
    if not Cs or not all(0 < C < torch.inf for C in Cs):
        raise InputError(f"Got Cs={Cs}. Give one or more finite numbers above 0.")
    if features.is_cpu and features.shape[:2] == (1, 1) and _WIDE * features.shape[2] <= features.shape[3]:
        return _in_span(features[0, 0], lambda own: fit_logistic(own[None, None], labels, folds, Cs, row_weights))
    counted = features.new_ones(len(labels)) if row_weights is None else row_weights.float().to(features)
    problem, rows = _Problem(Design.of(features.flatten(0, 1)), labels, folds, counted), training_rows(folds) * counted
    weights = features.new_zeros(
        len(features), len(rows), len(Cs), classes if classes > 2 else 1, features.shape[-1] + 1
    )
    is_tall, final = problem.design.is_tall(weights.shape[3]), [_FINE] * (len(rows) - 1) + [_EXACT]
    close, rival = Cs, torch.inf
    if len(Cs) > 1 and is_tall and int((folds == 0).sum()) >= _LARGE_FOLD:
        close, start = problem.finalists_by_one_fold(Cs, rows, weights)
    elif len(Cs) > 1:
        close, start, rival = problem.finalists(Cs, rows, weights)
    else:
        start = problem.solved(Cs, rows, weights, [_ROUGH] * len(rows))[0] if is_tall else weights
    if is_tall:
        near = (replace(problem, design=problem.design.near(start[0, -1, n], C, counted)) for n, C in enumerate(close))
        each = [own.solved([close[n]], rows, start[:, :, [n]], final) for n, own in enumerate(near)]
        found, out_of_fold, loss, converged = map(torch.cat, zip(*each, strict=True), (2, 1, 0, 2), strict=True)
    else:
        found, out_of_fold, loss, converged = problem.solved(close, rows, start, final)
    if loss.min() > _CLOSE * rival:  # a weak penalty's rough solution flattered it
        close, (found, out_of_fold, loss, converged) = Cs, problem.solved(Cs, rows, weights, final)
    best = int(loss.argmin())
    return Chosen(close[best], found[:, -1, best], out_of_fold[:, best], bool(converged[:, :, best].all()))


def _in_span(features: Float[Tensor, "example unit"], fit: Callable[[Tensor], Chosen]) -> Chosen:
    """L2 weights lie in the span of the rows. So few rows are fitted in a basis of that: the root of XX'."""
    precise = features.double()
    products = gram(precise.T)
    products.diagonal().add_(1e-11 * products.trace() + 1e-30)  # definite despite centring and copies
    chosen = fit((root := torch.linalg.cholesky(products)).float())
    mixture = torch.linalg.solve_triangular(root, chosen.weights[..., :-1].double(), upper=False, left=False)
    return chosen._replace(weights=torch.cat([(mixture @ precise).float(), chosen.weights[..., -1:]], -1))


@dataclass(frozen=True)
class _Problem:
    """Weak penalties take most of the iterations and seldom win, so the search ends once the loss has turned."""

    design: Design
    labels: Int[Tensor, " example"]
    folds: Int[Tensor, " example"]
    counted: Float[Tensor, " example"]

    def solved(
        self, Cs: list[float], rows: Rows, start: Path, tolerances: list[float], least: float | None = None
    ) -> tuple[Tensor, ...]:
        """The weights, their out-of-fold log-probabilities, each C's loss, and which fits converged.

        Given the ``least`` loss of stronger penalties, it gives up on losses that are clearly worse and still rising.
        The first steps may overshoot, so it takes two looks to call one rising.
        """
        sizes, before = {"probe": len(start), "C": len(Cs)}, start.new_full([len(Cs)], torch.inf)

        def columns(tensor: Tensor) -> Tensor:  # [probe, fit, C, ...] to [design, column, ...]
            return tensor.reshape(len(self.design.features), -1, *tensor.shape[3:])

        def is_hopeless(weights: Tensor, converged: Tensor) -> bool:
            loss = self._judged(weights, start.shape)[1]
            is_lost = (loss > before) & (loss > _CLOSE * loss.cummin(0).values.clamp_max(least or 0))
            before.copy_(loss)
            return bool((is_lost | converged.view(start.shape[:3]).all((0, 1))).all())

        weights, converged = solve(
            self.design,
            self.labels,
            columns(repeat(rows, "fit example -> probe fit C example", **sizes)),
            columns(repeat(start.new_tensor(Cs), "C -> probe fit C", probe=len(start), fit=len(rows))),
            columns(start),
            columns(repeat(start.new_tensor(tolerances), "fit -> probe fit C", **sizes)),
            None if least is None else is_hopeless,
        )
        return weights.view_as(start), *self._judged(weights, start.shape), converged.view(start.shape[:3])

    def _judged(self, weights: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        examples = torch.arange(len(self.labels), device=weights.device)
        margins = self.design.margins(weights).view(*shape[:4], -1)[:, self.folds, :, :, examples]
        out_of_fold = log_probabilities(rearrange(margins, "example probe C output -> probe C output example"))
        return out_of_fold, -(out_of_fold[:, :, examples, self.labels] * self.counted).mean((0, 2))

    def finalists(self, Cs: list[float], rows: Rows, weights: Path) -> tuple[list[float], Path, float]:
        """With their rough weights, and the least loss among the others."""
        folds_only = torch.cat([rows[:-1], 0 * rows[-1:]])  # the fit on all rows has no say in the ranking
        wave = max(1, _WAVE // (weights[:, 0, 0].numel() * len(self.labels)))
        losses, rough = weights.new_full([len(Cs)], torch.inf), [_ROUGH] * len(rows)
        for first in range(0, len(Cs), wave):
            own = slice(first, first + wave)
            start = weights[:, :, max(0, first - 1), None].expand_as(weights[:, :, own])
            weights[:, :, own], _, losses[own], _ = self.solved(Cs[own], folds_only, start, rough, float(losses.min()))
            if losses[own][-1] > _CLOSE * losses.min():
                break
        if len(self.design.features) == len(weights):  # the fits share their features
            weights[:, -1] = weights[:, :-1].mean(1)
        close = [n for n in losses.argsort(stable=True)[:2].tolist() if losses[n] <= _CLOSE * losses.min()]
        losses[close] = torch.inf
        return [Cs[n] for n in close], weights[:, :, close], float(losses.min())

    def finalists_by_one_fold(self, Cs: list[float], rows: Rows, weights: Path) -> tuple[list[float], Path]:
        """One large fold is enough to rule out the penalties that are clearly worse. All folds judge the rest."""
        alone, held = replace(self, folds=0 * self.folds), self.folds == 0
        losses = weights.new_empty(0, int(held.sum()))
        for n, C in enumerate(Cs):
            weights[:, :, [n]], logs, _, _ = alone.solved([C], rows[:1], weights[:, :1, [max(0, n - 1)]], [_ROUGH])
            losses = torch.vstack([losses, -logs[0, 0, held, self.labels[held]] * self.counted[held]])
            gaps = losses - _CLOSE * losses[losses.mean(1).argmin()]
            is_close = gaps.mean(1) <= 3 * gaps.std(1) / gaps.shape[1] ** 0.5
            if not is_close[-1]:
                break
        close = is_close.nonzero()[:, 0].tolist()
        return [Cs[n] for n in close], weights[:, :, close]
