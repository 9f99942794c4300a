"""What a sampler or a stream carries from one epoch to the next, in its attributes."""

from __future__ import annotations

import copy
import operator
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

Changes = list[dict[str, Any]]  # for each owner, by name


class Attributes:
    """Generators, and the counters and orders that have changed since this object was made.

    What has not changed is a setting, and stays as the resumed script gives it.
    """

    def __init__(self, owners: Sequence[Any], generators_only: bool = False) -> None:
        self._owners = [getattr(owner, "__dict__", {}) for owner in owners]
        self._initial = [
            {
                name: _copied(value)
                for name, value in attributes.items()
                if not generators_only and (type(value) in (int, list) or _is_array(value))
            }
            for attributes in self._owners
        ]

    def read(self) -> Changes:
        found: Changes = []
        for attributes, initial in zip(self._owners, self._initial, strict=True):
            found.append({})
            for name, value in attributes.items():
                if isinstance(value, _GENERATORS):
                    found[-1][name] = {"generator": _state(value)}
                elif name in initial and (change := _change(initial[name], value)):
                    found[-1][name] = change
        return found

    def write(self, changes: Changes) -> None:
        parts = zip(self._owners, self._initial, self.read(), changes, strict=False)
        for attributes, initial, changed, wanted in parts:
            for name in changed.keys() & initial.keys():
                attributes[name] = _copied(initial[name])
            for name, change in wanted.items():
                if "generator" in change and isinstance(attributes.get(name), _GENERATORS):
                    _set_state(attributes[name], change["generator"])
                elif "order" in change and len(initial.get(name, ())) == len(change["order"]):
                    attributes[name] = [initial[name][at] for at in change["order"].tolist()]
                elif "value" in change:
                    attributes[name] = copy.deepcopy(change["value"])


def _is_array(value: Any) -> bool:
    """Of indices."""
    if type(value) is torch.Tensor:
        return value.ndim == 1 and value.dtype == torch.int64
    return type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu"


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _are_indices(value: Any) -> bool:
    return all(map(_are_indices, value)) if type(value) is list else type(value) is int


def _change(initial: Any, value: Any) -> dict[str, Any] | None:
    if type(initial) is list and type(value) is list and len(initial) == len(value):
        if all(map(operator.is_, initial, value)):
            return None
        places = {id(item): at for at, item in enumerate(initial)}
        if all(id(item) in places for item in value):
            return {"order": torch.tensor([places[id(item)] for item in value])}
    if _is_array(value):
        is_same = _is_array(initial) and len(value) == len(initial) and (value == initial).all()
        return None if is_same else {"value": _copied(value)}
    is_new = _are_indices(value) and (type(value) is not type(initial) or value != initial)
    return {"value": copy.deepcopy(value)} if is_new else None


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)
