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
    constraint = optimize.LinearConstraint(matrix, totals, totals)
    return optimize.milp(
        costs, constraints=constraint, integrality=1, options={"mip_rel_gap": 0}
    ).fun


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_finds_the_optimum_and_bounds_it(seed):
    problem = ladder(seed, 40, 5)
    solution, best = solve(problem), optimum(problem)
    assert solution.cost == pytest.approx(problem.cost(solution.picks))
    assert solution.cost == pytest.approx(best, rel=1e-4)
    assert solution.lower_bound <= best + 1e-9
    assert solve(problem) == solution
