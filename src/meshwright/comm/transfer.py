"""Running routes. Tensors that take the same kind of route travel in the same messages."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.ledger import Item, Label, note
from meshwright.comm.transport import Fold, Wait, done, fingerprint, reduction_bytes
from meshwright.layout.boxes import Box, moves
from meshwright.layout.layout import Layout
from meshwright.layout.route import Step, route
from meshwright.rules.bodies import identity

Change = tuple[Tensor, Layout, Layout]


@functools.lru_cache(maxsize=4096)
def route_kind(source: Layout, target: Layout) -> Hashable:
    """Equal for routes that one `Transfer` can run together."""
    steps = tuple((step.kind, step.axes, step.reduction) for step in route(source, target))
    return source.mesh, target.mesh, steps


class Transfer:
    """This rank's part in moving tensors between layouts, worked out once.

    A rank outside a mesh passes, and gets, an empty tensor.
    """

    def __init__(
        self, changes: Sequence[tuple[Layout, Layout, torch.dtype]], labels: Sequence[Label] = ()
    ) -> None:
        dtypes = [dtype for _, _, dtype in changes]
        routes = [route(source, target) for source, target, _ in changes]
        self._stages = [_Stage(steps, dtypes, labels) for steps in zip(*routes, strict=True)]

    def start(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Begin the first step. The result finishes the route, and returns the new tensors."""
        begun, wait = self._stages[0].start(tensors)

        def finish() -> Sequence[Tensor]:
            wait()
            return self._run(self._stages[1:], begun)

        return finish

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._run(self._stages, tensors)

    @staticmethod
    def _run(stages: Sequence[_Stage], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        for stage in stages:
            tensors, wait = stage.start(tensors)
            wait()
        return tensors


@functools.lru_cache(maxsize=4096)
def transfer(source: Layout, target: Layout, dtype: torch.dtype) -> Transfer:
    return Transfer([(source, target, dtype)])


class Batched:
    """Moves tensors between layouts in as few messages as their routes allow."""

    def __init__(self) -> None:
        self._transfer = functools.lru_cache(maxsize=1024)(Transfer)

    def __call__(self, changes: Sequence[Change], labels: Sequence[Label] = ()) -> list[Tensor]:
        return self.start(changes, labels)()

    def start(
        self, changes: Sequence[Change], labels: Sequence[Label] = ()
    ) -> Callable[[], list[Tensor]]:
        """Begin to move. Where a route has several steps, all ranks must finish at one point."""
        results = [tensor for tensor, _, _ in changes]
        groups: dict[Hashable, list[int]] = {}
        for position, (_, source, target) in enumerate(changes):
            if source is not target:
                groups.setdefault(route_kind(source, target), []).append(position)
        pending = []
        for group in groups.values():
            kinds = tuple((*changes[at][1:], results[at].dtype) for at in group)
            run = self._transfer(kinds, tuple(labels[at] for at in group if labels))
            pending.append((group, run.start(*(results[at] for at in group))))

        def finish() -> list[Tensor]:
            for group, wait in pending:
                for position, moved in zip(group, wait(), strict=True):
                    results[position] = moved
            return results

        return finish


class _Stage:
    """One step of each route."""

    def __init__(
        self, steps: Sequence[Step], dtypes: Sequence[torch.dtype], labels: Sequence[Label]
    ) -> None:
        own = job.current()
        self._transport, first = own.transport, steps[0]
        self._reduction = first.reduction
        described = (f"{d} {s.source} to {s.target}" for s, d in zip(steps, dtypes, strict=True))
        meshes = dict.fromkeys(map(repr, (first.source.mesh, first.target.mesh)))
        self._header = fingerprint(f"{first} of {', '.join(described)} on {' to '.join(meshes)}")
        self._group: tuple[int, ...] | None = None
        if first.kind == "all_reduce":
            received = self._prepare_reduction(steps, dtypes)
        else:
            received = self._prepare_moves(steps, dtypes)
        named = zip(labels or [Label()] * len(steps), received, strict=True)
        travels = first.kind != "local" and own.size > 1
        self._message = tuple(
            Item(label, first.kind, first.axis_names, size) for label, size in named if travels
        )

    def _prepare_reduction(self, steps: Sequence[Step], dtypes: Sequence[torch.dtype]) -> list[int]:
        mesh, rank = steps[0].source.mesh, job.rank()
        place = mesh.coordinate(rank)
        self._group = () if place is None else mesh.group(place, steps[0].axes)
        if place is None:
            return [0] * len(steps)
        sizes = [
            (math.prod(s.source.local_shape(place)), d.itemsize)
            for s, d in zip(steps, dtypes, strict=True)
        ]
        return reduction_bytes(sizes, len(self._group), self._group.index(rank))

    def _prepare_moves(self, steps: Sequence[Step], dtypes: Sequence[torch.dtype]) -> list[int]:
        self._moves = [moves(step, job.rank()) for step in steps]
        self._fills: list[float | None] = []
        for step, move, dtype in zip(steps, self._moves, dtypes, strict=True):
            boxes = [box for _, box in move.kept] + [b for p in move.receives.values() for b in p]
            wanted = 0 if move.shape is None else math.prod(move.shape)
            covered = sum(math.prod(box.shape) for box in boxes) >= wanted
            # What nobody sends is the identity of a new partial; a sum has the last word.
            owed = sorted(step.target.partial.values()) or ["sum"]
            fill = identity(owed[-1], dtype)
            self._fills.append(None if covered else fill)
        return [
            dtype.itemsize
            * sum(math.prod(box.shape) for boxes in move.receives.values() for box in boxes)
            for move, dtype in zip(self._moves, dtypes, strict=True)
        ]

    def start(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Wait]:
        note(self._message)
        if self._group is not None:
            assert self._reduction is not None
            return self._transport.all_reduce(self._header, tensors, self._group, self._reduction)
        results, starts = [], []
        sends: dict[int, list[Tensor]] = {}
        receives: dict[int, list[Tensor]] = {}
        for tensor, move, fill in zip(tensors, self._moves, self._fills, strict=True):
            source = tensor.contiguous()
            shape = (0,) if move.shape is None else move.shape
            result = source.new_empty(shape) if fill is None else source.new_full(shape, fill)
            for held, wanted in move.kept:
                if self._reduction and move.receives:
                    starts.append(_view(source, held))
                else:
                    _view(result, wanted).copy_(_view(source, held))
            for peer, boxes in move.sends.items():
                sends.setdefault(peer, []).extend([_view(source, box) for box in boxes])
            for peer, boxes in move.receives.items():
                receives.setdefault(peer, []).extend([_view(result, box) for box in boxes])
            results.append(result)
        if not sends and not receives:
            return results, done
        fold = Fold(self._reduction, starts) if self._reduction else None
        return results, self._transport.exchange(self._header, sends, receives, fold)


def _view(tensor: Tensor, box: Box) -> Tensor:
    return tensor.as_strided(box.shape, box.strides, tensor.storage_offset() + box.offset)
