"""Which splits are worth trying, found by following each one through the graph.

A product sees only 2304 columns. That they are 3 times 12 heads of 64 shows several nodes later,
in a split and a reshape, and reaches the product from there.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch

from meshwright.graph.graph import Graph, Node, Value
from meshwright.layout.layout import Split
from meshwright.rules.choice import Cut, cut_of, split_of
from meshwright.rules.rule import Site


class Reach:
    """The cuts of every node and the splits of every value that some first ones lead to."""

    def __init__(
        self, graph: Graph, splits: Iterable[tuple[Value, Split]], cuts: Iterable[tuple[Node, Cut]]
    ) -> None:
        # Dicts and not sets: the order must be the same in every run.
        self.cuts: dict[Node, dict[Cut, None]] = collections.defaultdict(dict)
        self.splits: dict[Value, dict[Split, None]] = collections.defaultdict(dict)
        touching: dict[Value, list[tuple[Node, dict[str, Site]]]] = collections.defaultdict(list)
        for node in graph.nodes:
            for value, sites in _tensors(node):
                touching[value].append((node, sites))
        self._pending = list(splits)
        for node, cut in cuts:
            self._add(node, cut)
        while self._pending:
            value, split = self._pending.pop()
            if split not in self.splits[value]:
                self.splits[value][split] = None
                for node, sites in touching[value]:
                    self._add(node, cut_of(node.rule, sites, split))

    def _add(self, node: Node, cut: Cut | None) -> None:
        if cut is not None and cut not in self.cuts[node]:
            self.cuts[node][cut] = None
            for value, sites in _tensors(node):
                if split := split_of(sites, cut):
                    self._pending.append((value, split))


def _tensors(node: Node) -> list[tuple[Value, dict[str, Site]]]:
    pairs = zip([*node.inputs, *node.outputs], [*node.rule.inputs, *node.rule.outputs], strict=True)
    return [(value, sites) for value, sites in pairs if value and sites]


def sample_splits(graph: Graph) -> dict[Value, Split]:
    """For each tensor of the batch that holds several samples, the split between them."""
    return {
        value: Split(dim, 1, value.shape[dim])
        for value, dim in zip(graph.batch, graph.batch_dims, strict=True)
        if dim is not None and value.shape[dim] > 1
    }


class Factors:
    """What the search needs to know about a graph, whatever the mesh."""

    def __init__(self, graph: Graph, given: Iterable[tuple[Value, Split]] = ()) -> None:
        labels = [
            (node, Cut(label, 1, size))
            for node in graph.nodes
            for label in node.rule.labels
            if (size := node.rule.sizes[label]) > 1
        ]
        self.all = Reach(graph, given, labels)
        self.samples = Reach(graph, sample_splits(graph).items(), ())
        # The parameters, and what is computed from them alone.
        self.weights: set[Value | None] = {
            value for value, tensor in graph.state.items() if isinstance(tensor, torch.nn.Parameter)
        }
        for node in graph.nodes:
            if node.inputs and self.weights.issuperset(node.inputs):
                self.weights.update(node.outputs)
        # The matrices that products use, and the parameters behind them.
        self.multiplied: set[Value] = set()
        for node in reversed(graph.nodes):
            if node.rule.flops or not self.multiplied.isdisjoint(node.outputs):
                self.multiplied.update(
                    v for v in node.inputs if v in self.weights and len(v.shape) > 1
                )

    def weight_cuts(self, node: Node) -> list[Cut]:
        """For a product with a weight, the cuts that split that weight."""
        labels = {
            label
            for value, sites in zip(node.inputs, node.rule.inputs, strict=True)
            if node.rule.flops and value in self.weights and len(value.shape) > 1
            if not self.samples.splits[value]
            for label in sites
        }
        return [cut for cut in self.all.cuts[node] if cut.label in labels]
