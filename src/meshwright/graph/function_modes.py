"""Calls that go wrong above the dispatcher when a tensor is fake or distributed."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshwright.graph.cross_entropy import cross_entropy
from meshwright.graph.recorder import Recorder
from meshwright.internals import outside_modes
from meshwright.rules.rule import aten

# Whether a model calls these, or what they give, depends on the device.
_MOVES = {"__get__", "to", "contiguous"}


class Checked(TorchFunctionMode):
    """Restores checks that PyTorch skips.

    Being a mode, it also keeps `nn.Transformer` off its path through nested tensors.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.call(function, args, kwargs or {})
        if function is torch.nn.functional.one_hot:
            # PyTorch checks this for plain tensors alone.
            aten._assert_async.msg(result.any(-1).all(), "one_hot got a class that is out of range")
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


def _assigned(function: Any) -> str | None:
    """The name of the attribute, if `function` sets one."""
    return function.__self__.__name__ if getattr(function, "__name__", "") == "__set__" else None


class Tracing(Checked):
    """Catches what would be frozen into the graph, or lost from it, without a word."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "__array__", "__repr__", "__format__"):
            data = self._recorder.constant(args[0])
            with outside_modes():
                return function(data, *args[1:], **kwargs)
        if name in ("register_hook", "retain_grad", "backward"):
            self._recorder.refuse(f"it calls {name}")
        if _assigned(function) in ("data", "grad"):
            self._recorder.refuse(f"it assigns to a tensor's .{_assigned(function)}")
        is_loss = function is torch.nn.functional.cross_entropy and len(args) == 2
        result = cross_entropy(*args, **kwargs) if is_loss else None
        result = function(*args, **kwargs) if result is None else result
        if isinstance(result, torch.Tensor) and result.requires_grad and name not in _MOVES:
            self._recorder.builder.graph.calls[self._recorder.scopes[-1], name] += 1
        return result
