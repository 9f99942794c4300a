"""A grid of ranks with named axes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch.distributed as dist

from meshwright.errors import LayoutError

Coordinate = tuple[int, ...]

# The first axis of the mesh of a parameter that some stages of a planned pipeline hold.
STAGE_AXIS = "pipeline stage"


def own_rank() -> int:
    """This process's rank, read without joining the job."""
    by_srun = "RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ
    given = os.environ.get("SLURM_PROCID" if by_srun else "RANK")
    return dist.get_rank() if dist.is_initialized() else int(given or 0)


class ProcessMesh:
    """Ranks arranged in a grid: nested lists, in any order, not necessarily all ranks.

    >>> mesh = ProcessMesh([[0, 1, 2], [3, 4, 5]], dim_names=["dp", "tp"])
    >>> mesh.shape
    (2, 3)
    >>> mesh[1].ranks
    (3, 4, 5)
    """

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        grid = _grid(ranks)
        self.shape: tuple[int, ...] = grid.shape
        self.ranks: tuple[int, ...] = tuple(grid.flatten().tolist())
        self.dim_names = _names(dim_names, grid.ndim)
        self._grid = grid
        self._hash = hash((self.ranks, self.shape, self.dim_names))

    @cached_property
    def _coordinates(self) -> dict[int, Coordinate]:
        return dict(zip(self.ranks, np.ndindex(*self.shape), strict=True))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, name: str) -> int:
        """The position of the axis with this name."""
        if name not in self.dim_names:
            raise LayoutError(
                f"Mesh {self} has no axis {name!r}.\nUse one of {list(self.dim_names)}."
            )
        return self.dim_names.index(name)

    def coordinate(self, rank: int) -> Coordinate | None:
        """Where `rank` sits, or None if it is outside the mesh."""
        return self._coordinates.get(rank)

    def group(self, coordinate: Coordinate, axes: Iterable[int]) -> tuple[int, ...]:
        """The ranks that differ from the one at `coordinate` along `axes` alone."""
        free = set(axes)
        index = tuple(slice(None) if axis in free else at for axis, at in enumerate(coordinate))
        return tuple(np.ravel(self._grid[index]).tolist())

    def size(self, axes: Iterable[int] | None = None) -> int:
        """How many ranks lie along `axes`; by default, in the whole mesh."""
        return len(self.ranks) if axes is None else math.prod(self.shape[axis] for axis in axes)

    def __getitem__(self, key: str | int | slice | tuple[int | slice, ...]) -> ProcessMesh:
        """A name gives this rank's line along that axis; numbers index the grid."""
        if isinstance(key, str):
            origin = self.coordinate(own_rank()) or (0,) * self.ndim
            return ProcessMesh(self.group(origin, [self.axis(key)]), [key])
        index = key if isinstance(key, tuple) else (key,)
        try:
            part = np.atleast_1d(self._grid[index])
        except IndexError as error:
            raise LayoutError(f"Index {key!r} does not fit mesh {self}: {error}.") from None
        dropped = {axis for axis, entry in enumerate(index) if not isinstance(entry, slice)}
        names = [name for axis, name in enumerate(self.dim_names) if axis not in dropped]
        return ProcessMesh(part, names or self.dim_names[-1:])

    def tolist(self) -> Any:
        """The ranks as nested lists."""
        return self._grid.tolist()

    def __contains__(self, rank: int) -> bool:
        return rank in self._coordinates

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ProcessMesh)
            and (self.ranks, self.shape, self.dim_names)
            == (other.ranks, other.shape, other.dim_names)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a string differs between processes, so it must not travel.
        return ProcessMesh, (self._grid.tolist(), self.dim_names)

    def __str__(self) -> str:
        sizes = (f"{name}={size}" for name, size in zip(self.dim_names, self.shape, strict=True))
        return f"({', '.join(sizes)})"

    def __repr__(self) -> str:
        return f"ProcessMesh({self._grid.tolist()}, dim_names={list(self.dim_names)})"


def _grid(ranks: Any) -> np.ndarray[Any, Any]:
    advice = "Give nested lists of equal length, such as [[0, 1], [2, 3]]."
    try:
        grid = np.array(ranks)
    except ValueError:
        raise LayoutError(f"The rows of mesh {ranks!r} differ in length.\n{advice}") from None
    if grid.ndim == 0 or grid.size == 0 or grid.dtype.kind not in "iu" or grid.min() < 0:
        raise LayoutError(f"A mesh needs ranks, whole numbers from 0, but got {ranks!r}.\n{advice}")
    values, counts = np.unique(grid, return_counts=True)
    if counts.max() > 1:
        raise LayoutError(
            f"Mesh {grid.tolist()} repeats rank {values[counts.argmax()]}.\nList each rank once."
        )
    return grid


def _names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    default = tuple(f"d{axis}" for axis in range(ndim))
    if names is None:
        return default
    given = (names,) if isinstance(names, str) else tuple(names)
    if len(given) != ndim or len(set(given)) != ndim or not all(isinstance(n, str) for n in given):
        raise LayoutError(
            f"dim_names is {list(given)}, but the mesh has {ndim} "
            f"{'axis' if ndim == 1 else 'axes'}.\n"
            f"Give each axis a name of its own, such as {list(default)}."
        )
    return given
