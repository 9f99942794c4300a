"""Giving each rank of a data-parallel loop its share of every global batch, as plain tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from meshwright import randomness
from meshwright.comm import job
from meshwright.data import checks
from meshwright.data.position import Course, IndexedCourse, Resumable, has_plain_batches
from meshwright.errors import LoaderError
from meshwright.graph.task import Batch
from meshwright.layout.layout import share
from meshwright.layout.mesh import ProcessMesh
from meshwright.randomness import RandomState
from meshwright.structure import map_strings
from meshwright.tensor.resharding import mesh_or_all


class ShardedLoader(Resumable):
    """It communicates only when it is made, so ranks may stop, or start an epoch, at any time.

    All ranks draw the order from a private copy of rank 0's random state at that moment.
    """

    def __init__(self, loader: Iterable[Any], mesh: ProcessMesh) -> None:
        own, self.loader = job.current(), loader
        self._parts, self._part = mesh.size(), mesh.ranks.index(own.rank)
        if isinstance(loader, DataLoader):
            (checks.check_loader if 1 < self._parts == own.size else checks.check_sampler)(loader)
        generators = checks.generators(loader)
        states = RandomState.read(), [generator.get_state() for generator in generators]
        state, given = own.transport.gather_objects(states, "shard a loader", mesh.ranks)[0]
        for generator, stream in zip(generators, given, strict=True):
            generator.set_state(stream)
        alike: object
        if isinstance(loader, DataLoader) and has_plain_batches(loader):
            order, start = checks.order_state(loader), []
            with randomness.preserved():
                state.install()
                if not order.iterators:
                    start = [
                        list(map(repr, b)) for b in itertools.islice(loader.batch_sampler or (), 1)
                    ]
            order.restore()
            alike = len(loader.dataset) if isinstance(loader.dataset, Sized) else None, start
            self._course = IndexedCourse(loader, self._part, self._parts, state)
        else:
            self._course = Course(loader, state)
            epochs = self._course.epochs
            alike, epochs.goes_on = checks.content(epochs.look(epochs.begin())), True
        checks.require_alike(alike, "the loader's size or first batch", mesh.ranks)

    def _open(self) -> Iterator[Any]:
        batches = self._course.read()
        if isinstance(self._course, IndexedCourse):
            return batches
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
            not isinstance(self._course, IndexedCourse)
            or loader.batch_size is None
            or not isinstance(loader.sampler, Sized)
        ):
            return len(loader)
        full, rest = divmod(len(loader.sampler), loader.batch_size)
        has_last = rest > self._part and not loader.drop_last
        return int(full * (loader.batch_size > self._part) + has_last)


def shard_dataloader(loader: Iterable[Any], mesh: ProcessMesh | None = None) -> ShardedLoader:
    """This rank's share of each global batch. No sample is repeated or dropped.

    No batch is empty, so a rank may get one batch fewer: train inside `with model.join():`.

    >>> list(shard_dataloader([torch.ones(2)]))
    [tensor([1., 1.])]
    """
    return ShardedLoader(loader, mesh_or_all(mesh))
