"""Timing contenders in turns. Each has processes of its own, which sleep while another runs."""

import contextlib
import ctypes
import gc
import os
import resource
import statistics
import time
from dataclasses import dataclass, field

import torch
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


def prepare(name, contender):
    """None if the contender does not apply. Two rounds of the batches compile and warm up."""
    workload = WORKLOADS[name]
    model, batches = workload.build()
    step = contender(model, batches, workload.precision)
    if step is None:
        return None
    _steps.update(current=step, round=len(batches))
    losses = [float(step()) for _ in range(2 * len(batches))]
    return losses[0], getattr(step, "plan", None)


def forget():
    _steps.clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def take_turn(steps):
    steps = -(-steps // _steps["round"]) * _steps["round"]
    _steps["current"]()  # another contender has had the caches since the last turn
    if dist.is_initialized():
        dist.barrier()
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
    for _ in range(steps):
        _steps["current"]()
    seconds = time.perf_counter() - start
    return seconds / steps, (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / steps


def is_repeatable(name):
    """Whether all contenders compute one loss: no dropout, batch norm or rounding to 16 bits."""
    workload = WORKLOADS[name]
    model, (batch, *_) = workload.build()
    with torch.no_grad():
        outputs = [model.train(mode)(**batch) for mode in (False, True)]
    one, other = (getattr(output, "loss", output) for output in outputs)
    return workload.precision is None and torch.allclose(one, other, rtol=1e-6)


class Track(contextlib.ExitStack):
    """Keeps each contender's processes from one race to the next."""

    def __init__(self):
        super().__init__()
        self._pools = {}

    def race(self, workload, contenders, turns, steps):
        """`contenders` maps a name to a number of ranks and a function from `contenders.py`."""
        results = {}
        for name, (ranks, contender) in contenders.items():
            if name not in self._pools:
                self._pools[name] = self.enter_context(RankPool(ranks, TUNED_ALLOCATOR))
            prepared = self._pools[name].run(prepare, workload, contender)
            if prepared[0] is not None:
                losses, plans = zip(*prepared, strict=True)
                results[name] = Result(statistics.mean(losses), plans[0])
        first = [result.first_loss for result in results.values()]
        if max(first) - min(first) > 1e-4 * max(first) and is_repeatable(workload):
            raise SystemExit(f"The contenders do not compute the same loss: {results}")
        for _ in range(turns):
            for name, result in results.items():
                seconds, faults = map(
                    max, zip(*self._pools[name].run(take_turn, steps), strict=True)
                )
                result.turns.append(seconds)
                result.faults.append(faults)
        for name in results:
            self._pools[name].run(forget)
        return results


def race(workload, contenders, turns, steps):
    with Track() as track:
        return track.race(workload, contenders, turns, steps)
