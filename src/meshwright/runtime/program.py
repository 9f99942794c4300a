"""A captured step, ready to run on this rank. One executor runs every schedule."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import allocator, job
from meshwright.graph.capture import Captured
from meshwright.graph.listing import Listing, compile_function
from meshwright.graph.task import Batch
from meshwright.kernels import products
from meshwright.parallel.state import Residences
from meshwright.planner.estimate import Estimate
from meshwright.planner.plan import Plan
from meshwright.planner.scripts.script import Buffer
from meshwright.runtime import timeline
from meshwright.runtime.handling import Shelf
from meshwright.runtime.lowering import Lowering, Routine
from meshwright.runtime.places import Places
from meshwright.schedule.actions import FORWARD, SEND, Action
from meshwright.schedule.simulator import check
from meshwright.structure import fill
from meshwright.tensor.dist_tensor import from_piece, local_in, local_of
from meshwright.tensor.operation import agreed_seed

_HEAP_SLACK = 3


class Outcome(NamedTuple):
    """What a step computed. Nothing of it is applied until every rank has finished."""

    loss: Tensor | None
    outputs: Any
    gradients: list[tuple[Tensor, Tensor]]  # a parameter, and this rank's piece of its gradient
    writes: list[tuple[Tensor, Tensor]]  # a tensor, and its new value


class _Function:
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self._function = compile_function(routine.source, routine.bound, routine.name)

    def __call__(self, at_hand: dict[Buffer, Tensor], *context: Any) -> Any:
        return self._function(*context, *[at_hand[buffer] for buffer in self.routine.arguments])


class Program:
    def __init__(
        self,
        captured: Captured,
        estimate: Estimate,
        plan: Plan,
        places: Places,
    ) -> None:
        self.captured, self.plan, self.steps = captured, plan, 0
        self._places, graph, script = places, captured.graph, estimate.script
        check(estimate.lists, list(script.links))
        allocator.expect(_HEAP_SLACK * (plan.peak_bytes or 0))
        self._lower(estimate)
        self._draws = any(node.draw is not None for node in graph.nodes)
        inputs, own = estimate.assignment.inputs, estimate.inputs_at(places.own)
        self._batch = [
            (script.inputs[value], places.lift(inputs[value].read, script.holders(value)))
            for value in graph.batch
        ]
        state = {script.inputs[value]: graph.state[value] for value in own if value in graph.state}
        # Shards that lie side by side in shared memory are read whole. Others the script gathers.
        self._whole = {b: t for b, t in state.items() if b.layout is not inputs[b.value].stored}
        self._shards = {b: tensor for b, tensor in state.items() if b not in self._whole}
        self._is_own = [places.own in output for output in script.outputs]
        self._updates = [places.lift(inputs[value].stored) for value in graph.updates]

    def _lower(self, estimate: Estimate) -> None:
        lowering, place = Lowering(estimate, self._places), self._places.own
        before, *stages, after = estimate.script.routines(place)
        self._before = _Function(lowering.routine(before, estimate.parts[0]))
        functions = {
            (pieces[0].number, part): _Function(lowering.routine(pieces, part))
            for pieces in stages
            for part in dict.fromkeys(estimate.parts)
        }
        self._after = _Function(lowering.routine(after, estimate.parts[0]))
        passage = functools.cache(lowering.passage)
        self._actions: list[tuple[Action, Callable[..., Any], list[int]]] = []
        for action in estimate.lists[place]:
            link, part = action.link, estimate.parts[action.micro_batch]
            if link is None:
                self._actions.append((action, functions[action.stage, part], []))
                continue
            sends = action.kind == SEND
            end = passage(link, part, (link.target if sends else link.source) % self._places.count)
            keys = [lowering.key(target) for _, target in estimate.script.links[link]]
            self._actions.append((action, end.send if sends else end.receive, keys))
        self._routines = [each.routine for each in (self._before, *functions.values(), self._after)]
        wanted = job.current().transport.gather_objects(set(lowering.products), "kernels")
        products.tune(set().union(*wanted))

    @functools.cached_property
    def source(self) -> Listing:
        order = [f"#   {action}" for action, _, _ in self._actions]
        heading = "\n".join(["# Between `before` and `after`, this rank runs:", *order, ""])
        return Listing("\n\n".join([heading, *(routine.source for routine in self._routines)]))

    def __call__(self, batch: Batch, placement: Residences) -> Outcome:
        graph, device = self.captured.graph, job.device()
        self.steps += 1
        seed = agreed_seed(self._places.everywhere, None) if self._draws else 0
        pairs = zip(self._batch, batch.tensors, strict=True)
        at_hand = {buffer: local_in(tensor, layout) for (buffer, layout), tensor in pairs}
        at_hand.update(zip(self._whole, placement.read(list(self._whole.values())), strict=True))
        at_hand.update({buffer: local_of(tensor) for buffer, tensor in self._shards.items()})
        # The graph holds autocast's casts already.
        with (
            torch.autocast(device.type, enabled=False),
            internals.without_autograd(),
            timeline.watching([routine.bound for routine in self._routines]),
        ):
            made = iter(self._execute(seed, at_hand))
        pairs_made = zip(self._is_own, graph.outputs, strict=True)
        outputs = (
            next(made) if is_own else torch.empty(0, dtype=value.dtype, device=device)
            for is_own, value in pairs_made
        )
        loss, results = fill(graph.result_template, [next(outputs) for _ in graph.results])
        gradients = [(graph.state[value], next(outputs)) for value in graph.gradients]
        given = dict(zip(graph.batch, batch.tensors, strict=True)) | graph.state
        writes = [
            (given[value], new if layout.is_replicated else from_piece(new, layout))
            for value, layout, new in zip(graph.updates, self._updates, outputs, strict=True)
        ]
        return Outcome(loss, results, gradients, writes)

    def _execute(self, seed: int, inputs: dict[Buffer, Tensor]) -> tuple[Tensor, ...]:
        held: Shelf = {}
        mail: dict[int, Shelf] = collections.defaultdict(dict)
        running: dict[tuple[int, int], Iterator[None]] = {}
        with timeline.span("before"):
            shared = self._before.routine.results
            at_hand = inputs | dict(
                zip(shared, self._before(inputs, seed, 0, held, None), strict=True)
            )
        for action, function, keys in self._actions:
            kind, stage, index, link = action
            with timeline.span(action):
                if link is None:
                    if kind == FORWARD:
                        running[stage, index] = function(at_hand, seed, index, held, mail[index])
                    next(running[stage, index], None)
                elif kind == SEND:
                    function(*map(mail[index].pop, keys))
                else:
                    mail[index].update(zip(keys, function(), strict=True))
        del at_hand, running
        with timeline.span("after"):
            outputs: tuple[Tensor, ...] = self._after(inputs, seed, 0, held, None)
        return outputs
