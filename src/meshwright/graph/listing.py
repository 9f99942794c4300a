"""Straight-line programs, written out as Python that people can read and that runs as it is."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshwright import internals
from meshwright.internals import Operator
from meshwright.layout.layout import Shape
from meshwright.rules.call import Local, Operand
from meshwright.structure import find_arguments, map_arguments


class Listing(str):
    """Python source that also prints as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(eq=False)
class Variable:
    hint: str  # becomes its name
    shape: Shape
    dtype: torch.dtype
    comment: str = ""


@dataclass(eq=False)
class Statement:
    """`targets = function(*args, **kwargs)`. A `Variable` may stand for the function too."""

    targets: list[Variable | None]
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unpack: bool = False
    section: str = ""
    name: str = ""  # for a function that has none of its own

    @classmethod
    def of(
        cls,
        local: Local,
        inputs: Sequence[Variable],
        targets: list[Variable | None],
        unpack: bool,
        section: str,
    ) -> Statement:
        args, kwargs = map_arguments((local.args, local.kwargs), Operand, lambda o: inputs[o.index])
        return cls(targets, local.function, args, kwargs, unpack, section)

    @property
    def reads(self) -> list[Variable]:
        return find_arguments((self.function, self.args, self.kwargs), Variable)


PAUSE = Statement([], None, (), {})  # a `yield`


class _Names:
    """Unique identifiers. Text from a model, such as a parameter's name, never becomes code."""

    def __init__(self, function: str) -> None:
        self.bound: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
        self._given: dict[Any, str] = {}
        self._counts = dict.fromkeys([*self.bound, function, "_", *keyword.kwlist], 1)

    def of(self, item: Any, hint: str) -> str:
        if item not in self._given:
            base = name = re.sub(r"\W|^(?=\d)", "_", hint, flags=re.ASCII) or "value"
            while name in self._counts:
                name = f"{base}_{self._counts[base]}"
                self._counts[base] += 1
            self._counts[name] = 1
            self._given[item] = name
        return self._given[item]

    def bind(self, item: Any, hint: str) -> str:
        name = self.of(item, hint)
        self.bound[name] = internals.direct(item)
        return name

    def text(self, item: Any) -> str:
        if isinstance(item, Variable):
            return self.of(item, item.hint)
        if isinstance(item, list):
            return f"[{', '.join(map(self.text, item))}]"
        if type(item) in (tuple, torch.Size):
            return f"({', '.join(map(self.text, item))}{',' * (len(item) == 1)})"
        if item is None or type(item) in (bool, int, float, str):
            return repr(item)
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return str(item)
        if isinstance(item, torch.device):
            return self.bind(item, item.type)
        if isinstance(item, Operator):
            return self.bind(item, f"aten_{item.__name__.removesuffix('.default')}")
        return self.bind(item, getattr(item, "__name__", type(item).__name__.lower()))


def last_reads(statements: Sequence[Statement]) -> dict[Variable, int]:
    """The position of the last statement that touches each variable."""
    return {
        variable: position
        for position, statement in enumerate(statements)
        for variable in (*statement.reads, *filter(None, statement.targets))
    }


def write_function(
    inputs: Sequence[Variable],
    statements: Sequence[Statement],
    outputs: Sequence[Variable],
    frees: bool = True,
    name: str = "step",
) -> tuple[Listing, dict[str, Any]]:
    """The source of a function, and the globals that it needs."""
    names = _Names(name)
    lines = [f"def {name}(", *(_line(f"{names.text(v)},", v.comment) for v in inputs), "):"]
    dying: dict[int, list[Variable]] = {}
    kept = {*inputs, *outputs}
    for variable, position in last_reads(statements).items() if frees else ():
        if variable not in kept:
            dying.setdefault(position, []).append(variable)
    section = ""
    for position, statement in enumerate(statements):
        if statement.section and statement.section != section:
            section = statement.section
            lines.append(f"    # {_one_line(section)}")
        comments = (target.comment for target in statement.targets if target and target.comment)
        lines.append(_line(_code(statement, names), ", ".join(comments)))
        if position in dying:
            lines.append(f"    del {', '.join(map(names.text, dying[position]))}")
    lines += ["    return (", *(f"        {names.text(v)}," for v in outputs), "    )", ""]
    return Listing("\n".join(lines)), names.bound


def compile_function(source: Listing, bound: dict[str, Any], name: str) -> Callable[..., Any]:
    exec(compile(source, "<meshwright program>", "exec"), bound)
    function: Callable[..., Any] = bound[name]
    return function


def _code(statement: Statement, names: _Names) -> str:
    if statement is PAUSE:
        return "yield"
    function = statement.function
    callee = names.bind(function, statement.name) if statement.name else names.text(function)
    arguments = [names.text(argument) for argument in statement.args]
    arguments += [
        f"**{{{name!r}: {names.text(value)}}}"
        if keyword.iskeyword(name)
        else f"{name}={names.text(value)}"
        for name, value in statement.kwargs.items()
    ]
    call = f"{callee}({', '.join(arguments)})"
    if not any(statement.targets):
        return call
    targets = ", ".join(names.text(target) if target else "_" for target in statement.targets)
    return f"{targets}{',' * (statement.unpack and len(statement.targets) == 1)} = {call}"


def _line(code: str, comment: str) -> str:
    return f"    {code}  # {_one_line(comment)}" if comment else f"    {code}"


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)
