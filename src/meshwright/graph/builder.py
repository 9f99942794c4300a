"""Adding nodes to a graph, and leaving out those that it does not need."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from meshwright.graph.graph import Graph, Node, Value
from meshwright.rules.call import Call
from meshwright.rules.rule import Rule, aten
from meshwright.rules.shapes import permutation

_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_PERMUTATIONS = {"t", "transpose", "permute"}
_UNCHANGED_IF_SAME_SHAPE = {"alias", "detach", "view", "_unsafe_view", "expand", "slice", "squeeze"}


class Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.constants: dict[Value, Tensor] = {}
        self._nodes: dict[Hashable, Node] = {}

    def add(
        self,
        rule: Rule,
        inputs: list[Value],
        scope: str,
        backward: bool,
        sequence: int,
        draw: int | None,
    ) -> list[Value | None]:
        """The results of a call: values that the graph already has, or those of a new node."""
        known = _shortcut(rule.call, inputs)
        if known is not None:
            return [known]
        # A backward that computes again what its forward did is saving memory on purpose.
        key = rule, tuple(inputs), backward, draw
        if key not in self._nodes:
            node = self._nodes[key] = Node(rule, inputs, [], scope, backward, sequence, draw)
            name = rule.call.name.strip("_")
            node.outputs = [
                Value(name, o.shape, o.dtype, node) if o else None for o in rule.call.outputs
            ]
            self.graph.nodes.append(node)
        return self._nodes[key].outputs

    def evaluate(self, value: Value) -> Tensor | None:
        """The data of a value that is the same in every step, or None."""
        known: dict[Value | None, Tensor] = dict(self.constants.items())
        needed, nodes = {value}, []
        for node in reversed(self.graph.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(() if _compares_draw_with_zero(node) else node.inputs)
        for node in reversed(nodes):
            call = node.call
            if _compares_draw_with_zero(node):
                result = torch.full(call.output.shape, call.name == "ge")
            elif node.draw is not None or not known.keys() >= set(node.inputs):
                return None
            else:
                given = [known[item] for item in node.inputs]
                is_reshape = call.operator in _RESHAPES
                result = (
                    given[0].reshape(call.output.shape) if is_reshape else call.local().run(given)
                )
            known.update(zip(node.outputs, [result] if call.returns_one else result, strict=True))
        return known.get(value)


def _shortcut(call: Call, inputs: list[Value]) -> Value | None:
    """An earlier value that the call only reproduces."""
    if not inputs or not call.returns_one or not any(call.outputs):
        return None
    source, output = inputs[0], call.output
    unchanged = (source.shape, source.dtype) == (output.shape, output.dtype)
    if call.name in _UNCHANGED_IF_SAME_SHAPE and unchanged:
        return source
    if call.name == "clone" and call.inputs[0].strides == output.strides:
        return source
    if call.name == "cat":
        parts = [part for part in inputs if part.nbytes]
        return parts[0] if len(parts) == 1 and parts[0].dtype == output.dtype else None
    earlier = source.producer
    if earlier and call.operator in _RESHAPES and earlier.call.operator in _RESHAPES:
        return earlier.inputs[0] if earlier.inputs[0].shape == output.shape else None
    if earlier and call.name in _PERMUTATIONS and earlier.call.name in _PERMUTATIONS:
        first = permutation(earlier.call)
        order = [first[dim] for dim in permutation(call)]
        return earlier.inputs[0] if order == sorted(order) else None
    return None


def _compares_draw_with_zero(node: Node) -> bool:
    """`torch.rand(()) < 0.0` is always false. Models ask that when layer dropping is off."""
    if node.call.operator not in (aten.lt.Scalar, aten.ge.Scalar) or node.call["other"] > 0:
        return False
    source = node.inputs[0].producer
    return source is not None and source.call.name == "rand"
