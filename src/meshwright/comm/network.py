"""Which address a rank listens on, and the sockets between ranks that carry their heartbeats."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from meshwright.errors import CommunicationError

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

_CONNECT_SECONDS = 30
_GREETING_SECONDS = 5
_GREETING_BYTES = 40


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Gloo, NCCL and torchrun take their settings from nowhere else."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def identity() -> str:
    """Equal on ranks that reach each other on loopback."""
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/net')}"


def loopback_store(port: int = 0) -> TCPStore:
    """Where the ranks of one host meet. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


def resolve(name: str) -> str | None:
    """An address by which other hosts could reach `name` too.

    Many systems resolve their own name to loopback.
    """
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]
        return next((a for a in addresses if not ipaddress.ip_address(a).is_loopback), None)
    return None


def address_towards(target: str) -> str:
    """This host's address on the route to `target`. Nothing is sent."""
    with socket.socket(_family(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return str(probe.getsockname()[0])


def interface_towards(target: str | None) -> tuple[str, str]:
    """The name and address of the interface that the user chose, or else that leads to `target`."""
    known = [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    ]
    if chosen := os.environ.get(INTERFACE_VARIABLE):
        fitting = [(chosen, address) for name, address in known if name == chosen.split(",")[0]]
        problem = f"{INTERFACE_VARIABLE} is {chosen!r}, but no such interface has an address here"
    else:
        own = target and address_towards(target)
        fitting = [(name, address) for name, address in known if address == own]
        problem = "The job has several hosts, but knows no address at which they reach each other"
    if not fitting:
        names = ", ".join(dict.fromkeys(name for name, _ in known))
        raise CommunicationError(
            f"{problem}.\nSet {INTERFACE_VARIABLE} to the one that joins the hosts, out of {names}."
        )
    return fitting[0]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Doorway:
    """Listens until every rank has a socket to every other."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server(
            (address, 0), family=_family(address), backlog=socket.SOMAXCONN
        )
        # The token tells our ranks from whatever else finds the port.
        self.sign = (address, self._listener.getsockname()[1], secrets.token_hex(16))

    def connect(self, rank: int, signs: Sequence[tuple[str, int, str]]) -> dict[int, socket.socket]:
        """Every rank calls it, and none returns before all have."""
        wires, peer = {}, 0
        try:
            with self._listener:
                self._listener.settimeout(_CONNECT_SECONDS)
                for peer, (address, port, token) in enumerate(signs[:rank]):
                    wires[peer] = socket.create_connection((address, port), _CONNECT_SECONDS)
                    wires[peer].sendall(f"{token}{rank:08}".encode())
                for peer in range(rank + 1, len(signs)):
                    while peer not in wires:
                        wires |= self._admit()
                for peer in range(rank):
                    if not wires[peer].recv(1):
                        raise ConnectionResetError("it hung up")
        except OSError as error:
            raise CommunicationError(
                f"Rank {rank} at {signs[rank][0]} cannot reach rank {peer} at {signs[peer][0]}: "
                f"{error}.\nThe hosts must reach each other on all TCP ports. "
                f"{INTERFACE_VARIABLE} chooses the interface."
            ) from None
        for wire in wires.values():
            wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire.setblocking(False)
        return wires

    def _admit(self) -> dict[int, socket.socket]:
        wire, _ = self._listener.accept()
        wire.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):
            greeting = wire.recv(_GREETING_BYTES)
            if secrets.compare_digest(greeting[:-8], self.sign[2].encode()):
                wire.sendall(b"\0")
                return {int(greeting[-8:]): wire}
        wire.close()
        return {}
