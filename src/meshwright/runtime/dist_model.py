"""The object that users train with."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.comm import job
from meshwright.comm.ledger import Ledger, recording
from meshwright.data.loader import DistLoader
from meshwright.errors import BatchError, CaptureError, ModeError
from meshwright.graph.capture import named_tensors
from meshwright.graph.listing import Listing
from meshwright.graph.task import Batch, Mode, Task
from meshwright.parallel import optimizer as updates
from meshwright.parallel.replicas import Replicas
from meshwright.planner.plan import Plan
from meshwright.planner.strategy import Strategy
from meshwright.runtime import precision, timeline
from meshwright.runtime.engine import Engine
from meshwright.runtime.planning import Planning
from meshwright.runtime.program import Outcome, Program
from meshwright.tensor.gathered import store


class DistModel:
    """A module with its loss and optimizer, spread over the ranks. `to_static` makes one.

    Calling it runs one step of the current mode. All ranks make every call.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: Callable[..., Any] | None,
        optimizer: Optimizer | None,
        strategy: Strategy,
        batch_dims: Any,
        loader: DistLoader | None,
        replicas: Replicas,
    ) -> None:
        self.module, self.loss, self.optimizer, self.strategy = module, loss, optimizer, strategy
        self.grad_norm: Tensor | None = None
        self.mode: Mode = (
            "train" if optimizer is not None else "eval" if loss is not None else "predict"
        )
        if self.mode != "train":
            module.eval()
        self._batch_dims, self._loader, self._replicas = batch_dims, loader, replicas
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        planning = Planning(strategy, self._parameters, updates.state_copies(optimizer), names)
        self._engine = Engine(planning, replicas, 0 if loader is None else loader.known_length())
        self._scale = precision.LossScale() if strategy.precision == "fp16" else None
        self._ledger: Ledger | None = None
        self._example: Any = None  # a batch to capture other modes with
        self._label: tuple[int, Any] | None = (
            None  # the length of a labelled batch, and its label's kind
        )
        if loader is not None:
            self._remember(loader.peek(), labelled=True)
            self._prepare(self.mode)
        replicas.mark(self._parameters())

    def train(self, mode: bool = True) -> Self:
        """Steps run forward, backward and the update, and return the loss."""
        if not mode:
            return self.eval()
        if self.optimizer is None:
            raise ModeError("train mode needs an optimizer.\nPass optimizer= to to_static.")
        return self._enter("train")

    def eval(self) -> Self:
        """Steps return the loss, and change nothing."""
        if self.loss is None and self.optimizer is None and self._example is not None:
            self._prepare("eval")  # only a trace can tell whether the module gives its own loss
        return self._enter("eval")

    def predict(self) -> Self:
        """Steps return the module's outputs, whole."""
        return self._enter("predict")

    def _enter(self, mode: Mode) -> Self:
        self.mode = mode
        self.module.train(mode == "train")
        return self

    def __call__(self, *batch: Any, **named: Any) -> Any:
        return self.step(*batch, **named)

    def step(self, *batch: Any, update: bool = True, outputs: bool = False, **named: Any) -> Any:
        """One step, on a batch from the loader or on plain tensors that hold the global batch.

        With `update=False` the gradients are only added to `.grad`. With `outputs=True` the result
        is `(loss, outputs)`.
        """
        transport, parameters = job.current().transport, self._parameters()
        self._ledger = collections.Counter()
        with transport.together(), recording(self._ledger), timeline.span(self.mode):
            given = _one_batch(batch, named)
            task = self._task(self.mode, outputs and self.mode != "predict")
            if not self._replicas.knows(parameters):
                self._replicas.adopt(model_state(self.module, self.loss, self.optimizer))
            settings = {"update": update, "groups": updates.hyperparameters(self.optimizer)}
            outcome = self._engine.run(task, self._batch(given, self.mode), parameters, settings)
            # From here on no rank reads a parameter, and none has failed.
            transport.barrier("end a step")
            with timeline.span("update", "compute"):
                self._apply(outcome, parameters, update)
            transport.barrier("end an update")
        self._replicas.mark(parameters)
        self._follow_plan()
        self._remember(given, labelled=self.mode != "predict")
        if self.mode == "predict":
            return outcome.outputs
        return (outcome.loss, outcome.outputs) if outputs else outcome.loss

    def _task(self, mode: Mode, with_outputs: bool = False) -> Task:
        dtype = precision.DTYPES.get(self.strategy.precision or "")
        if dtype is not None and self.optimizer is not None:
            precision.widen(self._parameters(), self.optimizer)
        scale = self._scale.tensor if self._scale else None
        return Task(self.module, self.loss, mode, with_outputs, dtype, job.device().type, scale)

    def _remember(self, batch: Any, labelled: bool) -> None:
        if labelled or self._example is None:
            self._example = batch
        if labelled and isinstance(batch, tuple | list):
            self._label = len(batch), _kind(batch[-1])

    def _apply(self, outcome: Outcome, parameters: list[Tensor], update: bool) -> None:
        with torch.no_grad():
            for target, value in outcome.writes:
                store(target, value)
            while outcome.gradients:  # each is freed as soon as it has been added
                parameter, gradient = outcome.gradients.pop()
                if self._scale is not None:
                    gradient = gradient.div_(self._scale.value)
                updates.add_gradient(parameter, gradient)
        if self.mode != "train" or not update or self.optimizer is None:
            return
        if self._vet([p.grad for p in parameters if p.grad is not None]):
            with updates.prepared(self.optimizer):
                self.optimizer.step()
        for parameter in parameters:
            parameter.grad = None

    def _vet(self, gradients: list[Tensor]) -> bool:
        """Clip the gradients. False if they have overflowed, and the update is to be skipped."""
        limit = self.strategy.clip_grad_norm
        if limit is None and self._scale is None:
            return True
        norm = updates.global_norm(gradients)
        if limit is not None:
            self.grad_norm = norm
            updates.clip(gradients, norm, limit)
        return self._scale is None or self._scale.allows_update(norm)

    def _parameters(self) -> list[Tensor]:
        own = self.loss.parameters() if isinstance(self.loss, torch.nn.Module) else ()
        found = (*self.module.parameters(), *own, *updates.parameters_of(self.optimizer))
        return list({id(parameter): parameter for parameter in found}.values())

    def _batch(self, given: Any, mode: Mode) -> Batch:
        if mode == "predict" and isinstance(given, tuple | list) and self._has_label(given):
            given = given[:-1]
        return Batch.of(given, self._batch_dims, job.device())

    def _has_label(self, batch: tuple[Any, ...] | list[Any]) -> bool:
        if self.loss is not None and batch and self._label == (len(batch), _kind(batch[-1])):
            return True
        try:
            inspect.signature(self.module.forward).bind(*batch)
        except TypeError:
            return len(batch) > 1
        return False

    def _prepare(self, mode: Mode) -> Program | None:
        transport = job.current().transport
        with transport.together():
            task = self._task(mode)
            program = self._engine.prepare(task, self._batch(self._example, mode))
            transport.barrier("prepare")
        self._follow_plan()
        return program

    def _follow_plan(self) -> None:
        if self._loader is not None:
            self._loader.mesh = self._engine.planning.places.everywhere

    @property
    def plan(self) -> Plan:
        """What the planner chose. It prints as a table."""
        plan = self._engine.planning.plan
        if plan is None:
            raise ModeError(_NO_BATCH_YET)
        return plan

    @property
    def loss_scale(self) -> float | None:
        """Under `precision="fp16"`, what the loss is multiplied by before backward."""
        return self._scale.value if self._scale else None

    def timeline(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """The steps within the block, on all ranks, go to one trace that Perfetto opens."""
        return timeline.recording(path)

    def run_state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the tensors, so that a resumed run has the same bits."""
        scale = self._scale and [self._scale.value, self._scale.good_steps]
        return {"job": self._job(), "loss_scale": scale, **self._engine.state()}

    def load_run_state(self, state: dict[str, Any]) -> None:
        """The plan holds only for the same ranks and strategy; the loss scale for any."""
        if self._scale is not None and state["loss_scale"] is not None:
            self._scale.set(*state["loss_scale"])
        if state["job"] == self._job():
            self._engine.resume(state)

    def _job(self) -> str:
        """The same on all ranks, whichever of them share a host."""
        own = job.current()
        link = "shared-memory" if own.transport.shares_memory else "network"
        return f"{own.size} ranks on {own.device.type} by {link}: {self.strategy}"

    @property
    def ledger(self) -> Ledger:
        """What travelled in the last step; before the first, what the plan expects."""
        return self.plan.ledger if self._ledger is None else self._ledger

    @property
    def step_counts(self) -> dict[str, int]:
        """How many steps have run as a generated program, and how many eagerly."""
        return {kind: self._engine.counts[kind] for kind in ("captured", "eager")}

    def serial_main_program(self, mode: Mode | None = None) -> Listing:
        """The captured graph, as one process would run it."""
        return self._program(mode or self.mode).captured.graph.listing()

    def dist_main_program(self, mode: Mode | None = None) -> Listing:
        """The program that this rank runs."""
        return self._program(mode or self.mode).source

    def _program(self, mode: Mode) -> Program:
        """For a mode that has not run yet, it is captured now, so all ranks must ask."""
        if mode not in ("train", "eval", "predict"):
            raise ModeError(f"There is no mode {mode!r}.\nUse 'train', 'eval' or 'predict'.")
        if mode not in self._engine.latest and mode not in self._engine.refusals:
            if self._example is None:
                raise ModeError(_NO_BATCH_YET)
            before, flags = self.mode, [(part, part.training) for part in self.module.modules()]
            try:
                if mode != before:
                    getattr(self, mode)()
                self._prepare(mode)
            finally:
                self.mode = before
                for part, training in flags:
                    part.training = training
        if mode not in self._engine.latest:
            reason = self._engine.refusals.get(mode, "its first step has yet to run")
            raise CaptureError(f"{mode} mode has no program, since it runs eagerly: {reason}")
        return self._engine.latest[mode]

    if not TYPE_CHECKING:  # or a type checker would accept every name

        def __getattr__(self, name: str) -> NoReturn:
            message = f"A DistModel has no attribute {name!r}."
            if not name.startswith("_") and hasattr(vars(self).get("module"), name):
                message += f"\nYour module has: use model.module.{name}."
            raise AttributeError(message)

    def parameters(self) -> Iterator[Tensor]:
        return self.module.parameters()

    def state_dict(self) -> dict[str, Any]:
        """Under the module's own names, without communication. Values may be `DistTensor`s."""
        return self.module.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """Values are whole tensors, the same on every rank, or `DistTensor`s."""
        return self.module.load_state_dict(state, strict)


_NO_BATCH_YET = (
    "Nothing is planned before the first batch.\nRun a step, or pass a loader to to_static."
)


def _kind(item: Any) -> Any:
    return (item.dtype, item.ndim) if isinstance(item, Tensor) else type(item)


def _one_batch(positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if bool(positional) == bool(named):
        raise BatchError(
            "A step takes its batch in one of three ways: model(batch), model(x, y) or "
            "model(**batch).\nPass positional or keyword arguments, and not both or neither."
        )
    return named or (positional[0] if len(positional) == 1 else positional)


def model_state(
    module: torch.nn.Module, loss: object, optimizer: Optimizer | None
) -> dict[str, Tensor]:
    tensors = named_tensors(module, loss)
    names = {id(tensor): name for name, tensor in tensors.items()}
    for position, parameter in enumerate(updates.parameters_of(optimizer)):
        name = names.get(id(parameter), f"parameter {position} of the optimizer")
        tensors[name] = parameter
        state = optimizer.state.get(parameter, {}) if optimizer else {}
        tensors |= {f"{key} of {name}": v for key, v in state.items() if isinstance(v, Tensor)}
    return tensors
