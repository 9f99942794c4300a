"""Seconds for an operator, a route and an update, on the busiest rank, from first principles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from meshwright.graph.graph import Graph, Value
from meshwright.layout.boxes import window_offset
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.route import Step, route
from meshwright.planner.machine.cluster import Cluster
from meshwright.rules.choice import Sharded
from meshwright.rules.elementwise import ignores_first_input
from meshwright.rules.mutation import is_view
from meshwright.rules.rule import Rule

_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
# On a CPU, an element of these takes as long as so many operations of a product.
_DEAR = {
    **dict.fromkeys(["_softmax", "_log_softmax", "_log_softmax_backward_data"], 80),
    **dict.fromkeys(
        ["exp", "log", "sigmoid", "silu", "silu_backward", "gelu", "gelu_backward"], 70
    ),
    **dict.fromkeys(["tanh", "erf", "sin", "cos"], 200),
    **dict.fromkeys(["_safe_softmax", "bernoulli", "rand_like", "randn_like"], 350),
}
_CONVOLUTION_SHARE = 0.7  # of the rate of a matrix product, on a CPU
_UPDATE_PASSES = 7  # Adam reads four tensors and writes three
_CALLS_PER_STEP = 4  # the copies that a step of a route makes
_CALLS_PER_SHARD = 12  # handling a distributed parameter in the optimizer
_TILE = 64 * 64  # the fewest results that one unit of a device computes at a time


Amount = TypeVar("Amount", float, NDArray[np.float64])


class Residence(NamedTuple):
    """Where an input lives between steps, and the layout in which a step reads it.

    A parameter that is `stored` split is updated split, with its gradient and optimizer state.
    """

    stored: Layout
    read: Layout

    @property
    def fits_window(self) -> bool:
        """Whether the shards can lie side by side in shared memory, and so need no gathering."""
        return _fits_window(self.stored, self.read)


@functools.lru_cache(maxsize=4096)
def _fits_window(stored: Layout, read: Layout) -> bool:
    kinds = [step.kind for step in route(stored, read)]
    ranks = stored.mesh.ranks
    return kinds == ["all_gather"] and all(
        window_offset(stored, read, r) is not None for r in ranks
    )


class Effort(NamedTuple):
    """Seconds of the host that issues some work, of the device, and of the links."""

    host: float
    device: float
    link: float


class Costs:
    """`priced` counts the routes that have been worked out."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._device = cluster, cluster.device
        self.overlaps, self.priced = cluster.device.asynchronous, 0
        self._memory_rate = cluster.device.memory_bandwidth * cluster.device.memory_efficiency
        self.moving = functools.lru_cache(1 << 17)(self._moving)
        self.table = functools.lru_cache(1 << 13)(self._table)
        self.spread = functools.lru_cache(1 << 10)(self._spread)

    def _seconds(self, effort: Effort) -> float:
        """Its part in the time of a step. Where the host runs ahead, the slower of both counts."""
        host, device, link = effort
        return max(host, device + link) if self.overlaps else host + device + link

    def operator(self, sharded: Sharded) -> float:
        return self._seconds(self.running(sharded))

    def route(self, source: Layout, target: Layout, itemsize: int, fused: bool = False) -> float:
        return self._seconds(self.moving(source, target, itemsize, fused))

    def running(self, sharded: Sharded) -> Effort:
        device = self._device
        host = device.call_seconds + device.product_call_seconds * (
            self.overlaps and sharded.rule.flops > 0
        )
        return Effort(host, self.kernel(sharded), 0)

    def kernel(self, sharded: Sharded) -> float:
        """The device's time alone: moving the operator's bytes, and its arithmetic."""
        call, device = sharded.rule.call, self._device
        if is_view(call.operator) or call.name == "empty":
            return 0.0
        results = [(at, o) for o, at in zip(call.outputs, sharded.outputs, strict=True) if o and at]
        written = sum(layout.largest * operand.dtype.itemsize for layout, operand in results)
        read = [
            i.largest * o.dtype.itemsize for o, i in zip(call.inputs, sharded.inputs, strict=True)
        ]
        if call.name in _LOOKUPS:
            read[0] = min(read[0], written)
        elif read and ignores_first_input(call):
            read[0] = 0
        seconds = (sum(read) + written) / self._memory_rate
        if not self.overlaps and results:
            seconds += _DEAR.get(call.name, 0) * results[0][0].largest / device.flops
        if sharded.rule.flops:
            share = sharded.work.largest / max(math.prod(sharded.work.shape), 1)
            ideal = self.at_peak(sharded.rule) * share / device.product_efficiency
            if not self.overlaps and call.name.startswith("convolution"):
                ideal /= _CONVOLUTION_SHARE
            # The last wave of tiles leaves half of the other units idle, on average.
            tiles = max(results[0][0].largest / _TILE, 1)
            arithmetic = ideal * (1 + (device.units - 1) / 2 / tiles)
            seconds = max(seconds, arithmetic) if self.overlaps else seconds + arithmetic
        return device.kernel_seconds + seconds

    def at_peak(self, rule: Rule) -> float:
        """Its arithmetic at the device's peak rate. Causal attention skips half of the scores."""
        flops = rule.flops / (2 if rule.call.get("is_causal") else 1)
        return flops / self._device.peak_flops(rule.call.inputs[0].dtype.itemsize)

    def copy(self, size_bytes: float) -> float:
        """Reading and writing that many bytes."""
        return self._seconds(self.copying(size_bytes))

    def copying(self, size_bytes: float) -> Effort:
        return Effort(self._device.call_seconds, 2 * size_bytes / self._memory_rate, 0)

    def adding(self, size_bytes: Amount) -> Amount:
        return 3 * size_bytes / self._memory_rate

    def update(self, size_bytes: Amount, shards: Amount) -> Amount:
        """Of parameters of that size on a rank, so many of which are distributed."""
        # Where the host runs ahead, it prepares the update while the device is still in backward.
        calls = 0 if self.overlaps else _CALLS_PER_SHARD * shards * self._device.call_seconds
        return calls + _UPDATE_PASSES * size_bytes / self._memory_rate

    def _spread(self, mesh: ProcessMesh, axes: tuple[int, ...]) -> int:
        """Over how many nodes the most scattered group of ranks along `axes` lies."""
        nodes = np.array(mesh.ranks).reshape(mesh.shape) // self.cluster.per_node
        groups = np.moveaxis(nodes, axes, range(len(axes))).reshape(mesh.size(axes), -1)
        return 1 + int(np.count_nonzero(np.diff(np.sort(groups, 0), axis=0), 0).max())

    def send(self, size_bytes: float, from_rank: int, to_rank: int) -> float:
        """One message, while the other ranks send theirs. It waits for no third rank."""
        cluster = self.cluster
        if from_rank == to_rank:
            return 0.0
        same_node = from_rank // cluster.per_node == to_rank // cluster.per_node
        link = cluster.within if same_node else cluster.between
        return link.latency + size_bytes / link.bandwidth

    def collective(self, step: Step, itemsize: int, fused: bool = False) -> float:
        """The links' time alone. `fused` traffic shares its messages, so it pays no latency."""
        size, mesh = step.received * itemsize, step.source.mesh
        within, between = self.cluster.within, self.cluster.between
        if step.kind == "send":
            pairs = zip(itertools.cycle(mesh.ranks), step.target.mesh.ranks)
            return max(self.send(size, *pair) for pair in pairs)
        ranks = mesh.size(step.axes)
        if ranks == 1:
            return 0.0
        nodes = self.spread(mesh, step.axes)
        local = ranks / nodes
        if step.kind == "all_to_all":
            remote = size * (ranks - local) / (ranks - 1)
        else:
            # Each byte enters a node once, through any of its ranks, and is passed on inside.
            remote = size * (nodes - 1) / (ranks - 1)
        hops = within.latency * math.log2(local) + between.latency * math.log2(nodes)
        latency = 0 if fused else hops * (2 if step.kind == "all_reduce" else 1)
        return latency + max(within.seconds(size - remote), between.seconds(remote))

    def _moving(self, source: Layout, target: Layout, itemsize: int, fused: bool = False) -> Effort:
        self.priced += 1
        host = device = link = 0.0
        for step in route(source, target):
            kept = min(step.source.largest, step.target.largest)
            copied = 2 * kept if step.reduction is None else 0
            filled = step.target.largest if step.kind == "local" and step.target.partial else 0
            host += _CALLS_PER_STEP * self._device.call_seconds
            device += (copied + filled) * itemsize / self._memory_rate
            link += self.collective(step, itemsize, fused)
        return Effort(host, device, link)

    def _table(
        self, sources: Sequence[Layout], targets: Sequence[Layout], itemsize: int, fused: bool
    ) -> NDArray[np.float64]:
        return np.array([[self.route(s, t, itemsize, fused) for t in targets] for s in sources])

    def is_window(self, residence: Residence) -> bool:
        return self.cluster.shares_memory and residence.fits_window

    def residence(self, residence: Residence, value: Value, graph: Graph) -> float:
        """Gathering an input for the step, and updating it afterwards."""
        gathers = value in graph.state and not self.is_window(residence)
        seconds = self.route(*residence, value.dtype.itemsize, True) if gathers else 0.0
        return seconds + self.upkeep(residence, value, graph)

    def upkeep(self, residence: Residence, value: Value, graph: Graph) -> float:
        """What an input costs outside the step's script: dealing out a batch, or the update."""
        stored, itemsize = residence.stored, value.dtype.itemsize
        if value not in graph.state:
            return self.route(*residence, itemsize, True)
        size = stored.largest * itemsize * (value in graph.gradients)
        return self.update(float(size), float(not stored.is_replicated))
