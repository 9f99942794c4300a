"""The sizes of a call's results, found without running it.

PyTorch takes up to milliseconds to tell them, and each new batch shape asks a hundred times. Most
operators only copy sizes from their operands, so one answer holds for all calls of one pattern.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import internals
from meshwright.internals import Operator
from meshwright.rules.bodies import is_dense
from meshwright.rules.call import Call, Operand, freeze
from meshwright.rules.mutation import is_view
from meshwright.structure import find_arguments, map_arguments

_ALIKE_ON_ALL_DEVICES = {"mm", "bmm", "addmm", "sum", "cat", "embedding", "bernoulli"}
_ALIKE_ON_ALL_DEVICES |= {"_softmax", "_safe_softmax"}

# Each size of a result is 1, a number among the arguments, or a size of an operand; and sizes are
# only ever compared for equality. Pointwise operators are like that too.
_COPY_SIZES = {
    *("mm", "bmm", "addmm", "sum", "embedding", "bernoulli", "_softmax", "_safe_softmax"),
    *("_to_copy", "empty_like", "zeros_like", "ones_like", "native_dropout", "bernoulli_"),
    *("mean", "amax", "all", "any", "index", "embedding_dense_backward"),
    *("_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "nll_loss_forward", "nll_loss_backward"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}
_PATTERNS_KEPT = 1 << 14

_fake_mode = functools.cache(internals.quiet_fake_mode)


class _Form(NamedTuple):
    """A result, in terms of the pattern's table of sizes."""

    sizes: list[int]
    inner: list[list[int]]  # for each dimension, those whose sizes multiply to its stride
    dtype: torch.dtype

    @classmethod
    def of(cls, result: Operand, table: list[int]) -> _Form:
        dims, strides = range(result.ndim), result.strides
        inner = [[other for other in dims if strides[other] < strides[dim]] for dim in dims]
        return cls([table.index(size) for size in result.shape], inner, result.dtype)

    def build(self, table: list[int]) -> Tensor:
        shape = [table[at] for at in self.sizes]
        strides = [math.prod([shape[dim] for dim in dims]) for dims in self.inner]
        return torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")


_forms: dict[Hashable, tuple[list[_Form | None], bool]] = {}


def describe(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """The call with the shapes of its results, or None if only running it can tell them."""
    tensors = find_arguments((args, kwargs), Tensor)
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    if not _is_pointwise_or(_COPY_SIZES, operator):
        return infer(operator, args, kwargs)
    pattern, table = _pattern(operator, args, kwargs)
    if pattern in _forms:
        forms, returns_one = _forms[pattern]
        results = [form and form.build(table) for form in forms]
        return Call(operator, args, kwargs, results[0] if returns_one else results)
    call = infer(operator, args, kwargs)
    if call is not None and all(_is_regular(result, table) for result in call.outputs if result):
        if len(_forms) >= _PATTERNS_KEPT:
            _forms.clear()
        _forms[pattern] = (
            [_Form.of(r, table) if r else None for r in call.outputs],
            call.returns_one,
        )
    return call


def _pattern(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Hashable, list[int]]:
    """The call with each size replaced by its place in a table of sizes; and that table."""
    table = list(dict.fromkeys([0, 1, *find_arguments((args, kwargs), int)]))

    def abstract(tensor: Tensor) -> Hashable:
        operand = Operand.of(0, tensor)
        table.extend(size for size in dict.fromkeys(operand.shape) if size not in table)
        order = sorted({0, 1, *operand.strides})
        return (
            *map(table.index, operand.shape),
            *map(order.index, operand.strides),
            *(is_dense(operand), bool(operand.offset), tensor.dtype, tensor.device),
        )

    return (operator, freeze((args, kwargs), abstract), torch.get_default_dtype()), table


def _is_regular(result: Operand, table: list[int]) -> bool:
    if not set(result.shape) <= set(table):
        return False
    return Operand.of(result.index, _Form.of(result, table).build(table)) == result


def infer(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Ask PyTorch. The meta device is several times as fast as a fake mode, where it will do."""
    try:
        device = "meta" if _suits_meta(operator) else None
        with contextlib.nullcontext() if device else _fake_mode():
            hollow = functools.partial(fake_like, device=device)
            fake_args, fake_kwargs = map_arguments((args, kwargs), Tensor, hollow)
            result = operator(*fake_args, **fake_kwargs)
    except Exception:  # if the arguments are wrong, the real call will say so, and better
        return None
    results = result if isinstance(result, list | tuple) else [result]
    plain = all(r is None or (isinstance(r, Tensor) and r.layout == torch.strided) for r in results)
    return Call(operator, args, kwargs, result) if plain else None


def _is_pointwise_or(names: set[str], operator: Operator) -> bool:
    is_listed = operator.overloadpacket.__name__ in names or torch.Tag.pointwise in operator.tags
    return is_listed and operator.namespace == "aten"


@functools.cache
def is_quick(operator: Operator) -> bool:
    """Whether `describe` usually answers sooner than a fake mode would."""
    return _suits_meta(operator) or _is_pointwise_or(_COPY_SIZES, operator)


@functools.cache
def _suits_meta(operator: Operator) -> bool:
    takes_device = any(parameter.name == "device" for parameter in internals.parameters(operator))
    is_aten_view = is_view(operator) and operator.namespace == "aten"
    return (_is_pointwise_or(_ALIKE_ON_ALL_DEVICES, operator) or is_aten_view) and not takes_device


def fake_like(tensor: Tensor, device: str | None = None) -> Tensor:
    """Under a fake mode or on the meta device, a tensor with the same global sizes and no data."""
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    if not offset:
        return torch.empty_strided(
            shape, strides, dtype=tensor.dtype, device=device or tensor.device
        )
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(offset + max(span, 0), dtype=tensor.dtype, device=device or tensor.device)
    return memory.as_strided(shape, strides, offset)
