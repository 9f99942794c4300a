"""A problem in flat arrays, so that one NumPy call serves thousands of variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.planner.solver.problem import Indices, Picks, Problem, Table

FORBIDDEN = 1e60  # finite, so that differences exist and fewer violations are better
_PERIODS = 8


def starts_of(lengths: Indices) -> Indices:
    return np.cumsum(lengths) - lengths


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """`starts[i] : starts[i] + lengths[i]` for every i, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def joined(arrays: Iterable[NDArray[Any]]) -> Table:
    values: Table = np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
    return np.minimum(values, FORBIDDEN)


class Packed:
    """Variables are numbered from 0, and each option of each has one slot."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.limit = problem, problem.limit
        self.variables = sorted(problem.costs)
        number = {variable: at for at, variable in enumerate(self.variables)}
        self.sizes = np.array([len(problem.costs[v]) for v in self.variables], np.intp)
        self.slots = starts_of(self.sizes)
        self.owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.costs = joined(problem.costs[variable] for variable in self.variables)

        pairs = problem.pairs()
        ends = np.array([(number[one], number[other]) for one, other, _ in pairs], np.intp)
        self.first, self.second = ends.reshape(-1, 2).T
        self.tables = joined(table for *_, table in pairs)
        self.table_starts = starts_of(self.sizes[self.first] * self.sizes[self.second])

        # Usage can peak only between a start and the next stop, so those are the only times.
        usages = problem.usages
        users = np.array([number[usage.variable] for usage in usages], np.intp)
        spans = np.array([usage[1:3] for usage in usages], np.int64).reshape(-1, 2)
        begins = np.unique(spans[:, 0])
        times = np.unique(begins[np.searchsorted(begins, spans[:, 1]) - 1])
        self.times = len(times)
        self.use_slot = ranges(self.slots[users], self.sizes[users])
        self.use_size = joined(usage.sizes for usage in usages)
        self.use_start, self.use_stop = np.searchsorted(times, spans).repeat(self.sizes[users], 0).T

    @property
    def dearest(self) -> float:
        """No picks that are allowed cost more."""
        parts = (self.costs, self.slots), (self.tables, self.table_starts)
        return float(sum(np.maximum.reduceat(c * (c < FORBIDDEN), at).sum() for c, at in parts))

    def unpack(self, picks: Indices) -> Picks:
        return dict(zip(self.variables, picks.tolist(), strict=True))

    def pack(self, picks: Picks) -> Indices:
        return np.array([picks[variable] for variable in self.variables], np.intp)

    def edge_costs(self, picks: Indices) -> Table:
        entries = picks[self.first] * self.sizes[self.second] + picks[self.second]
        return self.tables[self.table_starts + entries]

    def cost(self, picks: Indices, costs: Table | None = None) -> float:
        own = (self.costs if costs is None else costs)[self.slots + picks]
        return float(own.sum() + self.edge_costs(picks).sum())

    def profile(self, picks: Indices) -> Table:
        """The live usage at each time."""
        picked = np.zeros(len(self.costs))
        picked[self.slots + picks] = 1
        sizes, length = self.use_size * picked[self.use_slot], self.times + 1
        changes = np.bincount(self.use_start, sizes, length)
        return np.cumsum(changes - np.bincount(self.use_stop, sizes, length), dtype=float)[:-1]

    def usage_at(self, time: int) -> Table:
        """For each slot, what it holds at one time."""
        live = (self.use_start <= time) & (time < self.use_stop)
        return np.bincount(self.use_slot, self.use_size * live, len(self.costs)).astype(float)

    def priced(self, prices: Table) -> Table:
        """The costs with usage paid for. A variable's price is the sum over its lifetime."""
        total = np.concatenate([[0], np.cumsum(prices)])
        paid = self.use_size * (total[self.use_stop] - total[self.use_start])
        return self.costs + np.bincount(self.use_slot, paid, len(self.costs))

    def under(self, costs: Table) -> Problem:
        """The problem with other costs on its variables."""
        other = self.problem.copy()
        other.costs = dict(zip(self.variables, np.split(costs, self.slots[1:]), strict=True))
        return other

    def components(self, joins: NDArray[np.bool_]) -> Indices:
        """A number for each variable, shared by those that the marked edges connect."""
        first, second = self.first[joins], self.second[joins]
        roots = np.arange(len(self.sizes))
        while (roots[first] != roots[second]).any():
            ends = roots[first], roots[second]
            np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
            while (roots[roots] != roots).any():
                roots = roots[roots]
        return np.unique(roots, return_inverse=True)[1]

    def fuse(self, picks: Indices, other: Indices, costs: Table) -> Indices:
        """In each connected region where two answers differ, the cheaper of the two."""
        differs = picks != other
        region = self.components(differs[self.first] & differs[self.second])
        edge_region = region[np.where(differs[self.first], self.first, self.second)]
        change = np.bincount(region, costs[self.slots + other] - costs[self.slots + picks])
        np.add.at(change, edge_region, self.edge_costs(other) - self.edge_costs(picks))
        return np.where(change[region] < 0, other, picks)

    def peaks(self, profile: Table) -> list[int]:
        """The worst time in each of a few periods, where that breaks the limit."""
        periods = np.array_split(np.arange(self.times), _PERIODS)
        worst = [int(times[profile[times].argmax()]) for times in periods if len(times)]
        return [at for at in worst if profile[at] > self.limit]
