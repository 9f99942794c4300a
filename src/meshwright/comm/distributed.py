"""The link over `torch.distributed`: Gloo between hosts, NCCL between GPUs.

Headers always go by Gloo, from host to host, so checking a call never waits for a GPU. They also
keep NCCL's rules: two ranks start a batch only once both have reached the same call, so they start
their batches in one order, and no send is left without its receive.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm.link import (
    HEADER_BYTES,
    NEVER,
    Disagreement,
    Fold,
    Link,
    Parcels,
    Wait,
    aligned,
    done,
)
from meshwright.comm.nccl import Nccl
from meshwright.comm.watch import Waiting, Watch

PACKED_BELOW = 1 << 18
_HEADER_TAG, _DATA_TAG, _UNUSED_TAG = 0, 1, 2
_CPU = torch.device("cpu")


class DistributedLink(Link):
    """Point-to-point calls on groups of all ranks, so a sub-mesh needs no group of its own.

    Tensors on the GPU go by `nccl`, if it is given. All others go through the host's memory.
    """

    def __init__(self, peers: list[int], gloo: Any, nccl: Nccl | None, watch: Watch) -> None:
        self.name = "nccl" if nccl else "gloo"
        self.peers, self._watch = peers, watch
        self._gloo, self._nccl = gloo, nccl
        self._device = nccl.device if nccl else None
        self._posted, self._fetched = dict.fromkeys(peers, 0), dict.fromkeys(peers, 0)
        # Gloo drops a message whose handle is freed before it is delivered.
        self._headers: dict[int, deque[Any]] = {peer: deque() for peer in peers}
        self._unfinished: dict[object, tuple[list[int], Wait]] = {}
        self._current: Sequence[int] = ()
        self._inboxes = {peer: bytearray(HEADER_BYTES) for peer in peers}
        self._expected = {peer: self._expect(peer) for peer in peers}

    def _expect(self, peer: int) -> Any:
        """Gloo sends only when asked, so asking ahead saves each header half a round trip."""
        inbox = torch.frombuffer(self._inboxes[peer], dtype=torch.uint8)
        # A receive that outlives a profiler would write into its freed records.
        with internals.unprofiled():
            return _attempt(self._gloo.recv, inbox, peer, _HEADER_TAG)

    def _wait(self, work: Any, peer: int, call: bytes, peers: Sequence[int] = ()) -> None:
        watch = self._watch
        watch.waiting = Waiting(peer, call, peers)
        try:
            work.wait(NEVER)
        except RuntimeError as error:
            raise watch.error(str(error)) from None
        finally:
            watch.waiting = None

    def post(self, peer: int, header: bytes) -> None:
        framed = bytearray((len(header).to_bytes(2, "little") + header).ljust(HEADER_BYTES))
        tensor = torch.frombuffer(framed, dtype=torch.uint8)
        self._posted[peer] += 1
        self._headers[peer].append(_attempt(self._gloo.send, tensor, peer, _HEADER_TAG))

    def fetch(self, peer: int, call: bytes, peers: Sequence[int]) -> bytes:
        self._wait(self._expected[peer], peer, call, peers)
        inbox = self._inboxes[peer]
        header = bytes(inbox[2 : 2 + int.from_bytes(inbox[:2], "little")])
        self._fetched[peer] += 1
        self._expected[peer] = self._expect(peer)
        return header

    def counts(self, peer: int) -> tuple[int, int]:
        return self._posted[peer], self._fetched[peer]

    def _flush(self, peers: Sequence[int], call: bytes) -> None:
        for peer in peers:
            while self._headers[peer]:
                self._wait(self._headers[peer].popleft(), peer, call)

    def settle(self, peers: Sequence[int]) -> None:
        for _, wait in list(self._unfinished.values()):
            wait()
        self._flush(peers, b"report an error")

    def exchange(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        self._current = peers
        try:
            own = {peer: header + self._whereabouts(peer, sends, receives) for peer in peers}
            for peer in peers:
                self.post(peer, own[peer])
            wrong = {p: found for p in peers if (found := self.fetch(p, header, peers)) != own[p]}
            # Data moves between ranks that agree, even if a third does not: they wait for it.
            agreeing = [peer for peer in peers if peer not in wrong]
            self._flush(agreeing, header)
            wait = self._start(header, agreeing, sends, receives, fold)
        finally:
            self._current = ()
        if wrong:
            wait()
            raise Disagreement(own[min(wrong)], wrong)
        return wait

    def _whereabouts(self, peer: int, sends: Parcels, receives: Parcels) -> bytes:
        """What one rank sends by NCCL, the other must not expect by Gloo."""
        if self._device is None:
            return b""
        tensors = *sends.get(peer, ()), *receives.get(peer, ())
        size = sum(tensor.nbytes for tensor in tensors if tensor.device == self._device)
        return b" with %d bytes on the GPU" % size if size else b""

    def _start(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        incoming = {p: _Messages(receives.get(p, ()), self._device, not fold) for p in peers}
        outgoing = {p: _Messages(sends.get(p, ()), self._device).filled() for p in peers}
        works: list[tuple[int, Any]] = []
        arriving: list[tuple[int, Tensor]] = []
        leaving: list[tuple[int, Tensor]] = []
        for messages, by_host, by_device in (
            (incoming, self._gloo.recv, arriving),
            (outgoing, self._gloo.send, leaving),
        ):
            for peer in peers:
                for buffer in messages[peer].buffers:
                    if buffer.device == self._device:
                        by_device.append((peer, buffer))
                    else:
                        works.append((peer, _attempt(by_host, buffer, peer, _DATA_TAG)))
        batch = self._nccl.start(leaving, arriving) if self._nccl and arriving + leaving else done
        key = object()

        def wait() -> None:
            if key not in self._unfinished:
                return
            try:
                batch()
                for peer, work in works:
                    self._wait(work, peer, header)
            finally:
                del self._unfinished[key]
            if fold:
                fold.apply({peer: incoming[peer].views for peer in peers}, receives)
            else:
                for messages in incoming.values():
                    messages.deliver()

        self._unfinished[key] = peers, wait
        return wait

    def is_busy_with(self, peer: int) -> bool:
        current = self._current
        return peer in current or any(peer in p for p, _ in list(self._unfinished.values()))

    def is_held_by(self, peer: int) -> bool:
        return self._nccl is not None and self._nccl.is_held_by(peer)

    def interrupt(self) -> None:
        """When any wait times out, Gloo closes all sockets of its group."""
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                never = self._gloo.recv([torch.empty(1)], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Groups must go before the interpreter does, or their threads abort it."""
        for works in self._expected, self._headers, self._unfinished:
            works.clear()
        self._gloo = self._nccl = None


class _Refused:
    """A message to a peer whose socket has closed. That is an error only if it is waited for."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def wait(self, _: timedelta) -> None:
        raise RuntimeError(self._reason)


def _attempt(start: Callable[..., Any], buffer: Tensor, peer: int, tag: int) -> Any:
    try:
        return start([buffer], peer, tag)
    except RuntimeError as error:
        return _Refused(str(error))


class _Messages:
    """Tensors as byte buffers: one for each large tensor, and one per device for the small ones.

    The buffers are on the host, except for the tensors on `device`.
    """

    def __init__(
        self, tensors: Sequence[Tensor], device: torch.device | None, direct: bool = True
    ) -> None:
        self.buffers: list[Tensor] = []
        self.views, self._tensors = list(tensors), tensors
        small: dict[torch.device, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            place = tensor.device if tensor.device == device else _CPU
            if tensor.nbytes < PACKED_BELOW:
                small[place].append(index)
                continue
            is_plain = tensor.is_contiguous() and not tensor.is_conj() and tensor.device == place
            if not (direct and is_plain):
                self.views[index] = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
            self.buffers.append(self.views[index].view(-1).view(torch.uint8))
        for place, indices in small.items():
            sizes = [aligned(tensors[index].nbytes) for index in indices]
            buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=place)
            for index, start in zip(indices, itertools.accumulate(sizes, initial=0), strict=False):
                tensor = tensors[index]
                piece = buffer[start : start + tensor.nbytes]
                self.views[index] = piece.view(tensor.dtype).view(tensor.shape)
            self.buffers += [buffer] if buffer.numel() else []

    def filled(self) -> _Messages:
        for view, tensor in zip(self.views, self._tensors, strict=True):
            if view is not tensor:
                view.copy_(tensor)
        return self

    def deliver(self) -> None:
        for view, tensor in zip(self.views, self._tensors, strict=True):
            if view is not tensor:
                tensor.copy_(view)
