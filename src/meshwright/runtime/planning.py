"""Planning within a job: rank 0 searches, and all ranks place their parameters and lower."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from meshwright.comm import job
from meshwright.graph.capture import Captured
from meshwright.graph.graph import Graph, Value
from meshwright.graph.task import Batch, Task
from meshwright.kernels import products
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.state import Residences
from meshwright.planner.assignment import Assignment
from meshwright.planner.cluster import Cluster
from meshwright.planner.costs import Costs, Residence
from meshwright.planner.plan import Plan
from meshwright.planner.search import annotated, candidates, mesh_for, search
from meshwright.planner.space import Candidate, shard_further
from meshwright.planner.strategy import Strategy
from meshwright.runtime.eager import EagerStep
from meshwright.runtime.program import Outcome, Program
from meshwright.tensor.dist_tensor import stored_layout, user_layouts


class Planning:
    """The first plan places the parameters, and later ones keep them where they are.

    One exception: a plan for training replaces one that was made before any training.
    """

    def __init__(
        self,
        strategy: Strategy,
        parameters: Callable[[], Sequence[Tensor]],
        state_copies: int,
        names: dict[int, str],
    ) -> None:
        self._names = names
        self.strategy, self._parameters, self._state_copies = strategy, parameters, state_copies
        self._candidates = candidates(strategy, job.world_size())
        self.plan: Plan | None = None
        self.placement = Residences([], use_windows=False)
        self.candidate = self._candidates[0]
        self._eager = EagerStep(self.candidate.mesh, [True], self.placement)
        self._made_for: str | None = None

    @functools.cached_property
    def _costs(self) -> Costs:
        return Costs(Cluster.measure())

    def forget_if_disturbed(self) -> bool:
        """Start again if something else has moved the parameters, and say so."""
        if self.placement.is_intact():
            return False
        self.placement, self._made_for = Residences([], use_windows=False), None
        return True

    def _would_move(self, mode: str, graph: Graph | None = None) -> bool:
        elsewhere = graph and any(at.mesh != self.candidate.mesh for at in graph.annotations)
        return (
            bool(elsewhere)
            or self._made_for is None
            or (mode == "train" and self._made_for != "train")
        )

    def compile(self, captured: Captured, mode: str) -> Program:
        graph, own = captured.graph, job.current()
        moves = self._would_move(mode, graph)
        layouts = graph.annotations
        options = [annotated(self.strategy, layouts)] if layouts else self._candidates
        options = options if moves else [self.candidate]
        movable = {id(parameter) for parameter in self._movable()} if moves else set()
        fixed: dict[Value, Residence] = {
            value: self._residence(tensor, options[0].mesh)
            for value, tensor in graph.state.items()
            if id(tensor) not in movable
        }
        costs, decided = self._costs, None
        if own.rank == 0:
            found = search(graph, costs, options, fixed, self._state_copies)
            decided = found.assignment.decisions, found.candidate, found.plan, found.splits_batch
        decisions, candidate, plan, splits_batch = own.transport.gather_objects(decided, "plan")[0]  # type: ignore[misc]
        assignment = Assignment(graph, *decisions)
        if moves:
            planned = {
                id(tensor): assignment.inputs[value] for value, tensor in graph.state.items()
            }
            self._place(candidate, splits_batch, planned, use_windows=True)
            self.plan, self._made_for = plan, mode
        return Program(captured, assignment, plan, costs)

    def plan_eagerly(self, reason: str, mode: str | None) -> None:
        """Split the batch over all ranks. With no mode, it stands only until the next capture."""
        if not self._would_move(mode or ""):
            return
        ranks, sharding = job.world_size(), self.strategy.sharding or 0
        layouts = user_layouts(self._parameters())
        meshes = list(dict.fromkeys(layout.mesh for layout in layouts))
        is_regular = [mesh.size() for mesh in meshes] in ([], [ranks])
        mesh = meshes[0] if meshes and is_regular else mesh_for(ranks, 1)
        # The user's layouts say which axes hold the weights; the batch takes the others.
        taken = {axis for layout in layouts for axis in layout.splits}
        splits_batch = [is_regular and axis not in taken for axis in range(mesh.ndim)]
        self._place(
            Candidate(mesh, (None,) * mesh.ndim, sharding), splits_batch, {}, use_windows=False
        )
        if not is_regular:
            self._eager = EagerStep(mesh, splits_batch, self.placement, meshes)
        dp = mesh.size(axis for axis in range(mesh.ndim) if splits_batch[axis])
        self.plan = Plan(dp=dp, tp=mesh.size() // dp, sharding=sharding, eager_reason=reason)
        self._made_for = mode
        products.tune_typical()

    def eager_step(self, task: Task, batch: Batch, parameters: Sequence[Tensor]) -> Outcome:
        return self._eager(task, batch, parameters)

    def _movable(self) -> list[Tensor]:
        """Parameters that share memory with another stay as they are, and so keep sharing it."""
        parameters = [p for p in self._parameters() if not user_layouts([p])]
        owners = collections.Counter(p.data_ptr() for p in parameters if stored_layout(p) is None)
        return [p for p in parameters if stored_layout(p) or owners[p.data_ptr()] == 1]

    def _residence(self, tensor: Tensor, mesh: ProcessMesh) -> Residence:
        layout = stored_layout(tensor) or Layout(mesh, tensor.shape)
        return self.placement.residence(tensor) or Residence(layout, layout)

    def _place(
        self,
        candidate: Candidate,
        splits_batch: Sequence[bool],
        planned: dict[int, Residence],
        use_windows: bool,
    ) -> None:
        """Parameters that are not `planned` are replicated, or sharded if a pin asks for that."""
        axes = [axis for axis, splits in enumerate(splits_batch) if splits and candidate.sharding]
        residences = []
        for parameter in self._movable():
            whole = Layout(candidate.mesh, parameter.shape)
            wanted = candidate.mesh.size() > 1 and (
                parameter.requires_grad or candidate.sharding == 3
            )
            default = Residence(shard_further(whole, axes if wanted else []), whole)
            residences.append((parameter, planned.get(id(parameter), default)))
        self.candidate, self.placement = candidate, Residences(residences, use_windows, self._names)
        self._eager = EagerStep(candidate.mesh, splits_batch, self.placement)
