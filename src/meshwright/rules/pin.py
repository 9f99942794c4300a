"""The operator that stands in a captured graph for a user's `reshard`."""

from __future__ import annotations

from typing import Any

import torch

from meshwright.layout.layout import Layout
from meshwright.rules.call import Call, Local
from meshwright.rules.rule import Rule, aten, numbered, rule

_LAYOUTS: dict[str, Layout] = {}

torch.library.define("meshwright::pin", "(Tensor tensor, str layout) -> Tensor")
torch.library.register_fake("meshwright::pin", lambda tensor, _: tensor.new_empty(tensor.shape))
torch.library.register_autograd("meshwright::pin", lambda _, gradient: (gradient, None))
_pin: Any = torch.ops.meshwright.pin.default


def pin(tensor: torch.Tensor, layout: Layout) -> Any:
    """While tracing: the same value, which the plan must hold in `layout`."""
    name = f"{layout} on {layout.mesh!r}"
    _LAYOUTS[name] = layout
    return _pin(tensor, name)


@rule(_pin)
def pinned(call: Call) -> Rule:
    labels = numbered(call.output.ndim)
    same = Local(aten.alias.default, (call["tensor"],), {})
    return Rule(call, [labels], [labels], local=lambda _: same, pin=_LAYOUTS[call["layout"]])
