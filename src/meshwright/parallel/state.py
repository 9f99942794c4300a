"""Making the ranks' parameters equal, and putting each where the plan wants it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import job
from meshwright.comm.ledger import labels
from meshwright.comm.transfer import Batched
from meshwright.layout.layout import Layout
from meshwright.parallel.windows import open_windows, shard_within
from meshwright.planner.machine.costs import Residence
from meshwright.tensor.dist_tensor import (
    DistTensor,
    from_piece,
    local_in,
    local_of,
    stored_layout,
    whole,
)


def in_layout(tensor: Tensor, layout: Layout | None) -> Tensor:
    """A tensor of its own in `layout`; a plain one for None."""
    if layout is None:
        return whole(tensor).clone()
    return from_piece(local_in(tensor, layout).clone(memory_format=torch.contiguous_format), layout)


class Residences:
    """Parameters in their planned layouts. Those that are replicated stay plain tensors."""

    def __init__(
        self,
        residences: Sequence[tuple[Tensor, Residence]],
        use_windows: bool,
        names: Mapping[int, str] | None = None,
    ) -> None:
        self._names = names or {}
        self._residences = {id(tensor): (tensor, at) for tensor, at in residences}
        self._gather = Batched()
        self._windows = open_windows(residences) if use_windows else {}
        self._shards: dict[int, torch.UntypedStorage] = {}  # of those in windows
        for tensor, at in residences:
            self._settle(tensor, at)
        self._kinds = self._current_kinds()

    def _settle(self, tensor: Tensor, at: Residence) -> None:
        is_everywhere = at.stored.is_replicated and at.stored.mesh.size() == job.world_size()
        layout = None if is_everywhere else at.stored
        if layout is None and not isinstance(tensor, DistTensor):
            return
        if id(tensor) in self._windows:
            new: Tensor = shard_within(self._windows[id(tensor)], tensor, at)
            self._shards[id(tensor)] = local_of(new).untyped_storage()
        else:
            new = in_layout(tensor, layout)
        gradient = tensor.grad
        Tensor.requires_grad_(new, tensor.requires_grad)  # without the hook of a hand-placed leaf
        internals.become(tensor, new)
        vars(tensor)["placed_by_planner"] = True
        tensor.grad = None if gradient is None else in_layout(gradient, layout)

    def _current_kinds(self) -> list[Any]:
        return [(stored_layout(t), t.dtype) for t, _ in self._residences.values()]

    def is_intact(self) -> bool:
        """False once something else, such as another `to_static`, has moved the parameters."""
        return self._kinds == self._current_kinds()

    def residence(self, tensor: Tensor) -> Residence | None:
        found = self._residences.get(id(tensor))
        return found and found[1]

    def name(self, tensor: Tensor) -> str:
        return self._names.get(id(tensor), "parameter")

    def has_window(self, tensor: Tensor) -> bool:
        """Assigning to `.data` moves a parameter out of its window."""
        shard = self._shards.get(id(tensor))
        return shard is not None and shard is local_of(tensor).untyped_storage()

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This rank's data in the layouts that a step reads.

        Since the last update, the ranks must have made some call together.
        """
        data, changes = [], {}
        for position, tensor in enumerate(tensors):
            window = self._windows[id(tensor)] if self.has_window(tensor) else None
            if window is None and isinstance(tensor, DistTensor):
                at = self.residence(tensor)
                if at is not None and at.stored is not at.read:
                    changes[position] = (local_of(tensor), *at)
                data.append(local_of(tensor))
            else:
                data.append(tensor if window is None else window)
        for position, gathered in zip(
            changes,
            self._gather(
                list(changes.values()),
                labels([self.name(tensors[at]) for at in changes], "parameters"),
            ),
            strict=True,
        ):
            data[position] = gathered
        return data
