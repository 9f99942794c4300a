"""Planning within a job: rank 0 searches, and all ranks place their parameters and lower."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from meshwright.comm import job
from meshwright.errors import StrategyError
from meshwright.graph.capture import Captured
from meshwright.graph.graph import Graph
from meshwright.graph.task import Batch, Task
from meshwright.kernels import products
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.state import Residences
from meshwright.planner.decisions import Candidate, Decisions
from meshwright.planner.describing import decisions_of, describe
from meshwright.planner.estimate import Estimate
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.machine.costs import Costs, Residence
from meshwright.planner.plan import Plan
from meshwright.planner.searching.candidates import Grid, annotated, candidates, mesh_for
from meshwright.planner.searching.following import follow
from meshwright.planner.searching.search import search
from meshwright.planner.searching.space import shard_further
from meshwright.planner.strategy import Strategy
from meshwright.planner.workload import Workload
from meshwright.runtime.eager import EagerStep
from meshwright.runtime.places import Places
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
        state_copies: float,
        names: dict[int, str],
    ) -> None:
        self._names = names
        self.strategy, self._parameters, self._state_copies = strategy, parameters, state_copies
        self.plan: Plan | None = None
        self.placement = Residences([], use_windows=False)
        self.candidate = Candidate(mesh_for(job.world_size(), 1), ("dp",), 0)
        self.places = Places(self.candidate.mesh, 1)
        self.placed_by: Decisions | None = None
        self._eager = EagerStep(self.candidate.mesh, [True], self.placement)
        self._made_for: str | None = None
        self._homes: dict[int, list[int]] = {}  # the stages that hold each parameter
        self._resumed: Decisions | None = None

    @functools.cached_property
    def _costs(self) -> Costs:
        return Costs(Cluster.measure())

    @property
    def needs_programs(self) -> bool:
        """Whether an eager step would take the memory or the time that the plan saves."""
        plan = self.plan
        if plan is None or plan.eager_reason is not None:
            return False
        gathers = plan.sharding == 3 and not job.current().transport.shares_memory
        is_tight = plan.pp > 1 or plan.micro_batches > 1 or plan.recompute != "none" or gathers
        return is_tight or self.strategy.memory_limit is not None

    def forget_if_disturbed(self) -> bool:
        """Start again if something else has moved the parameters, and say so."""
        if self.placement.is_intact():
            return False
        self._forget()
        return True

    def _forget(self) -> None:
        self.placement, self._made_for = Residences([], use_windows=False), None

    def resume(self, decisions: Decisions) -> None:
        """Go on under the plan of an earlier run, which other timings may have led to."""
        if decisions != self.placed_by:
            self._resumed = decisions
            self._forget()

    def _would_move(self, mode: str, graph: Graph | None = None) -> bool:
        elsewhere = graph and any(at.mesh != self.candidate.mesh for at in graph.annotations)
        return (
            bool(elsewhere)
            or self._made_for is None
            or (mode == "train" and self._made_for != "train")
        )

    def compile(self, captured: Captured, mode: str, accumulates: bool) -> Program:
        """With `accumulates`, gradients of an earlier step are held meanwhile."""
        graph = captured.graph
        moves, layouts = self._would_move(mode, graph), graph.annotations
        cluster = self._costs.cluster
        options: Sequence[Grid | Candidate] = [self.candidate]
        if moves and layouts:
            options = [annotated(self.strategy, layouts)]
        elif moves:
            options = candidates(self.strategy, cluster.ranks, cluster.per_node)
        workload = self._workload(graph, options[0].mesh, moves, accumulates)
        estimate, decisions, plan = self._decide(workload, options, moves)
        if moves:
            self.places = Places(decisions.candidate.mesh, decisions.candidate.places)
            homes, inputs = estimate.script.homes, estimate.assignment.inputs
            self._homes = {
                id(t): homes[value] for value, t in graph.state.items() if value in homes
            }
            planned = {
                id(tensor): (inputs[value], estimate.script.holders(value))
                for value, tensor in graph.state.items()
            }
            self._place(decisions.candidate, decisions.splits_batch, planned, use_windows=True)
            self.plan, self.placed_by, self._made_for = plan, decisions, mode
        return Program(captured, estimate, plan, self.places)

    def _workload(
        self, graph: Graph, mesh: ProcessMesh, moves: bool, accumulates: bool
    ) -> Workload:
        movable = {id(parameter) for parameter in self._movable()} if moves else set()
        fixed = {
            value: self._residence(tensor, mesh)
            for value, tensor in graph.state.items()
            if id(tensor) not in movable
        }
        read = {id(tensor) for tensor in graph.state.values()}
        idle = sum(
            p.itemsize
            * (layout.largest if (layout := stored_layout(p)) and not moves else p.numel())
            for p in self._parameters()
            if id(p) not in read
        )
        workload = Workload(
            graph, self._costs, self.strategy, self._state_copies + accumulates, idle, fixed
        )
        if not moves:
            homes = self._homes
            workload.homes = {v: homes[id(t)] for v, t in graph.state.items() if id(t) in homes}
            workload.stage_count = (
                len(self.placed_by.arrangement.starts) + 1 if self.placed_by else 1
            )
        return workload

    def _decide(
        self, workload: Workload, options: Sequence[Grid | Candidate], moves: bool
    ) -> tuple[Estimate, Decisions, Plan]:
        own, resumed = job.current(), self._resumed
        if moves and resumed is not None and resumed.graph == workload.graph.digest:
            estimate = Estimate.of(workload, resumed)
            return estimate, resumed, describe(estimate)
        found = None
        verdict: tuple[Decisions, Plan] | StrategyError | None = None
        if own.rank == 0:
            try:
                given = self.strategy.plan if moves else None
                found = (
                    follow(workload, given)
                    if isinstance(given, Plan)
                    else search(workload, options)
                )
                verdict = decisions_of(found.estimate), found.plan
            except StrategyError as error:
                verdict = error
        verdict = own.transport.gather_objects(verdict, "plan")[0]
        if isinstance(verdict, StrategyError):
            raise verdict
        assert verdict is not None
        return found.estimate if found else Estimate.of(workload, verdict[0]), *verdict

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
        self.places, self.placed_by, self._homes = Places(mesh, 1), None, {}
        self._place(
            Candidate(mesh, (None,) * mesh.ndim, sharding), splits_batch, {}, use_windows=False
        )
        if not is_regular:
            self._eager = EagerStep(mesh, splits_batch, self.placement, meshes)
        dp = mesh.size(axis for axis in range(mesh.ndim) if splits_batch[axis])
        self.plan = Plan(
            dp=dp,
            tp=mesh.size() // dp,
            sharding=sharding,
            precision=self.strategy.precision,
            eager_reason=reason,
        )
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
        return self.places.lower(self.placement.residence(tensor) or Residence(layout, layout))

    def _place(
        self,
        candidate: Candidate,
        splits_batch: Sequence[bool],
        planned: Mapping[int, tuple[Residence, Sequence[int] | None]],
        use_windows: bool,
    ) -> None:
        """Parameters that are not `planned` are replicated, or sharded if a pin asks for that."""
        axes = [axis for axis, splits in enumerate(splits_batch) if splits and candidate.sharding]
        residences, places = [], self.places
        for parameter in self._movable():
            whole = Layout(candidate.mesh, parameter.shape)
            wanted = candidate.mesh.size() > 1 and (
                parameter.requires_grad or candidate.sharding == 3
            )
            default = Residence(shard_further(whole, axes if wanted else []), whole)
            residence, holders = planned.get(id(parameter), (default, None))
            residences.append(
                (parameter, Residence(*(places.lift(at, holders) for at in residence)))
            )
        self.candidate, self.placement = candidate, Residences(residences, use_windows, self._names)
        splits_batch = [*[False] * (places.count > 1), *splits_batch]
        self._eager = EagerStep(places.everywhere, splits_batch, self.placement)
