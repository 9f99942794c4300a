"""Prices on usage, one for each time, from the cheapest mixture of known answers that fits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from meshwright.planner.solver.packed import Packed
from meshwright.planner.solver.problem import Indices, Table
from meshwright.planner.solver.programs import Program


class Answer(NamedTuple):
    picks: Indices
    cost: float
    profile: Table

    def priced(self, prices: Table) -> float:
        return self.cost + float(prices @ self.profile)


class Mixture(NamedTuple):
    """No prices can prove a bound above `cost`, provided that the mixture `fits`."""

    answers: list[Answer]  # the largest share first
    cost: float
    prices: Table
    fits: bool


def mix(packed: Packed, answers: list[Answer], times: list[int], fine: float) -> Mixture:
    """Usage beyond the limit costs `fine` a unit. `times` grows by those that turn out to bind."""
    costs = np.array([answer.cost for answer in answers])
    scale = max(packed.limit, 1)
    unit = max(costs.min(), fine * scale * 1e-6)
    columns = np.minimum(np.append(costs, fine * scale) / unit, 1e12)
    program = Program(columns, most=np.inf)
    program.add_row(np.append(np.ones(len(costs)), 0), 1, 1)
    added = times
    while True:
        for at in added:
            excess = [(answer.profile[at] - packed.limit) / scale for answer in answers]
            program.add_row(np.array([*excess, -1]), 0)
        values, duals, _ = program.run()
        assert values is not None
        used = [at for at in np.argsort(-values[:-1], kind="stable") if values[at] > 1e-9]
        profile = sum(values[at] * answers[at].profile for at in used)
        beyond = np.asarray(profile - (values[-1] + 1e-7) * scale)
        if not (added := [at for at in packed.peaks(beyond) if at not in times]):
            break
        times += added
    prices = np.zeros(packed.times)
    prices[times] = np.maximum(-duals[1:], 0) * unit / scale
    return Mixture([answers[at] for at in used], values @ columns * unit, prices, values[-1] < 1e-9)
