"""The check that opens each step: all ranks were asked to do the same."""

from __future__ import annotations

from typing import Any, TypeVar

from meshwright.comm import job
from meshwright.errors import BatchError, ModelError
from meshwright.graph.task import Batch, Task
from meshwright.randomness import derive_seed
from meshwright.structure import data_digest
from meshwright.tensor.dist_tensor import DistTensor

News = TypeVar("News")


def agree(
    task: Task, batch: Batch, signature: int, settings: Any, news: News, is_new: bool
) -> list[News]:
    """Raise unless the ranks hold one batch and the same `settings`. Returns each rank's `news`."""
    own = job.current()
    if own.size == 1:
        return [news]
    plain = [tensor for tensor in batch.given if not isinstance(tensor, DistTensor)]
    # Reading a GPU's memory would make every step wait for it.
    content = data_digest(plain) if is_new or all(tensor.is_cpu for tensor in plain) else None
    claim = (signature, content), derive_seed(settings), news
    claims = own.transport.gather_objects(claim, "begin a step")
    for rank, (other_batch, other_settings, _) in enumerate(claims):
        if other_batch != claims[0][0]:
            told = own.transport.gather_objects(f"{task.mode} on {batch}", "describe a batch")
            raise BatchError(_different_batches(rank, told[rank], told[0]))
        if other_settings != claims[0][1]:
            told = own.transport.gather_objects(str(settings), "describe an update")
            raise ModelError(
                f"Rank {rank} would update with {told[rank]}, but rank 0 with {told[0]}.\n"
                "Step schedulers, set rates and pass update= alike on all ranks."
            )
    return [claim[2] for claim in claims]


def _different_batches(rank: int, theirs: str, first: str) -> str:
    if theirs == first:
        found = f"Rank {rank} and rank 0 were given different values in their batches ({first})"
    else:
        found = f"Rank {rank} was asked to {theirs}, but rank 0 to {first}"
    return (
        f"{found}.\nPlain tensors must hold the whole global batch, the same on every rank. "
        "Iterate the loader that to_static returned, or seed the data alike on all ranks."
    )
