"""Recording operators as they run on fake tensors, with every write turned into a pure call.

The module runs as it is, on its own parameters: autograd sees those, and only below autograd does
each real tensor give way to a fake one. So tied weights and tensors in closures need no care.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from meshwright import internals, randomness
from meshwright.errors import CaptureError
from meshwright.graph.builder import Builder
from meshwright.graph.graph import Value
from meshwright.internals import FakeTensor, Operator
from meshwright.rules.call import Call, freeze, is_random, named_arguments
from meshwright.rules.choice import rule_for
from meshwright.rules.decompositions import decompose, may_decompose
from meshwright.rules.elementwise import ignores_first_input
from meshwright.rules.mutation import is_view, pure_variant, run_pure, write_back, written
from meshwright.rules.rule import Rule, aten
from meshwright.source_lines import blame
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor.inference import describe, fake_like, is_quick

TRACING_SEED = 0x6D657368  # no script chooses this one, so a change of seed shows
MOST_OPERATORS = 100_000
_READS_A_VALUE = "it reads a tensor's value in Python"


def _sizes(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset()


def _is_complex(call: Call) -> bool:
    """Sizes do not tell whether a complex tensor is conjugated."""
    return any(operand and operand.dtype.is_complex for operand in (*call.inputs, *call.outputs))


class _View(NamedTuple):
    parent: _Handle
    call: Call
    position: int


@dataclass(eq=False)
class _Handle:
    """What a tensor of the running module currently is in the graph."""

    value: Value
    writes: list[int]  # shared by a base and its views
    seen: int = 0
    view: _View | None = None


class Recorder(internals.TorchDispatchMode):
    def __init__(self, names: dict[int, str], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = Builder()
        self.scopes = [""]
        self.is_differentiating = False  # a gradient that forward itself takes is part of forward
        self.refusal: CaptureError | None = None
        self.fakes: list[weakref.ref[Tensor]] = []
        self.input_handles: dict[Value, _Handle] = {}
        self._names, self._device = names, device
        self._fake_mode = internals.quiet_fake_mode()
        self._real: dict[int, tuple[Tensor, Tensor]] = {}
        self._forward_scopes: dict[int, str] = {}
        self._draws: dict[int, int] = {}
        self._rules: dict[Hashable, tuple[Rule, list[torch.device | None] | None]] = {}

    def refuse(self, reason: str) -> NoReturn:
        """The refusal is kept, since the model's own code may swallow the exception."""
        self.refusal = self.refusal or CaptureError(blame(reason, traceback.extract_stack()))
        raise self.refusal

    def new_input(self, name: str, like: Tensor) -> tuple[Value, Tensor]:
        if like.layout != torch.strided or like.is_nested:
            self.refuse(f"{name} is not a dense tensor")
        value = Value(name, tuple(like.shape), like.dtype)
        with internals.outside_modes(), self._fake_mode:
            fake = fake_like(like)
        self.input_handles[value] = self._attach(fake, _Handle(value, [0]))
        return value, fake

    def value_of(self, tensor: Tensor) -> Value:
        return self._current(self._handle(tensor))

    def release(self) -> None:
        self._real.clear()

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            self.refuse("it calls torch.distributed itself")
        if operator is aten._local_scalar_dense.default:
            return self.constant(args[0]).item()
        if operator is aten.equal.default:
            return torch.equal(*map(self.constant, args))
        if operator is aten.lift_fresh.default:
            if not isinstance(args[0], FakeTensor):
                self.builder.constants[self.value_of(args[0])] = args[0]
            operator = aten.clone.default
        if may_decompose(operator):
            with self:
                result = decompose(operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.inplace_view in operator.tags:
            return self._change_sizes(operator, args, kwargs)
        return (self._write if written(operator) else self._record)(operator, args, kwargs)

    def constant(self, tensor: Tensor) -> Tensor:
        """The data of a tensor that the step reads in Python. It must be the same every time."""
        value = self.value_of(tensor)
        with internals.outside_modes():
            data = self.builder.evaluate(value)
        return self.refuse(_READS_A_VALUE) if data is None else data

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._real:
            value, fake = self.new_input(self._names.get(id(tensor), "constant"), tensor)
            self.builder.graph.state[value] = tensor
            self._real[id(tensor)] = tensor, fake
        return self._real[id(tensor)][1]

    def _attach(self, fake: Tensor, handle: _Handle) -> _Handle:
        vars(fake)["handle"] = handle
        self.fakes.append(weakref.ref(fake))
        return handle

    def _handle(self, tensor: Tensor) -> _Handle:
        fake = self._fake(tensor)
        handle: _Handle | None = vars(fake).get("handle")
        if handle is None or getattr(fake, "fake_mode", None) is not self._fake_mode:
            self.refuse("it keeps a tensor from one step to the next")
        return handle

    def _stand_in(self, value: Value, view: Call) -> Tensor:
        """A new tensor for a value, with the strides that the base of `view` had."""
        strides = view.inputs[0].strides
        with internals.outside_modes(), self._fake_mode:
            fake = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=self._device)
        self._attach(fake, _Handle(value, [0]))
        return fake

    def _current(self, handle: _Handle) -> Value:
        """A view is taken again if its base was written to."""
        if handle.view is not None and handle.seen != handle.writes[0]:
            parent, call, position = handle.view
            base = self._stand_in(self._current(parent), call)
            with self:
                again = call.local().run([base])
            handle.value = self.value_of(again if call.returns_one else again[position])
            handle.seen = handle.writes[0]
        return handle.value

    def _run_fake(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_arguments((args, kwargs), Tensor, self._fake)
        try:
            with self._fake_mode:
                return operator(*args, **kwargs)
        except internals.NEEDS_VALUES:
            self.refuse(
                f"the result of {operator.overloadpacket.__name__} depends on tensor values"
            )

    def _record(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [self._fake(tensor) for tensor in find_arguments((args, kwargs), Tensor)]
        # Equal calls share one rule, so that repeated blocks are worked out once.
        key = operator, freeze((args, kwargs), _sizes)
        if key not in self._rules and is_quick(operator):
            self._foresee(key, operator, tensors, args, kwargs)
        rule, devices = self._rules.get(key, (None, None))
        if rule is None or devices is None:
            result = self._run_fake(operator, args, kwargs)
        else:
            result = self._again(rule.call, devices)
        results = result if isinstance(result, list | tuple) else [result]
        if rule is None:
            if not self._are_tensors(operator, results):
                return result  # a question about sizes
            rule = rule_for(Call(operator, args, kwargs, result))
            devices = [None if item is None else item.device for item in results]
            self._rules[key] = rule, None if _is_complex(rule.call) else devices
        inputs = [self.value_of(tensor) for tensor in tensors]
        if ignores_first_input(rule.call) and inputs:
            inputs[0] = self._blank(tensors[0])
        backward, number = internals.autograd_position()
        scope = self._forward_scopes.get(number, "") if backward else self.scopes[-1]
        self._forward_scopes.setdefault(number, scope)
        if not backward and len(self.builder.graph.nodes) >= MOST_OPERATORS:
            self.refuse(f"its forward has more than {MOST_OPERATORS:,} operators")
        draw = self._draw(kwargs) if rule.call.is_random else None
        values = self.builder.add(rule, inputs, scope, self.is_differentiating, number, draw)
        parent = self._handle(tensors[0]) if is_view(operator) else None
        for position, (fake, value) in enumerate(zip(results, values, strict=True)):
            if value is not None:
                view = _View(parent, rule.call, position) if parent else None
                writes = parent.writes if parent else [0]
                self._attach(fake, _Handle(value, writes, writes[0], view))
        return result

    def _foresee(
        self,
        key: Hashable,
        operator: Operator,
        tensors: list[Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        """Work out a usual call without the fake mode, which takes half of a trace's time."""
        devices = {*(tensor.device for tensor in tensors), *find_arguments(kwargs, torch.device)}
        call = describe(operator, args, kwargs) if len(devices) == 1 else None
        if call and any(call.outputs) and not _is_complex(call):
            self._rules[key] = rule_for(call), [*devices] * len(call.outputs)

    def _are_tensors(self, operator: Operator, results: Sequence[Any]) -> bool:
        if any(isinstance(item, Tensor) and item.layout != torch.strided for item in results):
            self.refuse("it uses a sparse tensor")
        has_numbers = any(item is not None and not isinstance(item, Tensor) for item in results)
        if has_numbers and any(isinstance(item, Tensor) for item in results):
            self.refuse(f"{operator.overloadpacket.__name__} returns numbers with its tensors")
        return not has_numbers

    def _again(self, call: Call, devices: Sequence[torch.device | None]) -> Any:
        """Results like those of an earlier call. The handles know which of them are views."""
        results: list[Tensor | None] = []
        for like, device in zip(call.outputs, devices, strict=True):
            if like is None or device is None:
                results.append(None)
                continue
            if is_view(call.operator):
                # Room for any later view, which may reach beyond this one into its base.
                memory = torch.empty(1 << 56, dtype=like.dtype, device="meta")
                meta = memory.as_strided(like.shape, like.strides, like.offset)
            else:
                meta = torch.empty_strided(
                    like.shape, like.strides, dtype=like.dtype, device="meta"
                )
            results.append(internals.new_fake(self._fake_mode, meta, device))
        if call.returns_one:
            return results[0]
        return results if len(internals.return_types(call.operator)) == 1 else tuple(results)

    def _blank(self, tensor: Tensor) -> Value:
        """`zeros_like(x)` should neither wait for `x` nor have it gathered."""
        settings = {"dtype": tensor.dtype, "device": tensor.device}
        return self.value_of(
            self._record(aten.empty.memory_format, (list(tensor.shape),), settings)
        )

    def _draw(self, kwargs: dict[str, Any]) -> int:
        """Number a draw by the real stream, so that code which rewinds the stream draws again."""
        if kwargs.get("generator") is not None or torch.initial_seed() != TRACING_SEED:
            self.refuse("it draws from a generator or a seed of its own")
        return self._draws.setdefault(randomness.draw_seed(), len(self._draws))

    def _write(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pure = pure_variant(operator)
        named = named_arguments(operator, args, kwargs)
        targets = [named[name] for name in written(operator)]
        if pure is None or not all(isinstance(target, Tensor) for target in targets):
            self.refuse(f"{operator.overloadpacket.__name__} writes in place and has no pure form")
        if not is_random(operator):
            self._run_fake(operator, args, kwargs)  # raises what the real write would
        with self:
            result = run_pure(operator, args, kwargs)
            for target, new in zip(targets, result if len(targets) > 1 else [result], strict=True):
                self._assign(self._handle(target), new.to(target.dtype))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _assign(self, handle: _Handle, new: Tensor) -> None:
        """Give a tensor a new value, and each of its bases the value that follows from that."""
        chain = [(handle, self.value_of(new))]
        while handle.view is not None:
            parent, call, position = handle.view
            updated = write_back(call, position, self._stand_in(self._current(parent), call), new)
            if updated is None:
                self.refuse(f"it writes through the result of {call.name}")
            handle, new = parent, updated
            chain.append((handle, self.value_of(new)))
        handle.writes[0] += 1
        for member, value in chain:
            member.value, member.seen = value, handle.writes[0]

    def _change_sizes(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensor, pure = args[0], pure_variant(operator)
        if pure is None or not is_view(pure) or not isinstance(tensor, FakeTensor):
            self.refuse(f"it changes a tensor's memory with {operator.overloadpacket.__name__}")
        with self:
            handle = self._handle(pure(*args, **kwargs))
        self._run_fake(operator, args, kwargs)
        self._attach(tensor, handle)
        return tensor
