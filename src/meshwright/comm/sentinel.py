"""A small process beside a rank, which does what the rank itself cannot.

It sends the rank's heartbeat: a thread would fall silent whenever the rank holds Python's lock for
long, and a slow rank would pass for a frozen one. It ends a rank whose launcher was killed, and
what a dead rank leaves behind. It runs as a script, so that it never imports PyTorch.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable

import psutil

RUNNING, STOPPED = b"\0", b"\1"  # no notice holds these bytes, so a beat may fall within one
_TICK_SECONDS = 0.2
_BEATS_IN_A_SILENCE = 10


class Sentinel:
    def __init__(
        self,
        pid: int,
        launcher: int | None,
        speaks: bool,
        wires: Iterable[socket.socket] = (),
        silence: float = 0,
    ) -> None:
        """Guard the rank `pid`. If it `speaks`, it says so when the launcher is killed."""
        descriptors = [wire.fileno() for wire in wires]
        settings = json.dumps([pid, launcher, speaks, descriptors, silence])
        # Launchers signal whole groups of processes, and the mask is inherited.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.path.dirname(psutil.__path__[0])},
                pass_fds=descriptors,
                process_group=None if pid == os.getpid() else 0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self) -> None:
        """Wait until it has cleared up after a rank that has ended."""
        self._process.communicate()

    def dismiss(self) -> None:
        self._process.kill()
        self.wait()


_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def _find(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def _status(process: psutil.Process | None) -> str | None:
    """None once the process has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process and process.is_running() and (found := process.status()) != psutil.STATUS_ZOMBIE:
            return found
    return None


def _beat(wires: list[socket.socket], beat: bytes) -> bool:
    """Returns whether a peer has hung up since the last beat."""
    count = len(wires)
    for wire in list(wires):
        try:
            wire.send(beat, socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except OSError:
            wires.remove(wire)
    return len(wires) < count


def _guard(
    pid: int, launcher_pid: int | None, speaks: bool, descriptors: list[int], silence: float
) -> None:
    rank, launcher = _find(pid), _find(launcher_pid or pid)
    wires = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    since_beat, stopped_for, starter = silence, 0.0, [sys.stdin]
    while (status := _status(rank)) and _status(launcher):
        stopped_for = stopped_for + _TICK_SECONDS if status == psutil.STATUS_STOPPED else 0
        since_beat += _TICK_SECONDS
        if stopped_for or since_beat >= silence / _BEATS_IN_A_SILENCE:
            since_beat, has_hung_up = 0, _beat(wires, STOPPED if stopped_for else RUNNING)
            # The others have given this rank up, and a stopped process heeds no other signal.
            if has_hung_up and stopped_for > silence / 2:
                break
        if select.select(starter, [], [], _TICK_SECONDS)[0]:
            starter = []
    if launcher_pid and speaks and not _status(launcher):
        with contextlib.suppress(OSError):
            os.write(2, b"meshwright: the launcher was killed, so its ranks stop\n")
    # A loader's workers hold copies of the rank's sockets, so its death alone would not close them.
    for wire in wires:
        with contextlib.suppress(OSError):
            wire.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(OSError, psutil.Error):
        if rank:
            rank.kill()
    with contextlib.suppress(OSError):
        # Only a launcher gives a rank a group that holds nothing but what the rank started.
        if launcher_pid:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    _guard(*json.loads(sys.argv[1]))
