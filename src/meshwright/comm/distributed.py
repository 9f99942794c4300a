"""The transport over `torch.distributed`: Gloo on the host, NCCL between GPUs."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.comm.transport import (
    HEADER_BYTES,
    Fold,
    Parcels,
    Transport,
    Wait,
    aligned,
    combine,
)

_PACKED_BELOW = 1 << 18
_HEADER_TAG, _DATA_TAG = 0, 1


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


class DistributedTransport(Transport):
    """Point-to-point calls on groups of all ranks, so a sub-mesh needs no group of its own."""

    name = "gloo"

    def __init__(
        self, rank: int, size: int, device: torch.device, timeout: timedelta | None
    ) -> None:
        super().__init__(rank, size)
        # Gloo drops a message whose handle is freed before it is delivered.
        self._headers: dict[int, deque[Any]] = defaultdict(deque)
        self._unfinished: dict[int, Wait] = {}
        if size == 1:
            return
        # Groups of our own keep our messages apart from the user's.
        with _patient_threads():
            self._host: Any = dist.new_group(backend="gloo", timeout=timeout)
        if device.type == "cuda":
            self.name = "nccl"
            self._device: Any = dist.new_group(backend="nccl", timeout=timeout)
            # NCCL lets a subset of ranks exchange only once the whole group has made a call.
            dist.all_reduce(torch.zeros(1, device=device), group=self._device)

    @contextlib.contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._gone(peer, "was lost, or timed out,") from error

    def _post(self, peer: int, header: bytes) -> None:
        framed = bytearray((len(header).to_bytes(2, "little") + header).ljust(HEADER_BYTES))
        tensor = torch.frombuffer(framed, dtype=torch.uint8)
        with self._talking_to(peer):
            self._headers[peer].append(self._host.send([tensor], peer, _HEADER_TAG))

    def _fetch(self, peer: int) -> bytes:
        framed = bytearray(HEADER_BYTES)
        with self._talking_to(peer):
            self._host.recv([torch.frombuffer(framed, dtype=torch.uint8)], peer, _HEADER_TAG).wait()
        return bytes(framed[2 : 2 + int.from_bytes(framed[:2], "little")])

    def _flush(self, peer: int) -> None:
        with self._talking_to(peer):
            while self._headers[peer]:
                self._headers[peer].popleft().wait()

    def _drain(self, peers: Sequence[int]) -> None:
        for wait in list(self._unfinished.values()):
            wait()
        super()._drain(peers)
        for peer in peers:
            self._flush(peer)

    def _exchange(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        for peer in peers:
            self._post(peer, header)
        wrong = {peer: found for peer in peers if (found := self._fetch(peer)) != header}
        # Data moves between ranks that agree, even if a third does not: they are waiting for it.
        agreeing = [peer for peer in peers if peer not in wrong]
        for peer in agreeing:
            self._flush(peer)
        outgoing = {peer: _Messages(sends.get(peer, ()), packing=True) for peer in agreeing}
        incoming = {peer: _Messages(receives.get(peer, ()), direct=not fold) for peer in agreeing}
        works = self._start(outgoing, incoming)

        def wait() -> None:
            if self._unfinished.pop(id(works), None) is None:
                return
            for peer, work in works:
                with self._talking_to(peer):
                    work.wait()
            starts = fold.starts if fold else ()
            for peer in agreeing:
                targets = receives.get(peer, ())
                for index, arrived in enumerate(incoming[peer].views):
                    if fold:
                        combine(fold.reduction, starts[index], arrived, targets[index])
                    elif arrived is not targets[index]:
                        targets[index].copy_(arrived)
                starts = targets

        self._unfinished[id(works)] = wait
        if wrong:
            wait()
            raise self._refuse(header, wrong)
        return wait

    def _start(
        self, outgoing: dict[int, _Messages], incoming: dict[int, _Messages]
    ) -> list[tuple[int, Any]]:
        works, on_device = [], []
        for peer in outgoing:
            directions = (
                (incoming, self._host.recv, dist.irecv),
                (outgoing, self._host.send, dist.isend),
            )
            for messages, by_host, by_device in directions:
                for buffer in messages[peer].buffers:
                    if buffer.is_cpu:
                        with self._talking_to(peer):
                            works.append((peer, by_host([buffer], peer, _DATA_TAG)))
                    else:
                        on_device.append(dist.P2POp(by_device, buffer, peer, self._device))
        if on_device:
            works += [(on_device[0].peer, work) for work in dist.batch_isend_irecv(on_device)]
        return works


class _Messages:
    """Tensors as byte buffers: one for each large tensor, and one per device for the small ones."""

    def __init__(
        self, tensors: Sequence[Tensor], packing: bool = False, direct: bool = True
    ) -> None:
        self.buffers: list[Tensor] = []
        self.views = list(tensors)
        small: dict[torch.device, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            if tensor.nbytes < _PACKED_BELOW:
                small[tensor.device].append(index)
                continue
            if not (direct and tensor.is_contiguous() and not tensor.is_conj()):
                self.views[index] = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device=tensor.device
                )
            self.buffers.append(self.views[index].view(-1).view(torch.uint8))
        for device, indices in small.items():
            sizes = [aligned(tensors[index].nbytes) for index in indices]
            buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            for index, start in zip(indices, itertools.accumulate(sizes, initial=0), strict=False):
                tensor = tensors[index]
                place = buffer[start : start + tensor.nbytes]
                self.views[index] = place.view(tensor.dtype).view(tensor.shape)
            self.buffers += [buffer] if buffer.numel() else []
        for view, tensor in zip(self.views, tensors, strict=True):
            if packing and view is not tensor:
                view.copy_(tensor)
