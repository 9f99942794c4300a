"""Exchange with PyTorch's own `DTensor`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from meshwright.comm import job
from meshwright.errors import ArgumentError, CommunicationError
from meshwright.layout.boxes import contiguous_strides
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import REDUCTIONS, Partial, Placement, Replicate, Shard
from meshwright.tensor.creation import dtensor_from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.resharding import move_to, reshard


def from_torch_dtensor(tensor: Any) -> DistTensor:
    """A `DTensor` as a `DistTensor`, in the same placements. Uneven pieces move."""
    import torch.distributed.tensor as theirs  # takes a second to import

    if not isinstance(tensor, theirs.DTensor):
        raise ArgumentError(f"Expected a DTensor, but got a {type(tensor).__name__}.")

    def ours(placement: Any) -> Placement:
        if type(placement) is theirs.Shard:
            return Shard(placement.dim)
        is_plain = type(placement) is theirs.Partial and placement.reduce_op in REDUCTIONS
        return Partial(placement.reduce_op) if is_plain else Replicate()

    placements = [ours(placement) for placement in tensor.placements]
    pairs = zip(tensor.placements, placements, strict=True)
    sayable = [theirs.Replicate() if own == Replicate() else their for their, own in pairs]
    if sayable != list(tensor.placements):
        tensor = tensor.redistribute(placements=sayable)
    grid = tensor.device_mesh
    mesh = ProcessMesh(grid.mesh.tolist(), grid.mesh_dim_names)
    whole_terms = [theirs.Replicate() if each.is_partial() else each for each in sayable]
    joined = dtensor_from_local(tensor.to_local(grad_placements=whole_terms), mesh, placements)
    return reshard(joined, mesh, placements)


def to_torch_dtensor(tensor: DistTensor) -> Any:
    """A `DistTensor` as a `DTensor`. That splits as `torch.chunk` does, so uneven pieces move."""
    import torch.distributed.tensor as theirs

    if not isinstance(tensor, DistTensor):
        raise ArgumentError(f"Expected a DistTensor, but got a {type(tensor).__name__}.")
    if not dist.is_initialized():
        raise CommunicationError(
            "A DTensor needs a process group, and a job of one rank has none.\n"
            "Call torch.distributed.init_process_group first, or start several ranks."
        )
    given = tensor.piece.spec.layout
    # PyTorch's groups sort their ranks, so its meshes must be sorted too.
    mesh = ProcessMesh(np.reshape(sorted(given.mesh.ranks), given.mesh.shape), given.mesh.dim_names)
    states: list[AxisState] = list(given.states)
    placements: list[Any] = [
        theirs.Partial(s) if isinstance(s, str) else theirs.Replicate() for s in states
    ]
    for dim, size in enumerate(given.shape):
        axes, sizes = [axis for axis, split in given.splits.items() if split.dim == dim], [size]
        for axis in axes:
            sizes = [part for whole in sizes for part in _chunks(whole, mesh.shape[axis])]
        for axis in axes:
            states[axis], placements[axis] = Split(dim, 1, size, tuple(sizes)), theirs.Shard(dim)
    local = move_to(tensor, Layout(mesh, given.shape, states)).to_local()
    strides = contiguous_strides(given.shape)
    return theirs.DTensor.from_local(
        local.contiguous(), _device_mesh(mesh), placements, shape=tensor.shape, stride=strides
    )


def _chunks(size: int, parts: int) -> list[int]:
    full = -(-size // parts)
    return [max(min(full, size - full * index), 0) for index in range(parts)]


@functools.cache
def _device_mesh(mesh: ProcessMesh) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    ranks = torch.tensor(mesh.ranks).view(mesh.shape)
    return DeviceMesh(job.device().type, ranks, mesh_dim_names=mesh.dim_names)
