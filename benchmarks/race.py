"""Timing contenders in turns. Each has processes of its own, which sleep while another runs."""

import contextlib
import os
import resource
import statistics
import time
from dataclasses import dataclass, field

import torch.distributed as dist
from workloads import WORKLOADS

from meshwright.comm.pool import RankPool

# Everyone gets an allocator that keeps freed memory and uses huge pages.
_SETTINGS = {"mmap_max": 0, "trim_threshold": 1 << 40, "mxfast": 0, "tcache_count": 0, "hugetlb": 1}
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in _SETTINGS.items())
}
CORES = len(os.sched_getaffinity(0))

_steps = {}


@dataclass
class Result:
    first_loss: float
    plan: object
    turns: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)


def prepare(workload, contender):
    step = _steps["current"] = contender(*WORKLOADS[workload].build())
    losses = [float(step()) for _ in range(5)]
    return losses[0], getattr(step, "plan", None)


def take_turn(steps):
    _steps["current"]()  # another contender has had the caches since the last turn
    if dist.is_initialized():
        dist.barrier()
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
    for _ in range(steps):
        _steps["current"]()
    seconds = time.perf_counter() - start
    return seconds / steps, (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / steps


def race(workload, contenders, turns, steps):
    """`contenders` maps a name to a number of ranks and a function from `contenders.py`."""
    with contextlib.ExitStack() as stack:
        pools, results = {}, {}
        for name, (ranks, contender) in contenders.items():
            pools[name] = stack.enter_context(RankPool(ranks, TUNED_ALLOCATOR))
            losses, plans = zip(*pools[name].run(prepare, workload, contender), strict=True)
            results[name] = Result(statistics.mean(losses), plans[0])
        first = [result.first_loss for result in results.values()]
        if max(first) - min(first) > 1e-4 * max(first):
            raise SystemExit(f"The contenders do not compute the same loss: {results}")
        for _ in range(turns):
            for name, pool in pools.items():
                seconds, faults = map(max, zip(*pool.run(take_turn, steps), strict=True))
                results[name].turns.append(seconds)
                results[name].faults.append(faults)
    return results
