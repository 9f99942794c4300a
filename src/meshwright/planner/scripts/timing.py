"""The time of a step: each piece of the script by its instructions, and then the schedule."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.planner.machine.costs import Costs, Effort
from meshwright.planner.scripts.parts import Part
from meshwright.planner.scripts.script import AFTER, BEFORE, Instruction, Piece, Script
from meshwright.schedule.actions import FORWARD, SEND, Action, Link
from meshwright.schedule.simulator import Lists, Span, simulate

OPERATORS, RECOMPUTATION, TRAFFIC = "operators", "recomputation", "traffic that nothing hides"
HOST, IDLE, UPDATE = "waiting for the host", "waiting in the pipeline", "update"
USES = (OPERATORS, RECOMPUTATION, TRAFFIC, HOST, IDLE, UPDATE)


class Course(NamedTuple):
    """Of one piece: when each instruction ends, and what the time goes to."""

    clocks: list[float]
    uses: dict[str, float]

    @property
    def seconds(self) -> float:
        return self.clocks[-1] if self.clocks else 0.0


class Timing:
    """`spans` has each place's actions, with the work before and after them."""

    def __init__(
        self,
        script: Script,
        costs: Costs,
        ranks_per_place: int,
        lists: Lists,
        parts: Sequence[Part],
    ) -> None:
        self._script, self._costs, self._stride, self._parts = script, costs, ranks_per_place, parts
        self.course, self._link = functools.cache(self._follow), functools.cache(self._message)
        self._running = functools.cache(costs.running)
        start = self._seconds(Action(BEFORE, 0, 0))
        self.spans = []
        played = (
            self._buffered(lists, start)
            if costs.overlaps
            else simulate(lists, self._seconds, start)
        )
        for place, spans in enumerate(played):
            after, end = Action(AFTER, place, 0), spans[-1].end
            last = Span(after, end, end + self._seconds(after))
            self.spans.append([Span(Action(BEFORE, place, 0), 0, start), *spans, last])
        self.end = max(spans[-1].end for spans in self.spans)

    def _buffered(self, lists: Lists, start: float) -> list[list[Span]]:
        """Neither end of a message waits for the other, and a rank sends while it receives."""
        talking = collections.defaultdict[tuple[str, int, int], float](float)
        for action in itertools.chain(*lists):
            if (link := action.link) is not None:
                phase = link.source_phase if action.kind == SEND else link.target_phase
                talking[phase, action.stage, action.micro_batch] += self._seconds(action) / 2
        work = [[action for action in actions if action.link is None] for actions in lists]
        played = simulate(work, lambda action: self._seconds(action) + talking[action[:3]], start)
        found: list[list[Span]] = []
        for actions, spans in zip(lists, map(iter, played), strict=True):
            own, clock = [], start
            for action in actions:
                own.append(Span(action, clock, clock) if action.link else next(spans))
                clock = own[-1].end
            found.append(own)
        return found

    def uses(self, place: int) -> dict[str, float]:
        """What the time of a place goes to, until the last place has finished."""
        uses = dict.fromkeys(USES, 0.0)
        for action, start, end in self.spans[place]:
            if action.link is None:
                course = self.course(Piece(*action[:2]), self._parts[action.micro_batch])
                for use, seconds in course.uses.items():
                    uses[use] += seconds
                uses[TRAFFIC] += max(end - start - course.seconds, 0)
            else:
                uses[TRAFFIC] += end - start
        uses[IDLE] = max(self.end - sum(uses.values()), 0)
        return uses

    def _seconds(self, action: Action) -> float:
        part = self._parts[action.micro_batch]
        if action.link is not None:
            return self._link(action.link, part)
        return self.course(Piece(action.kind, action.stage), part).seconds

    def _message(self, link: Link, part: Part) -> float:
        size = sum(part.bytes(source) for source, _ in self._script.links[link])
        return self._send(size, link.source, link.target)

    def _send(self, size: float, one: int, other: int) -> float:
        first, second = (stage % self._script.places * self._stride for stage in (one, other))
        return self._costs.send(size, first, second)

    def _follow(self, piece: Piece, part: Part) -> Course:
        """Where they overlap, the host, the device and the links each keep a clock of their own."""
        host = clock = link_free = 0.0
        clocks, uses = [], dict.fromkeys(USES, 0.0)
        arrivals: dict[int, float] = {}
        overlaps, is_back = self._costs.overlaps, piece.phase not in (BEFORE, FORWARD, AFTER)
        for instruction in self._script.pieces[piece]:
            issue, device, link = self._effort(instruction, piece, part)
            node = instruction.node
            use = TRAFFIC if instruction.labels else OPERATORS
            if is_back and node is not None and not node.backward:
                use = RECOMPUTATION
            host += issue
            if not overlaps:
                device += issue
            elif host > clock:
                uses[HOST] += host - clock
                clock = host
            clock += device
            if overlaps and instruction.kind == "start":
                link_free = arrivals[id(instruction.outputs[0])] = max(link_free, clock) + link
                link = 0
            elif instruction.kind == "finish":
                link = max(arrivals.get(id(instruction.outputs[0]), 0) - clock, 0)
            clock += link
            uses[use] += device
            uses[TRAFFIC] += link
            clocks.append(clock)
        return Course(clocks, uses)

    def _effort(self, instruction: Instruction, piece: Piece, part: Part) -> Effort:
        costs, kind = self._costs, instruction.kind
        if instruction.sharded is not None and (
            kind == "compute" or instruction.sharded.rule.flops
        ):
            return self._running(part.sharded(instruction.sharded, instruction.samples))
        if kind in ("start", "convert"):
            # Tensors that travel together pay one latency.
            pairs = enumerate(zip(instruction.inputs, instruction.outputs, strict=True))
            efforts = [
                costs.moving(part.of(source), part.of(target), source.value.dtype.itemsize, at > 0)
                for at, (source, target) in pairs
            ]
            return Effort(*map(sum, zip(*efforts, strict=True)))
        if kind in ("send", "receive"):
            (buffer,) = *instruction.inputs, *instruction.outputs
            return Effort(0, 0, self._send(part.bytes(buffer), piece.number, instruction.peer))
        if kind in ("add", "add_rows", "join", "copy"):
            size = part.bytes(instruction.inputs[0])
            return costs.copying(size * (1.5 if kind == "add" and not instruction.node else 1))
        return Effort(0, 0, 0)
