"""A step as instructions for each place in the pipeline. The estimates and the programs follow it.

Layouts are those of the whole batch on the first stage's mesh, so one script serves every stage's
ranks and every size of micro-batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshwright.comm.ledger import Item, Label, Message
from meshwright.graph.graph import Node, Value
from meshwright.layout.layout import Layout, Split
from meshwright.rules.choice import Cut, Sharded
from meshwright.schedule.actions import BACKWARD, FORWARD, WEIGHTS, Link

BEFORE, AFTER = "before", "after"
PHASES = (FORWARD, BACKWARD, WEIGHTS)

PARAMETERS, STATE, GRADIENTS = "parameters", "optimizer state", "gradients"
ACTIVATIONS, GATHERED, COMMUNICATION = "activations", "gathered weights", "communication"
KINDS = (PARAMETERS, GRADIENTS, STATE, ACTIVATIONS, GATHERED, COMMUNICATION)


class Piece(NamedTuple):
    """A phase of a stage, run for each micro-batch; or what a place runs before or after those."""

    phase: str
    number: int


@dataclass(eq=False, slots=True)
class Buffer:
    """A value in one layout, made once. With `samples`, it holds one micro-batch's."""

    value: Value
    layout: Layout
    samples: Split | None
    kind: str


@dataclass(eq=False, slots=True)
class Instruction:
    """compute: run a node.
    convert: change a layout. start, finish: the same for several tensors, while others compute.
    part: take a micro-batch out of the whole. join: put it into the whole.
    add: reduce a micro-batch's term into a total. With a node, the term is that node's result.
    add_rows: add an embedding's gradient to the last input.
    copy: give a result of the step memory of its own.
    post: leave a tensor for another stage, where it is the output.
    send, receive: move a tensor between two places, before or after the micro-batches.
    """

    kind: Literal[
        "compute",
        "convert",
        "start",
        "finish",
        "part",
        "join",
        "add",
        "add_rows",
        "copy",
        "post",
        "send",
        "receive",
    ]
    inputs: list[Buffer]
    outputs: list[Buffer]
    node: Node | None = None
    sharded: Sharded | None = None
    samples: Cut | None = None
    labels: tuple[Label, ...] = ()
    may_move: Literal["earlier", "later"] | None = None
    reduction: str = "sum"
    peer: int = 0
    overwrites: int | None = None  # the input whose memory the result takes over


@dataclass(eq=False)
class Script:
    places: int
    inputs: dict[Value, Buffer]
    pieces: dict[Piece, list[Instruction]] = field(default_factory=dict)
    # What each link carries: the buffer that leaves, and the one that arrives.
    links: dict[Link, list[tuple[Buffer, Buffer]]] = field(default_factory=dict)
    # For each of the graph's outputs, its buffer at each place that gets it.
    outputs: list[dict[int, Buffer]] = field(default_factory=list)
    homes: dict[Value, list[int]] = field(default_factory=dict)  # the stages that hold an input

    def holders(self, value: Value) -> list[int]:
        """The places that hold an input. Buffers and constants are everywhere."""
        stages = self.homes.get(value) or range(self.places)
        return sorted({stage % self.places for stage in stages})

    def routines(self, place: int) -> list[list[Piece]]:
        """The pieces that run as one function: the one before, each stage's, and the one after."""
        stages = [n for phase, n in self.pieces if phase == FORWARD and n % self.places == place]
        own = [[Piece(phase, n) for phase in PHASES if (phase, n) in self.pieces] for n in stages]
        return [[Piece(BEFORE, place)], *own, [Piece(AFTER, place)]]


def name_of(value: Value) -> str:
    scope = value.producer.scope if value.producer else ""
    return f"{scope}: {value.name}" if scope else value.name


def message_of(buffers: Sequence[Buffer], phase: str, sizes: Iterable[int]) -> Message:
    """What the ledger notes when tensors arrive from another stage."""
    pairs = zip(buffers, sizes, strict=True)
    return tuple(Item(Label(name_of(buffer.value), phase), "send", "pp", n) for buffer, n in pairs)
