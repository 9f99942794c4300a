"""What `DataParallel` and a sharded model have in common."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.ledger import Ledger, recording
from meshwright.errors import ArgumentError, CommunicationError, ModelError, StrategyError
from meshwright.graph.capture import named_tensors
from meshwright.kernels import products
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel.buffers import Buffers
from meshwright.parallel.gradients import Entry, Gradients, Offer
from meshwright.parallel.replicas import Replicas, check_materialised
from meshwright.parallel.team import ADVICE, DONE, END_OF_BACKWARD, Word, team_of
from meshwright.structure import flatten
from meshwright.tensor.dist_tensor import DistTensor, user_layouts

MEGABYTE = 1 << 20


class News(NamedTuple):
    offer: Offer | None
    progress: tuple[int, int, str]  # forwards since the last mean, optimizer steps, their settings
    passes: int  # the backward passes of its own
    buffers: list[str]
    extra: Any


class EagerModel(torch.nn.Module):
    """Each rank runs its own batch through `module`, and gradients are the mean over ranks."""

    _always_reduces = _moves_parameters = False

    def __init__(self, module: torch.nn.Module, mesh: ProcessMesh) -> None:
        super().__init__()
        require_unwrapped(module)
        for name, tensor in named_tensors(module, None).items():
            check_materialised(name, tensor)
            is_movable = self._moves_parameters and not user_layouts([tensor])
            if isinstance(tensor, DistTensor) and not is_movable:
                raise ModelError(f"{name} is distributed already.\nPass a module of plain tensors.")
        if mesh.size() > 1 and job.device().type == "cpu":
            _refuse_sync_batch_norm(module)
        self.module = module if job.device().type == "cpu" else module.to(job.device())
        self.training = module.training
        self.process_mesh, self._team = mesh, team_of(mesh)
        self.ledger: Ledger = collections.Counter()  # of the last step
        Replicas(mesh.ranks).adopt(named_tensors(module, None))
        if mesh.size() == job.world_size():
            products.tune_typical()
        self._buffers_of_ranks = Buffers(module, mesh)
        self._forwards = self._steps = self._passes = 0
        self._rates: dict[str, Any] = {}
        self._step_is_over = self._is_recording = True
        self._is_accumulating = False

    def _start(self, entries: Sequence[Entry], bucket_sizes: tuple[float, float]) -> None:
        self._gradients = Gradients(entries, self.process_mesh, self._team, bucket_sizes)
        self._known = {id(entry.parameter) for entry in entries}
        self._team.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        self._team.enter_forward()
        if trains and self._step_is_over:
            self._check_parameters()
            self.ledger, self._step_is_over = collections.Counter(), False
        self._is_recording = trains
        outputs = self.module(*args, **kwargs)
        if trains and self._gradients.is_syncing:
            self._forwards += not self._team.in_backward
            # A rank whose loss touches no parameter must still take part.
            for tensor in flatten(outputs)[0]:
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._enter_backward)
        return outputs

    def _enter_backward(self, _: Tensor) -> None:
        if self._gradients.is_syncing:
            self._team.enter_backward()

    def _check_parameters(self) -> None:
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in self._known:
                raise ModelError(
                    f"{name} was added or replaced after the module was wrapped, so its gradient "
                    "would not be averaged.\nFinish building the module first."
                )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in the block add up on each rank; the next one outside averages all."""
        before = self._is_accumulating, self._gradients.is_syncing
        self._is_accumulating, self._gradients.is_syncing = True, self._always_reduces
        try:
            yield
        finally:
            self._is_accumulating, self._gradients.is_syncing = before

    def join(self) -> contextlib.AbstractContextManager[None]:
        """Ranks may run different numbers of steps or forwards in the block.

        One that is done serves the others, and counts as a zero gradient in the mean over all.
        """
        return self._team.join()

    def news(self, point: str | None) -> News:
        buffers = self._buffers_of_ranks.changed() if point in (END_OF_BACKWARD, DONE) else []
        progress = self._forwards, self._steps, str(self._rates)
        return News(
            self._gradients.offer(), progress, self._passes, buffers, self._extra_news(point)
        )

    def serve(self, words: Sequence[Word], news: Sequence[News], point: str | None) -> None:
        own = words[self.process_mesh.ranks.index(job.rank())]
        waiting = [word.point in (END_OF_BACKWARD, DONE) for word in words]
        with (
            torch.no_grad(),
            recording(self.ledger if self._is_recording else collections.Counter()),
        ):
            self._serve_extra(words, [each.extra for each in news], point)
            self._gradients.reduce([each.offer for each in news], waiting, own.point == DONE)
            averages = point == END_OF_BACKWARD and self._gradients.is_open
            if averages and not self._team.is_joining:
                self._check_progress([each.progress for each in news])
            if averages or point == DONE:
                self._buffers_of_ranks.equalise([each.buffers for each in news])
                self._forwards, self._step_is_over = 0, not self._is_accumulating
            if averages:
                self._passes += own.point != DONE
                self._averaged(self._gradients.finish())
            if point == DONE:
                self._rejoin([each.passes for each in news])
                self._steps, self._passes, self._rates = 0, 0, {}

    def abandon(self) -> None:
        self._gradients.abandon()
        self._forwards = 0

    def _check_progress(self, progress: Sequence[tuple[int, int, str]]) -> None:
        if len(set(progress)) > 1:
            self.abandon()
            self._steps, self._rates = 0, {}
            counts = zip(self.process_mesh.ranks, progress, strict=True)
            told = "; ".join(
                f"rank {r}: forward {p[0]} after optimizer step {p[1]}" for r, p in counts
            )
            if len({each[:2] for each in progress}) == 1:
                told = f"their optimizers stepped with {[each[2] for each in progress]}"
            raise CommunicationError(f"The ranks are in different steps ({told}).\n{ADVICE}")

    def _extra_news(self, point: str | None) -> Any:
        """What a kind of model adds to its word in a round."""

    def _serve_extra(self, words: Sequence[Word], extras: Sequence[Any], point: str | None) -> None:
        """What it does about the others'."""

    def _averaged(self, indices: set[int]) -> None:
        """Called after a pass, with the parameters to which every rank in it gave a gradient."""

    def _rejoin(self, progress: Sequence[int]) -> None:
        """Called when all ranks are done, with how many backward passes each has run."""

    def __getattr__(self, name: str) -> Any:
        """The module's own attributes, such as `generate` and `config`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under the module's own names."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getstate__(self) -> Any:
        raise ModelError(
            f"A {type(self).__name__} is tied to its ranks, and cannot be copied or pickled.\n"
            "Use its .module or its state_dict()."
        )


def _refuse_sync_batch_norm(module: torch.nn.Module) -> None:
    """Without a group of `torch.distributed`, it would quietly be a plain batch norm."""
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.SyncBatchNorm):
            raise ModelError(
                f"{name} is a SyncBatchNorm, which PyTorch runs on GPUs alone.\n"
                "Use plain batch norm: under to_static it sees the whole batch."
            )


def require_unwrapped(module: object) -> None:
    if not isinstance(module, torch.nn.Module) or isinstance(module, EagerModel):
        raise ArgumentError(
            f"module is a {type(module).__name__}.\nPass a torch.nn.Module that is not wrapped."
        )


def megabytes(name: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not value > 0:
        raise StrategyError(f"{name} is {value!r}.\nUse a positive number of megabytes.")
    return value * MEGABYTE
