"""Refusing loaders that already give each rank other data, since some of it would go unused."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Sized
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from meshwright import randomness
from meshwright.comm import job
from meshwright.data.shares import read_samples
from meshwright.errors import LoaderError
from meshwright.graph.python_state import Snapshot
from meshwright.structure import data_digest, digest, flatten

_COMPARED_INDICES = 50_000
_ADVICE = (
    "Give every rank the same loader over all the data, with the global batch size: "
    "each batch is divided for you."
)


def order_state(loader: Any) -> Snapshot:
    """All that reading a batch may change in a loader, apart from its data set."""
    parts = loader.sampler, loader.batch_sampler, loader.collate_fn, loader.generator
    return Snapshot(loader.dataset, loader=parts)


def content(item: Any) -> tuple[int, int]:
    tensors, template = flatten(item)
    return digest(template), data_digest(tensors)


def generators(loader: Any) -> list[torch.Generator]:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    found = (getattr(owner, "generator", None) for owner in (loader, sampler))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def require_alike(item: object, what: str, ranks: Sequence[int] | None = None) -> None:
    seen = job.current().transport.gather_objects(item, f"compare {what}", ranks)
    for rank, other in enumerate(seen):
        if other != seen[0]:
            _refuse(rank, what)


def _refuse(rank: int, what: str) -> NoReturn:
    raise LoaderError(
        f"Rank {rank} and rank 0 differ in {what}.\n{_ADVICE} "
        "If the data is random, seed it alike on all ranks."
    )


def check_sampler(loader: DataLoader[Any]) -> None:
    inner = getattr(loader.batch_sampler, "sampler", None)
    for sampler in loader.sampler, loader.batch_sampler, inner:
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise LoaderError(
                "The loader has a DistributedSampler, so each rank would train on a slice of a "
                f"slice.\nRemove it, and use shuffle=True if you want. {_ADVICE}"
            )


def check_loader(loader: DataLoader[Any]) -> None:
    check_sampler(loader)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return
    size = len(dataset) if isinstance(dataset, Sized) else None
    require_alike((size, loader.batch_size), "the size of the data set, or of a batch")
    # With a `worker_init_fn`, the data set may be readable in a worker alone.
    if (indices := _compare_indices(loader, size)) and loader.worker_init_fn is None:
        _compare_sample(loader, indices[0])


def _compare_indices(loader: DataLoader[Any], size: int | None) -> list[Any]:
    """Rank 0's first indices. The others may shuffle differently, but not draw on other samples."""
    state, batches = order_state(loader), loader.batch_sampler
    indices: list[Any] = []
    if not state.iterators:
        with randomness.preserved(seed=0):
            drawn = loader.sampler if batches is None else itertools.chain.from_iterable(batches)
            indices = list(itertools.islice(drawn, _COMPARED_INDICES))
        state.restore()
    first = job.current().transport.gather_objects(indices if job.rank() == 0 else [], "indices")[0]
    ours, theirs = set(map(repr, indices)), set(map(repr, first))
    sampler = getattr(batches, "sampler", loader.sampler)
    is_part = isinstance(sampler, Sized) and len(sampler) < (size or 0)
    if (len(indices) < _COMPARED_INDICES or is_part) and len(ours & theirs) < len(ours) / 2:
        _refuse(job.rank(), "the indices of the sampler")
    return first


def _compare_sample(loader: DataLoader[Any], index: Any) -> None:
    def sample() -> tuple[int, int]:
        with randomness.preserved(seed=0):
            return content(read_samples(loader.dataset, [index]))

    transport, first = job.current().transport, sample()
    differs = len(set(transport.gather_objects(first, "compare samples"))) > 1
    # A data set with a generator of its own differs even from itself.
    if differs and all(transport.gather_objects(sample() == first, "compare samples")):
        require_alike(first, "a sample of the data set")
