"""The bytes that one rank holds through a step, found by following its script."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.comm.distributed import PACKED_BELOW
from meshwright.layout.layout import Layout
from meshwright.layout.route import Step, route
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.scripts.lifetimes import Lifetimes, is_alias
from meshwright.planner.scripts.parts import Part
from meshwright.planner.scripts.script import (
    AFTER,
    BEFORE,
    COMMUNICATION,
    KINDS,
    Buffer,
    Instruction,
    Piece,
    Script,
)
from meshwright.schedule.actions import SEND, Action, Link

Bytes = NDArray[np.float64]  # by kind

_INDEX = {kind: index for index, kind in enumerate(KINDS)}


class Profile(NamedTuple):
    """`ceiling` also counts the working space that a kernel may or may not take."""

    peak: Bytes
    ceiling: float
    end: Bytes

    @classmethod
    def of(cls, sizes: dict[str, float]) -> Profile:
        held = np.array([sizes.get(kind, 0) for kind in KINDS], dtype=float)
        return cls(held, float(held.sum()), held)

    def then(self, other: Profile) -> Profile:
        peak = max(self.peak, self.end + other.peak, key=np.ndarray.sum)
        return Profile(
            peak, max(self.ceiling, self.end.sum() + other.ceiling), self.end + other.end
        )


class Usage:
    """Of the fullest rank at one place in the pipeline."""

    def __init__(self, script: Script, place: int, cluster: Cluster) -> None:
        self._script, self._place, self._cluster = script, place, cluster
        self._lifetimes = lifetimes = Lifetimes(script, place)
        self._profile, self._passing = functools.cache(self._follow), functools.cache(self._message)
        self._dying: dict[Instruction, list[Buffer]] = collections.defaultdict(list)
        self._shared: list[Buffer] = []  # by all micro-batches, and so held until the last ends
        self._leaving: set[Buffer] = set()
        for base, routine in lifetimes.maker.items():
            if base in lifetimes.results or base not in lifetimes.last:
                continue
            last, user = lifetimes.last[base], lifetimes.last_user[base]
            if user != routine and user.phase != AFTER:
                self._shared.append(base)
            elif last.kind == "post":
                self._leaving.add(base)
            else:
                self._dying[last].append(base)
        pieces = (script.pieces[piece] for routine in script.routines(place) for piece in routine)
        adding = [each for piece in pieces for each in piece if each.kind in ("add", "join")]
        made = {b for i in script.pieces[Piece(AFTER, place)] if i.kind != "add" for b in i.outputs}
        firsts = {each.outputs[0]: each for each in reversed(adding) if each.outputs[0] not in made}
        self._opening = set(firsts.values())  # they make a total, when the first micro-batch comes

    def through(self, actions: Sequence[Action], parts: Sequence[Part]) -> Profile:
        """What the step adds to what is there before it."""
        return functools.reduce(Profile.then, self.steps(actions, parts))

    def steps(self, actions: Sequence[Action], parts: Sequence[Part]) -> Iterator[Profile]:
        """What is added before the actions, by each of them, and after them."""
        whole = parts[0]
        yield self._profile(Piece(BEFORE, self._place), whole, True)
        for action in actions:
            part = parts[action.micro_batch]
            if action.link is None:
                yield self._profile(Piece(action.kind, action.stage), part, not action.micro_batch)
            else:
                yield self._passing(action.kind, action.link, part)
        last = self._profile(Piece(AFTER, self._place), whole, True)
        yield _change(self._shared, whole, -1).then(last)

    def trace(self, piece: Piece, part: Part, is_first: bool) -> Bytes:
        """What a piece has added while each of its instructions runs, and at its end."""
        held, rows = [0.0] * len(KINDS), []
        for instruction in self._script.pieces[piece]:
            for kind, size in self._changes(instruction, part.bytes, is_first):
                if kind is None:
                    rows.append(list(held))
                else:
                    held[_INDEX[kind]] += size
        return np.array([*rows, held])

    def _message(self, kind: str, link: Link, part: Part) -> Profile:
        pairs = self._script.links[link]
        if kind != SEND:
            return _change([target for _, target in pairs], part, 1)
        lifetimes = self._lifetimes
        bases = {lifetimes.base(source) for source, _ in pairs}
        targets = {target for _, target in pairs}
        gone = [b for b in bases & self._leaving if lifetimes.last[b].outputs[0] in targets]
        return _change(gone, part, -1)

    def _follow(self, piece: Piece, part: Part, is_first: bool) -> Profile:
        held, total = [0.0] * len(KINDS), 0.0
        peak, highest, ceiling = list(held), 0.0, 0.0
        for instruction in self._script.pieces[piece]:
            for kind, size in self._changes(instruction, part.bytes, is_first):
                if kind is None:  # the moment at which the instruction runs
                    ceiling = max(ceiling, total + size)
                    if total > highest:
                        peak, highest = list(held), total
                else:
                    held[_INDEX[kind]] += size
                    total += size
        return Profile(np.array(peak), ceiling, np.array(held))

    def _changes(
        self, instruction: Instruction, size: Callable[[Buffer], int], is_first: bool
    ) -> Iterator[tuple[str | None, float]]:
        kind, dying = instruction.kind, self._dying.get(instruction, [])
        makes = not is_alias(instruction) and kind not in ("finish", "post")
        if kind in ("add", "join"):
            makes = is_first and instruction in self._opening
        elif kind == "post" and self._is_local(instruction):
            makes, source = True, self._lifetimes.base(instruction.inputs[0])
            is_last = source in self._leaving and self._lifetimes.last[source] is instruction
            dying = [source] if is_last else []
        if makes and instruction.overwrites is not None:
            taken = self._lifetimes.base(instruction.inputs[instruction.overwrites])
            yield taken.kind, -size(taken)
            dying = [buffer for buffer in dying if buffer is not taken]
        for buffer in instruction.outputs if makes else ():
            yield buffer.kind, size(buffer)
        certain, possible = self._working_space(instruction, size)
        if kind != "finish":
            yield COMMUNICATION, certain
        yield None, possible
        if kind != "start":
            yield COMMUNICATION, -certain
        for buffer in dying:
            yield buffer.kind, -size(buffer)

    def _is_local(self, post: Instruction) -> bool:
        return post.outputs[0] in self._lifetimes.maker

    def _working_space(
        self, instruction: Instruction, size: Callable[[Buffer], int]
    ) -> tuple[float, float]:
        """What the instruction takes beside its results: certainly, and possibly."""
        if instruction.node is not None:
            if is_alias(instruction):
                return 0, 0
            operands = *instruction.inputs, *instruction.outputs
            is_narrow = operands and operands[0].value.dtype.itemsize == 2
            if is_narrow and instruction.node.rule.flops and not self._cluster.device.asynchronous:
                return 0, 3 * sum(map(size, operands))  # a CPU may compute it in float32
            # A kernel may repack an operand, or make its result in another order first.
            is_kernel = instruction.kind == "compute" or instruction.node.rule.flops > 0
            may_copy = is_kernel and instruction.overwrites is None
            return 0, max(map(size, operands), default=0) * may_copy
        if instruction.kind not in ("convert", "start", "finish"):
            return 0, 0
        certain = possible = 0.0
        for source, target in zip(instruction.inputs, instruction.outputs, strict=True):
            # A micro-batch's route has the steps of the whole batch's, on a share of the data.
            element = size(target) / max(target.layout.largest, 1)
            steps = route(source.layout, target.layout)
            certain += element * max((step.target.largest for step in steps[:-1]), default=0)
            possible += size(source) * (source.value.producer is not None)
            if not self._cluster.shares_memory:
                certain += max(_staged(step, element) for step in steps)
                possible += size(target)
        return certain, possible


def _staged(step: Step, itemsize: float) -> float:
    """The bytes of a network's buffers. Only large pieces without gaps travel as they lie."""
    peers = step.source.mesh.size(step.axes) - 1
    if step.kind == "local" or not peers:
        return 0
    size = step.received * itemsize / (2 if step.kind == "all_reduce" and peers > 1 else 1)
    is_small = size / peers < PACKED_BELOW

    def has_gaps(layout: Layout) -> bool:
        splits = (layout.splits[axis] for axis in step.axes if axis in layout.splits)
        return any(math.prod(layout.shape[: split.dim]) * split.outer > 1 for split in splits)

    # What is sent is cut out by the target's splits, and what arrives is put in by the source's.
    arriving = is_small or bool(step.reduction) or has_gaps(step.source)
    return size * (arriving + (is_small or has_gaps(step.target)))


def _change(buffers: Sequence[Buffer], part: Part, sign: int) -> Profile:
    sizes: dict[str, float] = collections.defaultdict(float)
    for buffer in buffers:
        sizes[buffer.kind] += sign * part.bytes(buffer)
    return Profile.of(sizes)
