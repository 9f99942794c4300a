"""Telling the user about an estimate: as a plan, or as the reason why nothing fits."""

from __future__ import annotations

import collections
import itertools
import math

import torch

from meshwright.comm.ledger import Item, Ledger
from meshwright.layout.route import route
from meshwright.planner import script as names
from meshwright.planner.decisions import Decisions
from meshwright.planner.estimate import Estimate
from meshwright.planner.parts import Part
from meshwright.planner.plan import ParameterRow, Plan, StageRow
from meshwright.planner.script import AFTER, BEFORE, Instruction, Piece, message_of
from meshwright.report.table import bytes_text
from meshwright.rules.choice import Cut, Whole
from meshwright.schedule.actions import RECEIVE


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
    return tuple(role == "dp" if role else balance(axis) >= 0 for axis, role in roles)


def decisions_of(estimate: Estimate) -> Decisions:
    assignment = estimate.assignment
    return Decisions(
        estimate.workload.digest,
        estimate.candidate,
        splits_batch(estimate),
        tuple(sharded.choice for sharded in assignment.nodes.values()),
        tuple((at.stored.states, at.read.states) for at in assignment.inputs.values()),
        estimate.arrangement,
    )


def describe(estimate: Estimate) -> Plan:
    workload, assignment, arrangement = estimate.workload, estimate.assignment, estimate.arrangement
    graph, mesh = workload.graph, assignment.mesh
    dp = mesh.size(axis for axis, splits in enumerate(splits_batch(estimate)) if splits)
    parameters = [v for v, tensor in graph.state.items() if isinstance(tensor, torch.nn.Parameter)]
    rows = collections.Counter(
        (workload.repeats.pattern(value.name), *map(repr, assignment.inputs[value][::-1]))
        for value in sorted(parameters, key=lambda value: len(value.shape) < 2)
    )
    ledgers = (_ledger(estimate, place) for place in range(arrangement.places))
    return Plan(
        dp=dp,
        tp=mesh.size() // dp,
        pp=arrangement.places,
        sharding=arrangement.sharding,
        micro_batches=arrangement.micro_batches,
        schedule=arrangement.schedule,
        interleave=arrangement.pipeline.interleave,
        recompute=arrangement.recompute if arrangement.recomputed else "none",
        recomputed_blocks=(len(arrangement.recomputed), len(estimate.chain.blocks)),
        precision=workload.strategy.precision,
        step_seconds=estimate.seconds,
        peak_bytes=int(estimate.fullest.peak.sum()),
        memory=_by_kind(estimate),
        parameters=tuple(ParameterRow(name, n, *layouts) for (name, *layouts), n in rows.items()),
        stages=_stages(estimate) if arrangement.starts else (),
        ledger=max(
            ledgers, key=lambda ledger: sum(n * m[0].received_bytes for m, n in ledger.items())
        ),
        gathered=dict(
            collections.Counter(n.call.name for n in graph.nodes if isinstance(n.rule, Whole))
        ),
    )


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
