"""The options of every node and input on one mesh, as a problem for the solver."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from meshwright.graph.graph import Graph, Node, Value
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.assignment import Assignment
from meshwright.planner.costs import Costs, Residence
from meshwright.planner.factors import Factors, sample_splits
from meshwright.planner.repeats import Repeats
from meshwright.planner.solver import Problem, solve
from meshwright.rules.choice import Option, Sharded, carries
from meshwright.rules.rule import Rule

# "dp": the batch is split. "tp": products with a weight are split. None: either, node by node.
Role = Literal["dp", "tp"] | None


class Candidate(NamedTuple):
    mesh: ProcessMesh
    roles: tuple[Role, ...]
    sharding: int | None


class _End(NamedTuple):
    """A variable, and the layout of one tensor under each of its options."""

    variable: int
    layouts: tuple[Layout, ...]
    fused: bool = False


class Space:
    """`fixed` holds the inputs whose residence is settled; the others are the planner's."""

    def __init__(
        self,
        graph: Graph,
        factors: Factors,
        repeats: Repeats,
        costs: Costs,
        candidate: Candidate,
        fixed: Mapping[Value, Residence],
    ) -> None:
        self._graph, self._factors, self._costs, self._fixed = graph, factors, costs, fixed
        self._mesh, self._roles, self._sharding = candidate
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
        links = collections.Counter(
            (self._sources[value], tuple(dict.fromkeys(uses)), value.dtype.itemsize)
            for value, uses in self._uses.items()
        )
        for (source, uses, itemsize), count in links.items():
            self._connect(source, uses, itemsize, count)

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
        options = tuple(self._options(node, role) for role in self._roles)
        choices, seconds, layouts = self._choices(node.rule, options)
        variable = self._variable((part, options), seconds)
        self._nodes[node] = variable, choices
        for value, taken in zip(node.inputs, layouts, strict=False):
            self._uses[value].append(_End(variable, taken))
        for output, given in zip(node.outputs, layouts[len(node.inputs) :], strict=True):
            if output is not None:
                self._sources[output] = _End(variable, given)

    def _options(self, node: Node, role: Role) -> tuple[Option, ...]:
        factors = self._factors
        if node.rule.pin is not None:
            return (None,)
        samples = sorted(factors.samples.cuts[node])
        others: tuple[Option, ...] = (None, *carries(node.rule))
        if role == "dp":
            return tuple(samples) or others
        of_weight = factors.weight_cuts(node)
        if role == "tp" and of_weight:
            return tuple(sorted(of_weight, key=lambda cut: cut[:3]))
        cuts = sorted(factors.all.cuts[node], key=lambda cut: (cut not in samples, cut[:3]))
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

    def _connect(self, source: _End, uses: Sequence[_End], itemsize: int, count: int) -> None:
        if len(uses) > 1:
            # A reshard that several uses share is paid once: they all draw on one offered layout.
            offered = tuple(
                dict.fromkeys(itertools.chain(source.layouts, *(u.layouts for u in uses)))
            )
            hub = _End(self._problem.add_variable(len(offered)), offered)
            self._connect(source, [hub], itemsize, count)
            source = hub
        for use in uses:
            table = self._costs.table(source.layouts, use.layouts, itemsize, use.fused)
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
