"""Writing the script: whatever an instruction needs and its stage lacks is fetched or made again.

So recomputation and the freeing of gathered weights are one thing: a stage forgets some buffers
between its forward and its backward.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from meshwright.comm.ledger import Label
from meshwright.graph.graph import Node, Value
from meshwright.layout.layout import Layout, Split
from meshwright.layout.route import route
from meshwright.planner.assignment import Assignment
from meshwright.planner.decisions import Arrangement
from meshwright.planner.scripts import script as names
from meshwright.planner.scripts.blocks import Forgetting
from meshwright.planner.scripts.chain import Chain
from meshwright.planner.scripts.fusion import fuse
from meshwright.planner.scripts.reuse import reuse_memory
from meshwright.planner.scripts.script import (
    AFTER,
    BEFORE,
    Buffer,
    Instruction,
    Piece,
    Script,
    name_of,
)
from meshwright.planner.workload import Workload
from meshwright.rules.choice import Sharded, cut_of, split_of
from meshwright.schedule.actions import BACKWARD, FORWARD, WEIGHTS, Link


@dataclass(eq=False)
class _Scope:
    """What is at hand while a stage, or the work before or after the stages, is being written."""

    piece: Piece
    place: int
    held: dict[tuple[Value, Split | None], list[Buffer]] = field(default_factory=dict)

    @property
    def is_stage(self) -> bool:
        return self.piece.phase not in (BEFORE, AFTER)


def write_script(
    assignment: Assignment,
    chain: Chain,
    arrangement: Arrangement,
    workload: Workload,
) -> Script:
    """A parameter that is not placed yet is held by the stages that read it."""
    script = _Writer(assignment, chain, arrangement, workload).script
    for piece, instructions in script.pieces.items():
        script.pieces[piece] = fuse(instructions, arrangement.fetch_bytes, workload.costs.cluster)
    for place in range(script.places):
        reuse_memory(script, place)
    return script


class _Writer:
    def __init__(
        self,
        assignment: Assignment,
        chain: Chain,
        arrangement: Arrangement,
        workload: Workload,
    ) -> None:
        costs, homes = workload.costs, workload.homes
        self._assignment, self._chain, self._arrangement = assignment, chain, arrangement
        self._graph, self._division, self._placed = chain.graph, chain.division, workload.fixed
        graph, places = self._graph, arrangement.places
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._owners = {value: of for of, value in graph.gradients.items()}
        self._gradients = graph.gradient_values()
        self._wanted: dict[Value, list[Layout]] = collections.defaultdict(list)
        for value, layout in dict.fromkeys(assignment.outputs):
            self._wanted[value].append(layout)
        self._needed_later = {*graph.outputs, *(v for n in self._division.late for v in n.inputs)}
        self._forgetting = Forgetting(chain, arrangement)
        inputs = {
            value: Buffer(
                value,
                at.stored if value in graph.state and not costs.is_window(at) else at.read,
                None,
                names.PARAMETERS,
            )
            for value, at in assignment.inputs.items()
        }
        self.script = Script(places, inputs, homes={v: list(s) for v, s in (homes or {}).items()})
        self._shards = {
            inputs[v] for v, at in assignment.inputs.items() if inputs[v].layout is not at.read
        }
        self._first: dict[Value, list[tuple[Buffer, Piece]]] = collections.defaultdict(list)
        self._totals: dict[Value, dict[int, Buffer]] = collections.defaultdict(dict)
        self._finished: dict[tuple[Value, Layout], tuple[int, Buffer]] = {}
        self._before, self._after = (
            [self._open(Piece(phase, place)) for place in range(places)]
            for phase in (BEFORE, AFTER)
        )
        self._stage = 0
        self._write_stages()
        self._write_end()

    def _open(self, piece: Piece) -> _Scope:
        self.script.pieces[piece] = []
        return _Scope(piece, piece.number % self.script.places)

    def _stage_of(self, node: Node) -> int:
        return bisect.bisect_right(self._arrangement.starts, self._chain.position[node])

    def _write_stages(self) -> None:
        division, count = self._division, len(self._arrangement.starts) + 1
        work: dict[Piece, list[Node]] = collections.defaultdict(list)
        waiting: set[Value | None] = set()
        for node in self._graph.nodes:
            if node in division.floating:
                if not any(node.outputs):  # a check, which nothing else would ask for
                    work[Piece(FORWARD, 0)].append(node)
            elif node not in division.late and not division.is_merged(node):
                phase = BACKWARD if node.backward else FORWARD
                is_product = node.rule.flops and all(v in division.owed for v in node.outputs if v)
                if (
                    node.backward
                    and self._arrangement.defers_weights
                    and (is_product or not waiting.isdisjoint(node.inputs))
                ):
                    phase = WEIGHTS
                    waiting.update(filter(None, node.outputs))
                work[Piece(phase, self._stage_of(node))].append(node)
        scopes = [self._open(Piece(FORWARD, stage)) for stage in range(count)]
        turns = [(scope, FORWARD) for scope in scopes]
        later = (BACKWARD, WEIGHTS) if self._arrangement.defers_weights else (BACKWARD,)
        if self._arrangement.schedule is not None:
            turns += [(scope, phase) for scope in reversed(scopes) for phase in later]
        for scope, phase in turns:
            self._stage = scope.piece.number
            scope.piece = Piece(phase, self._stage)
            self.script.pieces.setdefault(scope.piece, [])
            if phase == BACKWARD:
                for buffers in scope.held.values():
                    buffers[:] = filter(self._forgetting.keeps, buffers)
            for node in work[scope.piece]:
                self._forgetting.enter(node)
                is_once = division.divides and node in division.floating
                self._compute(node, self._before[scope.place] if is_once else scope)
                self._hand_over(node, scope)

    def _emit(self, scope: _Scope, instruction: Instruction, holds: bool = True) -> list[Buffer]:
        self.script.pieces[scope.piece].append(instruction)
        if scope.piece.phase == FORWARD:
            self._forgetting.note(instruction)
        for buffer in instruction.outputs if holds else ():
            self._hold(buffer, scope)
        return instruction.outputs

    def _hold(self, buffer: Buffer, scope: _Scope) -> None:
        scope.held.setdefault((buffer.value, buffer.samples), []).append(buffer)
        node = buffer.value.producer
        is_own = (
            node and node not in self._division.floating and self._stage_of(node) == self._stage
        )
        if is_own and scope.is_stage and (scope.piece.phase == FORWARD or (node and node.backward)):
            self._first[buffer.value].append((buffer, scope.piece))

    def _buffer(self, value: Value, layout: Layout, samples: Split | None) -> Buffer:
        kind = names.GATHERED if self._division.is_static(value) else names.ACTIVATIONS
        return Buffer(value, layout, samples, names.GRADIENTS if value in self._gradients else kind)

    def _compute(self, node: Node, scope: _Scope) -> None:
        sharded, cut = self._assignment.nodes[node], self._division.cuts.get(node)
        on_shards = self._cast_of_shard(node)
        sharded = on_shards or sharded
        inputs = [
            self._get(value, layout, cut and split_of(sites, cut), scope)
            for value, layout, sites in zip(
                node.inputs, sharded.inputs, node.rule.inputs, strict=True
            )
        ]
        outputs = [
            self._buffer(value, layout, self._division.splits.get(value))
            for value, layout in zip(node.outputs, sharded.outputs, strict=True)
            if value and layout
        ]
        instruction = Instruction("compute", inputs, outputs, node, sharded, cut)
        if on_shards and inputs[0] in self._shards:
            instruction.may_move = "earlier"
            self._shards.update(outputs)
        self._emit(scope, instruction)

    def _cast_of_shard(self, node: Node) -> Sharded | None:
        """A parameter is cast before it is gathered, so that half the bytes travel."""
        source = self.script.inputs.get(node.inputs[0]) if node.call.name == "_to_copy" else None
        if (
            source not in self._shards
            or source.value.dtype.itemsize <= node.call.output.dtype.itemsize
        ):
            return None
        splits, rule = source.layout.splits, node.rule
        choice = [
            cut_of(rule, rule.inputs[0], splits[a]) if a in splits else None
            for a in range(source.layout.mesh.ndim)
        ]
        sharded = Sharded(rule, source.layout.mesh, tuple(choice))
        return (
            sharded
            if sharded.inputs[0] is source.layout and node not in self._division.cuts
            else None
        )

    def _is_hoisted(self, value: Value, scope: _Scope) -> bool:
        """What is the same for all micro-batches is made once, unless it is a gathered weight."""
        division = self._division
        return (
            division.divides
            and scope.is_stage
            and value not in division.splits
            and (value.producer is None or value.producer in division.floating)
            and not (self._arrangement.sharding == 3 and division.is_static(value))
        )

    def _get(self, value: Value, layout: Layout, samples: Split | None, scope: _Scope) -> Buffer:
        if samples is None and self._is_hoisted(value, scope):
            scope = self._before[scope.place]
        if not scope.held.get((value, samples)):
            self._obtain(value, layout, samples, scope)
        source = _nearest(scope.held[value, samples], layout)
        return self._convert(source, layout, scope)

    def _convert(
        self, source: Buffer, layout: Layout, scope: _Scope, can_wait: bool = False
    ) -> Buffer:
        if source.layout is layout:
            return source
        value, target = source.value, self._buffer(source.value, layout, source.samples)
        instruction = Instruction("convert", [source], [target])
        if can_wait:
            instruction.may_move = "later"
        elif source in self._shards:
            instruction.may_move = "earlier"
        instruction.labels = (self._label(value, source in self._shards, scope),)
        return self._emit(scope, instruction, holds=not can_wait)[0]

    def _label(self, value: Value, is_shard: bool, scope: _Scope) -> Label:
        node, total = value.producer, self._division.total_of(value)
        if total in self._owners:
            return Label(self._owners[total].name, "gradients")
        if is_shard:
            return Label((node.inputs[0] if node else value).name, "parameters")
        is_backward = scope.piece.phase in (BACKWARD, WEIGHTS) or (node and node.backward)
        return Label(name_of(value), BACKWARD if is_backward else FORWARD)

    def _obtain(self, value: Value, layout: Layout, samples: Split | None, scope: _Scope) -> None:
        node, division = value.producer, self._division
        if samples is not None and value not in division.splits:
            whole = self._get(value, self._dealt(value, samples), None, scope)
            self._emit(
                scope, Instruction("part", [whole], [self._buffer(value, whole.layout, samples)])
            )
        elif node is None:
            self._obtain_input(value, scope)
        elif self._is_made_in(value, scope):
            self._make(node, scope)
        elif scope.is_stage:
            source = _nearest([buffer for buffer, _ in self._first[value]], layout)
            piece, target = (
                dict(self._first[value])[source],
                self._buffer(value, source.layout, samples),
            )
            self.script.pieces[piece].append(Instruction("post", [source], [target]))
            link = Link(piece.number, piece.phase, scope.piece.number, scope.piece.phase)
            self.script.links.setdefault(link, []).append((source, target))
            self._hold(target, scope)
        else:
            # The terms of a total lie wherever they arose; anything else has one.
            terms = self._totals[value]
            total = None
            for place in sorted(terms, key=lambda place: place != scope.place):
                term = terms[place]
                if len(terms) > 1:
                    term = self._convert(term, layout, self._after[place], can_wait=True)
                term = self._hop(term, self._after[place], scope)
                if total is not None:
                    self._emit(scope, Instruction("add", [term], [total]), holds=False)
                total = total or term
            assert total is not None
            self._totals[value] = {scope.place: total}
            self._hold(total, scope)

    def _obtain_input(self, value: Value, scope: _Scope) -> None:
        script, buffer = self.script, self.script.inputs[value]
        is_parameter = isinstance(self._graph.state.get(value), torch.nn.Parameter)
        if value not in self._graph.state or (is_parameter and value not in self._placed):
            stages = script.homes.setdefault(value, [])
            if all(stage % script.places != scope.place for stage in stages) or scope.is_stage:
                stages[:] = sorted({*stages, self._stage})
        elif scope.place not in (holders := script.holders(value)):
            ends = self._after if scope.piece.phase == AFTER else self._before
            buffer = self._hop(buffer, ends[holders[0]], ends[scope.place])
        self._hold(buffer, scope)

    def _hop(self, buffer: Buffer, source: _Scope, target: _Scope) -> Buffer:
        if source is target:
            return buffer
        arrived = self._buffer(buffer.value, buffer.layout, None)
        labels = (self._label(buffer.value, False, target),)
        self._emit(source, Instruction("send", [buffer], [], labels=labels, peer=target.place))
        receive = Instruction("receive", [], [arrived], labels=labels, peer=source.place)
        return self._emit(target, receive, holds=False)[0]

    def _is_made_in(self, value: Value, scope: _Scope) -> bool:
        node = value.producer
        if node is None or self._is_hoisted(value, scope):
            return False
        is_own = scope.is_stage and self._stage_of(node) == scope.piece.number
        return is_own or node in self._division.floating

    def _make(self, wanted: Node, scope: _Scope) -> None:
        """Compute a node, after those of its ancestors that are missing."""
        missing, pending = {wanted}, [wanted]
        while pending:
            for value in pending.pop().inputs:
                is_held = scope.held.get((value, self._division.splits.get(value)))
                if (
                    value.producer
                    and not is_held
                    and value.producer not in missing
                    and self._is_made_in(value, scope)
                ):
                    missing.add(value.producer)
                    pending.append(value.producer)
        for node in sorted(missing, key=self._order.__getitem__):
            self._compute(node, scope)

    def _dealt(self, value: Value, samples: Split) -> Layout:
        """The layout in which each rank finds its part of a micro-batch within its own share."""
        mesh, axis = self._assignment.mesh, self._arrangement.sample_axis
        return Layout(
            mesh,
            value.shape,
            [samples if at == axis and n > 1 else None for at, n in enumerate(mesh.shape)],
        )

    def _hand_over(self, node: Node, scope: _Scope) -> None:
        """Pass on what the end of the step needs of a node's results."""
        division = self._division
        for value in filter(None, node.outputs):
            total, samples = division.total_of(value), division.splits.get(value)
            if total not in self._needed_later:
                continue
            made, totals = scope.held[value, samples][0], self._totals[total]
            if not division.divides:
                for layout in self._wanted[value]:
                    self._finished[value, layout] = (
                        scope.place,
                        self._convert(made, layout, scope, True),
                    )
                continue
            layout = made.layout if samples is None else self._dealt(value, samples)
            if self._arrangement.sharding > 1 and total in self._owners and samples is None:
                layout = self._wanted[total][0]
            whole = totals.setdefault(scope.place, self._buffer(total, layout, None))
            term = self._convert(made, whole.layout, scope, can_wait=samples is None)
            instruction = Instruction("join", [term], [whole])
            if samples is None:
                reduction = division.owed[value]
                instruction = Instruction(
                    "add", [term], [whole], may_move="later", reduction=reduction
                )
            self._emit(scope, instruction, holds=False)

    def _write_end(self) -> None:
        script, graph, after = self.script, self._graph, self._after
        # Each place reduces its own gradients before it waits for another place.
        for value, terms in self._totals.items():
            if value in self._owners and value not in self._division.splits:
                for place, term in terms.items():
                    terms[place] = self._convert(term, self._wanted[value][0], after[place], True)
        for node in filter(self._division.late.__contains__, graph.nodes):
            self._stage = self._stage_of(node)
            scope = after[self._stage % script.places]
            self._compute(node, scope)
            for value in filter(None, node.outputs):
                self._totals[value] = {scope.place: scope.held[value, None][0]}
        for value, layout in self._assignment.outputs:
            if (value, layout) not in self._finished:
                stages = script.homes.get(self._owners.get(value, value)) or [script.places - 1]
                self._stage = next(iter(self._totals[value]), stages[0])
                scope = after[self._stage % script.places]
                if not scope.held.get((value, None)):
                    self._obtain(value, layout, None, scope)
                source = _nearest(scope.held[value, None], layout)
                self._finished[value, layout] = (
                    scope.place,
                    self._convert(source, layout, scope, True),
                )
        owners = [*[None] * len(graph.results), *graph.gradients, *[None] * len(graph.updates)]
        for output, owner in zip(self._assignment.outputs, owners, strict=True):
            place, buffer = self._finished[output]
            holders = range(script.places) if owner is None else script.holders(owner)
            script.outputs.append(
                {at: self._hop(buffer, after[place], after[at]) for at in holders}
            )


def _nearest(buffers: Iterable[Buffer], layout: Layout) -> Buffer:
    return min(buffers, key=lambda buffer: _distance(buffer.layout, layout))


@functools.lru_cache(maxsize=1 << 16)
def _distance(source: Layout, target: Layout) -> tuple[float, int]:
    steps = route(source, target)
    return sum(step.received for step in steps if step.kind != "local"), len(steps)
