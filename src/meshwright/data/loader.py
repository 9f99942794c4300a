"""The loader that `to_static` returns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from meshwright.comm import job
from meshwright.comm.agreement import following_rank_zero
from meshwright.data import checks
from meshwright.data.shares import join_shares, reader_of_shares
from meshwright.errors import LoaderError
from meshwright.layout.layout import split_along
from meshwright.layout.mesh import ProcessMesh
from meshwright.randomness import RandomState
from meshwright.structure import replace
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_in

_END = object()


class _Peeked(NamedTuple):
    batches: Iterator[Any]
    before: Any
    after: Any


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
        self._peeked: _Peeked | None = None
        self._shares: DataLoader[Any] | None = None
        self._is_indexed = isinstance(loader, DataLoader) and not isinstance(
            loader.dataset, IterableDataset
        )
        self._must_compare = not self._is_indexed
        if job.world_size() > 1 and isinstance(loader, DataLoader):
            with job.current().transport.together():
                checks.check_sampler(loader)
                if self._is_indexed:
                    checks.check_dataset(loader)
                job.current().transport.barrier("make a loader")
            if (
                self._is_indexed
                and loader.batch_sampler is not None
                and loader.collate_fn is default_collate
            ):
                self._shares = reader_of_shares(loader)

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
        before = self._chance()
        batches = self._batches()
        first = next(batches, _END)
        if first is _END:
            raise LoaderError("The loader is empty.\nCheck the data set, and drop_last.")
        self._peeked = _Peeked(itertools.chain([first], batches), before, self._chance())
        self._install(before)
        return first

    def __iter__(self) -> Iterator[Any]:
        peeked, self._peeked = self._peeked, None
        batches = None
        if peeked is not None:
            undisturbed = job.current().transport.broadcast(
                self._chance() == peeked.before, "iterate"
            )
            if undisturbed and not isinstance(self.loader, Sequence):
                if self._chance() == peeked.before:
                    self._install(peeked.after)
                batches = peeked.batches
            elif not self._is_indexed and not isinstance(self.loader, Sequence):
                batches = peeked.batches  # a stream may have no way back to its start
        del peeked  # stops its workers, unless they go on
        return (replace(batch, DistTensor, self._onto_mesh) for batch in batches or self._batches())

    def _chance(self) -> tuple[Any, ...]:
        """All that the order of the batches depends on."""
        sampler = getattr(self.loader, "sampler", None)
        states = [generator.get_state().tolist() for generator in self._generators()]
        return RandomState.read(), states, getattr(sampler, "epoch", None)

    def _generators(self) -> list[torch.Generator]:
        owners = self.loader, getattr(self.loader, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _install(self, chance: tuple[Any, ...]) -> None:
        chance[0].install()
        for generator, state in zip(self._generators(), chance[1], strict=True):
            generator.set_state(torch.tensor(state, dtype=torch.uint8))

    def _onto_mesh(self, tensor: DistTensor) -> DistTensor:
        if self._shares is None or self.mesh in (None, tensor.process_mesh):
            return tensor
        assert self.mesh is not None
        layout = split_along(self.mesh, tensor.shape, 0)
        return from_piece(local_in(tensor, layout), layout)

    def _batches(self) -> Iterator[Any]:
        if job.world_size() == 1:
            return iter(self.loader)
        return _in_step(self._from_shares() if self._shares is not None else self._from_rank_zero())

    def _from_shares(self) -> Iterator[Any]:
        assert self._shares is not None
        for own_share in self._shares:
            yield join_shares(own_share)

    def _from_rank_zero(self) -> Iterator[Any]:
        own = job.current()
        compare, self._must_compare = self._must_compare, False
        if compare:
            # Under rank 0's random state, an honest stream starts alike everywhere.
            with following_rank_zero():
                batches = iter(self.loader)
                first = list(itertools.islice(batches, 1))
            checks.require_alike(checks.content(first), "the loader's first batch")
            batches = itertools.chain(first, batches)
        else:
            batches = iter(self.loader if own.rank == 0 else ())
        while True:
            found = list(itertools.islice(batches, 1 if own.rank == 0 else 0))
            if not (found := own.transport.broadcast(found, "next batch")):
                return
            yield found[0]


def _in_step(batches: Iterator[Any]) -> Iterator[Any]:
    """An error in reading is raised on all ranks, and those that were seeded alike stay so."""
    own = job.current()
    while True:
        with own.transport.together():
            before = RandomState.read()
            batch = next(batches, _END)
            after = RandomState.read()
            moved = after if own.rank == 0 and after != before else None
            leader, moved = own.transport.gather_objects((before.digest(), moved), "read a batch")[
                0
            ]
        if own.rank and leader == before.digest():
            (moved or before).install()
        if batch is _END:
            return
        yield batch
