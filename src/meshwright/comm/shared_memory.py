"""The transport for CPU ranks on one Linux host.

Each ordered pair of ranks has a mailbox with two slots. In a round, both ranks of a pair fill a
slot, post, and read the other's. A rank that has the peer's post for one round knows that the peer
has read the round before, so the other slot is free and nothing needs acknowledging.
"""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import os
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import Tensor

from meshwright.comm.semaphore import SEMAPHORE_BYTES, Semaphore
from meshwright.comm.transport import (
    HEADER_BYTES,
    Fold,
    Parcels,
    Transport,
    Wait,
    aligned,
    combine,
    done,
)
from meshwright.layout.boxes import contiguous_strides

# A failure is posted out of turn, so more headers than slots may be unread.
_HEADERS = 8
_CONTROL_BYTES = SEMAPHORE_BYTES + _HEADERS * HEADER_BYTES
_SPIN_SECONDS = 0.02
_WATCH_SECONDS = 0.2

_strides = functools.lru_cache(maxsize=4096)(contiguous_strides)
# A piece of a tensor, the same piece of what it is reduced with, and its place in the slot.
_Piece = tuple[Tensor, Tensor, int]


def host_identity() -> tuple[str, ...] | None:
    """Equal on ranks that can open each other's memory; None where there is no way to."""
    if sys.platform != "linux":
        return None
    namespaces = (os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "net"))
    return (Path("/proc/sys/kernel/random/boot_id").read_text(), str(os.getuid()), *namespaces)


def _map_together(transport: Transport, size: int) -> mmap.mmap:
    """Anonymous memory: no limit on /dev/shm holds it back, and a kill leaves nothing behind."""
    with transport.together():
        descriptor = os.memfd_create("meshwright") if transport.rank == 0 else -1
        if transport.rank == 0:
            os.ftruncate(descriptor, size)
        path = transport.broadcast(f"/proc/{os.getpid()}/fd/{descriptor}", "share memory")
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        transport.barrier("share memory")
    if transport.rank == 0:
        os.close(descriptor)
    return memory


class _Mailbox:
    """One direction of a pair, as one of its two ranks sees it."""

    def __init__(self, base: int, start: int, slot_bytes: int) -> None:
        self.semaphore = Semaphore(base + start)
        self.count = 0
        self.headers = [start + SEMAPHORE_BYTES + i * HEADER_BYTES for i in range(_HEADERS)]
        self.slots = [start + _CONTROL_BYTES + i * slot_bytes for i in range(2)]


class SharedMemoryTransport(Transport):
    name = "shared-memory"
    shares_memory = True

    def __init__(self, bootstrap: Transport, timeout: timedelta | None) -> None:
        super().__init__(bootstrap.rank, bootstrap.size)
        self._timeout = timeout.total_seconds() if timeout else math.inf
        # Small enough to stay in the cache between the writer and the reader.
        self._slot_bytes = aligned(max((2 << 20) // self.size, 1 << 17))
        stride = _CONTROL_BYTES + 2 * self._slot_bytes
        self._memory = _map_together(bootstrap, stride * self.size**2)
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._typed = functools.cache(whole.view)

        def mailbox(sender: int, receiver: int) -> _Mailbox:
            start = (sender * self.size + receiver) * stride
            return _Mailbox(whole.data_ptr(), start, self._slot_bytes)

        self._out = {peer: mailbox(self.rank, peer) for peer in self.peers}
        self._in = {peer: mailbox(peer, self.rank) for peer in self.peers}
        for box in self._in.values():
            box.semaphore.create()
        ranks = bootstrap.gather_objects((os.getpid(), os.sched_getaffinity(0)), "join")
        self._processes = [psutil.Process(pid) for pid, _ in ranks]
        # With more ranks than cores, a spinning rank would hold up the one that it waits for.
        cores = set().union(*(cores for _, cores in ranks))
        self._spin = _SPIN_SECONDS if len(cores) >= self.size else 0

    def share(self, size: int) -> Tensor:
        return torch.frombuffer(_map_together(self, size), dtype=torch.uint8)

    def _post(self, peer: int, header: bytes) -> None:
        box = self._out[peer]
        start = box.headers[box.count % _HEADERS]
        self._memory[start : start + len(header) + 2] = len(header).to_bytes(2, "little") + header
        box.count += 1
        box.semaphore.post()

    def _fetch(self, peer: int) -> bytes:
        box = self._in[peer]
        if not box.semaphore.take(self._spin, _WATCH_SECONDS):
            self._watch(peer)
        start = box.headers[box.count % _HEADERS] + 2
        box.count += 1
        return self._memory[
            start : start + int.from_bytes(self._memory[start - 2 : start], "little")
        ]

    def _watch(self, peer: int) -> None:
        """Wait for as long as the peer lives."""
        deadline = time.monotonic() + self._timeout
        while True:
            alive = _is_alive(self._processes[peer])
            if self._in[peer].semaphore.take(0, _WATCH_SECONDS):
                return
            if not alive:
                raise self._gone(peer, "exited")
            if time.monotonic() > deadline:
                raise self._gone(peer, f"was silent for {self._timeout:g} seconds")

    def _exchange(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        schedule = {}
        for peer in peers:
            given, targets = sends.get(peer, ()), receives.get(peer, ())
            starts = fold.starts if fold and peer == peers[0] else targets
            outgoing, incoming = self._rounds(given, given), self._rounds(targets, starts)
            schedule[peer] = list(itertools.zip_longest(outgoing, incoming, fillvalue=()))
        turn = 0
        while peers:
            for peer in peers:
                box = self._out[peer]
                for piece, _, offset in schedule[peer][turn][0]:
                    self._staged(piece, box.slots[box.count % 2] + offset).copy_(piece)
                self._post(peer, header)
            for peer in peers:
                box = self._in[peer]
                slot = box.slots[box.count % 2]
                if (found := self._fetch(peer)) != header:
                    raise self._refuse(header, {peer: found})
                for piece, start, offset in schedule[peer][turn][1]:
                    if fold is None:
                        piece.copy_(self._staged(piece, slot + offset))
                    else:
                        combine(fold.reduction, start, self._staged(piece, slot + offset), piece)
            turn += 1
            peers = [peer for peer in peers if turn < len(schedule[peer])]
        return done

    def _staged(self, like: Tensor, offset: int) -> Tensor:
        shape = like.shape
        typed: Tensor = self._typed(like.dtype)
        return typed.as_strided(shape, _strides(shape), offset // like.itemsize)

    def _rounds(self, tensors: Sequence[Tensor], starts: Sequence[Tensor]) -> list[list[_Piece]]:
        """Pack tensors into slots. It depends on their shapes alone, so both sides agree."""
        rounds: list[list[_Piece]] = [[]]
        used = 0
        for tensor, start in zip(tensors, starts, strict=True):
            fits = tensor.nbytes <= self._slot_bytes
            for piece, other in [(tensor, start)] if fits else self._cut(tensor, start):
                if used + piece.nbytes > self._slot_bytes:
                    rounds.append([])
                    used = 0
                rounds[-1].append((piece, other, used))
                used += aligned(piece.nbytes)
        return rounds

    def _cut(self, tensor: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rows = self._slot_bytes // (tensor.nbytes // len(tensor))
        if rows:
            yield from zip(tensor.split(rows), other.split(rows), strict=True)
        else:
            for pair in zip(tensor, other, strict=True):
                yield from self._cut(*pair)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
