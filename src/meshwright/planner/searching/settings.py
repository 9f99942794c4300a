"""The micro-batches, schedules, sharding and recomputation that the pins allow on a mesh."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from meshwright.errors import StrategyError
from meshwright.planner.scripts.division import MixedSamplesError
from meshwright.planner.searching.candidates import Grid, Setting
from meshwright.planner.strategy import divisors
from meshwright.planner.workload import Workload

_INTERLEAVES = (2, 3, 4, 8)
_MOST_ACTIONS = 1 << 16  # stages times micro-batches, unless both are pinned


class Settings:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._strategy = workload, workload.strategy
        self.counts = functools.cache(self._counts)

    def on(self, grid: Grid, divides: bool, frugal: bool) -> Iterator[Setting]:
        """Each with the least recomputation that the pins allow."""
        recompute = (self._strategy.recompute or "none") if self._workload.trains else "none"
        for count in self.counts(grid, divides):
            for sharding, (schedule, interleave) in itertools.product(
                self.shardings(grid, count), self.schedules(grid, count)
            ):
                yield Setting(grid, sharding, count, schedule, interleave, recompute, frugal)

    @property
    def may_recompute(self) -> bool:
        return self._strategy.recompute is None and self._workload.trains

    def _counts(self, grid: Grid, divides: bool) -> list[int]:
        """The numbers of micro-batches that are worth a try: with `divides`, those above one."""
        pinned, samples = self._strategy.micro_batches, self._workload.samples
        batch_axes = [size for role, size in grid.axes if role in ("dp", "replicas")]
        share = -(-samples // max(batch_axes, default=1))
        is_mixed = None in grid.roles and grid.given is None
        if pinned == 1 or share == 1 or is_mixed or "replicas" in grid.roles:
            return [] if divides else [1]
        if pinned is not None and self._can_divide(insist=self._workload.trains):
            return [min(pinned, share)] if divides else []
        if not divides:
            return [1]
        counts = {*divisors(share), *(2**power for power in range(share.bit_length()))} - {1}
        few = sorted(count for count in counts if count * grid.places <= _MOST_ACTIONS)
        return few if self._can_divide() else []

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

    def schedules(self, grid: Grid, count: int) -> list[tuple[str | None, int]]:
        strategy, workload, places = self._strategy, self._workload, grid.places
        pinned = workload.stage_count // places if workload.stage_count else strategy.interleave
        schedule, pinned = strategy.schedule, 1 if places == 1 else pinned
        found: list[tuple[str | None, int]] = [("1f1b", 1)]
        if not workload.trains:
            found = [(None, pinned or 1)]
        elif schedule is not None:
            found = [(schedule, pinned or 1 + (schedule == "interleaved"))]
        elif (pinned or 1) > 1:
            found = [("interleaved", pinned or 1)]
        elif places > 1 and count > 1:
            found.append(("zero-bubble", 1))
        if places == 1 or workload.homes is not None:
            return found
        chain = workload.chain(count > 1)
        self._require_cuts(places, found[0][1], len(chain.cuts) + 1)
        if pinned is None and schedule in (None, "interleaved") and workload.trains and count > 1:
            most = min(
                len(chain.cuts) + 1, max(len(chain.blocks) + 2, 2 * places), _MOST_ACTIONS // count
            )
            found += [("interleaved", each) for each in _INTERLEAVES if each * places <= most]
        return list(dict.fromkeys(found))

    @staticmethod
    def _require_cuts(places: int, interleave: int, most: int) -> None:
        if places * interleave > most:
            asked = f"pp={places}" + f" with interleave={interleave}" * (interleave > 1)
            raise StrategyError(
                f"{asked} needs {places * interleave} stages, but the model can be cut into "
                f"at most {most}: each needs parameters of its own.\n"
                "Use fewer stages, and give the other ranks to dp or tp."
            )

    def shardings(self, grid: Grid, count: int) -> list[int | None]:
        """Under None, each parameter is sharded if that saves time."""
        workload, pinned = self._workload, self._strategy.sharding
        if grid.given is not None and (workload.stage_count or pinned is not None):
            return [grid.given.sharding]
        if grid.ranks == 1 or set(grid.roles) == {"tp"}:
            return [0]
        if pinned is not None:
            return [pinned]
        # In one pass, gradients are reduced as they come under any stage.
        higher: list[int | None] = [1, 2, 3] if count > 1 else [1, 3]
        if "replicas" in grid.roles:
            return higher
        return (
            [*higher, 0] if workload.costs.overlaps and None not in grid.roles else [None, *higher]
        )
