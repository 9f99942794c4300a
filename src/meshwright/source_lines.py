"""Pointing at the line of the user's code that a message is about."""

from __future__ import annotations

import dis
import linecache
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType

import torch

_FRAMEWORKS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<frozen")
_STANDARD = sysconfig.get_path("stdlib")


def is_installed(filename: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    packaged = "site-packages" in filename or "dist-packages" in filename
    return packaged or filename.startswith((_STANDARD, *_FRAMEWORKS))


def _at(reason: str, filename: str, line: int) -> str:
    text = linecache.getline(filename, line).strip()
    return f"{reason}, at {filename}:{line}" + (f"\n    {text}" if text else "")


def blame(reason: str, stack: Sequence[traceback.FrameSummary]) -> str:
    """`reason`, with the innermost line that is neither PyTorch's nor ours."""
    for frame in reversed(stack):
        standard = frame.filename.startswith(_STANDARD) and "-packages" not in frame.filename
        if not standard and not frame.filename.startswith(_FRAMEWORKS):
            return _at(reason, frame.filename, frame.lineno or 0)
    return reason


def blame_function(reason: str, function: object) -> str:
    code = getattr(function, "__code__", None)
    return _at(reason, code.co_filename, code.co_firstlineno) if code else reason


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def blame_name(reason: str, names: Iterable[object], functions: Iterable[CodeType]) -> str:
    """`reason`, with a line of `functions` that mentions one of `names`; best, one that sets it."""
    wanted = [name for name in names if isinstance(name, str)]
    found = [
        (not step.opname.startswith("STORE"), wanted.index(step.argval), code.co_filename, line)
        for code in functions
        if code.co_name != "__init__"
        for step in instructions(code)
        if isinstance(step.argval, str) and step.argval in wanted
        if step.positions and (line := step.positions.lineno)
    ]
    return _at(reason, *min(found)[2:]) if found else reason
