"""Deciding how each step runs: by a program that exists, by a new one, or eagerly."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.errors import BatchError, CaptureError, EagerWarning, ModelError, StrategyError
from meshwright.graph.capture import Captured, SettlingError, UnexplainedError, capture, rehearse
from meshwright.graph.task import Batch, Task
from meshwright.parallel.replicas import Replicas
from meshwright.planner.decisions import Decisions
from meshwright.randomness import derive_seed
from meshwright.runtime import timeline
from meshwright.runtime.agreement import agree
from meshwright.runtime.planning import Planning
from meshwright.runtime.program import Outcome, Program
from meshwright.structure import is_aliased

# For each node, what a capture takes and an eager step loses; and the share that it loses besides.
_CAPTURE_SECONDS, _DISPATCH_SECONDS, _EAGER_LOSS = 7e-4, 40e-6, 0.1
_PROGRAMS_KEPT = 64
_SIGNATURES_KEPT = 4096


@dataclass
class _History:
    """Of one signature: one mode, with batches of the same sizes."""

    programs: list[Program] = field(default_factory=list)
    misses: int = 0
    patience: int = 0  # how many steps without a program run eagerly before the next capture
    checked: bool = False
    was_captured: bool = False  # in the run that this one resumes


class Engine:
    def __init__(self, planning: Planning, replicas: Replicas, epoch: int) -> None:
        """`epoch` is how many training steps to expect at least."""
        self.planning, self._replicas, self._epoch = planning, replicas, epoch
        self._trained = 0  # steps, with those of the run that this one resumes
        self.latest: dict[str, Program] = {}  # by mode
        self.refusals: dict[str, str] = {}  # why a mode cannot be captured
        self.counts: collections.Counter[str] = collections.Counter()
        self._histories: dict[int, _History] = {}  # by the signature's hash
        self._programs: collections.deque[tuple[_History, Program]] = collections.deque()
        self._worth: dict[str, int] = {}  # by mode, the eager steps that lose what a capture takes
        self._settling: set[str] = set()
        self._has_warned = False
        self._placement = planning.placement

    def run(self, task: Task, batch: Batch, parameters: Sequence[Tensor], settings: Any) -> Outcome:
        program = self.prepare(task, batch, parameters, settings)
        try:
            if program is None:
                with timeline.span("eager step", "compute"):
                    outcome = self.planning.eager_step(task, batch, parameters)
            else:
                outcome = program(batch, self.planning.placement)
        except Exception as error:
            misfit = batch.misfit(error)
            if misfit is error:
                raise
            raise misfit from error
        for target, _ in outcome.writes:
            if any(target is given for given in batch.tensors) and is_aliased(
                target, batch.tensors
            ):
                raise BatchError(
                    "The model writes to a tensor of its batch that shares memory with another.\n"
                    "Pass a clone of one of them."
                )
        self.counts["eager" if program is None else "captured"] += 1
        self._trained += task.mode == "train"
        return outcome

    def prepare(
        self, task: Task, batch: Batch, parameters: Sequence[Tensor] = (), settings: Any = None
    ) -> Program | None:
        """The program for this step, or None if it is to run eagerly. All ranks decide alike."""
        if self.planning.forget_if_disturbed():
            self.refusals.clear()
        self._forget_moved_programs()
        # Under a limit, a step needs room for the gradients that earlier ones have left.
        is_limited = self.planning.strategy.memory_limit is not None
        accumulates = is_limited and any(parameter.grad is not None for parameter in parameters)
        signature = derive_seed(
            task.mode, task.with_outputs, _autocast(), accumulates, *batch.signature
        )
        history = self._history(signature, task.mode)
        found = next((at for at, p in enumerate(history.programs) if p.captured.holds()), None)
        writes = self._replicas.writes(parameters)
        claims = agree(task, batch, signature, settings, (found, writes), not history.checked)
        history.checked = True
        if len({count for _, count in claims}) > 1:
            self._replicas.require_equal(parameters)
        unanimous = all(other == found for other, _ in claims)
        if found is not None and unanimous:
            program = self.latest[task.mode] = history.programs[found]
            return program
        history.misses += 1
        if self.planning.strategy.capture == "off":
            self._refuse(task, "capture is off", announce=False)
        required = self.planning.strategy.capture == "required" or self.planning.needs_programs
        required, history.was_captured = required or history.was_captured, False
        if task.mode in self.refusals or (
            unanimous and not required and not self._pays(history, task.mode)
        ):
            return None
        return self._capture(task, batch, history, accumulates)

    def _pays(self, history: _History, mode: str) -> bool:
        """Whether a shape has run eagerly long enough, or is set to before the epoch ends."""
        steps, patience = self._trained, history.patience
        is_foreseen = mode == "train" and steps >= patience and not history.programs
        to_come = (history.misses - 1) * (self._epoch - steps) / max(steps, 1) if is_foreseen else 0
        return max(history.misses, to_come) > patience

    def state(self) -> dict[str, Any]:
        """What decides how later steps run. Eager and captured ones round and draw differently."""
        decisions = self.planning.placed_by
        return {
            "decisions": decisions and decisions.to_json(),
            "worth": dict(self._worth),
            "trained": self._trained,
            "signatures": [
                [f"{key:x}", h.misses, h.patience, bool(h.programs) or h.was_captured]
                for key, h in self._histories.items()
            ],
        }

    def resume(self, state: dict[str, Any]) -> None:
        if state["decisions"] is not None:
            self.planning.resume(Decisions.from_json(state["decisions"]))
        # Format 1 allows these two to be missing.
        self._worth.update(state.get("worth", {}))
        self._trained = state.get("trained", 0)
        for key, *saved in state["signatures"]:
            history = self._histories.setdefault(int(key, 16), _History())
            history.misses, history.patience, history.was_captured = saved

    def _forget_moved_programs(self) -> None:
        """A program holds for the layouts in which the parameters were when it was made."""
        if self._placement is not self.planning.placement:
            self._placement = self.planning.placement
            for history in self._histories.values():
                history.programs = []
            self._programs.clear()
            self.latest.clear()

    def _history(self, signature: int, mode: str) -> _History:
        if signature not in self._histories:
            if len(self._histories) >= _SIGNATURES_KEPT:
                self._histories = {key: h for key, h in self._histories.items() if h.programs}
            # The first shape of a mode is captured at once. Later ones must first prove common.
            patience = self._worth[mode] if mode in self.latest else 0
            self._histories[signature] = _History(patience=patience)
        return self._histories[signature]

    def _capture(
        self, task: Task, batch: Batch, history: _History, accumulates: bool
    ) -> Program | None:
        transport = job.current().transport
        captured: Captured | CaptureError
        try:
            captured = capture(task, batch, job.device())
        except CaptureError as error:
            captured = error
        verdict = captured.graph.digest if isinstance(captured, Captured) else captured
        verdicts = transport.gather_objects(verdict, "compare graphs")
        refusal = next((v for v in verdicts if isinstance(v, CaptureError)), None)
        if isinstance(refusal, UnexplainedError):
            rehearse(task, batch)
            transport.barrier("rehearse")
        may_settle = task.mode not in self._settling and self.planning.strategy.memory_limit is None
        if isinstance(refusal, SettlingError) and may_settle:
            self._settling.add(task.mode)
            self.planning.plan_eagerly(str(refusal), mode=None)
            history.misses = 0
            return None
        if refusal is not None:
            self._refuse(task, str(refusal))
            return None
        if len(set(verdicts)) > 1:
            raise ModelError(
                "The ranks would compute different steps.\nMake the same changes to the model on "
                "all ranks, such as train() and eval(), freezing layers and setting attributes."
            )
        assert isinstance(captured, Captured)
        state = enumerate(captured.graph.state.items())
        self._replicas.adopt(
            {f"{value.name} (input {at})": tensor for at, (value, tensor) in state}
        )
        program = self.planning.compile(captured, task.mode, accumulates)
        self._forget_moved_programs()
        self.latest[task.mode] = program
        worth = self._worth.setdefault(task.mode, _steps_worth_a_capture(program))
        # State that changes all the time would otherwise be captured again at every step.
        wasted = bool(history.programs) and history.programs[0].steps < worth
        history.misses, history.patience = 0, max(2 * history.patience, 2) if wasted else 0
        history.programs.insert(0, program)
        self._programs.append((history, program))
        if len(self._programs) > _PROGRAMS_KEPT:
            owner, oldest = self._programs.popleft()
            owner.programs = [kept for kept in owner.programs if kept is not oldest]
        return program

    def _refuse(self, task: Task, reason: str, announce: bool = True) -> None:
        strategy = self.planning.strategy
        if strategy.capture == "required":
            raise CaptureError(
                f"The model cannot be captured: {reason}\n"
                "Change that, or let it run eagerly with Strategy(capture='auto')."
            )
        if pin := strategy.needs_graph(job.world_size()):
            raise StrategyError(
                f"{pin} needs a captured model, but this one runs eagerly: {reason}\n"
                "Remove the pin: an eager model splits its batch, and can shard its state."
            )
        if task.mode not in self.refusals:
            self.refusals[task.mode] = reason
            self.planning.plan_eagerly(reason, mode=task.mode)
        if announce and not self._has_warned and job.rank() == 0:
            message = f"meshwright runs this model eagerly, which is right but slower: {reason}"
            warnings.warn(message, EagerWarning, stacklevel=2)
        self._has_warned = True


def _steps_worth_a_capture(like: Program) -> int:
    """By the prediction and not by a clock, so that all ranks agree."""
    nodes = max(len(like.captured.graph.nodes), 1)
    lost = nodes * _DISPATCH_SECONDS + _EAGER_LOSS * (like.plan.step_seconds or 0)
    return math.ceil(nodes * _CAPTURE_SECONDS / lost)


def _autocast() -> Hashable:
    kind = job.device().type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
