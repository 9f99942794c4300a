"""From a setting of the outer search to an estimate: splits, stages and recomputed blocks."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from meshwright.planner.decisions import Arrangement, sample_axis
from meshwright.planner.estimate import Estimate
from meshwright.planner.searching.candidates import Grid, Setting
from meshwright.planner.searching.sketch import Rough, Sketch, in_flight
from meshwright.planner.searching.space import Solved, Space
from meshwright.planner.searching.stages import Stages, follow_homes
from meshwright.planner.solver import Line
from meshwright.planner.workload import Workload

_ROUNDS = 6  # of the search for the fewest recomputed blocks
_FINENESS = 24  # it ends when it could spare less than one block in so many


class Arranger:
    """`work` counts the nodes and actions of all estimates so far."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self.work, self.estimates = workload, 0, 0
        self._space = functools.lru_cache(8)(self._make_space)
        self._sketch = functools.cache(self._make_sketch)

    def _make_space(self, grid: Grid, sharding: int | None, divides: bool) -> Space:
        return Space(self._workload, grid.candidate(sharding), divides)

    def _make_sketch(self, grid: Grid, sharding: int | None, divides: bool, frugal: bool) -> Sketch:
        return Sketch(self._workload, grid, self._space(grid, sharding, divides).solve(frugal))

    def sketch(self, grid: Grid, sharding: int | None, divides: bool, frugal: bool) -> Sketch:
        """Of that very mesh."""
        # The stages of sharding differ in when tensors travel, and not in the layouts.
        is_alike = sharding == 2 or (sharding == 3 and not self._workload.has_frozen)
        return self._sketch(grid._replace(places=1), 1 if is_alike else sharding, divides, frugal)

    def estimate(self, setting: Setting, rough: Rough | None = None) -> Estimate:
        """Without a `rough` idea of the blocks that need it, all are recomputed."""
        workload, grid = self._workload, setting.grid
        sketch = self.sketch(grid, setting.sharding, setting.micro_batches > 1, setting.frugal)
        solved, count = sketch.solved, grid.places * setting.interleave
        starts: tuple[int, ...] = ()
        stages = None
        if count > 1 and workload.homes is not None:
            starts = follow_homes(solved.space.folded.chain, workload.homes, count)
        elif count > 1:
            samples = sketch.samples(setting)
            seconds, sends = sketch.seconds(samples, setting.recompute), sketch.sends(samples)
            stages = Stages(solved.space.folded.edges, seconds, 2 * sends, *sketch.sizes(setting))
            if workload.strategy.searching.name == "mcmc":
                shares, rounds = solved.space.shares(), setting.micro_batches
                line = Line(shares, 2 * rounds * sends, count, grid.places, rounds)
                solved = solved.space.solve(setting.frugal, line)
                starts = tuple(solved.space.folded.edges[solved.boundaries].tolist())
            else:
                starts = stages.cut(count)
        estimate = self._recomputing(setting, solved, starts, rough)
        kept = np.tile(in_flight(setting), setting.interleave)
        for _ in range(2):
            if estimate.fits or stages is None:
                break
            # Cut again, within the room that this try has shown.
            spare = np.tile(estimate.spare_bytes, setting.interleave) / setting.interleave
            rooms = stages.rough_bytes(estimate.arrangement.starts, kept) + spare
            starts = stages.cut(count, kept, rooms) if spare.sum() > 0 else starts
            if starts == estimate.arrangement.starts:
                break
            other = self._recomputing(setting, solved, starts, rough)
            estimate = min(estimate, other, key=lambda each: each.needed_bytes)
        return estimate

    def _recomputing(
        self, setting: Setting, solved: Solved, starts: tuple[int, ...], rough: Rough | None
    ) -> Estimate:
        """With as few recomputed blocks as the limit demands.

        A place's first blocks go first, since their activations would be held the longest.
        """
        workload, places, chain = self._workload, setting.grid.places, solved.space.folded.chain
        candidate, sharding = setting.grid.candidate(setting.sharding), setting.sharding
        if sharding is None:
            inputs = zip(solved.space.folded.inputs, solved.inputs, strict=True)
            sharding = int(
                any(s is not r for (v, *_), (s, r) in inputs if v in workload.graph.state)
            )
        homes = [bisect.bisect_right(starts, block.start) % places for block in chain.blocks]
        blocks = [[at for at, home in enumerate(homes) if home == p] for p in range(places)]
        most = np.array([len(own) * (setting.recompute != "none") for own in blocks])

        def attempt(counts: np.typing.NDArray[np.int64]) -> Estimate:
            chosen = itertools.chain(*(own[:n] for own, n in zip(blocks, counts, strict=True)))
            arrangement = Arrangement(
                places,
                setting.schedule,
                setting.micro_batches,
                sample_axis(candidate),
                sharding,
                int(workload.strategy.fuse_broadcast_MB * 2**20),
                starts,
                setting.recompute,
                tuple(sorted(chosen)),
            )
            return self._counted(
                Estimate(workload, candidate, solved.assignment, arrangement, solved)
            )

        if rough is None or not most.any():
            return attempt(most)
        low, high, freed = 0 * most, most, rough.savings / np.maximum(most, 1)
        counts, best = np.ceil(rough.shares * most).astype(np.int64), None
        for turn in range(_ROUNDS):
            tried = attempt(counts)
            best, spare = tried if tried.fits else best, tried.spare_bytes
            if (counts == most)[spare < 0].any():
                return best or tried
            low, high = np.where(spare < 0, counts + 1, low), np.where(spare < 0, high, counts)
            guess = counts - np.floor(spare / freed) if turn < 2 else (low + high) // 2
            guess = np.clip(guess, low, np.maximum(low, high)).astype(np.int64)
            if tried.fits and (guess >= counts - most // _FINENESS).all():
                break
            counts = guess
        return best or attempt(most)

    def _counted(self, estimate: Estimate) -> Estimate:
        self.estimates += 1
        self.work += len(self._workload.graph.nodes) + sum(map(len, estimate.lists))
        return estimate

    def spending(self, estimate: Estimate) -> Estimate:
        """A frugal plan, made faster with the memory that it leaves."""
        solved, arrangement = estimate.solved, estimate.arrangement
        assert solved is not None
        kept = min(arrangement.places / arrangement.micro_batches, 1)
        spare = 0.9 * arrangement.places * float(estimate.spare_bytes.min())
        solved = solved.space.spend(solved, spare, kept)
        return self._counted(
            Estimate(self._workload, estimate.candidate, solved.assignment, arrangement, solved)
        )

    def neighbours(self, estimate: Estimate) -> Iterator[Estimate]:
        """With one boundary between stages at the next possible cut."""
        starts, cuts = estimate.arrangement.starts, estimate.chain.cuts
        for stage, step in itertools.product(range(len(starts)), (-1, 1)):
            at = cuts.index(starts[stage]) + step
            if 0 <= at < len(cuts) and cuts[at] not in starts:
                moved = (*starts[:stage], cuts[at], *starts[stage + 1 :])
                arrangement = dataclasses.replace(estimate.arrangement, starts=moved)
                yield self._counted(dataclasses.replace(estimate, arrangement=arrangement))
