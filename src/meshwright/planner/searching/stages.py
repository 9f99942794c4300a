"""Where to cut a pipeline: into stages that take equal time, and each fit their room."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from meshwright.graph.graph import Value
from meshwright.planner.scripts.chain import Chain
from meshwright.planner.solver.problem import Indices, Table

# The stages in which each parameter is read, and therefore held.
Homes = Mapping[Value, Sequence[int]]

_POWER = 12  # a sum of high powers minimises the largest, and then evens out the others
_OVERFLOW = 1e12
_LONGEST = 3


class Stages:
    """From the weights of the segments between `edges`: their seconds, the seconds of a cut at each
    edge, the bytes that stay, and those that a micro-batch leaves.
    """

    def __init__(
        self, edges: Indices, seconds: Table, sends: Table, state: Table, saved: Table
    ) -> None:
        self._edges, self._sends = edges, sends
        self._seconds, self._state, self._saved = (
            np.concatenate([[0], weights.cumsum()]) for weights in (seconds, state, saved)
        )

    def cut(
        self, count: int, kept: Table | None = None, rooms: Table | None = None
    ) -> tuple[int, ...]:
        """The positions at which the stages after the first begin.

        A stage holds what `kept` micro-batches leave in it.
        """
        typical, last = self._seconds[-1] / count or 1, len(self._edges) - 1
        stops = np.arange(last + 1)
        # A stage is at most a few times as long as the usual one, in time or in segments.
        longest = (stops - np.searchsorted(self._seconds, self._seconds - _LONGEST * typical)).max()
        starts = stops[:, None] - np.arange(
            1, min(max(longest, _LONGEST * last // count), last) + 1
        )
        is_stage, starts = starts >= 0, np.maximum(starts, 0)
        seconds, state, saved = (
            running[:, None] - running[starts]
            for running in (self._seconds, self._state, self._saved)
        )
        seconds += self._sends[:, None] + self._sends[starts]
        slowness = np.where(is_stage, np.minimum(seconds / typical, 1e3) ** _POWER, np.inf)
        best, trail = np.where(stops == 0, 0, np.inf), []
        for stage in range(count):
            total = best[starts] + slowness
            if kept is not None and rooms is not None:
                excess = np.maximum(state + kept[stage] * saved - rooms[stage], 0)
                total += (
                    _OVERFLOW * (excess > 0) * (1 + 1e3 * (excess / max(self._state[-1], 1)) ** 2)
                )
            trail.append(starts[stops, total.argmin(1)])
            best = total.min(1)
        at, found = last, []
        for previous in reversed(trail[1:]):
            at = previous[at]
            found.append(int(self._edges[at]))
        return tuple(reversed(found))

    def rough_bytes(self, starts: Sequence[int], kept: Table) -> Table:
        """What `cut` takes each stage to hold."""
        at = [0, *np.searchsorted(self._edges, starts), len(self._edges) - 1]
        return np.diff(self._state[at]) + kept * np.diff(self._saved[at])


def follow_homes(chain: Chain, homes: Homes, count: int) -> tuple[int, ...]:
    """Cuts for another graph of a model whose parameters are placed already."""
    edges = [0, *chain.cuts]
    starts = [chain.length] * count
    for value, stages in homes.items():
        if value in chain.first_use:
            edge = edges[bisect.bisect_right(edges, chain.first_use[value]) - 1]
            starts[min(stages)] = min(starts[min(stages)], edge)
    return tuple(min(starts[stage:]) for stage in range(1, count))
