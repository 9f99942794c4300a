"""The outer search: meshes, pipelines, micro-batches, sharding and recomputation.

It is best first. Each way to save memory costs time, so it is tried only on a setting that does
not fit, and only while that setting is faster than the best one that does.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright.errors import MemoryLimitError, StrategyError
from meshwright.layout.layout import Layout
from meshwright.planner.arranging import Arranger, Setting, sample_axis
from meshwright.planner.costs import Residence
from meshwright.planner.decisions import Candidate
from meshwright.planner.describing import describe, too_large
from meshwright.planner.division import MixedSamplesError
from meshwright.planner.estimate import Estimate
from meshwright.planner.plan import Plan
from meshwright.planner.workload import Workload
from meshwright.rules.choice import Sharded

_WORTH_MIXING = 0.99  # a plan that mixes roles on an axis must win by this much
# A pipeline has to capture every new batch shape, and is slow to call eagerly. So it must win well.
_WORTH_A_PIPELINE, _PIPELINE_SECONDS = 0.9, 5e-3


class Found(NamedTuple):
    estimate: Estimate
    plan: Plan


def search(workload: Workload, options: Sequence[Candidate]) -> Found:
    """The fastest plan on any of `options` that fits the memory limit."""
    best, *others = _Search(workload, options).run()
    alternatives = tuple(describe(other) for other in others if None not in other.candidate.roles)
    return Found(best, dataclasses.replace(describe(best), alternatives=alternatives))


class _Search:
    def __init__(self, workload: Workload, options: Sequence[Candidate]) -> None:
        self._workload, self._strategy, self._options = workload, workload.strategy, options
        self._arranger = Arranger(workload)
        self._queue: list[tuple[float, int, Setting]] = []
        self._seen: set[Setting] = set()
        self._fitting: dict[Candidate, Estimate] = {}  # the best on each mesh
        self._leanest = functools.cache(self._find_leanest)
        self._refusal: StrategyError | None = None
        self._smallest: Estimate | None = None

    def run(self) -> list[Estimate]:
        for candidate in self._options:
            for setting in self._first_settings(candidate):
                self._push(setting, self._bound(setting) if candidate.places > 1 else 0)
        best = math.inf
        while self._queue and self._queue[0][0] < best:
            setting = heapq.heappop(self._queue)[-1]
            try:
                self._try(setting)
            except StrategyError as error:
                self._refusal = self._refusal or error
            best = min(map(self._rating, self._fitting.values()), default=math.inf)
        if self._smallest is not None and not self._fitting:
            raise MemoryLimitError(too_large(self._smallest))
        if self._refusal is not None and not self._fitting:
            raise self._refusal
        return sorted(self._fitting.values(), key=self._rating)

    def _push(self, setting: Setting, seconds: float) -> None:
        if setting not in self._seen:
            self._seen.add(setting)
            bound = self._handicapped(seconds, setting.candidate) if seconds else 0
            heapq.heappush(self._queue, (bound, len(self._seen), setting))

    def _try(self, setting: Setting) -> None:
        estimate = self._arranger.estimate(setting)
        if estimate.fits:
            if setting.recompute != "none" and self._strategy.recompute is None:
                estimate = self._arranger.fewest_blocks(estimate)
            key = setting.candidate._replace(sharding=None)
            rivals = self._fitting.get(key, estimate), estimate
            self._fitting[key] = min(rivals, key=self._rating)
            return
        leanest = self._leanest(self._saving_most(setting))
        self._smallest = min(self._smallest or leanest, leanest, key=lambda e: e.needed_bytes)
        if leanest.fits:
            # Recomputation may come to few blocks, so its own time is no bound.
            plain = self._arranger.estimate(
                setting._replace(recompute=self._strategy.recompute or "none")
            )
            for leaner in self._leaner(setting):
                self._push(leaner, plain.seconds)

    def _rating(self, estimate: Estimate) -> float:
        return self._handicapped(estimate.seconds, estimate.candidate)

    def _handicapped(self, seconds: float, candidate: Candidate) -> float:
        if candidate.places > 1:
            return max(seconds / _WORTH_A_PIPELINE, seconds + _PIPELINE_SECONDS)
        return seconds / (_WORTH_MIXING if None in candidate.roles else 1)

    @functools.cached_property
    def _arithmetic(self) -> float:
        """The seconds that one device would take for the operators alone."""
        mesh, kernel = self._options[0].mesh, self._workload.costs.kernel
        whole = functools.cache(lambda rule: kernel(Sharded(rule, mesh, (None,) * mesh.ndim)))
        return float(sum(whole(node.rule) for node in self._workload.graph.nodes))

    def _bound(self, setting: Setting) -> float:
        """Perfectly shared work, the schedule's bubble, and the weights once per micro-batch."""
        places, ranks = setting.candidate.places, setting.candidate.mesh.size()
        bubble = (places - 1) / setting.micro_batches / setting.interleave
        bubble /= 3 if setting.schedule == "zero-bubble" else 1
        again = (setting.micro_batches - 1) * self._weights_again
        return ((self._arithmetic + again) * (1 + bubble) + self._update) / (places * ranks)

    @functools.cached_property
    def _weights_again(self) -> float:
        """Two products read each matrix, and one adds to its gradient."""
        workload = self._workload
        size = sum(v.nbytes for v in workload.graph.gradients if v in workload.factors.multiplied)
        return workload.costs.copy(2.5 * size)

    @functools.cached_property
    def _update(self) -> float:
        graph, mesh = self._workload.graph, self._options[0].mesh
        wholes = ((value, Layout(mesh, value.shape)) for value in graph.gradients)
        return sum(self._workload.costs.upkeep(Residence(at, at), v, graph) for v, at in wholes)

    def _first_settings(self, candidate: Candidate) -> Iterator[Setting]:
        strategy, counts = self._strategy, self._counts(candidate)
        recompute = (strategy.recompute or "none") if self._workload.trains else "none"
        for count in counts if candidate.places > 1 else counts[:1]:
            for schedule, interleave in self._schedules(candidate, count):
                yield Setting(candidate, count, schedule, interleave, recompute)

    def _counts(self, candidate: Candidate) -> list[int]:
        """The numbers of micro-batches that are worth a try, from the smallest."""
        axis, pinned = sample_axis(candidate), self._strategy.micro_batches
        samples = self._workload.chain(False).division.samples
        share = -(-samples // (1 if axis is None else candidate.mesh.shape[axis]))
        if pinned == 1 or share == 1:
            return [1]
        if pinned is None and None in candidate.roles and not self._workload.fixed:
            return [1]
        if pinned is not None:
            return [min(pinned, share)] if self._can_divide(insist=self._workload.trains) else [1]
        doubling = (2**power for power in range(share.bit_length()))
        return sorted({*doubling, share}) if candidate.places == 1 or self._can_divide() else [1]

    def _can_divide(self, insist: bool = False) -> bool:
        if self._mixing is not None and insist:
            raise self._mixing
        return self._mixing is None

    @functools.cached_property
    def _mixing(self) -> MixedSamplesError | None:
        try:
            self._workload.chain(True)
        except MixedSamplesError as error:
            return error
        return None

    def _schedules(self, candidate: Candidate, count: int) -> list[tuple[str | None, int]]:
        strategy, workload, places = self._strategy, self._workload, candidate.places
        interleave = workload.stage_count // places if workload.stage_count else strategy.interleave
        if places == 1:
            interleave = 1
        if not workload.trains:
            return [(None, interleave or 1)]
        if strategy.schedule is not None:
            return [(strategy.schedule, interleave or 1 + (strategy.schedule == "interleaved"))]
        if (interleave or 1) > 1:
            return [("interleaved", interleave or 1)]
        found: list[tuple[str | None, int]] = [("1f1b", 1)]
        if places > 1 and count > 1:
            found += [("zero-bubble", 1), *[("interleaved", 2)] * (interleave is None)]
        return found

    def _shardings(self, candidate: Candidate) -> list[int]:
        """The higher stages that are left to the planner."""
        is_free = self._strategy.sharding is None and self._workload.stage_count is None
        has_axis = candidate.mesh.size() > 1 and set(candidate.roles) != {"tp"}
        return [s for s in (1, 2, 3) if is_free and has_axis and s > (candidate.sharding or 0)]

    def _leaner(self, setting: Setting) -> Iterator[Setting]:
        candidate = setting.candidate
        if self._strategy.recompute is None and self._workload.trains:
            further = {"none": "selective", "selective": "full"}.get(setting.recompute)
            yield setting._replace(recompute=further or setting.recompute)
        # What follows starts without recomputation again, since it may need none.
        setting = setting._replace(recompute=self._strategy.recompute or "none")
        for sharding in self._shardings(candidate)[:1]:
            yield setting._replace(candidate=candidate._replace(sharding=sharding))
        for count in itertools.islice(
            filter(setting.micro_batches.__lt__, self._counts(candidate)), 1
        ):
            if self._can_divide():
                yield setting._replace(micro_batches=count)
        if set(candidate.roles) != {"dp"}:
            yield setting._replace(frugal=True)

    def _saving_most(self, setting: Setting) -> Setting:
        candidate = setting.candidate
        recompute = (self._strategy.recompute or "full") if self._workload.trains else "none"
        sharding = max(self._shardings(candidate), default=candidate.sharding)
        return setting._replace(
            candidate=candidate._replace(sharding=sharding),
            micro_batches=1,
            recompute=recompute,
            frugal=set(candidate.roles) != {"dp"},
        )

    def _find_leanest(self, setting: Setting) -> Estimate:
        """Micro-batches hold all gradients from the start, so one large one may take less."""
        counts = self._counts(setting.candidate)
        ends = {counts[0], counts[-1] if self._can_divide() else 1}
        estimates = (
            self._arranger.estimate(setting._replace(micro_batches=n)) for n in sorted(ends)
        )
        return min(estimates, key=lambda estimate: estimate.needed_bytes)
