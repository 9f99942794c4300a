"""Shrinking a problem without losing its optimum, whatever price is later put on usage.

Forbidden pairs often leave a variable no choice once a neighbour has chosen. Such a variable merges
into that neighbour, with its edges and usages.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from meshwright.planner.solver.elimination import Elimination
from meshwright.planner.solver.problem import Indices, Picks, Problem, Table, Usage

_SETTLED = -1  # a variable of one option, into which all settled ones merge


class ContradictionError(Exception):
    """Every choice meets a forbidden option or pair."""


class Presolved:
    """`core` is what is left of `problem`. Its answers cost what they do there."""

    def __init__(self, problem: Problem) -> None:
        self.core = core = problem.copy()
        self._sizes = {variable: len(costs) for variable, costs in core.costs.items()}
        self._options = {variable: np.arange(size) for variable, size in self._sizes.items()}
        # A merged variable's option under each option of its leader, both as first numbered.
        self._merges: list[tuple[int, int, Indices]] = []
        core.costs[_SETTLED], core.edges[_SETTLED] = np.zeros(1), {}
        self._sizes[_SETTLED], self._options[_SETTLED] = 1, np.arange(1)
        tables = [*core.costs.values(), *(table for *_, table in core.pairs())]
        if any(np.isinf(table).any() for table in tables):
            while self._merge_round():
                pass
        self._settle()
        self._leaders = {variable: (variable, self._options[variable]) for variable in core.costs}
        for variable, leader, follows in reversed(self._merges):
            root, options = self._leaders[leader]
            self._leaders[variable] = root, follows[options]
        core.usages = [self._moved(usage) for usage in core.usages if core.limit < np.inf]
        self._elimination = Elimination(core, {_SETTLED, *(u.variable for u in core.usages)})
        self._elimination.spread(core.costs)
        core.add_cost(_SETTLED, np.array([self._elimination.constant]))

    def restore(self, core_picks: Picks) -> Picks:
        picks = self._elimination.restore(core_picks)
        leaders = sorted(self._leaders.items())[1:]
        return {variable: int(options[picks[root]]) for variable, (root, options) in leaders}

    def _moved(self, usage: Usage) -> Usage:
        root, options = self._leaders[usage.variable]
        sizes = usage.sizes[options]
        if (sizes == sizes[0]).all():
            root, sizes = _SETTLED, sizes[:1]
        return Usage(root, usage.start, usage.stop, sizes)

    def _restrict(self, variable: int, kept: Indices) -> None:
        core = self.core
        if not len(kept):
            raise ContradictionError
        core.costs[variable] = core.costs[variable][kept]
        self._options[variable] = self._options[variable][kept]
        for neighbour, table in core.edges[variable].items():
            core.set_edge(variable, neighbour, table[kept])

    def _prune(self, variables: Iterable[int]) -> None:
        """Drop the options that are forbidden, or that no option of some neighbour allows."""
        core, pending = self.core, list(variables)
        while pending:
            changed: list[int] = []
            for variable in pending:
                possible = core.costs[variable] < np.inf
                for table in core.edges[variable].values():
                    possible &= table.min(1) < np.inf
                if not possible.all():
                    self._restrict(variable, np.flatnonzero(possible))
                    changed += core.edges[variable]
            pending = list(dict.fromkeys(changed))

    def _settle(self) -> None:
        core = self.core
        for variable in [v for v, costs in core.costs.items() if len(costs) == 1 and v != _SETTLED]:
            costs, edges = core.remove(variable)
            core.add_cost(_SETTLED, costs)
            for neighbour, table in edges.items():
                core.add_cost(neighbour, table[0])
            self._merges.append((variable, _SETTLED, self._options[variable]))

    def _merge_round(self) -> bool:
        core, before = self.core, len(self._merges)
        self._prune(core.costs)
        self._settle()
        for first, second, table in core.pairs():
            if table.max() < np.inf and (table - table[:1] == table[:, :1] - table[0, 0]).all():
                core.add_cost(first, table[:, 0] - table[0, 0])
                core.add_cost(second, table[0])
                del core.edges[first][second], core.edges[second][first]
        for variable in sorted(core.costs, key=lambda v: len(core.edges[v])):
            for leader, table in core.edges.get(variable, {}).items():
                if _follows(table):
                    # Where each follows the other, the one with fewer edges has less to move.
                    if len(core.edges[leader]) < len(core.edges[variable]) and _follows(table.T):
                        variable, leader = leader, variable
                    self._merge(variable, leader)
                    break
        return len(self._merges) > before

    def _merge(self, variable: int, leader: int) -> None:
        costs, edges = self.core.remove(variable)
        follows = edges[leader].argmin(0)
        self.core.add_cost(leader, costs[follows])
        for neighbour, table in edges.items():
            self.core.add_edge(leader, neighbour, table[follows])
        numbered = np.zeros(self._sizes[leader], np.intp)
        numbered[self._options[leader]] = self._options[variable][follows]
        self._merges.append((variable, leader, numbered))


def _follows(table: Table) -> bool:
    """Whether each column allows at most one row."""
    return bool((table < np.inf).sum(0).max() <= 1)
