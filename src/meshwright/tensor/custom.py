"""The user's own operations: a function of local pieces, or a rule for an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import job
from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Placement, Replicate
from meshwright.rules.notation import parse_rule
from meshwright.rules.rule import rule
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor import dispatch, views
from meshwright.tensor.creation import dtensor_from_local
from meshwright.tensor.dist_tensor import DistTensor, layout_of, refuse_tracing, to_local
from meshwright.tensor.resharding import checked_layout, move_to

Placements = Sequence[Placement]


def register_rule(
    operator: Any, notation: str, *, reduced: str = "", reduction: str = "sum"
) -> None:
    """Say how an operator may be split, eagerly and under `to_static`.

    `notation` labels the dimensions of each tensor argument and result. `_` is a dimension that
    must stay whole, and a leading `...` stands for any number. A label that a result lacks stays
    whole too, unless it is in `reduced`; the result is then a partial `reduction`.

    >>> @torch.library.custom_op("docs::product", mutates_args=())
    ... def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    ...     return left @ right
    >>> _ = product.register_fake(lambda left, right: left @ right)
    >>> register_rule(product, "m k, k n -> m n", reduced="k")
    """
    found = internals.find_operator(operator)
    if found is None:
        raise ArgumentError(
            f"{operator!r} is not a PyTorch operator.\nPass the result of torch.library.custom_op "
            "or a member of torch.ops. For a plain function, use mw.local_map."
        )
    rule(found)(parse_rule(notation, reduced, reduction))
    dispatch.forget()


def local_map(
    fn: Callable[..., Any],
    out_placements: Placements | Sequence[Placements | None],
    in_placements: Sequence[Placements | None] | None = None,
    mesh: ProcessMesh | None = None,
) -> Callable[..., Any]:
    """A function of distributed tensors that calls `fn` on each rank's pieces.

    Positional arguments are first resharded to `in_placements`, where an entry is not None. The
    results are pieces in `out_placements`: one list, or one per result. Gradients flow to the
    arguments, so pass weights as arguments and not in a closure.

    >>> import meshwright as mw
    >>> rows = mw.shard_tensor([[1, 2], [3, 4]], mw.ProcessMesh([0]), [mw.Shard(0)])
    >>> local_map(lambda piece: piece.sum(0), [mw.Partial()])(rows).tolist()
    [4, 6]
    """
    if not isinstance(out_placements, list | tuple):
        raise ArgumentError(f"out_placements must be a list, such as [{out_placements!r}].")
    returns_one = all(isinstance(entry, Placement) for entry in out_placements)
    wanted: Sequence[Any] = [out_placements] if returns_one else out_placements

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        refuse_tracing("local_map")
        grid = mesh or _mesh_of(find_arguments((args, kwargs), DistTensor))
        if grid is None:
            return fn(*args, **kwargs)
        # Where ranks compute different results, each adds to the gradient of what they share.
        varying = {a for entry in wanted for a, p in enumerate(entry or ()) if p != Replicate()}

        lent: list[tuple[Tensor, Tensor, int]] = []

        def piece(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DistTensor) and not tensor.requires_grad:
                return tensor
            _mesh_of([tensor], grid)
            local = to_local(move_to(tensor, layout_of(tensor, grid)), varying)
            lent.append((tensor, local, internals.version(local)))
            return local

        pieces = map_arguments((_arrange(args, in_placements, grid), kwargs), Tensor, piece)
        if job.rank() in grid:
            results = fn(*pieces[0], **pieces[1])
            for tensor, local, version in lent:
                if isinstance(tensor, DistTensor) and internals.version(local) != version:
                    views.commit(tensor.piece)
                    torch.autograd.graph.increment_version(tensor)
        else:
            nothing = sum((t.sum() for t in find_arguments(pieces, Tensor)), torch.empty(0))
            results = nothing if returns_one else [nothing] * len(wanted)
        listed = results if isinstance(results, list | tuple) else [results]
        if len(listed) != len(wanted):
            raise LayoutError(
                f"The function returned {len(listed)} results, but out_placements describes "
                f"{len(wanted)}.\nGive one list of placements per result, or None for a plain one."
            )
        joined = [_join(*pair, grid, varying) for pair in zip(listed, wanted, strict=True)]
        return tuple(joined) if listed is results else joined[0]

    return mapped


def _mesh_of(tensors: Sequence[Tensor], *given: ProcessMesh) -> ProcessMesh | None:
    meshes = [*given, *(t.process_mesh for t in tensors if isinstance(t, DistTensor))]
    if len(set(meshes)) > 1:
        raise LayoutError(
            f"The arguments of local_map lie on different meshes: {list(dict.fromkeys(meshes))}.\n"
            "Move them to one first, with mw.reshard."
        )
    return meshes[0] if meshes else None


def _arrange(
    args: Sequence[Any], placements: Sequence[Placements | None] | None, mesh: ProcessMesh
) -> Sequence[Any]:
    if placements is None:
        return args
    if len(placements) != len(args):
        raise LayoutError(
            f"in_placements has {len(placements)} entries for {len(args)} arguments.\n"
            "Give a list of placements for each, or None to leave one as it is."
        )
    return [
        arg if entry is None else move_to(arg, checked_layout(mesh, arg.shape, entry))
        for arg, entry in zip(args, placements, strict=True)
    ]


def _join(result: Any, placements: Placements | None, mesh: ProcessMesh, varying: set[int]) -> Any:
    if placements is None:
        return result
    if not isinstance(result, Tensor):
        raise ArgumentError(f"The function returned {result!r}.\nGive it None in out_placements.")
    place = mesh.coordinate(job.rank())
    repeats = place and any(
        place[a] for a, p in enumerate(placements) if a in varying and p == Replicate()
    )
    if repeats and result.requires_grad:
        # The ranks' gradients are added up, so a result that they all compute counts on one alone.
        result = torch.where(result.new_ones((), dtype=torch.bool), result.detach(), result)
    return dtensor_from_local(result, mesh, placements)
