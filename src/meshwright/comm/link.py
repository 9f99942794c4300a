"""A link carries exchanges between this rank and some of the others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

HEADER_BYTES = 1024
NEVER = timedelta(days=365)  # it is the watch that ends a wait

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

Parcels = Mapping[int, Sequence[Tensor]]
Wait = Callable[[], None]


class Fold(NamedTuple):
    """Receive by reducing: each target becomes its start combined with every peer's tensor."""

    reduction: str
    starts: Sequence[Tensor]

    def apply(self, terms: Parcels, targets: Parcels) -> None:
        """Reduce terms that have arrived whole. The order of the peers fixes the bits."""
        starts = self.starts
        for peer in sorted(peer for peer in terms if terms[peer]):
            for start, term, target in zip(starts, terms[peer], targets[peer], strict=True):
                combine(self.reduction, start, term.to(target.device), target)
            starts = targets[peer]


class Disagreement(Exception):
    """Peers sent other `headers` than this rank's `own`."""

    def __init__(self, own: bytes, headers: dict[int, bytes]) -> None:
        self.own, self.headers = own, headers


class Link(ABC):
    name: str
    peers: list[int]

    @abstractmethod
    def post(self, peer: int, header: bytes) -> None:
        """Send a header without waiting."""

    @abstractmethod
    def fetch(self, peer: int, call: bytes, peers: Sequence[int]) -> bytes:
        """Wait for the peer's next header. `peers`, in order, are all those of the `call`."""

    @abstractmethod
    def counts(self, peer: int) -> tuple[int, int]:
        """How many headers were posted to the peer, and how many were fetched from it."""

    @abstractmethod
    def exchange(
        self, header: bytes, peers: list[int], sends: Parcels, receives: Parcels, fold: Fold | None
    ) -> Wait:
        """See `Transport.exchange`. Raises `Disagreement`."""

    # The rest concerns links whose messages are still under way when a call returns.

    def settle(self, peers: Sequence[int]) -> None:
        """Finish all exchanges, and the headers to these peers, which are known to fetch them."""
        return

    def is_busy_with(self, peer: int) -> bool:
        """Whether a message could be lost if the peer exited now."""
        return False

    def is_held_by(self, peer: int) -> bool:
        """Whether the device is waiting for the peer, where no error can reach it."""
        return False

    def interrupt(self) -> None:
        """From another thread, end a wait. The link is of no use afterwards."""
        return

    def close(self) -> None:
        return


def combine(reduction: str, first: Tensor, second: Tensor, out: Tensor) -> Tensor:
    """Reduce two tensors into `out`. Dtypes that PyTorch cannot add are widened."""
    function, dtype = _COMBINE[reduction], out.dtype
    if dtype in _UNSIGNED:
        flip = 0 if reduction == "sum" else -(2**63)  # makes the signed order the unsigned one
        return out.copy_(function(first.long() ^ flip, second.long() ^ flip) ^ flip)
    if dtype.itemsize == 1 and dtype.is_floating_point:
        return out.copy_(function(first.float(), second.float()))
    return function(first, second, out=out)


def done() -> None:
    """The wait of an exchange that is already over."""


def aligned(size: int) -> int:
    """The next multiple of a cache line, which suits every dtype too."""
    return -(-size // 64) * 64
