"""A graph as a line of positions, along which it is cut into stages and recomputed blocks."""

from __future__ import annotations

import bisect
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from meshwright.graph.graph import Graph, Node, Value
from meshwright.planner.scripts.division import Division
from meshwright.planner.searching.repeats import Repeats


class Chain:
    """A forward node's position is its index. A backward node stands where its forward does, and a
    floating one where it is first needed.
    """

    def __init__(self, graph: Graph, division: Division, repeats: Repeats) -> None:
        self.graph, self.division = graph, division
        self.forward = [node for node in graph.nodes if not node.backward]
        self.length = max(len(self.forward), 1)
        self.position: dict[Node, int] = {}
        self.first_use: dict[Value, int] = {}
        self._place_forward()
        self._place_backward()
        self.reach = self._find_reach()
        self.crossing = self._crossing_bytes()
        # A cut may fall wherever another parameter begins, at the narrowest point before it.
        uses = sorted(
            {at for v, at in self.first_use.items() if v in graph.state and v in division.weighted}
        )
        self.cuts = [
            high - int(self.crossing[high:low:-1].argmin())
            for low, high in itertools.pairwise(uses)
        ]
        self.blocks = self._find_blocks(repeats)
        self._block_starts = [block.start for block in self.blocks]

    def _place_forward(self) -> None:
        division = self.division
        for index, node in reversed(list(enumerate(self.forward))):
            needs = [self.first_use[value] for value in node.outputs if value in self.first_use]
            floats = node in division.floating
            self.position[node] = min(needs, default=index) if floats else index
            if needs if floats else node not in division.late:
                for value in node.inputs:
                    self.first_use[value] = min(
                        self.position[node], self.first_use.get(value, self.length)
                    )

    def _place_backward(self) -> None:
        division = self.division
        numbers = list(itertools.accumulate((node.sequence for node in self.forward), max))
        for node in self.graph.nodes:
            sources = [
                v.producer
                for v in node.inputs
                if v.producer and v.producer not in division.floating
            ]
            if any(value in division.owed for value in node.outputs) and node not in division.cuts:
                self.position[node] = self.position[sources[0]]  # a term on its way to a total
            elif node.backward:
                own = min(bisect.bisect_left(numbers, node.sequence), len(numbers) - 1)
                earlier = [self.position[source] for source in sources if source.backward]
                self.position[node] = min([self.position[self.forward[own]], *earlier])

    def _find_reach(self) -> dict[Value, tuple[int, int]]:
        """The first and the last position at which each activation or its gradient is needed."""
        division = self.division
        reach: dict[Value, tuple[int, int]] = {}
        for node in self.graph.nodes:
            if node not in division.floating and node not in division.late:
                at = self.position[node]
                reach.update({v: (at, at) for v in node.outputs if v and v not in division.owed})
                for value in node.inputs:
                    if value in reach:
                        reach[value] = min(at, reach[value][0]), max(at, reach[value][1])
        return reach

    def _crossing_bytes(self) -> NDArray[np.float64]:
        """For each position, what a cut just before it would send, in either direction."""
        changes = [0.0] * (self.length + 1)
        for value, (low, high) in self.reach.items():
            if low < high:
                changes[low + 1] += value.nbytes
                changes[high + 1] -= value.nbytes
        return np.cumsum(changes)

    def _find_blocks(self, repeats: Repeats) -> list[range]:
        """The model's repeated blocks. What lies between them, if it is long, is cut by length."""
        anchored = [(at, n) for at, n in enumerate(self.forward) if n not in self.division.floating]
        blocks = []
        for name, members in itertools.groupby(anchored, lambda item: repeats.block(item[1].scope)):
            run = list(members)
            start, stop = run[0][0], run[-1][0] + 1
            products = [at for at, node in run if node.rule.flops]
            if name is not None:
                blocks.append(range(start, stop))
            elif len(products) > 1:
                # With blocks of about the root of n, the kept inputs weigh as much as one block.
                firsts = products[:: max(math.isqrt(len(products)), 2)][1:]
                inner = (bisect.bisect_right(self.cuts, at) for at in firsts)
                edges = {
                    start,
                    stop,
                    *(self.cuts[at - 1] for at in inner if at and self.cuts[at - 1] > start),
                }
                blocks += itertools.starmap(range, itertools.pairwise(sorted(edges)))
        return blocks

    def block_of(self, node: Node) -> int | None:
        at = bisect.bisect_right(self._block_starts, self.position[node]) - 1
        return at if at >= 0 and self.position[node] in self.blocks[at] else None
