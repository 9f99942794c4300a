"""Matrix products on the CPU, by whichever kernel is fastest on this machine.

The libraries within PyTorch differ by a factor of two, and which one wins depends on the processor
and on the shape. Without instructions for 16 bits, such products are far faster in float32. The
ranks share one table of measurements, so they all compute the same bits.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import cache, internals, randomness
from meshwright.comm import job
from meshwright.structure import map_arguments

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]

NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}

_NARROW_SIDES = 128, 256, 256  # all such products are judged by this one, since it may be very slow
_SMALL_FLOPS = 2e6  # below this, a call's overhead outweighs any gain
_LARGE_FLOPS = 3e9  # above this, a problem is measured with its longest side cut
_MARGIN = 0.97  # a later candidate must beat an earlier one by this much


def _default(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return internals.onednn_linear(left, right.t(), bias)


def _onednn_transposed(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN repacks its second operand, so it pays to make that the smaller one."""
    result = internals.onednn_linear(right.t(), left, None).t().contiguous()
    return result if bias is None else result.add_(bias)


def _in_float32(dtype: torch.dtype, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """16-bit kernels also multiply exactly, add in float32 and round once."""
    result = function(*map_arguments(args, Tensor, Tensor.float), **kwargs)
    return map_arguments(result, Tensor, lambda tensor: tensor.to(dtype))


def _widened(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _in_float32(left.dtype, product, left, right, bias)
    return result


KERNELS: dict[str, Kernel] = {"default": _default}
if torch.backends.mkldnn.is_available():
    KERNELS |= {"onednn": _onednn, "onednn-transposed": _onednn_transposed}
_NARROW_KERNELS: dict[str, Kernel] = {"default": _default, "widened": _widened}


class Problem(NamedTuple):
    rows: int
    inner: int
    columns: int
    left_transposed: bool
    right_transposed: bool
    dtype: str = "float32"

    @property
    def kernels(self) -> dict[str, Kernel]:
        return KERNELS if self.dtype == "float32" else _NARROW_KERNELS

    @property
    def is_small(self) -> bool:
        return self.flops < _SMALL_FLOPS / (1 if self.dtype == "float32" else 100)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.inner * self.columns

    def trimmed(self) -> Problem:
        """A problem that behaves alike, and is quick to time."""
        sides = list(self[:3] if self.dtype == "float32" else _NARROW_SIDES)
        while 2 * math.prod(sides) > _LARGE_FLOPS:
            sides[sides.index(max(sides))] //= 2
        return Problem(sides[0], sides[1], sides[2], *self[3:])

    def distance(self, other: Problem) -> float:
        apart = sum(abs(math.log(a / b)) for a, b in zip(self[:3], other[:3], strict=True))
        return apart if self[3:] == other[3:] else math.inf


# One of each orientation that a linear layer and its backward use.
_TYPICAL = [
    Problem(256, 768, 768, *turns, dtype)
    for turns in ((False, True), (False, False), (True, False))
    for dtype in ("float32", *NARROW.values())
]

_measured: dict[Problem, str] = {}
_chosen: dict[tuple[Any, ...], Kernel] = {}


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for matrices on the CPU, in float32 or 16 bits."""
    kernel = _kernel_for(left, right)
    if kernel is _default or kernel is _widened:
        return kernel(left, right, bias)
    return kernel(_packed(left), _packed(right), None if bias is None else bias.contiguous())


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _kernel_for(left, right) is _default:
        return total.addmm_(left, right)
    return total.add_(product(left, right))


def _kernel_for(left: Tensor, right: Tensor) -> Kernel:
    key = (left.shape, right.shape[1], left.stride(1) != 1, right.stride(1) != 1, left.dtype)
    kernel = _chosen.get(key)
    if kernel is None:
        problem = Problem(len(left), left.shape[1], *key[1:4], NARROW.get(left.dtype, "float32"))
        kernel = _chosen[key] = problem.kernels[choice(problem)]
    return kernel


def widened_if_faster(
    dtype: torch.dtype, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """For a 16-bit operator that is made of products."""
    if choice(Problem(*_NARROW_SIDES, False, False, NARROW[dtype])) == "default":
        return function(*args, **kwargs)
    return _in_float32(dtype, function, *args, **kwargs)


def _packed(matrix: Tensor) -> Tensor:
    """Given other strides than these two kinds, oneDNN falls back to a very slow loop."""
    rows, columns = matrix.shape
    return matrix if matrix.stride() in ((columns, 1), (1, rows)) else matrix.contiguous()


@functools.lru_cache(maxsize=4096)
def choice(problem: Problem) -> str:
    """The kernel that won on the most similar problem."""
    if problem.is_small:
        return "default"
    distance = problem.trimmed().distance
    nearest = min(_measured, key=lambda other: (distance(other), other), default=None)
    return "default" if nearest is None or distance(nearest) == math.inf else _measured[nearest]


def measure(problem: Problem) -> dict[str, float]:
    """The seconds that each kernel takes."""

    def matrix(rows: int, columns: int, transposed: bool) -> Tensor:
        values = torch.rand(columns, rows).t() if transposed else torch.rand(rows, columns)
        return values.to(getattr(torch, problem.dtype))

    with randomness.preserved():
        left = matrix(problem.rows, problem.inner, problem.left_transposed)
        right = matrix(problem.inner, problem.columns, problem.right_transposed)
    best = dict.fromkeys(problem.kernels, math.inf)
    for _ in range(3):  # the first turn also builds the kernels
        for name, kernel in problem.kernels.items():
            start = time.perf_counter()
            kernel(left, right, None)
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _fastest(problem: Problem) -> str:
    with torch.autocast("cpu", enabled=False):
        seconds = measure(problem)
    return min(seconds, key=lambda name: seconds[name] / _MARGIN ** list(seconds).index(name))


def tune_typical() -> None:
    """For eager code, whose shapes are not known ahead. All ranks call it."""
    if job.device().type == "cpu":
        tune(_TYPICAL)


def tune(problems: Iterable[Problem]) -> None:
    """Choose kernels for rank 0's problems. All ranks call it, and share the measuring."""
    own = job.current()
    wanted = {p.trimmed() for p in problems if not p.is_small} - _measured.keys()
    stored = cache.read("products") if wanted and own.rank == 0 else {}
    known = {p: stored[str(p[:])] for p in wanted if stored.get(str(p[:])) in p.kernels}
    known, missing = own.transport.broadcast((known, sorted(wanted - known.keys())), "kernels")
    if missing:
        mine = {problem: _fastest(problem) for problem in missing[own.rank :: own.size]}
        for found in own.transport.gather_objects(mine, "kernels"):
            known.update(found)
        if own.rank == 0:
            cache.write("products", stored | {str(p[:]): name for p, name in known.items()})
    _record(known)


def _record(winners: dict[Problem, str]) -> None:
    if winners:
        _measured.update(winners)
        _chosen.clear()
        choice.cache_clear()


def _processor() -> str:
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def choices() -> dict[str, Any]:
    """The winners so far, for a checkpoint."""
    winners = [[list(problem), name] for problem, name in _measured.items()]
    return {"processor": _processor(), "winners": winners}


def adopt(saved: dict[str, Any]) -> None:
    """Take over a saved run's winners, which make its bits, unless they won on another machine."""
    if job.current().transport.broadcast(saved["processor"] == _processor(), "kernels"):
        winners = {Problem(*sizes): name for sizes, name in saved["winners"]}
        _record({problem: name for problem, name in winners.items() if name in problem.kernels})
