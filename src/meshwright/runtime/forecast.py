"""Planning without the cluster."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from meshwright.errors import ArgumentError, CaptureError, ModelError
from meshwright.graph.capture import capture, without_collection
from meshwright.graph.graph import Graph
from meshwright.graph.stand_ins import CPU, AsOnGpu, hollow, standing_in
from meshwright.graph.task import Batch, Mode, Task
from meshwright.layout.layout import Layout
from meshwright.parallel.optimizer import state_copies
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.machine.costs import Costs, Residence
from meshwright.planner.plan import Plan
from meshwright.planner.searching.candidates import annotated, candidates, mesh_for
from meshwright.planner.searching.following import follow
from meshwright.planner.searching.search import search
from meshwright.planner.searching.trials import Progress
from meshwright.planner.strategy import Strategy
from meshwright.planner.workload import Workload
from meshwright.runtime.precision import DTYPES
from meshwright.runtime.to_static import check_arguments
from meshwright.structure import replace
from meshwright.tensor.dist_tensor import user_layouts

MOST_PARAMETERS = 20_000  # tensors


def plan(
    module: torch.nn.Module,
    batch: Any,
    loss: Callable[..., Any] | None = None,
    optimizer: Optimizer | None = None,
    cluster: Cluster | None = None,
    strategy: Strategy | None = None,
    *,
    batch_dims: Any = None,
    progress: Progress = lambda _: None,
) -> Plan:
    """The plan that `to_static` would make on `cluster`; by default, on this job's own ranks.

    It needs no process group, no GPU and no weights. The module and the batch, which is the global
    one, may be on the meta device. `progress` is told what the search is doing.

    >>> with torch.device("meta"):
    ...     module = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)])
    ...     batch = torch.empty(2**20, 1024), torch.empty(2**20, 1024)
    >>> optimizer = torch.optim.AdamW(module.parameters())
    >>> plan(module, batch, torch.nn.MSELoss(), optimizer, Cluster.preset("h100-80gb")).dp
    8
    """
    strategy = Strategy() if strategy is None else strategy
    check_arguments(
        module, loss, optimizer, strategy, "plan(module, batch, loss, optimizer, cluster, strategy)"
    )
    if not isinstance(cluster, Cluster | None):
        raise ArgumentError(
            f"cluster must be a mw.Cluster, but is of type {type(cluster).__name__}.\n"
            "Use Cluster.preset(name, nodes), Cluster.from_file(path) or Cluster.measure()."
        )
    require_few_parameters(
        sum(1 for _ in itertools.islice(module.parameters(), MOST_PARAMETERS + 1))
    )
    with CPU, without_collection():
        cluster = cluster or Cluster.measure()
        strategy = strategy.settled(cluster.ranks)
        options = candidates(strategy, cluster.ranks, cluster.per_node)
        progress("Capturing the model")
        mode: Mode = "train" if optimizer is not None else "eval" if loss is not None else "predict"
        graph, idle_bytes = _capture(module, batch, batch_dims, loss, mode, cluster, strategy)
        layouts = graph.annotations
        if layouts and layouts[0].mesh.size() != cluster.ranks:
            raise ModelError(
                f"The model places tensors on {layouts[0].mesh}, but the cluster has "
                f"{cluster.ranks} devices.\nPlan for a cluster of the mesh's size."
            )
        fixed = {}
        for value, tensor in graph.state.items():
            given = user_layouts([tensor])
            if given or not isinstance(tensor, torch.nn.Parameter):
                layout = given[0] if given else Layout(mesh_for(1, 1), value.shape)
                fixed[value] = Residence(layout, layout)
        copies = state_copies(optimizer)
        workload = Workload(graph, Costs(cluster), strategy, copies, idle_bytes, fixed)
        if isinstance(strategy.plan, Plan):
            return follow(workload, strategy.plan).plan
        return search(
            workload, [annotated(strategy, layouts)] if layouts else options, progress
        ).plan


def require_few_parameters(count: int) -> None:
    if count > MOST_PARAMETERS:
        raise ModelError(
            f"The model has more than {MOST_PARAMETERS:,} parameter tensors, the most that the "
            "planner takes.\nPlan for fewer layers."
        )


def _capture(
    module: torch.nn.Module,
    batch: Any,
    batch_dims: Any,
    loss: Callable[..., Any] | None,
    mode: Mode,
    cluster: Cluster,
    strategy: Strategy,
) -> tuple[Graph, int]:
    """The graph, and the bytes of the parameters that it does not read."""
    dtype = DTYPES.get(strategy.precision or "")
    scale = torch.ones((), dtype=torch.float32) if strategy.precision == "fp16" else None
    task = Task(module, loss, mode, False, dtype, CPU.type, scale)
    example = Batch.of(replace(batch, torch.Tensor, hollow), batch_dims, CPU)
    modules = [
        m for part in (module, loss) if isinstance(part, torch.nn.Module) for m in part.modules()
    ]
    modes = {each: each.training for each in modules}
    try:
        if mode != "train":
            module.eval()
        with (
            standing_in(modules, widens=dtype is not None and mode == "train"),
            AsOnGpu(cluster.device.asynchronous),
        ):
            graph = capture(task, example, CPU).graph
            read = {id(tensor) for tensor in graph.state.values()}
            return graph, sum(
                p.numel() * p.itemsize for p in module.parameters() if id(p) not in read
            )
    except CaptureError as error:
        raise CaptureError(
            f"The model cannot be planned, because it cannot be captured: {error}\nCheck that the "
            "batch fits the model. to_static runs such a model eagerly, with its batch split."
        ) from error.__cause__
    finally:
        for each, was_training in modes.items():
            each.training = was_training
