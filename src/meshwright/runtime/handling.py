"""What generated programs call to pass tensors between micro-batches, stages and places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.ledger import Message, note
from meshwright.comm.transport import combine, fingerprint
from meshwright.kernels import products
from meshwright.layout.layout import Shape, share
from meshwright.rules import bodies
from meshwright.rules.rule import aten

Shelf = dict[int, Tensor]


class Dealing(NamedTuple):
    """A rank's tensor has `samples` in dimension `dim`, after factors of size `outer`."""

    dim: int
    outer: int
    samples: int
    micro_batches: int

    def part(self, whole: Tensor, index: int) -> Tensor:
        rest = whole.shape[self.dim] // max(self.outer * self.samples, 1)
        factored: Tensor = whole.unflatten(self.dim, (self.outer, self.samples, rest))
        return factored.narrow(self.dim + 1, *share(self.samples, self.micro_batches, index))


def take_part(whole: Tensor, dealing: Dealing, index: int) -> Tensor:
    return dealing.part(whole, index).flatten(dealing.dim, dealing.dim + 2)


def put_part(
    held: Shelf, key: int, part: Tensor, shape: Shape, dealing: Dealing, index: int
) -> None:
    if key not in held:
        held[key] = part.new_empty(shape)
    target = dealing.part(held[key], index)
    target.copy_(part.reshape(target.shape))


def put(shelf: Shelf, key: int, tensor: Tensor) -> None:
    shelf[key] = tensor


def take(shelf: Shelf, key: int) -> Tensor:
    return shelf.pop(key)


def accumulate(held: Shelf, key: int, term: Tensor, reduction: str, may_keep: bool) -> None:
    if key in held:
        combine(reduction, held[key], term, held[key])
    else:
        held[key] = term if may_keep else term.clone()


def add_into(table: Tensor, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Add a function's result to `table`, without making it first where that is possible."""
    if function is bodies.embedding_gradient:
        return bodies.add_rows_(table, *args[1:])
    if function is products.product:
        return products.add_product(table, *args)
    if function is aten.mm.default:
        return table.addmm_(*args)
    return table.add_(function(*args, **kwargs))


def accumulate_result(
    held: Shelf, key: int, function: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> None:
    held[key] = (
        add_into(held[key], function, *args, **kwargs) if key in held else function(*args, **kwargs)
    )


class Passage:
    """One end of a message between two places. It returns when the tensors have passed."""

    def __init__(
        self, what: str, peer: int, kinds: Sequence[tuple[Shape, torch.dtype]], message: Message
    ) -> None:
        self._header = fingerprint(f"pass {what}: {[(list(s), dtype) for s, dtype in kinds]}")
        self._peer, self._kinds, self._message = peer, kinds, message

    def send(self, *tensors: Tensor) -> None:
        job.current().transport.exchange(self._header, {self._peer: tensors}, {})()

    def receive(self) -> list[Tensor]:
        own = job.current()
        tensors = [torch.empty(s, dtype=dtype, device=own.device) for s, dtype in self._kinds]
        note(self._message)
        own.transport.exchange(self._header, {}, {self._peer: tensors})()
        return tensors
