"""Writes as pure operators: what capture and eager views both need to know about aliasing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.internals import Operator
from meshwright.layout.boxes import contiguous_strides
from meshwright.rules.call import Call, named_arguments
from meshwright.rules.rule import aten
from meshwright.rules.shapes import permutation

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}
_SPLITS = {"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"}
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "view_as_real": torch.view_as_complex,
    "view_as_complex": torch.view_as_real,
    "_conj": torch.conj_physical,
    "_neg_view": torch.neg,
}


@functools.cache
def written(operator: Operator) -> tuple[str, ...]:
    """The names of the arguments that the operator writes to."""
    return tuple(item.name for item in internals.parameters(operator) if item.written)


@functools.cache
def is_view(operator: Operator) -> bool:
    """Whether the results share memory with the first argument, declared or not."""
    name = operator.overloadpacket.__name__
    return bool(operator.is_view) or name in _RESHAPES or name in _SPLITS


@functools.cache
def pure_variant(operator: Operator) -> Operator | None:
    """The operator that returns what `operator` writes: `add` for `add_` and for `add.out`."""
    name = operator.overloadpacket.__name__
    given = internals.parameters(operator)
    expected = [item[:2] for item in given if not (item.written and item.keyword_only)]
    base = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in base, f"{base}_functional":
        family = getattr(aten, candidate, None) if operator.namespace == "aten" else None
        for overload in family.overloads() if family else ():
            pure: Operator = getattr(family, overload)
            same = [item[:2] for item in internals.parameters(pure)] == expected
            results = len(internals.return_types(pure))
            if (
                same
                and not written(pure)
                and results == len(written(operator)) == len(internals.return_types(operator))
            ):
                return pure
    return None


def spell_out(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A write's arguments for its pure variant, which may lack the write's defaults."""
    named = named_arguments(operator, args, kwargs)
    positional = [
        named[item.name] for item in internals.parameters(operator) if not item.keyword_only
    ]
    return positional, {
        name: value for name, value in kwargs.items() if name not in written(operator)
    }


def run_pure(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What a call would write."""
    pure, (args, kwargs) = pure_variant(operator), spell_out(operator, args, kwargs)
    assert pure is not None
    return pure(*args, **kwargs)


def write_back(view: Call, index: int, base: Tensor, value: Tensor) -> Tensor | None:
    """What `base` becomes when result `index` of a view of it is given `value`.

    None if the view has no inverse.
    """
    name = view.name
    if name in _RESHAPES and value.dtype == base.dtype:
        return value.reshape(base.shape)
    if name in ("t", "transpose", "permute"):
        order = permutation(view)
        return value.permute([order.index(dim) for dim in range(len(order))])
    if name in ("slice", "select", "diagonal"):
        scatter: Callable[..., Tensor] = getattr(aten, f"{name}_scatter")
        return scatter(base, value, *view.args[1:], **view.kwargs)
    if name == "unbind":
        return torch.select_scatter(base, value, view["dim"], index)
    if name in _SPLITS:
        dim = view["dim"]
        start = sum(part.shape[dim] for part in view.outputs[:index] if part)
        return torch.slice_scatter(base, value, dim, start, start + value.shape[dim])
    if name == "as_strided" and view.inputs[0].strides == contiguous_strides(base.shape):
        first = view.inputs[0].offset
        skip = 0 if view["storage_offset"] is None else view["storage_offset"] - first
        return torch.as_strided_scatter(base.clone(), value, view["size"], view["stride"], skip)
    if name == "expand" and base.numel() == value.numel():
        return value.reshape(base.shape)
    return _INVERSES[name](value.contiguous()) if name in _INVERSES else None
