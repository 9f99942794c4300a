"""Updating sharded parameters with the user's own optimizer object."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, SparseAdam

from meshwright import internals
from meshwright.comm import job
from meshwright.layout.layout import Layout
from meshwright.parallel.state import in_layout
from meshwright.rules.bodies import with_strides
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_of, stored_layout
from meshwright.tensor.piece import move
from meshwright.tensor.resharding import mesh_or_all

_PROBE, _USUAL_COPIES = 256, 2


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []


def hyperparameters(optimizer: Optimizer | None) -> list[Any]:
    """The plain values in the parameter groups, on which all ranks must agree."""
    groups = optimizer.param_groups if optimizer else []
    plain = (int, float, tuple)
    return [{k: v for k, v in group.items() if isinstance(v, plain)} for group in groups]


def state_copies(optimizer: Optimizer | None) -> float:
    """How many tensors of a matrix's size the optimizer keeps for it."""
    if optimizer is None:
        return 0
    # A step of the user's own class could do anything, so only PyTorch's are tried.
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(
        optimizer, SparseAdam
    ):
        return _USUAL_COPIES
    groups = dict(zip(map(repr, hyperparameters(optimizer)), optimizer.param_groups, strict=True))
    return max(_state_after_a_step(optimizer, group) for group in groups.values())


def _state_after_a_step(optimizer: Optimizer, group: dict[str, Any]) -> float:
    matrix = torch.ones(_PROBE, _PROBE, dtype=torch.float32, device="cpu", requires_grad=True)
    matrix.grad, probe = torch.ones_like(matrix), object.__new__(type(optimizer))
    settings = {name: value for name, value in group.items() if name != "param_names"}
    plain = {
        "lr": 1e-3,
        "fused": None,
        "foreach": None,
        "capturable": False,
        "differentiable": False,
    }
    Optimizer.__init__(probe, [settings | plain | {"params": [matrix]}], dict(optimizer.defaults))
    with torch.no_grad():
        inspect.unwrap(type(probe).step)(probe)  # without the hooks
    kept = [value for value in probe.state[matrix].values() if isinstance(value, Tensor)]
    return sum(tensor.numel() for tensor in kept if tensor.ndim) / matrix.numel()


def add_gradient(parameter: Tensor, local: Tensor) -> None:
    """Add a gradient that is already in the parameter's layout, and is nobody else's memory."""
    layout = None if local.is_sparse else stored_layout(parameter)  # a sparse one stays whole
    if local.layout == torch.strided:
        held = local_of(parameter)
        # A fused kernel walks the parameter and its gradient with one index.
        local = local.contiguous() if held.is_contiguous() else with_strides(local, held.stride())
    gradient = local if layout is None else from_piece(local, layout)
    earlier = parameter.grad
    parameter.grad = gradient if earlier is None else _sum(earlier, gradient)


def _sum(one: Tensor, other: Tensor) -> Tensor:
    return other + one if one.is_sparse else one + other  # PyTorch wants the dense one first


def global_norm(gradients: Sequence[Tensor]) -> Tensor:
    own = job.current()
    squares = [torch.zeros((), dtype=torch.float64, device=own.device)]
    for gradient in gradients:
        layout = stored_layout(gradient)
        place = (own.rank,) if layout is None else layout.mesh.coordinate(own.rank)
        # What several ranks hold counts once.
        if place is not None and (layout.is_first_replica(place) if layout else own.rank == 0):
            local = gradient.coalesce().values() if gradient.is_sparse else local_of(gradient)
            precise = torch.promote_types(local.dtype, torch.float32)
            squares.append(torch.linalg.vector_norm(local, dtype=precise).double().square())
    terms = Layout(mesh_or_all(None), (), ["sum"])
    norm = move(torch.stack(squares).sum(), terms, terms.replicated()).sqrt()
    return norm if any(g.dtype == torch.float64 for g in gradients) else norm.float()


def clip(gradients: Sequence[Tensor], norm: Tensor, limit: float) -> None:
    """Scale the gradients as `clip_grad_norm_` does."""
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale == 1):
        for gradient in gradients:
            (local_of(gradient) if isinstance(gradient, DistTensor) else gradient).mul_(scale)


@contextlib.contextmanager
def prepared(optimizer: Optimizer) -> Iterator[None]:
    """Within it, `optimizer.step()` runs PyTorch's fused kernel where that gives the same update.

    The optimizer sees distributed tensors with global shapes. Each operator that it calls knows for
    itself whether it can run on the shards, so an unknown optimizer is never assumed elementwise.
    """
    with internals.without_subclass_functions():
        _align_state(optimizer)
        fusing = [group for group in optimizer.param_groups if _can_fuse(optimizer, group)]
    try:
        for group in fusing:
            group["fused"] = True
        yield
    finally:
        for group in fusing:
            group["fused"] = None


def _align_state(optimizer: Optimizer) -> None:
    """State from before the plan, or from `load_state_dict`, moves to its parameter's layout."""
    for parameter in parameters_of(optimizer):
        layout, state = stored_layout(parameter), optimizer.state.get(parameter, {})
        for name, value in state.items():
            is_alike = isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim
            if is_alike and stored_layout(value) is not layout:
                state[name] = in_layout(value, layout)


def _can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if type(optimizer) not in (Adam, AdamW, SGD) or group["fused"] is not None:
        return False
    if group["foreach"] is not None or group["differentiable"] or group.get("capturable"):
        return False
    used: Sequence[Tensor] = [p for p in group["params"] if p.grad is not None]
    states = [optimizer.state.get(parameter, {}) for parameter in used]
    if (
        isinstance(optimizer, SGD)
        and len({state.get("momentum_buffer") is None for state in states}) > 1
    ):
        return False  # the kernel starts all momentum at once, or none
    kept = (value for state in states for value in state.values() if value is not None)
    tensors = [*used, *(parameter.grad for parameter in used), *kept]
    return all(
        isinstance(t, Tensor)
        and t.is_floating_point()
        and not t.is_sparse
        and t.is_contiguous()
        and t.device == used[0].device
        for t in tensors
    )
