"""The operators on lists of tensors that optimizers use: `_foreach_*` and `_fused_*`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.internals import Operator
from meshwright.layout.layout import Layout
from meshwright.rules.call import named_arguments
from meshwright.rules.mutation import written
from meshwright.structure import map_arguments
from meshwright.tensor import views
from meshwright.tensor.dist_tensor import (
    DistTensor,
    from_piece,
    local_in,
    local_of,
    stored_layout,
    whole,
)
from meshwright.tensor.gathered import run_gathered
from meshwright.tensor.piece import gather_everywhere

_OPTIMIZERS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_NOT_ELEMENTWISE = {"_foreach_max", "_foreach_powsum", "_foreach_mm"}


def is_list_operator(operator: Operator) -> bool:
    name = operator.overloadpacket.__name__
    return (
        name in _OPTIMIZERS
        or name == _UNSCALE
        or (name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE)
    )


def run_lists(
    operator: Operator, tensors: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Run on the local pieces, with each row of the lists in the layout of its first tensor."""
    name = operator.overloadpacket.__name__
    if name == "_foreach_norm":
        named = named_arguments(operator, args, kwargs)
        return [torch.linalg.vector_norm(t, named["ord"], dtype=named["dtype"]) for t in args[0]]
    columns = [
        at
        for at, arg in enumerate(args)
        if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)
    ]
    writes = [at for at in columns if internals.parameters(operator)[at].written]
    layouts = list(map(stored_layout, args[0]))
    rows = [{at: args[at][row] for at in columns} for row in range(len(layouts))]
    if "out" in written(operator) or not all(
        _is_local(row, layout, writes) for row, layout in zip(rows, layouts, strict=True)
    ):
        return run_gathered(operator, tensors, args, kwargs)
    others = [None if at in columns else arg for at, arg in enumerate(args)]
    local_args, local_kwargs = map_arguments((others, kwargs), DistTensor, whole)
    for at in columns:
        local_args[at] = list(map(_piece, args[at], layouts))
        if name in _OPTIMIZERS and at in writes:  # their kernels walk all tensors with one index
            local_args[at] = [tensor.contiguous() for tensor in local_args[at]]
    results = operator(*local_args, **local_kwargs)
    for at in writes:
        for tensor, local in zip(args[at], local_args[at], strict=True):
            # A view that is a copy is made anew here, if an earlier one shares its base.
            held = local_of(tensor) if isinstance(tensor, DistTensor) else tensor
            if local is not held:
                held.copy_(local)
            if isinstance(tensor, DistTensor):
                views.commit(tensor.piece)
    if name == _UNSCALE:  # an overflow in one shard is an overflow for all ranks
        for mesh in dict.fromkeys(layout.mesh for layout in layouts if layout):
            found = Layout(mesh, args[1].shape, ["max"] * mesh.ndim)
            args[1].copy_(torch.maximum(args[1], gather_everywhere(args[1], found)))
    if results is None:
        return None
    pairs = zip(results, layouts, strict=True)
    return [result if layout is None else from_piece(result, layout) for result, layout in pairs]


def _is_local(row: dict[int, Tensor], layout: Layout | None, writes: list[int]) -> bool:
    return not (layout and layout.partial) and all(
        (not tensor.ndim or tensor.shape == row[0].shape)
        and (at not in writes or stored_layout(tensor) is layout)
        for at, tensor in row.items()
    )


def _piece(tensor: Tensor, layout: Layout | None) -> Tensor:
    # A plain number, such as a step count, is no piece, even beside a parameter without dimensions.
    is_number = not tensor.ndim and not isinstance(tensor, DistTensor)
    if layout is not None and tensor.shape == layout.shape and not is_number:
        return local_in(tensor, layout)
    return whole(tensor) if isinstance(tensor, DistTensor) else tensor
