"""The search: shrink the problem, put prices on usage, and cross the answers that those give."""

from __future__ import annotations

import itertools
import math
import random
import time

import numpy as np

from meshwright.planner.solver.crossover import Crossover
from meshwright.planner.solver.elimination import improve
from meshwright.planner.solver.messages import Messages
from meshwright.planner.solver.packed import FORBIDDEN, Packed
from meshwright.planner.solver.presolve import ContradictionError, Presolved
from meshwright.planner.solver.prices import Answer, mix
from meshwright.planner.solver.problem import Indices, Problem, Solution, Table

_PASSES = 10  # of messages, between two looks at their picks
_PRICE_ROUNDS = 40
_FRUITLESS_ROUNDS = 3
_COLUMNS = 6000  # of a mixed-integer program that is solved in about a second


def solve(
    problem: Problem,
    *,
    seconds: float | None = None,
    tolerance: float = 1e-6,
    cutoff: float = math.inf,
) -> Solution:
    """The best picks found, and a bound that none can beat.

    The search ends when the two are within `tolerance` of each other, or when the bound shows that
    nothing costs less than `cutoff`. Otherwise it goes on for `seconds`; without those it ends
    when it stops gaining, and is deterministic.
    """
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    try:
        presolved = Presolved(problem)
    except ContradictionError:
        return Solution(dict.fromkeys(problem.costs, 0), math.inf, math.inf, fits=False)
    search = _Search(Packed(presolved.core), deadline, tolerance, cutoff)
    search.run()
    picks = presolved.restore(search.packed.unpack(search.best.picks))
    cost = problem.cost(picks)
    return Solution(picks, cost, min(search.bound, cost if search.fits else math.inf), search.fits)


class _Search:
    best: Answer

    def __init__(self, packed: Packed, deadline: float, tolerance: float, cutoff: float) -> None:
        self.packed, self.bound = packed, -math.inf
        self._deadline, self._tolerance = deadline, tolerance
        # A bound above what the dearest picks cost shows that nothing fits.
        self._cutoff = min(cutoff, 2 * packed.dearest + 1)
        self._messages, self._chance = Messages(packed), random.Random(0)
        self._answers: list[Answer] = []
        self._prices = np.zeros(packed.times)  # those that gave the best bound
        self._times: list[int] = []  # those at which the limit has been seen to bind

    @property
    def fits(self) -> bool:
        return not self._rank(self.best)[0]

    @property
    def _ceiling(self) -> float:
        return self.best.cost if self.fits else math.inf

    @property
    def _is_done(self) -> bool:
        goal = min(self._ceiling * (1 - self._tolerance), self._cutoff)
        return self.bound >= goal or time.monotonic() > self._deadline

    def run(self) -> None:
        self._relax(self._prices, self._tolerance, 8)
        parents = [] if self.fits else self._find_prices()
        fruitless = 0
        for turn in itertools.count():
            if self._is_done or (fruitless >= _FRUITLESS_ROUNDS and self._deadline == math.inf):
                return
            before = self.best
            if turn == 0 and parents:
                self._cross([answer.picks for answer in parents], merge=True)
            elif turn % 8 == 1:
                self._cross_likeliest(_COLUMNS << min(fruitless // 8, 3))
            elif turn % 8 not in (2, 5):
                self._cross_region()
            else:
                self._cross_nearby()
            fruitless = fruitless + 1 if self.best.cost == before.cost else 0

    def _rank(self, answer: Answer) -> tuple[float, float]:
        excess = max(answer.profile.max(initial=0) - self.packed.limit, 0)
        return math.inf if answer.cost >= FORBIDDEN else excess, answer.cost

    def _note(self, picks: Indices) -> Answer:
        answer = Answer(picks, self.packed.cost(picks), self.packed.profile(picks))
        if not self._answers or self._rank(answer) < self._rank(self.best):
            self.best = answer
        self._answers.append(answer)
        return answer

    def _improve(self, picks: Indices, costs: Table) -> Indices:
        packed = self.packed
        return packed.pack(improve(packed.under(costs), packed.unpack(picks), self._chance))

    def _relax(self, prices: Table, tolerance: float, looks: int) -> Answer:
        """The cheapest picks when usage is paid for and not limited."""
        packed, costs = self.packed, self.packed.priced(prices)
        refund = float(prices.sum() * packed.limit) if prices.any() else 0
        known = min(self._answers, key=lambda answer: answer.priced(prices), default=None)
        picks = known.picks if known else np.zeros_like(packed.sizes)
        for _ in range(looks):
            bound = self._messages.run(costs, _PASSES) - refund
            self.bound = max(self.bound, bound)
            decoded = self._messages.decode(costs)
            picks = packed.fuse(picks, decoded, costs)
            cost = packed.cost(picks, costs) - refund
            if cost - bound <= tolerance * abs(cost) or bound >= self._cutoff:
                break
        else:
            picks = packed.fuse(picks, self._improve(decoded, costs), costs)
            picks = self._improve(picks, costs)
        return self._note(picks)

    def _find_prices(self) -> list[Answer]:
        """Column generation. Returns the answers of the last mixture."""
        packed = self.packed
        if self._is_done or not packed.times:
            return []
        halfway = (time.monotonic() + self._deadline) / 2
        fine = max(self.best.cost, 1e-9) / max(packed.limit, 1)
        value = self.best.cost  # an estimate of the bound at the best prices
        for turn in itertools.count():
            mixture = mix(packed, self._answers, self._times, fine)
            gap = (mixture.cost - value) / max(mixture.cost, 1e-300)
            settled = mixture.fits and gap < max(self._tolerance, 1e-4)
            spent = turn >= _PRICE_ROUNDS * (1 if halfway == math.inf else 10)
            if self._is_done or settled or spent or time.monotonic() > halfway:
                break
            prices = mixture.prices
            if mixture.fits:
                prices = (prices + self._prices) / 2
            else:
                fine *= 3
            self._relax(prices, max(gap / 10, self._tolerance), 3)
            value, self._prices = max(
                (
                    (min(a.priced(p) for a in self._answers) - p.sum() * packed.limit, p)
                    for p in (prices, self._prices)
                ),
                key=lambda pair: pair[0],
            )
        self._times[:] = np.flatnonzero(self._prices + mixture.prices).tolist()
        return mixture.answers

    def _cross(self, others: list[Indices], merge: bool) -> None:
        """With as many of `others` as make a program of a moderate size."""
        for count in range(min(len(others), 8), 0, -1):
            crossover = Crossover(self.packed, np.stack([self.best.picks, *others[:count]]), merge)
            if crossover.columns <= _COLUMNS:
                break
        self._solve(crossover)

    def _solve(self, crossover: Crossover) -> float:
        now = time.monotonic()
        deadline = min(self._deadline, now + max((self._deadline - now) / 5, 1))
        picks, bound = crossover.solve(self._times, self._ceiling, self._tolerance, deadline)
        if picks is not None:
            self._note(picks)
        return bound

    def _cross_nearby(self) -> None:
        """With what the best picks turn into when usage is somewhat cheaper or dearer."""
        packed, others = self.packed, []
        for spread in 0.1, 0.3, 0.6, 1.0:
            factor = math.exp(self._chance.gauss(0, spread))
            costs = packed.priced(self._prices * factor)
            others.append(self._improve(self.best.picks, costs))
        others.append(self._chance.choice(self._answers).picks)
        self._cross(others, merge=True)

    def _cross_likeliest(self, columns: int) -> None:
        """With the options that the messages rate best. On a small problem that is all of them."""
        packed = self.packed
        self._relax(self._prices, self._tolerance, 3)
        beliefs = self._messages.beliefs(packed.priced(self._prices))
        least = np.minimum.reduceat(beliefs, packed.slots)
        self._cross_options(beliefs - least[packed.owner], columns)

    def _cross_region(self) -> None:
        """With all options of the variables that are nearest to one, along a random walk."""
        packed, edges = self.packed, self.packed.problem.edges
        pending = [self._chance.choice(packed.variables)]
        order: dict[int, int] = {}
        while pending:
            variable = pending.pop(self._chance.randrange(len(pending)))
            if variable not in order:
                order[variable] = len(order)
                pending += edges[variable]
        distance = np.array([order.get(variable, math.inf) for variable in packed.variables])
        self._cross_options(distance[packed.owner], _COLUMNS)

    def _cross_options(self, regret: Table, columns: int) -> None:
        """With as many options as `columns` allow, those of least regret first."""
        packed = self.packed
        regret[packed.slots + self.best.picks] = -1
        ranked = np.argsort(regret, kind="stable")
        count = len(ranked)
        while True:
            sizes = np.bincount(packed.owner[ranked[:count]])
            if (sizes[packed.first] - 1) @ (sizes[packed.second] - 1) <= columns:
                break
            count = len(sizes) + (count - len(sizes)) * 9 // 10
        by_variable = np.lexsort((regret, packed.owner))
        places = np.arange(sizes.max())[:, None]
        parents = by_variable[packed.slots + np.where(places < sizes, places, 0)] - packed.slots
        bound = self._solve(Crossover(packed, parents, merge=False))
        if count == len(ranked):
            self.bound = max(self.bound, bound)
