"""Measuring the job's own device and links. Rates are those of one rank while all ranks work."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import psutil
import torch

from meshwright.comm import job
from meshwright.comm.ledger import recording
from meshwright.comm.transfer import transfer
from meshwright.kernels import products
from meshwright.layout.layout import Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.machine.hardware import Device, Link, Preset

# A step reaches these shares of the best rates: its products have other shapes and its ranks wait
# for each other, and it writes to memory that it has not just read.
_CPU_EFFICIENCIES = 0.9, 0.6


def ranks_per_node(own: job.Job) -> int:
    """The largest block size at which every block of neighbouring ranks is on one host."""
    hosts = own.hosts
    return math.gcd(own.size, *(r for r in range(1, own.size) if hosts[r] != hosts[r - 1]))


def measure(own: job.Job, per_node: int) -> Preset:
    with recording(Counter()), torch.no_grad(), torch.autocast(own.device.type, enabled=False):
        mesh = ProcessMesh(np.arange(own.size).reshape(-1, per_node))
        within = _link(own, mesh, 1)
        between = _link(own, mesh, 0) if per_node < own.size else within
        return Preset(_device(own), within if per_node > 1 else between, between)


def _seconds(own: job.Job, work: Callable[[], object], calls: int = 1) -> float:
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


def _device(own: job.Job) -> Device:
    def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=own.device)

    def rate(multiply: Callable[..., object], side: int, dtype: torch.dtype) -> float:
        square = ones(side, side, dtype=dtype)
        return 2 * side**3 / _seconds(own, lambda: multiply(square, square), 2)

    tiny, large = ones(8), ones(1 << 24)
    bandwidth = 2 * large.nbytes / _seconds(own, lambda: large.mul_(1.0))
    call_seconds = _seconds(own, lambda: torch.ops.aten.add.Tensor(tiny, tiny), 200)
    if own.device.type == "cuda":
        card = torch.cuda.get_device_properties(own.device)
        rates = rate(torch.mm, 4096, torch.float32), rate(torch.mm, 8192, torch.float16)
        units = card.multi_processor_count
        return Device(card.name, card.total_memory, *rates, bandwidth, 1, 1, units, call_seconds)
    # A processor without 16-bit instructions is very slow at them, so that square is small.
    rates = rate(products.product, 768, torch.float32), rate(products.product, 256, torch.bfloat16)
    memory = psutil.virtual_memory().total // own.hosts.count(own.hosts[own.rank])
    return Device(
        "cpu", memory, *rates, bandwidth, *_CPU_EFFICIENCIES, 1, call_seconds, 0, False, 0
    )


def _link(own: job.Job, mesh: ProcessMesh, axis: int) -> Link:
    ranks = mesh.shape[axis]

    def reduce_scatter(elements: int, calls: int) -> float:
        whole = Layout(mesh, (elements * ranks,))
        split = whole.replace({axis: Split(0, 1, elements * ranks)})
        run = transfer(whole.replace({axis: "sum"}), split, torch.float32)
        data = torch.ones(whole.shape, dtype=torch.float32, device=own.device)
        return _seconds(own, lambda: run(data), calls)

    elements = (1 << (22 if own.device.type == "cpu" else 26)) // ranks
    bandwidth = 4 * elements * max(ranks - 1, 1) / reduce_scatter(elements, 1)
    return Link(bandwidth, reduce_scatter(8, 10) / max(math.log2(ranks), 1), efficiency=1)
