"""Tracing a model's own reentrant activation checkpointing.

That kind runs a backward of its own, which a trace cannot follow. The other kind computes the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint, set_checkpoint_early_stop

from meshwright.structure import map_arguments


def traceable_checkpoints() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(CheckpointFunction, "apply", _apply)


def _apply(function: Callable[..., Any], preserves_draws: bool, *args: Any) -> Any:
    # Gradients flow only where autograd sees a tensor, in the arguments and in the results.
    if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        with torch.no_grad():
            return function(*args)
    with set_checkpoint_early_stop(False):
        result = checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserves_draws
        )

    def seen(item: Any) -> Any:
        return item if isinstance(item, Tensor) else map_arguments(item, Tensor, Tensor.detach)

    return tuple(map(seen, result)) if isinstance(result, tuple) else seen(result)
