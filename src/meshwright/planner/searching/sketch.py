"""A rough time and peak for any setting, from one solved mesh, in a fraction of a millisecond.

Work and activations are linear in the samples that a rank runs at a time, and the weights' traffic
follows from their bytes. So one sketch serves all meshes with the same axes besides the batch's.
It only chooses what is worth an estimate.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.layout.layout import Layout, Split
from meshwright.planner.decisions import BATCH_ROLES
from meshwright.planner.machine.costs import Effort, Residence
from meshwright.planner.scripts.parts import Part
from meshwright.planner.searching.candidates import Grid, Setting
from meshwright.planner.searching.census import BACKWARD, FORWARD, ONCE, RECOMPUTE, STATIC
from meshwright.planner.searching.folding import Wire
from meshwright.planner.searching.space import Solved, sharding_axes
from meshwright.planner.solver.problem import Table
from meshwright.planner.workload import Workload

_WORKING_COPIES = 2  # of its largest activation, that backward holds beside what was saved
_PROBE = 1 << 20  # bytes a rank, for the rate at which weights travel
Rows = dict[str, Table]  # by segment or by place


class Rough(NamedTuple):
    """`shares` of each place's blocks are recomputed; all of them would free `savings` bytes."""

    seconds: float
    peak_bytes: float
    shares: Table
    savings: Table
    fits: bool


class Sketch:
    def __init__(self, workload: Workload, grid: Grid, solved: Solved) -> None:
        self._workload, self._costs, self._grid, self.solved = (
            workload,
            workload.costs,
            grid,
            solved,
        )
        self._folded = folded = solved.space.folded
        self._division, census = folded.chain.division, workload.census(folded)
        self._share = grid.share(self._division.samples)
        self._rows: Rows = {}  # each work has a host's time, a device's, and that per sample
        efforts = self._linear(self._efforts)
        for name in FORWARD, BACKWARD, STATIC, ONCE, *RECOMPUTE:
            parts = efforts[0, :, 0], efforts[0, :, 1], efforts[1, :, 1]
            self._rows[name] = np.stack([census.total(name, part) for part in parts])
        made, kept = self._linear(self._sizes).transpose(2, 0, 1)
        for name in RECOMPUTE:
            self._rows[f"saved {name}"] = np.stack([census.total(f"saved {name}", k) for k in kept])
        self._largest = census.largest(made[1]) * _WORKING_COPIES
        self._crossing = census.crossing(made[1])
        self._narrow = float(np.quantile(self._crossing, 0.2))
        self._weights = self._weigh()
        self.per_sample = float(self._rows[FORWARD][2].sum() + self._rows[BACKWARD][2].sum())
        self._state = functools.lru_cache(16)(self._find_state)
        self._placed = functools.lru_cache(64)(self._place)
        self._starts = functools.cache(self._find_starts)

    @property
    def splits_state(self) -> bool:
        """Whether some parameter is read in parts."""
        pairs = zip(self._folded.inputs, self.solved.inputs, strict=True)
        return any(read.splits for (v, *_), (_, read) in pairs if v in self._workload.graph.state)

    @functools.cached_property
    def thrift(self) -> float:
        """The least share of its bytes to which other options could bring the solution."""
        held, picks = self.solved.space.held(), self.solved.picks
        now = sum(sizes[picks[variable]] for variable, sizes in held.items())
        return float(sum(sizes.min() for sizes in held.values()) / now) if now else 1

    def _linear(self, measure: Callable[[Part | None], tuple[Table, Table]]) -> Table:
        """What is fixed of an amount, and what comes with each sample of a rank."""
        if self._division.divides:
            dp, far = self._grid.dp, max(self._share, 2)
            one, many = (measure(self._workload.part(dp * size))[0] for size in (1, far))
            slope = np.maximum(many - one, 0) / (far - 1)
            return np.stack([one - slope, slope])
        whole, varying = measure(None)
        return np.stack([whole - varying, varying / self._share])

    def _efforts(self, part: Part | None) -> tuple[Table, Table]:
        """For each item, the host's time and the device's; and the samples' part in those."""
        costs, reach, cuts = self._costs, self._workload.factors.samples, self._division.cuts
        efforts, varies = [], []
        for (node, *_), sharded in zip(self._folded.nodes, self.solved.nodes, strict=True):
            small = part.sharded(sharded, cuts.get(node)) if part else sharded
            efforts.append(costs.running(small))
            varies.append(bool(reach.cuts[node]))
        for wire, (value, *_) in self._folded.wires.items():
            samples = self._division.splits.get(value)
            held = [self.solved.layout(wire.source)]
            for backward in False, True:
                total = np.zeros(3)
                for wanted in self._wanted(wire, backward):
                    if wanted not in held:
                        ends = [part.layout(at, samples) if part else at for at in (*held, wanted)]
                        ways = (costs.moving(at, ends[-1], wire.itemsize) for at in ends[:-1])
                        total += min(ways, key=sum)
                        held.append(wanted)
                efforts.append(Effort(*total))
                varies.append(bool(reach.splits[value]))
        found = np.array([(host, device + link) for host, device, link in efforts]).reshape(-1, 2)
        return found, found * np.outer(varies, [0, 1])

    def _wanted(self, wire: Wire, backward: bool) -> list[Layout]:
        nodes = ((end, self._folded.node_at(end)) for end in wire.uses)
        return [self.solved.layout(end) for end, n in nodes if n and n.backward == backward]

    def _sizes(self, part: Part | None) -> tuple[Table, Table]:
        """For each wire, its bytes on a rank, and the share that a rank saves for backward."""
        sizes, varies = [], []
        for wire, (value, *_) in self._folded.wires.items():
            made, early = self.solved.layout(wire.source), self._wanted(wire, False)
            kept = next((at for at in self._wanted(wire, True) if at in early), made)
            samples = self._division.splits.get(value)
            made, kept = (part.layout(at, samples) if part else at for at in (made, kept))
            sizes.append(
                (made.largest * wire.itemsize, kept.largest / max(math.prod(value.shape), 1))
            )
            varies.append(bool(self._workload.factors.samples.splits[value]))
        found = np.array(sizes, float).reshape(-1, 2)
        return found, found * np.array(varies)[:, None]

    def _weigh(self) -> dict[tuple[bool, tuple[str | None, ...]], Table]:
        """Bytes of state as read, as cast, and the count: by whether it is trained, and by the
        roles of the other axes that it may be sharded along.
        """
        folded, graph, roles = self._folded, self._workload.graph, self._grid.roles
        casts = {
            node.inputs[0]: node.call.output.dtype.itemsize
            for node, *_ in folded.nodes
            if node.call.name == "_to_copy"
        }
        found: dict[tuple[bool, tuple[str | None, ...]], Table]
        found = collections.defaultdict(lambda: np.zeros((3, len(folded.edges) - 1)))
        for values, (_, read) in zip(folded.inputs, self.solved.inputs, strict=True):
            if values[0] in graph.state:
                others = tuple(roles[a] for a in sharding_axes(roles, read) if roles[a] != "dp")
                cast = max(casts.get(value, 0) for value in values)
                each = np.array([read.largest * values[0].dtype.itemsize, read.largest * cast, 1])
                rows = found[values[0] in graph.gradients, others]
                rows += np.outer(
                    each, np.bincount([*map(folded.segment, values)], minlength=rows.shape[1])
                )
        return found

    def _find_state(self, grid: Grid, sharding: int | None) -> Rows:
        costs, mesh = self._costs, grid.mesh
        rows: Rows = collections.defaultdict(lambda: np.zeros(len(self._largest)))
        whole = Layout(mesh, (_PROBE * mesh.size(),))
        for (trained, others), (size, cast, count) in self._weights.items():
            summed = [a for a, role in enumerate(grid.roles) if role in (*BATCH_ROLES, *others)]
            shards = sharding == 3 or (trained and sharding != 0)
            axes = [a for a in summed if shards and grid.roles[a] != "replicas"]
            stored = whole.replace(dict.fromkeys(axes, Split(0, 1, whole.shape[0])))
            sharers, used = mesh.size(axes), np.where(cast > 0, cast, size)
            is_gathered = sharers > 1 and not costs.is_window(Residence(stored, whole))
            partial = whole.replace(dict.fromkeys(summed, "sum"))
            gather, reduce = (
                sum(costs.moving(*ends, 1, True)[1:]) / whole.largest
                for ends in ((stored, whole), (partial, stored))
            )
            rows["stored"] += size / sharers * (1 + trained * self._workload.state_copies)
            rows["gathered"] += used if is_gathered else cast
            rows["gather"] += is_gathered * gather * used
            rows["gradients"] += trained * size
            rows["own gradients"] += trained * size / sharers
            rows["reduce"] += trained * (mesh.size(summed) > 1) * reduce * size
            rows["update"] += trained * costs.update(size / sharers, count * (sharers > 1))
        return rows

    def seconds(self, samples: float, recompute: str = "none") -> Table:
        """Of one micro-batch in each segment."""
        return sum(
            (self._work(self._rows[n], samples) for n in (FORWARD, BACKWARD, recompute)),
            np.zeros(1),
        )

    def _work(self, rows: Table, samples: float) -> Table:
        host, device = rows[0], rows[1] + rows[2] * samples
        return np.asarray(np.maximum(host, device) if self._costs.overlaps else host + device)

    def sends(self, samples: float) -> Table:
        """For each edge, the time to send what crosses it. Nothing crosses the ends."""
        stride = self.solved.space.mesh.size()
        inner = [self._costs.send(size * samples, 0, stride) for size in self._crossing[1:-1]]
        return np.array([0, *inner, 0])

    def sizes(self, setting: Setting) -> tuple[Table, Table]:
        """For each segment, the bytes that stay, and those that one micro-batch leaves."""
        state = self._state(setting.grid, setting.sharding)
        stays = self._staying(state, setting) + self._gradients(state, setting)
        return stays, self._saved(self._rows, setting.recompute, self.samples(setting))

    def samples(self, setting: Setting) -> int:
        return -(-setting.grid.share(self._division.samples) // setting.micro_batches)

    @staticmethod
    def _saved(rows: Rows, recompute: str, samples: int) -> Table:
        return np.asarray((1, samples) @ rows[f"saved {recompute}"])

    @staticmethod
    def _staying(rows: Rows, setting: Setting) -> Table:
        return rows["stored"] + rows["gathered"] * (setting.sharding != 3)

    @staticmethod
    def _gradients(rows: Rows, setting: Setting) -> Table:
        return rows["own gradients" if _reduces_early(setting) else "gradients"]

    def _find_starts(self, stages: int) -> Sequence[int]:
        running = np.concatenate([[0], self.seconds(self._share).cumsum()])
        middles = (running[1:] + running[:-1]) / 2
        starts = np.searchsorted(middles, running[-1] * np.arange(stages) / stages)
        # No stage is empty.
        order = np.arange(stages)
        spare = np.minimum(np.maximum.accumulate(starts - order), len(middles) - stages)
        return (spare + order).tolist()  # type: ignore[no-any-return]

    def _place(self, grid: Grid, sharding: int | None, interleave: int) -> Rows:
        starts, state = self._starts(grid.places * interleave), self._state(grid, sharding)

        def by_place(reduce: np.ufunc, rows: Table) -> Table:
            stages = reduce.reduceat(rows, starts, -1)
            return np.asarray(reduce.reduce(stages.reshape(*rows.shape[:-1], interleave, -1), -2))

        placed: Rows = collections.defaultdict(lambda: np.zeros(grid.places))
        placed.update({name: by_place(np.add, rows) for name, rows in (self._rows | state).items()})
        placed["working"] = by_place(np.maximum, self._largest)
        placed["fetched"] = by_place(np.maximum, 2 * state["gathered"] + state["gradients"])
        return placed

    def rate(self, setting: Setting, room: float, share: float | None) -> Rough:
        """That `share` of the blocks is recomputed; without one, what it takes to fit `room`."""
        rows, samples = (
            self._placed(setting.grid, setting.sharding, setting.interleave),
            self.samples(setting),
        )
        flying = in_flight(setting)
        plain, lean = (
            flying * self._saved(rows, name, samples) for name in ("none", setting.recompute)
        )
        stays = self._staying(rows, setting) + rows["working"] * samples + rows["fetched"]
        gradients = self._gradients(rows, setting)
        # In one pass the gradients grow as the activations go.
        is_single = setting.micro_batches == 1
        excess = stays + plain + (0 if is_single else gradients) - room
        savings = np.maximum(plain - lean, 1)
        shares = np.clip(excess / savings, 0, 1) if share is None else np.full(len(plain), share)
        saved = plain - shares * savings
        peak = stays + (np.maximum(saved, gradients) if is_single else saved + gradients)
        most = float(peak.max())
        return Rough(self._step(setting, rows, shares), most, shares, savings, most <= room + 1)

    def _step(self, setting: Setting, rows: Rows, shares: Table) -> float:
        costs, count, places = self._costs, setting.micro_batches, setting.grid.places
        samples = setting.grid.share(self._division.samples) / count
        regathers, early = setting.sharding == 3, _reduces_early(setting)
        again = shares * rows[setting.recompute] + regathers * rows[STATIC]
        forward = self._work(rows[FORWARD] + rows[STATIC] * (regathers or count == 1), samples)
        backward = self._work(rows[BACKWARD] + again, samples) * self._workload.trains
        backward += (count > 1) * costs.adding(self._gradients(rows, setting))
        beside = _overlapping if costs.overlaps else np.add
        each = beside(forward, rows["gather"] * (regathers or count == 1))
        each += beside(backward, rows["gather"] * regathers + rows["reduce"] * early)
        if places > 1:
            send = costs.send(self._narrow * samples / 2, 0, setting.grid.ranks)
            send /= 2 if costs.overlaps else 1
            each += send * setting.interleave * (4 if places * setting.interleave > 2 else 2)
        ends = (
            self._work(rows[ONCE], samples * count) + rows["reduce"] * (not early) + rows["update"]
        )
        if count > 1 and not regathers:
            ends += beside(self._work(rows[STATIC], 0), rows["gather"])
        slowest, total = float(each.max()), float(each.sum())
        steady = count * slowest + (total - slowest) * bubble_share(
            setting.schedule, setting.interleave
        )
        return max(steady, total + (count - 1) * slowest / setting.interleave * 2 / 3) + float(
            ends.max()
        )


def _overlapping(work: Table, traffic: Table) -> Table:
    """Neither is spread evenly over the step, so the more alike they are, the less is hidden."""
    longer, shorter = np.maximum(work, traffic), np.minimum(work, traffic)
    return np.asarray(longer + 0.9 * shorter * (shorter / np.maximum(longer, 1e-12)) ** 2)


def _reduces_early(setting: Setting) -> bool:
    return setting.micro_batches == 1 or (setting.sharding or 0) > 1


def bubble_share(schedule: str | None, interleave: int) -> float:
    """What is left of the time that a plain pipeline takes to fill and to drain."""
    return (1 / 3 if schedule == "zero-bubble" else 1) / interleave


def in_flight(setting: Setting) -> Table:
    """For each place, about how many micro-batches' activations it holds at most."""
    places, count, interleave = setting.grid.places, setting.micro_batches, setting.interleave
    behind = np.arange(places, 0, -1.0)
    if interleave > 1:
        behind = (2 * behind - 1 + (interleave - 1) * min(places, count)) / interleave
    most = {"gpipe": count, "zero-bubble": behind[0], None: 0}.get(setting.schedule, behind)
    return np.full(places, most, float).clip(max=count)
