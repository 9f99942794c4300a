"""The loader that `to_static` returns."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from meshwright.comm import job
from meshwright.comm.agreement import following_rank_zero
from meshwright.data import checks
from meshwright.data.shares import join_shares, reader_of_shares
from meshwright.errors import LoaderError
from meshwright.graph.python_state import Snapshot
from meshwright.layout.layout import split_along
from meshwright.layout.mesh import ProcessMesh
from meshwright.randomness import RandomState
from meshwright.structure import replace
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_in

# Gives the next batch in a list, or an empty list at the end.
Read = Callable[[], list[Any]]


class _Begun(NamedTuple):
    """A stream whose first batch has been read, and the state around that moment."""

    batches: Iterator[Any]
    source: Snapshot
    before: RandomState
    after: RandomState


class DistLoader:
    """The global batches of a loader, in rank 0's order. All ranks iterate it together.

    With a `DataLoader`'s default collate function each rank reads its own samples alone, and the
    batch holds `DistTensor`s. Otherwise rank 0 builds the batch and sends it to the others.
    Attributes such as `dataset` are those of the loader.

    >>> import torch
    >>> list(DistLoader([torch.ones(2)]))
    [tensor([1., 1.])]
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise LoaderError(
                f"A loader must be iterable, but this one is of type {type(loader).__name__}.\n"
                "Pass a DataLoader, or any iterable of batches."
            )
        self.loader = loader
        self.mesh: ProcessMesh | None = None  # of the batches' tensors; by default, all ranks
        self._begun: _Begun | None = None
        self._must_compare = not is_indexed(loader)
        if job.world_size() > 1 and isinstance(loader, DataLoader):
            with job.current().transport.together():
                checks.check_loader(loader)
                job.current().transport.barrier("make a loader")
        self._shares = _shares_of(loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def peek(self) -> Any:
        """The first batch. It is not lost, and no random state is consumed."""
        before, loader = RandomState.read(), self.loader
        order = checks.order_state(loader) if is_indexed(loader) else None
        restarts = isinstance(loader, Sequence) or (order is not None and not order.iterators)
        if order is not None and restarts:
            # Workers that persist would keep the data set as it is now.
            loader = copy.copy(loader)
            vars(loader)["persistent_workers"] = False
        batches = self._batches(loader, _shares_of(loader))
        first = list(itertools.islice(batches, 1))
        if not first:
            raise LoaderError("The loader is empty.\nCheck the data set, and drop_last.")
        if not restarts:
            rest = itertools.chain(first, batches)
            self._begun = _Begun(rest, self._source(), before, RandomState.read())
        elif order is not None:
            order.restore()
        before.install()
        return first[0]

    def _source(self) -> Snapshot:
        return Snapshot(source=getattr(self.loader, "dataset", self.loader))

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        if begun is not None:
            # A stream may have no way back to its start, so it goes on, unless it was set anew.
            goes_on = begun.source.holds() or bool(begun.source.iterators)
            if job.current().transport.broadcast(goes_on, "iterate"):
                if RandomState.read() == begun.before:
                    begun.after.install()
                return map(self._onto_mesh, begun.batches)
        return map(self._onto_mesh, self._batches(self.loader, self._shares))

    def _onto_mesh(self, batch: Any) -> Any:
        def move(tensor: DistTensor) -> DistTensor:
            layout = split_along(self.mesh or tensor.process_mesh, tensor.shape, 0)
            return from_piece(local_in(tensor, layout), layout)

        return batch if self._shares is None else replace(batch, DistTensor, move)

    def _batches(self, loader: Iterable[Any], shares: Iterable[Any] | None) -> Iterator[Any]:
        own = job.current()
        if own.size == 1:
            return iter(loader)
        source: Iterator[Any] | None = None

        def read() -> list[Any]:
            nonlocal source
            if source is None:
                source = self._open(loader) if shares is None else iter(shares)
            if shares is not None:
                return [join_shares(own_share) for own_share in itertools.islice(source, 1)]
            found = list(itertools.islice(source, 1 if own.rank == 0 else 0))
            return own.transport.broadcast(found, "next batch")

        return _InStep(read)

    def _open(self, loader: Iterable[Any]) -> Iterator[Any]:
        if not self._must_compare:
            return iter(loader if job.rank() == 0 else ())
        self._must_compare = False
        # Under rank 0's random state, a stream of the global batches starts alike everywhere.
        with following_rank_zero():
            batches = iter(loader)
            first = list(itertools.islice(batches, 1))
        checks.require_alike(checks.content(first), "the loader's first batch")
        return itertools.chain(first, batches)


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _shares_of(loader: Any) -> DataLoader[Any] | None:
    if job.world_size() > 1 and is_indexed(loader) and loader.collate_fn is default_collate:
        return None if loader.batch_sampler is None else reader_of_shares(loader)
    return None


class _InStep:
    """An error in reading is raised on all ranks, and ranks that were seeded alike stay so.

    It is no generator, because a `DataLoader` goes on after a sample that fails.
    """

    def __init__(self, read: Read) -> None:
        self._read = read

    def __iter__(self) -> _InStep:
        return self

    def __next__(self) -> Any:
        own, before = job.current(), RandomState.read()
        with own.transport.together():
            found, after = self._read(), RandomState.read()
            news = before.digests(), after if own.rank == 0 and after != before else None
            leader, moved = own.transport.gather_objects(news, "read a batch")[0]
        if own.rank and (moved or after != before):
            (moved or before).where(map(operator.eq, leader, news[0]), after).install()
        if not found:
            raise StopIteration
        return found[0]
