"""The interface between ranks. A transport has one primitive: ranks exchange tensors in pairs.

Every message starts with a header that says what the sender thinks the call is. So ranks that
disagree get an error, and a rank that fails can tell the others in place of its next message.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

from meshwright import errors
from meshwright.comm import faults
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
from meshwright.comm.shared_memory import SharedMemoryLink, Window
from meshwright.comm.side_watch import SideWatch
from meshwright.comm.watch import Watch
from meshwright.errors import CommunicationError, MeshwrightError, MismatchError, RankError
from meshwright.layout.layout import share
from meshwright.structure import fill, flatten

__all__ = [
    "Fold",
    "Parcels",
    "Transport",
    "Wait",
    "aligned",
    "combine",
    "done",
    "fingerprint",
    "reduction_bytes",
]

_FAILED = b"!"
_RELAYED = "_is_relayed"
_SHORT_OBJECT = 512
_SMALL_REDUCTION = 1 << 16

Item = TypeVar("Item")


def fingerprint(description: str) -> bytes:
    """A header for a call. A long description is cut, and ends in a hash of the whole."""
    text = description.encode()
    return (
        text if len(text) <= 200 else text[:180] + b"... " + xxhash.xxh3_64_hexdigest(text).encode()
    )


class Transport:
    """`links` reach all the other ranks; the one that leaves this host, if any, comes first."""

    def __init__(
        self,
        rank: int,
        size: int,
        links: Sequence[Link],
        watch: Watch,
        another_link: Callable[[Watch], Link] | None = None,
    ) -> None:
        self.rank, self.size, self.watch = rank, size, watch
        self._another_link = another_link
        self.name = "+".join(link.name for link in reversed(links)) or "gloo"
        self.shares_memory = [type(link) for link in links] == [SharedMemoryLink]
        self.received_bytes = 0  # of tensors; the small objects by which ranks agree do not count
        self.peers = [peer for peer in range(size) if peer != rank]
        self._links = links
        self._link_to = {peer: link for link in links for peer in link.peers}
        self._stale: set[int] = set()  # were told of a failure, and have not yet answered
        self._announced: BaseException | None = None
        self._depth = 0

    def share(self, size: int) -> Tensor:
        """`size` bytes that every rank maps, if `shares_memory`. All ranks call it."""
        if not self.shares_memory:
            raise CommunicationError(f"The {self.name} transport has no memory that all share.")
        with contextlib.ExitStack() as stack, self.together():
            path = stack.enter_context(Window(size)).path if self.rank == 0 else ""
            memory = Window.map(self.broadcast(path, "share memory"))
            self.barrier("share memory")
        return torch.frombuffer(memory, dtype=torch.uint8)

    def aside(self) -> Transport:
        """A transport for another thread, while this one stays in use. All ranks call it."""
        self.barrier("open a second transport")
        if self._another_link is None:
            return self
        watch = SideWatch(self.watch)
        watch.attach(link := self._another_link(watch))
        return Transport(self.rank, self.size, [link], watch)

    def exchange(
        self, header: bytes, sends: Parcels, receives: Parcels, fold: Fold | None = None
    ) -> Wait:
        """Start to send tensors to peers and to fill others from them; the result waits for that.

        Tensors may have any strides, but both sides must list the same shapes in the same order.
        """
        peers = sorted({*sends, *receives})
        if not peers:
            return done
        if self.watch.fault:
            raise self.watch.error()
        if self._stale:
            self._drain(peers)
        for tensors in receives.values():
            for tensor in tensors:
                self.received_bytes += tensor.nbytes
        try:
            if len(self._links) == 1:
                return self._links[0].exchange(header, peers, sends, receives, fold)
            return self._exchange_on_both(header, peers, sends, receives, fold)
        except Disagreement as found:
            header, wrong = found.own, found.headers
        raise self._refuse(header, peers, wrong)

    def _exchange_on_both(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        """Shared memory is copied while the network is at work."""
        network, memory = self._links
        far, near = ([p for p in peers if self._link_to[p] is link] for link in self._links)
        if not far or not near:
            return (network if far else memory).exchange(header, peers, sends, receives, fold)
        # Terms are kept apart, so that the bits do not depend on which ranks share a host.
        terms = (
            {p: list(map(torch.empty_like, receives[p])) for p in receives} if fold else receives
        )
        arrive = network.exchange(header, far, sends, terms, None)
        try:
            memory.exchange(header, near, sends, terms, None)
        except Disagreement:
            arrive()
            raise
        unfolded = [fold] if fold else []

        def wait() -> None:
            arrive()
            if unfolded:
                unfolded.pop().apply(terms, receives)

        return wait

    def all_reduce(
        self, header: bytes, tensors: Sequence[Tensor], ranks: Sequence[int], reduction: str
    ) -> tuple[list[Tensor], Wait]:
        """New tensors, reduced over `ranks` in an order that gives them all the same bits."""
        peers = [peer for peer in ranks if peer != self.rank]
        given = [tensor.contiguous() for tensor in tensors]
        if not peers:
            return [tensor.clone() for tensor in given], done
        results = [torch.empty_like(tensor) for tensor in given]
        if len(peers) == 1:  # two terms commute
            fold = Fold(reduction, given)
            return results, self.exchange(header, {peers[0]: given}, {peers[0]: results}, fold)
        if _is_small([tensor.nbytes for tensor in given], len(peers)):
            terms = {peer: [torch.empty_like(tensor) for tensor in given] for peer in peers}
            self.exchange(header, dict.fromkeys(peers, given), terms)()
            terms[self.rank] = given
            for index, result in enumerate(results):
                total = terms[ranks[0]][index]
                for rank in ranks[1:]:
                    total = combine(reduction, total, terms[rank][index], result)
            return results, done
        # Each rank reduces one slice, and then hands it round.
        inputs, outputs = _slices(given, ranks), _slices(results, ranks)
        mine = dict.fromkeys(peers, outputs.pop(self.rank))
        fold = Fold(reduction, inputs.pop(self.rank))
        self.exchange(header, inputs, mine, fold)()
        return results, self.exchange(header, mine, outputs)

    def barrier(self, name: str = "barrier") -> None:
        self.exchange(fingerprint(name), dict.fromkeys(self.peers, ()), {})()

    def gather_objects(
        self, item: Item, name: str, ranks: Iterable[int] | None = None
    ) -> list[Item]:
        """Every rank's `item`, on every rank. It travels by the host, never by the device."""
        ranks = range(self.size) if ranks is None else list(ranks)
        peers = [peer for peer in ranks if peer != self.rank]
        if not peers:
            return [item]
        data = pickle.dumps(item)
        framed = (len(data).to_bytes(8, "little") + data).ljust(_SHORT_OBJECT, b"\0")
        head, tail = framed[:_SHORT_OBJECT], framed[_SHORT_OBJECT:]
        heads = self._swap_bytes(name, head, dict.fromkeys(peers, _SHORT_OBJECT))
        rest = {p: int.from_bytes(heads[p][:8], "little") + 8 - _SHORT_OBJECT for p in peers}
        tails = self._swap_bytes(
            name, tail, {p: max(n, 0) for p, n in rest.items() if n > 0 or tail}
        )
        return [
            item if rank == self.rank else pickle.loads(heads[rank][8:] + tails.get(rank, b""))
            for rank in ranks
        ]

    def _swap_bytes(self, name: str, data: bytes, expected: dict[int, int]) -> dict[int, bytearray]:
        buffers = {peer: bytearray(size) for peer, size in expected.items()}
        sends = dict.fromkeys(expected, _as_tensors(bytearray(data)))
        receives = {peer: _as_tensors(buffer) for peer, buffer in buffers.items()}
        self.exchange(fingerprint(name), sends, receives)()
        self.received_bytes -= sum(expected.values())
        return buffers

    def broadcast(self, item: Item, name: str) -> Item:
        """Rank 0's `item`, on every rank. Its tensors travel as they are, without pickling."""
        if self.size == 1:
            return item
        tensors, template = flatten(item if self.rank == 0 else None)
        kinds = [(tensor.shape, tensor.dtype, tensor.device.type) for tensor in tensors]
        template, kinds = self.gather_objects((template, kinds), name)[0]
        if self.rank != 0:
            tensors = [torch.empty(shape, dtype=dtype, device=at) for shape, dtype, at in kinds]
        if tensors:
            self.broadcast_into(tensors, name, range(self.size))
        return item if self.rank == 0 else fill(template, tensors)

    def broadcast_into(self, tensors: Sequence[Tensor], name: str, ranks: Sequence[int]) -> None:
        """Overwrite `tensors` with those of the first of `ranks`."""
        data, sends = [tensor.detach() for tensor in tensors], self.rank == ranks[0]
        parcels = dict.fromkeys(ranks[1:] if sends else ranks[:1], data)
        self.exchange(fingerprint(name), *((parcels, {}) if sends else ({}, parcels)))()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all, and the job can go on afterwards.

        All ranks enter the block, and it must end with a call among them all.
        """
        self._depth += 1
        try:
            yield
        except Exception as error:
            if self._depth == 1 and not self.watch.fault:
                with contextlib.suppress(CommunicationError):
                    if error is not self._announced:
                        self._announce(error, f"On rank {self.rank}: ")
                    self._drain(self.peers)
                self._announced = None
            raise
        finally:
            self._depth -= 1

    def _announce(self, error: Exception, prefix: str = "") -> None:
        self._announced = error
        self.watch.refusals += 1
        kind = type(error).__name__
        ours = isinstance(error, MeshwrightError)
        text = f"{kind} {prefix}{error}" if ours else f"RankError {prefix}{kind}: {error}"
        header = (_FAILED + text.encode(errors="replace"))[: HEADER_BYTES - 2]
        for peer in self.peers:
            if peer not in self._stale:
                self._stale.add(peer)
                self._link_to[peer].post(peer, header)

    def _drain(self, peers: Sequence[int]) -> None:
        """Skip what peers sent before they learned of a failure."""
        for link in self._links:
            link.settle(())
        for peer in peers:
            while peer in self._stale:
                if self._link_to[peer].fetch(peer, b"report an error", [peer]).startswith(_FAILED):
                    self._stale.remove(peer)
        for link in self._links:
            link.settle([peer for peer in peers if self._link_to[peer] is link])

    def _refuse(self, expected: bytes, peers: list[int], wrong: dict[int, bytes]) -> Exception:
        """The error for headers that are not the expected one. The other ranks are told."""
        failed = [peer for peer, header in wrong.items() if header.startswith(_FAILED)]
        if failed:
            kind, _, message = wrong[failed[0]][1:].decode(errors="replace").partition(" ")
            error: Exception = getattr(errors, kind, RankError)(message)
            setattr(error, _RELAYED, True)
        else:
            calls = self.watch.calls(expected, peers, wrong)
            error = MismatchError(faults.different_calls(calls))
        with contextlib.suppress(CommunicationError):
            self._announce(error)
        self._stale.difference_update(failed)
        return error

    def close(self) -> None:
        """Leave the job."""
        if not self.watch.fault and not self.watch.has_failed:
            with contextlib.suppress(CommunicationError):
                for link in self._links:
                    link.settle(())
        self.watch.leave()
        for watch in self.watch, *self.watch.asides:
            for link in set(watch.links.values()):
                link.close()


def is_relayed(error: BaseException) -> bool:
    """Whether an error is only the report of another rank's."""
    return hasattr(error, _RELAYED)


def _is_small(sizes: Sequence[int], peers: int) -> bool:
    return sum(sizes) * peers <= _SMALL_REDUCTION


def reduction_bytes(tensors: Sequence[tuple[int, int]], ranks: int, position: int) -> list[int]:
    """What one rank receives in `all_reduce`, for tensors given as (elements, bytes of each)."""
    sizes = [elements * itemsize for elements, itemsize in tensors]
    if ranks <= 2 or _is_small(sizes, ranks - 1):
        return [size * (ranks - 1) for size in sizes]
    return [(n + (ranks - 2) * share(n, ranks, position)[1]) * itemsize for n, itemsize in tensors]


def _slices(tensors: Sequence[Tensor], ranks: Sequence[int]) -> dict[int, list[Tensor]]:
    pieces = [tensor.view(-1).tensor_split(len(ranks)) for tensor in tensors]
    return {rank: [piece[index] for piece in pieces] for index, rank in enumerate(ranks)}


def _as_tensors(buffer: Any) -> list[Tensor]:
    return [torch.frombuffer(buffer, dtype=torch.uint8)] if buffer else []
