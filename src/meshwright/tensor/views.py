"""Keeping views true to their bases where they cannot share memory.

`x[3]` of a tensor that is split by rows is a copy. A write to it is carried back to `x`, and after
a write to `x` it is made again when it is next read.
"""

from __future__ import annotations

from meshwright.errors import OperatorError
from meshwright.rules.mutation import write_back
from meshwright.tensor.dist_tensor import local_in, wrap
from meshwright.tensor.piece import Piece


def refresh(piece: Piece) -> None:
    """Catch up with writes to the piece's family."""
    origin = piece.origin
    if origin is None or piece.seen == piece.writes[0]:
        return
    again = origin.call.local().run([wrap(origin.parent)])
    fresh = (again if origin.call.returns_one else again[origin.position]).piece
    piece.local, piece.origin, piece.seen = fresh.local, fresh.origin, fresh.seen


def commit(piece: Piece) -> None:
    """Carry a write to `piece` back to its base."""
    chain = [piece]
    while (origin := piece.origin) is not None:
        parent, call = origin.parent, origin.call
        if not origin.shares_memory:
            updated = write_back(call, origin.position, wrap(parent), wrap(piece))
            if updated is None:
                raise OperatorError(
                    f"A write to the result of {call.name} cannot reach its base, which is laid "
                    f"out as {parent.spec.layout}.\nWrite to a clone, or replicate the base first."
                )
            parent.local.copy_(local_in(updated, parent.spec.layout))
        chain.append(piece := parent)
    piece.writes[0] += 1
    for member in chain:
        member.seen = piece.writes[0]
