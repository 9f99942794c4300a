"""From a setting of the outer search to an estimate: splits, stages and recomputed blocks."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from typing import NamedTuple

from meshwright.errors import StrategyError
from meshwright.planner.assignment import Assignment
from meshwright.planner.decisions import Arrangement, Candidate
from meshwright.planner.estimate import Estimate
from meshwright.planner.space import Space
from meshwright.planner.stages import Stages, follow_homes
from meshwright.planner.workload import Workload
from meshwright.schedule.actions import FORWARD, SCHEDULES, WEIGHTS, Pipeline


class Setting(NamedTuple):
    """`frugal` splits tensors for the sake of memory, even where that costs time."""

    candidate: Candidate
    micro_batches: int
    schedule: str | None
    interleave: int
    recompute: str
    frugal: bool = False


def sample_axis(candidate: Candidate) -> int | None:
    axes = [axis for axis, role in enumerate(candidate.roles) if role == "dp"]
    return max(axes, key=candidate.mesh.shape.__getitem__, default=None)


class Arranger:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._assignment = functools.cache(self._solve)
        self._stages = functools.cache(self._weigh)
        self.estimate = functools.cache(self._estimate)

    def _solve(self, candidate: Candidate, divides: bool, frugal: bool) -> Assignment:
        division = self._workload.chain(divides).division
        return Space(self._workload, candidate, division, sample_axis(candidate), frugal).solve()

    def _weigh(self, assignment: Assignment, divides: bool) -> Stages:
        workload = self._workload
        return Stages(workload.chain(divides), assignment, workload.costs, workload.state_copies)

    def _estimate(self, setting: Setting) -> Estimate:
        """With `recompute` applied to every block."""
        workload, candidate, divides = self._workload, setting.candidate, setting.micro_batches > 1
        assignment = self._assignment(candidate._replace(places=1), divides, setting.frugal)
        sharding = candidate.sharding
        if sharding is None:
            state = workload.graph.state
            sharding = int(
                any(at.stored is not at.read for v, at in assignment.inputs.items() if v in state)
            )
        blocks = len(workload.chain(divides).blocks) * (setting.recompute != "none")
        arrangement = Arrangement(
            candidate.places,
            setting.schedule,
            setting.micro_batches,
            sample_axis(candidate),
            sharding,
            int(workload.strategy.fuse_broadcast_MB * 2**20),
            self._starts(setting, assignment, None),
            setting.recompute,
            tuple(range(blocks)),
        )
        estimate = Estimate(workload, candidate, assignment, arrangement)
        for _ in range(2):
            if estimate.fits or candidate.places == 1 or workload.homes is not None:
                break
            starts = self._starts(setting, assignment, estimate)
            if starts == estimate.arrangement.starts:
                break
            other = self._changed(estimate, starts=starts)
            estimate = min(estimate, other, key=lambda each: each.needed_bytes)
        return estimate

    def _starts(
        self, setting: Setting, assignment: Assignment, tried: Estimate | None
    ) -> tuple[int, ...]:
        """Cuts for equal time; after a try that did not fit, within the room that it has shown."""
        workload, places = self._workload, setting.candidate.places
        count, chain = places * setting.interleave, workload.chain(setting.micro_batches > 1)
        if count == 1:
            return ()
        if workload.homes is not None:
            return follow_homes(chain, workload.homes, count)
        if count > len(chain.cuts) + 1:
            asked = f"pp={places}" + f" with interleave={setting.interleave}" * (count > places)
            raise StrategyError(
                f"{asked} needs {count} stages, but the model can be cut into at most "
                f"{len(chain.cuts) + 1}: each needs parameters of its own.\n"
                "Use fewer stages, and give the other ranks to dp or tp."
            )
        stages, kept = self._stages(assignment, setting.micro_batches > 1), _in_flight(setting)
        if tried is None:
            return stages.cut(kept, [float("inf")] * count)
        rough = stages.rough_bytes(tried.arrangement.starts, kept)
        scale = tried.needed_bytes / max(profile.ceiling for profile in tried.memory)
        spare = [workload.limit_bytes / scale - profile.ceiling for profile in tried.memory]
        return stages.cut(
            kept, [size + spare[at % places] / setting.interleave for at, size in enumerate(rough)]
        )

    def fewest_blocks(self, estimate: Estimate) -> Estimate:
        """The same with just as many recomputed blocks as the limit demands.

        A place's first blocks go first, since their activations would be held the longest.
        """
        arrangement, limit = estimate.arrangement, self._workload.limit_bytes
        places = range(arrangement.places)
        stages = [bisect.bisect_right(arrangement.starts, b.start) for b in estimate.chain.blocks]
        blocks = [[at for at, s in enumerate(stages) if s % len(places) == p] for p in places]
        low, high = [0 for _ in places], [len(own) for own in blocks]

        def with_counts(counts: list[int]) -> Estimate:
            chosen = itertools.chain(*(own[:n] for own, n in zip(blocks, counts, strict=True)))
            return self._changed(estimate, recomputed=tuple(sorted(chosen)))

        best = estimate
        while low != high:
            middle = [(one + other) // 2 for one, other in zip(low, high, strict=True)]
            tried = with_counts(middle)
            scale = tried.needed_bytes / max(profile.ceiling for profile in tried.memory)
            for place, profile in enumerate(tried.memory):
                if scale * profile.ceiling <= limit:
                    high[place] = middle[place]
                else:
                    low[place] = min(middle[place] + 1, high[place])
            best = tried if tried.fits else best
        if len(best.arrangement.recomputed) > sum(high) and (tried := with_counts(high)).fits:
            return tried
        return best

    @staticmethod
    def _changed(estimate: Estimate, **changes: tuple[int, ...]) -> Estimate:
        arrangement = dataclasses.replace(estimate.arrangement, **changes)  # type: ignore[arg-type]
        return Estimate(estimate.workload, estimate.candidate, estimate.assignment, arrangement)


def _in_flight(setting: Setting) -> list[float]:
    """For each stage, about what share of the batch's activations it holds at most."""
    places, count = setting.candidate.places, setting.micro_batches
    pipeline, most = Pipeline(places, count, setting.interleave), []
    for place in range(places):
        actions = SCHEDULES[setting.schedule](pipeline, place) if setting.schedule else []
        frees = WEIGHTS if setting.schedule == "zero-bubble" else "backward"
        changes = ((action.kind == FORWARD) - (action.kind == frees) for action in actions)
        most.append(max(itertools.accumulate(changes), default=1) / setting.interleave / count)
    saved = {"none": 1, "selective": 0.5, "full": 0.1}[setting.recompute]
    return [saved * most[stage % places] for stage in range(places * setting.interleave)]
