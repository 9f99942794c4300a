"""The time of a step: each piece of the script by its instructions, and then the schedule."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from meshwright.layout.route import route
from meshwright.planner.costs import Costs
from meshwright.planner.parts import Part
from meshwright.planner.script import AFTER, BEFORE, Instruction, Piece, Script
from meshwright.schedule.actions import Action, Link
from meshwright.schedule.simulator import Lists, simulate


class Timing:
    def __init__(self, script: Script, costs: Costs, ranks_per_place: int) -> None:
        self._script, self._costs, self._stride = script, costs, ranks_per_place
        self._operator = functools.cache(costs.operator)
        self._piece, self._link = functools.cache(self._follow), functools.cache(self._message)

    def ends(self, lists: Lists, parts: Sequence[Part]) -> list[float]:
        """When each place has its gradients and results."""

        def seconds(action: Action) -> float:
            part = parts[action.micro_batch]
            if action.link is not None:
                return self._link(action.link, part)
            return self._piece(Piece(action.kind, action.stage), part)

        start = self._piece(Piece(BEFORE, 0), parts[0])
        return [
            start + spans[-1].end + self._piece(Piece(AFTER, place), parts[0])
            for place, spans in enumerate(simulate(lists, seconds))
        ]

    def _message(self, link: Link, part: Part) -> float:
        size = sum(part.bytes(source) for source, _ in self._script.links[link])
        return self._send(size, link.source, link.target)

    def _send(self, size: float, one: int, other: int) -> float:
        first, second = (stage % self._script.places * self._stride for stage in (one, other))
        return self._costs.send(size, first, second)

    def _follow(self, piece: Piece, part: Part) -> float:
        """Where the device runs ahead of its links, what has been started travels meanwhile."""
        costs, clock, link_free = self._costs, 0.0, 0.0
        arrivals: dict[int, float] = {}
        for instruction in self._script.pieces[piece]:
            kind = instruction.kind
            if instruction.sharded is not None:
                sharded = part.sharded(instruction.sharded, instruction.samples)
                is_rows = kind != "compute"
                clock += (
                    costs.copy(part.bytes(instruction.inputs[0]))
                    if is_rows
                    else self._operator(sharded)
                )
            elif kind == "start" and costs.cluster.device.asynchronous:
                link_free = max(link_free, clock) + self._routes(instruction, part)
                arrivals[id(instruction.outputs[0])] = link_free
            elif kind in ("start", "convert"):
                clock += self._routes(instruction, part)
            elif kind == "finish":
                clock = max(clock, arrivals.get(id(instruction.outputs[0]), 0))
            elif kind in ("send", "receive"):
                (buffer,) = *instruction.inputs, *instruction.outputs
                clock += self._send(part.bytes(buffer), piece.number, instruction.peer)
            elif kind in ("add", "join", "copy"):
                clock += costs.copy(
                    part.bytes(instruction.inputs[0]) * (1.5 if kind == "add" else 1)
                )
        return clock

    def _routes(self, instruction: Instruction, part: Part) -> float:
        """Tensors that travel together pay one latency."""
        seconds = 0.0
        for at, (source, target) in enumerate(
            zip(instruction.inputs, instruction.outputs, strict=True)
        ):
            ends = part.of(source), part.of(target)
            if route(*ends):
                seconds += self._costs.route(*ends, source.value.dtype.itemsize, at > 0)
        return seconds
