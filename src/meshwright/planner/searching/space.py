"""The options of every node and input on one mesh, as a problem for the solver."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright.graph.graph import Node, Value
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.assignment import Assignment
from meshwright.planner.decisions import BATCH_ROLES, Candidate, Role, sample_axis
from meshwright.planner.machine.costs import Residence
from meshwright.planner.scripts.parts import respects
from meshwright.planner.searching.factors import sample_splits
from meshwright.planner.searching.folding import RESULTS, STORED, End, Wire
from meshwright.planner.solver import Line, Problem, Walk, solve
from meshwright.planner.solver.problem import Picks, Table
from meshwright.planner.workload import Workload
from meshwright.rules.choice import Cut, Option, Sharded, carries
from meshwright.rules.rule import Rule

_FRUGAL_PASSES = 30  # to hold a byte is then as bad as to copy it this often
_FORBIDDEN_SECONDS = 1e3
_TOLERANCE = 1e-5

Layouts = tuple[Layout, ...]  # of one tensor, under each option of a variable


@dataclass(eq=False)
class Solved:
    """An option for each group. By the additive costs, none are better by more than `gap`."""

    space: Space
    picks: Picks
    gap: float | None = None
    boundaries: list[int] | None = None  # of the stages, where the search has chosen them too

    def layout(self, end: End) -> Layout:
        layouts = self.space.layouts(end)
        return layouts[0 if end.group == RESULTS else self.picks[end.group]]

    @functools.cached_property
    def inputs(self) -> list[Residence]:
        return [options[self.picks[at]] for at, options in enumerate(self.space.residences)]

    @functools.cached_property
    def nodes(self) -> list[Sharded]:
        first = len(self.inputs)
        return [options[self.picks[at]] for at, options in enumerate(self.space.choices, first)]

    @functools.cached_property
    def assignment(self) -> Assignment:
        folded, first = self.space.folded, len(self.inputs)
        graph, group = folded.chain.graph, folded.group
        return Assignment(
            graph,
            self.space.mesh,
            [self.nodes[group[node] - first].choice for node in graph.nodes],
            [self.inputs[group[value]] for value in graph.inputs],
        )


class Space:
    """Each group is the variable of its number. In micro-batches, the samples may be split along
    one axis alone.
    """

    def __init__(self, workload: Workload, candidate: Candidate, divides: bool) -> None:
        self._workload, self._graph = workload, workload.graph
        self._factors, self._costs = workload.factors, workload.costs
        self.folded = folded = workload.folded(divides)
        self.mesh, self._roles, self._sharding, _ = candidate
        self._sample_axis = sample_axis(candidate)
        self.problem = Problem()
        self._slots: list[list[Layouts]] = []
        self._priced = functools.cache(self._price_choices)
        self.residences = [self._add_input(values) for values in folded.inputs]
        self.choices = [self._add_node(nodes) for nodes in folded.nodes]
        self._hubs: dict[int, list[Value]] = {}
        for wire, values in folded.wires.items():
            self._connect(wire, values)

    def layouts(self, end: End) -> Layouts:
        return self._slots[end.group][end.slot] if end.group != RESULTS else ()

    def solve(self, frugal: bool = False, line: Line | None = None) -> Solved:
        """With `frugal`, the bytes that stay until backward or longer have a price."""
        problem = self.problem.copy()
        price = _FRUGAL_PASSES * self._costs.copy(1 << 30) / (1 << 30)
        for variable, sizes in self.held().items() if frugal else ():
            problem.add_cost(variable, price * sizes)
        search = self._workload.strategy.searching
        if search.name == "mcmc":
            picks, boundaries = Walk(problem, search.seed, line).run(search.max_search_times)
            return Solved(self, picks, boundaries=boundaries if line else None)
        picks, cost, bound, _ = solve(problem, tolerance=_TOLERANCE)
        return Solved(self, picks, max(1 - bound / cost, 0) if cost else 0)

    def spend(self, solved: Solved, spare_bytes: float, kept: float) -> Solved:
        """The fastest options that hold at most `spare_bytes` more than `solved` does."""
        problem = self.problem.copy()
        for variable, sizes in self.held(kept).items():
            problem.add_usage(variable, 0, 1, sizes)
        problem.limit = problem.peak(solved.picks) + spare_bytes
        picks, cost, bound, fits = solve(problem, tolerance=1e-3)
        return Solved(self, picks, max(1 - bound / cost, 0)) if fits and cost else solved

    def held(self, kept: float = 1) -> dict[int, Table]:
        """The bytes of state under each option, with the share `kept` of what backward reads."""
        folded, sizes = self.folded, collections.defaultdict[int, Table](lambda: np.zeros(1))

        def add(end: End, value: Value, copies: float) -> None:
            elements = np.array([layout.largest for layout in self.layouts(end)], float)
            sizes[end.group] = sizes[end.group] + copies * elements * value.dtype.itemsize

        for group, values in enumerate(folded.inputs):
            copies = 1 + (1 + self._workload.state_copies) * (values[0] in self._graph.gradients)
            add(End(group, STORED), values[0], copies * len(values))
        saved = {folded.bases.get(value, value) for value in folded.read_back}
        for wire, values in folded.wires.items():
            if values[0].producer and (count := len(saved.intersection(values))):
                add(wire.source, values[0], kept * count)
        return dict(sizes)

    def shares(self) -> Table:
        """For each segment, the share of each variable's members that lie in it."""
        folded = self.folded
        members: list[Sequence[Node | Value]] = [
            *folded.inputs,
            *folded.nodes,
            *self._hubs.values(),
        ]
        segments = len(folded.edges) - 1
        counts = [np.bincount([*map(folded.segment, own)], minlength=segments) for own in members]
        return np.stack([count / count.sum() for count in counts], 1)

    def _add(self, seconds: Sequence[float], count: int, slots: list[Layouts]) -> None:
        self.problem.add_cost(self.problem.add_variable(len(seconds)), count * np.array(seconds))
        self._slots.append(slots)

    def _add_node(self, nodes: list[Node]) -> list[Sharded]:
        options = tuple(self._options(nodes[0], axis) for axis in range(self.mesh.ndim))
        choices, seconds, slots = self._priced(nodes[0].rule, options)
        self._add(seconds, len(nodes), slots)
        return choices

    def _options(self, node: Node, axis: int) -> tuple[Option, ...]:
        factors, role = self._factors, self._roles[axis]
        part = self.folded.chain.division.cuts.get(node)
        if node.rule.pin is not None or self.mesh.shape[axis] == 1:
            return (None,)

        def allows(cut: Cut) -> bool:
            return not part or (respects(cut, part) and (cut != part or axis == self._sample_axis))

        samples = sorted(filter(allows, factors.samples.cuts[node]))
        others: tuple[Option, ...] = (None, *carries(node.rule))
        if role in BATCH_ROLES:
            return tuple(samples) or others
        of_weight = factors.weight_cuts(node)
        if role == "tp" and of_weight:
            return tuple(sorted(of_weight, key=lambda cut: cut[:3]))
        cuts = sorted(
            filter(allows, factors.all.cuts[node]), key=lambda cut: (cut not in samples, cut[:3])
        )
        if role == "cp":
            whole = factors.samples.cuts[node]
            cuts = [c for c in cuts if all(respects(c, w) and c != w for w in whole)]
            cuts = [cut for cut in cuts if cut not in of_weight]
            return tuple(cuts) if of_weight and cuts else (*others, *cuts)
        return tuple(cuts) if of_weight else (*others, *cuts)

    def _price_choices(
        self, rule: Rule, options: tuple[tuple[Option, ...], ...]
    ) -> tuple[list[Sharded], list[float], list[Layouts]]:
        distinct: dict[Hashable, Sharded] = {}
        for choice in itertools.product(*options):
            sharded = Sharded(rule, self.mesh, choice)
            if sharded.is_valid:
                distinct.setdefault((*sharded.inputs, *sharded.outputs), sharded)
        choices = list(distinct.values()) or [Sharded(rule, self.mesh, (None,) * self.mesh.ndim)]
        layouts = list(
            zip(*((*sharded.inputs, *sharded.outputs) for sharded in choices), strict=True)
        )
        return choices, [self._costs.operator(sharded) for sharded in choices], layouts

    def _add_input(self, values: list[Value]) -> Sequence[Residence]:
        value, fixed = values[0], self._workload.fixed
        if value in fixed:
            options = [on_mesh(self.mesh, fixed[value])]
        elif value in self._graph.state:
            options = self._parameter_options(value, value in self._graph.gradients)
        else:
            split = sample_splits(self._graph).get(value)
            states: dict[Role, list[AxisState]] = {"dp": [split], "replicas": [split], "cp": [None]}
            layouts = self._layouts(value, lambda role: states.get(role, [split, None]))
            # The loader deals out the samples over all ranks.
            dealt = Layout(
                self.mesh, value.shape, [split if n > 1 else None for n in self.mesh.shape]
            )
            options = [Residence(dealt, layout) for layout in layouts]
        seconds = [self._costs.residence(option, value, self._graph) for option in options]
        stored, read = zip(*options, strict=True)
        self._add(seconds, len(values), [read, stored])
        return options

    def _layouts(self, value: Value, states: Callable[[Role], Sequence[AxisState]]) -> list[Layout]:
        axes = zip(self._roles, self.mesh.shape, strict=True)
        combinations = itertools.product(*(states(role) if n > 1 else [None] for role, n in axes))
        layouts = dict.fromkeys(Layout(self.mesh, value.shape, each) for each in combinations)
        return [layout for layout in layouts if layout.is_valid] or [Layout(self.mesh, value.shape)]

    def _parameter_options(self, value: Value, trained: bool) -> list[Residence]:
        """Sharding is no mechanism of its own: it is a stored layout that differs from the read."""
        splits: list[AxisState] = [
            None,
            *sorted(self._factors.all.splits[value], key=lambda s: s[:3]),
        ]
        in_product = value in self._factors.multiplied and len(splits) > 1
        states: dict[Role, Sequence[AxisState]] = {
            "tp": splits[1:] if in_product else splits,
            None: splits,
        }
        options = []
        for read in self._layouts(value, lambda role: states.get(role, [None])):
            stored = shard_further(read, sharding_axes(self._roles, read))
            wanted = trained or self._sharding == 3
            if self._sharding != 0 and wanted:
                options.append(Residence(stored, read))
            if not self._sharding or not wanted:
                options.append(Residence(read, read))
        return list(dict.fromkeys(options))

    def _connect(self, wire: Wire, values: list[Value]) -> None:
        """Repeated blocks give the same wires again and again; they are priced once and counted."""
        source, given = wire.source.group, self.layouts(wire.source)
        whole = (Layout(self.mesh, values[0].shape),)
        uses = [(end, self.layouts(end) or whole) for end in wire.uses]

        def table(targets: Layouts, fused: bool) -> Table:
            seconds = self._costs.table(given, targets, wire.itemsize, fused)
            # A narrow gradient is reduced only after its cast to the parameter's dtype.
            penalty = _FORBIDDEN_SECONDS * _reductions(given, targets) if wire.is_narrow else 0
            return len(values) * (seconds + penalty)

        offered = tuple(dict.fromkeys(itertools.chain(given, *(wanted for _, wanted in uses))))
        if len(uses) > 1 and len(offered) > 1:
            # A reshard that several uses share is paid once: they all draw on one offered layout.
            hub = self.problem.add_variable(len(offered))
            self._hubs[hub] = values
            self.problem.add_edge(source, hub, table(offered, False))
            source, given = hub, offered
        for end, wanted in uses:
            if end.group == RESULTS:
                self.problem.add_cost(source, table(wanted, False)[:, 0])
            else:
                is_stored = end.group < len(self.residences)
                self.problem.add_edge(source, end.group, table(wanted, is_stored))


def sharding_axes(roles: Sequence[Role], read: Layout) -> list[int]:
    """Those along which a parameter that is read so may be stored in shards."""
    return [a for a, role in enumerate(roles) if role in ("dp", "cp", None) and not read.states[a]]


def shard_further(layout: Layout, axes: Sequence[int]) -> Layout:
    """Split over `axes` too: within each block, along the first dimension that is long enough."""
    if not axes or not layout.shape:
        return layout
    reached = [1] * len(layout.shape)
    for split, _ in layout.factors:
        reached[split.dim] = split.outer * split.size
    rest = [size // outer for size, outer in zip(layout.shape, reached, strict=True)]
    ranks = layout.mesh.size(axes)
    dim = next((dim for dim, size in enumerate(rest) if size >= ranks), rest.index(max(rest)))
    further = layout.replace(dict.fromkeys(axes, Split(dim, reached[dim], rest[dim])))
    return further if rest[dim] > 1 and further.is_valid else layout


def on_mesh(mesh: ProcessMesh, residence: Residence) -> Residence:
    """A replicated input suits every mesh."""
    if residence.stored.mesh == mesh:
        return residence
    whole = Layout(mesh, residence.stored.shape)
    return Residence(whole, whole)


@functools.lru_cache(maxsize=1024)
def _reductions(sources: Layouts, targets: Layouts) -> Table:
    def reduces(source: Layout, target: Layout) -> bool:
        return any(target.states[axis] != owed for axis, owed in source.partial.items())

    return np.array([[reduces(source, target) for target in targets] for source in sources], float)
