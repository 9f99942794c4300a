"""The way that is always right: gather the operands, and run the operator whole on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import randomness
from meshwright.comm import job
from meshwright.errors import OperatorError
from meshwright.internals import Operator
from meshwright.layout.layout import Layout
from meshwright.rules.bodies import is_dense, with_strides
from meshwright.rules.call import Operand, is_random, named_arguments
from meshwright.rules.mutation import written
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor import views
from meshwright.tensor.dist_tensor import DistTensor, local_in, local_of, whole, wrap
from meshwright.tensor.operation import agreed_seed, common_mesh
from meshwright.tensor.piece import Piece, spec_of


def store(target: Tensor, value: Tensor) -> Tensor:
    """Write `value` into `target`, which keeps its layout."""
    if target.shape != value.shape:
        if isinstance(target, DistTensor):
            raise OperatorError(
                f"A distributed tensor of shape {tuple(target.shape)} cannot be resized to "
                f"{tuple(value.shape)}.\nUse the operator's result instead of writing in place."
            )
        target.resize_(value.shape)
    if not isinstance(target, DistTensor):
        return target.copy_(whole(value))
    local = local_in(value.to(target.dtype), target.piece.spec.layout)
    if job.rank() in target.process_mesh:
        local_of(target).copy_(local)
    views.commit(target.piece)
    return target


def run_gathered(
    operator: Operator, tensors: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    mesh = common_mesh(operator, tensors)
    wholes = {id(tensor): _gather(tensor) for tensor in {id(t): t for t in tensors}.values()}
    plain_args, plain_kwargs = map_arguments((args, kwargs), Tensor, lambda t: wholes[id(t)])
    if is_random(operator):
        seed = (agreed_seed(mesh, plain_kwargs.pop("generator", None)),)
        result = randomness.seeded(seed, tensors[0].device, operator, *plain_args, **plain_kwargs)
    else:
        result = operator(*plain_args, **plain_kwargs)
    named = named_arguments(operator, args, kwargs)
    targets = find_arguments([named[name] for name in written(operator)], Tensor)
    for target in targets:
        if isinstance(target, DistTensor):
            store(target, wholes[id(target)])
    originals: dict[int, Tensor] = {id(wholes[id(target)]): target for target in targets}

    def distribute(tensor: Tensor) -> Tensor:
        if id(tensor) in originals or tensor.layout != torch.strided or tensor.is_nested:
            return originals.get(id(tensor), tensor)
        spec = spec_of(Layout(mesh, tensor.shape), tensor.dtype, tensor.stride())
        return wrap(Piece(spec, tensor if job.rank() in mesh else tensor.new_empty(0)))

    return map_arguments(result, Tensor, distribute)


def _gather(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DistTensor):
        return tensor
    gathered = whole(tensor)
    return with_strides(gathered, tensor.stride()) if is_dense(Operand.of(0, tensor)) else gathered
