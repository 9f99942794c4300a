"""Finding out where the other ranks are, and choosing a link to each."""

from __future__ import annotations

import atexit
import collections
import contextlib
import itertools
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from meshwright.comm import network
from meshwright.comm.distributed import DistributedLink
from meshwright.comm.link import Link
from meshwright.comm.meeting import Meeting
from meshwright.comm.nccl import Nccl
from meshwright.comm.seat import Seat
from meshwright.comm.shared_memory import SharedMemoryLink, Window, mailbox_bytes, memory_identity
from meshwright.comm.transport import Transport
from meshwright.comm.watch import Watch
from meshwright.comm.wires import Wires
from meshwright.errors import CommunicationError

TRANSPORT_VARIABLE = "MESHWRIGHT_TRANSPORT"
SILENCE_VARIABLE = "MESHWRIGHT_SILENCE"

_SILENCE_SECONDS = 30
_GROUP_LIMIT = timedelta(minutes=2)  # for ranks that have just met to connect by Gloo


class Card(NamedTuple):
    """How a rank introduces itself."""

    host: str
    name: str
    can_share: bool
    wants_gloo: bool
    cores: list[int]
    first_address: str | None  # of rank 0's host, as this rank resolves it
    silence: float
    network: str  # equal on ranks that have one loopback interface
    chosen_gpu: int

    @classmethod
    def own(cls, seat: Seat) -> Card:
        wanted = os.environ.get(TRANSPORT_VARIABLE) or "auto"
        if wanted not in ("auto", "gloo"):
            raise CommunicationError(f"{TRANSPORT_VARIABLE} is {wanted!r}.\nUse 'auto' or 'gloo'.")
        memory, name = memory_identity(), platform.node()
        cores = sorted(os.sched_getaffinity(0)) if memory else []
        address = network.resolve(seat.address)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        facts = cores, address, _silence(), network.identity(), gpu
        return cls(f"{facts[3]} {memory}", name, bool(memory), wanted == "gloo", *facts)


def _silence() -> float:
    text = os.environ.get(SILENCE_VARIABLE) or str(_SILENCE_SECONDS)
    with contextlib.suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise CommunicationError(f"{SILENCE_VARIABLE} is {text!r}.\nGive seconds, from 1.")


class Roster:
    """All ranks' cards."""

    def __init__(self, rank: int, cards: Sequence[Card]) -> None:
        self.rank, self.cards = rank, cards
        numbers: dict[str, int] = {}
        self.hosts = tuple(numbers.setdefault(card.host, len(numbers)) for card in cards)
        self.neighbours = [r for r, host in enumerate(self.hosts) if host == self.hosts[rank]]
        self.silence = cards[0].silence

    def gpu(self, count: int) -> int:
        """Which of the `count` that this rank sees is its own. A launcher may show it one."""
        if any(self.cards[peer].chosen_gpu for peer in self.neighbours):  # by Ray, or by the script
            return self.cards[self.rank].chosen_gpu
        return self.neighbours.index(self.rank) % count

    def interface(self) -> tuple[str, str]:
        if len({card.network for card in self.cards}) == 1:
            return network.LOOPBACK_INTERFACE, network.LOOPBACK
        addresses = (card.first_address for card in (self.cards[self.rank], *self.cards))
        return network.interface_towards(next(filter(None, addresses), None))

    def host_names(self, addresses: Sequence[str]) -> list[str]:
        """Containers on one machine may have one name."""
        names = collections.Counter(name for _, name in {card[:2] for card in self.cards})
        return [
            card.name if names[card.name] == 1 else f"{card.name} ({address})"
            for card, address in zip(self.cards, addresses, strict=True)
        ]


def connect(
    meeting: Meeting, roster: Roster, device: torch.device, timeout: timedelta | None
) -> Transport:
    rank, size, near = roster.rank, len(roster.cards), roster.neighbours
    _allow_sockets(size)
    interface, address = roster.interface()
    doorway = network.Doorway(address)
    is_gloo = any(card.wants_gloo for card in roster.cards)
    # NCCL refuses two ranks on one card.
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    can_share = roster.cards[rank].can_share and len(near) > 1 and not card and not is_gloo
    with contextlib.ExitStack() as stack:
        makes_window = can_share and rank == near[0]
        path = makes_window and stack.enter_context(Window(mailbox_bytes(len(near)))).path
        signs, paths, cards = zip(*meeting.gather([doorway.sign, path, card]), strict=True)
        _refuse_mixed_devices(cards)
        uses_nccl = bool(card) and len(set(cards)) == size and not is_gloo
        names = roster.host_names([sign[0] for sign in signs])
        watch = Watch(rank, names, roster.silence)
        links: list[Link] = []
        if can_share:
            cores = len({core for peer in near for core in roster.cards[peer].cores})
            links.append(SharedMemoryLink(rank, near, paths[near[0]], cores, watch))
        # It comes before Gloo, which would wait for long at a host that it cannot reach.
        wires = doorway.connect(rank, signs)
    # Groups that the user makes later need the interface too.
    os.environ.setdefault(network.INTERFACE_VARIABLE, interface)
    if address == network.LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
        store = PrefixStore("default", meeting.store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(_destroy_default_group, watch, uses_nccl, os.getpid())
    groups = itertools.count()

    def gloo_link(watch: Watch, but: Sequence[int] = (rank,), nccl: Nccl | None = None) -> Link:
        """A group of our own keeps our messages apart from the user's."""
        store = PrefixStore(f"gloo{next(groups)}", meeting.store)
        with _patient_threads(), network.environment({network.INTERFACE_VARIABLE: interface}):
            gloo = dist.ProcessGroupGloo(store, rank, size, _GROUP_LIMIT)
        return DistributedLink([peer for peer in range(size) if peer not in but], gloo, nccl, watch)

    if len(near) < size or not can_share:
        nccl = Nccl(device) if uses_nccl else None
        links.insert(0, gloo_link(watch, near if can_share else [rank], nccl))
    watch.start(Wires(wires), links)
    return Transport(rank, size, links, watch, gloo_link)


def _allow_sockets(ranks: int) -> None:
    """A rank has up to four to each peer, and the usual limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 4 * ranks, hard), hard))


def _refuse_mixed_devices(cards: Sequence[str | None]) -> None:
    kinds = [card is None for card in cards]
    if len(set(kinds)) > 1:
        raise CommunicationError(
            f"Rank {kinds.index(False)} has a GPU, but rank {kinds.index(True)} has none.\n"
            "Give every rank a GPU, or hide them all with CUDA_VISIBLE_DEVICES=."
        )


def _destroy_default_group(watch: Watch, uses_nccl: bool, pid: int) -> None:
    """Its threads would abort the interpreter, but NCCL would wait for ranks that are lost."""
    if dist.is_initialized() and os.getpid() == pid:
        if uses_nccl and watch.has_failed:
            sys.stdout.flush()
            os._exit(1)
        dist.destroy_process_group()


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start in the block do not preempt others when they wake.

    Gloo's socket thread spins on a lock that the calling thread holds. If it takes the caller's
    core, each message loses a whole time slice.
    """
    changes = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # a sandbox may refuse, which only costs time
            if changes:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
