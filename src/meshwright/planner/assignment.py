"""A choice for every node and input of a graph, and all that follows from those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright.comm.ledger import Label
from meshwright.graph.graph import Graph, Node, Value
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.costs import Costs, Residence
from meshwright.rules.choice import Choice, Sharded
from meshwright.rules.mutation import is_view


class Conversion(NamedTuple):
    """A value is wanted in another layout. A `fused` one is wanted only when the step ends."""

    value: Value
    source: Layout
    target: Layout
    fused: bool
    label: Label


class Assignment:
    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        choices: Sequence[Choice],
        inputs: Sequence[Residence],
    ) -> None:
        self.graph, self.mesh = graph, mesh
        self.decisions = (mesh, list(choices), list(inputs))  # all that another rank needs
        shared = functools.cache(Sharded)
        pairs = zip(graph.nodes, choices, strict=True)
        self.nodes = {node: shared(node.rule, mesh, choice) for node, choice in pairs}
        self.inputs = dict(zip(graph.inputs, inputs, strict=True))
        self.outputs = [
            *((value, Layout(mesh, value.shape)) for value in graph.results),
            *((value, self.inputs[of].stored) for of, value in graph.gradients.items()),
            *((value, self.inputs[of].stored) for of, value in graph.updates.items()),
        ]

    def schedule(self, costs: Costs) -> Iterator[Node | Conversion]:
        """The nodes in order, with the conversions between them. Each is made once, from the
        cheapest layout at hand. The estimate and the generated program both follow this.
        """
        held = {value: [residence.read] for value, residence in self.inputs.items()}
        wanted_last: dict[Value, list[Layout]] = {}
        for value, layout in self.outputs:
            wanted_last.setdefault(value, []).append(layout)
        last_use = {
            value: node for node in self.graph.nodes for value in (*node.outputs, *node.inputs)
        }

        owners, phase = {value: of for of, value in self.graph.gradients.items()}, "forward"

        def convert(value: Value, target: Layout, fused: bool) -> Iterator[Conversion]:
            if target not in held[value]:
                itemsize = value.dtype.itemsize
                source = min(held[value], key=lambda layout: costs.route(layout, target, itemsize))
                if not fused:
                    held[value].append(target)
                scope = value.producer.scope if value.producer else ""
                label = Label(f"{scope}: {value.name}" if scope else value.name, phase)
                if fused and value in owners:
                    label = Label(owners[value].name, "gradients")
                yield Conversion(value, source, target, fused, label)

        def finish(value: Value) -> Iterator[Conversion]:
            for target in dict.fromkeys(wanted_last.pop(value, ())):
                yield from convert(value, target, fused=True)

        for node, sharded in self.nodes.items():
            phase = "backward" if node.backward else "forward"
            for value, layout in zip(node.inputs, sharded.inputs, strict=True):
                yield from convert(value, layout, fused=False)
            yield node
            for output, produced in zip(node.outputs, sharded.outputs, strict=True):
                if output and produced:
                    held[output] = [produced]
            for touched in (*node.inputs, *node.outputs):
                if touched and last_use[touched] is node:
                    yield from finish(touched)
        for value in list(wanted_last):
            yield from finish(value)

    def seconds(self, costs: Costs) -> float:
        graph, operator = self.graph, functools.cache(costs.operator)
        total = sum(costs.residence(at, value, graph) for value, at in self.inputs.items())
        for item in self.schedule(costs):
            if isinstance(item, Node):
                total += operator(self.nodes[item])
            else:
                total += costs.route(
                    item.source, item.target, item.value.dtype.itemsize, item.fused
                )
        return total

    def peak_bytes(self, costs: Costs, state_copies: int) -> int:
        """An estimate for the fullest rank. `state_copies` is the optimizer's, per parameter."""
        persistent = 0
        for value, (stored, read) in self.inputs.items():
            gathered = 0 if stored is read or costs.is_window(self.inputs[value]) else read.largest
            copies = 1 + state_copies * (value in self.graph.gradients)
            persistent += (copies * stored.largest + gathered) * value.dtype.itemsize
        # A view belongs to the buffer of its base, and keeps that alive.
        Buffer = tuple[Value, Layout | None]
        owner: dict[Buffer, Buffer] = {}
        born: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        time = 0
        for time, item in enumerate(self.schedule(costs)):
            if isinstance(item, Node):
                sharded = self.nodes[item]
                reads: list[Buffer] = list(zip(item.inputs, sharded.inputs, strict=True))
                made = [(v, at) for v, at in zip(item.outputs, sharded.outputs, strict=True) if v]
            else:
                reads, made = [(item.value, item.source)], [(item.value, item.target)]
            for buffer in made:
                if isinstance(item, Node) and is_view(item.call.operator):
                    owner[buffer] = owner.get(reads[0], reads[0])
                else:
                    born[buffer] = last[buffer] = time
            last.update({owner.get(buffer, buffer): time for buffer in reads})
        last.update({owner.get(buffer, buffer): time for buffer in self.outputs})
        changes = [0] * (time + 2)
        for (value, layout), start in born.items():
            size = layout.largest * value.dtype.itemsize if layout else 0
            changes[start] += size
            changes[last[value, layout] + 1] -= size
        return persistent + max(itertools.accumulate(changes))
