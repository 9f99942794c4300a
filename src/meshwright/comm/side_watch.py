"""The watch over a transport that another thread uses."""

from __future__ import annotations

from collections.abc import Sequence

from meshwright.comm import faults
from meshwright.comm.link import Link
from meshwright.comm.watch import Waiting, Watch


class SideWatch(Watch):
    """Its waits end only when a process is lost, so a save in flight outlasts an error in training.

    The main watch's thread runs it.
    """

    def __init__(self, main: Watch) -> None:
        super().__init__(main.rank, main.hosts, main.silence)
        self.wires, self._main = main.wires, main

    def attach(self, link: Link) -> None:
        self.links = dict.fromkeys(link.peers, link)
        self._main.asides.append(self)

    def give_up(self, fault: faults.Fault) -> None:
        self.fault = self.fault or fault

    def calls(self, call: bytes, peers: Sequence[int], headers: dict[int, bytes]) -> dict[int, str]:
        found = headers | {self.rank: call}
        return {rank: header.decode(errors="replace") for rank, header in found.items()}

    def _examine(self, waiting: Waiting) -> None:
        loss = self._silent() or self._death()
        if not loss and self.wires.peers[waiting.peer].has_hung_up:
            loss = self._failure() or faults.exited(self._name([waiting.peer]))
        if loss:
            self._lose(loss, waiting)
