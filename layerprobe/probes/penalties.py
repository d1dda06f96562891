"""Choosing each probe's penalty by cross-validation, and fitting it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from layerprobe.errors import InputError
from layerprobe.kernels import full_precision
from layerprobe.probes.solver import Design, log_probabilities, solve

CS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
# How far a step may still move the margins. Penalties are solved until they can be ranked, the best and any close
# runner-up until their folds can fix a temperature, and their fits on all rows until they are exact.
_ROUGH, _FINE, _EXACT = 2e-2, 3e-4, 1.5e-5
_CLOSE = 1.05
_WAVE = 2**22  # multiplications in a product. Smaller problems take several penalties at once, to share the overhead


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
    counted = features.new_ones(len(labels)) if row_weights is None else row_weights.float().to(features)
    design, rows = Design.of(features.flatten(0, 1)), training_rows(folds) * counted
    probes, fits, examples = len(features), len(rows), torch.arange(len(labels), device=labels.device)

    def solved(
        Cs: list[float], rows: Tensor, start: Tensor, tolerances: list[float], design: Design = design
    ) -> tuple[Tensor, ...]:
        def columns(tensor: Tensor) -> Tensor:  # [probe, fit, C, ...] to [design, column, ...]
            return tensor.reshape(len(design.features), -1, *tensor.shape[3:])

        weights, converged = solve(
            design,
            labels,
            columns(repeat(rows, "fit example -> probe fit C example", probe=probes, C=len(Cs))),
            columns(repeat(features.new_tensor(Cs), "C -> probe fit C", probe=probes, fit=fits)),
            columns(start),
            columns(repeat(features.new_tensor(tolerances), "fit -> probe fit C", probe=probes, C=len(Cs))),
        )
        margins = design.margins(weights).view(*start.shape[:4], -1)[:, folds, :, :, examples]
        out_of_fold = log_probabilities(rearrange(margins, "example probe C output -> probe C output example"))
        loss = -(out_of_fold[:, :, examples, labels] * counted).mean((0, 2))
        return weights.view_as(start), out_of_fold, loss, converged.view(start.shape[:3])

    classes, Cs = int(labels.max()) + 1, sorted(map(float, Cs))
    if not Cs or not all(0 < C < torch.inf for C in Cs):
        raise InputError(f"Got Cs={Cs}. Give one or more finite numbers above 0.")
    weights = features.new_zeros(probes, fits, len(Cs), classes if classes > 2 else 1, features.shape[-1] + 1)
    if len(Cs) > 1:
        # Weak penalties take most of the iterations and seldom win, so the path ends once the loss has turned.
        folds_only = torch.cat([rows[:-1], 0 * rows[-1:]])  # the fit on all rows has no say in the ranking
        wave, losses = (
            max(1, _WAVE // (weights[:, 0, 0].numel() * len(labels))),
            features.new_full([len(Cs)], torch.inf),
        )
        for first in range(0, len(Cs), wave):
            own = slice(first, first + wave)
            start = weights[:, :, max(0, first - 1), None].expand_as(weights[:, :, own])
            weights[:, :, own], _, losses[own], _ = solved(Cs[own], folds_only, start, [_ROUGH] * fits)
            if losses[own][-1] > _CLOSE * losses.min():
                break
        if features.shape[1] == 1:
            weights[:, -1] = weights[:, :-1].mean(1)
        finalists = [
            index for index in losses.argsort(stable=True)[:2].tolist() if losses[index] <= _CLOSE * losses.min()
        ]
        Cs, weights = [Cs[index] for index in finalists], weights[:, :, finalists]
    final = [_FINE] * (fits - 1) + [_EXACT]
    if design.is_tall(weights.shape[3]):
        if not weights.any():
            weights = solved(Cs, rows, weights, [_ROUGH] * fits)[0]
        each = [
            solved([C], rows, weights[:, :, [n]], final, design.near(weights[0, -1, n], C, counted))
            for n, C in enumerate(Cs)
        ]
        weights, out_of_fold, loss, converged = map(torch.cat, zip(*each, strict=True), (2, 1, 0, 2), strict=True)
    else:
        weights, out_of_fold, loss, converged = solved(Cs, rows, weights, final)
    best = int(loss.argmin())
    return Chosen(Cs[best], weights[:, -1, best], out_of_fold[:, best], bool(converged[:, :, best].all()))
