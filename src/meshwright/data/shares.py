"""Reading a global batch in shares, each rank its own samples, and joining those."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from meshwright import randomness
from meshwright.comm import job
from meshwright.comm.upload import upload
from meshwright.errors import LoaderError
from meshwright.layout.layout import split_along
from meshwright.randomness import RandomState
from meshwright.structure import Slot, fill, flatten
from meshwright.tensor.dist_tensor import from_piece
from meshwright.tensor.resharding import mesh_or_all


class Order(NamedTuple):
    number: int | None  # of the batch; None if the order only takes a worker's turn
    indices: Sequence[Any]
    seed: int | None
    stream: Any = None  # a random state for the worker


class Delivery(NamedTuple):
    number: int | None
    batch: Any  # None for an empty share
    streams: dict[int, Any]  # the worker's random state, if the batch drew on it


def read_samples(dataset: Any, indices: Sequence[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class _Shares(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)

    def __getitem__(self, order: Order) -> Delivery:
        if order.stream is not None:
            RandomState.from_plain(order.stream).install()
        if not order.indices:
            return Delivery(order.number, None, {})
        worker = get_worker_info()
        before = worker and RandomState.read()
        with contextlib.nullcontext() if order.seed is None else randomness.preserved(order.seed):
            batch = self._collate(read_samples(self._dataset, order.indices))
        if worker is None or (after := RandomState.read()) == before:
            return Delivery(order.number, batch, {})
        return Delivery(order.number, batch, {worker.id: after.plain()})

    def __getattr__(self, name: str) -> Any:
        # A `worker_init_fn` expects the user's data set behind `get_worker_info().dataset`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _unchanged(item: Any) -> Any:
    return item


def reader_of(
    loader: DataLoader[Any], orders: Iterable[Order], seeder: torch.Generator
) -> DataLoader[Any]:
    """A loader with the same settings that carries out orders. `seeder` seeds its workers."""
    settings = "num_workers pin_memory timeout worker_init_fn multiprocessing_context"
    settings += " prefetch_factor persistent_workers"
    return DataLoader(
        _Shares(loader.dataset, loader.collate_fn),
        sampler=orders,
        batch_size=None,
        collate_fn=_unchanged,
        generator=seeder,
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
        joined.append(from_piece(upload(local.to(dtype), own.device), layout))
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
