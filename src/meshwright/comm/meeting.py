"""How ranks find each other before they have a transport: by way of a key-value store."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from meshwright.comm.faults import name_ranks
from meshwright.comm.network import LOOPBACK, loopback_store
from meshwright.comm.seat import Seat, torchrun_agent
from meshwright.errors import CommunicationError

JOIN_LIMIT = timedelta(minutes=30)
_NOTICE_SECONDS = 60


def open_store(seat: Seat, limit: timedelta) -> Store:
    try:
        if seat.has_agent_store:  # it was there before this rank, so waiting for it is in vain
            socket.create_connection((seat.address, seat.port), limit.total_seconds()).close()
        if seat.hosts_store and seat.address in (LOOPBACK, "localhost"):
            return loopback_store(seat.port)
        return TCPStore(seat.address, seat.port, is_master=seat.hosts_store, timeout=limit)
    except (OSError, DistError) as error:
        action = "listen" if seat.hosts_store else "reach the other ranks"
        advice = "MASTER_ADDR must name rank 0's host, and MASTER_PORT a port that is free there."
        if seat.has_agent_store:
            advice = "The launcher has ended, or its host cannot be reached at that address."
        raise CommunicationError(
            f"Rank {seat.rank} cannot {action} at {seat.address}:{seat.port}: "
            f"{str(error).splitlines()[0]}\n{advice}"
        ) from None


class Meeting:
    """torchrun keeps one store over all restarts, so each attempt first agrees on fresh keys."""

    def __init__(self, store: Store, seat: Seat, limit: timedelta) -> None:
        self._seat, self._limit, self._rounds = seat, limit.total_seconds(), itertools.count()
        lobby = PrefixStore(f"meshwright/{seat.job_name}", store)
        # An invitation says how many tickets were drawn before it, so an old one fits no ticket.
        ticket, attempt = lobby.add("tickets", 1), secrets.token_hex(8)

        def invite() -> bool:
            lobby.set("invitation", f"{lobby.add('tickets', 0)} {attempt}")
            return lobby.add(f"{attempt}/guests", 0) >= seat.size - 1

        def absent() -> list[int]:
            return [r for r in range(1, seat.size) if not lobby.check([f"{attempt}/guest/{r}"])]

        def is_invited() -> bool:
            return lobby.check(["invitation"]) and int(lobby.get("invitation").split()[0]) >= ticket

        if seat.rank == 0:
            self._poll(invite, absent)
        else:
            self._poll(is_invited, lambda: [0])
            attempt = lobby.get("invitation").split()[1].decode()
            lobby.set(f"{attempt}/guest/{seat.rank}", "")
            lobby.add(f"{attempt}/guests", 1)
        self.store = PrefixStore(attempt, lobby)

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`, as JSON returns it."""
        name, size = str(next(self._rounds)), self._seat.size
        keys = [f"{name}/{rank}" for rank in range(size)]
        self.store.set(keys[self._seat.rank], json.dumps(item))
        self.store.add(name, 1)
        self._poll(
            lambda: self.store.add(name, 0) >= size,
            lambda: [r for r in range(1, size) if not self.store.check([f"guest/{r}"])],
        )
        return [json.loads(value) for value in self.store.multi_get(keys)]

    def _poll(self, is_over: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        start, checks = time.monotonic(), 0
        while not is_over():
            waited = time.monotonic() - start
            time.sleep(min(0.002 + waited / 20, 0.1))
            if waited < checks + 1:
                continue
            checks += 1
            advice = "Every rank must run the same script, and use meshwright in it."
            if _has_lost_a_sibling():
                who = name_ranks(absent() or range(self._seat.size))
                raise CommunicationError(f"{who} exited or has yet to join the job.\n{advice}")
            if waited > self._limit:
                who = name_ranks(absent() or range(self._seat.size))
                raise CommunicationError(
                    f"{who} did not join the job within {self._limit:g} seconds.\n{advice}"
                )
            missing = absent() if checks == _NOTICE_SECONDS else []
            if missing and self._seat.rank == (1 if 0 in missing else 0):
                who = name_ranks(missing).lower()
                print(f"meshwright: still waiting for {who} to join", file=sys.stderr)


def _has_lost_a_sibling() -> bool:
    """To torchrun, a rank that exits with 0 before it joins is no failure."""
    if (agent := torchrun_agent()) is None:
        return False
    ranks = 0
    for child in agent.children():
        with contextlib.suppress(psutil.Error, OSError):
            ranks += os.getsid(child.pid) == child.pid and child.status() != psutil.STATUS_ZOMBIE
    return ranks < int(os.environ.get("LOCAL_WORLD_SIZE", 0))
