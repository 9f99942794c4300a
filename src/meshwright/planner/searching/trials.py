"""What the outer search has learnt so far: sketches, and how the estimates compared with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from meshwright.planner.estimate import Estimate
from meshwright.planner.searching.arranging import Arranger
from meshwright.planner.searching.bounds import Bounds
from meshwright.planner.searching.candidates import Grid, Setting
from meshwright.planner.searching.settings import Settings
from meshwright.planner.searching.sketch import Rough, Sketch, bubble_share
from meshwright.planner.workload import Workload

# Work is counted in nodes and actions, and not in seconds, so that the search is deterministic.
LITTLE_WORK = 10_000
_ROUTES = 80_000  # that may be priced before only textbook meshes are solved
# Until a mesh has an estimate, its sketch may be this much too gloomy about memory.
_CHEAP_DOUBT, _DOUBT = 0.7, 0.95

Progress = Callable[[str], None]


class Trial(NamedTuple):
    """The settings that share one solution."""

    grid: Grid
    divides: bool
    frugal: bool = False

    @classmethod
    def of(cls, setting: Setting) -> Trial:
        return cls(setting.grid, setting.micro_batches > 1, setting.frugal)


class Trials:
    """`slower` is the least that a trial's estimates came to, as a multiple of their sketches."""

    def __init__(self, workload: Workload, first: Grid, progress: Progress) -> None:
        self._workload, self._progress = workload, progress
        self.arranger, self.settings = Arranger(workload), Settings(workload)
        self.bounds = Bounds(workload, first)
        self.slower: dict[Trial, float] = {}
        self.spent: dict[Trial, int] = {}  # estimates
        self._fuller: dict[Trial, float] = {}
        self._sketches: dict[Hashable, Sketch] = {}

    def bound(self, trial: Trial) -> float:
        grid, seconds = trial.grid, self.bounds.likely(trial.grid)
        if grid.places == 1:
            return seconds
        count = max(self.settings.counts(grid, trial.divides), default=1)
        share = min(bubble_share(*each) for each in self.settings.schedules(grid, count))
        return seconds * (1 + (grid.places - 1) / count * (share if count > 1 else 1))

    def _key(self, trial: Trial) -> Hashable:
        """Trials that are equal in this share a sketch."""
        per_node = self._workload.costs.cluster.per_node
        inner = [(role, size, min(apart, per_node)) for role, size, apart in trial.grid.inner]
        return *inner, trial.divides, trial.frugal

    def is_affordable(self, trial: Trial) -> bool:
        is_known = self._key(trial) in self._sketches
        return trial.grid.is_plain or is_known or self._workload.costs.priced < _ROUTES

    def sketch(self, trial: Trial) -> Sketch:
        key, (grid, divides, frugal) = self._key(trial), trial
        if key not in self._sketches:
            self._progress(f"Solving the mesh {grid.mesh}")
            sharding = self.settings.shardings(grid, 1 + divides)[0]
            sketch = self._sketches[key] = self.arranger.sketch(grid, sharding, divides, frugal)
            self.bounds.learn(grid, sketch.per_sample)
        return self._sketches[key]

    def room(self, trial: Trial) -> float:
        """The bytes that a sketch may come to."""
        is_cheap = self.arranger.work + 4 * len(self._workload.graph.nodes) < LITTLE_WORK
        doubt = _CHEAP_DOUBT if is_cheap else _DOUBT
        usual = min(self._fuller.values(), default=1) * doubt
        return self._workload.limit_bytes / self._fuller.get(trial, usual)

    def rate(self, setting: Setting) -> Rough:
        trial = Trial.of(setting)
        share = None if self.settings.may_recompute else 1
        return self.sketch(trial).rate(setting, self.room(trial), share)

    def estimate(self, setting: Setting) -> Estimate:
        trial, rough, before = Trial.of(setting), self.rate(setting), self.arranger.estimates
        grid, may_keep = setting.grid, self.settings.may_recompute
        pipeline = f" in {grid.places} stages" * (grid.places > 1)
        self._progress(f"Simulating the mesh {grid.mesh}{pipeline}")
        estimate = self.arranger.estimate(setting, rough if may_keep else None)
        self.spent[trial] = self.spent.get(trial, 0) + self.arranger.estimates - before
        # The sketch is judged at the share of the blocks that was recomputed in the end.
        share = len(estimate.arrangement.recomputed) / max(len(estimate.chain.blocks), 1)
        rough = self.sketch(trial).rate(setting, 0, share)
        self._fuller[trial] = estimate.needed_bytes / max(rough.peak_bytes, 1)
        if estimate.fits:
            slower = estimate.seconds / max(rough.seconds, 1e-12)
            self.slower[trial] = min(slower, self.slower.get(trial, math.inf))
        return estimate
