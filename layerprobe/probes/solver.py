"""Many L2 logistic regressions at once, as the columns of one conjugate-gradient run.

Each column minimises scikit-learn's objective, ``sum(log loss) + |w|^2 / (2 C)``, on its own rows
with its own C. Sharing the design turns all their gradients into one matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from layerprobe.kernels import gram, linear, onednn_is_faster

MAX_ITERATIONS = 3000
_MODES = 128  # preconditioned one by one; the rest of the spectrum is flat enough to share a scale
_GLANCE = 6  # iterations
_CACHE_BYTES = 2**23
_TALL = 8  # examples for each unit
_INTERCEPT_PENALTY = 1e-7  # keeps it finite in a fold that lacks a class, and is lost in rounding otherwise

Weights = Float[Tensor, "design column output unit"]  # the last unit is the intercept
Margins = Float[Tensor, "design column output example"]  # one output for two classes, else one a class
Converged = Bool[Tensor, "design column"]
PerColumn = Float[Tensor, "design column 1 1"]


@dataclass(frozen=True)
class Design:
    """Standardised features with a column of ones, and the leading modes of their Gram matrix."""

    features: Float[Tensor, "design example unit"]
    by_unit: Float[Tensor, "design unit example"]  # the same; for few columns, this layout is a third faster
    modes: Float[Tensor, "design mode unit"]
    spectrum: Float[Tensor, "design 1 1 mode"]
    tail: Float[Tensor, "design 1 1 1"]  # the mean eigenvalue of the other modes
    inverses: Float[Tensor, "output unit unit"] | None = None  # see `near`

    @classmethod
    def of(cls, features: Float[Tensor, "design example unit"]) -> Self:
        designs, examples, units = features.shape
        spectrum, modes = leading_modes(features, _MODES, passes=1)
        rest = features.flatten(1).norm(dim=1).square() - spectrum.sum(1)
        # The floor bounds the cancellation in `preconditioned`.
        tail = torch.maximum(rest / max(1, min(examples, units) - _MODES), 1e-4 * spectrum[:, -1])
        padded = F.pad(features, (0, 1), value=1.0).contiguous()
        room = _CACHE_BYTES if not padded.is_cpu or onednn_is_faster() else 2**27  # torch's default gains at any size
        by_unit = padded.mT.contiguous() if designs == 1 and padded.nbytes < room else padded.mT
        return cls(padded, by_unit, F.pad(modes, (0, 1)), spectrum[:, None, None], tail[:, None, None, None])

    def is_tall(self, outputs: int) -> bool:
        """Whether :meth:`near` costs less than the iterations that it saves."""
        designs, examples, units = self.features.shape
        is_repaid = units > _MODES and examples / units >= min(max(3, units / 256), _TALL)
        return designs == 1 and is_repaid and 4 * outputs * units**2 <= 2**30

    def near(self, weights: Float[Tensor, "output unit"], C: float, counted: Float[Tensor, " example"]) -> Self:
        """Preconditioned by each class's own Hessian at these weights. Its few uncertain rows make up most of that."""
        features, shares = self.features[0], log_probabilities(self.margins(weights[None, None]))[0, 0].exp()
        products, inverses = gram(features) / len(features), []
        for spread in (shares * (1 - shares) * counted[:, None]).T[-len(weights) :]:
            most, rows = spread.topk(min(len(features) // _TALL, 2 * len(products)))
            scaled = features[rows] * most.sqrt()[:, None]
            hessian = torch.addcmul(gram(scaled), products, (spread.sum() - most.sum()).clamp_min(0))
            hessian.diagonal().add_(1e-3 * hessian.diagonal().mean() + 1e-6)[:-1] += 1 / C  # definite despite rounding
            inverses.append(torch.cholesky_inverse(torch.linalg.cholesky(hessian.cpu())).T.to(features))
        return replace(self, inverses=torch.stack(inverses))

    def margins(self, weights: Weights) -> Margins:
        return _times(weights, self.by_unit.mT)

    def gradient(self, residuals: Margins) -> Weights:
        return _times(residuals, self.features.mT)

    def preconditioned(self, gradient: Weights, curvature: PerColumn, penalty: PerColumn) -> Weights:
        """Solves with ``curvature * X'X + penalty``: the Hessian, were all examples equally uncertain."""
        if self.inverses is not None:
            solved = (gradient[0].transpose(0, 1) @ self.inverses).transpose(0, 1)[None].contiguous()
        else:
            flat = 1 / (curvature * self.tail + penalty)
            extra = _times(gradient, self.modes) * (1 / (curvature * self.spectrum + penalty) - flat)
            solved = _times(extra, self.modes.mT).addcmul_(gradient, flat)
            solved[..., -1:] = gradient[..., -1:] / (curvature * self.features.shape[1] + _INTERCEPT_PENALTY)
        if solved.shape[2] > 1:  # a softmax ignores what its classes share, so rounding would wander there
            solved -= solved.mean(2, keepdim=True)
        return solved


def leading_modes(
    features: Float[Tensor, "design example unit"], count: int, passes: int
) -> tuple[Float[Tensor, "design mode"], Float[Tensor, "design mode unit"]]:
    """The largest eigenvalues of X'X, rising, and their vectors: a randomised range finder with power iterations."""
    designs, examples, units = features.shape
    basis, projected = torch.eye(min(units, count)).to(features), features.mT
    if units > count:
        noise = torch.randn(designs, count, examples, generator=torch.Generator().manual_seed(0))
        projected = _times(_times(noise.to(features), features.mT), features)
        for _ in range(passes):
            basis = torch.linalg.qr(_times(projected, features.mT).mT.cpu()).Q.mT.to(features)
            projected = _times(basis, features)
    spectrum, rotation = torch.linalg.eigh(_times(projected, projected).cpu().double())
    return spectrum.clamp_min(0).float().to(features), rotation.mT.float().to(features) @ basis


def solve(
    design: Design,
    labels: Int[Tensor, " example"],
    rows: Float[Tensor, "design column example"],
    inverse_penalties: Float[Tensor, "design column"],
    start: Weights,
    tolerance: Float[Tensor, "design column"],
    give_up: Callable[[Weights, Converged], bool] | None = None,
) -> tuple[Weights, Converged]:
    """The weights, and which columns converged: two steps running moved the margins by under ``tolerance``.

    ``give_up`` is shown the same now and then.
    """
    outputs, units = start.shape[2:]
    targets = (labels[None] if outputs == 1 else F.one_hot(labels, outputs).T).to(start).contiguous()
    rows, penalty = rows[:, :, None], 1 / inverse_penalties[..., None, None]
    ridge = F.pad(penalty.expand(-1, -1, 1, units - 1), (0, 1), value=_INTERCEPT_PENALTY)

    solution, converged = start.clone(), torch.zeros_like(inverse_penalties, dtype=torch.bool)
    active = torch.arange(start.shape[1], device=start.device)
    weights, margins = start.clone(), design.margins(start)
    residuals, calm = _residuals(margins, targets), torch.zeros_like(inverse_penalties)
    step, previous = torch.zeros_like(start), torch.zeros_like(start)
    for iteration in range(1, MAX_ITERATIONS + 1):
        gradient = design.gradient(counted := residuals * rows).addcmul_(ridge, weights)
        spread = (1 - 2 * targets).sub(residuals).mul_(counted)  # p (1 - p), whichever the target
        descent = design.preconditioned(gradient, spread.mean((2, 3), keepdim=True), penalty)
        change = gradient - previous
        momentum = (_dot(descent, change) / _dot(step, change)).nan_to_num(0, 0, 0).clamp_min(0)
        direction = momentum * step - descent  # Hestenes-Stiefel

        line = _Line(margins, design.margins(direction), targets, rows, ridge * direction, weights, direction)
        length, margins, residuals = line.minimum(residuals, _dot(gradient, direction))
        step, previous = length * direction, gradient
        weights += step

        moved = length.abs() * line.shift.norm(dim=(2, 3), keepdim=True) / (outputs * len(labels)) ** 0.5
        calm = torch.where((moved[..., 0, 0] < tolerance) | (calm >= 2), calm + 1, 0)
        unfinished = (calm < 2).any(0)
        if not unfinished.all():  # go on without the columns that have converged in every design
            solution[:, active], converged[:, active] = weights, calm >= 2
            active = active[unfinished]
            state = weights, margins, residuals, step, previous, calm, rows, penalty, ridge, tolerance
            weights, margins, residuals, step, previous, calm, rows, penalty, ridge, tolerance = (
                part[:, unfinished] for part in state
            )
            if not len(active):
                break
        if give_up and iteration % _GLANCE == 0 and give_up(solution.index_copy(1, active, weights), converged):
            break
    solution[:, active], converged[:, active] = weights, calm >= 2
    return solution, converged


def log_probabilities(
    margins: Float[Tensor, "*batch output example"],
) -> Float[Tensor, "*batch example class"]:
    logits = F.pad(margins, (0, 0, 1, 0)) if margins.shape[-2] == 1 else margins
    return logits.log_softmax(-2).mT


class _Line:
    """The objective along a direction. Margins are linear in the step, so no product with X is needed."""

    def __init__(
        self,
        margins: Margins,
        shift: Margins,
        targets: Float[Tensor, "output example"],
        rows: Float[Tensor, "design column 1 example"],
        pull: Weights,
        weights: Weights,
        direction: Weights,
    ) -> None:
        self.margins, self.shift, self.targets, self.counted = margins, shift, targets, shift * rows
        self.ridge_slope, self.ridge_curvature = _dot(pull, weights), _dot(pull, direction)

    def minimum(self, residuals: Margins, first_slope: PerColumn) -> tuple[PerColumn, Margins, Margins]:
        """Newton's method on the slope, bisecting when it leaves the bracket."""
        length, slope = torch.zeros_like(first_slope), first_slope
        low, high = torch.full_like(length, -torch.inf), torch.full_like(length, torch.inf)
        searching = torch.ones_like(length, dtype=torch.bool)
        for _ in range(20):
            low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
            newton = length - (slope / self._curvature(residuals)).nan_to_num(0, 0, 0)
            guess = torch.where((newton < low) | (newton > high), (low + high) / 2, newton)
            length = torch.where(searching, guess, length)
            margins = torch.addcmul(self.margins, length, self.shift)
            residuals = _residuals(margins, self.targets)
            slope = _dot(residuals, self.counted)
            slope += self.ridge_slope + length * self.ridge_curvature
            # Over a short step the objective is quadratic, and what is left of the slope is rounding.
            long = length.abs() * self.shift.abs().amax((2, 3), keepdim=True) > 0.05
            searching = long & (slope.abs() > 0.1 * first_slope.abs())
            if not searching.any():
                break
        return length, margins, residuals

    def _curvature(self, residuals: Margins) -> PerColumn:
        probabilities = residuals + self.targets
        weighted = probabilities * self.shift
        mean = weighted if weighted.shape[2] == 1 else weighted.sum(2, keepdim=True)
        return _dot(probabilities.mul_(self.counted), self.shift - mean).clamp_min(0) + self.ridge_curvature


def _residuals(margins: Margins, targets: Float[Tensor, "output example"]) -> Margins:
    """Probabilities minus targets. Plain ``p - 1`` is mostly rounding where the classes separate, and never settles."""
    if margins.shape[2] == 1:
        signs = 1 - 2 * targets
        return (margins * signs).sigmoid_().mul_(signs)
    residuals = margins.softmax(2).sub_(targets)
    return residuals.addcmul_(targets, residuals.sum(2, keepdim=True), value=-1)


def _dot(first: Tensor, second: Tensor) -> PerColumn:
    return (first * second).sum((2, 3), keepdim=True)


def _times(
    vectors: Float[Tensor, "design *column inner"], matrix: Float[Tensor, "design outer inner"]
) -> Float[Tensor, "design *column outer"]:
    if len(matrix) == 1:
        return linear(vectors, matrix[0])
    return (vectors.flatten(1, -2) @ matrix.mT).view(*vectors.shape[:-1], -1)
