"""From the script to this rank's functions: local operators and collectives, nothing else.

A stage is a generator that pauses between its phases, so a micro-batch's activations are its local
variables. Stages leave tensors for each other in `mail`, and for the end of the step in `held`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from meshwright import randomness
from meshwright.comm import job
from meshwright.comm.ledger import Item
from meshwright.comm.transfer import Transfer
from meshwright.graph.graph import section
from meshwright.graph.listing import PAUSE, Listing, Statement, Variable, write_function
from meshwright.kernels import products
from meshwright.kernels.substitution import substitute
from meshwright.layout.layout import Layout, Shape
from meshwright.layout.route import route
from meshwright.planner.estimate import Estimate
from meshwright.planner.scripts.parts import Part
from meshwright.planner.scripts.reuse import in_place
from meshwright.planner.scripts.script import AFTER, BEFORE, Buffer, Instruction, Piece, message_of
from meshwright.rules.call import Local
from meshwright.rules.choice import Sharded
from meshwright.rules.rule import aten
from meshwright.runtime import handling
from meshwright.runtime.places import Places
from meshwright.schedule.actions import Link


class Routine(NamedTuple):
    """It takes `seed, micro_batch, held, mail`, and then the tensors of `arguments`."""

    name: str
    source: Listing
    bound: dict[str, Any]
    arguments: list[Buffer]
    results: list[Buffer]


class Lowering:
    def __init__(self, estimate: Estimate, places: Places) -> None:
        self.estimate, self.places, self.script = estimate, places, estimate.script
        self.products: list[products.Problem] = []
        self._keys: dict[Buffer, int] = {}
        self._locals: dict[Sharded, Local] = {}  # repeated blocks share theirs
        _, *stages, (after,) = self.script.routines(places.own)
        self.outputs = [
            output[places.own] for output in self.script.outputs if places.own in output
        ]
        self.arriving = {target for pairs in self.script.links.values() for _, target in pairs}
        self.read_in_stages = dict.fromkeys(self._reads([piece for own in stages for piece in own]))
        self.read_after = {*self._reads([after]), *self.outputs}

    def _reads(self, pieces: Sequence[Piece]) -> list[Buffer]:
        instructions = (each for piece in pieces for each in self.script.pieces[piece])
        return [b for i in instructions for b in (*i.inputs, *i.outputs * (i.kind == "add"))]

    def key(self, buffer: Buffer) -> int:
        return self._keys.setdefault(buffer, len(self._keys))

    def shape(self, buffer: Buffer, part: Part) -> Shape:
        return part.of(buffer).local_shape(self.places.coordinate)

    def local(self, sharded: Sharded) -> Local:
        if sharded not in self._locals:
            coordinate, device = self.places.coordinate, job.device()
            local = sharded.localize(coordinate, device)
            if any(sharded.outputs):
                local = substitute(local, sharded.rule.call.output.dtype, device)
            if local.function is products.product:
                left, right = local.args[:2]
                rows, inner = sharded.inputs[left.index].local_shape(coordinate)
                _, columns = sharded.inputs[right.index].local_shape(coordinate)
                turns = left.strides[1] != 1, right.strides[1] != 1
                self.products.append(products.Problem(rows, inner, columns, *turns))
            self._locals[sharded] = local
        return self._locals[sharded]

    def routine(self, pieces: Sequence[Piece], part: Part) -> Routine:
        return _Writer(self, pieces, part).routine

    def passage(self, link: Link, part: Part, peer: int) -> handling.Passage:
        buffers = [target for _, target in self.script.links[link]]
        kinds = [(self.shape(buffer, part), buffer.value.dtype) for buffer in buffers]
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
        what = f"from the {link.source_phase} of stage {link.source} to stage {link.target}"
        message = message_of(buffers, link.source_phase, sizes)
        return handling.Passage(what, self.places.peer(peer), kinds, message)


class _Writer:
    def __init__(self, lowering: Lowering, pieces: Sequence[Piece], part: Part) -> None:
        self._lowering, self._places, self._part = lowering, lowering.places, part
        self._phase, self._device = pieces[0].phase, job.device()
        self._given = set(lowering.script.inputs.values())
        self._statements: list[Statement] = []
        self._variables: dict[Buffer, Variable] = {}
        self._arguments: dict[Buffer, Variable] = {}
        self._pending: dict[Buffer, Variable] = {}
        self._seed, self._index, self._held, self._mail = context = [
            Variable(name, (), torch.int64) for name in ("seed", "micro_batch", "held", "mail")
        ]
        for piece in pieces:
            for instruction in lowering.script.pieces[piece]:
                self._WRITERS[instruction.kind](self, instruction)
            if piece is not pieces[-1]:
                self._statements.append(PAUSE)
        name, results = self._phase, lowering.outputs
        if self._phase == BEFORE:
            results = [buffer for buffer in self._variables if buffer in lowering.read_in_stages]
        elif self._phase != AFTER:
            sizes = set(lowering.estimate.parts)
            name = f"stage_{pieces[0].number}" + f"_of_{part.size}_samples" * (len(sizes) > 1)
            results = []
            for buffer, variable in self._variables.items():
                if buffer in lowering.read_after:
                    self._call([], handling.put, self._held, lowering.key(buffer), variable)
            if len(pieces) == 1:
                self._statements.append(PAUSE)
        outputs = list(map(self._read, results))
        inputs = [*context, *self._arguments.values()]
        source, bound = write_function(inputs, self._statements, outputs, name=name)
        self.routine = Routine(name, source, bound, list(self._arguments), results)

    def _variable(self, buffer: Buffer) -> Variable:
        value, shape = buffer.value, self._lowering.shape(buffer, self._part)
        return Variable(value.name, shape, value.dtype, repr(self._part.of(buffer)))

    def _define(self, buffer: Buffer) -> Variable:
        variable = self._variables[buffer] = self._variable(buffer)
        return variable

    def _read(self, buffer: Buffer) -> Variable:
        if variable := self._variables.get(buffer) or self._arguments.get(buffer):
            return variable
        if buffer in self._lowering.arriving or (
            self._phase == AFTER and buffer not in self._given
        ):
            shelf = self._held if self._phase == AFTER else self._mail
            self._call([self._define(buffer)], handling.take, shelf, self._lowering.key(buffer))
            return self._variables[buffer]
        return self._arguments.setdefault(buffer, self._variable(buffer))

    def _call(
        self, targets: Sequence[Variable | None], function: Any, *args: Any, **options: Any
    ) -> None:
        self._statements.append(Statement(list(targets), function, args, {}, **options))

    def _local(self, instruction: Instruction) -> Local:
        assert instruction.sharded is not None
        sharded = self._part.sharded(instruction.sharded, instruction.samples)
        node, coordinate = instruction.node, self._places.coordinate
        local = self._lowering.local(sharded)
        if node is None or node.draw is None:
            return local
        # Micro-batches are shards too, and draw independently.
        index = [self._index] if instruction.samples else []
        stream = self._seed, node.draw, sharded.shard_index(coordinate), *index
        return local.through(randomness.seeded, stream, self._device)

    def _run(self, instruction: Instruction, local: Local, targets: list[Variable | None]) -> None:
        node = instruction.node
        assert node is not None
        inputs = list(map(self._read, instruction.inputs))
        self._statements.append(
            Statement.of(local, inputs, targets, not node.call.returns_one, section(node))
        )

    def _compute(self, instruction: Instruction) -> None:
        assert instruction.node is not None
        local = self._local(instruction)
        if instruction.overwrites is not None and (writer := in_place(local.function)):
            args = local.args[::-1] if instruction.overwrites else local.args
            local = Local(writer, args, local.kwargs)
        made = iter(instruction.outputs)
        targets = [
            self._define(next(made)) if value else None for value in instruction.node.outputs
        ]
        self._run(instruction, local, targets)

    def _add_rows(self, instruction: Instruction) -> None:
        local = self._local(instruction).through(
            handling.add_into, self._read(instruction.inputs[-1])
        )
        self._run(instruction, local, [self._define(instruction.outputs[0])])

    def _add(self, instruction: Instruction) -> None:
        (total,) = instruction.outputs
        key = self._lowering.key(total)
        if instruction.node is not None:
            self._run(
                instruction,
                self._local(instruction).through(handling.accumulate_result, self._held, key),
                [],
            )
        elif self._phase == AFTER:
            self._call([], aten.add_.Tensor, self._read(total), self._read(instruction.inputs[0]))
        else:
            term, may_keep = self._read(instruction.inputs[0]), instruction.overwrites is not None
            self._call(
                [], handling.accumulate, self._held, key, term, instruction.reduction, may_keep
            )

    def _copy(self, instruction: Instruction) -> None:
        source = self._read(instruction.inputs[0])
        self._call([self._define(instruction.outputs[0])], aten.clone.default, source)

    def _dealing(self, part: Buffer) -> handling.Dealing:
        assert part.samples is not None
        dim, outer, samples, _ = part.samples
        share = (
            part.layout.local_shape(self._places.coordinate)[dim]
            * samples
            // part.layout.shape[dim]
        )
        return handling.Dealing(dim, outer, share, len(self._lowering.estimate.parts))

    def _part_of(self, instruction: Instruction) -> None:
        (part,), whole = instruction.outputs, self._read(instruction.inputs[0])
        self._call(
            [self._define(part)], handling.take_part, whole, self._dealing(part), self._index
        )

    def _join(self, instruction: Instruction) -> None:
        (part,), (whole,) = instruction.inputs, instruction.outputs
        where = self._lowering.shape(whole, self._part), self._dealing(part), self._index
        self._call(
            [], handling.put_part, self._held, self._lowering.key(whole), self._read(part), *where
        )

    def _post(self, instruction: Instruction) -> None:
        key = self._lowering.key(instruction.outputs[0])
        self._call([], handling.put, self._mail, key, self._read(instruction.inputs[0]))

    def _passage(self, instruction: Instruction, buffer: Buffer) -> handling.Passage:
        shape, dtype, (label,) = (
            self._variable(buffer).shape,
            buffer.value.dtype,
            instruction.labels,
        )
        message = (Item(label, "send", "pp", math.prod(shape) * dtype.itemsize),)
        peer = self._places.peer(instruction.peer)
        return handling.Passage(buffer.value.name, peer, [(shape, dtype)], message)

    def _send(self, instruction: Instruction) -> None:
        (buffer,) = instruction.inputs
        send = self._passage(instruction, buffer).send
        self._call([], send, self._read(buffer), name=f"send_to_place_{instruction.peer}")

    def _receive(self, instruction: Instruction) -> None:
        (buffer,) = instruction.outputs
        receive, name = (
            self._passage(instruction, buffer).receive,
            f"receive_from_place_{instruction.peer}",
        )
        self._call([self._define(buffer)], receive, unpack=True, name=name)

    def _transfer(self, instruction: Instruction) -> tuple[Transfer, str]:
        pairs = zip(instruction.inputs, instruction.outputs, strict=True)
        changes = [(self._here(old), self._here(new), old.value.dtype) for old, new in pairs]
        return Transfer(changes, instruction.labels), _name(*changes[0][:2])

    def _here(self, buffer: Buffer) -> Layout:
        return self._places.here(self._part.of(buffer))

    def _convert(self, instruction: Instruction) -> None:
        (run, name), source = self._transfer(instruction), self._read(instruction.inputs[0])
        target = self._define(instruction.outputs[0])
        if name:
            self._call([target], run, source, unpack=True, name=name)
        else:
            self._call([target], aten.clone.default, source)

    def _start(self, instruction: Instruction) -> None:
        (run, name), sources = self._transfer(instruction), map(self._read, instruction.inputs)
        pending = self._pending[instruction.outputs[0]] = Variable("pending", (), torch.bool)
        self._call([pending], run.start, *sources, name=f"start_{name}")

    def _finish(self, instruction: Instruction) -> None:
        pending = self._pending.pop(instruction.outputs[0])
        self._call(list(map(self._define, instruction.outputs)), pending, unpack=True)

    _WRITERS: ClassVar[dict[str, Callable[[_Writer, Instruction], None]]] = {
        "compute": _compute,
        "convert": _convert,
        "start": _start,
        "finish": _finish,
        "part": _part_of,
        "join": _join,
        "add": _add,
        "add_rows": _add_rows,
        "copy": _copy,
        "post": _post,
        "send": _send,
        "receive": _receive,
    }


def _name(source: Layout, target: Layout) -> str:
    axes = source.mesh.dim_names
    words = [
        "_".join([step.kind, *(axes[at] for at in step.axes)]) for step in route(source, target)
    ]
    return "_then_".join(words).replace("local", "relayout")
