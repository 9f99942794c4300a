"""A call of an operator, with descriptions in place of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from meshwright import internals
from meshwright.internals import Operator
from meshwright.layout.layout import Shape
from meshwright.structure import find_arguments, map_arguments


@dataclass(frozen=True)
class Operand:
    """A tensor among a call's inputs or outputs, with its global sizes."""

    index: int
    shape: Shape
    dtype: torch.dtype
    strides: Shape
    offset: int

    @classmethod
    def of(cls, index: int, tensor: torch.Tensor) -> Operand:
        offset = int(tensor.storage_offset())
        return cls(index, tuple(tensor.shape), tensor.dtype, tensor.stride(), offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Local(NamedTuple):
    """What one rank runs for a call. Each `Operand` stands for that input's local tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def through(self, wrapper: Callable[..., Any], *settings: Any) -> Local:
        """The same call, made by `wrapper(*settings, function, *args, **kwargs)`."""
        return Local(wrapper, (*settings, self.function, *self.args), self.kwargs)

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = map_arguments((self.args, self.kwargs), Operand, lambda o: tensors[o.index])
        return self.function(*args, **kwargs)


class Call:
    """An operator with its arguments. `call["dim"]` reads one by its name in the schema."""

    def __init__(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        inputs: list[Operand] = []

        def describe(tensor: torch.Tensor) -> Operand:
            inputs.append(Operand.of(len(inputs), tensor))
            return inputs[-1]

        self.operator = operator
        self.args, self.kwargs = map_arguments((tuple(args), kwargs), torch.Tensor, describe)
        self.inputs = tuple(inputs)
        self.returns_one = not isinstance(result, list | tuple)
        self.outputs = tuple(
            Operand.of(index, item) if isinstance(item, torch.Tensor) else None
            for index, item in enumerate([result] if self.returns_one else result)
        )
        self._arguments = named_arguments(operator, self.args, self.kwargs)

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._arguments.get(name, default)

    @property
    def output(self) -> Operand:
        """The first tensor that the call returns."""
        return next(output for output in self.outputs if output is not None)

    @cached_property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    @cached_property
    def is_random(self) -> bool:
        return is_random(self.operator) and self.get("dropout_p") != 0

    def operands(self, name: str) -> list[Operand]:
        """The tensors in one argument: none, one, or a list of them."""
        return find_arguments(self.get(name), Operand)

    def local(self, **changes: Any) -> Local:
        """The call itself, with some arguments replaced."""
        names = [parameter.name for parameter in internals.parameters(self.operator)]
        args = tuple(changes.pop(name, arg) for name, arg in zip(names, self.args, strict=False))
        return Local(self.operator, args, {**self.kwargs, **changes})


def is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def named_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Every argument of a call by name, defaults included."""
    return {
        parameter.name: args[at]
        if at < len(args)
        else kwargs.get(parameter.name, parameter.default)
        for at, parameter in enumerate(internals.parameters(operator))
    }


def freeze(item: Any, describe: Callable[[torch.Tensor], Hashable]) -> Any:
    """Arguments as a key. `1`, `1.0` and `True` differ, and so do `0.0` and `-0.0`."""
    kind = type(item)
    if kind is int:
        return item
    if isinstance(item, torch.Tensor):
        return describe(item)
    if isinstance(item, list | tuple):
        return tuple([freeze(part, describe) for part in item])
    if kind is dict:
        return tuple([(key, freeze(part, describe)) for key, part in item.items()])
    return (kind, repr(item) if kind is float or kind is complex else item)
