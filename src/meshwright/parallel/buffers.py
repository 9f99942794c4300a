"""Keeping the buffers of an eager model equal on all ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm.ledger import labels
from meshwright.comm.transfer import Batched
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh

_COMPARED_BYTES = 1 << 16


class Buffers:
    """A buffer that changed takes the value of the first rank on which it did."""

    def __init__(self, module: torch.nn.Module, mesh: ProcessMesh) -> None:
        self._module, self._mesh, self._send = module, mesh, Batched()
        self._marks = {name: _mark(buffer) for name, buffer in module.named_buffers()}

    def changed(self) -> list[str]:
        buffers = self._module.named_buffers()
        return [name for name, buffer in buffers if not _is_as(buffer, self._marks.get(name))]

    def equalise(self, changed: Sequence[Sequence[str]]) -> None:
        owners: dict[str, int] = {}
        for rank, names in zip(self._mesh.ranks, changed, strict=True):
            owners = dict.fromkeys(names, rank) | owners
        buffers = {name: self._module.get_buffer(name) for name in sorted(owners)}
        copy_from(buffers, owners, self._mesh, self._send, "buffers")
        self._marks.update({name: _mark(buffer) for name, buffer in buffers.items()})


def copy_from(
    tensors: Mapping[str, Tensor],
    owners: dict[str, int],
    mesh: ProcessMesh,
    send: Batched,
    phase: str,
) -> None:
    """Overwrite each tensor with its owner's."""
    sources = {rank: ProcessMesh([rank]) for rank in set(owners.values())}
    changes = [
        (tensor.detach(), Layout(sources[owners[name]], tensor.shape), Layout(mesh, tensor.shape))
        for name, tensor in tensors.items()
    ]
    for tensor, new in zip(
        tensors.values(), send(changes, labels(list(tensors), phase)), strict=True
    ):
        tensor.data.copy_(new)


def _mark(buffer: Tensor) -> Any:
    # Batch norm writes its statistics without counting a version, so small buffers are compared.
    if buffer.nbytes <= _COMPARED_BYTES:
        return buffer.detach().clone() if buffer.is_cpu else None
    return id(buffer), internals.version(buffer)


def _is_as(buffer: Tensor, mark: Any) -> bool:
    if isinstance(mark, Tensor):
        return torch.equal(buffer, mark)
    return buffer.nbytes > _COMPARED_BYTES and mark == (id(buffer), internals.version(buffer))
