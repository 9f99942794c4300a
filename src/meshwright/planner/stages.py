"""Where to cut a pipeline: into stages that take equal time, and each fit their room."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from meshwright.graph.graph import Value
from meshwright.planner.assignment import Assignment
from meshwright.planner.chain import Chain
from meshwright.planner.costs import Costs
from meshwright.rules.mutation import is_view

# The stages in which each parameter is read, and therefore held.
Homes = Mapping[Value, Sequence[int]]

_POWER = 12  # a sum of high powers minimises the largest, and then evens out the others
_OVERFLOW = 1e12


class Stages:
    """Running sums along the chain, from which the weight of any stage follows."""

    def __init__(
        self, chain: Chain, assignment: Assignment, costs: Costs, state_copies: float
    ) -> None:
        graph, operator = chain.graph, functools.cache(costs.operator)
        self._edges = np.array([0, *chain.cuts, chain.length])
        seconds, state, saved = np.zeros((3, chain.length + 1))
        local: dict[Value, int] = {}
        bases: dict[Value, Value] = {}
        for node, sharded in assignment.nodes.items():
            seconds[chain.position[node] + 1] += operator(sharded)
            for value, layout in zip(node.outputs, sharded.outputs, strict=True):
                if value and layout:
                    local[value] = layout.largest * value.dtype.itemsize
                    if is_view(node.call.operator):
                        bases[value] = bases.get(node.inputs[0], node.inputs[0])
        read = {bases.get(v, v) for node in graph.nodes if node.backward for v in node.inputs}
        for value in local:
            if value in read and value.producer and not value.producer.backward:
                saved[chain.position[value.producer] + 1] += local[value]
        for value in graph.state.keys() & chain.first_use.keys():
            copies = 1 + (1 + state_copies) * (value in graph.gradients)
            size = assignment.inputs[value].stored.largest * value.dtype.itemsize
            state[chain.first_use[value] + 1] += copies * size
        crossing = chain.crossing_bytes(local.__getitem__)[self._edges[1:-1]]
        sends = np.array(
            [0, *(costs.send(size, 0, assignment.mesh.size()) for size in crossing), 0]
        )
        self._seconds = self._between(seconds) + sends[:, None] + sends[None, :]
        self._state, self._saved = self._between(state), self._between(saved)

    def _between(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        running: NDArray[np.float64] = weights.cumsum()[self._edges]
        return running[None, :] - running[:, None]

    def cut(self, kept: Sequence[float], rooms: Sequence[float]) -> tuple[int, ...]:
        """The positions at which the stages after the first begin.

        A stage holds the share `kept` of the activations that the whole batch would leave in it.
        """
        typical = self._seconds[0, -1] / len(rooms) or 1
        forwards = np.triu(np.ones(self._seconds.shape, bool), 1)
        slowness = np.where(forwards, np.minimum(abs(self._seconds) / typical, 8) ** _POWER, np.inf)
        best = np.where(self._edges == 0, 0, np.inf)
        best[1:], trail = np.inf, []
        for share, room in zip(kept, rooms, strict=True):
            total = best[:, None] + slowness
            if room < np.inf:
                excess = np.maximum(self._state + share * self._saved - room, 0)
                total += _OVERFLOW * (excess > 0) * (1 + 1e3 * (excess / self._state[0, -1]) ** 2)
            trail.append(total.argmin(0))
            best = total.min(0)
        at, starts = len(self._edges) - 1, []
        for previous in reversed(trail[1:]):
            at = previous[at]
            starts.append(int(self._edges[at]))
        return tuple(reversed(starts))

    def rough_bytes(self, starts: Sequence[int], kept: Sequence[float]) -> list[float]:
        """What `cut` took each stage to hold."""
        at = [0, *np.searchsorted(self._edges, starts), len(self._edges) - 1]
        return [
            float(self._state[low, high] + share * self._saved[low, high])
            for low, high, share in zip(at, at[1:], kept, strict=False)
        ]


def follow_homes(chain: Chain, homes: Homes, count: int) -> tuple[int, ...]:
    """Cuts for another graph of a model whose parameters are placed already."""
    edges = [0, *chain.cuts]
    starts = [chain.length] * count
    for value, stages in homes.items():
        if value in chain.first_use:
            edge = edges[bisect.bisect_right(edges, chain.first_use[value]) - 1]
            starts[min(stages)] = min(starts[min(stages)], edge)
    return tuple(min(starts[stage:]) for stage in range(1, count))
