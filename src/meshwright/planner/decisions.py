"""All that the search decides, as plain data. With the graph, it gives each rank the script."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from meshwright.graph.graph import Graph
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.assignment import Assignment
from meshwright.planner.machine.costs import Residence
from meshwright.planner.scripts.parts import part_sizes
from meshwright.rules.choice import Carry, Choice, Cut, Option
from meshwright.schedule.actions import Pipeline

# "dp": the batch is split. "tp": products with a weight are split. None: either, node by node.
# "replicas": as "dp", but nothing is sharded along it. "cp": each sample is split, and no weight.
Role = Literal["dp", "replicas", "cp", "tp"] | None
BATCH_ROLES = ("dp", "replicas")
States = tuple[AxisState, ...]


class Candidate(NamedTuple):
    """`mesh` holds the ranks at the first of a pipeline's `places`. The others follow them."""

    mesh: ProcessMesh
    roles: tuple[Role, ...]
    sharding: int | None
    places: int = 1


def sample_axis(candidate: Candidate) -> int | None:
    axes = [axis for axis, role in enumerate(candidate.roles) if role in BATCH_ROLES]
    return max(axes, key=candidate.mesh.shape.__getitem__, default=None)


@dataclass(frozen=True)
class Arrangement:
    """How a step is laid out in time. One without a backward has no `schedule`."""

    places: int
    schedule: str | None
    micro_batches: int
    sample_axis: int | None  # of the mesh: the one along which each rank has a share of its own
    sharding: int
    fetch_bytes: int
    starts: tuple[int, ...] = ()  # the positions at which the stages after the first begin
    recompute: str = "none"
    recomputed: tuple[int, ...] = ()  # the blocks to which `recompute` applies

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.places, self.micro_batches, (len(self.starts) + 1) // self.places)

    @property
    def defers_weights(self) -> bool:
        return self.schedule == "zero-bubble"

    def sizes(self, samples: int, mesh: ProcessMesh) -> list[int]:
        """The number of samples in each micro-batch."""
        ranks = 1 if self.sample_axis is None else mesh.shape[self.sample_axis]
        return part_sizes(samples, ranks, self.micro_batches)


@dataclass(frozen=True)
class Decisions:
    graph: int  # its digest
    candidate: Candidate
    splits_batch: tuple[bool, ...]  # for each axis
    choices: tuple[Choice, ...]  # for each node
    inputs: tuple[tuple[States, States], ...]  # how each is stored, and how it is read
    arrangement: Arrangement

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of a `Strategy` that would pin the same."""
        mesh, arrangement = self.candidate.mesh, self.arrangement
        dp = mesh.size(axis for axis, splits in enumerate(self.splits_batch) if splits)
        return {
            "dp": dp,
            "tp": mesh.size() // dp,
            "pp": arrangement.places,
            "sharding": arrangement.sharding,
            "micro_batches": arrangement.micro_batches,
            "schedule": arrangement.schedule,
            "interleave": arrangement.pipeline.interleave,
            "recompute": arrangement.recompute if arrangement.recomputed else "none",
        }

    def assignment(self, graph: Graph) -> Assignment:
        mesh = self.candidate.mesh
        residences = [
            Residence(*(Layout(mesh, value.shape, states) for states in both))
            for value, both in zip(graph.inputs, self.inputs, strict=True)
        ]
        return Assignment(graph, mesh, self.choices, residences)

    def to_json(self) -> dict[str, Any]:
        """Nodes and inputs repeat few choices, so each refers to one in a table."""
        mesh, roles, sharding, _ = self.candidate
        choices = {choice: at for at, choice in enumerate(dict.fromkeys(self.choices))}
        inputs = {both: at for at, both in enumerate(dict.fromkeys(self.inputs))}
        return {
            "graph": f"{self.graph:016x}",
            "mesh": {"ranks": mesh.tolist(), "names": mesh.dim_names},
            "roles": roles,
            "sharding": sharding,
            "splits_batch": self.splits_batch,
            "arrangement": dataclasses.asdict(self.arrangement),
            "choices": list(choices),
            "nodes": [choices[choice] for choice in self.choices],
            "residences": list(inputs),
            "inputs": [inputs[both] for both in self.inputs],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Decisions:
        choices = [tuple(map(_option, choice)) for choice in data["choices"]]
        inputs = [
            (tuple(map(_state, stored)), tuple(map(_state, read)))
            for stored, read in data["residences"]
        ]
        arrangement = Arrangement(**{k: _frozen(v) for k, v in data["arrangement"].items()})
        mesh = ProcessMesh(data["mesh"]["ranks"], data["mesh"]["names"])
        return cls(
            int(data["graph"], 16),
            Candidate(mesh, tuple(data["roles"]), data["sharding"], arrangement.places),
            tuple(data["splits_batch"]),
            tuple(choices[at] for at in data["nodes"]),
            tuple(inputs[at] for at in data["inputs"]),
            arrangement,
        )


def _frozen(item: Any) -> Any:
    return tuple(map(_frozen, item)) if isinstance(item, list | tuple) else item


def _option(item: Any) -> Option:
    return None if item is None else Carry(*item) if len(item) == 1 else Cut(*_frozen(item))


def _state(item: Any) -> AxisState:
    return item if isinstance(item, str | None) else Split(*_frozen(item))
