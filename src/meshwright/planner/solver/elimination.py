"""Exact elimination of variables with at most two neighbours, and the search that it allows."""

from __future__ import annotations

import random
from collections.abc import Container, Iterable

from meshwright.planner.solver.problem import Picks, Problem, Table

_LARGEST_JOINT = 1 << 22  # entries of the table over a variable and its two neighbours


class Elimination:
    """Removes variables from a problem, and picks for them once the others are picked."""

    def __init__(self, problem: Problem, keep: Container[int] = ()) -> None:
        self._problem, self._keep = problem, keep
        self.constant = 0.0  # the cost that has left the problem
        self._removed: list[tuple[int, int | tuple[Table, dict[int, Table]]]] = []

    def hold(self, variable: int, pick: int) -> list[int]:
        """Settle a variable. Returns its neighbours."""
        costs, edges = self._problem.remove(variable)
        self.constant += costs[pick]
        for neighbour, table in edges.items():
            self._problem.add_cost(neighbour, table[pick])
        self._removed.append((variable, pick))
        return list(edges)

    def spread(self, start: Iterable[int]) -> None:
        """Remove those of `start` that can go exactly, and all that can go after them."""
        problem, pending = self._problem, list(start)
        while pending:
            variable = pending.pop()
            if variable not in problem.costs or variable in self._keep:
                continue
            if len(problem.costs[variable]) == 1:
                pending += self.hold(variable, 0)
            elif len(problem.edges[variable]) <= 2:
                pending += self._minimise(variable)

    def _minimise(self, variable: int) -> list[int]:
        problem = self._problem
        costs, edges = problem.costs[variable], problem.edges[variable]
        if not edges:
            self.constant += costs.min()
        elif len(edges) == 1:
            ((neighbour, table),) = edges.items()
            problem.add_cost(neighbour, (costs[:, None] + table).min(0))
        elif len(edges) == 2:
            (first, one), (second, other) = edges.items()
            if one.size * other.shape[1] > _LARGEST_JOINT:
                return []
            joint = (costs[:, None] + one)[:, :, None] + other[:, None, :]
            problem.add_edge(first, second, joint.min(0))
        self._removed.append((variable, problem.remove(variable)))
        return list(edges)

    def restore(self, given: Picks) -> Picks:
        picks = dict(given)
        for variable, rule in reversed(self._removed):
            if not isinstance(rule, int):
                total, edges = rule
                for other, table in edges.items():
                    total = total + table[:, picks[other]]
                rule = int(total.argmin())
            picks[variable] = rule
        return picks


def improve(problem: Problem, picks: Picks, chance: random.Random) -> Picks:
    """Hold a few well-connected variables, and solve for all the others exactly.

    The result is never worse than `picks`, since those stay among the possibilities.
    """
    rest = problem.copy()
    elimination = Elimination(rest)
    elimination.spread(rest.costs)
    for variable in sorted(rest.costs, key=lambda v: -len(rest.edges[v]) * chance.random()):
        if variable in rest.costs:
            elimination.spread(elimination.hold(variable, picks[variable]))
    return elimination.restore({})
