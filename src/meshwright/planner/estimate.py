"""One way to run a step, worked out in full: its script, its time and its memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import torch

from meshwright.graph.graph import Value
from meshwright.planner.assignment import Assignment
from meshwright.planner.decisions import Arrangement, Candidate, Decisions
from meshwright.planner.scripts import script as names
from meshwright.planner.scripts.memory import Profile, Usage
from meshwright.planner.scripts.scripting import write_script
from meshwright.planner.scripts.timing import Timing
from meshwright.planner.searching.space import Solved
from meshwright.planner.solver.problem import Table
from meshwright.planner.workload import Workload
from meshwright.schedule.simulator import Lists, action_lists

_UNFORESEEN = 1.02  # small tensors within kernels, and copies that odd strides force
_UPDATE_COPIES = 2  # of one parameter, that an optimizer without a fused kernel makes


@dataclass(eq=False, repr=False)
class Estimate:
    workload: Workload
    candidate: Candidate
    assignment: Assignment
    arrangement: Arrangement
    solved: Solved | None = None  # what the assignment came from, if from this process's search

    def __post_init__(self) -> None:
        workload, assignment, arrangement = self.workload, self.assignment, self.arrangement
        self.chain = workload.chain(arrangement.micro_batches > 1)
        self.script = write_script(assignment, self.chain, arrangement, workload)
        sizes = arrangement.sizes(self.chain.division.samples, assignment.mesh)
        self.parts = [workload.part(size) for size in sizes]
        self.lists: Lists = action_lists(
            arrangement.schedule, arrangement.pipeline, tuple(self.script.links)
        )

    @classmethod
    def of(cls, workload: Workload, decisions: Decisions) -> Estimate:
        assignment = decisions.assignment(workload.graph)
        return cls(workload, decisions.candidate, assignment, decisions.arrangement)

    def inputs_at(self, place: int) -> list[Value]:
        return [value for value in self.assignment.inputs if place in self._holders[value]]

    @functools.cached_property
    def _holders(self) -> dict[Value, list[int]]:
        return {value: self.script.holders(value) for value in self.assignment.inputs}

    @functools.cached_property
    def timing(self) -> Timing:
        ranks = self.assignment.mesh.size()
        return Timing(self.script, self.workload.costs, ranks, self.lists, self.parts)

    @functools.cached_property
    def update_seconds(self) -> float:
        """All places update at once, when the last has finished."""
        costs, graph, totals = self.workload.costs, self.workload.graph, [0.0] * len(self.lists)
        for value, residence in self.assignment.inputs.items():
            seconds = costs.upkeep(residence, value, graph)
            for place in self._holders[value]:
                totals[place] += seconds
        return max(totals)

    @property
    def seconds(self) -> float:
        return self.timing.end + self.update_seconds

    @functools.cached_property
    def memory(self) -> list[Profile]:
        """For each place."""
        return [self._memory(place) for place in range(self.arrangement.places)]

    @property
    def fullest(self) -> Profile:
        return max(self.memory, key=lambda profile: profile.peak.sum())

    @property
    def needed_bytes(self) -> float:
        """The least `memory_limit` under which it is sure to stay."""
        return _UNFORESEEN * max(profile.ceiling for profile in self.memory)

    @property
    def spare_bytes(self) -> Table:
        """For each place, how far it stays below the limit."""
        ceilings: Table = np.array([profile.ceiling for profile in self.memory])
        return self.workload.limit_bytes - _UNFORESEEN * ceilings

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.workload.limit_bytes

    def usage(self, place: int) -> Usage:
        return Usage(self.script, place, self.workload.costs.cluster)

    def _memory(self, place: int) -> Profile:
        resident = self.resident(place)
        step = self.usage(place).through(self.lists[place], self.parts)
        update = Profile.of({})._replace(ceiling=resident.ceiling - resident.end.sum())
        return resident._replace(ceiling=0).then(step).then(update)

    def resident(self, place: int) -> Profile:
        """What is there between steps. Its ceiling has the working space of the update."""
        workload, graph = self.workload, self.workload.graph
        held = dict.fromkeys(names.KINDS, 0.0) | {names.PARAMETERS: workload.idle_bytes}
        largest = 0
        for value in self.inputs_at(place):
            stored, read = self.assignment.inputs[value]
            tensor = graph.state.get(value)
            if tensor is None:
                held[names.ACTIVATIONS] += read.largest * value.dtype.itemsize
                continue
            size = stored.largest * value.dtype.itemsize
            held[names.PARAMETERS] += size
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                held[names.STATE] += workload.state_copies * size
                largest = max(largest, size * workload.trains)
        return Profile.of(held).then(Profile.of({})._replace(ceiling=_UPDATE_COPIES * largest))
