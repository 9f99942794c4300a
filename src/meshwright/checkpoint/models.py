"""Models, whatever they are wrapped in. Their tensors go by the module's own names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import Module

from meshwright import internals
from meshwright.checkpoint import values
from meshwright.checkpoint.agreement import notify
from meshwright.checkpoint.description import Description, describe
from meshwright.checkpoint.items import Item
from meshwright.checkpoint.manifest import Entry
from meshwright.checkpoint.reader import Reader, require_same_keys
from meshwright.errors import ArgumentError, CheckpointError
from meshwright.layout.mesh import ProcessMesh
from meshwright.structure import replace

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_COMPILED = f"{internals.COMPILED_CHILD}."


@runtime_checkable
class Planned(Protocol):
    """A `DistModel`."""

    module: Module
    loss: Any
    strategy: Any


def is_model(item: Any) -> bool:
    return isinstance(item, Module | Planned)


def unwrap(model: Any) -> Module:
    if not is_model(model):
        raise ArgumentError(f"model is of type {type(model).__name__}.\nPass a torch.nn.Module.")
    is_ours = not isinstance(model, Module) or "process_mesh" in vars(model)
    if is_ours or isinstance(model, _WRAPPERS):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get(internals.COMPILED_CHILD)
    module: Module = model if compiled is None else unwrap(compiled)
    return module


def weights_of(module: Module) -> dict[str, Any]:
    """The state dict, with the live tensors, so that tied names have one object."""
    state = module.state_dict(keep_vars=True)
    return {name.replace(_COMPILED, ""): value for name, value in state.items()}


def load_computed(module: Module, state: Mapping[str, Any]) -> None:
    """Extra state, and what a hook computes, go by way of the module's own code."""
    if state:
        names = {name.replace(_COMPILED, ""): name for name in module.state_dict()}
        module.load_state_dict({names[name]: state[name] for name in state}, strict=False)


class Model(Item):
    kind, also_reads = "model", ("value",)

    def __init__(self, name: str, live: Any) -> None:
        super().__init__(name, live)
        self.parts = {"weights": unwrap(live)}
        self._is_planned = not isinstance(live, Module)
        if self._is_planned and isinstance(live.loss, Module):
            self.parts["loss"] = live.loss
        # The replicas of a wrapped model must come out equal.
        mesh = vars(live).get("process_mesh")
        if self._is_planned or isinstance(live, _WRAPPERS) or isinstance(mesh, ProcessMesh):
            self.leader, self.is_replicated = min(mesh.ranks) if mesh else 0, True

    def state(self) -> Any:
        module = self.parts["weights"]
        tensors = {part: weights_of(owner) for part, owner in self.parts.items()}
        export: Description | str
        try:
            export = describe(module, tensors["weights"])
        except Exception as error:  # a model that cannot be exported must still be saved
            export = str(error)
        run = self.live.run_state() if hasattr(type(self.live), "run_state") else None
        return {**tensors, "class": type(module).__name__, "export": export, "run": run}

    def prepare(self, entry: Entry, reader: Reader) -> None:
        tree = self.tree(entry, reader)
        tree = tree if entry.kind == "model" else {"weights": tree}
        if not isinstance(tree["weights"], dict):
            raise CheckpointError(
                f"{self.name} is a model, but a plain value in {reader.folder}.\nCheck the names."
            )
        self._run = reader.value(tree.get("run")) if self._is_planned else None
        self._others: list[tuple[Module, dict[str, Any]]] = []
        for part, module in self.parts.items():
            # A loss may have tensors that are constants, such as the weights of classes.
            if part in tree or any(True for _ in module.parameters()):
                self._prepare_part(module, tree.get(part, {}), reader)

    def _prepare_part(self, module: Module, saved: dict[str, Any], reader: Reader) -> None:
        live = weights_of(module)
        require_same_keys(self.name, live, saved, reader.folder)
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        others = {}
        for name, target in live.items():
            key = values.key_of(saved[name])
            if key is not None and id(target) in own and not target.is_sparse:
                reader.will_fill(key, target, f"{name} of {self.name}")
            elif key is not None and isinstance(target, Tensor):
                others[name] = reader.like(key, target)
            else:
                others[name] = reader.value(saved[name])
        if others:
            self._others.append((module, others))

    def resume_run(self) -> None:
        """A plan that another version made must not keep the tensors from loading."""
        try:
            if self._run is not None:
                self.live.load_run_state(self._run)
        except (LookupError, TypeError, ValueError) as error:
            notify(f"The saved plan of {self.name} cannot be used ({error!r}), so a new one is.")

    def attempt(self) -> Callable[[], object]:
        before: list[tuple[Module, dict[str, Any]]] = []

        def undo() -> None:
            for module, state in before:
                load_computed(module, state)

        for module, others in self._others:
            live = replace(weights_of(module), Tensor, Tensor.detach)
            before.append((module, copy.deepcopy({name: live[name] for name in others})))
            try:
                load_computed(module, others)
            except Exception as error:
                undo()
                raise CheckpointError(f"{self.name} refused its saved state: {error}") from error
        return undo
