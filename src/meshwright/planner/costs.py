"""Seconds for an operator, a route and an update, on the busiest rank."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.graph.graph import Graph, Value
from meshwright.layout.boxes import window_offset
from meshwright.layout.layout import Layout
from meshwright.layout.route import route
from meshwright.planner.cluster import Cluster
from meshwright.rules.choice import Sharded
from meshwright.rules.elementwise import ignores_first_input
from meshwright.rules.mutation import is_view

_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_UPDATE_PASSES = 7  # Adam reads four tensors and writes three
_CALLS_PER_STEP = 4  # the copies that a step of a route makes
_CALLS_PER_SHARD = 12  # handling a distributed parameter in the optimizer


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


class Costs:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.route = functools.cache(self._route)
        self.table = functools.cache(self._table)

    def operator(self, sharded: Sharded) -> float:
        call, cluster = sharded.rule.call, self.cluster
        if is_view(call.operator) or call.name == "empty":
            return cluster.call_seconds
        written = sum(
            layout.largest * operand.dtype.itemsize
            for operand, layout in zip(call.outputs, sharded.outputs, strict=True)
            if operand and layout
        )
        read = [
            i.largest * o.dtype.itemsize for o, i in zip(call.inputs, sharded.inputs, strict=True)
        ]
        if call.name in _LOOKUPS:
            read[0] = min(read[0], written)
        elif read and ignores_first_input(call):
            read[0] = 0
        share = sharded.work.largest / max(math.prod(sharded.work.shape), 1)
        return (
            cluster.call_seconds
            + (sum(read) + written) / cluster.memory_bandwidth
            + sharded.rule.flops * share / cluster.flops
        )

    def _route(self, source: Layout, target: Layout, itemsize: int, fused: bool = False) -> float:
        """`fused` traffic shares its messages with other tensors, so it pays no latency."""
        cluster, seconds = self.cluster, 0.0
        for step in route(source, target):
            kept = min(step.source.largest, step.target.largest)
            copied = 2 * kept if step.reduction is None else 0
            filled = step.target.largest if step.kind == "local" and step.target.partial else 0
            seconds += _CALLS_PER_STEP * cluster.call_seconds
            seconds += (copied + filled) * itemsize / cluster.memory_bandwidth
            if step.kind != "local":
                seconds += step.received * itemsize / cluster.link_bandwidth
                seconds += 0 if fused else cluster.link_latency
        return seconds

    def _table(
        self, sources: Sequence[Layout], targets: Sequence[Layout], itemsize: int, fused: bool
    ) -> NDArray[np.float64]:
        return np.array([[self.route(s, t, itemsize, fused) for t in targets] for s in sources])

    def is_window(self, residence: Residence) -> bool:
        return self.cluster.shares_memory and residence.fits_window

    def residence(self, residence: Residence, value: Value, graph: Graph) -> float:
        """Gathering an input for the step, and updating it afterwards."""
        stored, cluster, itemsize = residence.stored, self.cluster, value.dtype.itemsize
        is_state = value in graph.state
        seconds = (
            0.0
            if self.is_window(residence) and is_state
            else self.route(*residence, itemsize, True)
        )
        if is_state and not stored.is_replicated:
            seconds += _CALLS_PER_SHARD * cluster.call_seconds
        if value in graph.gradients:
            seconds += _UPDATE_PASSES * stored.largest * itemsize / cluster.memory_bandwidth
        return seconds
