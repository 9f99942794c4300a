"""`meshwright run`: torchrun's agent and rendezvous, with our care for the ranks."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import DistError, PrefixStore  # type: ignore[attr-defined]
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from meshwright.comm import network
from meshwright.comm.first_cause import FOLLOWER_CODE
from meshwright.comm.launch import describe_exit, rank_environment
from meshwright.comm.sentinel import Sentinel
from meshwright.errors import CommunicationError

_SETTINGS = {
    # The agent would pass SIGTERM to a loader's workers too, and so would SIGUSR1; we pass them on.
    "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGINT,SIGHUP,SIGQUIT",
    # With a shared store, a host that joins in a later round never learns the store's address.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


@dataclass(frozen=True)
class Hosts:
    """How the hosts of a job find each other, in torchrun's terms."""

    fewest: int = 1
    most: int = 1
    backend: str = "static"
    endpoint: str = ""
    job_name: str = "none"
    own_address: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def rendezvous(self) -> rendezvous.RendezvousHandler:
        if self.most == 1:
            return _Loopback()
        return get_rendezvous_handler(
            rendezvous.RendezvousParameters(
                self.backend,
                self.endpoint,
                self.job_name,
                self.fewest,
                self.most,
                self.own_address or self._address_towards_endpoint(),
                **self.settings,
            )
        )

    def _address_towards_endpoint(self) -> str | None:
        """torchrun would give out this host's name, which the others often cannot resolve."""
        target = network.resolve(parse_rendezvous_endpoint(self.endpoint, 0)[0])
        return target and network.address_towards(target)


class _Loopback(StaticTCPRendezvous):
    def __init__(self) -> None:
        super().__init__(network.LOOPBACK, 0, 0, 1, uuid.uuid4().hex, timeout=600)

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        """Each attempt has a new store, so a script that makes its own group finds no old keys."""
        self._server = network.loopback_store()
        address = rendezvous.RendezvousStoreInfo(network.LOOPBACK, self._server.port)
        return rendezvous.RendezvousInfo(PrefixStore(self.run_id, self._server), 0, 1, address)


class _Agent(LocalElasticAgent):
    """It overrides the two methods that torchrun documents for extension."""

    def __init__(self, spec: WorkerSpec, grace: float) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        self.sentinels: list[Sentinel] = []
        self._ranks: list[int] = []
        self._grace, self._deadline, self._restarts = grace, math.inf, 0

    def pass_on(self, number: int, _: object) -> None:
        if number == signal.SIGTERM:
            self._deadline = min(self._deadline, time.monotonic() + self._grace)
            if not self._ranks:
                raise SignalException("stopped", signal.SIGTERM)
        for pid in self._ranks:
            with contextlib.suppress(OSError):
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # still our child
                os.kill(pid, number)

    def clear_up(self) -> None:
        self._ranks = []
        while self.sentinels:
            self.sentinels.pop().wait()

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.clear_up()
        pids: dict[int, int] = super()._start_workers(worker_group)
        self._ranks = list(pids.values())
        self.sentinels = [Sentinel(pid, os.getpid(), speaks=at == 0) for at, pid in pids.items()]
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result: RunResult = super()._monitor_workers(worker_group)
        if time.monotonic() > self._deadline:
            _say(f"the ranks did not stop within {self._grace:g} seconds of SIGTERM")
            raise SignalException("stopped", signal.SIGKILL)
        if result.state.name != "HEALTHY":
            self._ranks = []
        if result.failures:
            rank, code = _first_failure({r: f.exitcode for r, f in result.failures.items()})
            most, self._restarts = worker_group.spec.max_restarts, self._restarts + 1
            goes_on = self._restarts <= most and self._deadline == math.inf
            plan = f"; restart {self._restarts} of {most}" if goes_on else ""
            _say(f"rank {rank} {describe_exit(code)}{plan}")
            if not goes_on:
                raise _Ended(code if code > 0 else 128 - code)
        return result


def _first_failure(codes: dict[int, int]) -> tuple[int, int]:
    """The agent stops the other ranks once one has failed, and lists those last."""
    causes = {rank: code for rank, code in codes.items() if code != FOLLOWER_CODE}
    if set(causes.values()) <= {-signal.SIGTERM} and causes != codes:
        return next(rank for rank in codes if rank not in causes), 1  # it is on another host
    # A rank that was killed cannot speak, so another reports it, and may be seen to exit first.
    killed = [rank for rank, code in causes.items() if code < 0 and code != -signal.SIGTERM]
    rank = next(iter(killed or causes))
    return rank, causes[rank]


class _Ended(Exception):
    """The job has failed for good, with this exit code."""


def _say(text: str) -> None:
    print(f"meshwright: {text}", file=sys.stderr, flush=True)


def launch(count: int, arguments: Sequence[str], hosts: Hosts, restarts: int, grace: float) -> int:
    """Run Python with `arguments` on `count` ranks of this host. Returns the exit code."""
    # The ranks print their own errors; the agent's account of them only buries those.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with network.environment(rank_environment(count, hosts.most == 1) | _SETTINGS):
        try:
            return _run(count, arguments, hosts, restarts, grace)
        except SignalException as stop:
            return 128 + (signal.SIGTERM if stop.sigval == signal.SIGKILL else stop.sigval)
        except (rendezvous.RendezvousError, DistError, OSError) as error:
            detail = f"{type(error).__name__}: {error.__cause__ or error}".splitlines()[0]
            raise CommunicationError(
                f"The hosts could not meet, or lost each other, at {hosts.endpoint}: {detail}\n"
                "Start the same command on each, and check that they reach that address."
            ) from None


def _run(count: int, arguments: Sequence[str], hosts: Hosts, restarts: int, grace: float) -> int:
    spec = WorkerSpec(
        role="meshwright",
        local_world_size=count,
        entrypoint=sys.executable,
        args=("-u", *arguments),
        rdzv_handler=hosts.rendezvous(),
        max_restarts=restarts,
    )
    agent = _Agent(spec, grace)
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, agent.pass_on)
    try:
        agent.run()
    except _Ended as end:
        return int(end.args[0])
    finally:
        agent.clear_up()
    spec.rdzv_handler.shutdown()
    return 0
