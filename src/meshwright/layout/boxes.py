"""Who sends which elements to whom in one step, as strided boxes of the ranks' local tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.layout.layout import Layout, Shape, Span
from meshwright.layout.mesh import Coordinate
from meshwright.layout.route import Step


class Box(NamedTuple):
    """Some elements of a contiguous tensor, in the terms of `as_strided`."""

    shape: Shape
    strides: Shape
    offset: int


class Moves(NamedTuple):
    """One rank's part in a step. Sender and receiver list their boxes in the same order."""

    shape: Shape | None  # of the result; None outside the target's mesh
    kept: list[tuple[Box, Box]]
    sends: dict[int, list[Box]]
    receives: dict[int, list[Box]]


class _Comb(NamedTuple):
    """Along one dimension, `runs` evenly spaced runs that two ranks have in common."""

    runs: int
    length: int
    starts: tuple[int, int]
    gaps: tuple[int, int]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def intervals(size: int, spans: Sequence[Span]) -> list[tuple[int, int]]:
    """The global ranges of one dimension that a rank holds, in local order."""
    starts, length = [0], size
    for span in spans:
        block = size // span.outer
        # `length` still covers whole factors between the previous split and this one.
        repeats = length // block if block else 0
        unit = block // span.size
        starts = [at + i * block + span.start * unit for at in starts for i in range(repeats)]
        length = span.length * unit
    return [(start, start + length) for start in starts if length]


def _combs(size: int, held: Sequence[Span], wanted: Sequence[Span]) -> list[_Comb]:
    first, second = intervals(size, held), intervals(size, wanted)
    if first == second:
        length = sum(stop - start for start, stop in first)
        return [_Comb(1, length, (0, 0), (0, 0))] if length else []
    combs: list[_Comb] = []
    i = j = passed_first = passed_second = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            starts = (passed_first + start - first[i][0], passed_second + start - second[j][0])
            _extend(combs, stop - start, starts)
        if first[i][1] <= second[j][1]:
            passed_first, i = passed_first + first[i][1] - first[i][0], i + 1
        else:
            passed_second, j = passed_second + second[j][1] - second[j][0], j + 1
    return combs


def _extend(combs: list[_Comb], length: int, starts: tuple[int, int]) -> None:
    if combs and combs[-1].length == length:
        last = combs[-1]
        distance = (starts[0] - last.starts[0], starts[1] - last.starts[1])
        gaps = distance if last.runs == 1 else last.gaps
        if distance == (gaps[0] * last.runs, gaps[1] * last.runs):
            combs[-1] = _Comb(last.runs + 1, length, last.starts, gaps)
            return
    combs.append(_Comb(1, length, starts, (0, 0)))


def overlap(
    source: Layout, sender: Coordinate, target: Layout, receiver: Coordinate
) -> list[tuple[Box, Box]]:
    """The elements that two blocks share, as pairs of a box in the first and one in the second."""
    strides = [
        contiguous_strides(source.local_shape(sender)),
        contiguous_strides(target.local_shape(receiver)),
    ]

    def box(combs: Sequence[_Comb], side: int) -> Box:
        sizes, steps, offset = [], [], 0
        for comb, stride in zip(combs, strides[side], strict=True):
            offset += comb.starts[side] * stride
            for size, step in (comb.runs, comb.gaps[side] * stride), (comb.length, stride):
                if size > 1:
                    sizes.append(size)
                    steps.append(step)
        return Box(tuple(sizes), tuple(steps), offset)

    by_dimension = map(_combs, source.shape, source.spans(sender), target.spans(receiver))
    return [(box(combs, 0), box(combs, 1)) for combs in itertools.product(*by_dimension)]


def _senders(step: Step, receiver: int) -> tuple[int, ...]:
    """The ranks whose blocks `receiver` draws on."""
    source, target = step.source, step.target
    place = target.mesh.coordinate(receiver)
    if place is None:
        return ()
    for axis, op in target.partial.items():
        is_new = step.kind == "send" or source.states[axis] != op
        padded = step.kind == "local" and axis in source.splits
        if op == "sum" and is_new and not padded and place[axis]:
            return ()  # the first rank alone holds the value of a new sum
    if step.kind != "send":
        return source.mesh.group(place, step.axes)
    # Read from the receiver's own replica if it has one; else spread the load over the replicas.
    turn = source.mesh.ranks[target.mesh.ranks.index(receiver) % source.mesh.size()]
    origin = source.mesh.coordinate(receiver) or source.mesh.coordinate(turn)
    assert origin is not None
    return source.mesh.group(origin, source.splits)


def moves(step: Step, rank: int) -> Moves:
    """What `rank` keeps, sends and receives in any step but an all-reduce."""
    source, target = step.source, step.target
    here, there = source.mesh.coordinate(rank), target.mesh.coordinate(rank)

    def shared(sender: int, receiver: int) -> list[tuple[Box, Box]]:
        held, wanted = source.mesh.coordinate(sender), target.mesh.coordinate(receiver)
        assert held is not None and wanted is not None
        return overlap(source, held, target, wanted)

    incoming = {sender: shared(sender, rank) for sender in _senders(step, rank)}
    kept = incoming.pop(rank, [])
    receives = {peer: [pair[1] for pair in pairs] for peer, pairs in incoming.items()}
    sends = {}
    if here is not None:
        peers = target.mesh.ranks if step.kind == "send" else source.mesh.group(here, step.axes)
        sends = {
            peer: [pair[0] for pair in shared(rank, peer)]
            for peer in peers
            if peer != rank and rank in _senders(step, peer)
        }
    return Moves(None if there is None else target.local_shape(there), kept, sends, receives)


def window_offset(shard: Layout, gathered: Layout, rank: int) -> int | None:
    """Where a rank's shard starts within its gathered block, if it is one unbroken stretch."""
    place = shard.mesh.coordinate(rank)
    assert place is not None
    elements = math.prod(shard.local_shape(place))
    boxes = [box for _, box in overlap(shard, place, gathered, place)]
    if not boxes:
        return None if elements else 0
    whole = math.prod(boxes[0].shape) == elements
    return (
        boxes[0].offset
        if whole and boxes[0].strides == contiguous_strides(boxes[0].shape)
        else None
    )
