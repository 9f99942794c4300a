"""Averaging the gradients of an eager model while its backward pass runs.

There are no fixed buckets. Each rank says which gradients it has, and those that all ranks have are
reduced together. So a parameter that nobody uses holds nothing up, and costs nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from meshwright import internals
from meshwright.comm import job
from meshwright.comm.ledger import labels
from meshwright.comm.transfer import Batched
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.optimizer import add_gradient
from meshwright.parallel.rows import FEW, filled_rows, sparse_mean
from meshwright.parallel.team import Team
from meshwright.tensor.dist_tensor import layout_of, local_in

_OWN_HOOKS = 2


@dataclass(eq=False)
class Entry:
    """A parameter, and the plain leaf in which autograd leaves this rank's part of its gradient.

    Without sharding the two are one tensor. A gradient from earlier steps is then averaged along
    with the new one, which leaves it as it is, since all ranks hold the same.
    """

    name: str
    parameter: Tensor
    leaf: Tensor


class Offer(NamedTuple):
    dense: dict[int, float]  # at most what share of each one's rows is not zero
    sparse: dict[int, int]  # how many indices each has
    goes_on: bool  # the gradients of the last pass were not cleared


class Gradients:
    def __init__(
        self, entries: Sequence[Entry], mesh: ProcessMesh, team: Team, sizes: tuple[float, float]
    ) -> None:
        self.entries, self._mesh, self._team = entries, mesh, team
        self._bucket_bytes, self._last_bucket_bytes = sizes
        self.is_syncing = True
        self.is_open = False  # some rank has offered a gradient in this pass
        self._ready: set[int] = set()
        self._rows: dict[int, Tensor | None] = {}  # of the gradients on offer in this round
        self._hooks: dict[int, RemovableHandle] = {}
        self._unoffered = self._outstanding = 0.0
        self._flying: list[tuple[list[int], Callable[[], list[Tensor]]]] = []
        self._averaged: dict[int, Tensor] = {}
        # A table takes its mean when the pass ends. Until then backward may be reading its memory.
        self._tables: list[tuple[int, Tensor, Tensor]] = []
        self._used: dict[int, set[int]] = {}  # by each rank, in this pass
        self._delivered: list[tuple[int, int]] = []
        self._goes_on: bool | None = None
        self._reduce = Batched()
        # In shared memory, a reduction to shards takes no longer than the search would.
        is_sharded = any(entry.leaf is not entry.parameter for entry in entries)
        is_cheap = is_sharded and job.current().transport.shares_memory
        self._seeks_rows = mesh.size() > 1 and not is_cheap
        self._watch()

    def _watch(self) -> None:
        """Hook the leaves, frozen ones too: they may be unfrozen later."""
        for index, entry in enumerate(self.entries):
            leaf, was_trained = entry.leaf, entry.leaf.requires_grad
            if leaf.is_floating_point() or leaf.is_complex():
                leaf.requires_grad_()
                leaf.register_hook(_weakly(self._before, index))
                self._hook_last(index)
                leaf.requires_grad_(was_trained)

    def _hook_last(self, index: int) -> None:
        """The user's hooks must see a gradient before it leaves, also those that came later."""
        if index in self._hooks:
            self._hooks[index].remove()
        hook = _weakly(self._after, index)
        self._hooks[index] = self.entries[index].leaf.register_post_accumulate_grad_hook(hook)

    def _marks(self) -> list[tuple[int, int]]:
        gradients = (entry.parameter.grad for entry in self.entries)
        return [(id(g), internals.version(g)) for g in gradients if g is not None]

    def mark(self) -> None:
        """Note the gradients as they are, to see later whether the user has cleared them."""
        self._delivered = self._marks()

    def _before(self, index: int, _gradient: Tensor) -> None:
        leaf = self.entries[index].leaf
        if leaf.requires_grad and len(internals.gradient_hooks(leaf)) > _OWN_HOOKS:
            self._hook_last(index)
        if self._goes_on is None:
            self._goes_on = bool(self._delivered) and self._marks() == self._delivered
            self._outstanding = sum(
                e.leaf.nbytes for e in self.entries if e.parameter.requires_grad
            )

    def _after(self, index: int, leaf: Tensor) -> None:
        self._ready.add(index)
        if not self.is_syncing:
            return
        self._team.enter_backward()
        self._unoffered += leaf.nbytes
        # The last bucket overlaps with nothing, so it is kept small.
        is_near_end = (
            self._outstanding > self._last_bucket_bytes >= self._outstanding - leaf.nbytes > 0
        )
        self._outstanding -= leaf.nbytes
        if self._unoffered >= self._bucket_bytes or is_near_end:
            self._unoffered = 0
            self._team.round()

    def offer(self) -> Offer | None:
        """None from a rank that is not in a backward pass that synchronises."""
        self._rows = {}
        if not (self.is_syncing and self._team.in_backward):
            return None
        held = {i: g for i in self._ready if (g := self.entries[i].leaf.grad) is not None}
        sparse = {i: g.sparse_dim() for i, g in held.items() if g.is_sparse}
        self._rows = {
            i: filled_rows(g) if self._seeks_rows else None
            for i, g in held.items()
            if i not in sparse
        }
        dense = {
            i: 1 if rows is None else len(rows) / len(held[i]) for i, rows in self._rows.items()
        }
        return Offer(dense, sparse, bool(self._goes_on))

    def reduce(
        self, offers: Sequence[Offer | None], waiting: Sequence[bool], is_done: bool
    ) -> None:
        """Start on the gradients that every rank either has, or will not get in this pass."""
        given = [offer for offer in offers if offer is not None]
        dense = set().union(*(offer.dense for offer in given))
        sparse = {i: dims for offer in given for i, dims in offer.sparse.items() if i not in dense}
        for position, offer in enumerate(offers):
            if offer is not None:
                self._used.setdefault(position, set()).update(offer.dense, offer.sparse)
        if not self.is_open and (dense or sparse):
            self.is_open = True
            if is_done and not any(offer.goes_on for offer in given):
                self.clear()  # as the ranks that still train have done
        for offer, waits in zip(offers, waiting, strict=True):
            if not waits:
                dense.intersection_update(offer.dense if offer else ())
        for index in sorted(dense):
            if sum(offer.dense.get(index, index in offer.sparse) for offer in given) < FEW:
                dense.remove(index)
                self._average_rows(index)
        if dense:
            self._land()
            self._start(sorted(dense))
        for index in sorted(sparse) if all(waiting) else ():
            self._average_sparse(index, sparse[index])

    def clear(self) -> None:
        for entry in self.entries:
            entry.parameter.grad = entry.leaf.grad = None

    def _take(self, index: int) -> Tensor | None:
        leaf = self.entries[index].leaf
        gradient, leaf.grad = leaf.grad, None
        self._ready.discard(index)
        return None if gradient is None else gradient.detach()

    def _take_dense(self, index: int) -> Tensor:
        leaf, gradient = self.entries[index].leaf, self._take(index)
        return leaf.new_zeros(leaf.shape) if gradient is None else gradient.to_dense()

    def _start(self, indices: list[int]) -> None:
        changes = []
        for index in indices:
            entry, local = self.entries[index], self._take_dense(index)
            terms = Layout(self._mesh, local.shape, ["sum"] * self._mesh.ndim)
            changes.append((local, terms, layout_of(entry.parameter, self._mesh)))
        names = labels([self.entries[index].name for index in indices], "gradients")
        self._flying.append((indices, self._reduce.start(changes, names)))

    def _land(self) -> None:
        flying, self._flying = self._flying, []
        for indices, finish in flying:
            for index, total in zip(indices, finish(), strict=True):
                self._keep(index, total.div_(self._mesh.size()))

    def _keep(self, index: int, mean: Tensor) -> None:
        # Under reentrant checkpointing a parameter gets its gradient in several parts.
        earlier = self._averaged.get(index)
        self._averaged[index] = mean if earlier is None else earlier + mean

    def _average_sparse(self, index: int, dims: int) -> None:
        entry, gradient = self.entries[index], self._take(index)
        shape = entry.leaf.shape
        places = torch.empty(0, dims, dtype=torch.int64, device=entry.leaf.device)
        values = entry.leaf.new_empty(0, *shape[dims:])
        if gradient is not None:
            gradient = gradient.to_sparse(dims).coalesce()
            places, values = gradient.indices().t(), gradient.values()
        (label,) = labels([entry.name], "gradients")
        self._keep(index, sparse_mean(places, values, shape, self._mesh, label))

    def _average_rows(self, index: int) -> None:
        entry, rows, table = self.entries[index], self._rows.get(index), self._take_dense(index)
        if rows is None:  # it offered none, but may hold the gradient of earlier passes
            rows = table.any(1).nonzero().flatten()
        (label,) = labels([entry.name], "gradients")
        mean = sparse_mean(
            rows[:, None], table.index_select(0, rows), table.shape, self._mesh, label
        )
        self._tables.append((index, table, mean))

    def finish(self) -> set[int]:
        """Hand the means to the parameters. Returns those that every rank in the pass used."""
        self._land()
        while self._tables:
            index, table, rows = self._tables.pop()
            table.index_copy_(0, rows.indices()[0], rows.values())
            self._keep(index, local_in(table, layout_of(self.entries[index].parameter, self._mesh)))
        averaged, self._averaged = self._averaged, {}
        for index, mean in averaged.items():
            add_gradient(self.entries[index].parameter, mean)
        self.mark()
        self._goes_on, self._unoffered, self.is_open = None, 0, False
        used, self._used = self._used, {}
        return set.intersection(*used.values())

    def abandon(self) -> None:
        """After an error: different steps are never averaged."""
        self._land()
        self._averaged, self._used, self._goes_on, self.is_open = {}, {}, None, False
        self._tables = []


def _weakly(method: Callable[..., None], index: int) -> Callable[[Tensor], None]:
    """A hook that does not keep its model alive."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if bound := reference():
            bound(index, tensor)

    return hook
