"""Fusing traffic: gradients leave in buckets behind backward, parameters come in groups ahead."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from meshwright.comm.transfer import route_kind
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.scripts.script import Buffer, Instruction

# In shared memory a bucket should leave while it is still in the cache. On a network it should be
# large enough to hide the latency.
_BUCKET_BYTES = {True: 1 << 20, False: 16 << 20}


def fuse(
    instructions: Sequence[Instruction], fetch_bytes: int, cluster: Cluster
) -> list[Instruction]:
    buckets = _Buckets(
        min(_BUCKET_BYTES[cluster.shares_memory], fetch_bytes), not cluster.shares_memory
    )
    for instruction in _fetch_ahead(instructions, fetch_bytes):
        buckets.add(instruction)
    buckets.land_all()
    return buckets.instructions


def _size(buffer: Buffer) -> int:
    return buffer.layout.largest * buffer.value.dtype.itemsize


def _kind(conversion: Instruction) -> Hashable:
    return route_kind(conversion.inputs[0].layout, conversion.outputs[0].layout)


def _both_ends(conversions: Sequence[Instruction]) -> tuple[Instruction, Instruction]:
    inputs, outputs = [c.inputs[0] for c in conversions], [c.outputs[0] for c in conversions]
    labels = tuple(conversion.labels[0] for conversion in conversions)
    return Instruction("start", inputs, outputs, labels=labels), Instruction(
        "finish", inputs, outputs
    )


def _fetch_ahead(instructions: Sequence[Instruction], limit: int) -> list[Instruction]:
    """A group is waited for at its first use, and the next one starts then."""
    groups: list[list[Instruction]] = []
    casts: dict[Buffer, Instruction] = {}
    size = 0
    for instruction in instructions:
        if instruction.may_move == "earlier" and instruction.kind == "compute":
            casts[instruction.outputs[0]] = instruction
        elif instruction.may_move == "earlier":
            size += _size(instruction.outputs[0])
            if not groups or size > limit or _kind(instruction) != _kind(groups[-1][0]):
                groups.append([])
                size = _size(instruction.outputs[0])
            groups[-1].append(instruction)
    ends = [_both_ends(group) for group in groups]
    firsts = {group[0]: number for number, group in enumerate(groups)}
    result: list[Instruction] = []
    moved = {member for group in groups for member in group}

    def start(number: int) -> None:
        for source in ends[number][0].inputs:
            if cast := casts.pop(source, None):
                result.append(cast)
                moved.add(cast)
        result.append(ends[number][0])

    for instruction in instructions:
        if (number := firsts.get(instruction)) is not None:
            if number == 0:
                start(0)
            result.append(ends[number][1])
            if number + 1 < len(groups):
                start(number + 1)
        elif instruction not in moved:
            result.append(instruction)
            if instruction.may_move == "earlier":
                del casts[instruction.outputs[0]]
    return result


class _Buckets:
    """A bucket travels until the next one leaves, or until something needs it."""

    def __init__(self, limit: int, overlaps: bool) -> None:
        self.instructions: list[Instruction] = []
        self._limit, self._overlaps = limit, overlaps
        self._open: dict[Hashable, list[Instruction]] = {}
        self._in_flight: Instruction | None = None
        self._followers: dict[Buffer, list[Instruction]] = {}  # of each buffer that is on its way

    def add(self, instruction: Instruction) -> None:
        touched = [b for b in (*instruction.inputs, *instruction.outputs) if b in self._followers]
        if instruction.kind == "add" and touched == instruction.inputs and instruction.may_move:
            self._followers[touched[0]].append(instruction)
            return
        if touched:
            self.land_all()
        if instruction.may_move != "later" or instruction.kind != "convert":
            self.instructions.append(instruction)
            return
        self._followers[instruction.outputs[0]] = []
        bucket = self._open.setdefault(_kind(instruction), [])
        bucket.append(instruction)
        if sum(_size(member.inputs[0]) for member in bucket) >= self._limit:
            self._send(_kind(instruction))

    def _send(self, kind: Hashable) -> None:
        self._land()
        start, self._in_flight = _both_ends(self._open.pop(kind))
        self.instructions.append(start)
        if not self._overlaps:
            self._land()

    def _land(self) -> None:
        if self._in_flight is not None:
            self.instructions.append(self._in_flight)
            for buffer in self._in_flight.outputs:
                self.instructions += self._followers.pop(buffer)
            self._in_flight = None

    def land_all(self) -> None:
        for kind in list(self._open):
            self._send(kind)
        self._land()
