"""Collectives for the user's own loop, whose gradients suit the mean over ranks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.ledger import Label
from meshwright.comm.transfer import Transfer
from meshwright.comm.transport import combine
from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.layout import Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Partial
from meshwright.parallel.team import DONE, team_of
from meshwright.tensor.dist_tensor import DistTensor, apply
from meshwright.tensor.piece import move
from meshwright.tensor.resharding import mesh_or_all


def _plain(value: Any, name: str) -> Tensor:
    if isinstance(value, DistTensor):
        raise ArgumentError(
            f"{name} takes each rank's own tensor, but this one is distributed.\n"
            "It has a global value already: use mw.unshard_dtensor."
        )
    return torch.as_tensor(value, device=None if isinstance(value, Tensor) else job.device())


def _from_the_unfinished(
    tensor: Tensor, mesh: ProcessMesh, name: str
) -> list[Tensor | None] | None:
    """Wait for ranks that still need parameters. Within `join` some may be done, and make no call;
    the tensors of the others then travel with the round.
    """
    team = team_of(mesh)
    words = team.meet(f"calling {name}", tensor.detach().cpu().clone() if team.is_joining else None)
    if not team.is_joining:
        return None
    return [word.offer.to(tensor.device) if word.point != DONE else None for word in words]


def all_reduce(tensor: Any, op: str = "sum", mesh: ProcessMesh | None = None) -> Tensor:
    """A new tensor, reduced over ranks: for metrics and counts. It has no gradient.

    >>> all_reduce(torch.tensor([1, 2]), "max")
    tensor([1, 2])
    """
    mesh, tensor = mesh_or_all(mesh), _plain(tensor, "all_reduce").detach()
    Partial(op)
    offered = _from_the_unfinished(tensor, mesh, "all_reduce")
    if offered is None:
        terms = Layout(mesh, tensor.shape, [op] * mesh.ndim)
        return move(tensor, terms, terms.replicated())
    present = (term for term in offered if term is not None)
    return functools.reduce(lambda a, b: combine(op, a, b, torch.empty_like(a)), present).clone()


def global_mean(total: Any, count: Any, mesh: ProcessMesh | None = None) -> Tensor:
    """The sum over all ranks divided by the count over all ranks.

    As the loss of a data-parallel model, it gives the gradients of one process.

    >>> global_mean(torch.tensor(3.0), 2)
    tensor(1.5000)
    """
    mesh, total = mesh_or_all(mesh), _plain(total, "global_mean")
    total = total if total.is_floating_point() else total.to(torch.get_default_dtype())
    own = torch.broadcast_tensors(
        total.double(), _plain(count, "global_mean").to(total.device).double()
    )
    sums = all_reduce(torch.stack(own), "sum", mesh)
    return (_standing_for(own[0], sums[0], mesh) / _standing_for(own[1], sums[1], mesh)).to(
        total.dtype
    )


def gather(tensor: Tensor, mesh: ProcessMesh | None = None) -> Tensor:
    """Every rank's rows, joined in rank order. Their numbers may differ.

    A loss that all ranks compute from it gives the gradients of one process.

    >>> gather(torch.ones(2))
    tensor([1., 1.])
    """
    mesh, tensor = mesh_or_all(mesh), torch.atleast_1d(_plain(tensor, "gather"))
    offered = _from_the_unfinished(tensor, mesh, "gather")
    if offered is None:
        rows, sizes = joined_rows(tensor.detach(), mesh, Label("gather"))
    else:
        rows = torch.cat([part for part in offered if part is not None])
        sizes = [0 if part is None else len(part) for part in offered]
    if not tensor.requires_grad:
        return rows
    start = sum(sizes[: mesh.ranks.index(job.rank())])
    own = _standing_for(tensor, tensor.detach(), mesh)
    return torch.cat([rows[:start], own, rows[start + len(tensor) :]])


def joined_rows(rows: Tensor, mesh: ProcessMesh, label: Label) -> tuple[Tensor, list[int]]:
    """All ranks' rows, and how many each gave."""
    kinds = job.current().transport.gather_objects(
        (tuple(rows.shape), rows.dtype), "gather", mesh.ranks
    )
    if len({(shape[1:], dtype) for shape, dtype in kinds}) > 1:
        raise LayoutError(
            f"The ranks' tensors are {kinds}.\nThey may differ in their first dimension alone."
        )
    sizes = [shape[0] for shape, _ in kinds]
    split = Split(0, 1, sum(sizes), tuple(sizes))
    layout = Layout(mesh, (sum(sizes), *rows.shape[1:]), [split] * mesh.ndim)
    return Transfer([(layout, layout.replicated(), rows.dtype)], [label])(rows)[0], sizes


class _Standing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, value: Tensor, ranks: int) -> Tensor:
        context.ranks = ranks
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.ranks, None, None


def _standing_for(own: Tensor, value: Tensor, mesh: ProcessMesh) -> Tensor:
    """`value`, whose gradient goes to `own`, scaled up by what the mean over ranks divides by."""
    result: Tensor = apply(_Standing, own, value, mesh.size())
    return result
