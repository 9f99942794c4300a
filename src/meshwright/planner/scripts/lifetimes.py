"""Which of a place's buffers share memory, and which instruction is the last to need it."""

from __future__ import annotations

from meshwright.planner.scripts.script import AFTER, Buffer, Instruction, Piece, Script
from meshwright.rules.mutation import is_view

# Views that show each element of their base exactly once.
_ONE_TO_ONE = {"view", "_unsafe_view", "t", "transpose", "permute"}


def is_alias(instruction: Instruction) -> bool:
    """Whether the results may lie in the memory of the first input."""
    node = instruction.node
    return instruction.kind == "part" or (node is not None and is_view(node.call.operator))


class Lifetimes:
    """A routine, named by its first piece, is what runs as one function: see `Script.routines`."""

    def __init__(self, script: Script, place: int) -> None:
        self.last: dict[Buffer, Instruction] = {}  # by base
        self.maker: dict[Buffer, Piece] = {}  # the routine; for a total, the one that takes it over
        self.last_user: dict[Buffer, Piece] = {}
        self.posted: set[Buffer] = set()
        self.writable: set[Buffer] = set()
        self._bases: dict[Buffer, Buffer] = {}
        firsts = {piece: pieces[0] for pieces in script.routines(place) for piece in pieces}
        for link, pairs in script.links.items():
            if link.target % script.places == place:
                arriving = [target for _, target in pairs]
                self.maker |= dict.fromkeys(arriving, firsts[Piece(link.target_phase, link.target)])
                self.writable.update(arriving if link.source % script.places != place else ())
        for piece, routine in firsts.items():
            for instruction in script.pieces[piece]:
                self._note(instruction, routine, Piece(AFTER, place))
        self.results = {self.base(output[place]) for output in script.outputs if place in output}

    def _note(self, instruction: Instruction, routine: Piece, end: Piece) -> None:
        made = instruction.outputs
        if instruction.kind == "post":
            self.posted.add(self.base(instruction.inputs[0]))
            made = []
        elif is_alias(instruction):
            source, node = instruction.inputs[0], instruction.node
            self._bases.update(dict.fromkeys(made, self.base(source)))
            if node and source in self.writable and node.call.name in _ONE_TO_ONE:
                self.writable.update(made)
        else:
            self.writable.update(made)
            for buffer in made:
                self.maker[buffer] = end if instruction.kind in ("add", "join") else routine
        for buffer in *instruction.inputs, *made:
            base = self._bases.get(buffer, buffer)
            self.last[base], self.last_user[base] = instruction, routine

    def base(self, buffer: Buffer) -> Buffer:
        return self._bases.get(buffer, buffer)

    def may_take(self, buffer: Buffer, instruction: Instruction) -> bool:
        """Whether the instruction may overwrite an input, or keep it as its own."""
        base = self.base(buffer)
        return (
            buffer in self.writable
            and self.last[base] is instruction
            and self.last_user[base] == self.maker[base]
            and base not in self.posted
            and base not in self.results
            and all(other is buffer or self.base(other) is not base for other in instruction.inputs)
        )
