"""Eager mode's choice for one call: the one that moves the least data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from meshwright.layout.layout import Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.route import route
from meshwright.rules.choice import Carry, Cut, Option, Sharded, carries, cut_of
from meshwright.rules.mutation import is_view
from meshwright.rules.rule import Rule

_SWELLING = 4


def cheapest(rule: Rule, mesh: ProcessMesh, given: Sequence[Layout]) -> Sharded:
    """The choice for inputs that arrive in the layouts `given`."""
    options = [_options(rule, given, axis) for axis in range(mesh.ndim)]
    candidates = (Sharded(rule, mesh, choice) for choice in itertools.product(*options))
    return min((c for c in candidates if c.is_valid), key=lambda c: _cost(c, given))


def _options(rule: Rule, given: Sequence[Layout], axis: int) -> list[Option]:
    states = [layout.states[axis] for layout in given]
    cuts = [
        cut_of(rule, sites, state)
        for sites, state in zip(rule.inputs, states, strict=True)
        if isinstance(state, Split)
    ]
    options: list[Option] = [cut for cut in cuts if cut]
    others = []
    if None in cuts:  # moving the split to another label is cheaper than gathering
        others = rule.labels
    elif cuts and _swells(rule):  # each rank may rather fill its own rows of the result
        others = [label for label in rule.labels if not any(label in own for own in rule.inputs)]
    options += [Cut(label, 1, rule.sizes[label]) for label in others if rule.sizes[label] > 1]
    if not cuts:
        options += [carry for carry in carries(rule) if _is_worth(rule, carry, states)]
    return [*dict.fromkeys(options), None]


def _swells(rule: Rule) -> bool:
    """Whether a reduction scatters little data into a large result, as an embedding's gradient."""
    call = rule.call
    is_larger = call.output.numel > _SWELLING * sum(operand.numel for operand in call.inputs)
    return is_larger and bool(rule.reduced) and not rule.flops


def _is_worth(rule: Rule, carry: Carry, states: Sequence[object]) -> bool:
    """A small partial that is broadcast to a large result is better reduced first."""
    call = rule.call
    sizes = [
        call.inputs[index].numel for index in rule.linear[carry.group] if states[index] == "sum"
    ]
    return bool(sizes) and (sum(sizes) >= call.output.numel or is_view(call.operator))


def _cost(sharded: Sharded, given: Sequence[Layout]) -> tuple[bool, float]:
    call = sharded.rule.call
    steps = [
        (step, operand)
        for operand, source, target in zip(call.inputs, given, sharded.inputs, strict=True)
        for step in route(source, target)
        if step.kind != "local"
    ]
    if not steps and not _swells(sharded.rule):
        return False, 0
    moved = sum(step.received * operand.dtype.itemsize for step, operand in steps)
    # Reductions that the results still owe will have to move too.
    owed = sum(
        layout.largest * operand.dtype.itemsize
        for operand, layout in zip(call.outputs, sharded.outputs, strict=True)
        if operand and layout and layout.partial
    )
    return True, moved + owed


def keeping(rule: Rule, target: Layout) -> Sharded | None:
    """The choice that gives its result in the layout `target`, for a write in place."""
    choice: list[Option] = []
    for state in target.states:
        option: Option = None
        if isinstance(state, Split):
            option = cut_of(rule, rule.outputs[0], state)
        elif state == "sum":
            option = next(iter(carries(rule)), None)
        choice.append(option)
    sharded = Sharded(rule, target.mesh, tuple(choice))
    return sharded if sharded.is_valid and sharded.outputs[0] is target else None
