"""Which elements of a tensor each rank holds.

A dimension is a product of factors, and a mesh axis splits one of them. So 5 samples of 7 tokens,
flattened, are `(5/dp)*7`: on 3 ranks that is 14, 14 and 7 rows, and no sample is cut in two.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from meshwright.layout.mesh import Coordinate, ProcessMesh

Shape = tuple[int, ...]


class Split(NamedTuple):
    """Dimension `dim`, read as `outer * size * rest`, has its middle factor split.

    The factor is divided as `torch.tensor_split` does, unless `sizes` lists the pieces. Axes with
    an equal `Split` divide it one inside the other, in mesh order.
    """

    dim: int
    outer: int
    size: int
    sizes: tuple[int, ...] | None = None


# What one mesh axis does: split a factor, hold terms of a "sum", "max" or "min", or replicate.
AxisState = Split | str | None


class Factor(NamedTuple):
    """A split factor of a dimension, with the mesh axes that divide it."""

    split: Split
    axes: tuple[int, ...]


class Span(NamedTuple):
    """The part `start : start + length` of a factor."""

    outer: int
    size: int
    start: int
    length: int


def share(size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of one piece, as `torch.tensor_split` cuts them."""
    base, extra = divmod(size, parts)
    return index * base + min(index, extra), base + (index < extra)


class Layout:
    """A global shape on a mesh, with one state per mesh axis.

    Layouts are normalised and interned, so `is` compares them and they hash at no cost.
    """

    _interned: ClassVar[weakref.WeakValueDictionary[Any, Layout]] = weakref.WeakValueDictionary()
    mesh: ProcessMesh
    shape: Shape
    states: tuple[AxisState, ...]

    def __new__(
        cls, mesh: ProcessMesh, shape: Sequence[int], states: Sequence[AxisState] | None = None
    ) -> Layout:
        given = (mesh, tuple(shape), (None,) * mesh.ndim if states is None else tuple(states))
        layout = cls._interned.get(given)
        if layout is None:
            key = (mesh, given[1], _normalise(mesh, given[2]))
            layout = cls._interned.get(key)
            if layout is None:
                layout = super().__new__(cls)
                layout.mesh, layout.shape, layout.states = key
            cls._interned[key] = cls._interned[given] = layout
        return layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.mesh, self.shape, self.states)

    def replace(self, changes: dict[int, AxisState]) -> Layout:
        """The same layout with other states on some axes."""
        states = [changes.get(axis, state) for axis, state in enumerate(self.states)]
        return Layout(self.mesh, self.shape, states)

    def replicated(self) -> Layout:
        return Layout(self.mesh, self.shape)

    @cached_property
    def is_replicated(self) -> bool:
        return all(state is None for state in self.states)

    @cached_property
    def partial(self) -> dict[int, str]:
        """The reduction that is still owed on each partial axis."""
        return {axis: state for axis, state in enumerate(self.states) if isinstance(state, str)}

    @cached_property
    def splits(self) -> dict[int, Split]:
        return {axis: state for axis, state in enumerate(self.states) if isinstance(state, Split)}

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The split factors, by dimension and from the outermost."""
        return _factors(self.states)

    @cached_property
    def is_valid(self) -> bool:
        """Whether the splits are separate factors of their dimensions."""
        reached = [1] * len(self.shape)
        for split, axes in self.factors:
            if split.outer % reached[split.dim] or self.shape[split.dim] % (
                split.outer * split.size
            ):
                return False
            if split.sizes is not None and len(split.sizes) != self.mesh.size(axes):
                return False
            reached[split.dim] = split.outer * split.size
        return True

    @cached_property
    def signatures(self) -> tuple[object, ...]:
        """Per axis, a value that is equal in two layouts if the axis does the same in both."""
        signatures: list[object] = list(self.states)
        for split, axes in self.factors:
            for position, axis in enumerate(axes):
                signatures[axis] = (split, axes if split.sizes else axes[:position])
        return tuple(
            None if ranks == 1 else signature
            for signature, ranks in zip(signatures, self.mesh.shape, strict=True)
        )

    def spans(self, coordinate: Coordinate) -> list[list[Span]]:
        """For each dimension, the part of each split factor that a rank holds."""
        spans: list[list[Span]] = [[] for _ in self.shape]
        for split, axes in self.factors:
            start, length = 0, split.size
            if split.sizes is None:
                for axis in axes:
                    offset, length = share(length, self.mesh.shape[axis], coordinate[axis])
                    start += offset
            else:
                index = self.shard_index(coordinate, axes)
                start, length = sum(split.sizes[:index]), split.sizes[index]
            spans[split.dim].append(Span(split.outer, split.size, start, length))
        return spans

    def shard_index(self, coordinate: Coordinate, axes: Iterable[int]) -> int:
        """The rank's position among those along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.mesh.shape[axis] + coordinate[axis]
        return index

    def local_shape(self, coordinate: Coordinate) -> Shape:
        return tuple(
            size // math.prod(span.size for span in spans) * math.prod(s.length for s in spans)
            for size, spans in zip(self.shape, self.spans(coordinate), strict=True)
        )

    @cached_property
    def largest(self) -> int:
        """The number of elements on the fullest rank."""
        elements = math.prod(self.shape)
        for split, axes in self.factors:
            longest = max(split.sizes) if split.sizes else -(-split.size // self.mesh.size(axes))
            elements = elements // split.size * longest
        return elements

    def is_first_replica(self, coordinate: Coordinate) -> bool:
        """True on exactly one of the ranks that hold the same data."""
        return not any(
            at for at, state in zip(coordinate, self.states, strict=True) if state is None
        )

    def describe_dimension(self, dim: int) -> str:
        """A dimension as its factors, such as `3*(768/tp)`."""
        factors = [factor for factor in self.factors if factor.split.dim == dim]
        ends = [*(factor.split.outer for factor in factors), self.shape[dim]]
        words = [str(ends[0])] if ends[0] != 1 or not factors else []
        for (split, axes), end in zip(factors, ends[1:], strict=True):
            size, rest = split.size, end // (split.outer * split.size)
            if split.sizes is None and size % self.mesh.size(axes) == 0:
                size, rest = size * rest, 1
            pieces = str(size) if split.sizes is None else "+".join(map(str, split.sizes))
            words.append(f"({'/'.join([pieces, *(self.mesh.dim_names[axis] for axis in axes)])})")
            words += [str(rest)] if rest != 1 else []
        return words[0].strip("()") if len(words) == 1 else "*".join(words)

    def __repr__(self) -> str:
        dimensions = ", ".join(map(self.describe_dimension, range(len(self.shape))))
        owed = "".join(f" {op}({self.mesh.dim_names[axis]})" for axis, op in self.partial.items())
        return f"[{dimensions}]{owed}"


def _factors(states: Sequence[AxisState]) -> tuple[Factor, ...]:
    splits = dict.fromkeys(state for state in states if isinstance(state, Split))
    return tuple(
        Factor(split, tuple(axis for axis, state in enumerate(states) if state == split))
        for split in sorted(splits, key=lambda split: split[:3])
    )


def _normalise(mesh: ProcessMesh, states: Sequence[AxisState]) -> tuple[AxisState, ...]:
    """Give each even split its smallest factor, so that equal layouts are written alike."""
    normal = list(states)
    for (dim, outer, size, sizes), axes in _factors(states):
        if size == 0:
            sizes = None
        if sizes is not None and sizes == _default_sizes(size, [mesh.shape[a] for a in axes]):
            sizes = None
        even = sizes is None
        for axis in axes:
            ranks = mesh.shape[axis]
            even = even and size % ranks == 0
            normal[axis] = Split(dim, outer, ranks) if even else Split(dim, outer, size, sizes)
            if even:
                outer, size = outer * ranks, size // ranks
    return tuple(normal)


def _default_sizes(size: int, nested: Sequence[int]) -> tuple[int, ...]:
    sizes = [size]
    for parts in nested:
        sizes = [share(each, parts, i)[1] for each, i in itertools.product(sizes, range(parts))]
    return tuple(sizes)


def split_along(mesh: ProcessMesh, shape: Sequence[int], dim: int) -> Layout:
    """The layout that splits one dimension over every axis of the mesh."""
    return Layout(mesh, shape, [Split(dim, 1, shape[dim])] * mesh.ndim)
