"""A Metropolis walk over the same problem: one pick changes at a time, or one boundary moves."""

from __future__ import annotations

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from meshwright.planner.solver.problem import Picks, Problem, Table

_WARMTH = 0.02  # the share of the least conceivable cost by which the walk hovers above the best


class Line(NamedTuple):
    """The problem lies along segments, which boundaries divide into stages.

    shares: for each segment, the share of each variable's cost that lies in it.
    tolls: what both neighbours pay for a boundary before each segment, and after the last.
    places: stage `s` is at place `s % places`.
    rounds: the dearest place counts this many times, and each other once.
    """

    shares: Table
    tolls: Table
    stages: int = 1
    places: int = 1
    rounds: int = 1


class Walk:
    """A move is judged by the few costs that it touches. An edge's cost lies half at each end."""

    def __init__(self, problem: Problem, seed: int, line: Line | None = None) -> None:
        count = len(problem.costs)
        self._line = line = line or Line(np.ones((1, count)), np.zeros(2))
        self._chance = random.Random(seed)
        self._own = [costs.tolist() for costs in problem.costs.values()]
        self._edges = [[(o, t.tolist()) for o, t in e.items()] for e in problem.edges.values()]
        self._free = [at for at, costs in enumerate(self._own) if len(costs) > 1]
        self.picks = _greedy(problem)
        segments = len(line.shares)
        self.bounds = [stage * segments // line.stages for stage in range(line.stages + 1)]
        self._amounts = np.array([self._amount(variable) for variable in range(count)])
        self._shares, self._loads = np.zeros((count, line.places)), np.zeros(line.places)
        for stage, (start, stop) in enumerate(itertools.pairwise(self.bounds)):
            self._shares[:, stage % line.places] += line.shares[start:stop].sum(0)
            self._loads[stage % line.places] += line.tolls[start] + line.tolls[stop]
        self._loads += self._amounts @ self._shares
        self.cost = self._judge(self._loads)
        least = sum(map(min, self._own)) * (1 + (line.rounds - 1) / line.places)
        self.temperature = _WARMTH * least / max(len(self._free), 1) or 1.0

    def _amount(self, variable: int) -> float:
        pick = self.picks[variable]
        edges = sum(table[pick][self.picks[other]] for other, table in self._edges[variable])
        return float(self._own[variable][pick] + edges / 2)

    def _judge(self, loads: Table) -> float:
        each = loads.tolist()
        return float(sum(each) + (self._line.rounds - 1) * max(each))

    def run(self, patience: int) -> tuple[Picks, list[int]]:
        """The best picks and inner boundaries, once `patience` moves in a row gave no better."""
        best, found, waited = self.cost, (list(self.picks), self.bounds[1:-1]), 0
        while waited < patience and (self._free or self._line.stages > 1):
            self.move()
            waited += 1
            if self.cost < best * (1 - 1e-9):
                best, found, waited = self.cost, (list(self.picks), self.bounds[1:-1]), 0
        return dict(enumerate(found[0])), found[1]

    def move(self) -> None:
        """Each move is proposed as often as its reverse."""
        drawn = self._chance.randrange(len(self._free) + self._line.stages - 1)
        if drawn < len(self._free):
            self._change_pick(self._free[drawn])
        else:
            self._move_boundary(drawn - len(self._free) + 1)

    def _accepts(self, loads: Table) -> bool:
        cost = self._judge(loads)
        rise = cost - self.cost
        if rise > 0 and self._chance.random() >= math.exp(-rise / self.temperature):
            return False
        self._loads, self.cost = loads, cost
        return True

    def _change_pick(self, variable: int) -> None:
        picks, own, edges = self.picks, self._own[variable], self._edges[variable]
        old = picks[variable]
        new = (old + self._chance.randrange(1, len(own))) % len(own)
        halves = [
            (table[new][picks[other]] - table[old][picks[other]]) / 2 for other, table in edges
        ]
        touched = [variable, *(other for other, _ in edges)]
        changes = np.array([own[new] - own[old] + sum(halves), *halves])
        if self._accepts(self._loads + changes @ self._shares[touched]):
            picks[variable] = new
            self._amounts[touched] += changes

    def _move_boundary(self, stage: int) -> None:
        line, old = self._line, self.bounds[stage]
        new = self._chance.randrange(self.bounds[stage - 1] + 1, self.bounds[stage + 1])
        moved = line.shares[min(old, new) : max(old, new)].sum(0) * (1 if new > old else -1)
        before, after = (stage - 1) % line.places, stage % line.places
        load, toll, loads = (
            self._amounts @ moved,
            line.tolls[new] - line.tolls[old],
            self._loads.copy(),
        )
        loads[before] += toll + load
        loads[after] += toll - load
        if self._accepts(loads):
            self.bounds[stage] = new
            self._shares[:, before] += moved
            self._shares[:, after] -= moved


def _greedy(problem: Problem) -> list[int]:
    """Each variable in turn takes what is cheapest beside the earlier ones."""
    picks: list[int] = []
    for variable, costs in problem.costs.items():
        earlier = [(o, table) for o, table in problem.edges[variable].items() if o < variable]
        picks.append(int((costs + sum(table[:, picks[o]] for o, table in earlier)).argmin()))
    return picks
