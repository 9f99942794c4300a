"""A graph with its repeated blocks folded: each group of nodes is decided for and priced once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from meshwright.graph.graph import Node, Value
from meshwright.planner.machine.costs import Residence
from meshwright.planner.scripts.chain import Chain
from meshwright.planner.searching.factors import Factors
from meshwright.planner.searching.repeats import Repeats
from meshwright.rules.mutation import is_view

Member = TypeVar("Member", Node, Value)

READ, STORED = 0, 1  # the slots of an input
RESULTS = -1  # the group that stands for the user, who gets whole tensors


class End(NamedTuple):
    """A tensor of a group. A node's slots are its inputs, and then its outputs."""

    group: int
    slot: int


class Wire(NamedTuple):
    """Where a value comes from and goes to. A gradient `is_narrow` until its cast."""

    source: End
    uses: tuple[End, ...]
    itemsize: int
    is_narrow: bool


def _grouped(keys: Iterable[tuple[Member, Hashable]]) -> list[list[Member]]:
    groups: dict[Hashable, list[Member]] = collections.defaultdict(list)
    for member, key in keys:
        groups[key].append(member)
    return list(groups.values())


class Folded:
    """Groups are numbered with those of the inputs first. A segment lies between two cuts."""

    def __init__(
        self, chain: Chain, factors: Factors, repeats: Repeats, fixed: Mapping[Value, Residence]
    ) -> None:
        self.chain, self._factors, graph = chain, factors, chain.graph
        self.inputs = _grouped(
            (value, (repeats.of_input(value), self._input_traits(value), fixed.get(value)))
            for value in graph.inputs
        )
        self.nodes = _grouped(
            (node, (repeats.of_node(node), self._node_traits(node))) for node in graph.nodes
        )
        groups: list[list[Node] | list[Value]] = [*self.inputs, *self.nodes]
        self.group = {member: at for at, members in enumerate(groups) for member in members}
        self.gradients = graph.gradient_values()
        self.edges = np.array([0, *chain.cuts, chain.length])
        self._segments = np.searchsorted(chain.cuts, np.arange(chain.length), "right").tolist()
        self.wires = self._wires()

    def _input_traits(self, value: Value) -> Hashable:
        factors, is_trained = self._factors, value in self.chain.graph.gradients
        return frozenset(factors.all.splits[value]), value in factors.multiplied, is_trained

    def _node_traits(self, node: Node) -> Hashable:
        factors = self._factors
        reached = frozenset(factors.all.cuts[node]), frozenset(factors.samples.cuts[node])
        of_weight = frozenset(factors.weight_cuts(node)) if node.rule.flops else None
        return *reached, of_weight, self.chain.division.cuts.get(node)

    def _wires(self) -> dict[Wire, list[Value]]:
        graph, group = self.chain.graph, self.group
        sources = {value: (group[value], READ) for value in graph.inputs}
        uses: dict[Value, dict[tuple[int, int], None]] = collections.defaultdict(dict)
        for node in graph.nodes:
            own = group[node]
            for slot, value in enumerate(node.inputs):
                uses[value][own, slot] = None
            for slot, output in enumerate(node.outputs, len(node.inputs)):
                if output is not None:
                    sources[output] = own, slot
        for value in graph.results:
            uses[value][RESULTS, 0] = None
        for target, value in (*graph.gradients.items(), *graph.updates.items()):
            uses[value][group[target], STORED] = None
        wires = collections.defaultdict(list)
        for value, ends in uses.items():
            itemsize = value.dtype.itemsize
            is_narrow = itemsize < self.gradients.get(value, value).dtype.itemsize
            wires[sources[value], tuple(ends), itemsize, is_narrow].append(value)
        return {
            Wire(End(*source), tuple(End(*end) for end in ends), itemsize, is_narrow): values
            for (source, ends, itemsize, is_narrow), values in wires.items()
        }

    def node_at(self, end: End) -> Node | None:
        """One of the group's nodes, if it is a group of nodes."""
        return (
            self.nodes[end.group - len(self.inputs)][0] if end.group >= len(self.inputs) else None
        )

    def segment(self, member: Node | Value) -> int:
        node = member if isinstance(member, Node) else member.producer
        at = self.chain.position[node] if node else self.chain.first_use.get(member, 0)  # type: ignore[arg-type]
        return int(self._segments[at])

    @functools.cached_property
    def bases(self) -> dict[Value, Value]:
        """For each view, the value whose memory it shows."""
        bases: dict[Value, Value] = {}
        for node in self.chain.graph.nodes:
            if is_view(node.call.operator):
                base = bases.get(node.inputs[0], node.inputs[0])
                bases.update(dict.fromkeys(filter(None, node.outputs), base))
        return bases

    @functools.cached_property
    def read_back(self) -> dict[Value, None]:
        """The values of forward that backward reads."""
        nodes = self.chain.graph.nodes
        read = (value for node in nodes if node.backward for value in node.inputs)
        return dict.fromkeys(v for v in read if v.producer and not v.producer.backward)
