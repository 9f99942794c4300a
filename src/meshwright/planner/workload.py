"""What is to be planned, and all that is known of it whatever the mesh."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshwright.graph.graph import Graph, Value
from meshwright.planner.machine.costs import Costs, Residence
from meshwright.planner.outline import Outline
from meshwright.planner.scripts.chain import Chain
from meshwright.planner.scripts.division import Division
from meshwright.planner.scripts.parts import Part
from meshwright.planner.searching.census import Census
from meshwright.planner.searching.factors import Factors, sample_splits
from meshwright.planner.searching.folding import Folded
from meshwright.planner.searching.repeats import Repeats
from meshwright.planner.searching.stages import Homes
from meshwright.planner.strategy import Strategy

_USABLE = 0.9  # of a device's memory; the rest is for the allocator's gaps and the libraries


@dataclass(eq=False)
class Workload:
    """state_copies: the optimizer's tensors of a parameter's size.
    idle_bytes: of parameters that this step does not read.
    fixed: the inputs whose residence is settled.
    homes, stage_count: the pipeline, if an earlier plan has settled it.
    """

    graph: Graph
    costs: Costs
    strategy: Strategy
    state_copies: float = 0
    idle_bytes: int = 0
    fixed: Mapping[Value, Residence] = field(default_factory=dict)
    homes: Homes | None = None
    stage_count: int | None = None

    def __post_init__(self) -> None:
        self.part = functools.cache(Part)
        self.chain = functools.cache(self._chain)
        self.folded = functools.cache(self._folded)
        self.census = functools.cache(Census)

    def _chain(self, divides: bool) -> Chain:
        return Chain(self.graph, Division(self.graph, divides), self.repeats)

    def _folded(self, divides: bool) -> Folded:
        return Folded(self.chain(divides), self.factors, self.repeats, self.fixed)

    @functools.cached_property
    def samples(self) -> int:
        return max((split.size for split in sample_splits(self.graph).values()), default=1)

    @functools.cached_property
    def has_frozen(self) -> bool:
        """Whether a parameter that the planner places gets no gradient."""
        return bool(self.graph.state.keys() - self.graph.gradients.keys() - self.fixed.keys())

    @functools.cached_property
    def repeats(self) -> Repeats:
        return Repeats(self.graph)

    @functools.cached_property
    def factors(self) -> Factors:
        layouts = [(value, at.read) for value, at in self.fixed.items()]
        layouts += [(node.inputs[0], node.rule.pin) for node in self.graph.nodes if node.rule.pin]
        return Factors(self.graph, [(v, s) for v, at in layouts for s in at.splits.values()])

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline.of(self.graph, self.repeats)

    @property
    def trains(self) -> bool:
        return bool(self.graph.gradients)

    @property
    def limit_bytes(self) -> int:
        return self.strategy.limit_bytes or int(_USABLE * self.costs.cluster.memory_bytes)
