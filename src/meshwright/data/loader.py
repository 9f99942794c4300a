"""The loader that `to_static` returns."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate

from meshwright.comm import job
from meshwright.comm.agreement import following_rank_zero
from meshwright.data import checks
from meshwright.data.position import (
    Course,
    IndexedCourse,
    Resumable,
    Unpacking,
    has_plain_batches,
    is_indexed,
)
from meshwright.data.shares import join_shares
from meshwright.errors import LoaderError
from meshwright.graph.python_state import Snapshot
from meshwright.layout.layout import split_along
from meshwright.layout.mesh import ProcessMesh
from meshwright.randomness import RandomState
from meshwright.structure import replace
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_in


class _Begun(NamedTuple):
    """A stream whose first batch has been read, and the state around that moment."""

    first: Any
    rest: Iterator[Any]
    source: Snapshot
    before: RandomState
    after: RandomState


class DistLoader(Resumable):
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
        self._in_shares = _reads_in_shares(loader)
        self._course = self._course_of(loader)

    def _course_of(self, loader: Any) -> Course:
        own = job.current()
        if self._in_shares:
            return IndexedCourse(loader, own.rank, own.size, told=True)
        if has_plain_batches(loader) and own.rank == 0:
            return IndexedCourse(loader, 0, 1)
        return Course(loader, draws=own.rank == 0)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def known_length(self) -> int:
        """Rank 0's number of batches, or 0 for a stream, which need not know. All ranks ask."""
        is_counted = isinstance(self.loader, Sequence) or is_indexed(self.loader)
        length = operator.length_hint(self.loader) if is_counted else 0
        return job.current().transport.broadcast(length, "count batches")

    def __bool__(self) -> bool:
        return True

    def peek(self) -> Any:
        """The next batch. It is not lost, and no random state is consumed."""
        if self._begun is not None:
            return self._begun.first
        before, loader, course = RandomState.read(), self.loader, self._course
        order = checks.order_state(loader) if is_indexed(loader) else None
        restarts = isinstance(loader, Sequence) or (order is not None and not order.iterators)
        if order is not None and restarts:
            # Workers that persist would keep the data set as it is now.
            loader = copy.copy(loader)
            vars(loader)["persistent_workers"] = False
        batches = self._batches(self._course_of(loader) if restarts else course)
        first = list(itertools.islice(batches, 1))
        if not first:
            raise LoaderError("The loader is empty.\nCheck the data set, and drop_last.")
        if not restarts:
            self._begun = _Begun(first[0], batches, self._source(), before, RandomState.read())
            self._count(-1)
        elif order is not None:
            order.restore()
        before.install()
        return first[0]

    def _count(self, batches: int) -> None:
        """A batch that was only looked at has not been taken."""
        if self._course.draws and (epoch := self._course.epochs.current) is not None:
            epoch.taken += batches

    def _source(self) -> Snapshot:
        return Snapshot(source=getattr(self.loader, "dataset", self.loader))

    def _open(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        if begun is not None:
            # A stream may have no way back to its start, so it goes on, unless it was set anew.
            goes_on = begun.source.holds() or bool(begun.source.iterators)
            if job.current().transport.broadcast(goes_on, "iterate"):
                if RandomState.read() == begun.before:
                    begun.after.install()
                self._count(1)
                return map(self._onto_mesh, itertools.chain([begun.first], begun.rest))
        return map(self._onto_mesh, self._batches(self._course))

    def resume(self, first: dict[str, Any], own: dict[str, Any]) -> Callable[[], None]:
        undo = super().resume(first, own)
        self._begun, self._must_compare = None, False
        return undo

    def _onto_mesh(self, batch: Any) -> Any:
        def move(tensor: DistTensor) -> DistTensor:
            layout = split_along(self.mesh or tensor.process_mesh, tensor.shape, 0)
            return from_piece(local_in(tensor, layout), layout)

        return replace(batch, DistTensor, move) if self._in_shares else batch

    def _batches(self, course: Course) -> Iterator[Any]:
        own = job.current()
        if own.size == 1:
            return course.read()
        source: Iterator[Any] | None = None

        def read() -> list[Any]:
            nonlocal source
            if source is None:
                self._compare_start(course)
                source = course.read()
            found = list(itertools.islice(source, 1))
            if self._in_shares:
                return [join_shares(own_share) for own_share in found]
            return own.transport.broadcast(found, "next batch")

        return Unpacking(functools.partial(_in_step, read))

    def _compare_start(self, course: Course) -> None:
        if self._must_compare:
            self._must_compare, epochs = False, course.epochs
            # Under rank 0's random state, a stream of the global batches starts alike everywhere.
            with following_rank_zero():
                first, epochs.goes_on = epochs.look(epochs.begin()), True
            checks.require_alike(checks.content(first), "the loader's first batch")


def _reads_in_shares(loader: Any) -> bool:
    is_default = has_plain_batches(loader) and loader.collate_fn is default_collate
    return is_default and job.world_size() > 1


def _in_step(read: Callable[[], list[Any]]) -> list[Any]:
    """An error in reading is raised on all ranks, and ranks that were seeded alike stay so."""
    own, before = job.current(), RandomState.read()
    with own.transport.together():
        found, after = read(), RandomState.read()
        news = before.digests(), after if own.rank == 0 and after != before else None
        leader, moved = own.transport.gather_objects(news, "read a batch")[0]
    if own.rank and (moved or after != before):
        (moved or before).where(map(operator.eq, leader, news[0]), after).install()
    return found
