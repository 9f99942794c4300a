"""Moving a distributed tensor between layouts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.transfer import Transfer, transfer
from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import (
    DistAttr,
    Placement,
    Replicate,
    require_mesh,
    resolve,
    to_layout,
)
from meshwright.rules.pin import pin
from meshwright.tensor.dist_tensor import (
    DistTensor,
    apply,
    from_piece,
    gradient_layout,
    layout_of,
    local_in,
    local_of,
    step_kind,
    whole,
    wrap,
)
from meshwright.tensor.piece import Piece, Spec, spec_of


def checked_layout(
    mesh: ProcessMesh, shape: Sequence[int], placements: Sequence[Placement]
) -> Layout:
    layout = to_layout(mesh, shape, placements)
    last, size = max(mesh.ranks), job.world_size()
    if last >= size:
        raise LayoutError(
            f"{mesh!r} names rank {last}, but the job has ranks 0 to {size - 1}.\n"
            f"Use those, or start more: meshwright run -n {last + 1}."
        )
    return layout


def reshard(
    t: Tensor,
    mesh: ProcessMesh | DistAttr | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> DistTensor:
    """The same value in another layout, on the same mesh or any other. It is differentiable.

    If nothing changes, the result is `t` itself; otherwise it shares no memory with `t`.

    >>> import meshwright as mw
    >>> mesh = mw.ProcessMesh([0], ["x"])
    >>> rows = mw.shard_tensor(torch.ones(4, 2), mesh, [mw.Shard(0)])
    >>> reshard(rows, mesh, [mw.Shard(-1)]).placements
    [Shard(dim=1)]
    """
    kind = step_kind.get()
    if type(t) is DistTensor and type(placements) is list and kind is None and dist_attr is None:
        # The usual call, which should cost little beside the moving of the data.
        found = _remembered(t.piece.spec, mesh, placements)
        if found is None:
            return t
        if not (t.requires_grad and torch.is_grad_enabled()):
            return wrap(Piece(found[0], found[1](local_of(t))[0]))
    if not isinstance(t, DistTensor if kind is None else Tensor):
        raise ArgumentError(
            f"reshard takes a distributed tensor, but got {_describe(t)}.\n"
            "Make one first, with mw.shard_tensor(tensor, mesh, placements)."
        )
    mesh, placements = resolve(mesh, placements, dist_attr, t.ndim)
    target = checked_layout(mesh, t.shape, placements)
    result: DistTensor = pin(t, target) if kind == "traced" else move_to(t, target)
    return result


def _describe(item: object) -> str:
    kind = f"a {type(item).__name__}"
    return f"{kind} of shape {tuple(item.shape)}" if isinstance(item, Tensor) else kind


def _remembered(spec: Spec, mesh: Any, placements: list[Any]) -> tuple[Spec, Transfer] | None:
    try:
        return _prepare(spec, mesh, tuple(placements))
    except TypeError:  # something unhashable, and so no mesh or placement: say which
        return _prepare.__wrapped__(spec, mesh, tuple(placements))


@functools.lru_cache(maxsize=4096)
def _prepare(spec: Spec, mesh: Any, placements: tuple[Any, ...]) -> tuple[Spec, Transfer] | None:
    target = checked_layout(mesh, spec.layout.shape, list(placements))
    if target is spec.layout:
        return None
    return spec_of(target, spec.dtype), transfer(spec.layout, target, spec.dtype)


def move_to(tensor: Tensor, target: Layout) -> DistTensor:
    """`reshard` for a layout. A plain tensor counts as replicated."""
    if isinstance(tensor, DistTensor) and tensor.piece.spec.layout is target:
        return tensor
    result: DistTensor = apply(_Reshard, tensor, target)
    return result


def unshard_dtensor(t: Tensor) -> Tensor:
    """The whole value as a plain tensor, on every rank of the job. A plain tensor comes back as is.

    >>> import meshwright as mw
    >>> unshard_dtensor(mw.shard_tensor([1, 2], mw.ProcessMesh([0]), [mw.Shard(0)]))
    tensor([1, 2])
    """
    if not isinstance(t, DistTensor):
        return t
    result: Tensor = t.clone() if step_kind.get() == "traced" else apply(_Unshard, t)
    return result


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, target: Layout) -> Tensor:
        source, local = layout_of(tensor, target.mesh), local_in(tensor, target)
        context.source = source if isinstance(tensor, DistTensor) else None
        return from_piece(local.clone() if source is target else local, target)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if context.source is None:
            return unshard_dtensor(gradient), None
        return move_to(gradient, gradient_layout(context.source)), None


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DistTensor) -> Tensor:
        context.source = tensor.piece.spec.layout
        result = whole(tensor)
        shared = result.untyped_storage() is local_of(tensor).untyped_storage()
        return result.clone() if shared else result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return move_to(gradient, gradient_layout(context.source))


def settle_gradient(layout: Layout, gradient: Tensor | None) -> Tensor | None:
    """A leaf's hook: its gradient is laid out as it is, and so reduced once, not at each use."""
    if gradient is None or gradient.layout != torch.strided or step_kind.get() is not None:
        return None
    return move_to(gradient, gradient_layout(layout))


DistTensor.settle_gradient = staticmethod(settle_gradient)


def mesh_or_all(mesh: ProcessMesh | None) -> ProcessMesh:
    if mesh is None:
        return ProcessMesh(list(range(job.world_size())), ["dp"])
    require_mesh(mesh)
    checked_layout(mesh, (), [Replicate()] * mesh.ndim)
    if job.rank() not in mesh:
        raise LayoutError(f"Rank {job.rank()} is not in {mesh!r}.\nCall this on its ranks alone.")
    return mesh
