"""A thread that ends, with an error, each wait that could never end otherwise.

A wait costs it nothing until the wait is long. Then it looks at what became of the other ranks, and
sends a probe along the chain of ranks that wait for each other: one that comes back is a deadlock.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright import internals
from meshwright.comm import faults
from meshwright.comm.link import Link
from meshwright.comm.wires import Wires
from meshwright.errors import CommunicationError

TICK_SECONDS = 0.2
_ANSWER_SECONDS = 2  # for a peer's thread to say something that it is about to say
_GRACE_SECONDS = 3  # for this rank to run into a fault by itself
_FAREWELL_SECONDS = 10


@dataclass(slots=True)
class Waiting:
    peer: int
    call: bytes
    peers: Sequence[int]  # all whose headers the call fetches; none, while it waits for data
    thread: int = field(default_factory=threading.get_ident)
    since: float | None = None
    probed_at: float = 0


def until(condition: Callable[[], Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class Watch:
    wires: Wires

    def __init__(self, rank: int, hosts: Sequence[str], silence: float) -> None:
        self.rank, self.hosts = rank, hosts
        self.links: dict[int, Link] = {}
        self.waiting: Waiting | None = None
        self.fault: faults.Fault | None = None  # once it is set, nothing more can be exchanged
        self.has_failed = False
        self.refusals = 0
        self.on_stranded: Callable[[CommunicationError], None] = lambda _: None
        self.asides: list[Watch] = []
        self.silence, self.timeout = silence, math.inf
        self._owner = threading.get_ident()
        self._is_running, self._is_aware = True, False
        self._stranded_at = math.inf
        self._answered = -1
        self._released: set[int] = set()
        self._thread = threading.Thread(target=self._run, name="meshwright-watch", daemon=True)

    def start(self, wires: Wires, links: Sequence[Link]) -> None:
        self.wires = wires
        self.links = {peer: link for link in links for peer in link.peers}
        self._thread.start()

    def error(self, detail: str = "") -> CommunicationError:
        """For the wait that the fault ended, or that broke with `detail`."""
        until(lambda: self.fault, _ANSWER_SECONDS)
        if self.fault is None and (waiting := self.waiting):
            self._lose(faults.unreachable(self._name([waiting.peer]), detail), waiting)
        self._is_aware = True
        return (self.fault or faults.Fault(detail)).error()

    def give_up(self, fault: faults.Fault) -> None:
        """Every wait of the job ends with this error."""
        if self.fault is None and self.links:
            self.wires.tell("fault", fault)
            self.fault = fault

    def calls(self, call: bytes, peers: Sequence[int], headers: dict[int, bytes]) -> dict[int, str]:
        """Each rank's call and line, once their headers have differed. Headers hold no lines."""
        own, self._answered = faults.located(call, threading.get_ident()), self.refusals
        self.wires.tell("call", [self.refusals, own])

        def told() -> dict[int, str]:
            said = self.wires.said("call").items()
            return {rank: text for rank, (number, text) in said if number == self.refusals}

        until(lambda: told().keys() >= set(peers), _ANSWER_SECONDS)
        bare = {rank: header.decode(errors="replace") for rank, header in headers.items()}
        return bare | told() | {self.rank: own}

    def announce_exit(self) -> None:
        """This rank will make no more calls."""
        self._is_aware = True
        for peer, link in self.links.items():
            self.wires.tell("exited", link.counts(peer)[0], [peer])

    def leave(self) -> None:
        """Gloo drops what a rank has sent if it exits too soon, so it asks its peers first."""
        self.announce_exit()

        def is_released() -> bool:
            return self.fault is not None or self.wires.have_said("released", "exited", "failed")

        until(is_released, 0 if self.has_failed else _FAREWELL_SECONDS)
        self._is_running = False
        self.wires.ring()
        self._thread.join()
        self.wires.abandon()
        self.fault = self.fault or faults.Fault(f"Rank {self.rank} has left the job, to exit.")

    def _run(self) -> None:
        while self._is_running:
            for kind, content in self.wires.listen(TICK_SECONDS):
                if kind == "probe":
                    self._follow(**content)
                elif kind == "failed":
                    self.wires.tell("noted", None)
                elif kind == "fault":
                    self.fault = self.fault or faults.Fault(*content)
            watches = self, *self.asides
            for watch in watches:
                watch._tend()
            if not self._is_aware and not self.has_failed:
                self._rescue()
            for rank in self.wires.said("exited").keys() - self._released:
                if not any(watch.links[rank].is_busy_with(rank) for watch in watches):
                    self._released.add(rank)
                    self.wires.tell("released", None, [rank])

    def _tend(self) -> None:
        if waiting := self.waiting:
            if self.fault is None:
                self._examine(waiting)
            if self.fault is not None:
                self.links[waiting.peer].interrupt()

    def _examine(self, waiting: Waiting) -> None:
        now = self.wires.clock
        if waiting.since is None:
            waiting.since = waiting.probed_at = now
        if loss := self._failure() or self._silent() or self._death() or self._exit(waiting):
            self._lose(loss, waiting)
        elif now - waiting.since > self.timeout:
            self._lose(faults.late(self._name([waiting.peer]), self.timeout), waiting)
        elif now - waiting.probed_at > 4 * TICK_SECONDS:
            waiting.probed_at = now
            self._pass_on(waiting, {}, id(waiting), waiting.since)
        # Ranks that found a mismatch want to show this rank's call too.
        numbers = [number for number, _ in self.wires.said("call").values()]
        if self._answered < self.refusals and self.refusals in numbers:
            self._answered = self.refusals
            self.wires.tell("call", [self.refusals, faults.located(waiting.call, waiting.thread)])

    def _lose(self, loss: faults.Loss, waiting: Waiting) -> None:
        self.give_up(loss.told(self.rank, faults.located(waiting.call, waiting.thread)))

    def _name(self, ranks: Sequence[int]) -> str:
        hosts = ", ".join(dict.fromkeys(self.hosts[rank] for rank in ranks))
        return faults.name_ranks(ranks) + (f" on {hosts}" if len(set(self.hosts)) > 1 else "")

    def _failure(self) -> faults.Loss | None:
        for rank, (_, summary) in self.wires.said("failed").items():
            return faults.failed(self._name([rank]), summary)
        return None

    def _silent(self) -> faults.Loss | None:
        ranks = [
            rank
            for rank, peer in self.wires.peers.items()
            if self.wires.clock - peer.heard_at > self.silence
            if not peer.has_hung_up and "exited" not in peer.said
        ]
        if stopped := [rank for rank in ranks if self.wires.peers[rank].is_stopped]:
            return faults.frozen(self._name(stopped), self.silence)
        if not ranks:
            return None
        # The others that fell silent with them are a beat behind at most.
        since = self.wires.clock - self.silence * 0.8
        ranks = [r for r, p in self.wires.peers.items() if p.heard_at < since and not p.has_hung_up]
        return faults.silent(self._name(ranks), self.silence)

    def _dead(self) -> list[int]:
        return [r for r, p in self.wires.peers.items() if p.has_hung_up and "exited" not in p.said]

    def _death(self) -> faults.Loss | None:
        return faults.died(self._name(dead)) if (dead := self._dead()) else None

    def _exit(self, waiting: Waiting) -> faults.Loss | None:
        """A rank may exit while others go on, as long as they do not need it."""
        ranks = [
            rank
            for rank, posted in self.wires.said("exited").items()
            if rank >= waiting.peer and rank in waiting.peers
            if self.links[rank].counts(rank)[1] >= posted
        ]
        return faults.exited(self._name(ranks)) if ranks and self.waiting is waiting else None

    def _pass_on(self, waiting: Waiting, calls: dict[str, str], *origin: float) -> None:
        fetched = self.links[waiting.peer].counts(waiting.peer)[1]
        calls = {**calls, str(self.rank): faults.located(waiting.call, waiting.thread)}
        if waiting.peers and self.waiting is waiting:
            probe = {"calls": calls, "origin": origin, "fetched": fetched}
            self.wires.tell("probe", probe, [waiting.peer])

    def _follow(
        self,
        calls: dict[str, str],
        origin: list[float],
        fetched: int = 0,
        collective: tuple[str, int] | None = None,
    ) -> None:
        """Each rank in `calls` cannot go on before the next does; the last waits for this one."""
        waiting, ranks = self.waiting, [int(rank) for rank in calls]
        foreign = None if waiting else faults.foreign_collective(self._owner)
        if collective:
            group, number = collective
            is_owed = internals.collective_counts().get(group, number) < number
        else:
            is_owed = self.links[ranks[-1]].counts(ranks[-1])[0] <= fetched
        if not is_owed or self.waiting is not waiting:
            return
        if ranks[0] == self.rank:
            if waiting and origin == [id(waiting), waiting.since]:
                self.give_up(faults.deadlock(dict(zip(ranks, calls.values(), strict=True))))
        elif waiting and self.rank not in ranks:
            self._pass_on(waiting, calls, *origin)
        elif foreign:
            calls = {**calls, str(self.rank): foreign.call}
            probe = {"calls": calls, "origin": origin, "collective": foreign[1:]}
            self.wires.tell("probe", probe, ranks[:1])

    def _rescue(self) -> None:
        """End a rank of a lost job that is stuck, or busy, where no error of ours can reach it."""
        dead, loss, foreign = self._dead(), self._silent(), None
        if any(self.wires.peers[rank].has_hung_up for rank in self.wires.said("failed")):
            loss = self._failure()
        if dead or self.fault:
            foreign = faults.foreign_collective(self._owner)
            if foreign or any(self.links[rank].is_held_by(rank) for rank in dead):
                loss = loss or self._death()
        if not loss and not foreign:
            self._stranded_at = math.inf
            return
        self._stranded_at = min(self._stranded_at, self.wires.clock)
        if self.wires.clock - self._stranded_at > _GRACE_SECONDS:
            if loss:
                self.give_up(loss.told(self.rank, foreign.call if foreign else None))
            threading.Thread(target=self.on_stranded, args=(self.error(),), daemon=True).start()
