"""Shards that lie side by side in the shared memory of one host.

Each rank writes its own alone. Once all have, any of them can read the whole with no copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from meshwright.comm import job
from meshwright.comm.transport import aligned
from meshwright.layout.boxes import window_offset
from meshwright.planner.machine.costs import Residence
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_in


def shard_within(window: Tensor, tensor: Tensor, at: Residence) -> DistTensor:
    """A tensor's value, with this rank's shard copied to its place in the window."""
    start, shard = window_offset(*at, job.rank()) or 0, local_in(tensor, at.stored)
    place = _apart(window.view(-1)[start : start + shard.numel()])
    return from_piece(place.view(shard.shape).copy_(shard), at.stored)


def _apart(flat: Tensor) -> Tensor:
    """The same memory as a storage of its own, which `torch.save` and autograd go by."""
    return from_dlpack(flat.view(torch.uint8)).view(flat.dtype) if len(flat) else flat.clone()


def open_windows(residences: Sequence[tuple[Tensor, Residence]]) -> dict[int, Tensor]:
    """By the `id` of each tensor that can have one. All ranks call it.

    There is one window per group of ranks that gather together, since no shard may have two owners.
    """
    transport, starts, total = job.current().transport, {}, 0
    for tensor, at in residences:
        if not (transport.shares_memory and at.fits_window):
            continue
        stored, read = at
        place = stored.mesh.coordinate(job.rank())
        apart = [
            axis
            for axis in range(stored.mesh.ndim)
            if stored.signatures[axis] == read.signatures[axis]
        ]
        size = aligned(read.largest * tensor.dtype.itemsize)
        if place is not None:
            start = total + size * read.shard_index(place, apart)
            starts[id(tensor)] = start, read.local_shape(place), tensor.dtype
        total += size * read.mesh.size(apart)
    if not total:
        return {}
    memory = transport.share(total)
    return {
        key: _apart(memory[start:].view(dtype)[: math.prod(shape)]).view(shape)
        for key, (start, shape, dtype) in starts.items()
    }
