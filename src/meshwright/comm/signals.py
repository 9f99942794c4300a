"""Letting all ranks act on a signal at the same step."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from meshwright.comm import job

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_open_blocks = 0


@contextlib.contextmanager
def catch_signals() -> Iterator[Callable[[], signal.Signals | None]]:
    """In the block, SIGTERM and SIGUSR1 are only noted, so that the job can save before it stops.

    It gives a function that all ranks call at the same point. That returns, on all of them, a
    signal that any rank has received since the last call, or None. One that no call has returned by
    the end of the block takes its usual effect then.

    >>> with catch_signals() as caught:
    ...     signal.raise_signal(signal.SIGUSR1)
    ...     caught().name, caught()
    ('SIGUSR1', None)
    """
    global _open_blocks
    transport = job.current().transport
    received: list[int] = []
    has_stopped = False

    def caught() -> signal.Signals | None:
        nonlocal has_stopped
        own = [received.pop() for _ in range(len(received))]
        found = {number for each in transport.gather_objects(own, "caught") for number in each}
        if not found:
            return None
        has_stopped = has_stopped or signal.SIGTERM in found
        return signal.SIGTERM if signal.SIGTERM in found else signal.SIGUSR1

    # Only the main thread may handle signals. Ray Train runs in another, and sends none.
    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else set()
    earlier = {s: signal.signal(s, lambda number, _: received.append(number)) for s in handled}
    _open_blocks += 1
    try:
        yield caught
    finally:
        _open_blocks -= 1
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
    # A scheduler signals every process, so one request may reach a rank twice, or late.
    if not has_stopped:
        for pending in set(received):
            signal.raise_signal(pending)


def _shield_child() -> None:
    """Launchers signal a loader's workers too, and a dead worker would fail the step that is meant
    to be saved. So a process forked in the block heeds its parent alone.
    """

    def heed_parent() -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid not in (parent, os.getpid()):
            pass
        os._exit(0)

    if _open_blocks and hasattr(signal, "sigwaitinfo"):
        parent = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=heed_parent, daemon=True).start()


os.register_at_fork(after_in_child=_shield_child)
