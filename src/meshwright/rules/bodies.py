"""What a rank runs where the global operator will not do. Generated programs call these by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import LayoutError, OperatorError
from meshwright.layout.boxes import contiguous_strides
from meshwright.rules.call import Call, Local, Operand
from meshwright.structure import map_arguments

Function = Callable[..., Any]


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The value that changes nothing under a "sum", "max" or "min"."""
    if reduction == "sum":
        return 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_complex:
        raise LayoutError(f"Complex numbers have no {reduction}.\nUse Partial('sum').")
    if dtype.is_floating_point:
        # Some 8-bit formats have no infinity.
        largest = math.inf if dtype.itemsize > 1 else torch.finfo(dtype).max
        return largest if reduction == "min" else -largest
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def blank(results: Any, device: torch.device) -> Any:
    """The results of a rank that has no work, from a (shape, value, dtype) for each."""
    if isinstance(results, list):
        return [result and blank(result, device) for result in results]
    shape, value, dtype = results
    return torch.full(shape, value, dtype=dtype, device=device)


def scaled(share: float, function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs) * share


def dense(function: Function, *args: Any, **kwargs: Any) -> Any:
    """For kernels that rely on their caller for contiguous inputs."""
    return function(*map_arguments(args, Tensor, Tensor.contiguous), **kwargs)


def dense_rows(function: Function, *args: Any, **kwargs: Any) -> Any:
    """For kernels that take a stride of 1 in the last dimension for granted."""
    rows = map_arguments(args, Tensor, lambda x: x if x.stride(-1) == 1 else x.contiguous())
    return function(*rows, **kwargs)


def aligned_rows(function: Function, left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For kernels whose matrices must begin each row, or each column, at a multiple of 16 bytes."""

    def align(matrix: Tensor) -> Tensor:
        unit = 16 // matrix.itemsize
        for view in matrix, matrix.mT:
            step = view.stride(-2)
            if view.stride(-1) == 1 and step >= max(view.shape[-1], 1) and not step % unit:
                return matrix
        width = matrix.shape[-1]
        padded = matrix.new_empty(*matrix.shape[:-1], (width // unit + 1) * unit)
        return padded[..., :width].copy_(matrix)

    return function(align(left), align(right), *args, **kwargs).contiguous()


def is_dense(operand: Operand) -> bool:
    """Whether the elements fill one stretch of memory, each in a place of its own."""
    used = sorted((s, n) for s, n in zip(operand.strides, operand.shape, strict=True) if n != 1)
    expected = contiguous_strides([size for _, size in reversed(used)])
    return tuple(stride for stride, _ in reversed(used)) == expected


def with_global_strides(call: Call) -> Local:
    """A call of which we know nothing gets the strides that it would get in one process."""
    strides = [operand.strides if is_dense(operand) else None for operand in call.inputs]
    return call.local().through(restrided, strides) if any(strides) else call.local()


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.stride() == tuple(strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def restrided(
    strides: Sequence[Sequence[int] | None], function: Function, *args: Any, **kwargs: Any
) -> Any:
    remaining = iter(strides)

    def lay_out(tensor: Tensor) -> Tensor:
        wanted = next(remaining)
        return tensor if wanted is None else with_strides(tensor, wanted)

    args, kwargs = map_arguments((args, kwargs), Tensor, lay_out)
    return function(*args, **kwargs)


def strided_view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], skip: int) -> Tensor:
    """`as_strided`, with the offset counted from the tensor's own first element."""
    last = skip + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if 0 not in size and (skip < 0 or last >= tensor.numel()):
        raise OperatorError("as_strided reaches outside the tensor.\nCall it on the base tensor.")
    return tensor.as_strided(size, stride, tensor.storage_offset() + skip)


def _local_rows(indices: Tensor, start: int, rows: int, total: int) -> tuple[Tensor, Tensor]:
    """Indices into this rank's rows of a table, and which of them belong to other ranks."""
    # No rank owns an index that is out of range, so it would read as zero without this check.
    outside = (indices < 0) | (indices >= total)
    if indices.is_cpu and outside.any():
        raise IndexError(f"index {int(indices[outside][0])} is out of bounds for size {total}")
    foreign = ((indices < start) | (indices >= start + rows)) & ~outside
    return (indices - start).masked_fill_(foreign, 0), foreign


def embedding_shard(table: Tensor, indices: Tensor, start: int, total: int) -> Tensor:
    """Look up the rows that this rank holds, and give zero for the others."""
    local, foreign = _local_rows(indices, start, table.shape[0], total)
    return torch.embedding(table, local).masked_fill_(foreign.unsqueeze(-1), 0)


def gather_shard(table: Tensor, indices: Tensor, dim: int, start: int, total: int) -> Tensor:
    local, foreign = _local_rows(indices, start, table.shape[dim], total)
    return table.gather(dim, local).masked_fill_(foreign, 0)


def scatter_add_shard_(
    table: Tensor, indices: Tensor, values: Tensor, dim: int, start: int, total: int
) -> Tensor:
    local, foreign = _local_rows(indices, start, table.shape[dim], total)
    used = values[tuple(map(slice, indices.shape))]
    return table.scatter_add_(dim, local, used.masked_fill(foreign, 0))


def scatter_add_shard(table: Tensor, *args: Any) -> Tensor:
    return scatter_add_shard_(table.clone(), *args)


def add_rows_(
    table: Tensor, gradient: Tensor, indices: Tensor, start: int, total: int, padding: int
) -> Tensor:
    """Add an embedding's gradient to this rank's rows of `table`."""
    local, foreign = _local_rows(indices, start, table.shape[0], total)
    rows = gradient.masked_fill((foreign | (indices == padding)).unsqueeze(-1), 0)
    return table.index_put_([local.flatten()], rows.flatten(end_dim=-2), accumulate=True)


def embedding_gradient(rows: int, gradient: Tensor, indices: Tensor, *where: int) -> Tensor:
    return add_rows_(gradient.new_zeros(rows, gradient.shape[-1]), gradient, indices, *where)
