"""A captured step, ready to run on this rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import allocator, job
from meshwright.graph.capture import Captured
from meshwright.graph.listing import compile_function, write_function
from meshwright.graph.task import Batch
from meshwright.kernels import products
from meshwright.parallel.state import Residences
from meshwright.planner.assignment import Assignment
from meshwright.planner.costs import Costs
from meshwright.planner.plan import Plan
from meshwright.runtime.buffers import reuse_memory
from meshwright.runtime.lowering import lower
from meshwright.structure import fill
from meshwright.tensor.dist_tensor import from_piece, local_in
from meshwright.tensor.operation import agreed_seed

_HEAP_SLACK = 3


class Outcome(NamedTuple):
    """What a step computed. Nothing of it is applied until every rank has finished."""

    loss: Tensor | None
    outputs: Any
    gradients: Sequence[tuple[Tensor, Tensor]]  # a parameter, and this rank's piece of its gradient
    writes: Sequence[tuple[Tensor, Tensor]]  # a tensor, and its new value


class Program:
    def __init__(
        self, captured: Captured, assignment: Assignment, plan: Plan, costs: Costs
    ) -> None:
        self.captured, self.plan, self.steps = captured, plan, 0
        self._assignment, graph = assignment, captured.graph
        allocator.expect(_HEAP_SLACK * (plan.peak_bytes or 0))
        lowered = lower(assignment, costs)
        products.tune(lowered.products)
        statements, outputs = reuse_memory(*lowered[:3])
        self.source, bound = write_function(lowered.inputs, statements, outputs)
        self._function = compile_function(self.source, bound)
        self._state = list(graph.state.values())
        self._draws = any(node.draw is not None for node in graph.nodes)

    def __call__(self, batch: Batch, placement: Residences) -> Outcome:
        graph, residences = self.captured.graph, self._assignment.inputs
        self.steps += 1
        seed = agreed_seed(self._assignment.mesh, None) if self._draws else 0
        given = dict(zip(graph.batch, batch.tensors, strict=True))
        inputs = [local_in(tensor, residences[value].read) for value, tensor in given.items()]
        inputs += placement.read(self._state)
        # The graph holds autocast's casts already.
        with torch.autocast(job.device().type, enabled=False), internals.without_autograd():
            outputs = iter(self._function(seed, *inputs))
        loss, results = fill(graph.result_template, [next(outputs) for _ in graph.results])
        gradients = [(graph.state[value], next(outputs)) for value in graph.gradients]
        given.update(graph.state)
        writes = []
        for value in graph.updates:
            layout, new = residences[value].stored, next(outputs)
            writes.append((given[value], new if layout.is_replicated else from_piece(new, layout)))
        return Outcome(loss, results, gradients, writes)
