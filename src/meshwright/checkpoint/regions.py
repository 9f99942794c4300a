"""Parts of a tensor in global coordinates, which mean the same under every layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from torch import Tensor

from meshwright.comm import job
from meshwright.layout.boxes import contiguous_strides, intervals
from meshwright.layout.layout import Layout, Shape
from meshwright.tensor.dist_tensor import stored_layout

Ranges = tuple[tuple[int, int], ...]
# For each dimension, the ascending ranges that are held. The data is their product, packed.
Region = tuple[Ranges, ...]
# The same elements, as an index into each of two packed regions.
Match = tuple[tuple[slice, ...], tuple[slice, ...]]


def everything(shape: Sequence[int]) -> Region:
    return tuple(((0, size),) for size in shape)


def shape_of(region: Region) -> Shape:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in region)


def region_in(layout: Layout, rank: int) -> Region | None:
    """What a rank holds. Of a partial sum, the first rank holds the value and the others zeros."""
    place = layout.mesh.coordinate(rank)
    if place is None or any(place[axis] for axis, op in layout.partial.items() if op == "sum"):
        return None
    region = tuple(map(tuple, map(intervals, layout.shape, layout.spans(place))))
    return region if all(region) else None


def own_region(tensor: Tensor) -> Region | None:
    layout = stored_layout(tensor)
    return everything(tensor.shape) if layout is None else region_in(layout, job.rank())


def matches(held: Region, wanted: Region) -> list[Match]:
    """The elements that two regions share."""
    return [
        (tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))
        for pairs in itertools.product(*map(_shared, held, wanted))
    ]


def _shared(first: Ranges, second: Ranges) -> list[tuple[slice, slice]]:
    found = []
    i = j = passed_first = passed_second = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            here, there = passed_first + start - first[i][0], passed_second + start - second[j][0]
            found.append((slice(here, here + stop - start), slice(there, there + stop - start)))
        if first[i][1] <= second[j][1]:
            passed_first, i = passed_first + first[i][1] - first[i][0], i + 1
        else:
            passed_second, j = passed_second + second[j][1] - second[j][0], j + 1
    return found


def extent(index: Sequence[slice], shape: Shape) -> tuple[int, int]:
    """The first element that an index touches in a packed tensor, and the one after its last."""
    steps = list(zip(index, contiguous_strides(shape), strict=True))
    return sum(s.start * n for s, n in steps), sum((s.stop - 1) * n for s, n in steps) + 1


def tile(regions: Collection[Region], shape: Shape) -> bool:
    """Whether the regions form a grid that holds each element of `shape` once."""
    if not math.prod(shape):
        return not regions
    if any(len(region) != len(shape) for region in regions):
        return False
    cuts = [{region[dim] for region in regions} for dim in range(len(shape))]
    for size, along in zip(shape, cuts, strict=True):
        ranges = sorted(itertools.chain.from_iterable(along))
        edges = [0, *itertools.chain.from_iterable(ranges), size]
        in_order = edges == sorted(edges) and all(list(each) == sorted(each) for each in along)
        if not in_order or edges[::2] != edges[1::2]:
            return False
    return len(set(regions)) == len(regions) == math.prod(map(len, cuts))
