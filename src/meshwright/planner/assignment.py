"""A choice for every node and input of a graph, and the layouts that follow from those."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from meshwright.graph.graph import Graph
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.machine.costs import Residence
from meshwright.rules.choice import Choice, Sharded


class Assignment:
    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        choices: Sequence[Choice],
        inputs: Sequence[Residence],
    ) -> None:
        self.graph, self.mesh = graph, mesh
        shared = functools.cache(Sharded)
        pairs = zip(graph.nodes, choices, strict=True)
        self.nodes = {node: shared(node.rule, mesh, choice) for node, choice in pairs}
        self.inputs = dict(zip(graph.inputs, inputs, strict=True))
        self.outputs = [
            *((value, Layout(mesh, value.shape)) for value in graph.results),
            *((value, self.inputs[of].stored) for of, value in graph.gradients.items()),
            *((value, self.inputs[of].stored) for of, value in graph.updates.items()),
        ]
