"""Distributing a module's parameters by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from meshwright import internals
from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Replicate, require_mesh
from meshwright.tensor.creation import shard_tensor
from meshwright.tensor.dist_tensor import DistTensor, placed_by_assignment


def shard_layer(
    module: Module,
    mesh: ProcessMesh,
    shard_fn: Callable[[str, Module, ProcessMesh], object] | None = None,
) -> Module:
    """Call `shard_fn(name, submodule, mesh)` on each submodule, and replicate what is left.

    Parameters and buffers keep their identity, so ties and an existing optimizer still hold.

    >>> import meshwright as mw
    >>> def by_rows(name, layer, mesh):
    ...     layer.weight = mw.shard_tensor(layer.weight, mesh, [mw.Shard(0)])
    >>> layer = shard_layer(torch.nn.Linear(4, 6), mw.ProcessMesh([0]), by_rows)
    >>> layer.weight.placements, layer.bias.placements
    ([Shard(dim=0)], [Replicate()])
    """
    if not isinstance(module, Module):
        raise ArgumentError(f"module must be a torch.nn.Module, but is a {type(module).__name__}.")
    require_mesh(mesh)
    before = list(slots_of(module))
    assigned = _call_on_each(module, mesh, shard_fn) if shard_fn is not None else {}
    placed: dict[int, tuple[str, DistTensor]] = {}
    for path, owner, name, old in before:
        new = assigned.get(id(old), getattr(owner, name, None))
        if new is not old and isinstance(new, DistTensor) and new.shape == old.shape:
            first_path, first = placed.setdefault(id(old), (path, new))
            if first.piece.spec.layout is not new.piece.spec.layout:
                raise LayoutError(
                    f"{first_path} and {path} are tied, but were placed as {first.placements} and "
                    f"{new.placements}.\nGive both one layout, or place only one of them."
                )
            setattr(owner, name, old)
    for *_, old in before:
        if id(old) in placed:
            _take_over(old, placed.pop(id(old))[1])
    for *_, tensor in list(slots_of(module)):
        if not isinstance(tensor, DistTensor):
            _take_over(tensor, shard_tensor(tensor, mesh, [Replicate()] * mesh.ndim))
    return module


def _call_on_each(
    module: Module, mesh: ProcessMesh, shard_fn: Callable[[str, Module, ProcessMesh], object]
) -> dict[int, DistTensor]:
    """Returns what `shard_fn` assigned to the `.data` of tensors, by their ids."""
    assigned: dict[int, DistTensor] = {}
    token = placed_by_assignment.set(assigned)
    try:
        for name, submodule in list(module.named_modules()):
            result = shard_fn(name, submodule, mesh)
            if isinstance(result, DistTensor) and all(
                result is not s.tensor for s in slots_of(submodule)
            ):
                raise ArgumentError(
                    f"shard_fn returned a tensor for {name or 'the module'}, and did not use it.\n"
                    "Assign it, as in layer.weight = mw.shard_tensor(layer.weight, ...)."
                )
    finally:
        placed_by_assignment.reset(token)
    return assigned


class Slot(NamedTuple):
    """A place in which a module holds a tensor."""

    path: str
    owner: Module
    name: str
    tensor: Tensor


def slots_of(module: Module, attributes: bool = False) -> Iterator[Slot]:
    """Of parameters and buffers; with `attributes`, of other leaf tensors too."""
    for prefix, owner in module.named_modules():
        own = owner.named_parameters(recurse=False, remove_duplicate=False)
        plain = [(n, v) for n, v in vars(owner).items() if isinstance(v, Tensor) and v.is_leaf]
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in *own, *buffers, *(plain if attributes else ()):
            yield Slot(f"{prefix}.{name}".lstrip("."), owner, name, tensor)


def _take_over(tensor: Tensor, new: DistTensor) -> None:
    gradient = tensor.grad
    trains = new.requires_grad if isinstance(new, torch.nn.Parameter) else tensor.requires_grad
    internals.become(tensor, new.detach())
    vars(tensor).pop("placed_by_planner", None)
    tensor.requires_grad_(trains)
    if gradient is not None:
        with torch.no_grad():
            tensor.grad = shard_tensor(gradient, new.process_mesh, new.placements)
