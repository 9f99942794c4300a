"""The meshes that the pins allow, and what else the outer search decides."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.errors import StrategyError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.decisions import BATCH_ROLES, Candidate, Role
from meshwright.planner.strategy import Strategy, divisors

Axis = tuple[Role, int]

_MANY = 8  # with fewer ranks, the free axis covers what further axes would add


class Grid(NamedTuple):
    """A candidate whose mesh is made only when it is wanted, since a cluster has thousands.

    The last axis is the innermost, where ranks are closest.
    """

    axes: tuple[Axis, ...]
    places: int = 1
    given: Candidate | None = None

    @classmethod
    def of(cls, candidate: Candidate) -> Grid:
        axes = tuple(zip(candidate.roles, candidate.mesh.shape, strict=True))
        return cls(axes, candidate.places, candidate)

    @property
    def mesh(self) -> ProcessMesh:
        return self.given.mesh if self.given else _mesh(self.axes)

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(role for role, _ in self.axes)

    @property
    def ranks(self) -> int:
        """At one place."""
        return math.prod(size for _, size in self.axes)

    @property
    def dp(self) -> int:
        return math.prod(size for role, size in self.axes if role in BATCH_ROLES)

    @property
    def inner(self) -> tuple[tuple[Role, int, int], ...]:
        """The axes that do not split the batch, each with the distance between its ranks."""
        sizes = [size for _, size in self.axes]
        return tuple(
            (role, size, math.prod(sizes[at + 1 :]))
            for at, (role, size) in enumerate(self.axes)
            if role not in BATCH_ROLES
        )

    @property
    def is_plain(self) -> bool:
        return self.roles in (("dp",), ("tp",), ("dp", "tp"))

    def share(self, samples: int) -> int:
        """The most samples that a rank gets."""
        return -(-samples // self.dp)

    def candidate(self, sharding: int | None) -> Candidate:
        return Candidate(self.mesh, self.roles, sharding, self.places)


class Setting(NamedTuple):
    """`frugal` splits tensors for the sake of memory, even where that costs time."""

    grid: Grid
    sharding: int | None
    micro_batches: int
    schedule: str | None
    interleave: int
    recompute: str
    frugal: bool = False


@functools.lru_cache(maxsize=64)
def _mesh(axes: tuple[Axis, ...]) -> ProcessMesh:
    roles, sizes = zip(*axes, strict=True)
    names = [f"{role or 'ranks'}{'2' * (role in roles[at + 1 :])}" for at, role in enumerate(roles)]
    return ProcessMesh(np.arange(math.prod(sizes)).reshape(sizes), names)


def _grid(places: int, *axes: Axis) -> Grid:
    """Axes of one rank are left out."""
    return Grid(tuple(axis for axis in axes if axis[1] > 1) or (("dp", 1),), places)


def mesh_for(dp: int, tp: int) -> ProcessMesh:
    return _grid(1, ("dp", dp), ("tp", tp)).mesh


def candidates(strategy: Strategy, ranks: int, per_node: int | None = None) -> list[Grid]:
    """Every way to factor the ranks into a pipeline and up to three axes, the plain ones first."""
    degrees, per_node = strategy.degrees(ranks), min(per_node or ranks, ranks)
    found = [_grid(pp, ("dp", dp), ("tp", tp)) for dp, tp, pp in degrees]
    is_single = (strategy.pp or 1) == 1 and (strategy.micro_batches or 1) == 1
    if is_single and strategy.dp is strategy.tp is strategy.sharding is None:
        found.append(_grid(1, (None, ranks)))
        found += [_grid(1, ("dp", ranks // per_node), (None, per_node))] * (ranks % per_node == 0)
    for dp, tp, pp in degrees if ranks >= _MANY else ():
        found += _variants(strategy, dp, tp, pp, per_node)
    return list(dict.fromkeys(found))


def _variants(strategy: Strategy, dp: int, tp: int, pp: int, per_node: int) -> Iterator[Grid]:
    spans_nodes = dp * tp > per_node
    if spans_nodes and strategy.tp is None:
        yield _grid(pp, ("tp", tp), ("dp", dp))
    for outer in divisors(tp)[1:] if strategy.tp is None else ():
        yield _grid(pp, ("dp", dp), ("tp", outer), ("tp", tp // outer))
        if strategy.dp is None:
            yield _grid(pp, ("dp", dp), ("cp", outer), ("tp", tp // outer))
    if spans_nodes and pp == 1 and strategy.sharding is None and (strategy.micro_batches or 1) == 1:
        for inner in divisors(dp)[1:-1]:
            yield _grid(1, ("replicas", dp // inner), ("dp", inner), ("tp", tp))


def annotated(strategy: Strategy, layouts: Sequence[Layout]) -> Candidate:
    """The user's own mesh. A pin of `dp` or `tp` falls on the axes that suit the user's layouts."""
    mesh = layouts[0].mesh
    if (strategy.pp or 1) > 1:
        raise StrategyError(
            f"pp={strategy.pp} gives each stage ranks of its own, but the model places tensors on "
            f"all of {mesh}.\nRemove the pin, or the placements."
        )
    if strategy.dp is strategy.tp is None:
        return Candidate(mesh, (None,) * mesh.ndim, strategy.sharding)
    dp = strategy.degrees(mesh.size())[0][0]
    subsets = (s for n in range(mesh.ndim + 1) for s in itertools.combinations(range(mesh.ndim), n))
    fitting = [axes for axes in subsets if mesh.size(axes) == dp]
    if not fitting:
        raise StrategyError(
            f"dp={dp} fits no axes of {mesh}, on which the model places its tensors.\n"
            "Remove the pin, or change the mesh."
        )
    best = min(fitting, key=lambda axes: sum(a in at.splits for a in axes for at in layouts))
    return Candidate(
        mesh, tuple("dp" if a in best else "tp" for a in range(mesh.ndim)), strategy.sharding
    )
