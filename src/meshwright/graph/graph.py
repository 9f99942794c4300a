"""A training step as a list of pure operator calls."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from meshwright.graph.listing import Listing, Statement, Variable, write_function
from meshwright.layout.layout import Layout, Shape
from meshwright.rules.call import Call
from meshwright.rules.rule import Rule
from meshwright.tensor.dist_tensor import user_layouts


@dataclass(eq=False)
class Value:
    """A tensor in the graph, with its global shape."""

    name: str
    shape: Shape
    dtype: torch.dtype
    producer: Node | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Node:
    rule: Rule
    inputs: list[Value]
    outputs: list[Value | None]
    scope: str  # the module that made it; for a backward node, the one that made its forward
    backward: bool
    sequence: int  # autograd's count; a backward node has that of its forward
    draw: int | None = None  # random nodes with the same number give the same values

    @property
    def call(self) -> Call:
        return self.rule.call


@dataclass(eq=False)
class Graph:
    """`state` holds the tensors that the step reads besides its batch: parameters, buffers and
    constants. `updates` holds the final value of each input that the step writes to. `calls`
    counts the differentiable functions that each module calls, which are the same on any device.
    """

    batch: list[Value] = field(default_factory=list)
    batch_dims: list[int | None] = field(default_factory=list)
    state: dict[Value, torch.Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    result_template: Any = None
    gradients: dict[Value, Value] = field(default_factory=dict)
    updates: dict[Value, Value] = field(default_factory=dict)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def inputs(self) -> list[Value]:
        return [*self.batch, *self.state]

    @property
    def outputs(self) -> list[Value]:
        return [*self.results, *self.gradients.values(), *self.updates.values()]

    @property
    def annotations(self) -> list[Layout]:
        """The layouts that the user chose: of tensors placed by hand, and in calls of `reshard`."""
        pins = [node.rule.pin for node in self.nodes if node.rule.pin]
        return [*user_layouts(self.state.values()), *pins]

    def values(self) -> Iterator[Value]:
        yield from self.inputs
        for node in self.nodes:
            yield from filter(None, node.outputs)

    def gradient_values(self) -> dict[Value, Value]:
        """The parameters' gradients, and their terms, views and casts, each with the gradient."""
        found = {gradient: gradient for gradient in self.gradients.values()}
        for node in reversed(self.nodes):
            whole = next((found[value] for value in node.outputs if value in found), None)
            if whole and node.backward and not node.rule.flops:
                size = math.prod(node.call.output.shape)
                terms = (node.inputs[at] for group in node.rule.linear for at in group)
                found.update({term: whole for term in terms if math.prod(term.shape) <= size})
        return found

    def prune(self) -> None:
        """Drop what no output needs. A node without outputs is a check, and stays."""
        needed, kept = {*self.outputs, *self.updates, *self.gradients}, []
        for node in reversed(self.nodes):
            if not any(node.outputs) or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.state = {value: tensor for value, tensor in self.state.items() if value in needed}

    def listing(self) -> Listing:
        """The step as one process would run it."""
        names = {
            value: Variable(value.name, value.shape, value.dtype, str(list(value.shape)))
            for value in self.values()
        }
        statements = [
            Statement.of(
                node.call.local(),
                [names[value] for value in node.inputs],
                [names[value] if value else None for value in node.outputs],
                unpack=not node.call.returns_one,
                section=section(node),
            )
            for node in self.nodes
        ]
        inputs, outputs = ([names[v] for v in values] for values in (self.inputs, self.outputs))
        return write_function(inputs, statements, outputs, frees=False)[0]

    @functools.cached_property
    def digest(self) -> int:
        """Of a finished graph; equal for those that compute the same from their inputs."""
        shapes = [(value.shape, value.dtype) for value in self.inputs]
        return xxhash.xxh3_64_intdigest(f"{shapes}{self.listing()}".encode())


def section(node: Node) -> str:
    return f"{'backward' if node.backward else 'forward'}: {node.scope or 'model'}"
