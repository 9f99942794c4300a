"""Ranks on this host that run the functions they are sent, one after another."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.connection as pipes
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from meshwright.comm import job, shipping
from meshwright.comm.launch import describe_exit, rank_environment
from meshwright.comm.network import LOOPBACK, loopback_store
from meshwright.comm.sentinel import Sentinel
from meshwright.comm.transport import is_relayed
from meshwright.errors import RankError

Result = TypeVar("Result")

_GRACE_SECONDS = 2  # for the other ranks to report, once one has failed
_SERVE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from meshwright.comm.pool import serve; serve(int(sys.argv[1]))"
)


class RankPool:
    """Starting a rank takes seconds, so tests and benchmarks keep theirs. A failure closes it."""

    def __init__(self, count: int, environment: Mapping[str, str] | None = None) -> None:
        shared = {**os.environ, **rank_environment(count), **(environment or {})}
        self._store = loopback_store()
        shared |= {
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # so rank 0 does not host another
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
        }
        shared.pop("TORCHELASTIC_RUN_ID", None)
        self._sentinels: list[Sentinel] = []
        self._pipes: list[pipes.Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(count):
            ours, theirs = pipes.Pipe()
            command = [sys.executable, "-u", "-c", _SERVE, str(theirs.fileno()), *sys.path]
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            with theirs:
                process = subprocess.Popen(
                    command, env=variables, pass_fds=[theirs.fileno()], start_new_session=True
                )
            self._sentinels.append(Sentinel(process.pid, os.getpid(), speaks=rank == 0))
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def is_open(self) -> bool:
        return bool(self._processes)

    def run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> list[Result]:
        """Call `function` on every rank, and return the results in rank order."""
        return self.send((function, args, kwargs), is_last=False)

    def send(self, call: Any, is_last: bool) -> list[Any]:
        """After its last call a rank exits, so that one which still waits for it gets an error."""
        message = shipping.dumps(call)
        try:
            for pipe in self._pipes:
                with contextlib.suppress(ConnectionError):  # its reply says why it is gone
                    pipe.send_bytes(message)
            return self._collect(is_last)
        except BaseException:
            self.close(wait=0)
            raise

    def _collect(self, is_last: bool) -> list[Any]:
        results: dict[int, Any] = {}
        failures: list[tuple[float, int, str]] = []
        waiting, deadline = dict(zip(self._pipes, range(len(self._pipes)), strict=True)), math.inf
        while waiting and time.monotonic() < deadline:
            for pipe in pipes.wait(list(waiting), timeout=0.2):
                assert isinstance(pipe, pipes.Connection)
                rank = waiting.pop(pipe)
                try:
                    failed_at, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    ending = describe_exit(self._processes[rank].wait())
                    failed_at, results[rank] = 0, f"It {ending}."
                if is_last:
                    self._dismiss(pipe)
                if failed_at is not None:
                    failures.append((failed_at, rank, results[rank]))
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if failures:
            _, rank, text = min(failures)
            raise RankError(f"Rank {rank} failed first.\n{text}")
        return [results[rank] for rank in range(len(results))]

    @staticmethod
    def _dismiss(pipe: pipes.Connection) -> None:
        """Closing alone goes unseen while a fork of this process holds the pipe."""
        with contextlib.suppress(OSError):
            os.set_blocking(pipe.fileno(), False)
            pipe.send_bytes(b"")
        pipe.close()

    def close(self, wait: float = 30) -> None:
        for pipe in self._pipes:
            self._dismiss(pipe)
        deadline = time.monotonic() + wait
        for process in self._processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for sentinel in self._sentinels:
            sentinel.wait()
        self._pipes, self._processes, self._sentinels = [], [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(descriptor: int) -> None:
    """The life of a rank. It ends when the pool closes the pipe, or its process dies."""
    pipe = pipes.Connection(descriptor)
    os.register_at_fork(after_in_child=pipe.close)  # or a loader's worker would hide a death
    os.set_inheritable(descriptor, False)
    pipe_is_free = threading.Lock()

    def complain(error: BaseException) -> None:
        """An error that only reports another's is never the first."""
        failed_at = math.inf if is_relayed(error) else time.monotonic()
        with pipe_is_free, contextlib.suppress(OSError):
            pipe.send_bytes(pickle.dumps((failed_at, "".join(traceback.format_exception(error)))))

    try:
        job.current().transport.watch.on_stranded = complain
    except Exception as error:
        complain(error)
        return
    with contextlib.suppress(EOFError, ConnectionError):
        while message := pipe.recv_bytes():
            try:
                function, args, kwargs = pickle.loads(message)
                reply = shipping.dumps((None, function(*args, **kwargs)))
            except BaseException as error:
                complain(error)
                return
            with pipe_is_free:
                pipe.send_bytes(reply)


def spawn(fn: Callable[..., Result], nprocs: int, args: Sequence[Any] = ()) -> list[Result]:
    """Run `fn(*args)` on `nprocs` new ranks, and return their results in rank order.

    >>> import meshwright as mw
    >>> spawn(mw.rank, 2)
    [0, 1]
    """
    with RankPool(nprocs) as pool:
        return pool.send((fn, args, {}), is_last=True)
