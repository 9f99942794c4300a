"""Schedules. Each is a function that lists what the ranks at one place in a pipeline compute.

There are `places * interleave` stages, and stage `s` runs at place `s % places`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshwright.layout.layout import share

FORWARD, BACKWARD, WEIGHTS, SEND, RECEIVE = "forward", "backward", "weights", "send", "receive"


class Link(NamedTuple):
    """One phase of a stage makes tensors that a phase of another stage needs."""

    source: int
    source_phase: str
    target: int
    target_phase: str


class Action(NamedTuple):
    """`weights` computes the weight gradients that `backward` has put off."""

    kind: str
    stage: int
    micro_batch: int
    link: Link | None = None

    def __str__(self) -> str:
        return f"{self.kind} of micro-batch {self.micro_batch} in stage {self.stage}"


class Pipeline(NamedTuple):
    places: int
    micro_batches: int
    interleave: int = 1


def gpipe(pipeline: Pipeline, place: int) -> list[Action]:
    """All forwards, and then all backwards."""
    forwards, backwards = _passes(pipeline, place, rounds=1)
    return forwards + backwards


def one_forward_one_backward(pipeline: Pipeline, place: int) -> list[Action]:
    """Once the pipeline is full the two alternate, so few micro-batches are in flight.

    >>> [a.kind[0] + str(a.micro_batch) for a in one_forward_one_backward(Pipeline(2, 3), 0)]
    ['f0', 'f1', 'b0', 'f2', 'b1', 'b2']
    """
    if pipeline.interleave > 1:
        return interleaved(pipeline, place)
    return _alternate(*_passes(pipeline, place, rounds=1), lead=pipeline.places - 1 - place)


def interleaved(pipeline: Pipeline, place: int) -> list[Action]:
    """The same with several short stages at each place, which shortens the bubble as much."""
    places, micro_batches, interleave = pipeline
    rounds = max(micro_batches // places, 1)
    lead = (interleave - 1) * -(-micro_batches // rounds) + 2 * (places - 1 - place)
    return _alternate(*_passes(pipeline, place, rounds), lead)


def zero_bubble(pipeline: Pipeline, place: int) -> list[Action]:
    """Weight gradients wait, so that backward travels sooner, and then fill the bubble."""
    actions, waiting = [], []
    for action in one_forward_one_backward(pipeline, place):
        actions.append(action)
        if action.kind == BACKWARD:
            waiting.append(action._replace(kind=WEIGHTS))
            if len(waiting) > place:
                actions.append(waiting.pop(0))
    return actions + waiting


def forward_only(pipeline: Pipeline, place: int) -> list[Action]:
    """For evaluation and prediction."""
    return _passes(pipeline, place, max(pipeline.micro_batches // pipeline.places, 1))[0]


SCHEDULES: dict[str, Callable[[Pipeline, int], list[Action]]] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}


def _passes(pipeline: Pipeline, place: int, rounds: int) -> tuple[list[Action], list[Action]]:
    """In each round, some of the micro-batches go through all of the place's stages."""
    stages = range(place, pipeline.places * pipeline.interleave, pipeline.places)
    forwards, backwards = [], []
    for turn in range(rounds):
        start, length = share(pipeline.micro_batches, rounds, turn)
        members = range(start, start + length)
        forwards += [Action(FORWARD, stage, member) for stage in stages for member in members]
        backwards += [
            Action(BACKWARD, stage, member) for stage in stages[::-1] for member in members
        ]
    return forwards, backwards


def _alternate(forwards: list[Action], backwards: list[Action], lead: int) -> list[Action]:
    steady = [action for pair in zip(forwards[lead:], backwards, strict=False) for action in pair]
    return forwards[:lead] + steady + backwards[len(forwards[lead:]) :]
