"""What the planner chose, as plain data that prints as a table."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from meshwright.comm.ledger import Ledger
from meshwright.report.table import bytes_text, seconds_text, table

_PARAMETER_ROWS = 40


class ParameterRow(NamedTuple):
    name: str  # with * for the number of a repeated block
    copies: int
    computed: str  # the layout in which the step reads it
    stored: str  # that of it between steps, of its gradient and of its optimizer state


class StageRow(NamedTuple):
    first_rank: int
    last_rank: int
    first_module: str
    last_module: str
    peak_bytes: int  # of its ranks


class TrafficRow(NamedTuple):
    collective: str
    phase: str
    tensors: int
    received_bytes: int


@dataclass(frozen=True, repr=False)
class Plan:
    """`step_seconds` and `peak_bytes` are predictions; an eager plan has none.

    `dp` and `tp` count the ranks over which most of the arithmetic splits the batch, or weights.
    `memory` says what the peak consists of. `recomputed_blocks` is how many, and of how many.
    `gathered` counts the operators that have no rule, and so run whole on every rank.
    """

    dp: int
    tp: int
    sharding: int
    step_seconds: float | None = None
    peak_bytes: int | None = None
    parameters: tuple[ParameterRow, ...] = ()
    ledger: Ledger = field(default_factory=collections.Counter)
    gathered: dict[str, int] = field(default_factory=dict)
    alternatives: tuple[Plan, ...] = ()
    eager_reason: str | None = None
    pp: int = 1
    micro_batches: int = 1
    schedule: str | None = None
    interleave: int = 1
    recompute: str = "none"
    recomputed_blocks: tuple[int, int] = (0, 0)
    precision: str | None = None
    memory: dict[str, int] = field(default_factory=dict)
    stages: tuple[StageRow, ...] = ()

    @property
    def traffic(self) -> list[TrafficRow]:
        """Totals by collective and phase. `comm_analyse` gives them tensor by tensor."""
        sizes: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        for (item,) in self.ledger.elements():
            sizes[f"{item.collective}({item.axes})", item.label.phase].append(item.received_bytes)
        return [TrafficRow(*key, len(each), sum(each)) for key, each in sizes.items()]

    @property
    def summary(self) -> str:
        """The fields of `Strategy` that matter here."""
        is_pipeline, (some, blocks) = self.pp > 1, self.recomputed_blocks
        optional = {
            f"micro_batches={self.micro_batches}": self.micro_batches > 1,
            f"schedule={self.schedule}": is_pipeline and self.schedule,
            f"interleave={self.interleave}": self.interleave > 1,
            f"recompute={self.recompute} in {some} of {blocks} blocks": some,
            f"precision={self.precision}": self.precision,
        }
        degrees = [f"dp={self.dp}", f"tp={self.tp}", *[f"pp={self.pp}"] * is_pipeline]
        return ", ".join([*degrees, f"sharding={self.sharding}", *filter(optional.get, optional)])

    def __repr__(self) -> str:
        if self.step_seconds is None or self.peak_bytes is None:
            return f"Plan: {self.summary}. The model runs eagerly: {self.eager_reason}"
        parts = [
            f"Plan: {self.summary}. Predicted: {seconds_text(self.step_seconds)} a step, "
            f"{bytes_text(self.peak_bytes)} on the fullest rank.",
            self._parameter_table(),
        ]
        if self.stages:
            stages = [
                (at, f"{first} to {last}" if last > first else first, *modules, bytes_text(size))
                for at, (first, last, *modules, size) in enumerate(self.stages)
            ]
            parts.append(table(["stage", "ranks", "from", "to", "peak"], stages))
        parts.append(
            table(["at the peak", "size"], [(k, bytes_text(n)) for k, n in self.memory.items()])
        )
        if self.traffic:
            rows = [(*row[:3], bytes_text(row.received_bytes)) for row in self.traffic]
            parts.append(table(["collective", "phase", "tensors", "received per rank"], rows))
        if self.gathered and self.dp * self.tp > 1:
            listed = ", ".join(f"{name} ({count})" for name, count in self.gathered.items())
            parts.append(f"Run whole on every rank, for want of a rule: {listed}")
        if self.alternatives:
            others = (
                f"{p.summary} at {seconds_text(p.step_seconds or 0)}" for p in self.alternatives
            )
            parts.append(f"Also tried: {'; '.join(others)}.")
        return "\n\n".join(parts)

    def _parameter_table(self) -> str:
        rows = [
            (name, copies, computed, "the same" if stored == computed else stored)
            for name, copies, computed, stored in self.parameters[:_PARAMETER_ROWS]
        ]
        hidden = len(self.parameters) - len(rows)
        more = f"\nand {hidden} more, in plan.parameters" if hidden else ""
        return table(["parameter", "copies", "computed as", "stored as"], rows) + more
