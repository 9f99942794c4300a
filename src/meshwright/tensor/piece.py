"""What one rank holds of a distributed tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.transfer import transfer
from meshwright.layout.boxes import contiguous_strides
from meshwright.layout.layout import Layout, Shape
from meshwright.layout.mesh import ProcessMesh
from meshwright.rules.call import Call


@dataclass(frozen=True, eq=False)
class Spec:
    """All that is known of a tensor without its data. Equal specs are nearly always one object.

    The strides are those that one process would see, since PyTorch chooses between a view and a
    copy by them. The local tensor may have any others.
    """

    layout: Layout
    dtype: torch.dtype
    strides: Shape
    offset: int


_interned_spec = functools.lru_cache(maxsize=1 << 16)(Spec)


def spec_of(
    layout: Layout, dtype: torch.dtype, strides: Sequence[int] | None = None, offset: int = 0
) -> Spec:
    strides = contiguous_strides(layout.shape) if strides is None else tuple(strides)
    return _interned_spec(layout, dtype, strides, offset)


@dataclass(slots=True)
class Origin:
    """How a view was made."""

    parent: Piece
    call: Call
    position: int  # among the call's results
    shares_memory: bool


class Piece:
    """A local tensor and its spec. It refers to no `DistTensor`, so autograd forms no cycle.

    A view that had to move data is a copy. It stays true to its base by counting the writes to
    their family: see `views`.
    """

    __slots__ = ("is_copy", "local", "origin", "seen", "spec", "writes")

    def __init__(self, spec: Spec, local: Tensor, origin: Origin | None = None) -> None:
        self.spec, self.local, self.origin = spec, local, origin
        if origin is None:
            self.writes, self.seen, self.is_copy = [0], 0, False
        else:
            self.writes = origin.parent.writes
            self.seen = self.writes[0]
            self.is_copy = origin.parent.is_copy or not origin.shares_memory


def move(local: Tensor, source: Layout, target: Layout) -> Tensor:
    """This rank's piece under another layout."""
    if source is not target:
        return transfer(source, target, local.dtype)(local)[0]
    return local if job.rank() in target.mesh else local.new_empty(0)


def gather_everywhere(local: Tensor, layout: Layout) -> Tensor:
    """The whole value on every rank of the job, those outside the mesh too."""
    own, mesh = job.current(), layout.mesh
    if mesh.size() < own.size:
        # Ranks may each name a sub-mesh of their own, as `mesh["tp"]` gives them.
        named = own.transport.gather_objects(mesh, "gather a tensor from a sub-mesh")
        askers = [rank for rank, other in enumerate(named) if other == mesh]
        if len(askers) > mesh.size():
            mesh = ProcessMesh(askers)
    return move(local, layout, Layout(mesh, layout.shape))
