"""Choosing one option per variable, to minimise costs on variables and on pairs of them.

Variables with at most two neighbours are eliminated exactly. On the core that is left, tree-
reweighted message passing (Kolmogorov, 2006) gives a lower bound and a first answer. The answer is
improved by holding a few variables and solving for all the others exactly, again by elimination.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Picks = dict[int, int]

_PASSES = 60
_FRUITLESS_TRIES = 12
_CLOSE_ENOUGH = 1e-4


class Solution(NamedTuple):
    picks: Picks
    cost: float
    lower_bound: float


class Problem:
    def __init__(self) -> None:
        self.costs: dict[int, Table] = {}
        self.edges: dict[int, dict[int, Table]] = {}  # both ways round; rows belong to the first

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
            table = table + self.edges[first].get(second, 0)
            self.edges[first][second], self.edges[second][first] = table, table.T

    def copy(self) -> Problem:
        other = Problem()
        other.costs = dict(self.costs)
        other.edges = {variable: dict(edges) for variable, edges in self.edges.items()}
        return other

    def remove(self, variable: int) -> tuple[Table, dict[int, Table]]:
        for neighbour in self.edges[variable]:
            del self.edges[neighbour][variable]
        return self.costs.pop(variable), self.edges.pop(variable)

    def cost(self, picks: Picks) -> float:
        return float(
            sum(costs[picks[variable]] for variable, costs in self.costs.items())
            + sum(
                table[picks[first], picks[second]]
                for first, edges in self.edges.items()
                for second, table in edges.items()
                if first < second
            )
        )


def solve(problem: Problem) -> Solution:
    """The best picks found. It is deterministic."""
    core = problem.copy()
    finish = _eliminate(core)
    picks, bound = _pass_messages(core)
    cost = core.cost(picks)
    constant = problem.cost(finish(picks)) - cost
    chance, fruitless = random.Random(0), 0
    while cost - bound > _CLOSE_ENOUGH * (cost + constant) and fruitless < _FRUITLESS_TRIES:
        other = _improve(core, picks, chance)
        other_cost = core.cost(other)
        fruitless = 0 if other_cost < cost * (1 - 1e-12) else fruitless + 1
        picks, cost = other, other_cost
    return Solution(finish(picks), cost + constant, min(bound, cost) + constant)


def _eliminate(problem: Problem, held: Picks | None = None) -> Callable[[Picks], Picks]:
    """Remove every variable that can go exactly. Returns how to pick for those afterwards."""
    removed: list[tuple[int, Table, dict[int, Table]]] = []
    pending = list(held or problem.costs)
    held = held or {}
    while pending:
        variable = pending.pop()
        if variable not in problem.costs:
            continue
        fixed = held.get(variable, 0 if len(problem.costs[variable]) == 1 else None)
        if fixed is None and len(problem.edges[variable]) > 2:
            continue
        costs, edges = problem.remove(variable)
        pending += edges
        if fixed is not None:
            for neighbour, table in edges.items():
                problem.add_cost(neighbour, table[fixed])
            costs, edges = np.where(np.arange(len(costs)) == fixed, 0, math.inf), {}
        elif len(edges) == 1:
            ((neighbour, table),) = edges.items()
            problem.add_cost(neighbour, (costs[:, None] + table).min(0))
        elif len(edges) == 2:
            (first, one), (second, other) = edges.items()
            joint = (costs[:, None] + one)[:, :, None] + other[:, None, :]
            problem.add_edge(first, second, joint.min(0))
        removed.append((variable, costs, edges))

    def finish(given: Picks) -> Picks:
        picks = dict(given)
        for variable, costs, edges in reversed(removed):
            total = costs + sum(table[:, picks[other]] for other, table in edges.items())
            picks[variable] = int(total.argmin())
        return picks

    return finish


def _improve(core: Problem, picks: Picks, chance: random.Random) -> Picks:
    """Never worse than `picks`, since those stay among the possibilities."""
    rest, finishes = core.copy(), []
    while rest.costs:
        variable = max(rest.costs, key=lambda v: len(rest.edges[v]) * chance.random())
        finishes.append(_eliminate(rest, {variable: picks[variable]}))
    result: Picks = {}
    for finish in reversed(finishes):
        result = finish(result)
    return result


def _pass_messages(core: Problem) -> tuple[Picks, float]:
    order = sorted(core.costs)
    inbox = {v: {n: np.zeros(len(core.costs[v])) for n in core.edges[v]} for v in order}
    later = {v: [n for n in core.edges[v] if n > v] for v in order}
    earlier = {v: [n for n in core.edges[v] if n < v] for v in order}

    def sweep(variables: list[int], ahead: dict[int, list[int]]) -> float:
        bound = 0.0
        for variable in variables:
            belief = core.costs[variable] + sum(inbox[variable].values())
            least = belief.min()
            bound += least
            belief = (belief - least) / max(len(later[variable]), len(earlier[variable]), 1)
            for other in ahead[variable]:
                offer = belief - inbox[variable][other]
                message = (offer[:, None] + core.edges[variable][other]).min(0)
                least = message.min()
                bound += least
                inbox[other][variable] = message - least
        return bound

    def decode() -> Picks:
        picks: Picks = {}
        for variable in order:
            decided = sum(core.edges[variable][n][:, picks[n]] for n in earlier[variable])
            expected = sum(inbox[variable][n] for n in later[variable])
            picks[variable] = int((core.costs[variable] + decided + expected).argmin())
        return picks

    best: Picks = {}
    best_cost, bound = math.inf, -math.inf
    for _ in range(_PASSES):
        sweep(order, later)
        bound = max(bound, sweep(order[::-1], earlier))
        picks = decode()
        if (cost := core.cost(picks)) < best_cost:
            best, best_cost = picks, cost
        if best_cost - bound <= _CLOSE_ENOUGH * best_cost:
            break
    return best, float(bound)
