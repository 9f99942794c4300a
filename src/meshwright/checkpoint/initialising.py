"""Running a module's initialisers as its constructor would, without ever holding all of it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from meshwright import internals, randomness
from meshwright.checkpoint import adapters
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.stand_ins import StandIn, Workbench
from meshwright.comm import job
from meshwright.comm.agreement import following_rank_zero
from meshwright.errors import ModelError
from meshwright.tensor.modules import Slot, slots_of

Initialiser = Callable[[Module], object]

_NOT_COPIED = ("piece", "_is_hf_initialized")  # the second would make `_init_weights` skip it


def initialise(
    root: Module,
    values: Mapping[int, Tensor],
    lacking: Collection[int],
    init_fn: Initialiser | None,
) -> list[str]:
    """Fill those `values` that are `lacking`, and return the names of those that nothing set.

    Both go by the ids of the module's tensors, which stay as they are. All ranks call it. Each
    draws all of rank 0's random numbers and keeps its share, so no value depends on a layout.
    """
    slots = [
        slot
        for slot in slots_of(root, attributes=True)
        if slot.tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(slot.tensor)
    ]
    tensors = {id(slot.tensor): slot.tensor for slot in slots}
    stand_ins = {key: StandIn(values.get(key, t), key not in lacking) for key, t in tensors.items()}
    session = _Session(root, slots, stand_ins)
    run = functools.partial(session.run, init_fn)
    with following_rank_zero(), torch.no_grad(), session.standing_in():
        if job.device().type == "cpu":
            run()
        else:
            randomness.seeded((randomness.draw_seed(),), job.device(), run)
    return [slot.path for slot in slots if not stand_ins[id(slot.tensor)].is_set]


class _Session:
    def __init__(self, root: Module, slots: Sequence[Slot], stand_ins: dict[int, StandIn]) -> None:
        self._root, self._stand_ins, self._bench = root, stand_ins, Workbench(stand_ins.values())
        self._slots: dict[Module, list[Slot]] = {}
        self._shown: dict[int, Tensor] = {}
        for slot in slots:
            self._slots.setdefault(slot.owner, []).append(slot)
            self._shown[id(slot.tensor)] = _like(slot.tensor, stand_ins[id(slot.tensor)].tensor)

    def _within(self, module: Module) -> list[Slot]:
        return [slot for part in module.modules() for slot in self._slots.get(part, ())]

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        slots = self._within(self._root)
        try:
            for _, owner, name, tensor in slots:
                setattr(owner, name, self._shown[id(tensor)])
            yield
        finally:
            for _, owner, name, tensor in slots:
                setattr(owner, name, tensor)

    def run(self, init_fn: Initialiser | None) -> None:
        """What runs later wins: `reset_parameters`, `_init_weights`, and last `init_fn`."""
        parts = [pair for pair in _children_first(self._root, None, set()) if self._open(pair[0])]
        in_adapters = [s for part in adapters.adapter_layers(self._root) for s in self._open(part)]
        for stand_in in in_adapters:
            stand_in.is_locked = True
        self._call_all([(part, internals.parameter_resetter(part)) for part, _ in parts])
        self._call_all([(part, _weights_call(part, model)) for part, model in parts])
        for stand_in in in_adapters:
            stand_in.is_locked = False
        resets = [(part, functools.partial(adapters.reset, part, self._root)) for part, _ in parts]
        self._call_all(resets if in_adapters else [])
        self._call_all([(part, init_fn and functools.partial(init_fn, part)) for part, _ in parts])

    def _open(self, module: Module) -> list[StandIn]:
        found = (self._stand_ins[id(slot.tensor)] for slot in self._within(module))
        return [stand_in for stand_in in found if not stand_in.is_locked]

    def _call_all(self, calls: Sequence[tuple[Module, Callable[[], object] | None]]) -> None:
        sizes = [sum(s.tensor.nbytes for s in self._slots.get(part, ())) for part, _ in calls]
        meter = Meter("initialising the model", sum(sizes))
        for (part, call), size in zip(calls, sizes, strict=True):
            if call is not None:
                with self._bench:
                    call()
                self._take_back(part)
            meter.advance(size)
        self._bench.put_away()

    def _take_back(self, module: Module) -> None:
        """An initialiser may assign a new tensor, or new `.data`. That counts as a write."""
        for path, owner, name, tensor in self._within(module):
            stand_in, shown = self._stand_ins[id(tensor)], self._shown[id(tensor)]
            new = getattr(owner, name, None)
            if new is shown and self._bench.owner(shown) is stand_in:
                continue
            if not isinstance(new, Tensor) or new.shape != tensor.shape or new.is_meta:
                raise ModelError(
                    f"An initialiser replaced {path} by something of another shape, or without "
                    f"data.\nGive it values of shape {tuple(tensor.shape)}."
                )
            if isinstance(new, Parameter) and self._bench.owner(new) not in (None, stand_in):
                raise ModelError(
                    f"An initialiser tied {path} to another tensor.\nTie them in the constructor."
                )
            with self._bench:
                stand_in.tensor.copy_(new)
                shown.data = stand_in.tensor
            setattr(owner, name, shown)


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    """`data`, as a parameter if `tensor` is one, and with the attributes that the user gave it."""
    shown = (
        Parameter(data, tensor.requires_grad) if isinstance(tensor, Parameter) else data.detach()
    )
    vars(shown).update({n: value for n, value in vars(tensor).items() if n not in _NOT_COPIED})
    return shown


def _children_first(module: Module, model: Any, seen: set[Module]) -> Iterator[tuple[Module, Any]]:
    """Each submodule, with the nearest model around it that has `_init_weights`."""
    model = module if hasattr(type(module), "_init_weights") else model
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, model, seen)
    yield module, model


def _weights_call(part: Module, model: Any) -> Callable[[], object] | None:
    if model is None:
        return None
    method: Callable[..., object] = model._init_weights
    if inspect.signature(method).parameters:
        return functools.partial(method, part)
    return method if part is model else None
