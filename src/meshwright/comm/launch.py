"""Starting ranks on this host, with torchrun's agent."""

from __future__ import annotations

import os
import socket
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from meshwright.comm.job import CORES_VARIABLE, LAUNCHER_VARIABLE
from meshwright.errors import ArgumentError

LOOPBACK = "127.0.0.1"


def rank_environment(count: int) -> dict[str, str]:
    """Variables that divide this host's cores among `count` ranks, and keep them on loopback."""
    if not isinstance(count, int) or count < 1:
        raise ArgumentError(f"The number of ranks must be a whole number from 1, but is {count!r}.")
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Two threads of one core share its arithmetic units, so a rank gets a thread per core.
    threads = usable * (psutil.cpu_count(logical=False) or usable) // (os.cpu_count() or usable)
    defaults = {
        "OMP_NUM_THREADS": str(max(threads // count, 1)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    # Slivers in glibc's thread cache keep freed tensors from being reused, so the heap would creep.
    defaults["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
    if "OMP_NUM_THREADS" not in os.environ:
        defaults[CORES_VARIABLE] = str(threads // count)
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | {LAUNCHER_VARIABLE: str(os.getpid())}


def loopback_store() -> TCPStore:
    """Where the ranks meet. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def launch(count: int, arguments: Sequence[str]) -> dict[int, int]:
    """Run Python with `arguments` on `count` ranks. Returns the exit codes of those that failed."""
    from torch.distributed.elastic.agent.server.api import WorkerSpec
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    store = loopback_store()

    class Loopback(StaticTCPRendezvous):
        def next_rendezvous(self) -> RendezvousInfo:
            address = RendezvousStoreInfo(LOOPBACK, store.port)
            return RendezvousInfo(PrefixStore(self.run_id, store), 0, 1, address)

    spec = WorkerSpec(
        role="meshwright",
        local_world_size=count,
        entrypoint=sys.executable,
        args=("-u", *arguments),
        rdzv_handler=Loopback(LOOPBACK, store.port, 0, 1, uuid.uuid4().hex, timeout=600),
        max_restarts=0,
    )
    with _environment(rank_environment(count)):
        result = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=os.devnull)).run()
    return {rank: failure.exitcode for rank, failure in result.failures.items()}
