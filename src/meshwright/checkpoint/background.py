"""Saves that go on while training does. They run one after another, in the order of their calls."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from meshwright.comm import job
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError, MeshwrightError

QUEUED = 2  # copies of the state in memory; a further save waits for the oldest

_running: collections.deque[Future[None]] = collections.deque()
_numbers = itertools.count()  # a save has the same one on all ranks
_unseen: dict[int, tuple[weakref.ref[Saving], MeshwrightError]] = {}


class Saving(Future[None]):
    """It notes whether anybody has asked for its error."""

    def __init__(self) -> None:
        super().__init__()
        self.number = next(_numbers)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self.number, None)
        return error


@functools.cache
def _writer() -> tuple[ThreadPoolExecutor, Transport]:
    """The thread has a transport of its own, since training goes on using the job's."""
    transport = job.current().transport.aside()
    atexit.register(_report_unseen, os.getpid())  # by then Python has joined the thread
    return ThreadPoolExecutor(1, "meshwright-save"), transport


def submit(work: Callable[[Transport], None]) -> Saving:
    """All ranks call it."""
    (executor, transport), future = _writer(), Saving()
    future.set_running_or_notify_cancel()  # one rank alone must not cancel it

    held = [future]

    def run() -> None:
        future = held.pop()  # so that only the user has it, once this returns
        try:
            work(transport)
        except Exception as error:
            # A new error has no traceback, which would keep the copy of the state alive.
            ours = isinstance(error, MeshwrightError)
            failure = type(error)(str(error)) if ours else CheckpointError(repr(error))
            assert isinstance(failure, MeshwrightError)
            _unseen[future.number] = weakref.ref(future), failure
            future.set_exception(failure)
        else:
            future.set_result(None)
        del future  # the error's traceback may keep this frame until the next collection

    _running.append(executor.submit(run))
    return future


def wait(leaving: int = 0) -> None:
    while len(_running) > leaving:
        concurrent.futures.wait([_running[0]])
        _running.popleft()


def raise_forgotten(transport: Transport) -> None:
    """Raise, once and on all ranks, the error of a save whose future a rank has dropped."""
    own = {number: error for number, (future, error) in _unseen.copy().items() if not future()}
    told = transport.gather_objects(own, "end a save")
    if failures := {number: error for each in told for number, error in each.items()}:
        wait()  # another rank may not have noted its error yet
        for number in failures:
            _unseen.pop(number, None)
        error = failures[min(failures)]
        raise type(error)(f"An earlier save failed in the background. {error}")


def _report_unseen(owner: int) -> None:
    if _unseen and os.getpid() == owner:
        for _, error in _unseen.values():
            print(f"meshwright: a save failed in the background. {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit code
