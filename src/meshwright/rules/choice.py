"""From a choice for each mesh axis to layouts, and to the call that one rank makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from meshwright.layout.layout import AxisState, Layout, Shape, Split
from meshwright.layout.mesh import Coordinate, ProcessMesh
from meshwright.rules import bodies
from meshwright.rules.call import Call, Local, Operand
from meshwright.rules.rule import Rule, Site, builder_for


class Cut(NamedTuple):
    """Split one factor of a label: the label is `outer * size * rest`."""

    label: str
    outer: int
    size: int
    sizes: tuple[int, ...] | None = None


class Carry(NamedTuple):
    """Let a partial sum pass through, in one of the rule's linear groups."""

    group: int


# On one mesh axis an operator splits a factor, carries a partial, or (None) replicates.
Option = Cut | Carry | None
Choice = tuple[Option, ...]


class Whole(Rule):
    """For a call without a rule: gather everything, and run it on every rank."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, {}, [], local=lambda _: bodies.with_global_strides(call))


def rule_for(call: Call) -> Rule:
    builder = builder_for(call.operator)
    has_tensors = any(call.outputs)
    return (builder(call) if builder and has_tensors else None) or Whole(call)


def cut_of(rule: Rule, sites: dict[str, Site], split: Split) -> Cut | None:
    """The cut that splits a tensor as `split` does, if the rule has one."""
    for label in rule.labels:
        site = sites.get(label)
        if site is not None and site.dim == split.dim and split.outer % site.outer == 0:
            outer = split.outer // site.outer
            if rule.sizes[label] % (outer * split.size) == 0:
                return Cut(label, outer, split.size, split.sizes)
    return None


def split_of(sites: dict[str, Site], cut: Cut) -> Split | None:
    """How `cut` splits a tensor, if the tensor has that label."""
    site = sites.get(cut.label)
    return site and Split(site.dim, site.outer * cut.outer, cut.size, cut.sizes)


class Sharded:
    """A rule with a choice: the layouts that the call takes and gives."""

    def __init__(self, rule: Rule, mesh: ProcessMesh, choice: Choice) -> None:
        self.rule, self.mesh, self.choice = rule, mesh, choice
        self.inputs = [self._input(operand) for operand in rule.call.inputs]
        self.outputs = [self._output(output) if output else None for output in rule.call.outputs]
        if rule.pin is not None:
            self.inputs, self.outputs = [rule.pin], [rule.pin]
        # The labels as the dimensions of one tensor, which is the work that the ranks share.
        sites = {label: Site(dim, 1) for dim, label in enumerate(rule.labels)}
        states = [split_of(sites, option) if isinstance(option, Cut) else None for option in choice]
        self.work = Layout(mesh, [rule.sizes[label] for label in rule.labels], states)

    def _input(self, operand: Operand) -> Layout:
        def state(option: Option) -> AxisState:
            if isinstance(option, Cut):
                added_once = (
                    operand.index in self.rule.addends and option.label in self.rule.reduced
                )
                split = split_of(self.rule.inputs[operand.index], option)
                return split or ("sum" if added_once else None)
            carried = option is not None and operand.index in self.rule.linear[option.group]
            return "sum" if carried else None

        return Layout(self.mesh, operand.shape, [state(option) for option in self.choice])

    def _output(self, operand: Operand) -> Layout:
        def state(option: Option) -> AxisState:
            if isinstance(option, Cut):
                owed = None if operand.index in self.rule.spare else self.rule.reduction
                return split_of(self.rule.outputs[operand.index], option) or owed
            return None if option is None else "sum"

        return Layout(self.mesh, operand.shape, [state(option) for option in self.choice])

    @property
    def is_valid(self) -> bool:
        if not self.work.is_valid:
            return False
        reached: dict[str, int] = {}
        for split, axes in self.work.factors:
            label = self.rule.labels[split.dim]
            if label in self.rule.ranges and split.outer != reached.get(label, 1):
                return False
            ranks = self.mesh.size(axes)
            reached[label] = split.outer * split.size if split.size == ranks else 0
            # A rank without work runs nothing, so it would drop its part of an addend.
            has_empty = 0 in split.sizes if split.sizes else split.size < ranks
            if has_empty and self.rule.addends and label in self.rule.reduced:
                return False
        return True

    def shard_index(self, coordinate: Coordinate) -> int:
        """Equal on ranks that repeat each other's work, and on no others."""
        return self.work.shard_index(coordinate, self.work.splits)

    def localize(self, coordinate: Coordinate, device: torch.device) -> Local:
        """What the rank at `coordinate` runs on its local tensors."""
        block = _Block(self, coordinate)
        rule, call = self.rule, self.rule.call
        if any(block.size(label) == 0 < rule.sizes[label] for label in rule.labels):
            # Many kernels refuse empty tensors, and there is nothing to compute.
            blanks = [output and self._blank(output, block) for output in call.outputs]
            return Local(bodies.blank, (blanks[0] if call.returns_one else blanks, device), {})
        local = rule.local(block) if rule.local else call.local()
        share = 1.0
        for label in filter(block.is_split, rule.averaged):
            share *= block.size(label) / rule.sizes[label]
        return local if share == 1 else local.through(bodies.scaled, share)

    def _blank(self, output: Operand, block: _Block) -> tuple[Any, ...]:
        value = bodies.identity(self.rule.reduction, output.dtype)
        return block.output_shape(output.index), value, output.dtype


class _Block:
    def __init__(self, sharded: Sharded, coordinate: Coordinate) -> None:
        self._sharded, self._coordinate = sharded, coordinate
        labels, work = sharded.rule.labels, sharded.work
        self._sizes = dict(zip(labels, work.local_shape(coordinate), strict=True))
        self._spans = dict(zip(labels, work.spans(coordinate), strict=True))

    def size(self, label: str) -> int:
        return self._sizes.get(label, self._sharded.rule.sizes[label])

    def start(self, label: str) -> int:
        size = self._sharded.rule.sizes[label]
        return sum(span.start * size // (span.outer * span.size) for span in self._spans[label])

    def is_split(self, label: str) -> bool:
        return label in self._sizes and self._sizes[label] != self._sharded.rule.sizes[label]

    def input_shape(self, operand: Operand) -> Shape:
        return self._sharded.inputs[operand.index].local_shape(self._coordinate)

    def output_shape(self, index: int = 0) -> Shape:
        layout = self._sharded.outputs[index]
        assert layout is not None
        return layout.local_shape(self._coordinate)


def carries(rule: Rule) -> Sequence[Carry]:
    return [Carry(group) for group in range(len(rule.linear))]
