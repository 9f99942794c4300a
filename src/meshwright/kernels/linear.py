"""The measured matrix product for eager models, forward and backward."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright import internals
from meshwright.kernels.products import NARROW, Problem, choice, product

_PLAIN = (Tensor, torch.nn.Parameter)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        wants_rows, wants_matrix, _ = context.needs_input_grad
        context.save_for_backward(rows if wants_matrix else None, matrix if wants_rows else None)
        context.is_transposed = matrix.stride(1) != 1
        return product(rows, matrix, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrix = context.saved_tensors
        is_usual = _is_usual(gradient) and not (
            torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        )
        multiply = product if is_usual else torch.mm
        to_rows = None if matrix is None else multiply(gradient, matrix.t())
        to_matrix = None
        if rows is not None:  # with the strides of the weight, so that autograd need not copy it
            turned = context.is_transposed
            to_matrix = multiply(gradient.t(), rows).t() if turned else multiply(rows.t(), gradient)
        return to_rows, to_matrix, gradient.sum(0) if context.needs_input_grad[2] else None


def _is_usual(*tensors: Any) -> bool:
    return not internals.is_observed() and all(
        type(t) in _PLAIN
        and (t.dtype == torch.float32 or t.dtype in NARROW)
        and t.is_cpu
        and t.layout == torch.strided
        and not t.is_nested
        for t in tensors
    )


def call_tuned(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`. A linear layer takes the kernel that measured faster, if any."""
    is_linear = function is torch.nn.functional.linear and len(args) in (2, 3)
    if kwargs or not (is_linear or (function is torch.addmm and len(args) == 3)):
        return function(*args, **kwargs)
    operands: Any = (*args, None)[:3] if is_linear else (*args[1:], args[0])
    rows, weight, bias = operands
    if not _is_usual(rows, weight, *[bias] * (bias is not None)) or weight.ndim != 2:
        return function(*args)
    inner, columns = weight.shape[::-1] if is_linear else weight.shape
    fits = rows.shape[-1:] == (inner,) and (is_linear or rows.ndim == 2) and inner > 0
    if not fits or (bias is not None and bias.shape != (columns,)):
        return function(*args)
    is_cast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_cast else rows.dtype
    problem = Problem(
        rows.numel() // inner, inner, columns, False, is_linear, NARROW.get(dtype, "float32")
    )
    is_mixed = not is_cast and any(t is not None and t.dtype != dtype for t in operands)
    if is_mixed or choice(problem) == "default":
        return function(*args)
    rows, weight, bias = rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    apply: Any = _Product.apply
    with torch.autocast("cpu", enabled=False) if is_cast else contextlib.nullcontext():
        result = apply(rows.reshape(-1, inner), weight.t() if is_linear else weight, bias)
    return result.view(*rows.shape[:-1], columns)


class TunedProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Checkpointing runs its block again outside this mode, and expects the same to be saved.
        if torch.compiler.is_compiling() or internals.has_saving_hooks():
            return function(*args, **kwargs or {})
        return call_tuned(function, args, kwargs or {})
