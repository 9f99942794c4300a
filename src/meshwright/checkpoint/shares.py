"""Deciding which rank writes what. Data that several ranks hold is written once."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.checkpoint import regions, values
from meshwright.checkpoint.files import Kind, Stored
from meshwright.checkpoint.items import Item
from meshwright.checkpoint.regions import Region
from meshwright.comm import job
from meshwright.errors import ArgumentError
from meshwright.layout.layout import Layout
from meshwright.randomness import derive_seed
from meshwright.structure import data_digest
from meshwright.tensor.dist_tensor import (
    DistTensor,
    gradient_layout,
    local_in,
    local_of,
    stored_layout,
)

_SAMPLED = 1021  # a prime, so that the sample does not keep to one column


class Part(NamedTuple):
    """What this rank writes of one tensor."""

    tensor: Stored  # without pieces
    region: Region | None  # None if the tensor has no elements
    data: Tensor


class Collection:
    """The items' states as JSON, and the tensors that those refer to, by key."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[Hashable, str] = {}
        self._sampled: set[str] = set()
        self.trees: dict[str, Any] = {}
        for item in items:
            before = set(self.tensors)
            self.trees[item.name] = values.encode(item.state(), item.name, self._store)
            if item.is_replicated:
                self._sampled |= self.tensors.keys() - before

    def _store(self, path: str, tensor: Tensor) -> str:
        require_data(path, tensor)
        identity: Hashable = id(tensor)
        if not isinstance(tensor, DistTensor) and tensor.numel():
            view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            identity = tensor.data_ptr(), *view
        if identity not in self._keys:
            key = path.encode(errors="replace").decode()
            while key in self.tensors or key == "__metadata__":
                key += "~"
            self._keys[identity], self.tensors[key] = key, tensor
        return self._keys[identity]

    def marks(self) -> dict[str, int]:
        """Per tensor, a number that is equal on the ranks that hold the same one."""
        return {key: _mark(tensor, key in self._sampled) for key, tensor in self.tensors.items()}

    def own_parts(self, marks: dict[str, int]) -> dict[str, Part]:
        """All ranks call it. A tensor that differs among them is kept for each, under a new key."""
        own = job.current()
        everyone = tuple(range(own.size))
        holders = dict.fromkeys(marks, everyone)
        if len(set(own.transport.gather_objects(derive_seed(marks), "compare states"))) > 1:
            told = own.transport.gather_objects(marks, "compare states")
            holders = {k: tuple(r for r in everyone if told[r].get(k) == marks[k]) for k in marks}
        renamed = {key: f"{key}@{ranks[0]}" for key, ranks in holders.items() if ranks[0]}
        for tree in self.trees.values() if renamed else ():
            for _, leaf in values.leaves(tree):
                if values.key_of(leaf) in renamed:
                    leaf["$tensor"] = renamed[leaf["$tensor"]]
        loads, parts = [0] * own.size, {}
        for key in sorted(self.tensors, key=lambda key: (-self.tensors[key].nbytes, key)):
            tensor, ranks = self.tensors[key], holders[key]
            layout = stored_layout(tensor)
            layout = layout and gradient_layout(layout)  # a partial is reduced first
            data = local_of(tensor) if layout is None else local_in(tensor, layout)
            stored = Stored(tensor.dtype, tuple(tensor.shape), [], data.is_cpu)
            for region, among in _replicas(layout, stored.shape, ranks).items():
                writer = among[0]
                if ranks == everyone:  # only then do all ranks keep the same account
                    writer = min(among, key=loads.__getitem__)
                    loads[writer] += Kind(stored.dtype, regions.shape_of(region or ())).nbytes
                if writer == own.rank:
                    parts[renamed.get(key, key)] = Part(stored, region, data)
        return parts


@functools.lru_cache(maxsize=256)
def _replicas(
    layout: Layout | None, shape: tuple[int, ...], ranks: tuple[int, ...]
) -> dict[Region | None, Sequence[int]]:
    """Each region of a tensor, with the ranks that hold it."""
    if 0 in shape:
        return {None: ranks}
    if layout is None:
        return {regions.everything(shape): ranks}
    found: dict[Region | None, list[int]] = {}
    for rank in ranks:
        if (region := regions.region_in(layout, rank)) is not None:
            found.setdefault(region, []).append(rank)
    return dict(found)


def _mark(tensor: Tensor, sampled: bool) -> int:
    layout = stored_layout(tensor)
    if layout is not None:
        return derive_seed(layout.mesh, layout.shape, layout.states, tensor.dtype)
    data = tensor.detach().resolve_neg()
    # The replicas of a wrapped model are kept equal, so a sample is evidence enough.
    if sampled and data.numel() > 16 * _SAMPLED:
        data = data.reshape(-1)[:: data.numel() // _SAMPLED | 1]
    return derive_seed(tuple(tensor.shape), tensor.dtype, data_digest([data]))


def require_data(path: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ArgumentError(
            f"{path} is lazy, or on the meta device, and has no values to save.\n"
            "Save after to_static, sharded_data_parallel or a first forward."
        )
    is_foreign = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not isinstance(tensor, DistTensor) and (
        is_foreign or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    ):
        raise ArgumentError(
            f"{path} is a {type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout}, "
            "which a checkpoint cannot hold.\n"
            "Make it a dense tensor; for PyTorch's DTensor, use mw.from_torch_dtensor."
        )
