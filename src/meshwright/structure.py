"""Take the tensors out of a nested object, and put others in their places."""

from __future__ import annotations

import copy
import enum
import functools
import pickle
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

_OPAQUE = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module)
_ATOMS = (str, int, float, bool, bytes, type(None))


@dataclass(frozen=True)
class Slot:
    """Stands where a tensor was."""

    index: int


def replace(item: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """A copy of `item` with `function` applied to each instance of `kind` within it.

    It looks inside sequences, mappings and plain objects. Parts without a match are not copied.
    """
    return _replace(kind, function, {}, item)


def _replace(
    kind: type | tuple[type, ...],
    function: Callable[[Any], Any],
    done: dict[int, tuple[Any, Any]],
    item: Any,
) -> Any:
    """As a closure it would refer to itself, and keep every tensor until the next collection."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, _ATOMS + _OPAQUE):
        return item
    if id(item) not in done:
        done[id(item)] = (item, item)  # a cycle ends here
        done[id(item)] = (item, _rebuild(item, functools.partial(_replace, kind, function, done)))
    return done[id(item)][1]


def _rebuild(item: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(item, list | tuple):
        parts = [visit(part) for part in item]
        if all(new is old for new, old in zip(parts, item, strict=True)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, Mapping):
        changes = {key: new for key, old in item.items() if (new := visit(old)) is not old}
        if not changes:
            return item
        mapping = copy.copy(item) if isinstance(item, MutableMapping) else dict(item)
        for key, value in changes.items():
            mapping[key] = value
        return mapping
    fields = {name: getattr(item, name, None) for name in getattr(item, "__slots__", ())}
    fields.update(getattr(item, "__dict__", {}))
    changes = {name: new for name, old in fields.items() if (new := visit(old)) is not old}
    result = copy.copy(item) if changes else item
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result


def map_strings(item: Any, function: Callable[[Any], Any]) -> Any:
    """A copy with `function` applied to each list or tuple of strings."""

    def visit(sequence: Any) -> Any:
        is_text = sequence and all(isinstance(part, str | bytes) for part in sequence)
        return (
            function(sequence)
            if is_text
            else _rebuild(sequence, lambda p: map_strings(p, function))
        )

    return replace(item, (list, tuple), visit)


def flatten(item: Any) -> tuple[list[torch.Tensor], Any]:
    """The tensors in `item`, and a template with a `Slot` for each.

    >>> tensors, template = flatten({"x": torch.ones(2), "name": "a"})
    >>> template
    {'x': Slot(index=0), 'name': 'a'}
    """
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> Slot:
        tensors.append(tensor)
        return Slot(len(tensors) - 1)

    return tensors, replace(item, torch.Tensor, take)


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `flatten`."""
    return replace(template, Slot, lambda slot: tensors[slot.index])


def digest(template: Any) -> int:
    """A hash of what a template holds. It is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(_content(template, ())).encode())


def _content(item: Any, enclosing: tuple[int, ...]) -> Any:
    if isinstance(item, (*_ATOMS, Slot, enum.Enum)):
        return item
    if isinstance(item, _OPAQUE) or id(item) in enclosing:
        return getattr(item, "__qualname__", type(item).__name__)
    within = (*enclosing, id(item))
    if isinstance(item, Mapping):
        return [(key, _content(part, within)) for key, part in item.items()]
    if isinstance(item, list | tuple):
        return tuple(_content(part, within) for part in item)
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    if getattr(item, "__dict__", None):
        return type(item).__name__, _content(vars(item), within)
    return xxhash.xxh3_64_intdigest(pickle.dumps(item))


def data_digest(tensors: Sequence[torch.Tensor]) -> int:
    """A hash of the values in plain tensors."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().resolve_conj().contiguous().view(-1)
        state.update(values.as_strided(values.shape, (1,)).view(torch.uint8).numpy().data)
    return state.intdigest()


def is_aliased(tensor: torch.Tensor, among: Iterable[torch.Tensor]) -> bool:
    """Whether more than one of the tensors, `tensor` included, lie in its memory."""
    plain = (torch.Tensor, torch.nn.Parameter)
    if type(tensor) not in plain:
        return False
    others = [other for other in among if type(other) in plain and other.layout == torch.strided]
    return sum(other.untyped_storage() is tensor.untyped_storage() for other in others) > 1


def map_arguments(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`replace` for an operator's arguments and results, which nest in plain containers alone."""
    if isinstance(item, kind):
        return function(item)
    if type(item) is dict:
        return {key: map_arguments(part, kind, function) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [map_arguments(part, kind, function) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return item


def find_arguments(item: Any, kind: type) -> list[Any]:
    """The instances of `kind` among an operator's arguments or results, in order."""
    found: list[Any] = []
    map_arguments(item, kind, found.append)
    return found
