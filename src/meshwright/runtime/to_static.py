"""The one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from meshwright.checkpoint.initialising import Initialiser
from meshwright.checkpoint.pretrained import Place, materialise
from meshwright.comm import job
from meshwright.data.loader import DistLoader
from meshwright.errors import ArgumentError, ModelError, StrategyError
from meshwright.graph.capture import named_tensors
from meshwright.parallel.eager_model import EagerModel
from meshwright.parallel.replicas import Replicas, check_materialised
from meshwright.planner.strategy import Strategy
from meshwright.runtime.dist_model import DistModel, model_state


def to_static(
    module: torch.nn.Module,
    loader: Iterable[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Optimizer | None = None,
    strategy: Strategy | None = None,
    *,
    weights: Place | None = None,
    init_fn: Initialiser | None = None,
    batch_dims: Any = None,
) -> tuple[DistModel, DistLoader | None]:
    """Capture a model's step, plan it for the job's ranks, and return it with its loader.

    The loader's batch size is the global one. Without a loader, planning waits for the first step.
    A module on the meta device gets its values shard by shard: from `weights`, a folder or a name
    on the Hugging Face hub, and otherwise from its initialisers and `init_fn(submodule)`.

    >>> module = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    >>> batches = [(torch.ones(8, 4), torch.zeros(8, 1))] * 3
    >>> model, loader = to_static(module, batches, torch.nn.MSELoss(), optimizer)
    >>> losses = [model(batch) for batch in loader]
    >>> bool(losses[-1] < losses[0])
    True
    """
    own, replicas = job.current(), Replicas()
    with own.transport.together():
        strategy = Strategy() if strategy is None else strategy
        call = "to_static(module, loader, loss, optimizer, strategy)"
        check_arguments(module, loss, optimizer, strategy, call)
        strategy = strategy.settled(own.size)
        strategy.degrees(own.size)
        strategies = own.transport.gather_objects(strategy, "to_static")
        if len(set(strategies)) > 1:
            raise StrategyError(
                f"The ranks have different strategies: {strategies}.\nGive all the same."
            )
        materialise(module, weights, init_fn, optimizer)
        if isinstance(loss, torch.nn.Module):
            materialise(loss, None, init_fn, optimizer)
        for name, tensor in named_tensors(module, loss).items():
            check_materialised(name, tensor)
        for part in module, loss:
            if isinstance(part, torch.nn.Module) and own.device.type != "cpu":
                part.to(own.device)
        replicas.adopt(model_state(module, loss, optimizer))
        own.transport.barrier("to_static")
    batches = loader if loader is None or isinstance(loader, DistLoader) else DistLoader(loader)
    return DistModel(module, loss, optimizer, strategy, batch_dims, batches, replicas), batches


def check_arguments(
    module: object, loss: object, optimizer: object, strategy: object, call: str
) -> None:
    expectations = [
        ("module", module, isinstance(module, torch.nn.Module), "a torch.nn.Module"),
        ("loss", loss, loss is None or callable(loss), "a function of (outputs, label)"),
        (
            "optimizer",
            optimizer,
            isinstance(optimizer, Optimizer | None),
            "a torch.optim.Optimizer",
        ),
        ("strategy", strategy, isinstance(strategy, Strategy), "a mw.Strategy"),
    ]
    for name, value, fits, expected in expectations:
        if not fits or (name == "loss" and isinstance(value, type)):
            raise ArgumentError(
                f"{name} must be {expected}, but is of type {type(value).__name__}.\n"
                f"The call is {call}; pass by name what follows a gap."
            )
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | EagerModel):
        raise ModelError(f"The module is a {type(module).__name__}.\nPass one that is not wrapped.")
    if isinstance(optimizer, Optimizer):
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ModelError(
                f"{type(optimizer).__name__} runs the model several times in one step.\n"
                "Use an optimizer that needs no closure."
            )
