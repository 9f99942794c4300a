"""Reusing memory: a result overwrites an operand that is no longer needed."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from meshwright import internals
from meshwright.internals import Operator
from meshwright.planner.scripts.lifetimes import Lifetimes
from meshwright.planner.scripts.script import AFTER, Buffer, Instruction, Piece, Script
from meshwright.rules import bodies
from meshwright.rules.mutation import pure_variant
from meshwright.rules.rule import aten

_SCATTERS: dict[Any, Callable[..., Any]] = {
    aten.scatter_add.default: aten.scatter_add_.default,
    bodies.scatter_add_shard: bodies.scatter_add_shard_,
}


@functools.cache
def in_place(operator: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function that writes the result into its first argument."""
    if not isinstance(operator, Operator) or operator is aten.scatter_add.default:
        return _SCATTERS.get(operator)
    family = getattr(aten, f"{operator.overloadpacket.__name__}_", None)
    if torch.Tag.pointwise not in operator.tags or family is None:
        return None
    variants = (getattr(family, overload) for overload in family.overloads())
    return next(
        (v for v in variants if pure_variant(v) is operator and not internals.is_composite(v)), None
    )


def reuse_memory(script: Script, place: int) -> None:
    """Mark the writes in place, and see to it that the step's results own their memory."""
    lifetimes = Lifetimes(script, place)
    pieces = [script.pieces[piece] for routine in script.routines(place) for piece in routine]
    for instructions in pieces:
        for instruction in instructions:
            instruction.overwrites = _operand_to_overwrite(instruction, lifetimes)
    for instructions in pieces:
        _add_in_place(instructions, lifetimes)
    # Gradients are scaled in place, and results outlive the step's inputs.
    taken: set[Buffer] = set()
    for output in filter(lambda output: place in output, script.outputs):
        buffer = output[place]
        if buffer not in lifetimes.writable or lifetimes.base(buffer) in taken:
            output[place] = dataclasses.replace(buffer)
            script.pieces[Piece(AFTER, place)].append(
                Instruction("copy", [buffer], [output[place]])
            )
        taken.add(lifetimes.base(buffer))


def _is_alike(one: Buffer, other: Buffer) -> bool:
    return one.layout is other.layout and one.value.dtype == other.value.dtype


def _operand_to_overwrite(instruction: Instruction, lifetimes: Lifetimes) -> int | None:
    if instruction.kind == "add":
        return 0 if lifetimes.may_take(instruction.inputs[0], instruction) else None
    call = instruction.node.call if instruction.node else None
    if call is None or not call.inputs or not in_place(call.operator):
        return None
    commutes = call.operator in (aten.add.Tensor, aten.mul.Tensor) and not call.kwargs
    for index, buffer in enumerate(instruction.inputs[: 1 + commutes]):
        is_first = commutes or call.args[0] is call.inputs[0]
        if is_first and _is_alike(buffer, instruction.outputs[0]):  # noqa: SIM102
            if lifetimes.may_take(buffer, instruction):
                return index
    return None


def _can_add_itself(instruction: Instruction, following: Instruction) -> bool:
    """An embedding's gradient touches few rows. A product adds to a total as it goes, but holds
    its operands meanwhile, and so does not wait for one.
    """
    name = instruction.node and instruction.node.call.name
    is_term = following.kind == "add" and following.inputs == instruction.outputs
    return name == "embedding_dense_backward" or (
        name == "mm" and is_term and following.reduction == "sum"
    )


def _add_in_place(instructions: list[Instruction], lifetimes: Lifetimes) -> None:
    """Have terms computed straight into their sums."""
    makers = {
        instruction.outputs[0]: instruction
        for instruction, following in itertools.pairwise(instructions)
        if _can_add_itself(instruction, following)
    }
    if not makers:
        return
    uses = collections.Counter(buffer for each in instructions for buffer in each.inputs)
    for total in list(instructions):
        term = next((b for b in total.inputs if b in makers and uses[b] == 1), None)
        if term is None or not lifetimes.may_take(term, total):
            continue
        maker, others = makers[term], [buffer for buffer in total.inputs if buffer is not term]
        call = total.node.call if total.node else None
        is_sum = call and call.operator is aten.add.Tensor and not call.kwargs and len(others) == 1
        fits = is_sum and _is_alike(others[0], term) and lifetimes.may_take(others[0], total)
        # Its operands must still hold their values when the addition comes.
        between = instructions[instructions.index(maker) + 1 : instructions.index(total)]
        operands = set(map(lifetimes.base, maker.inputs))
        if any(
            each.overwrites is not None and lifetimes.base(each.inputs[each.overwrites]) in operands
            for each in between
        ):
            continue
        if total.kind == "add" or (fits and _is_alike(term, total.outputs[0])):
            instructions.remove(maker)
            total.kind = "add" if total.kind == "add" else "add_rows"
            total.node, total.sharded, total.samples = maker.node, maker.sharded, maker.samples
            total.inputs = [*maker.inputs, *others]
            total.overwrites = len(maker.inputs) if others else None
