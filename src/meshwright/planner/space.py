"""The options of every node and input on one mesh, as a problem for the solver."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.graph.graph import Graph, Node, Value
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.assignment import Assignment
from meshwright.planner.costs import Residence
from meshwright.planner.decisions import Candidate, Role
from meshwright.planner.division import Division
from meshwright.planner.factors import sample_splits
from meshwright.planner.parts import respects
from meshwright.planner.solver import Problem, solve
from meshwright.planner.workload import Workload
from meshwright.rules.choice import Cut, Option, Sharded, carries
from meshwright.rules.mutation import is_view
from meshwright.rules.rule import Rule

_FRUGAL_PASSES = 30  # to hold a byte is then as bad as to copy it this often
_FORBIDDEN_SECONDS = 1e3


class _End(NamedTuple):
    """A variable, and the layout of one tensor under each of its options."""

    variable: int
    layouts: tuple[Layout, ...]
    fused: bool = False


class Space:
    """In micro-batches, the samples may be split along `sample_axis` alone.

    With `frugal`, the bytes that stay until backward or longer have a price.
    """

    def __init__(
        self,
        workload: Workload,
        candidate: Candidate,
        division: Division,
        sample_axis: int | None,
        frugal: bool,
    ) -> None:
        graph, repeats = workload.graph, workload.repeats
        self._graph, self._factors, self._costs = graph, workload.factors, workload.costs
        self._mesh, self._roles, self._sharding, _ = candidate
        self._fixed = {value: _on(self._mesh, at) for value, at in workload.fixed.items()}
        self._division, self._sample_axis = division, sample_axis
        self._state_copies = workload.state_copies
        self._price = _FRUGAL_PASSES * (self._costs.copy(1 << 30) / (1 << 30)) * frugal
        self._saved = _saved_for_backward(graph) if frugal else set()
        self._problem = Problem()
        self._variables: dict[Hashable, int] = {}
        self._choices = functools.cache(self._price_choices)
        self._nodes: dict[Node, tuple[int, Sequence[Sharded]]] = {}
        self._inputs: dict[Value, tuple[int, Sequence[Residence]]] = {}
        self._sources: dict[Value, _End] = {}
        self._uses: dict[Value, list[_End]] = collections.defaultdict(list)
        for value in graph.inputs:
            self._add_input(value, repeats.of_input(value))
        for node in graph.nodes:
            self._add_node(node, repeats.of_node(node))
        self._add_outputs()
        # Repeated blocks give the same edges again and again; they are priced once and counted.
        narrow = {
            v for v, of in graph.gradient_values().items() if v.dtype.itemsize < of.dtype.itemsize
        }
        links = collections.Counter(
            (
                self._sources[value],
                tuple(dict.fromkeys(uses)),
                value.dtype.itemsize,
                value in narrow,
            )
            for value, uses in self._uses.items()
        )
        for link, count in links.items():
            self._connect(*link, count)

    def solve(self) -> Assignment:
        picks = solve(self._problem).picks
        return Assignment(
            self._graph,
            self._mesh,
            [options[picks[variable]].choice for variable, options in self._nodes.values()],
            [options[picks[variable]] for variable, options in self._inputs.values()],
        )

    def _variable(self, key: Hashable, costs: Sequence[float]) -> int:
        if key not in self._variables:
            self._variables[key] = self._problem.add_variable(len(costs))
        self._problem.add_cost(self._variables[key], np.asarray(costs))
        return self._variables[key]

    def _add_node(self, node: Node, part: Hashable) -> None:
        options = tuple(self._options(node, axis) for axis in range(self._mesh.ndim))
        choices, seconds, layouts = self._choices(node.rule, options)
        variable = self._variable((part, options), seconds)
        self._nodes[node] = variable, choices
        for value, taken in zip(node.inputs, layouts, strict=False):
            self._uses[value].append(_End(variable, taken))
        for output, given in zip(node.outputs, layouts[len(node.inputs) :], strict=True):
            if output is not None:
                self._sources[output] = _End(variable, given)
                if output in self._saved:
                    sizes = np.array([layout.largest * output.dtype.itemsize for layout in given])
                    self._problem.add_cost(variable, self._price * sizes)

    def _options(self, node: Node, axis: int) -> tuple[Option, ...]:
        factors, role, part = self._factors, self._roles[axis], self._division.cuts.get(node)
        if node.rule.pin is not None:
            return (None,)

        def allows(cut: Cut) -> bool:
            return not part or (respects(cut, part) and (cut != part or axis == self._sample_axis))

        samples = sorted(filter(allows, factors.samples.cuts[node]))
        others: tuple[Option, ...] = (None, *carries(node.rule))
        if role == "dp":
            return tuple(samples) or others
        of_weight = factors.weight_cuts(node)
        if role == "tp" and of_weight:
            return tuple(sorted(of_weight, key=lambda cut: cut[:3]))
        cuts = sorted(
            filter(allows, factors.all.cuts[node]), key=lambda cut: (cut not in samples, cut[:3])
        )
        return tuple(cuts) if of_weight else (*others, *cuts)

    def _price_choices(
        self, rule: Rule, options: tuple[tuple[Option, ...], ...]
    ) -> tuple[list[Sharded], list[float], list[tuple[Layout, ...]]]:
        distinct: dict[Hashable, Sharded] = {}
        for choice in itertools.product(*options):
            sharded = Sharded(rule, self._mesh, choice)
            if sharded.is_valid:
                distinct.setdefault((*sharded.inputs, *sharded.outputs), sharded)
        choices = list(distinct.values()) or [Sharded(rule, self._mesh, (None,) * self._mesh.ndim)]
        layouts = list(
            zip(*((*sharded.inputs, *sharded.outputs) for sharded in choices), strict=True)
        )
        return choices, [self._costs.operator(sharded) for sharded in choices], layouts

    def _add_input(self, value: Value, part: Hashable) -> None:
        if value in self._fixed:
            options: Sequence[Residence] = [self._fixed[value]]
        elif value in self._graph.state:
            options = self._parameter_options(value, value in self._graph.gradients)
        else:
            split = sample_splits(self._graph).get(value)
            layouts = self._layouts(value, lambda role: [split] if role == "dp" else [split, None])
            # The loader deals out the samples over all ranks.
            dealt = Layout(self._mesh, value.shape, [split] * self._mesh.ndim)
            options = [Residence(dealt, layout) for layout in layouts]
        seconds = [self._costs.residence(option, value, self._graph) for option in options]
        if self._price:
            copies = 1 + (1 + self._state_copies) * (value in self._graph.gradients)
            sizes = [copies * at.stored.largest * value.dtype.itemsize for at in options]
            seconds = [each + self._price * size for each, size in zip(seconds, sizes, strict=True)]
        variable = self._variable((part, tuple(options)), seconds)
        self._inputs[value] = variable, options
        self._sources[value] = _End(variable, tuple(option.read for option in options))

    def _layouts(self, value: Value, states: Callable[[Role], Sequence[AxisState]]) -> list[Layout]:
        combinations = itertools.product(*map(states, self._roles))
        layouts = dict.fromkeys(Layout(self._mesh, value.shape, each) for each in combinations)
        return [layout for layout in layouts if layout.is_valid]

    def _parameter_options(self, value: Value, trained: bool) -> list[Residence]:
        """Sharding is no mechanism of its own: it is a stored layout that differs from the read."""
        splits: list[AxisState] = [
            None,
            *sorted(self._factors.all.splits[value], key=lambda s: s[:3]),
        ]
        in_product = value in self._factors.multiplied and len(splits) > 1
        states: dict[Role, Sequence[AxisState]] = {
            "dp": [None],
            "tp": splits[1:] if in_product else splits,
            None: splits,
        }
        options = []
        for read in self._layouts(value, states.__getitem__):
            axes = [a for a, role in enumerate(self._roles) if role != "tp" and not read.states[a]]
            stored = shard_further(read, axes)
            wanted = trained or self._sharding == 3
            if self._sharding != 0 and wanted:
                options.append(Residence(stored, read))
            if not self._sharding or not wanted:
                options.append(Residence(read, read))
        return list(dict.fromkeys(options))

    def _add_outputs(self) -> None:
        graph = self._graph
        constant = self._variable("results", [0])
        for value in graph.results:
            self._uses[value].append(_End(constant, (Layout(self._mesh, value.shape),)))
        for target, value in (*graph.gradients.items(), *graph.updates.items()):
            variable, options = self._inputs[target]
            self._uses[value].append(_End(variable, tuple(o.stored for o in options), fused=True))

    def _connect(
        self, source: _End, uses: Sequence[_End], itemsize: int, is_narrow: bool, count: int
    ) -> None:
        """A gradient that `is_narrow` is reduced only after its cast to the parameter's dtype."""
        if len(uses) > 1:
            # A reshard that several uses share is paid once: they all draw on one offered layout.
            offered = tuple(
                dict.fromkeys(itertools.chain(source.layouts, *(u.layouts for u in uses)))
            )
            hub = _End(self._problem.add_variable(len(offered)), offered)
            self._connect(source, [hub], itemsize, is_narrow, count)
            source = hub
        for use in uses:
            table = self._costs.table(source.layouts, use.layouts, itemsize, use.fused)
            if is_narrow:
                reduces = [[_reduces(s, t) for t in use.layouts] for s in source.layouts]
                table = table + _FORBIDDEN_SECONDS * np.array(reduces)
            self._problem.add_edge(source.variable, use.variable, count * table)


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


def _on(mesh: ProcessMesh, residence: Residence) -> Residence:
    """A replicated input suits every mesh."""
    if residence.stored.mesh == mesh:
        return residence
    whole = Layout(mesh, residence.stored.shape)
    return Residence(whole, whole)


def _saved_for_backward(graph: Graph) -> set[Value]:
    saved = {value for node in graph.nodes if node.backward for value in node.inputs}
    for node in reversed(graph.nodes):
        if is_view(node.call.operator) and not saved.isdisjoint(node.outputs):
            saved.difference_update(node.outputs)
            saved.add(node.inputs[0])
    return {value for value in saved if value.producer and not value.producer.backward}


def _reduces(source: Layout, target: Layout) -> bool:
    return any(target.states[axis] != owed for axis, owed in source.partial.items())
