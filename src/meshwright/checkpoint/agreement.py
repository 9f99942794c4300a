"""Work on files that each rank does for itself, and that must succeed on all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

from meshwright.comm import job
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointWarning, MeshwrightError, MismatchError, RankError

Result = TypeVar("Result")

SHARED_FOLDER = "Give all ranks the same path, on a file system that all their hosts share."
_LISTED = 6


def on_all(transport: Transport, name: str, work: Callable[[], Result]) -> Result:
    """Run `work`. If it fails on any rank, all raise that error once all have finished."""
    try:
        result = work()
    except Exception as error:
        told = error
        if not isinstance(error, MeshwrightError):
            told = RankError(f"On rank {transport.rank}: {type(error).__name__}: {error}")
        transport.gather_objects(told, name)
        raise
    for failure in transport.gather_objects(None, name):
        if failure is not None:
            raise failure
    return result


def meet(call: str, item: Result) -> list[Result]:
    """The first exchange of a public function."""
    try:
        return job.current().transport.gather_objects(item, f"{call}, which all ranks must call")
    except MismatchError as error:
        raise MismatchError(f"All ranks must call {call}, at one point.\n{error}") from None


def notify(message: str) -> None:
    if job.rank() == 0:
        warnings.warn(message, CheckpointWarning, stacklevel=3)


def listing(names: Iterable[object]) -> str:
    """The first few names, for a message."""
    found = list(map(str, names))
    rest = f" and {len(found) - _LISTED} more" if len(found) > _LISTED else ""
    return ", ".join(found[:_LISTED]) + rest or "nothing"
