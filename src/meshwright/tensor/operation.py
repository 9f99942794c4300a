"""One call on distributed tensors, worked out once for its shapes and layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals, randomness
from meshwright.comm import job
from meshwright.comm.transfer import transfer
from meshwright.errors import LayoutError
from meshwright.internals import Operator
from meshwright.kernels.substitution import substitute
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.rules.call import Call, Local, Operand
from meshwright.rules.choice import Sharded
from meshwright.rules.elementwise import ignores_first_input
from meshwright.rules.mutation import is_view
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor import views
from meshwright.tensor.dist_tensor import DistTensor, factory, step_kind, wrap
from meshwright.tensor.piece import Origin, Piece, spec_of

Runner = Callable[[list[Tensor], Sequence[Any], dict[str, Any]], Any]


def common_mesh(operator: Operator, tensors: Sequence[Tensor]) -> ProcessMesh:
    meshes = list(dict.fromkeys(t.process_mesh for t in tensors if isinstance(t, DistTensor)))
    if len(meshes) > 1:
        raise LayoutError(
            f"The operands of {operator.overloadpacket.__name__} lie on different meshes: "
            f"{meshes[0]!r} and {meshes[1]!r}.\n"
            "Move one of them first, with mw.reshard(tensor, mesh, placements)."
        )
    return meshes[0]


def agreed_seed(mesh: ProcessMesh, generator: torch.Generator | None) -> int:
    """A seed from the stream of the mesh's first rank. Every rank's stream moves on alike."""
    own, seed = job.current(), randomness.draw_seed(generator)
    if generator is None and step_kind.get() == "eager":
        return seed  # there all ranks follow rank 0's stream already
    return own.transport.gather_objects(seed, "draw", mesh.ranks)[0] if own.rank in mesh else seed


class Operation:
    """Reshard the inputs, run the local call and wrap the results.

    With `in_place`, that operator runs instead of the rule's pure one, on its first argument.
    """

    def __init__(
        self,
        sharded: Sharded,
        given: Sequence[Layout],
        device: torch.device,
        in_place: Operator | None = None,
    ) -> None:
        self._call = call = sharded.rule.call
        self._mesh, self._device = sharded.mesh, device
        self._in_place = in_place is not None
        self._transfers = [
            (operand.index, _conversion(call, operand, source, target))
            for operand, source, target in zip(call.inputs, given, sharded.inputs, strict=True)
            if source is not target
        ]
        self._specs = [
            spec_of(layout, operand.dtype, operand.strides, operand.offset)
            if operand and layout
            else None
            for operand, layout in zip(call.outputs, sharded.outputs, strict=True)
        ]
        self._is_view, self._is_random = is_view(call.operator), call.is_random
        place = sharded.mesh.coordinate(job.rank())
        self._shard = 0 if place is None else sharded.shard_index(place)
        self._local: Local | None = None
        # Where the local call is the global one, it takes the numbers of the call at hand.
        self._same: Any = None
        if place is not None:
            local = sharded.localize(place, device)
            if local == call.local():
                self._same = internals.direct(in_place or call.operator)
            keeps_kernel = in_place and not self._is_random
            self._local = local if keeps_kernel else substitute(local, call.output.dtype, device)
            if self._local is not local:
                self._same = None
        self._is_flat = call.args[: len(call.inputs)] == call.inputs

    def quickest(self) -> Runner:
        """The operation, or for the commonest calls the same with nothing left to decide."""
        call, local, spec = self._call, self._local, self._specs[0]
        is_simple = not (self._transfers or self._is_random or self._in_place) and call.returns_one
        if not is_simple or spec is None or local is None or not self._is_flat or not call.inputs:
            return self
        count, is_view, same = len(call.inputs), self._is_view, self._same
        if same is None and (
            local.args[:count] != call.inputs
            or local.kwargs
            or find_arguments(local.args[count:], Operand)
        ):
            return self
        function, rest = same or internals.direct(local.function), local.args[count:]
        make = factory(spec, self._device)

        def run(tensors: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            pieces = []
            for tensor in tensors:
                if isinstance(tensor, DistTensor):
                    piece = tensor.piece
                    if piece.is_copy:
                        return self(tensors, args, kwargs)
                    tensor = piece.local
                pieces.append(tensor)
            data = function(*pieces, *args[count:], **kwargs) if same else function(*pieces, *rest)
            origin = (
                Origin(piece, call, 0, bool(same) or _overlap(data, piece.local))
                if is_view
                else None
            )
            result = make()
            result.piece = Piece(spec, data, origin)
            return result

        return run

    def __call__(self, tensors: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pieces = []
        for tensor in tensors:
            if isinstance(tensor, DistTensor):
                piece = tensor.piece
                if piece.is_copy:
                    views.refresh(piece)
                pieces.append(piece.local)
            else:
                pieces.append(tensor)
        for index, reshard in self._transfers:
            (pieces[index],) = reshard(pieces[index])
        if self._is_random:
            seed = agreed_seed(self._mesh, kwargs.get("generator")), self._shard
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
            result = randomness.seeded(seed, self._device, self._compute, pieces, args, kwargs)
        else:
            result = self._compute(pieces, args, kwargs)
        if self._in_place:
            views.commit(args[0].piece)
            return args[0]
        if self._call.returns_one:
            return self._wrap(0, result, tensors[0])
        return [self._wrap(index, local, tensors[0]) for index, local in enumerate(result)]

    def _compute(self, pieces: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._same is not None:
            if self._is_flat:
                return self._same(*pieces, *args[len(pieces) :], **kwargs)
            remaining = iter(pieces)
            args, kwargs = map_arguments((args, kwargs), Tensor, lambda _: next(remaining))
            return self._same(*args, **kwargs)
        if self._local is not None:
            result = self._local.run(pieces)
            return pieces[0].copy_(result) if self._in_place else result
        nothing = [s and torch.empty(0, dtype=s.dtype, device=self._device) for s in self._specs]
        return nothing[0] if self._call.returns_one else nothing

    def _wrap(self, index: int, local: Tensor | None, first: Any) -> DistTensor | None:
        spec = self._specs[index]
        if spec is None or local is None:
            return None
        if not self._is_view:
            return wrap(Piece(spec, local))
        parent = first.piece
        shares = not self._transfers and (self._same is not None or _overlap(local, parent.local))
        return wrap(Piece(spec, local, Origin(parent, self._call, index, shares)))


def _conversion(
    call: Call, operand: Operand, source: Layout, target: Layout
) -> Callable[[Tensor], Sequence[Tensor]]:
    if operand.index or not ignores_first_input(call):
        return transfer(source, target, operand.dtype)
    place = target.mesh.coordinate(job.rank())
    shape = (0,) if place is None or call.name.startswith("new_") else target.local_shape(place)
    return lambda unread: [unread.new_empty(shape)]


def _overlap(view: Tensor, base: Tensor) -> bool:
    return (
        view.data_ptr() == base.data_ptr()
        or not view.numel()
        or view.untyped_storage() is base.untyped_storage()
    )
