"""Making distributed tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import job
from meshwright.errors import ArgumentError, LayoutError, OperatorError
from meshwright.layout.layout import AxisState, Layout, Shape, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import DistAttr, FactorShard, Placement, Shard, resolve
from meshwright.rules.call import named_arguments
from meshwright.rules.rule import aten
from meshwright.tensor.dist_tensor import (
    DistTensor,
    apply,
    from_piece,
    gradient_layout,
    local_in,
    local_of,
    refuse_tracing,
    step_kind,
)
from meshwright.tensor.piece import move
from meshwright.tensor.resharding import checked_layout, move_to, reshard

Where = ProcessMesh | DistAttr | None

_CONSTANTS = {aten.zeros.default: 0, aten.ones.default: 1, aten.empty.memory_format: 0}


def shard_tensor(
    data: Any,
    mesh: Where = None,
    placements: Sequence[Placement] | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> DistTensor:
    """A distributed tensor whose global value is `data`, under `Partial` too. It is a copy.

    Where ranks pass different values, those of the mesh's lowest rank win. A parameter gives a
    parameter and a leaf a leaf; the result of a computation stays connected to it.

    >>> import meshwright as mw
    >>> shard_tensor(torch.zeros(5, 2), mw.ProcessMesh([0], ["x"]), [mw.Shard(0)]).shape
    torch.Size([5, 2])
    """
    data = _as_tensor(data)
    mesh, placements = resolve(mesh, placements, dist_attr, data.ndim)
    if step_kind.get() is not None:
        return reshard(data, mesh, placements)
    layout = checked_layout(mesh, data.shape, placements)
    if not data.is_leaf:
        return move_to(data, layout)
    source = Layout(ProcessMesh([min(mesh.ranks)]), data.shape)
    if isinstance(data, DistTensor):
        source = data.piece.spec.layout
    local = move(local_of(data).to(job.device()), source, layout)
    result = from_piece(local.clone() if source is layout else local, layout)
    if isinstance(data, torch.nn.Parameter):
        return torch.nn.Parameter(result, data.requires_grad)  # type: ignore[return-value]
    return result.requires_grad_(data.requires_grad)


def _as_tensor(data: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"The data is a {type(data).__name__} that makes no tensor: {error}\n"
            "Pass a tensor, an array or nested lists of numbers."
        ) from None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        kind = "on the meta device" if tensor.is_meta else "sparse, nested or quantized"
        raise ArgumentError(f"The data is {kind}.\nPass a dense tensor that holds its values.")
    return tensor


def dtensor_from_fn(
    fn: Callable[..., Tensor],
    mesh: Where = None,
    placements: Any = None,
    *args: Any,
    dist_attr: DistAttr | None = None,
    **kwargs: Any,
) -> DistTensor:
    """`shard_tensor(fn(*args, **kwargs), ...)`. A constant factory builds each rank's piece alone.

    >>> import meshwright as mw
    >>> dtensor_from_fn(torch.full, mw.ProcessMesh([0]), [mw.Shard(0)], (3,), 7).tolist()
    [7, 7, 7]
    """
    if not isinstance(mesh, ProcessMesh) and (dist_attr or isinstance(mesh, DistAttr)):
        # A DistAttr stands for two arguments, so the factory's own begin earlier.
        leading = [placements] if dist_attr is None else [mesh, placements]
        args = (*(item for item in leading if item is not None), *args)
        mesh, placements = dist_attr or mesh, None
    with _Piecewise(mesh, placements):
        data = fn(*args, **kwargs)
    if isinstance(data, DistTensor) and data.is_leaf:
        return reshard(data.detach(), mesh, placements).requires_grad_(data.requires_grad)
    return shard_tensor(data, mesh, placements)


class _Piecewise(internals.TorchDispatchMode):
    """Constant factories give distributed tensors."""

    def __init__(self, mesh: Where, placements: Sequence[Placement] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._where = mesh, placements

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = named_arguments(operator, args, kwargs or {})
        if operator not in _CONSTANTS and operator is not aten.full.default:
            return operator(*args, **kwargs or {})
        try:
            mesh, placements = resolve(*self._where, None, len(named["size"]))
            layout = checked_layout(mesh, named["size"], placements)
        except LayoutError:  # this may not be the result; if it is, the caller will say so
            return operator(*args, **kwargs or {})
        dtype = operator([0], *args[1:], **kwargs or {}).dtype
        value, place = (
            named["fill_value"] if "fill_value" in named else _CONSTANTS[operator],
            mesh.coordinate(job.rank()),
        )
        if place and any(place[axis] for axis, op in layout.partial.items() if op == "sum"):
            value = 0
        shape = (0,) if place is None else layout.local_shape(place)
        return from_piece(torch.full(shape, value, dtype=dtype, device=job.device()), layout)


def dtensor_from_local(
    local: Tensor,
    mesh: Where = None,
    placements: Sequence[Placement] | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> DistTensor:
    """A distributed tensor from each rank's piece, whose memory it shares. Pieces may be uneven.

    All ranks of the job call it; what a rank outside the mesh passes is ignored. Ranks that
    replicate must pass equal values.

    >>> import meshwright as mw
    >>> dtensor_from_local(torch.ones(3), mw.ProcessMesh([0]), [mw.Partial()]).placements
    [Partial(op='sum')]
    """
    refuse_tracing("dtensor_from_local")
    if isinstance(local, DistTensor):
        raise ArgumentError("local is distributed already.\nUse mw.reshard, or its to_local().")
    own = job.current()
    where = dist_attr or mesh
    grid = where.mesh if isinstance(where, DistAttr) else where
    local = _as_tensor([] if local is None else local)
    told = own.transport.gather_objects(
        (grid, tuple(local.shape), local.dtype, local.requires_grad, repr((where, placements))),
        "dtensor_from_local",
    )
    first = told[grid.ranks[0] % own.size] if isinstance(grid, ProcessMesh) else told[own.rank]
    mesh, placements = resolve(mesh, placements, dist_attr, len(first[1]))
    checked_layout(
        mesh, first[1], [Shard(p.dim) if isinstance(p, Shard) else p for p in placements]
    )
    pieces = {rank: told[rank] for rank in mesh.ranks}
    if any(
        (kind[0], len(kind[1]), kind[2]) != (mesh, len(first[1]), first[2])
        for kind in pieces.values()
    ):
        found = {rank: f"{kind[2]}{list(kind[1])} on {kind[0]}" for rank, kind in pieces.items()}
        raise LayoutError(f"The ranks' pieces are {found}.\nGive them one mesh, dtype and ndim.")
    if len({kind[4] for kind in pieces.values()}) > 1:
        raise LayoutError(
            f"The ranks passed {[k[4] for k in pieces.values()]}.\nGive all one layout."
        )
    layout = _joined(mesh, placements, {rank: kind[1] for rank, kind in pieces.items()})
    if own.rank not in mesh:
        # Backward must run here too, or it would stop at the next reshard.
        local = local.flatten()[:0].to(first[2])
        local = local.requires_grad_() if first[3] and not local.requires_grad else local
    return join_pieces(local, layout)


def join_pieces(local: Tensor, layout: Layout) -> DistTensor:
    result: DistTensor = apply(_FromLocal, local, layout)
    return result


DistTensor.join_pieces = join_pieces


def _joined(mesh: ProcessMesh, placements: Sequence[Placement], pieces: dict[int, Shape]) -> Layout:
    """The layout in which each rank holds a piece of its shape."""
    shape = list(pieces[mesh.ranks[0]])
    dims = {a: p.dim % len(shape) for a, p in enumerate(placements) if isinstance(p, Shard)}
    uneven: dict[int, AxisState] = {}
    for dim in set(dims.values()):
        axes = [axis for axis in dims if dims[axis] == dim]
        sizes = tuple(pieces[rank][dim] for rank in mesh.group((0,) * mesh.ndim, axes))
        shape[dim] = sum(sizes)
        if not any(isinstance(placements[axis], FactorShard) for axis in axes):
            uneven |= dict.fromkeys(axes, Split(dim, 1, shape[dim], sizes))
    layout = checked_layout(mesh, shape, placements).replace(uneven)
    for rank, piece in pieces.items():
        expected = layout.local_shape(mesh.coordinate(rank) or ())
        if piece != expected:
            raise LayoutError(
                f"Rank {rank} holds a piece of shape {piece}, but under {list(placements)} the "
                f"others imply {expected}.\nPieces may differ only along a dimension that is split."
            )
    return layout


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, layout: Layout) -> Tensor:
        result = from_piece(local.detach().resolve_conj().resolve_neg(), layout)
        context.layout = layout
        if set(layout.partial.values()) - {"sum"}:
            context.save_for_backward(local, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = context.layout
        own = move_to(gradient, gradient_layout(layout)).to_local()
        if context.saved_tensors:
            if len(set(layout.partial.values())) > 1:
                raise OperatorError(
                    f"The pieces of {layout} have no gradient, since it mixes reductions.\n"
                    "Reduce one axis at a time."
                )
            # As for `amax`, the ranks that hold the extreme share its gradient.
            local, result = context.saved_tensors
            wins = (local == local_in(result, gradient_layout(layout))).to(own.dtype)
            counted = layout.replace(dict.fromkeys(layout.partial, "sum"))
            own = own * wins / move(wins, counted, gradient_layout(layout))
        return own, None
