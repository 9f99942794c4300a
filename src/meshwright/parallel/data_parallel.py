"""Data parallelism for the user's own loop, whatever branches the ranks take."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright.comm import job
from meshwright.comm.transfer import Batched
from meshwright.errors import ModelError
from meshwright.kernels.linear import TunedProducts
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.buffers import copy_from
from meshwright.parallel.eager_model import EagerModel, megabytes
from meshwright.parallel.gradients import Entry
from meshwright.parallel.optimizer import hyperparameters, parameters_of
from meshwright.structure import replace
from meshwright.tensor.resharding import mesh_or_all


class DataParallel(EagerModel):
    """Each rank runs its own batch, and after `backward` every `.grad` is the mean over ranks.

    A parameter that some ranks did not use counts as a zero gradient there; one that none used
    keeps its `.grad`. With `find_unused_parameters=False` either is an error. Gradients leave
    in buckets of `comm_buffer_size` megabytes, and the last bucket is `last_comm_buffer_size`.

    >>> model = DataParallel(torch.nn.Linear(2, 1))
    >>> model(torch.ones(3, 2)).sum().backward()
    >>> model.module.bias.grad
    tensor([3.])
    """

    def __init__(
        self,
        module: torch.nn.Module,
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = True,
        mesh: ProcessMesh | None = None,
    ) -> None:
        sizes = (
            megabytes("comm_buffer_size", comm_buffer_size),
            megabytes("last_comm_buffer_size", last_comm_buffer_size),
        )
        super().__init__(module, mesh_or_all(mesh))
        self.find_unused_parameters = find_unused_parameters
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._inherited: dict[tuple[str, ...], Any] = {}
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._start([Entry(name, p, p) for name, p in module.named_parameters()], sizes)
        # The optimizer is not ours, yet a skipped step must show, and `join` must carry its state.
        before_step = weakref.WeakMethod(self._before_step)
        handle = register_optimizer_step_pre_hook(lambda o, *_: (hook := before_step()) and hook(o))
        weakref.finalize(self, handle.remove)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with TunedProducts() if job.device().type == "cpu" else contextlib.nullcontext():
            return super().forward(*args, **kwargs)

    def _key(self, optimizer: Optimizer) -> tuple[str, ...]:
        return tuple(self._names[id(p)] for p in parameters_of(optimizer) if id(p) in self._names)

    def _before_step(self, optimizer: Optimizer) -> None:
        if self._key(optimizer):
            self._steps += 1
            self._optimizers.add(optimizer)
            self._inherit(optimizer)
            self._rates[self._key(optimizer)[0]] = hyperparameters(optimizer)

    def _inherit(self, optimizer: Optimizer) -> None:
        state = self._inherited.pop(self._key(optimizer), None)
        if state is not None:
            optimizer.load_state_dict(state)

    def _averaged(self, indices: set[int]) -> None:
        unused = [
            entry.name
            for index, entry in enumerate(self._gradients.entries)
            if not self.find_unused_parameters
            and entry.parameter.requires_grad
            and index not in indices
        ]
        if unused:
            raise ModelError(
                f"Not every rank gave a gradient to {', '.join(unused)}.\n"
                "Use every parameter, freeze those, or leave find_unused_parameters on."
            )

    def _rejoin(self, progress: Sequence[int]) -> None:
        """Ranks that were done early take over the state of the one that went furthest."""
        if len(set(progress)) == 1:
            return
        mesh = self.process_mesh
        position = progress.index(max(progress))
        leader, parameters = mesh.ranks[position], dict(self.module.named_parameters())
        copy_from(parameters, dict.fromkeys(parameters, leader), mesh, Batched(), "join")
        is_behind = progress[mesh.ranks.index(job.rank())] < progress[position]
        states = {self._key(o): o.state_dict() for o in self._optimizers if job.rank() == leader}
        states = replace(states, torch.Tensor, torch.Tensor.cpu)  # or they would come on its card
        states = job.current().transport.gather_objects(states, "join", mesh.ranks)[position]
        if is_behind:
            self._gradients.clear()
            # A rank that never made a step has not met the optimizer yet.
            self._inherited = states
            for optimizer in self._optimizers:
                self._inherit(optimizer)
