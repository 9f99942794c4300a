"""Following a given plan in place of a search."""

from __future__ import annotations

import dataclasses

from meshwright.errors import MemoryLimitError, PlanError
from meshwright.layout.layout import Layout
from meshwright.planner.describing import too_large
from meshwright.planner.estimate import Estimate
from meshwright.planner.machine.costs import Residence
from meshwright.planner.plan import Plan
from meshwright.planner.searching.search import Found, search
from meshwright.planner.searching.space import on_mesh
from meshwright.planner.workload import Workload

_SHOWN = 4  # differences


def follow(workload: Workload, plan: Plan) -> Found:
    """The same model has other operators on another device or release of PyTorch. The plan's mesh,
    layouts of parameters, stages and schedule then stand, and the operators are fitted to them.
    """
    decisions, outline, graph = plan.decisions, plan.outline, workload.graph
    assert decisions is not None and outline is not None
    mesh = decisions.candidate.mesh
    differences = [
        *outline.differences(workload.outline),
        *{f"the model places tensors on {at.mesh}" for at in graph.annotations if at.mesh != mesh},
    ]
    if differences:
        more = f"; and {len(differences) - _SHOWN} more" * (len(differences) > _SHOWN)
        raise PlanError(
            f"The plan was made for another graph: {'; '.join(differences[:_SHOWN])}{more}.\n"
            "Plan again for this model and batch, or leave the plan out."
        )
    estimate = _exactly(workload, plan) or _fitted(workload, plan)
    if not estimate.fits:
        raise MemoryLimitError(too_large(estimate))
    return Found(estimate, plan)


def _exactly(workload: Workload, plan: Plan) -> Estimate | None:
    if plan.decisions is None or plan.decisions.graph != workload.graph.digest:
        return None
    estimate = Estimate.of(workload, plan.decisions)
    mesh, inputs = estimate.assignment.mesh, estimate.assignment.inputs
    agrees = all(inputs[value] == on_mesh(mesh, at) for value, at in workload.fixed.items())
    return estimate if agrees else None


def _fitted(workload: Workload, plan: Plan) -> Estimate:
    decisions, outline = plan.decisions, plan.outline
    assert decisions is not None and outline is not None
    mesh, arrangement = decisions.candidate.mesh, decisions.arrangement
    numbers = {each.name: at for at, each in enumerate(outline.inputs)}
    planned = outline.parameters
    movable = {
        value: numbers[value.name]
        for value in workload.graph.state
        if value.name in planned and value not in workload.fixed
    }
    fixed = {
        value: Residence(*(Layout(mesh, value.shape, states) for states in decisions.inputs[at]))
        for value, at in movable.items()
    }
    settled = dataclasses.replace(
        workload,
        strategy=dataclasses.replace(workload.strategy, memory_limit=1 << 62),
        fixed={**workload.fixed, **fixed},
        homes={value: plan.homes[at] for value, at in movable.items() if plan.homes[at]},
        stage_count=len(arrangement.starts) + 1,
    )
    found = search(settled, [decisions.candidate]).estimate
    changes = {"sharding": arrangement.sharding, "fetch_bytes": arrangement.fetch_bytes}
    if len(found.chain.blocks) == plan.recomputed_blocks[1] and workload.trains:
        changes |= {"recompute": arrangement.recompute, "recomputed": arrangement.recomputed}  # type: ignore[dict-item]
    # The other ranks write their scripts from the decisions and their own workloads alone.
    return Estimate(
        workload,
        found.candidate,
        found.assignment,
        dataclasses.replace(found.arrangement, **changes),  # type: ignore[arg-type]
    )
