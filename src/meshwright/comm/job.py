"""Joining the job: this process's rank, device and transport."""

from __future__ import annotations

import atexit
import os
import platform
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from meshwright.comm.allocator import keep_freed_memory
from meshwright.comm.distributed import DistributedTransport
from meshwright.comm.shared_memory import SharedMemoryTransport, host_identity
from meshwright.comm.transport import Transport
from meshwright.errors import CommunicationError

TRANSPORT_VARIABLE = "MESHWRIGHT_TRANSPORT"
LAUNCHER_VARIABLE = "MESHWRIGHT_LAUNCHER"
CORES_VARIABLE = "MESHWRIGHT_CORES_PER_RANK"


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

    A `torch.distributed` group that already exists is adopted. `timeout`, in seconds, is how long
    a rank waits for another that is alive but silent.

    >>> init()
    >>> rank(), world_size()
    (0, 1)
    """
    global _job
    if _job is not None:
        return
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    _take_cores(local_rank)
    if LAUNCHER_VARIABLE in os.environ:
        _follow_launcher(int(os.environ.pop(LAUNCHER_VARIABLE)))
    own_device = torch.device("cpu")
    if torch.cuda.is_available():
        own_device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(own_device)
    else:
        keep_freed_memory()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        backend = "cpu:gloo,cuda:nccl" if own_device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=limit)
        atexit.register(_leave)
    own, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    transport = _connect(own, size, own_device, limit)
    names = transport.gather_objects(host_identity() or platform.node(), "init")
    hosts = tuple(map(list(dict.fromkeys(names)).index, names))
    _job = Job(own, size, own_device, transport, hosts)


def _take_cores(local_rank: int) -> None:
    """Keep to this rank's share of the cores, if our launcher divided them."""
    count = int(os.environ.get(CORES_VARIABLE, 0))
    if count and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))[local_rank * count :][:count]
        os.sched_setaffinity(0, cores or os.sched_getaffinity(0))


def _follow_launcher(pid: int) -> None:
    """A launcher that is killed cannot stop its ranks, so they watch it."""

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(0.5)
        os._exit(1)

    if os.getppid() == pid:
        threading.Thread(target=watch, name="meshwright-watch", daemon=True).start()


def _connect(own: int, size: int, own_device: torch.device, limit: timedelta | None) -> Transport:
    wanted = os.environ.get(TRANSPORT_VARIABLE) or "auto"
    if wanted not in ("auto", "gloo"):
        raise CommunicationError(f"{TRANSPORT_VARIABLE} is {wanted!r}.\nUse 'auto' or 'gloo'.")
    transport = DistributedTransport(own, size, own_device, limit)
    eligible = wanted == "auto" and own_device.type == "cpu" and size > 1
    hosts = set(transport.gather_objects(host_identity() if eligible else None, "init"))
    return (
        SharedMemoryTransport(transport, limit)
        if len(hosts) == 1 and hosts != {None}
        else transport
    )


def _leave() -> None:
    global _job
    _job = None  # our groups must go before the interpreter does, or their threads abort it
    if dist.is_initialized():
        dist.destroy_process_group()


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
