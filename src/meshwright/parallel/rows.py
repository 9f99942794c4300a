"""Gradients of which few rows are not zero, such as an embedding's. Only those rows travel."""

from __future__ import annotations

import torch
from torch import Tensor

from meshwright.comm.ledger import Label
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.collectives import joined_rows

FEW = 1 / 4  # of a table's rows, over all ranks
_SMALL_BYTES = 1 << 21  # below this, the further messages cost more than the zeros
_SAMPLE = 64


def filled_rows(gradient: Tensor) -> Tensor | None:
    """The rows of a dense matrix that hold anything, or None if it is not worth the search.

    On a GPU the search would make the host wait.
    """
    is_table = gradient.ndim == 2 and gradient.stride() == (gradient.shape[1], 1)
    is_plain = gradient.is_cpu and gradient.is_floating_point() and not gradient.is_neg()
    if not (is_table and is_plain and gradient.nbytes >= _SMALL_BYTES):
        return None
    bits = gradient.detach().view(torch.uint8)  # far quicker to search than numbers
    sample = bits[:: max(len(bits) // _SAMPLE, 1)].amax(1)
    return None if sample.count_nonzero() > FEW * len(sample) else bits.amax(1).nonzero().flatten()


def sparse_mean(
    places: Tensor, values: Tensor, shape: torch.Size, mesh: ProcessMesh, label: Label
) -> Tensor:
    """The mean over ranks of tensors that hold `values` at `places`, one index to a row."""
    places, values = (joined_rows(rows, mesh, label)[0] for rows in (places, values))
    terms = torch.sparse_coo_tensor(places.t(), values / mesh.size(), shape, check_invariants=False)
    return terms.coalesce()
