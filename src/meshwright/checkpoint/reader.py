"""Reading a checkpoint's tensors. No byte is used before it has been checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint import files, manifest, regions, values
from meshwright.checkpoint.agreement import listing
from meshwright.checkpoint.files import Stored
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.regions import Region
from meshwright.comm import job
from meshwright.errors import CheckpointError
from meshwright.layout.layout import Layout
from meshwright.tensor import views
from meshwright.tensor.dist_tensor import DistTensor, from_piece, local_of, stored_layout


def empty(kind: files.Kind, layout: Layout | None, device: torch.device) -> Tensor:
    if layout is None:
        return torch.empty(kind.shape, dtype=kind.dtype, device=device)
    place = layout.mesh.coordinate(job.rank())
    shape = (0,) if place is None else layout.local_shape(place)
    return from_piece(torch.empty(shape, dtype=kind.dtype, device=device), layout)


def overwrite(target: Tensor, read: Callable[[Region, Tensor], None]) -> None:
    """Have `read` fill this rank's part of a tensor, and let all that depends on it know."""
    region, local = regions.own_region(target), local_of(target)
    if region is None:
        local.zero_()
    else:
        read(region, local)
    torch.autograd.graph.increment_version(target)
    if isinstance(target, DistTensor):
        views.commit(target.piece)


def require_same_keys(what: str, live: Collection[str], saved: Collection[str], path: Path) -> None:
    missing, extra = [k for k in live if k not in saved], [k for k in saved if k not in live]
    if missing or extra:
        raise CheckpointError(
            f"{what} does not match {path}. Missing there: {listing(missing)}. "
            f"Extra there: {listing(extra)}.\nBuild it as it was when it was saved."
        )


def require_shape(name: str, target: Tensor, shape: Iterable[int], path: Path) -> None:
    if torch.nn.parameter.is_lazy(target):
        raise CheckpointError(f"{name} has no shape yet.\nRun one forward first.")
    if tuple(target.shape) != tuple(shape):
        raise CheckpointError(
            f"{name} has shape {tuple(target.shape)}, but {tuple(shape)} in {path}.\n"
            "Build it with the sizes that it was saved with."
        )


class Reader:
    """Small things are read at once, into new memory. What fills live tensors is promised first."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, manifest.read(folder)
        self._needs: list[tuple[str, Stored, Region]] = []
        self._fills: dict[int, tuple[str, str, Tensor]] = {}
        self._meter = Meter("", 0)

    def stored(self, key: str) -> Stored:
        return self.manifest.tensors[key]

    def value(self, tree: Any) -> Any:
        """Decoded values, with whole tensors."""
        return values.decode(tree, self.tensor)

    def tensor(self, key: str, layout: Layout | None = None) -> Tensor:
        stored = self.stored(key)
        device = torch.device("cpu") if stored.on_host else job.device()
        result = empty(files.Kind(stored.dtype, stored.shape), layout, device)
        if (region := regions.own_region(result)) is not None:
            files.verify(self.folder, [(key, stored, region)])
        self.fill(key, result)
        return result

    def will_read(self, key: str, like: Tensor) -> None:
        if (region := regions.own_region(like)) is not None:
            self._needs.append((key, self.stored(key), region))

    def will_fill(self, key: str, target: Tensor, name: str) -> None:
        stored = self.stored(key)
        require_shape(name, target, stored.shape, self.folder)
        if target.is_meta:
            raise CheckpointError(
                f"{name} is on the meta device.\nLoad after to_static or sharded_data_parallel."
            )
        floats = stored.dtype.is_floating_point and target.dtype.is_floating_point
        if stored.dtype != target.dtype and not floats:
            raise CheckpointError(
                f"{name} is {target.dtype}, but {stored.dtype} in {self.folder}.\n"
                "Build it with the dtype that it was saved with."
            )
        first_name, first, _ = self._fills.setdefault(id(target), (name, key, target))
        if first_name == name:
            self.will_read(key, target)
        elif first != key and not torch.equal(self.tensor(first), self.tensor(key)):
            raise CheckpointError(
                f"{first_name} and {name} are tied, but differ in {self.folder}.\nUntie them."
            )

    def verify(self) -> None:
        """Check all that was promised. Between them the ranks check every byte of those tensors,
        so the layouts may still change.
        """
        files.verify(self.folder, self._needs)
        sizes = (files.Kind(s.dtype, regions.shape_of(at)).nbytes for _, s, at in self._needs)
        self._meter = Meter(f"loading {self.folder}", sum(sizes))

    def fill_promised(self) -> None:
        for _, key, target in self._fills.values():
            self.fill(key, target)

    def fill(self, key: str, target: Tensor) -> None:
        def read(region: Region, local: Tensor) -> None:
            files.read_into(self.folder, self.stored(key), region, local)
            self._meter.advance(local.nbytes)

        overwrite(target, read)

    def like(self, key: str, live: Tensor | None) -> Tensor:
        """A new tensor, in the layout of the one that it replaces."""
        fits = live is not None and live.shape == self.stored(key).shape
        return self.tensor(key, stored_layout(live) if live is not None and fits else None)
