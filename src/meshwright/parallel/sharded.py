"""Data parallelism with sharded state, for the user's own loop."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright import internals
from meshwright.checkpoint.initialising import Initialiser
from meshwright.checkpoint.pretrained import Place, materialise
from meshwright.comm import job
from meshwright.comm.ledger import labels, recording
from meshwright.comm.transfer import Batched
from meshwright.errors import (
    ArgumentError,
    CommunicationError,
    LayoutError,
    ModelError,
    StrategyError,
)
from meshwright.layout.boxes import intervals
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.parallel import optimizer as updates
from meshwright.parallel.collectives import global_mean
from meshwright.parallel.eager_model import EagerModel, megabytes, require_unwrapped
from meshwright.parallel.fetching import Fetcher, require_same_writes
from meshwright.parallel.gradients import Entry
from meshwright.parallel.shards import ShardedTensor
from meshwright.parallel.state import in_layout
from meshwright.parallel.team import ADVICE, DONE, END_OF_BACKWARD, Word
from meshwright.parallel.windows import open_windows, shard_within
from meshwright.planner.machine.costs import Residence
from meshwright.planner.searching.space import shard_further
from meshwright.tensor.dist_tensor import from_piece, layout_of, local_of, whole
from meshwright.tensor.resharding import mesh_or_all

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_STEPPING = "in optimizer.step()"


def sharded_data_parallel(
    module: torch.nn.Module,
    optimizer: Optimizer,
    stage: int = 3,
    fuse_broadcast_MB: float = 32,
    precision: str | None = None,
    mesh: ProcessMesh | None = None,
    *,
    weights: Place | None = None,
    init_fn: Initialiser | None = None,
) -> tuple[ShardedModel, Optimizer]:
    """The training loop of `DataParallel`, with the state split over the ranks.

    Stage 1 splits the optimizer's state, 2 the gradients too, and 3 the parameters too. A mesh of
    two axes splits along the last and replicates along the first. `weights` and `init_fn` are
    those of `to_static`, for a module on the meta device.

    >>> module = torch.nn.Linear(2, 1)
    >>> model, optimizer = sharded_data_parallel(module, torch.optim.SGD(module.parameters(), 0.1))
    >>> model(torch.ones(3, 2)).sum().backward()
    >>> module.bias.grad.tolist()
    [3.0]
    """
    if stage not in (1, 2, 3) or isinstance(stage, bool):
        raise StrategyError(
            f"stage is {stage!r}.\nUse 1, 2 or 3; for no sharding, mw.DataParallel."
        )
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        raise StrategyError(f"precision is {precision!r}.\nUse 'bf16', 'fp16' or None.")
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(f"optimizer must be a torch.optim.Optimizer, but is {optimizer!r}.")
    mesh, unit_bytes = mesh_or_all(mesh), megabytes("fuse_broadcast_MB", fuse_broadcast_MB)
    if mesh.ndim > 2 or mesh.size() < job.world_size():
        raise LayoutError(f"{mesh!r} cannot hold shards.\nUse one or two axes, with all ranks.")
    require_unwrapped(module)
    materialise(module, weights, init_fn, optimizer, mesh)
    model = ShardedModel(module, optimizer, stage, unit_bytes, _PRECISIONS[precision], mesh)
    return model, optimizer


class ShardedModel(EagerModel):
    _moves_parameters = True

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: Optimizer,
        stage: int,
        unit_bytes: float,
        low_precision: torch.dtype | None,
        mesh: ProcessMesh,
    ) -> None:
        super().__init__(module, mesh)
        self.stage, self._optimizer, self._low_precision = stage, optimizer, low_precision
        self.is_updating = self._is_stepping = self._has_done_ranks = self._lent_whole = False
        self._always_reduces = stage > 1  # under `no_sync` too: no rank is to hold whole gradients
        self._depth, self._autocast = 0, contextlib.ExitStack()
        self._handled: BaseException | None = None
        self._check_optimizer({id(parameter) for parameter in module.parameters()})
        named = list(module.named_parameters())
        for name, parameter in named:
            if internals.has_accumulation_hooks(parameter):
                raise ModelError(
                    f"{name} has a hook that runs after its gradient is accumulated, which never "
                    "happens to a shard.\nUse register_hook, or a hook of the optimizer."
                )
        wholes = [whole(parameter).contiguous() for _, parameter in named] if stage < 3 else []
        opened = open_windows([(p, self._residence(p)) for _, p in named]) if stage == 3 else {}
        windows = [opened.get(id(parameter)) for _, parameter in named]
        entries = [
            Entry(
                name,
                parameter,
                self._shard(at, parameter, wholes[at] if wholes else None, windows[at]),
            )
            for at, (name, parameter) in enumerate(named)
        ]
        self._fetcher = Fetcher(entries, self._team, unit_bytes, wholes, windows)
        self._start(entries, (unit_bytes, 0))
        # Hooks on the module itself, so that its own methods, such as `generate`, work too.
        module.register_forward_pre_hook(_hook(self._enter_forward, module), prepend=True)
        module.register_forward_hook(_hook(self._leave_forward, module), always_call=True)
        self._plain_step = optimizer.step
        _extend(optimizer, "step", self._step)
        _extend(optimizer, "zero_grad", self._zero_grad)

    def _check_optimizer(self, known: set[int]) -> None:
        for position, parameter in enumerate(updates.parameters_of(self._optimizer)):
            if id(parameter) not in known:
                raise ModelError(
                    f"Parameter {position} of the optimizer, of shape {tuple(parameter.shape)}, is "
                    "not the module's, so its gradient would not be averaged.\n"
                    "Make it a part of the module."
                )

    def _residence(self, parameter: Tensor) -> Residence:
        everywhere = Layout(self.process_mesh, parameter.shape)
        return Residence(shard_further(everywhere, [self.process_mesh.ndim - 1]), everywhere)

    def _shard(
        self, position: int, parameter: Tensor, copy: Tensor | None, window: Tensor | None
    ) -> Tensor:
        """Turn a parameter into its shard, and return a leaf without data for its gradient."""
        mesh, at = self.process_mesh, self._residence(parameter)
        layout = at.stored
        leaf = local_of(parameter).new_empty(()).expand(parameter.shape)
        if leaf.is_floating_point() or leaf.is_complex():
            leaf.requires_grad_()
        for hook in internals.take_gradient_hooks(parameter):
            leaf.register_hook(hook)
        shard = (
            in_layout(parameter, layout) if window is None else shard_within(window, parameter, at)
        )
        if copy is not None:  # the shard is a part of the whole copy
            spans = layout.spans(mesh.coordinate(job.rank()) or ())
            for dim, size in enumerate(layout.shape):
                for first, stop in intervals(size, spans[dim]) or [(0, 0)]:
                    copy = copy.narrow(dim, first, stop - first)
            shard = from_piece(copy, layout)
        gradient = parameter.grad
        Tensor.requires_grad_(shard, parameter.requires_grad)
        internals.become(parameter, shard)
        parameter.grad = None if gradient is None else in_layout(gradient, layout)
        parameter.__class__ = ShardedTensor
        vars(parameter).pop("placed_by_planner", None)
        vars(parameter).update(lender=self, position=position, has_own_hook=True)
        return leaf

    def lend(self, index: int, low_precision: torch.dtype | None, only_reads: bool) -> Tensor:
        is_backward = internals.backward_number() is not None
        if is_backward and self.stage == 3:
            self._team.enter_backward()
        direction = -1 if is_backward else min(self._depth, 1)
        return self._fetcher.lend(index, low_precision, direction, only_reads)

    def discard_copies(self) -> None:
        with contextlib.suppress(ModelError):  # about the write that the caller reports
            self._fetcher.release()

    def before_write(self) -> None:
        """Within a pass, a rank that is behind may still need the shard as it is."""
        is_in_pass = self._depth or internals.backward_number() is not None
        if self.stage == 3 and is_in_pass and not self.is_updating:
            self._team.meet("writing to a parameter")

    def leaf(self, index: int) -> Tensor:
        return self._gradients.entries[index].leaf

    def precision_now(self) -> torch.dtype | None:
        """Where autocast is off, as outside forward, code gets the master weights."""
        return self._low_precision if torch.is_autocast_enabled(job.device().type) else None

    def _enter_forward(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._handled = sys.exception()  # forward may be called within an `except`
            self._team.enter_forward()
            if self._low_precision is not None:
                kind, dtype = job.device().type, self._low_precision
                self._autocast.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            self._fetcher.begin_forward()

    def _leave_forward(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._autocast.close()
            has_raised, self._handled = sys.exception() is not self._handled, None
            # Ranks on a longer branch may still need this one's shards.
            if self.stage == 3 and not self._team.in_backward and not has_raised:
                self._team.meet("ending a forward pass")
                if not torch.is_grad_enabled():
                    self._fetcher.release()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad(super().zero_grad, set_to_none)

    def _zero_grad(self, usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        usual(*args, **kwargs)
        for entry in self._gradients.entries:
            entry.leaf.grad = None

    def _step(self, usual: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        self._check_optimizer(self._known)
        if closure is not None:
            if self._team.is_joining:
                raise ModelError(
                    "A rank that is done cannot follow an optimizer through a closure.\n"
                    "Inside join(), call backward yourself, and then step()."
                )
            kwargs["closure"] = functools.partial(self._run_closure, closure)
        self._is_stepping = True
        try:
            self._team.meet(_STEPPING)
        finally:
            self._is_stepping = False
        return self._update(functools.partial(usual, **kwargs))

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        self.is_updating = False
        try:
            loss = closure()
        finally:
            self.is_updating = True
        # An optimizer that decides by the loss must see one number on all ranks.
        return (
            None
            if loss is None
            else global_mean(torch.as_tensor(loss).detach(), 1, self.process_mesh)
        )

    def _update(self, step: Callable[[], Any]) -> Any:
        self._steps += 1
        self.is_updating = True
        try:
            with recording(self.ledger), updates.prepared(self._optimizer):
                result = step()
        finally:
            self.is_updating = False
        with recording(self.ledger), torch.no_grad():
            self._fetcher.refresh_together()
        return result

    def _extra_news(self, point: str | None) -> Any:
        rates = None
        if self._is_stepping:
            rates = updates.hyperparameters(self._optimizer), self._dense_gradients()
        return self._fetcher.news(), self._team.in_backward, rates

    def _serve_extra(self, words: Sequence[Word], extras: Sequence[Any], point: str | None) -> None:
        is_backward = any(needs.wanted and backward for needs, backward, _ in extras)
        require_same_writes([needs for needs, _, _ in extras])
        wanted = (want for needs, _, _ in extras for want in needs.wanted)
        self._fetcher.serve(wanted, "backward" if is_backward else "forward")
        self._has_done_ranks = any(word.point == DONE for word in words)
        if point in (END_OF_BACKWARD, DONE):
            self._fetcher.release()
        rates = [rates for _, _, rates in extras if rates is not None]
        if point == _STEPPING and rates:
            if any(other != rates[0] for other in rates):
                raise CommunicationError(f"The ranks' optimizers differ: {rates}.\n{ADVICE}")
            if self._lent_whole:
                ranks = zip(self.process_mesh.ranks, words, strict=True)
                self._move_gradients(
                    next(r for r, word in ranks if word.point != DONE), rates[0][1]
                )
                self._lent_whole = False
            if words[self.process_mesh.ranks.index(job.rank())].point == DONE:
                # A rank that is done still owns shards, and updates them as the others do.
                for group, given in zip(self._optimizer.param_groups, rates[0][0], strict=True):
                    group.update(given)
                self._update(self._plain_step)

    def _averaged(self, indices: set[int]) -> None:
        """Once a rank is done it will not clip or unscale, so the others get whole gradients to
        work on, and send it its part before the update.
        """
        self._lent_whole = self._has_done_ranks
        if self._has_done_ranks:
            self._move_gradients(None)

    def _move_gradients(self, source: int | None, indices: Sequence[int] | None = None) -> None:
        """From shards to whole plain tensors, or from those of rank `source` back to shards."""
        mesh, entries = self.process_mesh, self._gradients.entries
        indices = self._dense_gradients() if indices is None else indices
        changes = []
        for entry in (entries[index] for index in indices):
            stored, gradient = layout_of(entry.parameter, mesh), entry.parameter.grad
            local = entry.leaf.new_empty(0) if gradient is None else local_of(gradient)
            if source is None:
                held = stored if gradient is None else layout_of(gradient, mesh)
                changes.append((local, held, stored.replicated()))
            else:
                changes.append((local, Layout(ProcessMesh([source]), stored.shape), stored))
        moved = Batched()(changes, labels([entries[index].name for index in indices], "join"))
        for index, local, (_, _, layout) in zip(indices, moved, changes, strict=True):
            entries[index].parameter.grad = local if source is None else from_piece(local, layout)
        self._gradients.mark()

    def _dense_gradients(self) -> list[int]:
        gradients = (entry.parameter.grad for entry in self._gradients.entries)
        return [index for index, g in enumerate(gradients) if g is not None and not g.is_sparse]

    def _rejoin(self, progress: Sequence[int]) -> None:
        if len(set(progress)) > 1:
            self._gradients.clear()


def _hook(action: Callable[[], None], module: torch.nn.Module) -> Callable[..., None]:
    """A deep copy of the module is a plain one, though it keeps the hooks."""
    return lambda called, *_: action() if called is module else None


def _extend(optimizer: Optimizer, name: str, extension: Callable[..., Any]) -> None:
    """Wrap a method of one optimizer. It stays a bound method, as schedulers expect."""
    usual = getattr(optimizer, name)

    @functools.wraps(getattr(usual, "__func__", usual))
    def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return extension(usual, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(method, optimizer))
