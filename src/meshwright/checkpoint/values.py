"""Python values as JSON. What JSON lacks is an object with one key that starts with `$`."""

from __future__ import annotations

import argparse
import base64
import collections
import datetime
import decimal
import fractions
import math
import pathlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.checkpoint.manifest import dtype_named
from meshwright.errors import ArgumentError

DEPTH_LIMIT = 64


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(bytearray(data), np.dtype(dtype)).reshape(shape)


def _array_parts(array: Any) -> list[Any]:
    if array.dtype.kind in "OV":
        raise TypeError
    return [array.dtype.str, list(array.shape), array.tobytes()]


def _sparse(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def _one(function: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    return lambda item: [function(item)]


def _pairs(mapping: Mapping[Any, Any]) -> list[Any]:
    return [list(pair) for pair in mapping.items()]


def _sorted(items: Any) -> list[Any]:
    return sorted(items, key=repr)  # alike on all ranks


# By tag: the type, how to take a value apart, and how to make it from those parts.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]] = {
    "$scalar": (np.generic, _one(np.asarray), lambda array: array[()]),
    "$array": (np.ndarray, _array_parts, _array),
    "$int": (int, _one(hex), lambda text: int(text, 16)),
    "$float": (float, _one(float.hex), float.fromhex),
    "$complex": (complex, lambda z: [z.real, z.imag], complex),
    "$bytes": (bytes | bytearray, _one(lambda b: base64.b64encode(b).decode()), base64.b64decode),
    "$size": (torch.Size, list, lambda *sizes: torch.Size(sizes)),
    "$tuple": (tuple, list, lambda *items: items),
    "$set": (set, _sorted, lambda *items: set(items)),
    "$frozenset": (frozenset, _sorted, lambda *items: frozenset(items)),
    "$deque": (collections.deque, lambda d: [list(d), d.maxlen], collections.deque),
    "$range": (range, lambda r: [r.start, r.stop, r.step], range),
    "$counter": (collections.Counter, _pairs, lambda *pairs: collections.Counter(dict(pairs))),
    "$dict": (Mapping, _pairs, lambda *pairs: dict(pairs)),
    "$arguments": (argparse.Namespace, _one(vars), lambda d: argparse.Namespace(**d)),
    "$namespace": (types.SimpleNamespace, _one(vars), lambda d: types.SimpleNamespace(**d)),
    "$path": (pathlib.PurePath, _one(str), pathlib.Path),
    "$datetime": (datetime.datetime, _one(str), datetime.datetime.fromisoformat),
    "$date": (datetime.date, _one(str), datetime.date.fromisoformat),
    "$timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        datetime.timedelta,
    ),
    "$decimal": (decimal.Decimal, _one(str), decimal.Decimal),
    "$fraction": (fractions.Fraction, lambda f: [*f.as_integer_ratio()], fractions.Fraction),
    "$dtype": (torch.dtype, _one(lambda dtype: str(dtype).removeprefix("torch.")), dtype_named),
    "$device": (torch.device, _one(str), torch.device),
    "$sparse": (Tensor, lambda t: [(c := t.coalesce()).indices(), c.values(), [*t.shape]], _sparse),
}


def encode(item: Any, path: str, store: Callable[[str, Tensor], str], depth: int = 0) -> Any:
    """`store(path, tensor)` takes each tensor, and returns its key.

    >>> encode({"best": (1, float("inf"))}, "log", None)
    {'best': {'$tuple': [1, {'$float': ['inf']}]}}
    """
    if depth > DEPTH_LIMIT:
        raise ArgumentError(
            f"{path[:80]} holds itself, or is nested more than {DEPTH_LIMIT} deep.\nFlatten it."
        )

    def inner(name: object, part: Any) -> Any:
        return encode(part, f"{path}/{name}", store, depth + 1)

    if not isinstance(item, np.generic) and _is_json(item):
        return item
    if isinstance(item, Tensor) and not item.is_sparse:
        return {"$tensor": store(path, item)}
    if isinstance(item, list):
        return [inner(*each) for each in enumerate(item)]
    is_record = isinstance(item, Mapping) and not isinstance(item, collections.Counter)
    if is_record and all(isinstance(key, str) and not key.startswith("$") for key in item):
        return {key: inner(key, part) for key, part in item.items()}
    for tag, (kind, take_apart, _) in _TYPES.items():
        if isinstance(item, kind):
            try:
                parts = take_apart(item)
            except TypeError:
                break
            return {tag: [inner(*each) for each in enumerate(parts)]}
    raise ArgumentError(
        f"{path} is of type {type(item).__name__}, which a checkpoint cannot hold without pickle.\n"
        "Turn it into numbers, strings, lists, dicts and tensors, or give it the methods "
        "state_dict and load_state_dict."
    )


def _is_json(item: Any) -> bool:
    if isinstance(item, float):
        return math.isfinite(item)
    return abs(item) < 2**63 if isinstance(item, int) else isinstance(item, str | None)


def decode(tree: Any, fetch: Callable[[str], Any]) -> Any:
    """The inverse of `encode`. `fetch(key)` gives what stands for a tensor."""
    if isinstance(tree, list):
        return [decode(part, fetch) for part in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if tag == "$tensor":
        return fetch(tree[tag])
    if tag.startswith("$"):
        return _TYPES[tag][2](*decode(tree[tag], fetch))
    return {key: decode(part, fetch) for key, part in tree.items()}


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The numbers, strings and references to tensors in encoded values, with their places."""
    if isinstance(tree, list | dict) and key_of(tree) is None:
        for name, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(part, f"{path}/{name}")
    else:
        yield path, tree


def key_of(tree: Any) -> str | None:
    """The key of the tensor that an encoded value is, if it is one."""
    return tree.get("$tensor") if isinstance(tree, dict) else None


def keys_in(tree: Any, path: str = "") -> dict[str, str]:
    return {at: key for at, leaf in leaves(tree, path) if (key := key_of(leaf)) is not None}
