"""Telling the user about an estimate: as a plan, or as the reason why nothing fits."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import torch

from meshwright.comm.ledger import Item, Ledger
from meshwright.layout.route import route
from meshwright.planner import history
from meshwright.planner.decisions import BATCH_ROLES, Decisions
from meshwright.planner.estimate import Estimate
from meshwright.planner.plan import ParameterRow, Plan, Rejection, StageRow
from meshwright.planner.scripts import script as names
from meshwright.planner.scripts.parts import Part
from meshwright.planner.scripts.script import AFTER, BEFORE, Instruction, Piece, message_of
from meshwright.planner.scripts.timing import UPDATE, USES
from meshwright.planner.searching.candidates import Grid
from meshwright.report.table import bytes_text, seconds_text
from meshwright.rules.choice import Cut, Whole
from meshwright.schedule.actions import RECEIVE

_CLOSEST, _REJECTIONS = 3, 3


def splits_batch(estimate: Estimate) -> tuple[bool, ...]:
    """For each axis, whether most of its arithmetic splits the batch."""

    def balance(axis: int) -> float:
        samples = estimate.workload.factors.samples.cuts
        return sum(
            node.rule.flops * (1 if sharded.choice[axis] in samples[node] else -1)
            for node, sharded in estimate.assignment.nodes.items()
            if isinstance(sharded.choice[axis], Cut)
        )

    roles = enumerate(estimate.candidate.roles)
    return tuple(role in BATCH_ROLES if role else balance(axis) >= 0 for axis, role in roles)


def decisions_of(estimate: Estimate) -> Decisions:
    assignment = estimate.assignment
    return Decisions(
        estimate.workload.graph.digest,
        estimate.candidate,
        splits_batch(estimate),
        tuple(sharded.choice for sharded in assignment.nodes.values()),
        tuple((at.stored.states, at.read.states) for at in assignment.inputs.values()),
        estimate.arrangement,
    )


class Standings(NamedTuple):
    """The best on each mesh, from the winner down; and others' sketched bytes or seconds."""

    estimates: list[Estimate]
    too_full: dict[Grid, float]
    too_slow: dict[Grid, float]
    lower_bound: float


def final_plan(standings: Standings) -> Plan:
    best, *others = standings.estimates
    plan = describe(best)
    # A mesh with a free axis cannot be pinned, so it is of interest only if it wins.
    others = [other for other in others if None not in other.candidate.roles]
    kinds = {(o.candidate.roles, o.candidate.places > 1): o for o in reversed(others)}
    shown = [o for at, o in enumerate(others) if at < _CLOSEST or o in kinds.values()]
    alternatives = [describe(other) for other in shown]
    return dataclasses.replace(
        plan,
        lower_bound=min(standings.lower_bound, best.seconds),
        alternatives=tuple(dataclasses.replace(p, lost=_why_lost(p, plan)) for p in alternatives),
        rejected=_rejections(standings),
        timeline=history.timeline(best),
        memory_over_time=history.memory_over_time(best),
    )


def _why_lost(other: Plan, winner: Plan) -> str:
    extra = {use: seconds - winner.time.get(use, 0) for use, seconds in other.time.items()}
    slower = (other.step_seconds or 0) / (winner.step_seconds or 1) - 1
    if slower < 0.0005:
        return "too little gain over a simpler plan" if slower < 0 else "as fast"
    use = max(extra, key=extra.__getitem__)
    how = f"{slower:.1%} slower" if slower < 1 else f"{1 + slower:.1f} times as slow"
    return f"{how}: {seconds_text(extra[use])} more for {use}"


def _rejections(standings: Standings) -> tuple[Rejection, ...]:
    """Meshes far too slow, and the simplest that do not fit whatever is sharded or recomputed."""

    def degrees(grid: Grid) -> str:
        pipeline = f", pp={grid.places}" * (grid.places > 1)
        return f"dp={grid.dp}, tp={grid.ranks // grid.dp}{pipeline}"

    best, sizes = standings.estimates[0], standings.too_full
    full = [g for g, size in sizes.items() if g.is_plain and size > best.workload.limit_bytes]
    reasons = {
        grid: f"about {seconds / best.seconds:.0f} times as slow"
        for grid, seconds in standings.too_slow.items()
    }
    for grid in sorted(full, key=lambda grid: -grid.dp)[:_REJECTIONS]:
        reasons[grid] = f"does not fit: it needs about {bytes_text(sizes[grid])}"
    return tuple(Rejection(degrees(grid), reason) for grid, reason in reasons.items())


def describe(estimate: Estimate) -> Plan:
    workload, assignment, arrangement = estimate.workload, estimate.assignment, estimate.arrangement
    graph, mesh, decisions = workload.graph, assignment.mesh, decisions_of(estimate)
    parameters = [v for v, tensor in graph.state.items() if isinstance(tensor, torch.nn.Parameter)]
    text = functools.cache(repr)
    rows = collections.Counter(
        (workload.repeats.pattern(value.name), *map(text, assignment.inputs[value][::-1]))
        for value in sorted(parameters, key=lambda value: len(value.shape) < 2)
    )
    ledgers = (_ledger(estimate, place) for place in range(arrangement.places))
    seconds, cluster = estimate.seconds, workload.costs.cluster
    # Texts come as whole numbers, with a row for each sample.
    texts = (v for v in graph.batch if len(v.shape) == 2 and v.dtype in (torch.int32, torch.int64))
    tokens = max((math.prod(value.shape) for value in texts), default=None)
    at_peak = sum(workload.costs.at_peak(node.rule) for node in graph.nodes if node.rule.flops)
    return Plan(
        **decisions.settings,
        recomputed_blocks=(len(arrangement.recomputed), len(estimate.chain.blocks)),
        precision=workload.strategy.precision,
        mesh=dict(zip(mesh.dim_names, mesh.shape, strict=True)),
        cluster=cluster,
        step_seconds=seconds,
        peak_bytes=int(estimate.fullest.peak.sum()),
        limit_bytes=workload.limit_bytes,
        samples_per_second=workload.samples / seconds if seconds else None,
        tokens_per_second=tokens / seconds if tokens and seconds else None,
        utilization=at_peak / cluster.ranks / seconds if seconds else None,
        gap=estimate.solved.gap if estimate.solved else None,
        time=_by_use(estimate),
        memory=_by_kind(estimate),
        parameters=tuple(ParameterRow(name, n, *layouts) for (name, *layouts), n in rows.items()),
        stages=_stages(estimate) if arrangement.starts else (),
        ledger=max(
            ledgers, key=lambda ledger: sum(n * m[0].received_bytes for m, n in ledger.items())
        ),
        gathered=dict(
            collections.Counter(n.call.name for n in graph.nodes if isinstance(n.rule, Whole))
        ),
        outline=workload.outline,
        decisions=decisions,
        homes=tuple(tuple(estimate.script.homes.get(value, ())) for value in graph.inputs),
    )


def _by_use(estimate: Estimate) -> dict[str, float]:
    """The mean over the places."""
    places = [estimate.timing.uses(place) for place in range(estimate.arrangement.places)]
    uses = {use: sum(own[use] for own in places) / len(places) for use in USES}
    uses[UPDATE] = estimate.update_seconds
    return {use: seconds for use, seconds in uses.items() if seconds > 1e-9 * estimate.seconds}


def _by_kind(estimate: Estimate) -> dict[str, int]:
    sizes = zip(names.KINDS, estimate.fullest.peak, strict=True)
    return {kind: int(size) for kind, size in sizes if size >= 1}


def _stages(estimate: Estimate) -> tuple[StageRow, ...]:
    chain, arrangement = estimate.chain, estimate.arrangement
    rows, ranks = [], estimate.assignment.mesh.size()
    for stage, (start, stop) in enumerate(
        itertools.pairwise([0, *arrangement.starts, chain.length])
    ):
        nodes = chain.forward[start:stop]
        scopes = [n.scope for n in nodes if n.scope and n not in chain.division.floating] or [""]
        place = stage % arrangement.places
        peak = int(estimate.memory[place].peak.sum())
        rows.append(StageRow(place * ranks, (place + 1) * ranks - 1, scopes[0], scopes[-1], peak))
    return tuple(rows)


def _ledger(estimate: Estimate, place: int) -> Ledger:
    script, ledger = estimate.script, Ledger()
    runs = collections.Counter(
        (action.link or Piece(action.kind, action.stage), estimate.parts[action.micro_batch])
        for action in estimate.lists[place]
        if action.link is None or action.kind == RECEIVE
    )
    runs.update((Piece(phase, place), estimate.parts[0]) for phase in (BEFORE, AFTER))
    for (work, part), count in runs.items():
        if isinstance(work, Piece):
            items = [item for each in script.pieces[work] for item in _items(each, part)]
        else:
            arriving = [target for _, target in script.links[work]]
            items = list(message_of(arriving, work.source_phase, map(part.bytes, arriving)))
        for item in items:
            ledger[item,] += count
    return ledger


def _items(instruction: Instruction, part: Part) -> list[Item]:
    if instruction.kind == "receive":
        return [Item(instruction.labels[0], "send", "pp", part.bytes(instruction.outputs[0]))]
    if instruction.kind not in ("convert", "start"):
        return []
    changes = zip(instruction.inputs, instruction.outputs, instruction.labels, strict=True)
    return [
        Item(label, step.kind, step.axis_names, round(step.received * source.value.dtype.itemsize))
        for source, target, label in changes
        for step in route(part.of(source), part.of(target))
        if step.kind != "local" and step.source.mesh.size(step.axes) > 1
    ]


def too_large(smallest: Estimate) -> str:
    workload, plan = smallest.workload, describe(smallest)
    strategy, sizes = workload.strategy, plan.memory
    limit = bytes_text(workload.limit_bytes)
    what = (
        f"memory_limit, {limit}" if strategy.limit_bytes else f"the {limit} that a device can use"
    )
    listed = ", ".join(f"{kind} {bytes_text(size)}" for kind, size in sizes.items())
    needed = math.ceil(smallest.needed_bytes)
    advice = [f"a memory_limit of {needed:,} bytes, which leaves kernels their working space"]
    choices = "dp", "tp", "pp", "sharding", "micro_batches", "schedule", "recompute"
    if pins := [name for name in choices if getattr(strategy, name) is not None]:
        advice.append(f"leaving {', '.join(pins)} to the planner")
    advice.append("more ranks")
    if sizes.get(names.ACTIVATIONS, 0) > (plan.peak_bytes or 0) / 4:
        advice += ["shorter or fewer samples", *["precision='bf16'"] * (not strategy.precision)]
    if sizes.get(names.STATE, 0) > (plan.peak_bytes or 0) / 4:
        advice.append("freezing layers, or an optimizer with less state")
    return (
        f"No plan fits {what}. The smallest peak is {bytes_text(plan.peak_bytes or 0)}, with "
        f"{plan.summary}: {listed}.\nWhat would help: {'; '.join(advice)}."
    )
