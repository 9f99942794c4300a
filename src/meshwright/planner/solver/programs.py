"""Linear and mixed-integer programs over columns between 0 and 1, run by HiGHS."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meshwright.planner.solver.problem import Indices, Table


class Outcome(NamedTuple):
    values: Table | None
    duals: Table
    bound: float


class Program:
    def __init__(self, costs: Table, integers: int = 0, most: ArrayLike = 1) -> None:
        """The first `integers` columns are whole numbers."""
        import highspy  # most searches need no program, and every rank pays for an import

        self._highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        self.set(output_flag=False)
        count = len(costs)
        self._highs.addVars(count, np.zeros(count), np.broadcast_to(most, count).astype(float))
        self._highs.changeColsCost(count, np.arange(count), costs)
        self._highs.changeColsIntegrality(integers, np.arange(integers), np.ones(integers, "u1"))

    def set(self, **options: float) -> None:
        for name, value in options.items():
            self._highs.setOptionValue(name, value)

    def add_rows(
        self, rows: Indices, columns: Indices, values: Table, least: float, most: float
    ) -> None:
        """Entries in any order. Each distinct number in `rows` is one new row."""
        order = np.argsort(rows, kind="stable")
        starts = np.unique(rows[order], return_index=True)[1]
        lower, upper = (np.full(len(starts), float(side)) for side in (least, most))
        entries = columns[order], values[order]
        self._highs.addRows(len(starts), lower, upper, len(order), starts, *entries)

    def add_row(self, values: Table, most: float, least: float = -math.inf) -> None:
        columns = np.flatnonzero(values)
        self._highs.addRow(least, most, len(columns), columns, values[columns])

    def run(self, start: Indices | None = None) -> Outcome:
        """`start` has the integer columns that are 1 in a known answer."""
        import highspy

        if start is not None:
            self._highs.setSolution(len(start), start, np.ones(len(start)))
        self._highs.run()
        solution, info = self._highs.getSolution(), self._highs.getInfo()
        found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        impossible = self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible
        return Outcome(
            np.array(solution.col_value) if found else None,
            np.array(solution.row_dual),
            math.inf if impossible else info.mip_dual_bound,
        )
