"""Tree-reweighted message passing (Kolmogorov, 2006): a lower bound, and picks that follow it.

Variables are put in levels without an edge inside, so that a whole level sends at once.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from meshwright.planner.solver.packed import Packed, ranges, starts_of
from meshwright.planner.solver.problem import Indices, Table

_LEVELS = 16  # more carry news further in one sweep; fewer make it quicker


class _Level(NamedTuple):
    """The arcs that leave one level. An offer has a value for each option of an arc's source, and
    a message one for each option of its target.
    """

    offer_slots: Indices
    offer_shares: Table
    replies: Indices  # where the opposite messages are
    entry_offers: Indices
    entries: Table  # for each value of a message, the costs under each option of the source
    entry_starts: Indices
    messages: Indices
    message_starts: Indices
    message_arcs: Indices
    sources: Indices  # for each value of a message
    target_slots: Indices


class Messages:
    """The messages are kept, so that passes under slightly other costs have a good start."""

    def __init__(self, packed: Packed) -> None:
        self._packed, count = packed, len(packed.sizes)
        level, edges = _levels(packed), len(packed.first)
        # Arc e goes from the first end of edge e to the second, and arc e + edges goes back.
        self._source = source = np.concatenate([packed.first, packed.second])
        self._target = target = np.roll(source, edges)
        self._starts = starts_of(packed.sizes[target])
        self._slots = ranges(packed.slots[target], packed.sizes[target])
        self._values = np.zeros(len(self._slots))
        rising = level[source] < level[target]
        self._falling_values = np.repeat(~rising, packed.sizes[target])
        above, below = (np.bincount(source[way], minlength=count) for way in (rising, ~rising))
        self._shares = 1 / np.maximum(np.maximum(above, below), 1)
        self._unsent = 1 - below * self._shares
        levels = [np.flatnonzero(level == at) for at in range(level.max() + 1)]
        self._members = [(members, self._padded_slots(members)) for members in levels]
        self._up, self._down = (
            [self._level(np.flatnonzero(way & (level[source] == at))) for at in range(len(levels))]
            for way in (rising, ~rising)
        )

    def _padded_slots(self, variables: Indices) -> Indices:
        sizes = self._packed.sizes[variables, None]
        return self._packed.slots[variables, None] + np.minimum(np.arange(sizes.max()), sizes - 1)

    def _level(self, arcs: Indices) -> _Level | None:
        if not len(arcs):
            return None
        packed, edges = self._packed, len(self._packed.first)
        source, target = self._source[arcs], self._target[arcs]
        rows, columns = packed.sizes[source], packed.sizes[target]
        arc = np.repeat(np.arange(len(arcs)), columns)
        column = ranges(np.zeros_like(columns), columns)
        row = ranges(np.zeros_like(arc), rows[arc])
        is_back = (arcs >= edges)[arc]
        firsts = packed.table_starts[arcs % edges][arc] + column * np.where(is_back, rows[arc], 1)
        strides = np.where(is_back, 1, columns[arc])
        return _Level(
            offer_slots=ranges(packed.slots[source], rows),
            offer_shares=self._shares[source].repeat(rows),
            replies=ranges(self._starts[(arcs + edges) % (2 * edges)], rows),
            entry_offers=starts_of(rows)[arc].repeat(rows[arc]) + row,
            entries=packed.tables[firsts.repeat(rows[arc]) + row * strides.repeat(rows[arc])],
            entry_starts=starts_of(rows[arc]),
            messages=ranges(self._starts[arcs], columns),
            message_starts=starts_of(columns),
            message_arcs=arc,
            sources=source[arc],
            target_slots=ranges(packed.slots[target], columns),
        )

    def beliefs(self, costs: Table) -> Table:
        return costs + np.bincount(self._slots, self._values, len(costs))

    def run(self, costs: Table, passes: int) -> float:
        """Sweep up and down. Returns a bound that no picks can beat under `costs`."""
        beliefs, bound = self.beliefs(costs), 0.0
        for _ in range(passes):
            for level in filter(None, self._up):
                self._send(level, beliefs)
            bound = sum(self._send(level, beliefs) for level in self._down[::-1] if level)
        return float(bound + self._unsent @ np.minimum.reduceat(beliefs, self._packed.slots))

    def _send(self, level: _Level, beliefs: Table) -> float:
        offers = beliefs[level.offer_slots] * level.offer_shares - self._values[level.replies]
        totals = offers.take(level.entry_offers)
        totals += level.entries
        messages = np.minimum.reduceat(totals, level.entry_starts)
        least = np.minimum.reduceat(messages, level.message_starts)
        changes = messages - least[level.message_arcs] - self._values[level.messages]
        np.add.at(beliefs, level.target_slots, changes)
        self._values[level.messages] += changes
        return float(least.sum())

    def decode(self, costs: Table) -> Indices:
        """Pick level by level, by the picks below and the messages from above."""
        scores = costs + np.bincount(self._slots, self._values * self._falling_values, len(costs))
        picks = np.zeros(len(self._packed.sizes), np.intp)
        for (members, slots), level in zip(self._members, self._up, strict=True):
            picks[members] = scores[slots].argmin(1)
            if level:
                decided = level.entries[level.entry_starts + picks[level.sources]]
                np.add.at(scores, level.target_slots, decided)
        return picks


def _levels(packed: Packed) -> Indices:
    """Each variable lies just above its earlier neighbours, wrapping round at the top."""
    earlier: list[list[int]] = [[] for _ in packed.sizes]
    for first, second in zip(packed.first.tolist(), packed.second.tolist(), strict=True):
        earlier[second].append(first)
    depths: list[int] = []
    levels: list[int] = []
    for neighbours in earlier:
        depths.append(1 + max((depths[other] for other in neighbours), default=-1))
        taken = {levels[other] for other in neighbours}
        levels.append(next(at for at in itertools.count(depths[-1] % _LEVELS) if at not in taken))
    return np.unique(levels, return_inverse=True)[1]
