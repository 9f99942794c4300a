"""Which tensor of some pretrained weights belongs to which tensor of a module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from meshwright.checkpoint import adapters, conversions, files, regions
from meshwright.checkpoint.agreement import listing, notify
from meshwright.checkpoint.conversions import Conversion
from meshwright.checkpoint.files import Kind, Stored
from meshwright.checkpoint.models import weights_of
from meshwright.checkpoint.reader import require_shape
from meshwright.checkpoint.regions import Region
from meshwright.checkpoint.weights import Weights
from meshwright.errors import CheckpointError

_COMPARED_ROWS = 1024


class Source(NamedTuple):
    name: str  # in the files
    kind: Kind
    read: Callable[[Region, Tensor], None]


class Matching:
    """`sources` has, by the module's names, where to read each tensor. Tied ones appear once."""

    def __init__(self, module: Module, weights: Weights) -> None:
        self._weights, self._base = weights, adapters.base_of(module)
        self.tensors = {n: t for n, t in weights_of(module).items() if isinstance(t, Tensor)}
        self._extra: list[str] = []
        found: dict[str, Source] = {}
        expected: dict[str, str] = {}
        # An adapter alone may go onto a base that has its values.
        names = adapters.base_names(module, self.tensors)
        if weights.model or any(self.tensors[name].is_meta for name in names.values()):
            found |= self._match(self._base, weights.model, names)
            found |= {
                n: found[own] for n, own in adapters.trained_copies(self.tensors) if own in found
            }
            expected |= names
        if weights.adapter:
            has_adapters = adapters.has_adapters(module)
            names = adapters.adapter_names(module, self.tensors) if has_adapters else {}
            found |= self._match(None, weights.adapter, names)
            expected |= names
        self.sources = self._checked(found)
        filled = {id(self.tensors[name]) for name in self.sources}
        self._missing = [
            name
            for name, own in expected.items()
            if id(self.tensors[own]) not in filled and not conversions.may_lack(self._base, name)
        ]

    def _match(
        self, module: Any, stored: Mapping[str, Stored], names: Mapping[str, str]
    ) -> dict[str, Source]:
        folder, found = self._weights.folder, {}

        @functools.lru_cache(maxsize=1)
        def converted(number: int) -> dict[str, Tensor]:
            step = steps[number]
            assert step.run is not None
            return step.run({name: files.read_whole(folder, stored[name]) for name in step.inputs})

        def read(number: int, name: str, region: Region, target: Tensor) -> None:
            if steps[number].run is None:
                files.read_into(folder, stored[steps[number].inputs[0]], region, target)
            else:
                whole = converted(number)[name]
                files.copy(whole, regions.matches(regions.everything(whole.shape), region), target)

        kinds = {name: Kind(each.dtype, each.shape) for name, each in stored.items()}
        steps: Sequence[Conversion] = conversions.from_files(module, kinds, names)
        for number, step in enumerate(steps):
            for name, kind in step.outputs.items():
                if name in names and names[name] not in found:
                    reader = functools.partial(read, number, name)
                    found[names[name]] = Source(step.inputs[0], kind, reader)
                elif not (module and conversions.is_obsolete(module, name)):
                    self._extra.append(step.inputs[0])
        return found

    def _checked(self, found: Mapping[str, Source]) -> dict[str, Source]:
        folder, first = self._weights.folder, dict[int, str]()
        for name, source in found.items():
            target = self.tensors[name]
            require_shape(name, target, source.kind.shape, folder)
            if source.kind.dtype.is_floating_point != target.dtype.is_floating_point:
                raise CheckpointError(
                    f"{name} is {target.dtype}, but {source.kind.dtype} in {folder}.\n"
                    "Use weights that are not quantized."
                )
            other = first.setdefault(id(target), name)
            if other != name and not _are_equal(found[other], source):
                raise CheckpointError(
                    f"{other} and {name} are tied, but differ in {folder}.\nUntie them."
                )
        return {name: found[name] for name in first.values()}

    def check(self, allow_missing: bool, allow_extra: bool) -> None:
        """Raise for the differences that are not allowed, and tell of the others.

        A model from `transformers` may always leave out the head of another task.
        """
        folder, classes = self._weights.folder, self._weights.architectures
        may_differ = allow_missing or (classes and type(self._base).__name__ not in classes)
        unexpected = [n for n in self._extra if not (may_differ and self._is_of_another_head(n))]
        told = f"Missing there: {listing(self._missing)}. Extra there: {listing(self._extra)}."
        lacks = self._missing and not (allow_missing and self._weights.model)
        if not self.sources or lacks or (unexpected and not allow_extra):
            raise CheckpointError(
                f"The model does not match {folder}. {told}\nBuild it from the config of these "
                "weights. To load only what matches, call mw.load_pretrained with strict=False."
            )
        if self._missing or self._extra:
            notify(f"Only a part of the model and of {folder} match. {told}")

    def _is_of_another_head(self, name: str) -> bool:
        """It lies in a named part that the model lacks, and is no further block or bias."""
        if not conversions.is_transformer(self._base) or name not in self._weights.model:
            return False
        prefix = f"{self._base.base_model_prefix}."
        part = self._base.base_model
        if not name.startswith(prefix) and any(n.startswith(prefix) for n in self._weights.model):
            part = self._base
        steps = name.removeprefix(prefix).split(".")[:-1]
        for step in steps:
            if not hasattr(part, step) or getattr(part, step) is None:
                return not any(map(str.isdigit, steps[1:]))
            part = getattr(part, step)
        return False


def _are_equal(first: Source, second: Source) -> bool:
    """Some rows at a time, since an embedding is large."""
    whole = regions.everything(first.kind.shape)
    rows = first.kind.shape[0] if whole else 1
    for start in range(0, rows, _COMPARED_ROWS):
        region = (((start, min(start + _COMPARED_ROWS, rows)),), *whole[1:]) if whole else ()
        values = torch.empty(2, *regions.shape_of(region), dtype=first.kind.dtype, device="cpu")
        first.read(region, values[0])
        second.read(region, values[1])
        if not torch.equal(values[0], values[1]):
            return False
    return True
