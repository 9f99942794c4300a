"""How a step falls into micro-batches with exactly the result of the whole batch.

Micro-batches are one more axis over which the samples are split, run in time. Nothing can travel
along that axis, except to the end of the step. So each node is one of three kinds:

- floating: it needs no result of the model. It runs wherever it is wanted, on the whole batch if
  need be, as the count of the valid labels does;
- late: it needs all micro-batches, and runs after them;
- the others run once for each micro-batch, and their sums over samples add up.
"""

from __future__ import annotations

import collections
from typing import NoReturn

import torch

from meshwright.errors import StrategyError
from meshwright.graph.graph import Graph, Node, Value
from meshwright.layout.layout import Split
from meshwright.planner.scripts.parts import is_apart
from meshwright.planner.searching.factors import Reach, sample_splits
from meshwright.rules.choice import Cut, cut_of, split_of
from meshwright.rules.rule import aten

_ZEROS = {"zeros", "new_zeros", "zeros_like"}


class MixedSamplesError(StrategyError):
    """What the model computes for one sample depends on the others."""


class Division:
    """Unless `divides`, the batch stays in one piece, and nodes only float or not."""

    def __init__(self, graph: Graph, divides: bool) -> None:
        given = sample_splits(graph)
        self.samples = max((split.size for split in given.values()), default=1)
        self.divides = divides
        self.floating: set[Node] = set()
        self.late: set[Node] = set()
        self.cuts: dict[Node, Cut] = {}  # of the nodes that see one micro-batch's samples
        self.splits: dict[Value, Split] = {}  # of what those nodes make
        self.owed: dict[Value, str] = {}  # reductions over the micro-batches
        self.sums: dict[Value, Value] = {}  # a term, and the sum whose total it goes straight into
        self.varying = {value for value, split in given.items() if split.size == self.samples}
        self.weighted = {v for v, t in graph.state.items() if isinstance(t, torch.nn.Parameter)}
        self._causes: dict[Value, Node] = {}  # why a value has to wait for the last micro-batch
        self._anchored: set[Value] = set()
        self._uses = collections.Counter(
            [*graph.outputs, *(v for n in graph.nodes for v in n.inputs)]
        )
        self._reach = Reach(
            graph, [(v, given[v]) for v in given if divides and v in self.varying], ()
        )
        if not divides:
            self.varying = set(graph.batch)
        for node in graph.nodes:
            self._classify(node)
        if divides:
            self._divide_floating(graph)

    def is_static(self, value: Value) -> bool:
        """Whether it is a parameter, or comes from parameters and no sample."""
        return value in self.weighted and value not in self.varying

    def is_merged(self, node: Node) -> bool:
        """Whether it is an addition that the totals make needless."""
        return bool(node.inputs) and node.inputs[0] in self.sums

    def total_of(self, value: Value) -> Value:
        while value in self.sums:
            value = self.sums[value]
        return value

    def _classify(self, node: Node) -> None:
        outputs = [value for value in node.outputs if value]
        meets = not self.varying.isdisjoint(node.inputs), not self.weighted.isdisjoint(node.inputs)
        for family, holds in zip((self.varying, self.weighted), meets, strict=True):
            family.update(outputs if holds else ())
        is_anchored = not self._anchored.isdisjoint(node.inputs)
        cut = self._cut(node) if self.divides and all(meets) else None
        if not all(meets) or (self.divides and not is_anchored and cut is None):
            self.floating.add(node)
            return
        self._anchored.update(outputs)
        if not self.divides:
            return
        cause = next((self._causes[v] for v in node.inputs if v in self._causes), None)
        if cause is not None and any(value in self.splits for value in node.inputs):
            _refuse(cause)
        if cause is None and cut is not None:
            self._run_on_parts(node, cut)
            return
        if self._adds_terms(node):
            self.sums.update(dict.fromkeys(node.inputs, outputs[0]))
            self.owed[outputs[0]] = "sum"
        elif self._carries(node):
            self.owed.update(dict.fromkeys(outputs, "sum"))
        else:
            self.late.add(node)
        self._causes.update(dict.fromkeys(outputs, cause or node))

    def _cut(self, node: Node) -> Cut | None:
        pairs = zip(node.inputs, node.rule.inputs, strict=True)
        given = {cut_of(node.rule, sites, self.splits[v]) for v, sites in pairs if v in self.splits}
        cut = given.pop() if len(given) == 1 else None
        if cut is None and self._anchored.isdisjoint(node.inputs):
            cuts = (cut for cut in self._reach.cuts[node] if cut.size == self.samples)
            cut = min(cuts, default=None)
        return cut if cut is not None and self._allows(node, cut) else None

    @staticmethod
    def _allows(node: Node, cut: Cut) -> bool:
        rule = node.rule
        if rule.pin is not None:
            samples = split_of(rule.outputs[0], cut)
            return samples is not None and is_apart(rule.pin, samples)
        # Each micro-batch would add an addend again.
        addends = [node.inputs[at].producer for at in rule.addends if cut.label in rule.reduced]
        return cut.label not in rule.ranges and all(a and a.call.name in _ZEROS for a in addends)

    def _run_on_parts(self, node: Node, cut: Cut) -> None:
        self.cuts[node] = cut
        for index, (value, sites) in enumerate(zip(node.outputs, node.rule.outputs, strict=True)):
            if value and (split := split_of(sites, cut)):
                self.splits[value] = split
            elif value and index in node.rule.spare:
                self.owed[value] = "max"  # of equal values, so any micro-batch may use its own
            elif value:
                self.owed[value], self._causes[value] = node.rule.reduction, node

    def _adds_terms(self, node: Node) -> bool:
        output = node.outputs[0] if node.outputs else None
        return (
            node.call.operator is aten.add.Tensor
            and node.call["alpha"] == 1
            and len(node.inputs) == 2
            and output is not None
            and all(
                self.owed.get(term) == "sum"
                and self._uses[term] == 1
                and (term.shape, term.dtype) == (output.shape, output.dtype)
                for term in node.inputs
            )
        )

    def _carries(self, node: Node) -> bool:
        """Views and casts go before the sum, so that gradients add up in their own precision."""
        if len(node.inputs) != 1 or self.owed.get(node.inputs[0]) != "sum":
            return False
        producer = node.inputs[0].producer
        return (0,) in node.rule.linear and producer is not None and not self.is_merged(producer)

    def _divide_floating(self, graph: Graph) -> None:
        """A floating node runs on parts too, if parts are all that is asked of it."""
        wanted: dict[Value | None, set[Split | None]] = collections.defaultdict(set)
        for value in graph.outputs:
            wanted[value].add(None)
        for node in reversed(graph.nodes):
            rule = node.rule
            if node in self.floating:
                pairs = zip(node.outputs, rule.outputs, strict=True)
                asked = {s and cut_of(rule, sites, s) for v, sites in pairs for s in wanted[v]}
                if len(asked) == 1 and (only := asked.pop()) and self._allows(node, only):
                    self._run_on_parts(node, only)
            cut = self.cuts.get(node)
            for value, sites in zip(node.inputs, rule.inputs, strict=True):
                wanted[value].add(cut and split_of(sites, cut))


def _refuse(cause: Node) -> NoReturn:
    raise MixedSamplesError(
        f"The step cannot run in micro-batches, because it mixes samples: {cause.call.name} in "
        f"{cause.scope or 'the model or its loss'} reads the whole batch, and each sample then "
        "depends on the result. Batch norm, and contrastive or expert-balancing losses, do that.\n"
        "Use micro_batches=1 and save memory with recompute or sharding; or put batch norm layers "
        "in eval mode."
    )
