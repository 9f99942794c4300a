"""Choosing one option per variable: least cost, with live usage under a limit at all times."""

from meshwright.planner.solver.metropolis import Line, Walk
from meshwright.planner.solver.problem import Problem, Solution
from meshwright.planner.solver.solve import solve

__all__ = ["Line", "Problem", "Solution", "Walk", "solve"]
