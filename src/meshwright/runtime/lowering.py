"""From an assignment to this rank's statements: local operators and collectives, nothing else."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from meshwright import randomness
from meshwright.comm import job
from meshwright.comm.transfer import Transfer, route_kind
from meshwright.graph.graph import Node, Value, section
from meshwright.graph.listing import Statement, Variable
from meshwright.kernels import products
from meshwright.layout.layout import Layout
from meshwright.layout.route import route
from meshwright.planner.assignment import Assignment, Conversion
from meshwright.planner.costs import Costs

# In shared memory a bucket should leave while it is still in the cache. On a network it should be
# large enough to hide the latency.
_BUCKET_BYTES = {True: 1 << 20, False: 16 << 20}


class Lowered(NamedTuple):
    inputs: list[Variable]  # the seed, then the graph's inputs
    statements: list[Statement]
    outputs: list[Variable]
    products: list[products.Problem]


def lower(assignment: Assignment, costs: Costs) -> Lowered:
    return _Lowering(assignment, costs).result


class _Lowering:
    def __init__(self, assignment: Assignment, costs: Costs) -> None:
        self._assignment, self._device = assignment, job.device()
        place = assignment.mesh.coordinate(job.rank())
        assert place is not None
        self._place = place
        self._bucket_bytes = _BUCKET_BYTES[costs.cluster.shares_memory]
        self._variables: dict[tuple[Value, Layout], Variable] = {}
        self._statements: list[Statement] = []
        self._problems: list[products.Problem] = []
        self._buckets: dict[Hashable, list[Conversion]] = {}
        self._in_flight: Statement | None = None
        self._seed = Variable("seed", (), torch.int64, "the same on all ranks")
        inputs = [self._define(value, at.read) for value, at in assignment.inputs.items()]
        for item in assignment.schedule(costs):
            if isinstance(item, Node):
                self._compute(item)
            elif item.fused:
                self._add_to_bucket(item)
            else:
                self._convert(item)
        for kind in list(self._buckets):
            self._send_bucket(kind)
        self._land()
        outputs = [self._variables[output] for output in assignment.outputs]
        self.result = Lowered([self._seed, *inputs], self._statements, outputs, self._problems)

    def _define(self, value: Value, layout: Layout) -> Variable:
        variable = Variable(value.name, layout.local_shape(self._place), value.dtype, repr(layout))
        self._variables[value, layout] = variable
        return variable

    def _compute(self, node: Node) -> None:
        sharded, call = self._assignment.nodes[node], node.call
        inputs = [self._variables[pair] for pair in zip(node.inputs, sharded.inputs, strict=True)]
        local = sharded.localize(self._place, self._device)
        if any(call.outputs):
            local = products.substitute(local, call.output.dtype, self._device)
        if local.function is products.product:
            left, right = local.args[:2]
            (rows, inner), columns = inputs[left.index].shape, inputs[right.index].shape[1]
            self._problems.append(
                products.Problem(rows, inner, columns, left.strides[1] != 1, right.strides[1] != 1)
            )
        if node.draw is not None:
            stream = self._seed, node.draw, sharded.shard_index(self._place)
            local = local.through(randomness.seeded, stream, self._device)
        targets = [
            self._define(value, layout) if value and layout else None
            for value, layout in zip(node.outputs, sharded.outputs, strict=True)
        ]
        self._statements.append(
            Statement.of(local, inputs, targets, not call.returns_one, section(node))
        )

    def _convert(self, conversion: Conversion) -> None:
        value, source, target = conversion[:3]
        run, given = self._transfer([conversion]), self._variables[value, source]
        targets: list[Variable | None] = [self._define(value, target)]
        self._statements.append(Statement(targets, run, (given,), {}, True, name=_name(conversion)))

    @staticmethod
    def _transfer(conversions: list[Conversion]) -> Transfer:
        changes = [(c.source, c.target, c.value.dtype) for c in conversions]
        return Transfer(changes, [conversion.label for conversion in conversions])

    def _add_to_bucket(self, conversion: Conversion) -> None:
        kind = route_kind(conversion.source, conversion.target)
        bucket = self._buckets.setdefault(kind, [])
        bucket.append(conversion)
        if sum(c.source.largest * c.value.dtype.itemsize for c in bucket) >= self._bucket_bytes:
            self._send_bucket(kind)

    def _send_bucket(self, kind: Hashable) -> None:
        """A bucket travels while backward goes on, until the next one leaves."""
        self._land()
        bucket = self._buckets.pop(kind)
        run = self._transfer(bucket)
        given = tuple(self._variables[c.value, c.source] for c in bucket)
        pending = Variable("pending", (), torch.bool)
        self._statements.append(
            Statement([pending], run.start, given, {}, name=f"start_{_name(bucket[0])}")
        )
        targets: list[Variable | None] = [self._define(c.value, c.target) for c in bucket]
        self._in_flight = Statement(targets, pending, (), {}, unpack=True)

    def _land(self) -> None:
        if self._in_flight is not None:
            self._statements.append(self._in_flight)
            self._in_flight = None


def _name(conversion: Conversion) -> str:
    steps = route(conversion.source, conversion.target)
    axes = conversion.source.mesh.dim_names
    words = ["_".join([step.kind, *(axes[axis] for axis in step.axes)]) for step in steps]
    return "_then_".join(words).replace("local", "relayout")
