"""Refusing loaders that already give each rank other data, since some of it would go unused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from meshwright import randomness
from meshwright.comm import job
from meshwright.errors import LoaderError
from meshwright.structure import data_digest, digest, flatten

_ADVICE = (
    "Give every rank the same loader over all the data, with the global batch size: "
    "to_static divides each batch."
)


def check_sampler(loader: DataLoader[Any]) -> None:
    for sampler in (
        loader.sampler,
        loader.batch_sampler,
        getattr(loader.batch_sampler, "sampler", None),
    ):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise LoaderError(
                "The loader has a DistributedSampler, so each rank would train on a slice of a "
                f"slice.\nRemove it, and use shuffle=True if you want. {_ADVICE}"
            )


def content(item: Any) -> tuple[int, int]:
    tensors, template = flatten(item)
    return digest(template), data_digest(tensors)


def require_alike(item: object, what: str) -> None:
    seen = job.current().transport.gather_objects(item, f"compare {what}")
    for rank, other in enumerate(seen):
        if other != seen[0]:
            raise LoaderError(
                f"Rank {rank} and rank 0 differ in {what}.\n{_ADVICE} "
                "If the data is random, seed it alike on all ranks."
            )


def check_dataset(loader: DataLoader[Any]) -> None:
    """Compare the sizes, and one sample that all ranks read under one seed."""
    dataset: Any = loader.dataset
    sizes = [len(part) if hasattr(part, "__len__") else None for part in (dataset, loader.sampler)]
    require_alike((sizes, loader.batch_size), "the size of the data set, or of a batch")
    require_alike(sorted(getattr(loader.sampler, "indices", ())), "the indices of the sampler")
    if sizes[0] and _is_numbered(loader):
        _compare_sample(lambda: dataset[0])


def _is_numbered(loader: DataLoader[Any]) -> bool:
    """Only PyTorch's own samplers promise that 0 is an index."""
    samplers = loader.sampler, loader.batch_sampler
    return all(s is None or type(s).__module__.startswith("torch.") for s in samplers)


def _compare_sample(read: Callable[[], Any]) -> None:
    def sample() -> tuple[int, int]:
        with randomness.preserved(seed=0):
            return content(read())

    transport, first = job.current().transport, sample()
    if len(set(transport.gather_objects(first, "compare samples"))) > 1:
        # A data set with a generator of its own differs even from itself.
        if all(transport.gather_objects(sample() == first, "compare samples")):
            require_alike(first, "the first sample of the data set")
