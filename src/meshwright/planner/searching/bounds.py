"""How fast a mesh could be at best, from what is known before it is solved."""

from __future__ import annotations

import functools

from meshwright.planner.decisions import Role
from meshwright.planner.searching.candidates import Grid
from meshwright.planner.workload import Workload
from meshwright.rules.choice import Sharded
from meshwright.rules.rule import Rule

Inner = tuple[tuple[Role, int, int], ...]


class Bounds:
    """What an axis adds to the time of a sample is learnt from the meshes solved so far: it adds no
    less when it is longer, nor when another axis stands beside it.
    """

    def __init__(self, workload: Workload, grid: Grid) -> None:
        self._workload, costs, mesh = workload, workload.costs, grid.mesh

        @functools.cache
        def whole(rule: Rule) -> tuple[float, float, float]:
            return costs.running(Sharded(rule, mesh, (None,) * mesh.ndim))

        self._host = self._varying = self._other = 0.0
        reached = workload.factors.samples.cuts
        for node in workload.graph.nodes:
            host, device, _ = whole(node.rule)
            self._host += host
            self._varying += device * bool(reached[node])
            self._other += device * (not reached[node])
        self._overheads: dict[Inner, float] = {}
        self._overhead = functools.cache(self._find_overhead)

    def certain(self, grid: Grid) -> float:
        """The operators alone, perfectly shared. No plan on the mesh takes less."""
        samples = self._workload.samples
        evenness = samples / (grid.share(samples) * grid.dp)
        device = (self._varying / evenness + self._other) / (grid.ranks * grid.places)
        return max(device, self._host / grid.places)

    def likely(self, grid: Grid) -> float:
        """With the traffic that its axes are expected to need at least."""
        samples = self._workload.samples
        shared = self._varying * grid.share(samples) / samples * grid.dp / grid.ranks / grid.places
        return self.certain(grid) + shared * self._overhead(grid.inner)

    def learn(self, grid: Grid, seconds_per_sample: float) -> None:
        ideal = self._varying / self._workload.samples * grid.dp / grid.ranks
        overhead = max(seconds_per_sample / ideal - 1, 0) if ideal else 0
        self._overheads[grid.inner] = min(overhead, self._overheads.get(grid.inner, overhead))
        self._overhead.cache_clear()

    def _find_overhead(self, inner: Inner) -> float:
        if inner in self._overheads:
            return self._overheads[inner]
        cluster, total = self._workload.costs.cluster, 0.0
        slowness = max(cluster.between.seconds(1) / cluster.within.seconds(1) / 2, 1)
        for role, size, stride in inner:
            # Ranks that lie far apart cannot pass on within a node what one of them has received.
            factor = slowness if stride >= cluster.per_node else 1
            total += max(
                (
                    overhead * (factor if length * apart <= cluster.per_node else 1)
                    for known, overhead in self._overheads.items()
                    if len(known) == 1 and role is not None
                    for kind, length, apart in known
                    if kind == role and length <= size and apart <= stride
                ),
                default=0,
            )
        return total
