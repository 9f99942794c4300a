"""Whole tensors for a module's initialisers to write to, of which only a few exist at a time.

A stand-in is an ordinary tensor whose storage is empty until a call uses it. When others need the
room, this rank keeps its shard, and the storage is emptied again. Its views stay valid meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright.checkpoint import files, regions
from meshwright.checkpoint.reader import overwrite
from meshwright.structure import find_arguments
from meshwright.tensor.dist_tensor import DistTensor, whole

HELD_BYTES = 32 << 20  # beyond the tensors of the current call

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StandIn:
    def __init__(self, value: Tensor, is_set: bool) -> None:
        """`value` is where the result goes. Writes to one that `is_set` already are dropped."""
        self.value, self.is_set, self.is_locked = value, is_set, is_set
        self._is_touched = is_set
        self.tensor = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        # Bytes that nobody wrote are NaN as a float, and an unlikely number otherwise.
        self._marker = 0xFF if value.dtype.is_floating_point else 0xA5
        self.is_set |= not value.numel()
        self.storage, self._size = self.tensor.untyped_storage(), self.tensor.nbytes
        self._flat = self.tensor.view(-1)
        self.storage.resize_(0)

    def fill(self) -> None:
        """All ranks call it."""
        if self.storage.resizable():
            self.storage.resize_(self._size)
        if self._is_touched:
            self._flat.copy_(whole(self.value).reshape(-1))
        else:
            self._flat.view(torch.uint8).fill_(self._marker)

    def empty(self) -> None:
        if not self.is_locked:
            data = self._flat.view(self.value.shape)
            held = regions.everything(data.shape)
            overwrite(self.value, lambda at, out: files.copy(data, regions.matches(held, at), out))
            self._is_touched, self.is_set = True, not self._has_marker()
        if self.storage.resizable():  # it is not once NumPy has seen it
            self.storage.resize_(0)

    def _has_marker(self) -> bool:
        """Whether some element was never written. A small integer may look so by chance."""
        width = min(self._flat.itemsize, 8)
        word = int.from_bytes(bytes([self._marker]) * width, "little", signed=True)
        marked = self._flat.view(_INTEGERS[width]) == word
        is_small = width < 4 and not self._flat.is_floating_point()
        return bool(marked.all() if is_small and self._size else marked.any())


class Workbench(TorchFunctionMode):
    """Within it, stand-ins are filled as calls use them. All ranks must make the same calls."""

    def __init__(self, stand_ins: Iterable[StandIn]) -> None:
        super().__init__()
        self._by_storage = {id(each.storage): each for each in stand_ins}
        self._filled: dict[StandIn, int] = {}  # with their sizes, the last used last

    def owner(self, tensor: Tensor) -> StandIn | None:
        has_storage = tensor.layout == torch.strided and not isinstance(tensor, DistTensor)
        return self._by_storage.get(id(tensor.untyped_storage())) if has_storage else None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        owners = map(self.owner, find_arguments((args, kwargs or {}), Tensor))
        used = dict.fromkeys(each for each in owners if each is not None)
        if used and not used.keys() <= self._filled.keys():
            self.put_away(used, HELD_BYTES)
        for each in used:
            if self._filled.pop(each, None) is None:
                each.fill()
            self._filled[each] = each.storage.nbytes()
        return function(*args, **(kwargs or {}))

    def put_away(self, keeping: Iterable[StandIn] = (), room: int = -1) -> None:
        others = [each for each in self._filled if each not in keeping]
        held = sum(self._filled[each] for each in others)
        for each in others:
            if held > room:
                each.empty()
                held -= self._filled.pop(each)
