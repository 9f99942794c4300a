"""A plan is made on the first stage's mesh. This puts it on the ranks of every place."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from meshwright.comm import job
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import STAGE_AXIS, ProcessMesh
from meshwright.planner.machine.costs import Residence


class Places:
    def __init__(self, mesh: ProcessMesh, count: int) -> None:
        self.mesh, self.count = mesh, count
        self.own = job.rank() // mesh.size()
        self._own_mesh = ProcessMesh(self._ranks(self.own), mesh.dim_names)
        self.coordinate = self._own_mesh.coordinate(job.rank()) or ()
        self._holding = functools.cache(self._mesh_of)
        self.everywhere = self._holding(tuple(range(count)))

    def _ranks(self, place: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        return np.array(self.mesh.tolist(), dtype=np.int64) + place * self.mesh.size()

    def _mesh_of(self, holders: tuple[int, ...]) -> ProcessMesh:
        if self.count == 1:
            return self.mesh
        return ProcessMesh(list(map(self._ranks, holders)), [STAGE_AXIS, *self.mesh.dim_names])

    def peer(self, place: int) -> int:
        """The rank at another place that holds what this one does."""
        return job.rank() + (place - self.own) * self.mesh.size()

    def here(self, layout: Layout) -> Layout:
        return Layout(self._own_mesh, layout.shape, layout.states)

    def lift(self, layout: Layout, holders: Sequence[int] | None = None) -> Layout:
        """The layout of a tensor of which each of some places has a copy; by default, all."""
        if self.count == 1:
            return layout
        mesh = self.everywhere if holders is None else self._holding(tuple(holders))
        return Layout(mesh, layout.shape, [None, *layout.states])

    def lower(self, residence: Residence) -> Residence:
        if residence.stored.mesh.dim_names[0] != STAGE_AXIS:
            return residence
        return Residence(*(Layout(self.mesh, at.shape, at.states[1:]) for at in residence))
