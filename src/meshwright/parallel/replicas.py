"""Keeping the ranks' copies of a model equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from meshwright import internals
from meshwright.comm import job
from meshwright.errors import ModelError
from meshwright.structure import data_digest
from meshwright.tensor.dist_tensor import DistTensor


class Replicas:
    def __init__(self, ranks: Sequence[int] | None = None) -> None:
        self._ranks = sorted(range(job.world_size()) if ranks is None else ranks)
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._versions: dict[int, int] = {}

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        return all(tensor in self._known for tensor in tensors)

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Give tensors that are new rank 0's values. Ranks must have built the same shapes."""
        transport = job.current().transport
        new = {name: tensor for name, tensor in tensors.items() if tensor not in self._known}
        kinds = {name: f"{t.dtype} of shape {tuple(t.shape)}" for name, t in new.items()}
        first, *others = transport.gather_objects(kinds, "compare models", self._ranks)
        for rank, other in zip(self._ranks[1:], others, strict=True):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise ModelError(
                        f"{name} is {first.get(name, 'missing')} on rank {self._ranks[0]}, but "
                        f"{other.get(name, 'missing')} on rank {rank}.\n"
                        "Build the same model on all ranks."
                    )
        plain = [new[name] for name in first if not isinstance(new[name], DistTensor)]
        dense = [_without_repeats(t.data) for t in plain if t.layout == torch.strided]
        transport.broadcast_into(dense, "copy the model", self._ranks)
        self._known.update((tensor, None) for tensor in new.values())

    def mark(self, parameters: Sequence[Tensor]) -> None:
        """From here on, count the writes to the parameters."""
        self._versions = {id(parameter): internals.version(parameter) for parameter in parameters}

    def writes(self, parameters: Sequence[Tensor]) -> int:
        return sum(
            (now := internals.version(p)) != self._versions.get(id(p), now) for p in parameters
        )

    def require_equal(self, parameters: Sequence[Tensor]) -> None:
        """After writes that not all ranks made. Those that were undone do no harm."""
        own = [
            self.writes([p]) if isinstance(p, DistTensor) else data_digest([p]) for p in parameters
        ]
        seen = job.current().transport.gather_objects(own, "compare parameters")
        for rank, other in enumerate(seen):
            if other != seen[0]:
                raise ModelError(
                    f"The parameters differ between rank 0 and rank {rank}: some ranks wrote to "
                    "them.\nMake such changes, load_state_dict among them, on all ranks."
                )


def check_materialised(name: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ModelError(f"{name} has no shape yet.\nRun one forward first.")
    if tensor.is_meta:
        raise ModelError(
            f"{name} is on the meta device.\nBuild it with its values; to_static and "
            "sharded_data_parallel can also give values to the tensors of their module."
        )


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to as a whole."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
