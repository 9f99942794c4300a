"""What a step is, apart from the kernels that a device runs it with. A plan is checked by it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch

from meshwright.graph.graph import Graph, Value
from meshwright.planner.searching.repeats import Repeats

PARAMETER, FROZEN, BATCH, OTHER = "parameter", "frozen parameter", "batch", "other"


class Input(NamedTuple):
    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Outline(NamedTuple):
    """`calls` counts the functions that modules call, as in `"gelu in layers.*.mlp"`."""

    trains: bool
    inputs: tuple[Input, ...]
    calls: dict[str, int]

    @classmethod
    def of(cls, graph: Graph, repeats: Repeats) -> Outline:
        def kind(value: Value) -> str:
            tensor = graph.state.get(value)
            if isinstance(tensor, torch.nn.Parameter):
                return PARAMETER if tensor.requires_grad else FROZEN
            return BATCH if tensor is None else OTHER

        inputs = tuple(
            Input(value.name, kind(value), str(value.dtype).removeprefix("torch."), value.shape)
            for value in graph.inputs
        )
        calls = collections.Counter[str]()
        for (scope, name), count in graph.calls.items():
            calls[f"{name} in {repeats.pattern(scope) or 'the model or its loss'}"] += count
        return cls(bool(graph.gradients), inputs, dict(calls))

    @property
    def parameters(self) -> dict[str, Input]:
        return {each.name: each for each in self.inputs if each.kind in (PARAMETER, FROZEN)}

    def differences(self, here: Outline) -> Iterator[str]:
        """A step that does not train may follow a plan that does; it reads the same parameters."""
        if here.trains and not self.trains:
            yield "the plan is for a step without training"
            return
        is_same_mode, planned, given = here.trains == self.trains, self.parameters, here.parameters
        for name in {**planned, **given}:
            if name not in planned or name not in given:
                if is_same_mode:
                    yield f"{name} is {'not' if name in given else 'only'} in the plan"
            elif planned[name][2:] != given[name][2:]:
                yield f"{name} is {given[name]} here, and {planned[name]} in the plan"
            elif planned[name].kind != given[name].kind and here.trains:
                yield f"{name} is frozen {'here' if given[name].kind == FROZEN else 'in the plan'}"
        if not is_same_mode:
            return
        batches = [sorted(str(i) for i in each.inputs if i.kind == BATCH) for each in (here, self)]
        if batches[0] != batches[1]:
            yield "the batch is {} here, and {} in the plan".format(*map(", ".join, batches))
        for call in {**self.calls, **here.calls}:
            counts = here.calls.get(call, 0), self.calls.get(call, 0)
            if counts[0] != counts[1]:
                yield "the calls of {} are {} here, and {} in the plan".format(call, *counts)
