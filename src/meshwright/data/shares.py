"""Reading a global batch in shares: rank 0 draws the indices, and each rank reads its own."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from meshwright import randomness
from meshwright.comm import job
from meshwright.errors import LoaderError
from meshwright.layout.layout import share, split_along
from meshwright.structure import Slot, fill, flatten
from meshwright.tensor.dist_tensor import from_piece
from meshwright.tensor.resharding import mesh_or_all


class Order(NamedTuple):
    indices: Sequence[Any]
    seed: int | None


class _Orders:
    """The batch sampler of rank 0, cut to this rank's share."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self._counter = itertools.count()

    def __iter__(self) -> Iterator[Order]:
        own = job.current()
        batches = iter(self._batch_sampler if own.rank == 0 else ())
        while True:
            drawn = next(batches, None)
            indices = own.transport.broadcast(
                None if drawn is None else list(drawn), "next indices"
            )
            if indices is None:
                return
            start, length = share(len(indices), own.size, own.rank)
            # Ranks that were seeded alike would give their samples the same random augmentation.
            seed = randomness.derive_seed(torch.initial_seed(), next(self._counter), own.rank)
            yield Order(indices[start : start + length], seed if own.rank else None)


def read_samples(dataset: Any, indices: Sequence[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class _Shares(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)

    def __getitem__(self, order: Order) -> Any:
        if not order.indices:
            return None
        with contextlib.nullcontext() if order.seed is None else randomness.preserved(order.seed):
            return self._collate(read_samples(self._dataset, order.indices))

    def __getattr__(self, name: str) -> Any:
        # A `worker_init_fn` expects the user's data set behind `get_worker_info().dataset`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _unchanged(item: Any) -> Any:
    return item


def reader_of_shares(loader: DataLoader[Any]) -> DataLoader[Any]:
    return reader_of(loader, _Orders(loader.batch_sampler))


def reader_of(loader: DataLoader[Any], orders: Iterable[Order]) -> DataLoader[Any]:
    """A loader with the same settings that yields this rank's shares; None for an empty one."""
    settings = "num_workers pin_memory timeout worker_init_fn multiprocessing_context generator"
    settings += " prefetch_factor persistent_workers"
    return DataLoader(
        _Shares(loader.dataset, loader.collate_fn),
        sampler=orders,
        batch_size=None,
        collate_fn=_unchanged,
        **{name: getattr(loader, name) for name in settings.split()},
    )


def join_shares(own_share: Any) -> Any:
    """The global batch: tensors split by rows over all ranks, and strings whole."""
    own, mesh = job.current(), mesh_or_all(None)
    tensors, template = flatten(own_share)
    kinds = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    shares = [s for s in own.transport.gather_objects((template, kinds), "join shares") if s[0]]
    first = shares[0][1]
    if len({tuple(shape[1:] for shape, _ in kinds) for _, kinds in shares}) > 1:
        raise LoaderError(
            f"The samples of one batch differ in shape: the ranks read "
            f"{[kinds for _, kinds in shares]}.\n"
            "Pad them to one size, in the data set or in a collate_fn."
        )
    joined = []
    for index, (shape, _) in enumerate(first):
        dtype = functools.reduce(torch.promote_types, (kinds[index][1] for _, kinds in shares))
        rows = sum(kinds[index][0][0] for _, kinds in shares)
        local = tensors[index] if tensors else torch.empty((0, *shape[1:]), dtype=dtype)
        layout = split_along(mesh, (rows, *shape[1:]), 0)
        joined.append(from_piece(local.to(own.device, dtype, non_blocking=True), layout))
    return fill(_join_strings([template for template, _ in shares]), joined)


def _join_strings(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Slot):
        return first
    if isinstance(first, Mapping):
        joined: Any = copy.copy(first)
        joined.update({key: _join_strings([part[key] for part in parts]) for key in first})
        return joined
    if first and isinstance(first[0], str | bytes):
        return type(first)(itertools.chain(*parts))
    items = [_join_strings(list(column)) for column in zip(*parts, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
