"""Giving each rank of a data-parallel loop its share of every global batch, as plain tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from meshwright import randomness
from meshwright.comm import job
from meshwright.data import checks
from meshwright.data.loader import is_indexed
from meshwright.data.shares import Order, reader_of
from meshwright.errors import LoaderError
from meshwright.graph.task import Batch
from meshwright.layout.layout import share
from meshwright.layout.mesh import ProcessMesh
from meshwright.randomness import RandomState
from meshwright.structure import map_strings
from meshwright.tensor.resharding import mesh_or_all


class ShardedLoader:
    """It communicates only when it is made, so ranks may stop, or start an epoch, at any time.

    All ranks draw the order from a private copy of rank 0's random state at that moment.
    """

    def __init__(self, loader: Iterable[Any], mesh: ProcessMesh) -> None:
        own, self.loader = job.current(), loader
        self._parts, self._part = mesh.size(), mesh.ranks.index(own.rank)
        self._counter = itertools.count()
        self._reader: DataLoader[Any] | None = None
        if isinstance(loader, DataLoader):
            (checks.check_loader if 1 < self._parts == own.size else checks.check_sampler)(loader)
        generators = checks.generators(loader)
        states = RandomState.read(), [generator.get_state() for generator in generators]
        self._state, given = own.transport.gather_objects(states, "shard a loader", mesh.ranks)[0]
        for generator, stream in zip(generators, given, strict=True):
            generator.set_state(stream)
        self._first: Iterator[Any] | None = None
        if (
            is_indexed(loader)
            and isinstance(loader, DataLoader)
            and loader.batch_sampler is not None
        ):
            self._reader = reader_of(loader, _Repeatable(self._orders))
            state, order = self._state, checks.order_state(loader)
            start = [] if order.iterators else list(itertools.islice(self._indices(), 1))
            self._state = state
            order.restore()
            alike: object = (
                len(loader.dataset) if isinstance(loader.dataset, Sized) else None,
                start,
            )
        else:
            batches = self._drawing(loader)
            start = list(itertools.islice(batches, 1))
            self._first, alike = itertools.chain(start, batches), checks.content(start)
        checks.require_alike(alike, "the loader's size or first batch", mesh.ranks)

    def _drawing(self, source: Iterable[Any]) -> Iterator[Any]:
        """Iterate under the shared random state."""
        items: Iterator[Any] | None = None
        while True:
            with randomness.preserved():
                self._state.install()
                items = iter(source) if items is None else items
                found = list(itertools.islice(items, 1))
                self._state = RandomState.read()
            if not found:
                return
            yield found[0]

    def _indices(self) -> Iterator[Any]:
        loader: Any = self.loader

        def epoch() -> Iterator[Any]:
            if loader.generator is None:
                randomness.draw_seed()  # as a DataLoader does first, for its workers
            yield from loader.batch_sampler

        return self._drawing(_Repeatable(epoch))

    def _orders(self) -> Iterator[Order]:
        for indices in self._indices():
            start, length = share(len(indices), self._parts, self._part)
            seed = randomness.derive_seed(torch.initial_seed(), next(self._counter), self._part)
            if length:
                yield Order(list(indices)[start : start + length], seed if self._part else None)

    def __iter__(self) -> Iterator[Any]:
        if self._reader is not None:
            return iter(self._reader)
        batches, self._first = self._first or self._drawing(self.loader), None
        return (own for batch in batches for own in self._cut(batch))

    def _cut(self, whole: Any) -> list[Any]:
        batch = Batch.of(whole, None, torch.device("cpu"))
        sizes = [
            len(t) for t, dim in zip(batch.tensors, batch.dims, strict=True) if dim is not None
        ]
        if not sizes:
            raise LoaderError(
                f"The batch {batch} has no rows to divide.\nYield batches of tensors."
            )
        start, length = share(sizes[0], self._parts, self._part)
        rows = slice(start, start + length)
        own: list[Tensor] = [
            t if d is None else t[rows] for t, d in zip(batch.tensors, batch.dims, strict=True)
        ]
        cut = map_strings(
            batch.build(own), lambda texts: texts[rows] if len(texts) == sizes[0] else texts
        )
        return [cut] if length else []

    def __len__(self) -> int:
        """This rank's number of batches, which may be one fewer than another's."""
        loader: Any = self.loader
        if (
            self._reader is None
            or loader.batch_size is None
            or not isinstance(loader.sampler, Sized)
        ):
            return len(loader)
        full, rest = divmod(len(loader.sampler), loader.batch_size)
        has_last = rest > self._part and not loader.drop_last
        return int(full * (loader.batch_size > self._part) + has_last)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


class _Repeatable:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def shard_dataloader(loader: Iterable[Any], mesh: ProcessMesh | None = None) -> ShardedLoader:
    """This rank's share of each global batch. No sample is repeated or dropped.

    No batch is empty, so a rank may get one batch fewer: train inside `with model.join():`.

    >>> list(shard_dataloader([torch.ones(2)]))
    [tensor([1., 1.])]
    """
    return ShardedLoader(loader, mesh_or_all(mesh))
