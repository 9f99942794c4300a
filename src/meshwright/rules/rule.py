"""What a rule is, and the table that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from meshwright.internals import Operator, OperatorFamily
from meshwright.layout.layout import Layout, Shape
from meshwright.rules.call import Call, Local, Operand

aten: Any = torch.ops.aten

# A dimension is a label, or a product of labels and of whole factors. None stays whole.
Dimension = str | tuple[str | int, ...] | None
Dimensions = str | Sequence[Dimension]


class Site(NamedTuple):
    """Where a label sits in one tensor: in dimension `dim`, after factors of size `outer`."""

    dim: int
    outer: int


class Block(Protocol):
    """The part of a call that one rank runs."""

    def size(self, label: str) -> int: ...
    def start(self, label: str) -> int: ...
    def is_split(self, label: str) -> bool: ...
    def input_shape(self, operand: Operand) -> Shape: ...
    def output_shape(self, index: int = 0) -> Shape: ...


class Rule:
    """How one call may be split.

    inputs: the dimensions of each tensor argument, by name, such as `"m k"`; `_` stays whole.
        They align from the right and broadcast. An argument that is left out stays whole.
    outputs: the dimensions of each result.
    reduced: labels that may be split although a result lacks them; it is then partial.
    reduction: the operation that such a partial owes. It is stated, never inferred.
    averaged: labels that the kernel divides by. A rank's result is scaled by its share of them.
    linear: groups of arguments that may be partial sums together, giving partial results.
    addends: arguments that are added once after the reduction, such as a bias.
    ranges: labels of which a rank must hold one unbroken range.
    spare: results that do not depend on the labels that they lack.
    sizes: the sizes of labels that are never a dimension by themselves.
    local: builds a rank's call, where it differs from the global one.
    flops: for products, whose time is not that of moving their bytes.
    pin: a layout that the user has fixed for the operand and the result.
    """

    def __init__(
        self,
        call: Call,
        inputs: Mapping[str, Dimensions] | Sequence[Dimensions],
        outputs: Sequence[Dimensions],
        *,
        reduced: Iterable[str] = (),
        reduction: str = "sum",
        averaged: Iterable[str] = (),
        linear: Iterable[str] = (),
        addends: str = "",
        ranges: Iterable[str] = (),
        spare: Sequence[int] = (),
        sizes: Mapping[str, int] | None = None,
        local: Callable[[Block], Local] | None = None,
        flops: float = 0,
        pin: Layout | None = None,
    ) -> None:
        self.call, self.reduction, self.local, self.flops = call, reduction, local, flops
        self.reduced, self.averaged, self.ranges = set(reduced), list(averaged), set(ranges)
        self.spare, self.pin = spare, pin
        self.addends = [
            operand.index for name in addends.split() for operand in call.operands(name)
        ]
        self.linear = [group for names in linear if (group := _linear_group(call, names.split()))]
        if isinstance(inputs, Mapping):
            given = {o.index: dims for name, dims in inputs.items() for o in call.operands(name)}
            inputs = [given.get(operand.index, ()) for operand in call.inputs]
        tensors = [*call.inputs, *call.outputs]
        written = [*inputs, *outputs, *[()] * (len(call.outputs) - len(outputs))]
        aligned = [_align(dims, tensor) for dims, tensor in zip(written, tensors, strict=True)]
        self.sizes = {**_sizes(aligned, tensors), **(sizes or {})}
        sites = [self._sites(dims, tensor) for dims, tensor in zip(aligned, tensors, strict=True)]
        self.inputs, self.outputs = sites[: len(call.inputs)], sites[len(call.inputs) :]
        used = dict.fromkeys(label for tensor in sites for label in tensor)
        self.labels = [label for label in used if label in self.reduced or self._survives(label)]

    def _survives(self, label: str) -> bool:
        return all(
            label in sites or output is None or output.index in self.spare
            for sites, output in zip(self.outputs, self.call.outputs, strict=True)
        )

    def _sites(self, dims: Sequence[Dimension], tensor: Operand | None) -> dict[str, Site]:
        sites = {}
        for dim, entry in enumerate(dims):
            parts = (entry,) if isinstance(entry, str) else entry or ()
            sizes = [self.sizes[part] if isinstance(part, str) else part for part in parts]
            # Broadcasting goes by global sizes: a dimension of another size is not this label.
            if (
                tensor is not None
                and math.prod(sizes) == tensor.shape[dim]
                and (len(parts) == 1 or all(sizes))
            ):
                for position, part in enumerate(parts):
                    if isinstance(part, str):
                        sites[part] = Site(dim, math.prod(sizes[:position]))
        return sites


def _align(dims: Dimensions, tensor: Operand | None) -> Sequence[Dimension]:
    if tensor is None or not tensor.ndim:
        return []
    if isinstance(dims, str):
        dims = [None if word == "_" else word for word in dims.split()]
    return [*[None] * tensor.ndim, *dims][-tensor.ndim :]


def _sizes(
    aligned: Sequence[Sequence[Dimension]], tensors: Sequence[Operand | None]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for dims, tensor in zip(aligned, tensors, strict=True):
        for entry, size in zip(dims, tensor.shape if tensor else (), strict=True):
            if isinstance(entry, str) and sizes.get(entry, 1) == 1:
                sizes[entry] = size
    return sizes


def _linear_group(call: Call, names: Sequence[str]) -> tuple[int, ...]:
    """The inputs that may be partial together; none, if a number or a cast would spoil the sum."""
    if any(isinstance(call.get(name), int | float | complex) and call[name] for name in names):
        return ()
    operands = [operand for name in names for operand in call.operands(name)]
    exact = all(
        _adds_alike(operand.dtype, output.dtype)
        for operand in operands
        for output in call.outputs
        if output is not None
    )
    return tuple(operand.index for operand in operands) if exact else ()


def _adds_alike(given: torch.dtype, result: torch.dtype) -> bool:
    if given.is_floating_point and result.is_floating_point:
        return given == result or result.itemsize > given.itemsize
    return given == result != torch.bool


def numbered(count: int, prefix: str = "d") -> list[str]:
    """Labels for `count` dimensions."""
    return [f"{prefix}{index}" for index in range(count)]


def wrap(dims: int | Iterable[int], ndim: int) -> list[int]:
    """Dimension numbers without negative ones."""
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def except_along(call: Call, whole: int | Iterable[int], **options: Any) -> Rule:
    """All tensors have the same dimensions, and any may be split but those in `whole`."""
    ndim = call.output.ndim
    fixed = wrap(whole, ndim)
    dims = [None if dim in fixed else label for dim, label in enumerate(numbered(ndim))]
    return Rule(call, [dims] * len(call.inputs), [dims] * len(call.outputs), **options)


def shaped(call: Call, name: str = "size", output: int = 0) -> Callable[[Block], Local]:
    """For an operator whose argument `name` holds the shape of a result."""
    return lambda block: call.local(**{name: list(block.output_shape(output))})


Builder = Callable[[Call], Rule | None]
_BUILDERS: dict[Operator | OperatorFamily, Builder] = {}
_TAGGED: dict[torch.Tag, Builder] = {}


def rule(*keys: str | Operator | OperatorFamily | torch.Tag) -> Callable[[Builder], Builder]:
    """Register a builder for operators, given by their ATen names or by a tag.

    The builder returns None for a call that it cannot split.
    """

    def register(builder: Builder) -> Builder:
        for key in keys:
            if isinstance(key, torch.Tag):
                _TAGGED[key] = builder
            elif isinstance(key, str):
                _BUILDERS.update({getattr(aten, name): builder for name in key.split()})
            else:
                _BUILDERS[key] = builder
        return builder

    return register


def builder_for(operator: Operator) -> Builder | None:
    tagged = next((_TAGGED[tag] for tag in operator.tags if tag in _TAGGED), None)
    return _BUILDERS.get(operator) or _BUILDERS.get(operator.overloadpacket) or tagged
