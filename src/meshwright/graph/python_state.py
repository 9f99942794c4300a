"""The Python state that a step can see: attributes, containers, closures and globals.

Tracing freezes all of it into the graph. So capture checks that the step does not change it, and
each later step checks that nobody else has.
"""

from __future__ import annotations

import collections
import functools
import inspect
import io
import itertools
import logging
import operator
import os
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from meshwright.source_lines import instructions, is_installed

_DEPTH = 6  # objects further than this from a module or a function are not watched
_FOLLOWED = 2000  # how many entries of a container are looked into
_ENTRIES = 100_000  # a larger container or array is watched by its length alone
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_IGNORED = (torch.Tensor, torch.optim.Optimizer, torch.utils.data.DataLoader, logging.Logger)
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_MISSING = object()

Path = tuple[object, ...]


class _Cell(NamedTuple):
    """Some state that is not a dict: how to read it as a list, and how to put that back."""

    path: Path
    read: Callable[[], list[Any]]
    restore: Callable[[list[Any]], object]


class Snapshot:
    """The state that can be reached from `roots`, without passing through `excluded`."""

    def __init__(self, *excluded: Any, **roots: Any) -> None:
        self.modules: dict[Path, torch.nn.Module] = {}
        self.functions: list[types.CodeType] = []  # the user's own
        self.iterators: list[Path] = []  # state that can be neither read nor restored
        self._dicts: list[dict[Any, Any]] = []
        self._dict_paths: list[Path] = []
        self._cells: list[_Cell] = []
        self._visited: dict[int, Any] = {id(item): item for item in excluded}
        self._names: set[str] = set()  # that the user's functions mention
        self._optimizers: list[tuple[Path, torch.optim.Optimizer]] = []
        for name, root in roots.items():
            self._visit(root, (name,), 0)
        # These change all the time, so they count only for code that may read them.
        for path, optimizer in self._optimizers if "param_groups" in self._names else ():
            self._visit(optimizer.param_groups, path, 0)
        if self._names & {"environ", "getenv"}:
            self._cells.append(
                _Cell(("os.environ",), lambda: [*os.environ.items()], os.environ.update)
            )
        self._saved_dicts = [dict(mapping) for mapping in self._dicts]
        self._saved_cells = [cell.read() for cell in self._cells]
        self._flat = self._read()

    def _read(self) -> list[Any]:
        values = itertools.chain.from_iterable(map(dict.values, self._dicts))
        return [*values, *(item for cell in self._cells for item in (*cell.read(), _MISSING))]

    def holds(self) -> bool:
        """Whether all is as it was. It runs in every step, so the usual case stays in C."""
        now = self._read()
        if len(now) == len(self._flat) and all(map(operator.is_, now, self._flat)):
            return True
        return _same(now, self._flat)

    def changes(self) -> Iterator[Path]:
        for path, mapping, saved in zip(
            self._dict_paths, self._dicts, self._saved_dicts, strict=True
        ):
            for key in {**saved, **mapping}:
                if not _same([mapping.get(key, _MISSING)], [saved.get(key, _MISSING)]):
                    yield (*path, key)
        for cell, items in zip(self._cells, self._saved_cells, strict=True):
            if not _same(cell.read(), items):
                yield cell.path

    def has_rebound_a_tensor(self) -> bool:
        return any(
            isinstance(old, torch.Tensor) and mapping.get(key) is not old
            for mapping, saved in zip(self._dicts, self._saved_dicts, strict=True)
            for key, old in saved.items()
        )

    def restore(self) -> None:
        for mapping, saved in zip(self._dicts, self._saved_dicts, strict=True):
            if not _same([*mapping, *mapping.values()], [*saved, *saved.values()]):
                for key in mapping.keys() - saved.keys():
                    del mapping[key]
                for key, value in saved.items():
                    mapping[key] = value
        for cell, items in zip(self._cells, self._saved_cells, strict=True):
            if not _same(cell.read(), items):
                cell.restore(items)

    def _visit(self, item: Any, path: Path, depth: int) -> None:
        if isinstance(item, torch.optim.Optimizer):
            self._optimizers.append((path, item))
        if isinstance(item, _SCALARS + _IGNORED) or id(item) in self._visited:
            return
        if isinstance(item, torch.nn.Module):
            self.modules[path] = item
        depth = 0 if isinstance(item, torch.nn.Module | types.FunctionType) else depth + 1
        if depth <= _DEPTH:
            self._visited[id(item)] = item
            for name, child in self._watch(item, path):
                self._visit(child, path if name is None else (*path, name), depth)

    def _watch(self, item: Any, path: Path) -> list[tuple[Any, Any]]:
        """Watch one object, and return what it leads to."""
        if isinstance(item, dict | list | set | collections.deque):
            return self._watch_container(item, path)
        if isinstance(item, tuple):
            return list(enumerate(item[:_FOLLOWED]))
        if isinstance(item, types.FunctionType):
            return self._watch_function(item)
        if isinstance(item, types.MethodType | types.BuiltinMethodType):
            return [(None, item.__self__), (None, getattr(item, "__func__", None))]
        if isinstance(item, functools.partial):
            return [(None, item.func), (None, item.args), (None, item.keywords)]
        if isinstance(item, property | staticmethod | classmethod):
            return [(None, item.fget if isinstance(item, property) else item.__func__)]
        if isinstance(item, type | types.ModuleType):
            return self._watch_namespace(item, path)
        if self._watch_numbers(item, path):
            return []
        if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            self.iterators.append(path)
        if type(item).__module__.startswith("meshwright."):
            return []
        slots = [
            n
            for c in type(item).__mro__
            for n, v in vars(c).items()
            if inspect.ismemberdescriptor(v)
        ]
        slots = slots if hasattr(type(item), "__slots__") else []
        for name in slots:
            self._watch_name(
                _Attributes(item), name, path, functools.partial(object.__setattr__, item, name)
            )
        return [
            (None, getattr(item, "__dict__", None)),
            *((name, getattr(item, name, None)) for name in slots),
            *((None, owner) for owner in type(item).__mro__),
        ]

    def _watch_container(self, item: Any, path: Path) -> list[tuple[Any, Any]]:
        def refill(items: list[Any]) -> None:
            item.clear()
            (item.update if isinstance(item, set) else item.extend)(items)

        def shorten(length: list[Any]) -> None:
            while len(item) > length[0] and not isinstance(item, set):
                item.popitem() if isinstance(item, dict) else item.pop()

        if len(item) > _ENTRIES:
            self._cells.append(_Cell(path, lambda: [len(item)], shorten))
            return []
        if isinstance(item, dict):
            self._dicts.append(item)
            self._dict_paths.append(path)
            inner = ("_modules", "_buffers", "_parameters")  # not part of a name as users write it
            return [
                (None if key in inner else key, value)
                for key, value in itertools.islice(item.items(), _FOLLOWED)
            ]
        self._cells.append(_Cell(path, lambda: list(item), refill))
        return list(enumerate(itertools.islice(item, _FOLLOWED)))

    def _watch_numbers(self, item: Any, path: Path) -> bool:
        """Arrays and random generators change without becoming other objects."""
        if isinstance(item, np.ndarray):
            if item.size <= _ENTRIES and not item.dtype.hasobject:
                saved = item.copy()
                self._cells.append(
                    _Cell(path, lambda: [item.tobytes()], lambda _: np.copyto(item, saved))
                )
            return True
        if isinstance(item, np.random.Generator):
            item = item.bit_generator
        if not isinstance(item, _GENERATORS):
            return False
        # The global streams move on between steps; capture checks them apart.
        if item is not random.random.__self__ and item is not np.random.rand.__self__:  # type: ignore[attr-defined]
            self._watch_generator(item, path)
        return True

    def _watch_generator(self, generator: Any, path: Path) -> None:
        is_torch = isinstance(generator, torch.Generator)

        def read() -> list[bytes]:
            return [
                pickle.dumps(
                    generator.get_state().numpy() if is_torch else generator.__getstate__()
                )
            ]

        def restore(saved: list[bytes]) -> None:
            state = pickle.loads(saved[0])
            generator.set_state(torch.from_numpy(state)) if is_torch else generator.__setstate__(
                state
            )

        self._cells.append(_Cell(path, read, restore))

    def _watch_namespace(self, owner: type | types.ModuleType, path: Path) -> list[tuple[Any, Any]]:
        """A class or a module of the user's own."""
        home = inspect.getmodule(owner) if isinstance(owner, type) else owner
        if home is None or not _is_users(home):
            return []
        entries = [
            (name, value)
            for name, value in vars(owner).items()
            if name == "__call__" or name[:2] != "__"
        ]
        for name, _ in entries:
            self._watch_name(vars(owner), name, path, functools.partial(setattr, owner, name))
        return entries

    def _watch_name(
        self, names: Any, name: str, path: Path, assign: Callable[[Any], object]
    ) -> None:
        self._cells.append(
            _Cell((*path, name), lambda: [names.get(name, _MISSING)], lambda old: assign(old[0]))
        )

    def _watch_function(self, function: types.FunctionType) -> list[tuple[Any, Any]]:
        code, names = function.__code__, function.__globals__
        children: list[tuple[Any, Any]] = [(None, getattr(function, "__wrapped__", None))]
        if is_installed(code.co_filename):
            return children
        self.functions.append(code)
        self._names.update(i.argval for i in instructions(code) if isinstance(i.argval, str))
        for name in dict.fromkeys(i.argval for i in instructions(code) if "_GLOBAL" in i.opname):
            if name in names:
                self._watch_name(names, name, (), functools.partial(names.__setitem__, name))
                children.append((name, names[name]))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            assign = functools.partial(setattr, cell, "cell_contents")
            self._watch_name(_Closure(cell), name, (), assign)
            children.append((name, _Closure(cell).get(name, None)))
        return [*children, (None, function.__defaults__), (None, vars(function))]


class _Attributes(NamedTuple):
    owner: Any

    def get(self, name: str, default: Any) -> Any:
        return getattr(self.owner, name, default)


class _Closure(NamedTuple):
    cell: types.CellType

    def get(self, _name: str, default: Any) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:  # the variable has no value yet
            return default


def _is_users(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return module.__name__ == "__main__" or (file is not None and not is_installed(file))


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(_equal, first, second))


def _equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return _same(list(one), list(other))
    return isinstance(one, _SCALARS) and bool(one == other)
