"""Where along the chain each group's work falls, and what it leaves for backward, on any mesh."""

from __future__ import annotations

import collections

import numpy as np
from numpy.typing import ArrayLike

from meshwright.graph.graph import Node, Value
from meshwright.planner.scripts.blocks import is_dear
from meshwright.planner.searching.folding import Folded
from meshwright.planner.solver.problem import Table

FORWARD, BACKWARD, STATIC, ONCE = "forward", "backward", "static", "once"
RECOMPUTE = ("none", "selective", "full")


class Census:
    """An item is a group of nodes, or else a wire's conversions in forward or in backward.

    Each tally counts items by segment. Work is tallied under its phase, and what backward does
    again under the kind of recomputation. "saved full" and the like count bytes of wires.
    """

    def __init__(self, folded: Folded) -> None:
        self._folded, self._division = folded, folded.chain.division
        self.segments = len(folded.edges) - 1
        self._wire = {v: at for at, values in enumerate(folded.wires.values()) for v in values}
        self._entries: dict[str, collections.Counter[tuple[int, int]]]
        self._entries = collections.defaultdict(collections.Counter)
        self._tally_work()
        for recompute in RECOMPUTE:
            self._tally_recomputation(recompute)
        self._tallies = {
            name: (*np.array(list(entries), np.intp).T, np.array(list(entries.values()), float))
            for name, entries in self._entries.items()
        }
        reach = folded.chain.reach
        spans = [(*ends, self._wire[v]) for v, ends in reach.items() if ends[0] < ends[1]]
        self._spans = np.array(spans, np.intp).reshape(-1, 3).T

    def total(self, name: str, of_items: Table) -> Table:
        """For each segment, the sum of an amount that each item has."""
        if name not in self._tallies:
            return np.zeros(self.segments)
        segments, items, counts = self._tallies[name]
        return np.bincount(segments, of_items[items] * counts, self.segments).astype(float)

    def largest(self, of_wires: Table) -> Table:
        """For each segment, the greatest amount among its activations."""
        found = np.zeros(self.segments)
        if "made" in self._tallies:
            segments, wires, _ = self._tallies["made"]
            np.maximum.at(found, segments, of_wires[wires])
        return found

    def crossing(self, of_wires: ArrayLike) -> Table:
        """For each edge of a segment, the sum over the values that a cut there would send."""
        low, high, wires = self._spans
        sizes, length = np.asarray(of_wires)[wires], self._folded.chain.length + 1
        changes = np.bincount(low + 1, sizes, length) - np.bincount(high + 1, sizes, length)
        return np.asarray(changes.cumsum()[self._folded.edges].clip(0), float)

    def _item(self, value: Value, backward: bool) -> int:
        return len(self._folded.nodes) + 2 * self._wire[value] + backward

    def _phase(self, node: Node) -> str:
        division = self._division
        if node in division.floating or node in division.late:
            if all(map(division.is_static, filter(None, node.outputs))):
                return STATIC
            if node not in division.cuts:
                return ONCE
        return BACKWARD if node.backward else FORWARD

    def _tally_work(self) -> None:
        folded, entries, first = self._folded, self._entries, len(self._folded.inputs)
        for value in folded.chain.graph.inputs:
            if value in self._wire:
                phase = STATIC if self._division.is_static(value) else ONCE
                entries[phase][folded.segment(value), self._item(value, False)] += 1
        for node in folded.chain.graph.nodes:
            phase, segment = self._phase(node), folded.segment(node)
            entries[phase][segment, folded.group[node] - first] += 1
            for value in filter(None, node.outputs):
                if value in self._wire and value not in folded.gradients:
                    entries[phase][segment, self._item(value, False)] += 1
                    later = BACKWARD if phase == FORWARD else phase
                    entries[later][segment, self._item(value, True)] += 1
                    if phase in (FORWARD, BACKWARD) and value not in folded.bases:
                        entries["made"][segment, self._wire[value]] += 1

    def _tally_recomputation(self, recompute: str) -> None:
        folded, chain, division = self._folded, self._folded.chain, self._division
        entries, first = self._entries, len(folded.inputs)
        nodes = chain.forward if recompute != "none" else []
        blocks = {node: chain.block_of(node) for node in nodes}
        leaving = {
            value
            for node, block in blocks.items()
            for value in node.inputs
            if value.producer and blocks[value.producer] != block
        }
        needed, converted = dict(folded.read_back), set()
        for node in reversed(nodes):
            keeps = blocks[node] is None or (recompute == "selective" and is_dear(node, division))
            missing = [v for v in node.outputs if v in needed and not keeps and v not in leaving]
            if missing and self._phase(node) == FORWARD:
                for value in missing:
                    del needed[value]
                needed.update(dict.fromkeys(node.inputs))
                segment = folded.segment(node)
                entries[recompute][segment, folded.group[node] - first] += 1
                for value in node.inputs:
                    if value not in converted and not division.is_static(value):
                        converted.add(value)
                        entries[recompute][segment, self._item(value, False)] += 1
        for base, value in {folded.bases.get(value, value): value for value in needed}.items():
            if base.producer and not division.is_static(base):
                entries[f"saved {recompute}"][folded.segment(base), self._wire[value]] += (
                    base.nbytes
                )
