"""Reusing memory in a rank's program: a result overwrites an operand that is no longer needed."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

import torch

from meshwright import internals
from meshwright.graph.listing import Statement, Variable, last_reads
from meshwright.internals import Operator
from meshwright.rules import bodies
from meshwright.rules.mutation import is_view, pure_variant
from meshwright.rules.rule import aten

# Views that show each element of their base exactly once.
_ONE_TO_ONE = {aten.reshape.default, aten.t.default, aten.transpose.int, aten.permute.default}
_COMMUTATIVE = {aten.add.Tensor, aten.mul.Tensor}


class _Buffers:
    """Which variables share memory, and until when it is needed."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        statements: Sequence[Statement],
        outputs: Sequence[Variable],
    ) -> None:
        self.base = {variable: variable for variable in inputs}
        self.writable: set[Variable] = set()
        for statement in statements:
            viewed = _viewed(statement)
            for target in filter(None, statement.targets):
                self.base[target] = self.base[viewed] if viewed else target
                if not viewed or (viewed in self.writable and statement.function in _ONE_TO_ONE):
                    self.writable.add(target)
        self.until: dict[Variable, int] = {}
        # A bucket may still be reading its tensors long after the statement that started it.
        sent = [v for s in statements if s.name.startswith("start_") for v in s.reads]
        ends = dict.fromkeys([*sent, *outputs], len(statements))
        for variable, position in (*last_reads(statements).items(), *ends.items()):
            base = self.base[variable]
            self.until[base] = max(position, self.until.get(base, 0))

    def may_overwrite(self, operand: object, statement: Statement, position: int) -> bool:
        (target,) = statement.targets
        if not isinstance(operand, Variable) or operand not in self.writable or target is None:
            return False
        base = self.base[operand]
        return (
            self.until[base] == position
            and (operand.shape, operand.dtype) == (target.shape, target.dtype)
            and all(other is operand or self.base[other] is not base for other in statement.reads)
        )


def _viewed(statement: Statement) -> Variable | None:
    """The variable whose memory the statement's results may share."""
    callables = [statement.function, *(arg for arg in statement.args if callable(arg))]
    aliases = any(
        function is bodies.strided_view or (isinstance(function, Operator) and is_view(function))
        for function in callables
    )
    return statement.reads[0] if aliases else None


@functools.cache
def _in_place(operator: Operator) -> Operator | None:
    family = getattr(aten, f"{operator.overloadpacket.__name__}_", None)
    if torch.Tag.pointwise not in operator.tags or family is None:
        return None
    variants = (getattr(family, overload) for overload in family.overloads())
    return next(
        (v for v in variants if pure_variant(v) is operator and not internals.is_composite(v)), None
    )


def reuse_memory(
    inputs: Sequence[Variable], statements: Sequence[Statement], outputs: Sequence[Variable]
) -> tuple[list[Statement], list[Variable]]:
    """The same program with writes in place, and with outputs that own their memory."""
    statements = _add_rows_in_place(inputs, statements, outputs)
    buffers = _Buffers(inputs, statements, outputs)
    result = []
    for position, statement in enumerate(statements):
        writer = _in_place(statement.function) if isinstance(statement.function, Operator) else None
        orders = [statement.args]
        if statement.function in _COMMUTATIVE and not statement.kwargs:
            orders.append(statement.args[::-1])
        args = next(
            (a for a in orders if writer and buffers.may_overwrite(a[0], statement, position)), None
        )
        result.append(
            dataclasses.replace(statement, function=writer, args=args) if args else statement
        )
    # Gradients are scaled in place, and results outlive the step's inputs.
    owned, taken = [], set()
    for output in outputs:
        if output not in buffers.writable or buffers.base[output] in taken:
            copy = dataclasses.replace(output)
            result.append(Statement([copy], aten.clone.default, (output,), {}))
            owned.append(copy)
        else:
            taken.add(buffers.base[output])
            owned.append(output)
    return result, owned


def _add_rows_in_place(
    inputs: Sequence[Variable], statements: Sequence[Statement], outputs: Sequence[Variable]
) -> list[Statement]:
    """A tied embedding's gradient touches few rows: add those, and not a table of zeros."""
    buffers = _Buffers(inputs, statements, outputs)
    uses = collections.Counter(
        [*outputs, *(v for statement in statements for v in statement.reads)]
    )
    tables = {s.targets[0]: s for s in statements if s.function is bodies.embedding_gradient}
    changes: dict[Statement, Statement | None] = {}
    for position, statement in enumerate(statements):
        is_sum = statement.function is aten.add.Tensor and not statement.kwargs
        for dense, rows in (statement.args, statement.args[::-1]) if is_sum else ():
            fits = (
                rows in tables
                and uses[rows] == 1
                and buffers.may_overwrite(dense, statement, position)
            )
            if fits and (rows.shape, rows.dtype) == (dense.shape, dense.dtype):
                args = (dense, *tables[rows].args[1:])
                changes[statement] = dataclasses.replace(
                    statement, function=bodies.add_rows_, args=args
                )
                changes[tables[rows]] = None
                break
    return [kept for statement in statements if (kept := changes.get(statement, statement))]
