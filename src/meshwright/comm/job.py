"""Joining the job: this process's rank, device and transport."""

from __future__ import annotations

import atexit
import dataclasses
import json
import math
import os
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from meshwright.comm.allocator import keep_freed_memory
from meshwright.comm.connecting import Card, Roster, connect
from meshwright.comm.faults import Fault
from meshwright.comm.first_cause import report_once
from meshwright.comm.meeting import JOIN_LIMIT, Meeting, open_store
from meshwright.comm.seat import Seat, find_seat, torchrun_agent
from meshwright.comm.sentinel import Sentinel
from meshwright.comm.transport import Transport
from meshwright.comm.watch import Watch
from meshwright.errors import ArgumentError, CommunicationError

GUARDED_VARIABLE = "MESHWRIGHT_GUARDED"  # our launchers give each rank a sentinel of their own
CORES_VARIABLE = "MESHWRIGHT_CORES_PER_RANK"
_PARENT_VARIABLE = "MESHWRIGHT_PARENT"
_SEAT_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_PORT", "SLURM_PROCID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    device: torch.device
    transport: Transport
    hosts: tuple[int, ...]  # for each rank, the number of its host, counted from rank 0's


_job: Job | None = None


def init(timeout: float | timedelta | None = None) -> None:
    """Join the job. It is optional: the first use calls it.

    A `torch.distributed` group that already exists is adopted. `timeout`, in seconds, is the
    longest that a rank waits for a slow one; by default there is no limit once all have joined.

    >>> init()
    >>> rank(), world_size()
    (0, 1)
    """
    global _job
    limit = _limit(timeout)
    if _job is None:
        _job = _as_child() or _join(limit)
    if limit:
        _job.transport.watch.timeout = limit.total_seconds()


def _limit(timeout: object) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None or seconds == math.inf:
        return None
    if not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ArgumentError(f"timeout is {timeout!r}.\nGive a positive number of seconds, or None.")
    return timedelta(seconds=seconds)


def _join(limit: timedelta | None) -> Job:
    _take_cores(int(os.environ.get("LOCAL_RANK") or 0))
    seat = _adopted_seat() if dist.is_initialized() else find_seat(os.environ)
    if seat.threads:
        torch.set_num_threads(seat.threads)
    card = Card.own(seat)
    agent = None if GUARDED_VARIABLE in os.environ else torchrun_agent()
    launcher = agent.pid if agent else None
    if seat.size == 1:
        if launcher:
            atexit.register(_leave, os.getpid(), Sentinel(os.getpid(), launcher, speaks=True))
        return Job(0, 1, _take_device(Roster(0, [card])), _unlinked(0, 1), (0,))
    try:
        world = dist.group.WORLD
        store = world.get_group_store() if world else open_store(seat, limit or JOIN_LIMIT)
        meeting = Meeting(store, seat, limit or JOIN_LIMIT)
        roster = Roster(seat.rank, [Card(*each) for each in meeting.gather(card)])
        own_device = _take_device(roster)
        transport = connect(meeting, roster, own_device, limit)
    except dist.DistError as error:
        raise CommunicationError(
            f"Rank {seat.rank} lost the others while joining: {str(error).splitlines()[0]}\n"
            "Look for an earlier error of rank 0, or of the launcher."
        ) from None
    wires = [peer.wire for peer in transport.watch.wires.peers.values()]
    speaks = seat.rank == roster.neighbours[0]
    sentinel = Sentinel(os.getpid(), launcher, speaks, wires, roster.silence)
    atexit.register(_leave, os.getpid(), sentinel, transport)
    report_once(transport.watch, tells_launcher=GUARDED_VARIABLE in os.environ)
    _leave_with_thread(transport)
    joined = Job(seat.rank, seat.size, own_device, transport, roster.hosts)
    place = [seat.rank, str(own_device), roster.hosts]
    os.environ[_PARENT_VARIABLE] = json.dumps([_seat_variables(), *place])
    os.register_at_fork(after_in_child=lambda: _disown(transport))
    return joined


def _adopted_seat() -> Seat:
    seat = Seat(dist.get_rank(), dist.get_world_size(), socket.gethostname())
    return dataclasses.replace(seat, address=os.environ.get("MASTER_ADDR") or seat.address)


def _take_device(roster: Roster) -> torch.device:
    if not torch.cuda.is_available():
        keep_freed_memory()
        return torch.device("cpu")
    torch.cuda.set_device(index := roster.gpu(torch.cuda.device_count()))
    return torch.device("cuda", index)


def _leave_with_thread(transport: Transport) -> None:
    """Ray Train runs a rank's function in a thread, and keeps the process when that returns."""
    function = threading.current_thread()

    def leave() -> None:
        function.join()
        transport.watch.announce_exit()

    if function.name.startswith("TrainingThread"):
        threading.Thread(target=leave, daemon=True).start()


def _unlinked(own: int, size: int) -> Transport:
    return Transport(own, size, [], Watch(own, [], math.inf))


def _seat_variables() -> list[str | None]:
    return [os.environ.get(name) for name in _SEAT_VARIABLES]


def _as_child() -> Job | None:
    """A loader's worker inherits its rank's variables. It may ask for the rank, but never joins."""
    variables, *place = json.loads(os.environ.get(_PARENT_VARIABLE, "[null]"))
    if variables != _seat_variables() or dist.is_initialized():
        return None
    own, own_device, hosts = place
    transport = _unlinked(own, len(hosts))
    _disown(transport)
    return Job(own, len(hosts), torch.device(own_device), transport, tuple(hosts))


def _disown(transport: Transport) -> None:
    transport.watch.fault = Fault(
        f"This process was started by rank {transport.rank}, and is no rank itself.\n"
        "Make collective calls in the rank's own process, not in a loader's worker."
    )


def _take_cores(local_rank: int) -> None:
    """Keep to this rank's share of the cores, if our launcher divided them."""
    count = int(os.environ.get(CORES_VARIABLE, 0))
    if count and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))[local_rank * count :][:count]
        os.sched_setaffinity(0, cores or os.sched_getaffinity(0))


def _leave(pid: int, sentinel: Sentinel, transport: Transport | None = None) -> None:
    if os.getpid() == pid:
        try:
            if transport:
                transport.close()
        finally:
            sentinel.dismiss()


def current() -> Job:
    if _job is None:
        init()
    assert _job is not None
    return _job


def rank() -> int:
    """This process's number in the job, from 0."""
    return current().rank


def world_size() -> int:
    """How many ranks the job has. Plain `python train.py` has one."""
    return current().size


def device() -> torch.device:
    """Where this rank computes."""
    return current().device
