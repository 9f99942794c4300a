"""The outer search: solve each mesh that the pins allow, and keep the fastest."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from meshwright.comm.ledger import Item, Label, Ledger
from meshwright.errors import StrategyError
from meshwright.graph.graph import Graph, Value
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.route import route
from meshwright.planner.assignment import Assignment, Conversion
from meshwright.planner.costs import Costs, Residence
from meshwright.planner.factors import Factors
from meshwright.planner.plan import ParameterRow, Plan
from meshwright.planner.repeats import Repeats
from meshwright.planner.space import Candidate, Role, Space
from meshwright.planner.strategy import Strategy
from meshwright.rules.choice import Cut, Whole

_WORTH_MIXING = 0.99  # a plan that mixes roles on an axis must win by this much


class Found(NamedTuple):
    assignment: Assignment
    candidate: Candidate
    plan: Plan
    splits_batch: list[bool]  # for each axis


def mesh_for(dp: int, tp: int) -> ProcessMesh:
    """Axes of one rank are left out. `tp` is innermost, where ranks are closest."""
    axes = {name: size for name, size in (("dp", dp), ("tp", tp)) if size > 1} or {"dp": 1}
    return ProcessMesh(np.arange(dp * tp).reshape(list(axes.values())), list(axes))


def candidates(strategy: Strategy, ranks: int) -> list[Candidate]:
    found = []
    for dp, tp in strategy.degrees(ranks):
        mesh = mesh_for(dp, tp)
        roles: tuple[Role, ...] = tuple("dp" if name == "dp" else "tp" for name in mesh.dim_names)
        found.append(Candidate(mesh, roles, strategy.sharding if ranks > 1 else 0))
    if ranks > 1 and strategy.dp is strategy.tp is strategy.sharding is None:
        found.append(Candidate(ProcessMesh(list(range(ranks)), ["ranks"]), (None,), None))
    return found


def annotated(strategy: Strategy, layouts: Sequence[Layout]) -> Candidate:
    """The user's own mesh. A pin of `dp` or `tp` falls on the axes that suit the user's layouts."""
    mesh = layouts[0].mesh
    if strategy.dp is strategy.tp is None:
        return Candidate(mesh, (None,) * mesh.ndim, strategy.sharding)
    ((dp, _),) = strategy.degrees(mesh.size())
    subsets = (s for n in range(mesh.ndim + 1) for s in itertools.combinations(range(mesh.ndim), n))
    fitting = [axes for axes in subsets if mesh.size(axes) == dp]
    if not fitting:
        raise StrategyError(
            f"dp={dp} fits no axes of {mesh}, on which the model places its tensors.\n"
            "Remove the pin, or change the mesh."
        )
    best = min(fitting, key=lambda axes: sum(a in at.splits for a in axes for at in layouts))
    return Candidate(
        mesh, tuple("dp" if a in best else "tp" for a in range(mesh.ndim)), strategy.sharding
    )


def search(
    graph: Graph,
    costs: Costs,
    options: list[Candidate],
    fixed: Mapping[Value, Residence],
    state_copies: int = 0,
) -> Found:
    """The best of `options`. Inputs in `fixed` stay where they are."""
    given = [(value, split) for value, at in fixed.items() for split in at.read.splits.values()]
    pinned = [(node.inputs[0], node.rule.pin) for node in graph.nodes if node.rule.pin]
    given += [(value, split) for value, layout in pinned for split in layout.splits.values()]
    factors, repeats = Factors(graph, given), Repeats(graph)
    results = []
    for candidate in options:
        settled = {value: _on(candidate.mesh, at) for value, at in fixed.items()}
        assignment = Space(graph, factors, repeats, costs, candidate, settled).solve()
        roles = [
            role or _main_role(assignment, factors, at) for at, role in enumerate(candidate.roles)
        ]
        splits_batch = [role == "dp" for role in roles]
        plan = _describe(assignment, candidate, splits_batch, repeats, costs, state_copies)
        results.append(Found(assignment, candidate, plan, splits_batch))

    def rating(found: Found) -> float:
        return (found.plan.step_seconds or 0) / (
            _WORTH_MIXING if None in found.candidate.roles else 1
        )

    best, *others = sorted(results, key=rating)
    alternatives = tuple(other.plan for other in others if None not in other.candidate.roles)
    return best._replace(plan=dataclasses.replace(best.plan, alternatives=alternatives))


def _on(mesh: ProcessMesh, residence: Residence) -> Residence:
    """A replicated input suits every mesh."""
    if residence.stored.mesh == mesh:
        return residence
    whole = Layout(mesh, residence.stored.shape)
    return Residence(whole, whole)


def _describe(
    assignment: Assignment,
    candidate: Candidate,
    splits_batch: list[bool],
    repeats: Repeats,
    costs: Costs,
    state_copies: int,
) -> Plan:
    graph, mesh = assignment.graph, assignment.mesh
    dp = mesh.size(axis for axis, splits in enumerate(splits_batch) if splits)
    parameters = {
        value: assignment.inputs[value]
        for value, tensor in graph.state.items()
        if isinstance(tensor, torch.nn.Parameter)
    }
    rows = collections.Counter(
        (repeats.pattern(value.name), repr(at.read), repr(at.stored))
        for value, at in sorted(parameters.items(), key=lambda item: len(item[0].shape) < 2)
    )
    sharded = any(at.stored is not at.read for at in parameters.values())
    return Plan(
        dp=dp,
        tp=mesh.size() // dp,
        sharding=candidate.sharding if candidate.sharding is not None else int(sharded),
        step_seconds=assignment.seconds(costs),
        peak_bytes=assignment.peak_bytes(costs, state_copies),
        parameters=tuple(ParameterRow(name, n, *layouts) for (name, *layouts), n in rows.items()),
        ledger=_ledger(assignment, costs),
        gathered=dict(
            collections.Counter(n.call.name for n in graph.nodes if isinstance(n.rule, Whole))
        ),
    )


def _main_role(assignment: Assignment, factors: Factors, axis: int) -> Role:
    """Whether most of the arithmetic on an axis splits the batch."""
    balance = 0.0
    for node, sharded in assignment.nodes.items():
        option = sharded.choice[axis]
        if isinstance(option, Cut):
            balance += node.rule.flops * (1 if option in factors.samples.cuts[node] else -1)
    return "dp" if balance >= 0 else "tp"


def _ledger(assignment: Assignment, costs: Costs) -> Ledger:
    conversions = [
        Conversion(value, *at, True, Label(value.name, "parameters"))
        for value, at in assignment.inputs.items()
        if value in assignment.graph.state and not costs.is_window(at)
    ]
    conversions += [item for item in assignment.schedule(costs) if isinstance(item, Conversion)]
    return collections.Counter(
        (Item(label, step.kind, step.axis_names, round(step.received * value.dtype.itemsize)),)
        for value, source, target, _, label in conversions
        for step in route(source, target)
        if step.kind != "local" and assignment.mesh.size(step.axes) > 1
    )
