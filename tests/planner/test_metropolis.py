import collections
import itertools
import math

import numpy as np
import pytest

from meshwright.planner.solver import Line, Walk, solve
from tests.planner.test_solver import ladder


def line_for(problem, stages, places):
    generator = np.random.default_rng(0)
    shares = generator.random((7, len(problem.costs)))
    return Line(shares / shares.sum(0), generator.random(8), stages, places, rounds=3)


def cost_from_scratch(problem, line, picks, bounds):
    amounts = [
        costs[picks[at]] + sum(t[picks[at], picks[o]] for o, t in problem.edges[at].items()) / 2
        for at, costs in problem.costs.items()
    ]
    loads = np.zeros(line.places)
    for stage, (start, stop) in enumerate(itertools.pairwise(bounds)):
        load = line.shares[start:stop].sum(0) @ amounts
        loads[stage % line.places] += load + line.tolls[start] + line.tolls[stop]
    return loads.sum() + (line.rounds - 1) * loads.max()


def test_a_move_changes_one_thing_and_is_priced_as_from_scratch():
    problem = ladder(0, 12, 4)
    line = line_for(problem, 4, 2)
    walk, moved = Walk(problem, 0, line), set()
    walk.temperature = 1
    for _ in range(400):
        before = [*walk.picks, *walk.bounds]
        walk.move()
        changed = np.flatnonzero(np.array(before) != [*walk.picks, *walk.bounds])
        assert len(changed) <= 1 and walk.bounds == sorted(set(walk.bounds))
        assert walk.cost == pytest.approx(cost_from_scratch(problem, line, walk.picks, walk.bounds))
        moved.update(changed >= len(walk.picks))
    assert moved == {False, True}


def test_states_are_visited_as_often_as_their_costs_say():
    problem = ladder(2, 3, 3)
    line = line_for(problem, 2, 2)
    walk, visits = Walk(problem, 0, line), collections.Counter()
    walk.temperature = 2
    for _ in range(40_000):
        walk.move()
        visits[*walk.picks, walk.bounds[1]] += 1 / 40_000
    states = itertools.product(*(range(len(c)) for c in problem.costs.values()), range(1, 7))
    weights = {
        state: math.exp(-cost_from_scratch(problem, line, state[:-1], [0, state[-1], 7]) / 2)
        for state in states
    }
    total = sum(weights.values())
    assert sum(abs(visits[state] - w / total) for state, w in weights.items()) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_walk_improves_on_its_start_and_never_on_the_solver(seed):
    problem = ladder(seed, 40, 5)
    walk = Walk(problem, seed)
    start, (picks, _) = walk.cost, walk.run(2000)
    assert solve(problem).cost - 1e-9 <= problem.cost(picks) < start
    assert Walk(problem, seed).run(2000)[0] == picks
