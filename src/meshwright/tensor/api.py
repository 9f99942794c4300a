"""Making distributed tensors, and moving them between layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Placement, to_layout
from meshwright.tensor.dist_tensor import (
    DistTensor,
    apply,
    from_piece,
    gradient_layout,
    layout_of,
    local_in,
    whole,
)


def checked_layout(
    mesh: ProcessMesh, shape: Sequence[int], placements: Sequence[Placement]
) -> Layout:
    layout = to_layout(mesh, shape, placements)
    if max(mesh.ranks) >= job.world_size():
        raise LayoutError(
            f"{mesh!r} names rank {max(mesh.ranks)}, but the job has ranks 0 to "
            f"{job.world_size() - 1}.\n"
            f"Use those, or start more: meshwright run -n {max(mesh.ranks) + 1}."
        )
    return layout


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, target: Layout) -> Tensor:
        context.source = layout_of(tensor, target.mesh)
        local = local_in(tensor, target)
        return from_piece(local.clone() if context.source is target else local, target)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return move_to(gradient, gradient_layout(context.source)), None


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DistTensor) -> Tensor:
        context.source = tensor.piece.spec.layout
        return whole(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return move_to(gradient, gradient_layout(context.source))


def shard_tensor(data: Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> DistTensor:
    """A distributed tensor whose global value is `data`."""
    layout = checked_layout(mesh, data.shape, placements)
    result = from_piece(local_in(data, layout).clone(), layout)
    result.requires_grad_(data.requires_grad)
    return result


def reshard(tensor: Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> DistTensor:
    """The same value in another layout."""
    if not isinstance(tensor, DistTensor):
        raise ArgumentError("reshard takes a distributed tensor.\nMake one with mw.shard_tensor.")
    return move_to(tensor, checked_layout(mesh, tensor.shape, placements))


def move_to(tensor: Tensor, target: Layout) -> DistTensor:
    if isinstance(tensor, DistTensor) and tensor.piece.spec.layout is target:
        return tensor
    result: DistTensor = apply(_Reshard, tensor, target)
    return result


def unshard_dtensor(tensor: Tensor) -> Tensor:
    """The whole value as a plain tensor, on every rank. A plain tensor comes back as it is."""
    result: Tensor = apply(_Unshard, tensor) if isinstance(tensor, DistTensor) else tensor
    return result
