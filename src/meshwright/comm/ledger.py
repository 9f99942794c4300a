"""Noting which tensors travel, for `comm_analyse`."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Label(NamedTuple):
    tensor: str = "(unnamed)"
    phase: str = "other"


class Item(NamedTuple):
    label: Label
    collective: str
    axes: str
    received_bytes: int


# One step of a route: the tensors that travel in the same messages.
Message = tuple[Item, ...]
Ledger = collections.Counter[Message]

_open: list[Ledger] = []


@contextlib.contextmanager
def recording(ledger: Ledger) -> Iterator[None]:
    _open.append(ledger)
    try:
        yield
    finally:
        _open.pop()


def note(message: Message) -> None:
    if _open and message:
        _open[-1][message] += 1


def labels(names: Sequence[str], phase: str) -> tuple[Label, ...]:
    return tuple(Label(name, phase) for name in names)
