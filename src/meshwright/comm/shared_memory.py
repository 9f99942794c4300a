"""The link between CPU ranks on one Linux host.

Each ordered pair of ranks has a mailbox with two slots. In a round, both ranks of a pair fill a
slot, post, and read the other's. A rank that has the peer's post for one round knows that the peer
has read the round before, so the other slot is free and nothing needs acknowledging.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from meshwright.comm.link import (
    HEADER_BYTES,
    Disagreement,
    Fold,
    Link,
    Parcels,
    Wait,
    aligned,
    combine,
    done,
)
from meshwright.comm.semaphore import SEMAPHORE_BYTES, Semaphore
from meshwright.comm.watch import Waiting, Watch
from meshwright.layout.boxes import contiguous_strides

# A failure is posted out of turn, so more headers than slots may be unread.
_HEADERS = 8
_CONTROL_BYTES = SEMAPHORE_BYTES + _HEADERS * HEADER_BYTES
_SPIN_SECONDS = 0.02
_SLEEP_SECONDS = 0.1

_strides = functools.lru_cache(maxsize=4096)(contiguous_strides)
# A piece of a tensor, the same piece of what it is reduced with, and its place in the slot.
_Piece = tuple[Tensor, Tensor, int]


def memory_identity() -> str | None:
    """Equal on a host's ranks that can open each other's memory; None where there is no way to."""
    return f"{os.getuid()} {os.readlink('/proc/self/ns/pid')}" if sys.platform == "linux" else None


class Window:
    """Anonymous memory: no limit on /dev/shm holds it back, and a kill leaves nothing behind.

    Other ranks of the host can map its `path` until the block ends.
    """

    def __init__(self, size: int) -> None:
        self._descriptor = os.memfd_create("meshwright")
        os.ftruncate(self._descriptor, size)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    @staticmethod
    def map(path: str) -> mmap.mmap:
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), 0)


def _slot_bytes(ranks: int) -> int:
    """Small enough to stay in the cache between the writer and the reader."""
    return aligned(max((8 << 20) // ranks, 1 << 17))


def mailbox_bytes(ranks: int) -> int:
    """The size of the window that the ranks of one host need."""
    return (_CONTROL_BYTES + 2 * _slot_bytes(ranks)) * ranks**2


class _Mailbox:
    """One direction of a pair, as one of its two ranks sees it."""

    def __init__(self, base: int, start: int, slot_bytes: int) -> None:
        self.semaphore = Semaphore(base + start)
        self.count = 0
        self.headers = [start + SEMAPHORE_BYTES + i * HEADER_BYTES for i in range(_HEADERS)]
        self.slots = [start + _CONTROL_BYTES + i * slot_bytes for i in range(2)]


class SharedMemoryLink(Link):
    name = "shared-memory"

    def __init__(
        self, rank: int, ranks: Sequence[int], path: str, cores: int, watch: Watch
    ) -> None:
        """`ranks` share `cores` and the window at `path`. None may post before all are built."""
        self.peers, self._watch = [peer for peer in ranks if peer != rank], watch
        self._slot_bytes = _slot_bytes(len(ranks))
        self._memory = Window.map(path)
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._typed = functools.cache(whole.view)

        def mailbox(sender: int, receiver: int) -> _Mailbox:
            number = ranks.index(sender) * len(ranks) + ranks.index(receiver)
            start = number * len(whole) // len(ranks) ** 2
            return _Mailbox(whole.data_ptr(), start, self._slot_bytes)

        self._out = {peer: mailbox(rank, peer) for peer in self.peers}
        self._in = {peer: mailbox(peer, rank) for peer in self.peers}
        for box in self._in.values():
            box.semaphore.create()
        # With more ranks than cores, a spinning rank would hold up the one that it waits for.
        self._spin = _SPIN_SECONDS if cores >= len(ranks) else 0

    def post(self, peer: int, header: bytes) -> None:
        box = self._out[peer]
        start = box.headers[box.count % _HEADERS]
        self._memory[start : start + len(header) + 2] = len(header).to_bytes(2, "little") + header
        box.count += 1
        box.semaphore.post()

    def fetch(self, peer: int, call: bytes, peers: Sequence[int]) -> bytes:
        box = self._in[peer]
        if not box.semaphore.take(self._spin, _SLEEP_SECONDS):
            self._wait(Waiting(peer, call, peers))
        start = box.headers[box.count % _HEADERS] + 2
        box.count += 1
        return self._memory[
            start : start + int.from_bytes(self._memory[start - 2 : start], "little")
        ]

    def _wait(self, waiting: Waiting) -> None:
        watch = self._watch
        watch.waiting = waiting
        try:
            while not self._in[waiting.peer].semaphore.take(0, _SLEEP_SECONDS):
                if watch.fault:
                    raise watch.error()
        finally:
            watch.waiting = None

    def counts(self, peer: int) -> tuple[int, int]:
        return self._out[peer].count, self._in[peer].count

    def exchange(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        schedule, starts = {}, fold and fold.starts
        for peer in peers:
            given, targets = sends.get(peer, ()), receives.get(peer, ())
            outgoing = self._rounds(given, given)
            incoming = self._rounds(targets, targets and (starts or targets))
            starts = None if targets else starts
            schedule[peer] = list(itertools.zip_longest(outgoing, incoming, fillvalue=()))
        turn = 0
        while peers:
            for peer in peers:
                box = self._out[peer]
                for piece, _, offset in schedule[peer][turn][0]:
                    self._staged(piece, box.slots[box.count % 2] + offset).copy_(piece)
                self.post(peer, header)
            for peer in peers:
                box = self._in[peer]
                slot = box.slots[box.count % 2]
                if (found := self.fetch(peer, header, peers)) != header:
                    raise Disagreement(header, {peer: found})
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
