"""Costs on variables and on pairs of them, and usages that are live for a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Indices = NDArray[np.intp]
Picks = dict[int, int]


class Solution(NamedTuple):
    """Without `fits`, nothing was found within the limit, and these picks came nearest."""

    picks: Picks
    cost: float
    lower_bound: float
    fits: bool = True


class Usage(NamedTuple):
    """What a variable holds under each of its options, from `start` until just before `stop`."""

    variable: int
    start: int
    stop: int
    sizes: Table


class Problem:
    """An infinite cost forbids an option, or a pair of options.

    >>> from meshwright.planner.solver import solve
    >>> problem = Problem(limit=10)
    >>> for start in 0, 1:
    ...     variable = problem.add_variable(2)
    ...     problem.add_cost(variable, np.array([1.0, 2.0 + start]))
    ...     problem.add_usage(variable, start, 3, np.array([6.0, 3.0]))
    >>> solve(problem)[:2]
    ({0: 1, 1: 0}, 3.0)
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.costs: dict[int, Table] = {}
        self.edges: dict[int, dict[int, Table]] = {}  # both ways round; rows belong to the first
        self.usages: list[Usage] = []
        self.limit = limit

    def add_variable(self, options: int) -> int:
        variable = len(self.costs)
        self.costs[variable], self.edges[variable] = np.zeros(options), {}
        return variable

    def add_cost(self, variable: int, costs: Table) -> None:
        self.costs[variable] = self.costs[variable] + costs

    def add_edge(self, first: int, second: int, table: Table) -> None:
        if first == second:
            self.add_cost(first, table.diagonal())
        else:
            earlier = self.edges[first].get(second)
            self.set_edge(first, second, table if earlier is None else table + earlier)

    def set_edge(self, first: int, second: int, table: Table) -> None:
        self.edges[first][second], self.edges[second][first] = table, table.T

    def add_usage(self, variable: int, start: int, stop: int, sizes: Table) -> None:
        if start < stop:
            self.usages.append(Usage(variable, start, stop, sizes))

    def copy(self) -> Problem:
        other = Problem(self.limit)
        other.costs, other.usages = dict(self.costs), list(self.usages)
        other.edges = {variable: dict(edges) for variable, edges in self.edges.items()}
        return other

    def remove(self, variable: int) -> tuple[Table, dict[int, Table]]:
        for neighbour in self.edges[variable]:
            del self.edges[neighbour][variable]
        return self.costs.pop(variable), self.edges.pop(variable)

    def pairs(self) -> list[tuple[int, int, Table]]:
        """Each edge once."""
        return [(a, b, t) for a, edges in self.edges.items() for b, t in edges.items() if a < b]

    def cost(self, picks: Picks) -> float:
        return float(
            sum(costs[picks[variable]] for variable, costs in self.costs.items())
            + sum(table[picks[first], picks[second]] for first, second, table in self.pairs())
        )

    def peak(self, picks: Picks) -> float:
        changes: dict[int, float] = {}
        for variable, start, stop, sizes in self.usages:
            changes[start] = changes.get(start, 0) + sizes[picks[variable]]
            changes[stop] = changes.get(stop, 0) - sizes[picks[variable]]
        return float(np.cumsum([0, *(changes[time] for time in sorted(changes))]).max())
