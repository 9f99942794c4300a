"""A step without a graph: the module runs as it is, on a batch of distributed tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.agreement import following_rank_zero
from meshwright.comm.ledger import labels
from meshwright.comm.transfer import Batched
from meshwright.errors import ModelError
from meshwright.graph.function_modes import Checked
from meshwright.graph.task import Batch, Task
from meshwright.layout.layout import Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.state import Residences
from meshwright.runtime.program import Outcome
from meshwright.structure import replace
from meshwright.tensor.dist_tensor import (
    DistTensor,
    layout_of,
    local_of,
    user_hooks,
    whole,
    within_step,
    wrap,
)
from meshwright.tensor.piece import Piece, spec_of
from meshwright.tensor.resharding import move_to, unshard_dtensor


class EagerStep:
    """`other_meshes` are the user's, if those are not one mesh of all ranks. The batch then stays
    whole, for the model's own code to place.
    """

    def __init__(
        self,
        mesh: ProcessMesh,
        splits_batch: Sequence[bool],
        placement: Residences,
        other_meshes: Sequence[ProcessMesh] = (),
    ) -> None:
        self._mesh, self._splits_batch, self._placement = mesh, splits_batch, placement
        self._other_meshes, self._reduce = other_meshes, Batched()

    def __call__(self, task: Task, batch: Batch, parameters: Sequence[Tensor]) -> Outcome:
        inputs = [
            self._distribute(t, dim) for t, dim in zip(batch.tensors, batch.dims, strict=True)
        ]
        writes: list[tuple[Tensor, Tensor]] = []
        trained = [p for p in parameters if p.requires_grad] if task.mode == "train" else []
        earlier = [parameter.grad for parameter in trained]
        try:
            for parameter in trained:
                # A hook that runs after accumulation must see what has accumulated.
                is_hooked = user_hooks(parameter)
                parameter.grad = copy.deepcopy(parameter.grad) if is_hooked else None
                if parameter.grad is not None:
                    parameter.grad = task.scaled(parameter.grad)
            with (
                torch.set_grad_enabled(task.mode == "train"),
                following_rank_zero(),
                within_step("eager"),
                self._gathered(parameters, writes),
            ):
                with Checked():
                    loss, outputs = task(batch.build(inputs))
                if task.mode == "train" and loss is not None:
                    with torch.autocast(loss.device.type, enabled=False):
                        torch.autograd.backward(task.scaled(loss))
            gradients = self._finish([(p, p.grad) for p in trained if p.grad is not None])
            pairs = zip(trained, earlier, strict=True)
            earlier = [None if user_hooks(p) else kept for p, kept in pairs]
        finally:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
        for given, used in zip(batch.tensors, inputs, strict=True):
            if used is not given and isinstance(used, DistTensor) and used.piece.writes[0]:
                writes.append((given, used))
        loss, outputs = replace((loss, outputs), Tensor, lambda tensor: whole(tensor).clone())
        return Outcome(loss, outputs, gradients, writes)

    def _distribute(self, tensor: Tensor, dim: int | None) -> Tensor:
        if isinstance(tensor, DistTensor) and tensor.process_mesh in self._other_meshes:
            return tensor
        if self._other_meshes:
            return unshard_dtensor(tensor)
        if self._mesh.size() == 1 or (dim is None and not isinstance(tensor, DistTensor)):
            return tensor
        split = None if dim is None else Split(dim, 1, tensor.shape[dim])
        states = [split if splits else None for splits in self._splits_batch]
        return move_to(tensor, Layout(self._mesh, tensor.shape, states))

    @contextmanager
    def _gathered(
        self, parameters: Sequence[Tensor], writes: list[tuple[Tensor, Tensor]]
    ) -> Iterator[None]:
        """For the length of the block, sharded parameters are in the layouts that a step reads."""
        placement = self._placement
        sharded = [
            (parameter, parameter.piece, at.read)
            for parameter in parameters
            if isinstance(parameter, DistTensor)
            if (at := placement.residence(parameter)) and at.stored is not at.read
        ]
        data = placement.read([parameter for parameter, _, _ in sharded])
        shared = {id(parameter) for parameter, _, _ in sharded if placement.has_window(parameter)}
        lent = [
            Piece(spec_of(s[2], local.dtype), local) for s, local in zip(sharded, data, strict=True)
        ]
        for (parameter, _, _), piece in zip(sharded, lent, strict=True):
            parameter.piece = piece
        try:
            yield
            for (parameter, _, _), piece in zip(sharded, lent, strict=True):
                if piece.writes[0] and id(parameter) in shared:
                    raise ModelError(
                        "This step wrote to a parameter, which the step that was planned did not.\n"
                        "Use Strategy(capture='off') for such a model."
                    )
                if piece.writes[0] or parameter.piece is not piece:
                    writes.append((parameter, wrap(parameter.piece)))
        finally:
            for parameter, piece, _ in sharded:
                parameter.piece = piece

    def _finish(self, gradients: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Reduce the gradients to their parameters' layouts, all in the same messages."""
        changes = []
        for parameter, gradient in gradients:
            mesh = next(
                (t.process_mesh for t in (gradient, parameter) if isinstance(t, DistTensor)),
                self._mesh,
            )
            if gradient.is_sparse and isinstance(parameter, DistTensor):
                gradient = gradient.to_dense()
            if not isinstance(parameter, DistTensor) and mesh.size() < job.world_size():
                gradient = whole(gradient)
            changes.append(
                (local_of(gradient), layout_of(gradient, mesh), layout_of(parameter, mesh))
            )
        return [
            (pair[0], local)
            for pair, local in zip(
                gradients,
                self._reduce(
                    changes, labels([self._placement.name(p) for p, _ in gradients], "gradients")
                ),
                strict=True,
            )
        ]
