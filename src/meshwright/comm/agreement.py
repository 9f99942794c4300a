"""Making ranks decide alike in code that each of them runs."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from meshwright.comm import job
from meshwright.randomness import RandomState


@contextmanager
def following_rank_zero() -> Iterator[None]:
    """In the block, every rank draws rank 0's random numbers.

    A stream that was equal to rank 0's moves on with it. Any other is put back afterwards.
    """
    if job.world_size() == 1:
        yield
        return
    own = RandomState.read()
    leader = job.current().transport.broadcast(own, "share the random state")
    if leader != own:
        leader.install()
    try:
        yield
    finally:
        if leader != own:
            RandomState.read().where(map(operator.eq, leader, own), own).install()
