"""Which of a forward's buffers are dropped, for backward to make again."""

from __future__ import annotations

from meshwright.graph.graph import Node
from meshwright.layout.route import route
from meshwright.planner.decisions import Arrangement
from meshwright.planner.scripts.chain import Chain
from meshwright.planner.scripts.division import Division
from meshwright.planner.scripts.script import Buffer, Instruction


class Forgetting:
    """A recomputed block keeps what enters it. Under "selective" it also keeps what is dear to
    make again: the results of products, and of reductions over ranks.
    """

    def __init__(self, chain: Chain, arrangement: Arrangement) -> None:
        self._chain, self._arrangement = chain, arrangement
        self._block: int | None = None
        self._origins: dict[Buffer, tuple[int | None, Instruction]] = {}
        self._leaving: set[Buffer] = set()

    def enter(self, node: Node) -> None:
        """What follows is done for the sake of this node."""
        self._block = self._chain.block_of(node)

    def note(self, instruction: Instruction) -> None:
        for buffer in instruction.inputs:
            if buffer in self._origins and self._origins[buffer][0] != self._block:
                self._leaving.add(buffer)
        self._origins.update(dict.fromkeys(instruction.outputs, (self._block, instruction)))

    def keeps(self, buffer: Buffer) -> bool:
        if buffer not in self._origins:
            return True
        arrangement, (block, origin) = self._arrangement, self._origins[buffer]
        if arrangement.sharding == 3 and self._chain.division.is_static(buffer.value):
            return False
        if block not in arrangement.recomputed or buffer in self._leaving:
            return True
        is_selective = arrangement.recompute == "selective"
        if origin.kind == "convert":
            (source,) = origin.inputs
            reduces = any(step.reduction for step in route(source.layout, buffer.layout))
            return reduces and (is_selective or self.keeps(source))
        return (
            is_selective and origin.node is not None and is_dear(origin.node, self._chain.division)
        )


def is_dear(node: Node, division: Division) -> bool:
    """Attention scores are the exception: a product of activations that is larger than both."""
    if not node.rule.flops:
        return False
    made = sum(value.nbytes for value in node.outputs if value)
    return any(map(division.is_static, node.inputs)) or made <= sum(v.nbytes for v in node.inputs)
