"""The few numbers that describe the machine, and how they are measured."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from meshwright import cache
from meshwright.comm import job
from meshwright.comm.ledger import recording
from meshwright.comm.transfer import transfer
from meshwright.kernels import products
from meshwright.layout.layout import Layout, split_along
from meshwright.layout.mesh import ProcessMesh


@dataclass(frozen=True)
class Cluster:
    """Rates are those of one rank while all ranks work. Units are seconds and bytes."""

    ranks: int
    flops: float  # of a matrix product
    memory_bandwidth: float  # read plus written, by an elementwise operator
    call_seconds: float  # of an operator on tiny tensors
    link_latency: float  # of one collective
    link_bandwidth: float  # received
    shares_memory: bool = False

    @classmethod
    def measure(cls) -> Cluster:
        """This job's own numbers: measured once, in a few seconds, and then read from disk.

        All ranks call it, and all get rank 0's result.
        """
        own = job.current()
        products.tune_typical()
        name = f"cluster-{own.size}-{own.transport.name}-{own.device.type}"
        stored = own.transport.broadcast(cache.read(name), "calibrate")
        if stored.keys() != {field.name for field in dataclasses.fields(cls)}:
            with (
                recording(Counter()),
                torch.no_grad(),
                torch.autocast(own.device.type, enabled=False),
            ):
                stored = own.transport.broadcast(dataclasses.asdict(_measure(own)), "calibrate")
            if own.rank == 0:
                cache.write(name, stored)
        return cls(**stored)


def _measure(own: job.Job) -> Cluster:
    def seconds(work: Callable[[], object], calls: int = 1) -> float:
        best = math.inf
        for _ in range(4):
            own.transport.barrier("calibrate")
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if own.device.type == "cuda":
                torch.cuda.synchronize()
            best = min(best, (time.perf_counter() - start) / calls)
        return best

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.float32, device=own.device)

    on_cpu = own.device.type == "cpu"
    side = 768 if on_cpu else 4096
    square, tiny, large = ones(side, side), ones(8), ones(1 << 24)
    multiply = products.product if on_cpu else torch.mm
    mesh = ProcessMesh(list(range(own.size)))

    def reduce_scatter(elements: int, calls: int) -> float:
        shape = (elements * own.size,)
        run = transfer(Layout(mesh, shape, ["sum"]), split_along(mesh, shape, 0), torch.float32)
        data = ones(*shape)
        return seconds(lambda: run(data), calls)

    elements = (1 << 22) // own.size
    return Cluster(
        ranks=own.size,
        flops=2 * side**3 / seconds(lambda: multiply(square, square), 2),
        memory_bandwidth=2 * large.nbytes / seconds(lambda: large.mul_(1.0)),
        call_seconds=seconds(lambda: torch.ops.aten.add.Tensor(tiny, tiny), 200),
        link_latency=reduce_scatter(8, 10),
        link_bandwidth=4 * elements * max(own.size - 1, 1) / reduce_scatter(elements, 1),
        shares_memory=own.transport.shares_memory,
    )
