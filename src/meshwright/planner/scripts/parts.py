"""A micro-batch is a smaller batch: layouts and rules, with fewer samples in their factor."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any

from meshwright.layout.layout import AxisState, Layout, Shape, Split, share
from meshwright.planner.scripts.script import Buffer
from meshwright.rules import bodies
from meshwright.rules.call import Local, Operand
from meshwright.rules.choice import Cut, Option, Sharded, split_of
from meshwright.rules.rule import Block, Rule, Site


def part_sizes(samples: int, ranks: int, count: int) -> list[int]:
    """Each rank runs its share in `count` parts, and a micro-batch is one part from each.

    The larger shares come first, so a micro-batch is dealt to the ranks as any batch would be.

    >>> part_sizes(8, 1, 3), part_sizes(7, 2, 3)
    ([3, 3, 2], [3, 2, 2])
    """
    smaller, larger_ranks = divmod(samples, ranks)
    return [
        larger_ranks * share(smaller + 1, count, index)[1]
        + (ranks - larger_ranks) * share(smaller, count, index)[1]
        for index in range(count)
    ]


def _is_before(factor: Split | Cut, samples: Split | Cut) -> bool:
    return samples.outer % (factor.outer * factor.size) == 0


def _is_after(factor: Split | Cut, samples: Split | Cut) -> bool:
    return factor.outer % (samples.outer * samples.size) == 0


def respects(option: Option, samples: Cut) -> bool:
    """Whether a choice splits the samples, or leaves them alone, whatever their number."""
    if not isinstance(option, Cut) or option.label != samples.label:
        return True
    return option == samples or _is_before(option, samples) or _is_after(option, samples)


def is_apart(layout: Layout, samples: Split) -> bool:
    """The same for a layout, in which an even split has shrunk to its smallest factor."""

    def is_within(split: Split) -> bool:
        ends = (samples.outer * samples.size) % (split.outer * split.size) == 0
        return ends and split.outer % samples.outer == 0 and split.sizes is None

    return all(
        split.dim != samples.dim
        or _is_before(split, samples)
        or _is_after(split, samples)
        or is_within(split)
        for split in layout.splits.values()
    )


class Part:
    """A micro-batch of `size` samples."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layout = functools.cache(self._layout)
        self.sharded = functools.cache(self._sharded)
        self._rule = functools.cache(self._smaller_rule)

    def of(self, buffer: Buffer) -> Layout:
        return self.layout(buffer.layout, buffer.samples)

    def bytes(self, buffer: Buffer) -> int:
        """On the fullest rank."""
        return self.layout(buffer.layout, buffer.samples).largest * buffer.value.dtype.itemsize

    def _layout(self, layout: Layout, samples: Split | None) -> Layout:
        if samples is None:
            return layout
        states: list[AxisState] = [
            self._factor(state, samples)
            if isinstance(state, Split) and state.dim == samples.dim
            else state
            for state in layout.states
        ]
        return Layout(layout.mesh, self._shape(layout.shape, samples), states)

    def _sharded(self, sharded: Sharded, samples: Cut | None) -> Sharded:
        if samples is None:
            return sharded
        choice = tuple(
            self._factor(option, samples)
            if isinstance(option, Cut) and option.label == samples.label
            else option
            for option in sharded.choice
        )
        return Sharded(self._rule(sharded.rule, samples), sharded.mesh, choice)

    def _factor(self, factor: Any, samples: Split | Cut) -> Any:
        if _is_before(factor, samples):
            return factor
        if _is_after(factor, samples):
            return factor._replace(outer=factor.outer // samples.size * self.size)
        return samples._replace(size=self.size)

    def _shape(self, shape: Shape, samples: Split) -> Shape:
        return tuple(
            size // samples.size * self.size if dim == samples.dim else size
            for dim, size in enumerate(shape)
        )

    def _smaller_rule(self, rule: Rule, samples: Cut) -> Rule:
        def operand(given: Any, sites: dict[str, Site]) -> Any:
            split = split_of(sites, samples)
            return (
                dataclasses.replace(given, shape=self._shape(given.shape, split))
                if split
                else given
            )

        def moved(sites: dict[str, Site]) -> dict[str, Site]:
            split = split_of(sites, samples)
            return {
                label: site._replace(outer=site.outer // samples.size * self.size)
                if split and site.dim == split.dim and site.outer > split.outer
                else site
                for label, site in sites.items()
            }

        def local(block: Block) -> Local:
            call = rule.local(_Divided(block, samples.label)) if rule.local else rule.call.local()
            is_mean = samples.label in rule.averaged
            return call.through(bodies.scaled, self.size / samples.size) if is_mean else call

        small, call = copy.copy(rule), copy.copy(rule.call)
        call.inputs = tuple(map(operand, call.inputs, rule.inputs))
        call.outputs = tuple(map(operand, call.outputs, rule.outputs))
        small.call, small.local = call, local
        small.inputs, small.outputs = list(map(moved, rule.inputs)), list(map(moved, rule.outputs))
        small.sizes = rule.sizes | {
            samples.label: rule.sizes[samples.label] // samples.size * self.size
        }
        small.flops = rule.flops * self.size / samples.size
        small.pin = rule.pin and self.layout(rule.pin, split_of(rule.outputs[0], samples))
        return small


class _Divided:
    """To the rule of the whole batch, the samples are split even where no rank shares them."""

    def __init__(self, block: Block, label: str) -> None:
        self._block, self._label = block, label

    def size(self, label: str) -> int:
        return self._block.size(label)

    def start(self, label: str) -> int:
        return self._block.start(label)

    def is_split(self, label: str) -> bool:
        return label == self._label or self._block.is_split(label)

    def input_shape(self, operand: Operand) -> Shape:
        return self._block.input_shape(operand)

    def output_shape(self, index: int = 0) -> Shape:
        return self._block.output_shape(index)
