"""The outer search: meshes, pipelines, micro-batches, sharding and recomputation.

It is best first, on three levels. A mesh has a bound. When that is the least, the mesh is sketched
under every setting. When a sketch is the least, it is estimated in full.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright.errors import MemoryLimitError, StrategyError
from meshwright.graph.capture import without_collection
from meshwright.planner.decisions import Candidate
from meshwright.planner.describing import Standings, final_plan, too_large
from meshwright.planner.estimate import Estimate
from meshwright.planner.plan import Plan
from meshwright.planner.searching.candidates import Grid, Setting
from meshwright.planner.searching.sketch import Rough
from meshwright.planner.searching.trials import LITTLE_WORK, Progress, Trial, Trials
from meshwright.planner.workload import Workload

_WORTH_MIXING = 0.99  # a plan on any but the textbook meshes must win by this much
# On a CPU a pipeline must win well: it captures every batch shape, and is slow to call eagerly.
_WORTH_A_PIPELINE, _PIPELINE_SECONDS = 0.9, 5e-3
# The share of its sketch that an estimate may come to: on a mesh that has none yet, and on others.
_FIRST_HOPE, _HOPE = 0.95, 0.985
_SOME_WORK, _MUCH_WORK = 6 * LITTLE_WORK, 30 * LITTLE_WORK
_ESTIMATES, _ESTIMATES_A_MESH = 18, 5  # these count once some work is done
_HOPELESS = 3  # from then on, a sketch this many times as slow as the best gets no estimate
_LEANER = {"none": "selective", "selective": "full"}


class Found(NamedTuple):
    estimate: Estimate
    plan: Plan


@without_collection()
def search(
    workload: Workload, options: Sequence[Grid | Candidate], progress: Progress = lambda _: None
) -> Found:
    """The fastest plan on any of `options` that fits the memory limit."""
    grids = [option if isinstance(option, Grid) else Grid.of(option) for option in options]
    standings = _Search(workload, grids, progress).run()
    return Found(standings.estimates[0], final_plan(standings))


class _Search:
    def __init__(self, workload: Workload, grids: Sequence[Grid], progress: Progress) -> None:
        self._workload, self._grids = workload, grids
        self._trials = trials = Trials(workload, grids[0], progress)
        self._arranger, self._settings = trials.arranger, trials.settings
        self._queue: list[tuple[float, int, Trial | Setting]] = []
        self._order = itertools.count()
        self._opened: set[Trial] = set()
        self._tried: set[Setting] = set()
        self._hopeful: dict[Grid, dict[Setting, float]] = {}  # the sketches that fit
        self._leanest: dict[Trial, tuple[float, Setting]] = {}  # of those that do not
        self._fitting: dict[Grid, tuple[Estimate, Setting]] = {}  # the best on each mesh
        self._too_slow: dict[Grid, float] = {}
        self._best = math.inf
        self._smallest: Estimate | None = None
        self._refusal: StrategyError | None = None

    def run(self) -> Standings:
        for grid in self._grids:
            with self._noting_refusal():
                self._push(self._trials.bounds.likely(grid), self._first_trial(grid))
        while self._queue and not self._is_over(self._queue[0][0]):
            with self._noting_refusal():
                self._advance()
        if not self._fitting:
            self._try_the_leanest()
        self._add_runners_up()
        (best, setting), *others = sorted(
            self._fitting.values(),
            key=lambda pair: self._handicapped(pair[0].seconds, pair[1].grid),
        )
        return Standings(
            [self._polished(best, setting), *(estimate for estimate, _ in others)],
            self._too_full(),
            self._too_slow,
            min(map(self._trials.bounds.certain, self._grids)),
        )

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except StrategyError as error:
            self._refusal = self._refusal or error

    def _handicapped(self, seconds: float, grid: Grid) -> float:
        if grid.places > 1 and not self._workload.costs.overlaps:
            seconds = max(seconds / _WORTH_A_PIPELINE, seconds + _PIPELINE_SECONDS)
        return seconds if grid.is_plain else seconds / _WORTH_MIXING

    def _is_over(self, least: float) -> bool:
        work, patience = self._arranger.work, 1 if self._fitting else 2
        is_spent = self._arranger.estimates >= patience * _ESTIMATES and work >= _SOME_WORK
        hope = min(min(self._trials.slower.values(), default=1) * _FIRST_HOPE, 1)
        return is_spent or work >= patience * _MUCH_WORK or least * hope >= self._best

    def _push(self, seconds: float, item: Trial | Setting) -> None:
        key = self._handicapped(seconds, item.grid)
        heapq.heappush(self._queue, (key, next(self._order), item))

    def _first_trial(self, grid: Grid) -> Trial:
        """Without a pipeline, micro-batches wait until one pass turns out not to fit."""
        return Trial(grid, grid.places > 1 or not self._settings.counts(grid, False))

    def _advance(self) -> None:
        key, _, item = heapq.heappop(self._queue)
        if isinstance(item, Setting):
            self._consider(item, key)
        elif item not in self._opened and key < self._best:
            bound = self._trials.bound(item)
            if self._handicapped(bound, item.grid) > key * 1.001:
                self._push(bound, item)
            elif self._trials.is_affordable(item):
                self._open(item)

    def _open(self, trial: Trial) -> None:
        if trial in self._opened:
            return
        self._opened.add(trial)
        settings = list(self._settings.on(*trial))
        if not settings and trial.divides and trial.grid.places > 1:
            self._open(trial._replace(divides=False))
        is_free = settings and None in trial.grid.roles and trial.grid.given is None
        if (
            is_free
            and self._workload.costs.overlaps
            and not self._trials.sketch(trial).splits_state
        ):
            return  # it is data parallelism, which has a mesh of its own
        for setting in settings:
            self._offer(setting)

    def _offer(self, setting: Setting) -> None:
        rough = self._trials.rate(setting)
        if rough.fits:
            self._hopeful.setdefault(setting.grid, {})[setting] = rough.seconds
            self._push(rough.seconds, setting)
        else:
            self._turn_leaner(setting, rough)

    def _turn_leaner(self, setting: Setting, rough: Rough) -> None:
        """Each way to save memory costs time, so it is tried only where a setting does not fit."""
        trial = Trial.of(setting)
        self._hopeful.get(setting.grid, {}).pop(setting, None)
        if rough.peak_bytes < self._leanest.get(trial, (math.inf,))[0]:
            self._leanest[trial] = rough.peak_bytes, setting
        if self._settings.may_recompute and setting.recompute in _LEANER:
            self._offer(setting._replace(recompute=_LEANER[setting.recompute]))
        others = [trial._replace(divides=True)]
        if trial.grid.inner and not trial.frugal:
            is_near = rough.peak_bytes * self._trials.sketch(trial).thrift < self._trials.room(
                trial
            )
            others += [trial._replace(frugal=True)] if is_near else []
        for other in others:
            if other not in self._opened:
                self._push(rough.seconds, other)

    def _consider(self, setting: Setting, key: float) -> None:
        trial, rough, trials = Trial.of(setting), self._trials.rate(setting), self._trials
        seconds = self._handicapped(rough.seconds, setting.grid)
        if seconds > key * 1.001 or not rough.fits:
            self._offer(setting)  # an estimate has shown that there is less room
        elif trial not in trials.slower:
            # A variant of a mesh is taken to miss its sketch as much as that mesh did.
            alike = (
                s
                for t, s in trials.slower.items()
                if t.grid.inner == setting.grid.inner and t.grid.places == setting.grid.places
            )
            if seconds * min(alike, default=0) < self._best:
                self._estimate(setting)
        elif trials.spent[trial] < _ESTIMATES_A_MESH or self._arranger.work < _SOME_WORK / 2:
            is_additive = setting.grid.places == 1 and not self._workload.costs.overlaps
            if seconds * trials.slower[trial] * (1 + 1e-9 if is_additive else _HOPE) < self._best:
                self._estimate(setting)

    def _estimate(self, setting: Setting) -> None:
        if setting in self._tried:
            return
        self._tried.add(setting)
        grid, estimate = setting.grid, self._trials.estimate(setting)
        if not estimate.fits:
            self._smallest = min(self._smallest or estimate, estimate, key=lambda e: e.needed_bytes)
            self._turn_leaner(setting, self._trials.rate(setting))
        elif grid not in self._fitting or estimate.seconds < self._fitting[grid][0].seconds:
            self._fitting[grid] = estimate, setting
            self._best = min(self._best, self._handicapped(estimate.seconds, grid))

    def _try_the_leanest(self) -> None:
        """No sketch fits. Either one is too gloomy, or the error is to say what would."""
        for grid in dict.fromkeys(trial.grid for trial in self._leanest):
            for divides, frugal in itertools.product((False, True), {False, bool(grid.inner)}):
                with self._noting_refusal():
                    if self._trials.is_affordable(trial := Trial(grid, divides, frugal)):
                        self._open(trial)
        end = self._arranger.work + _SOME_WORK / 2
        hopeful = [min(own, key=own.__getitem__) for own in self._hopeful.values() if own]
        leanest = [setting for _, setting in sorted(self._leanest.values(), key=lambda p: p[0])]
        for setting in [*leanest[:1], *hopeful, *leanest]:
            with self._noting_refusal():
                if self._arranger.work < end:
                    self._estimate(setting)
        if self._smallest is not None and not self._fitting:
            raise MemoryLimitError(too_large(self._smallest))
        if not self._fitting:
            raise self._refusal or StrategyError("No mesh suits the pins.\nRemove some.")

    def _add_runners_up(self) -> None:
        """Each textbook kind of plan is estimated, on the mesh that promises most for it."""
        kinds: dict[tuple[bool, ...], list[Grid]] = {}
        for grid in self._grids:
            if grid.is_plain and (grid.places == 1 or self._workload.costs.overlaps):
                kind = grid.dp > 1, bool(grid.inner), grid.places > 1
                kinds.setdefault(kind, []).append(grid)

        def promise(grid: Grid) -> float:
            if grid in self._hopeful or Trial(grid, True) in self._opened:
                return min(self._hopeful.get(grid, {}).values(), default=math.inf)
            return 1e3 * self._trials.bounds.likely(grid) * (1 + grid.places / 100)

        for grids in kinds.values():
            if self._fitting.keys().isdisjoint(grids) and self._arranger.work < 1.4 * _MUCH_WORK:
                with self._noting_refusal():
                    self._try_once(min(grids, key=promise))

    def _try_once(self, grid: Grid) -> None:
        self._open(self._first_trial(grid))
        for _ in range(2):
            if not self._hopeful.get(grid):
                self._open(Trial(grid, True))
            if (hopeful := self._hopeful.get(grid)) and grid not in self._fitting:
                setting = min(hopeful, key=hopeful.__getitem__)
                if hopeful[setting] > _HOPELESS * self._best and self._arranger.work > _SOME_WORK:
                    self._too_slow[grid] = hopeful[setting]
                else:
                    self._estimate(setting)

    def _too_full(self) -> dict[Grid, float]:
        """The meshes on which no sketch fits, with the least that one needs."""
        sizes: dict[Grid, float] = {}
        for (grid, *_), (size, _) in self._leanest.items():
            is_out = grid not in self._fitting and not self._hopeful.get(grid)
            if is_out and Trial(grid, True) in self._opened:
                sizes[grid] = min(size, sizes.get(grid, size))
        return sizes

    def _polished(self, best: Estimate, setting: Setting) -> Estimate:
        def is_better(other: Estimate) -> bool:
            return other.fits and other.seconds < best.seconds

        workload, arranger = self._workload, self._arranger
        if workload.strategy.searching.name != "auto":
            return best
        if setting.frugal and is_better(other := arranger.spending(best)):
            best = other
        end = arranger.work + LITTLE_WORK
        while workload.homes is None and len(workload.graph.nodes) < LITTLE_WORK / 5:
            moves = itertools.takewhile(lambda _: arranger.work < end, arranger.neighbours(best))
            if (better := next(filter(is_better, moves), None)) is None:
                break
            best = better
        return best
