"""What the planner chose, as plain data that prints as tables."""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshwright.comm.ledger import Ledger
from meshwright.planner.decisions import Decisions
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.outline import Outline
from meshwright.planner.scripts.script import KINDS
from meshwright.report import page
from meshwright.report.page import Bar, Sample, Section
from meshwright.report.table import bytes_text, seconds_text, table

_ROWS = 40  # of a table in the terminal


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


class Rejection(NamedTuple):
    summary: str
    reason: str


def _text(section: Section) -> str:
    _, columns, rows = section
    more = f"\nand {len(rows) - _ROWS} more, in the plan's report and file" * (len(rows) > _ROWS)
    return table(columns, rows[:_ROWS]) + more


@dataclass(frozen=True, repr=False)
class Plan:
    """Times and sizes are predictions for `cluster`; an eager plan has none.

    dp, tp: over how many ranks most of the arithmetic splits the batch, and anything else.
    mesh: the axes of one pipeline stage's ranks, the innermost last.
    recomputed_blocks: how many, and of how many.
    time, memory: what the step and the peak consist of.
    utilization: the model's own arithmetic, as a share of what the devices could do at their peak.
    lower_bound: seconds that no plan within the pins can beat.
    gap: other splits on this mesh gain at most this share, by the costs that guide the search.
    gathered: counts the operators that have no rule, and so run whole on every rank.
    alternatives: the best on other meshes, each with why it `lost`. `rejected` ones were only
        sketched: they do not fit, or are far too slow.
    """

    dp: int
    tp: int
    sharding: int
    step_seconds: float | None = None
    peak_bytes: int | None = None
    pp: int = 1
    micro_batches: int = 1
    schedule: str | None = None
    interleave: int = 1
    recompute: str = "none"
    recomputed_blocks: tuple[int, int] = (0, 0)
    precision: str | None = None
    mesh: dict[str, int] = field(default_factory=dict)
    cluster: Cluster | None = None
    limit_bytes: int | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    utilization: float | None = None
    lower_bound: float | None = None
    gap: float | None = None
    time: dict[str, float] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    parameters: tuple[ParameterRow, ...] = ()
    stages: tuple[StageRow, ...] = ()
    gathered: dict[str, int] = field(default_factory=dict)
    eager_reason: str | None = None
    lost: str | None = None
    rejected: tuple[Rejection, ...] = ()
    alternatives: tuple[Plan, ...] = ()
    ledger: Ledger = field(default_factory=collections.Counter)
    timeline: tuple[Bar, ...] = ()
    memory_over_time: tuple[Sample, ...] = ()
    outline: Outline | None = None
    decisions: Decisions | None = None
    homes: tuple[tuple[int, ...], ...] = ()  # for each input, the stages that read it

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, which `Plan.load` and `Strategy(plan=path)` read."""
        from meshwright.planner import documents

        documents.write(path, self.to_json())

    def to_json(self) -> str:
        from meshwright.planner import plan_file

        return plan_file.text(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        from meshwright.planner import plan_file

        return plan_file.read(path)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no other file and runs no script."""
        from meshwright.planner import documents

        text = page.render(
            title=self.summary,
            figures=self._figures(),
            notes=self._notes(),
            sections=self._sections(),
            timeline=self.timeline,
            kinds=KINDS,
            samples=self.memory_over_time,
            limit_bytes=self.limit_bytes,
        )
        documents.write(path, text)

    @property
    def traffic(self) -> list[TrafficRow]:
        """Totals by collective and phase. `comm_analyse` gives them tensor by tensor."""
        counts, sizes = collections.Counter[Any](), collections.Counter[Any]()
        for (item,), count in self.ledger.items():
            key = f"{item.collective}({item.axes})", item.label.phase
            counts[key] += count
            sizes[key] += count * item.received_bytes
        return [TrafficRow(*key, count, sizes[key]) for key, count in counts.items()]  # type: ignore[call-arg]

    @property
    def traffic_by_axis(self) -> dict[str, int]:
        """The bytes that the busiest rank receives in a step."""
        sizes = collections.Counter[str]()
        for (item,), count in self.ledger.items():
            sizes[item.axes] += count * item.received_bytes
        return dict(sizes.most_common())

    @property
    def summary(self) -> str:
        """The fields of `Strategy` that matter here, and the mesh if they do not tell it."""
        is_pipeline, (some, blocks) = self.pp > 1, self.recomputed_blocks
        is_plain = list(self.mesh) in ([], ["dp"], ["tp"], ["dp", "tp"], ["ranks"])
        axes = " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        optional = {
            f"micro_batches={self.micro_batches}": self.micro_batches > 1,
            f"schedule={self.schedule}": is_pipeline and self.schedule,
            f"interleave={self.interleave}": self.interleave > 1,
            f"recompute={self.recompute} in {some} of {blocks} blocks": some,
            f"recompute={self.recompute}": self.recompute != "none" and not some,
            f"precision={self.precision}": self.precision,
            f"on a mesh of {axes}": not is_plain,
        }
        degrees = [f"dp={self.dp}", f"tp={self.tp}", *[f"pp={self.pp}"] * is_pipeline]
        return ", ".join([*degrees, f"sharding={self.sharding}", *filter(optional.get, optional)])

    def __repr__(self) -> str:
        if self.step_seconds is None or self.peak_bytes is None:
            return f"Plan: {self.summary}. The model runs eagerly: {self.eager_reason}"
        head = (
            f"Plan: {self.summary}. Predicted: {seconds_text(self.step_seconds)} a step, "
            f"{bytes_text(self.peak_bytes)} on the fullest rank."
        )
        brief = "Layout", "Stages", "Memory", "Traffic", "Alternatives"
        tables = [_text(section) for section in self._sections() if section.title in brief]
        return "\n\n".join([head, *tables, *self._notes()])

    def details(self) -> str:
        """All that the plan knows, as `meshwright plan` prints it."""
        figures = "\n".join(f"{name + ':':<20}{value}" for name, value in self._figures().items())
        tables = map(_text, self._sections())
        return "\n\n".join([f"Plan: {self.summary}", figures, *tables, *self._notes()])

    def _figures(self) -> dict[str, str]:
        def rate(value: float) -> str:
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        def peak(size: int) -> str:
            limit = f" of {bytes_text(self.limit_bytes)}" if self.limit_bytes else ""
            return bytes_text(size) + limit

        figures: list[tuple[str, Any, Any]] = [
            ("cluster", self.cluster, str),
            ("predicted step", self.step_seconds, seconds_text),
            ("lower bound", self.lower_bound, seconds_text),
            ("tokens a second", self.tokens_per_second, rate),
            ("samples a second", self.samples_per_second, rate),
            ("utilisation", self.utilization, "{:.1%}".format),
            ("peak memory", self.peak_bytes, peak),
        ]
        return {name: text(value) for name, value, text in figures if value is not None}

    def _notes(self) -> list[str]:
        notes = [f"The model runs eagerly: {self.eager_reason}"] if self.eager_reason else []
        if self.gathered and self.dp * self.tp > 1:
            listed = ", ".join(f"{name} ({count})" for name, count in self.gathered.items())
            notes.append(f"Run whole on every rank, for want of a rule: {listed}")
        return notes

    def _sections(self) -> list[Section]:
        step = sum(self.time.values())
        layout = [
            (name, copies, computed, "the same" if stored == computed else stored)
            for name, copies, computed, stored in self.parameters
        ]
        stages = [
            (at, f"{first} to {last}" if last > first else first, *modules, bytes_text(size))
            for at, (first, last, *modules, size) in enumerate(self.stages)
        ]
        time = [(use, seconds_text(s), f"{s / step:.0%}") for use, s in self.time.items()]
        memory = [(kind, bytes_text(size)) for kind, size in self.memory.items()]
        axes = [(axis, bytes_text(size)) for axis, size in self.traffic_by_axis.items()]
        traffic = [(*row[:3], bytes_text(row.received_bytes)) for row in self.traffic]
        others = [
            (p.summary, seconds_text(p.step_seconds or 0), bytes_text(p.peak_bytes or 0), p.lost)
            for p in self.alternatives
        ]
        others += [(summary, "", "", reason) for summary, reason in self.rejected]
        sections = [
            Section("Layout", ["parameter", "copies", "computed as", "stored as"], layout),
            Section("Stages", ["stage", "ranks", "from", "to", "peak"], stages),
            Section("Time", ["the step goes to", "time", "share"], time),
            Section("Memory", ["at the peak", "size"], memory),
            Section("Traffic by axis", ["axis", "received per rank"], axes),
            Section("Traffic", ["collective", "phase", "tensors", "received per rank"], traffic),
            Section("Alternatives", ["also tried", "step", "peak", "why it lost"], others),
        ]
        return [section for section in sections if section.rows]
