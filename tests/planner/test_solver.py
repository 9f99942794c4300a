import itertools

import numpy as np
import pytest
from scipy import optimize, sparse

from meshwright.planner.solver import Problem, solve


def ladder(seed, variables, options):
    """Shaped like a step: a chain, with edges that skip ahead and edges back from the far end."""
    generator, problem = np.random.default_rng(seed), Problem()
    sizes = generator.integers(1, options + 1, variables)
    for size in sizes:
        problem.add_cost(problem.add_variable(size), generator.random(size))
    for first in range(variables - 1):
        for second in {
            first + 1,
            min(first + generator.integers(1, 5), variables - 1),
            variables - 1 - first,
        }:
            differ = 1 - np.eye(sizes[first], sizes[second])
            problem.add_edge(first, second, differ * generator.random(differ.shape))
    return problem


def limited(seed, variables, options, share):
    """With usages, forbidden pairs, and a limit at a `share` of what the fastest picks need."""
    generator, problem = np.random.default_rng([seed, 1]), ladder(seed, variables, options)
    for first, second, table in problem.pairs():
        forbidden = generator.random(table.shape) < generator.choice([0, 0, 0.2, 0.8])
        forbidden[0, 0] = False
        problem.add_edge(first, second, np.where(forbidden, np.inf, 0))
    for variable, costs in problem.costs.items():
        start, stop = sorted(generator.integers(0, 12, 2))
        problem.add_usage(variable, start, stop, generator.integers(1, 100, len(costs)) * 1e9)
    problem.limit = share * problem.peak(solve(problem).picks)
    return problem


def optimum(problem):
    """By a mixed-integer program."""
    costs, counter = [], itertools.count()

    def columns(table):
        costs.extend(table.flatten())
        return np.array([next(counter) for _ in range(table.size)]).reshape(table.shape)

    picks = {variable: columns(table) for variable, table in problem.costs.items()}
    rows = [(dict.fromkeys(own, 1), 1) for own in picks.values()]
    for first, edges in problem.edges.items():
        for second, table in edges.items():
            if first < second:
                joint = columns(table)
                for own, lines in (picks[first], joint), (picks[second], joint.T):
                    rows += [
                        ({**dict.fromkeys(line, 1), pick: -1}, 0)
                        for pick, line in zip(own, lines, strict=True)
                    ]
    matrix = sparse.dok_array((len(rows), len(costs)))
    for row, (entries, _) in enumerate(rows):
        for column, value in entries.items():
            matrix[row, column] = value
    totals = [total for _, total in rows]
    held = np.zeros((max((usage.stop for usage in problem.usages), default=1), len(costs)))
    for variable, start, stop, sizes in problem.usages:
        held[start:stop, picks[variable]] += sizes / problem.limit
    allowed = np.isfinite(costs)
    return optimize.milp(
        np.where(allowed, costs, 0),
        constraints=[(matrix, totals, totals), (held, 0, 1)],
        bounds=(0, allowed),
        integrality=1,
        options={"mip_rel_gap": 0},
    ).fun


@pytest.mark.parametrize("seed", range(8))
def test_the_solver_finds_the_optimum_and_bounds_it(seed):
    problem = ladder(seed, 40, 5)
    solution, best = solve(problem), optimum(problem)
    assert solution.cost == pytest.approx(problem.cost(solution.picks))
    assert solution.cost == pytest.approx(best, rel=1e-6)
    assert solution.lower_bound <= best + 1e-9
    assert solve(problem) == solution


@pytest.mark.parametrize("seed", range(24))
def test_under_a_limit_it_finds_the_optimum_or_that_nothing_fits(seed):
    problem = limited(seed, 24, 5, share=[0.95, 0.85, 0.7][seed % 3])
    solution, best = solve(problem), optimum(problem)
    assert solution.fits == (best is not None)
    if solution.fits:
        assert problem.peak(solution.picks) <= problem.limit
        assert solution.cost == pytest.approx(problem.cost(solution.picks))
        assert solution.cost == pytest.approx(best, rel=1e-6)
        assert solution.lower_bound == pytest.approx(best, rel=1e-5)


def test_a_problem_too_large_for_one_program_is_solved_within_its_bound():
    problem = ladder(0, 150, 12)
    generator = np.random.default_rng(0)
    for variable, costs in problem.costs.items():
        problem.add_usage(variable, variable, 300 - variable, generator.random(len(costs)))
    problem.limit = 0.7 * problem.peak(solve(problem, tolerance=0.2).picks)
    solution = solve(problem, tolerance=0.2)
    assert solution.fits and problem.peak(solution.picks) <= problem.limit
    assert 0.8 * solution.cost <= solution.lower_bound <= solution.cost


def test_a_cutoff_ends_the_search_with_the_bound_that_passed_it():
    problem = ladder(3, 40, 5)
    best = solve(problem).cost
    assert best / 2 <= solve(problem, cutoff=best / 2).lower_bound <= best


def test_problems_without_a_choice_or_without_an_answer():
    assert solve(Problem()) == ({}, 0, 0, True)
    problem = Problem()
    for _ in range(3):
        problem.add_variable(2)
    for first, second in itertools.combinations(range(3), 2):
        problem.add_edge(first, second, np.where(np.eye(2), np.inf, 1))
    assert not solve(problem).fits
