"""The side channel between ranks: their heartbeats, and short notices that need no answer."""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright.comm.sentinel import RUNNING, STOPPED


@dataclass
class Peer:
    wire: socket.socket
    heard_at: float = 0
    is_stopped: bool = False
    has_hung_up: bool = False
    said: dict[str, Any] = field(default_factory=dict)  # the last notice of each kind
    unread: bytes = b""


class Wires:
    def __init__(self, wires: Mapping[int, socket.socket]) -> None:
        self.peers = {rank: Peer(wire) for rank, wire in wires.items()}
        # It runs only while this process does, so a job that is suspended as a whole can resume.
        self.clock = 0.0
        self._read_at = time.monotonic()
        self.sending = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._bell, rung = socket.socketpair()
        self._selector.register(rung, selectors.EVENT_READ)
        for rank, wire in wires.items():
            self._selector.register(wire, selectors.EVENT_READ, rank)

    def tell(self, kind: str, content: Any, ranks: Iterable[int] | None = None) -> None:
        line = json.dumps([kind, content]).encode() + b"\n"
        with self.sending:
            for rank in self.peers if ranks is None else ranks:
                with contextlib.suppress(OSError):  # the reader finds out what became of it
                    self.peers[rank].wire.sendall(line)

    def said(self, kind: str) -> dict[int, Any]:
        return {rank: peer.said[kind] for rank, peer in self.peers.items() if kind in peer.said}

    def have_said(self, *kinds: str) -> bool:
        """Whether every peer has sent one of these notices, or is gone."""
        return all(p.has_hung_up or any(k in p.said for k in kinds) for p in self.peers.values())

    def listen(self, seconds: float) -> Iterator[tuple[str, Any]]:
        """Wait for some seconds at most, and give the notices that have come."""
        ready = self._selector.select(seconds)
        now = time.monotonic()
        self.clock, self._read_at = self.clock + min(now - self._read_at, 2 * seconds), now
        for key, _ in ready:
            if key.data is not None:
                yield from self._read(self.peers[key.data])

    def _read(self, peer: Peer) -> Iterator[tuple[str, Any]]:
        try:
            data = peer.wire.recv(1 << 16)
        except ConnectionError:
            data = b""
        except OSError:  # no route, or no answer: that is silence
            self._selector.unregister(peer.wire)
            return
        if not data:
            self._selector.unregister(peer.wire)
            peer.has_hung_up = True
            return
        peer.is_stopped = data.endswith(STOPPED)
        if data.strip(STOPPED):
            peer.heard_at = self.clock
        *lines, peer.unread = (peer.unread + data.translate(None, RUNNING + STOPPED)).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # cut short by a full buffer
                kind, content = json.loads(line)
                peer.said[kind] = content
                yield kind, content

    def ring(self) -> None:
        """Make `listen` return at once, from now on."""
        self._bell.send(b"\0")

    def abandon(self) -> None:
        """Leave the sockets open until the process ends, so that peers see when that is."""
        for peer in self.peers.values():
            peer.wire.detach()
        for key in list(self._selector.get_map().values()):
            if key.data is None and isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._bell.close()
        self._selector.close()
