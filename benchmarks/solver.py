"""Run the planner's inner solver on an instance of the IOPDDL contest (ASPLOS/EuroSys 2025).

`python benchmarks/solver.py FILE --seconds N`. The last line is the strategy of each node, as a
JSON list. It is empty if nothing was found within the usage limit.
"""

import time

STARTED = time.monotonic()

import argparse  # noqa: E402
import gzip  # noqa: E402
import json  # noqa: E402
import math  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402

from meshwright.planner.solver import Problem, solve  # noqa: E402

FORBIDDEN = 1e17  # the contest writes about 1e18


def read(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["problem"]


def build(instance, forbidden):
    def table(costs):
        values = np.array(costs, float)
        values[values >= FORBIDDEN] = forbidden
        return values

    nodes, edges, limit = instance["nodes"], instance["edges"], instance.get("usage_limit")
    problem = Problem(math.inf if limit is None else limit)
    for costs, usages, span in zip(
        nodes["costs"], nodes["usages"], nodes["intervals"], strict=True
    ):
        variable = problem.add_variable(len(costs))
        problem.add_cost(variable, table(costs))
        problem.add_usage(variable, *span, np.array(usages, float))
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        problem.add_edge(first, second, table(costs).reshape(len(nodes["costs"][first]), -1))
    return problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON, or gzipped JSON")
    parser.add_argument("--seconds", type=float, default=60, help="for all, reading included")
    options = parser.parse_args()
    instance = read(options.file)
    # Where nothing fits without a forbidden cost, as few of those as possible are taken.
    for forbidden in math.inf, FORBIDDEN:
        problem = build(instance, forbidden)
        # What is kept back is for the last round of the search, for printing and for leaving.
        left = 0.9 * options.seconds - 1 - (time.monotonic() - STARTED)
        solution = solve(problem, seconds=left, tolerance=1e-9)
        if solution.fits or time.monotonic() - STARTED > 0.7 * options.seconds:
            break
    print(
        f"cost {solution.cost:,.0f}, lower bound {solution.lower_bound:,.0f}, "
        f"peak {problem.peak(solution.picks):,.0f} of {problem.limit:,.0f}, "
        f"{time.monotonic() - STARTED:.1f} s"
    )
    print(json.dumps([solution.picks[node] for node in problem.costs] if solution.fits else []))


if __name__ == "__main__":
    main()
