"""The best answer within the limit that can be put together from the parts of several others."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

import numpy as np

from meshwright.planner.solver.packed import Packed
from meshwright.planner.solver.problem import Indices, Table
from meshwright.planner.solver.programs import Program

_BRANCHES = 300  # a count and not a time, so that the answer is the same on every machine
_SCALE = 1e5  # of the costs, for the tolerances of HiGHS


class Crossover:
    """Each row of `parents` has a pick for every variable, and each part follows one parent.

    With `merge`, a part is a connected region in which the same parents agree. Without, it is one
    variable, so parents that hold every option make this the exact problem.
    """

    def __init__(self, packed: Packed, parents: Indices, merge: bool) -> None:
        self._packed, self._parents = packed, parents
        count = len(parents)
        earliest = (parents[:, None] == parents[None]).argmax(0).T  # the first parent that agrees
        alike = (earliest[packed.first] == earliest[packed.second]).all(1)
        is_fixed = ~earliest.any(1)
        self._part = part = packed.components(alike & (merge | is_fixed[packed.first]))
        self._offered = np.zeros((part.max() + 1, count), bool)
        self._offered[part] = earliest == np.arange(count)
        self._costs = self._by_part(packed.costs)

        ends = part[packed.first], part[packed.second]
        rows = parents.T[packed.first] * packed.sizes[packed.second, None]
        starts = packed.table_starts[:, None] + rows
        tables = packed.tables[starts[:, :, None] + parents.T[packed.second][:, None]]
        inner = is_fixed[packed.first] | is_fixed[packed.second] | (ends[0] == ends[1])
        payer = np.where(is_fixed[packed.first], ends[1], ends[0])
        np.add.at(self._costs, payer[inner], tables[inner].diagonal(0, 1, 2))
        turned = (ends[0] > ends[1])[:, None, None]
        tables = np.where(turned, tables.swapaxes(1, 2), tables)[~inner]
        pairs = np.sort(np.stack(ends, 1)[~inner])
        self._pairs, pair = np.unique(pairs, axis=0, return_inverse=True)
        self._tables = np.zeros((len(self._pairs), count, count))
        np.add.at(self._tables, pair.ravel(), tables)
        first, second = self._offered[self._pairs.T]
        self._joint = first[:, :, None] & second[:, None]

    @property
    def columns(self) -> int:
        return int(self._joint.sum() + self._offered.sum())

    def _by_part(self, of_slots: Table) -> Table:
        totals = np.zeros(self._offered.shape)
        np.add.at(totals, self._part, of_slots[self._packed.slots[:, None] + self._parents.T])
        return totals

    def solve(
        self, times: list[int], ceiling: float, tolerance: float, deadline: float
    ) -> tuple[Indices | None, float]:
        """The picks, and a bound on all that these parents allow.

        `ceiling` is the cost of the first parent, if that fits. Usage is limited at `times`, to
        which those are added at which an answer turns out to break the limit.
        """
        packed = self._packed
        program, floor, unit = self._program(ceiling)
        program.set(mip_rel_gap=tolerance, mip_max_nodes=_BRANCHES, mip_feasibility_tolerance=1e-9)
        numbers = np.cumsum(self._offered).reshape(self._offered.shape) - 1
        self._limit(program, times)
        while time.monotonic() < deadline:
            program.set(time_limit=deadline - time.monotonic())
            values, _, bound = program.run(numbers[:, 0] if ceiling < math.inf else None)
            if values is None:
                return None, min(floor + bound * unit, ceiling)
            followed = np.where(self._offered, values[numbers], 0).argmax(1)
            picks = self._parents[followed[self._part], np.arange(len(self._part))]
            broken = [at for at in packed.peaks(packed.profile(picks)) if at not in times]
            if not broken:
                return picks, floor + bound * unit
            times += broken
            self._limit(program, broken)
        return None, -math.inf

    def _program(self, ceiling: float) -> tuple[Program, float, float]:
        """With the constant and the unit of its objective."""
        own, joint = (
            np.where(allowed, costs, math.inf).reshape(len(costs), -1 if len(costs) else 1)
            for allowed, costs in ((self._offered, self._costs), (self._joint, self._tables))
        )
        least = own.min(1, keepdims=True), joint.min(1, keepdims=True)
        floor = float(least[0].sum() + least[1].sum())
        own, joint = own - least[0], joint - least[1]
        # What alone costs more than a known answer is left out, and with it the huge numbers.
        room = min(max(ceiling - floor, 0) * (1 + 1e-9), 1e50)
        kept = joint <= room
        costs = np.concatenate([own[self._offered.nonzero()], joint[kept]])
        unit = min(ceiling, max(floor, costs[costs <= room].max() * 1e-6)) / _SCALE or 1
        singles = int(self._offered.sum())
        program = Program(np.where(costs <= room, costs / unit, 0), singles, costs <= room)
        program.add_rows(self._offered.nonzero()[0], np.arange(singles), np.ones(singles), 1, 1)
        numbers = np.cumsum(self._offered).reshape(self._offered.shape) - 1
        count = len(self._parents)
        pair, *options = kept.reshape(-1, count, count).nonzero()
        for side in 0, 1:
            of_pair, option = self._offered[self._pairs[:, side]].nonzero()
            program.add_rows(
                np.concatenate([pair * count + options[side], of_pair * count + option]),
                np.concatenate(
                    [singles + np.arange(len(pair)), numbers[self._pairs[of_pair, side], option]]
                ),
                np.concatenate([np.ones(len(pair)), -np.ones(len(option))]),
                0,
                0,
            )
        return program, floor, unit

    def _limit(self, program: Program, times: Iterable[int]) -> None:
        packed = self._packed
        for at in times:
            held = self._by_part(packed.usage_at(at))
            least = np.where(self._offered, held, math.inf).min(1, keepdims=True)
            unit = max(packed.limit, 1) / _SCALE
            program.add_row(
                (held - least)[self._offered] / unit, (packed.limit - least.sum()) / unit
            )
