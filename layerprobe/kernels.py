"""Float32 matrix products at full precision and, on a CPU, by the faster of torch's two kernels.

torch's default is tuned for one maker's processors, and oneDNN can be twice as fast on the other's.
Its operator is private, so it is used only if it is there, agrees, and wins a short timing.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROWS = 16
_SMALL = 2**14  # weights with fewer entries do not repay oneDNN's set-up
_FEW_ROWS, _LARGE = 256, 2**18


def linear(
    inputs: Float[Tensor, "*batch fan_in"],
    weight: Float[Tensor, "fan_out fan_in"],
    bias: Float[Tensor, " fan_out"] | None = None,
) -> Float[Tensor, "*batch fan_out"]:
    """``F.linear``. Gradients through a frozen layer are as fast, and those of a trained one are left to torch."""
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (weight, bias)):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled() and inputs.requires_grad:
        return _Frozen.apply(inputs, weight, bias)
    if inputs.is_cpu and inputs.ndim == 2 and (rows := len(inputs)) > 4 * _ROWS and rows % _ROWS:
        # oneDNN compiles and keeps a kernel for each shape, and each batch or expert has another number of tokens.
        return linear(F.pad(inputs, (0, 0, 0, -rows % _ROWS)), weight, bias)[:rows]
    suits = (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and weight.numel() >= _SMALL
        and inputs.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )
    if suits and onednn_is_faster():
        return _onednn(inputs, weight, bias)
    is_flat = suits and weight.numel() >= _LARGE and inputs.numel() <= _FEW_ROWS * weight.shape[1]
    return (_transposed if is_flat and weight.is_contiguous() else F.linear)(inputs, weight, bias)


def gram(x: Float[Tensor, "example unit"]) -> Float[Tensor, "unit unit"]:
    """numpy sees that X'X is symmetric, and computes half of it."""
    return torch.from_numpy((own := x.numpy()).T @ own) if x.is_cpu else x.T @ x


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), context.weight.T), None, None


class FastLinear(TorchFunctionMode):
    """Sends linear layers through :func:`linear`, in this thread and block, without changing a module."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs:
            inputs, *rest = args
            if inputs.ndim == 3:  # as rows, so that their number is rounded up
                return linear(inputs.flatten(0, 1), *rest).unflatten(0, inputs.shape[:2])
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's Conv1D
            bias, inputs, weight = args
            return linear(inputs, weight.T, bias)
        return func(*args, **(kwargs or {}))


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspends a training script's autocast and TF32: they would change results, and the solver would never settle."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        for products in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if products.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        yield


def keep_freed_memory() -> None:
    """glibc returns freed memory to the system, to fault it in again at the next layer, until it has seen a large
    block freed. Showing it one saves a fifth of a forward pass, and is no more than any large tensor does."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # other strides fall to a reference kernel, a hundred times slower
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _transposed(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For few rows and a large weight, torch's default is up to half as fast again this way round."""
    product = (weight @ inputs.reshape(-1, weight.shape[1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


@cache
def onednn_is_faster() -> bool:
    inputs, weight = torch.rand(2, 512, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.thread_time()
        product(inputs, weight)
        return time.thread_time() - start

    cores = torch.get_num_threads()
    torch.set_num_threads(1)  # threads that wait for each other on a busy machine would blur the timing
    try:
        agrees = torch.allclose(_onednn(inputs, weight), F.linear(inputs, weight), rtol=1e-5)
        default, onednn = torch.tensor([[seconds(F.linear), seconds(_onednn)] for _ in range(10)]).amin(0)
    except AttributeError, RuntimeError:
        return False
    finally:
        torch.set_num_threads(cores)
    return agrees and bool(1.2 * onednn < default)
