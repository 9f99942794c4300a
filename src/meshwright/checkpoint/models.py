"""Models, whatever they are wrapped in. Their tensors go by the module's own names."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import Module

from meshwright.checkpoint import values
from meshwright.checkpoint.items import Item
from meshwright.checkpoint.manifest import Entry
from meshwright.checkpoint.reader import Reader, require_same_keys
from meshwright.errors import ArgumentError, CheckpointError
from meshwright.layout.mesh import ProcessMesh

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_COMPILED = "_orig_mod."  # what `torch.compile` puts into the names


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
    module: Module = unwrap(model.module) if is_ours or isinstance(model, _WRAPPERS) else model
    return module


def weights_of(module: Module) -> dict[str, Any]:
    """The state dict, with the live tensors, so that tied names have one object."""
    state = module.state_dict(keep_vars=True)
    return {name.replace(_COMPILED, ""): value for name, value in state.items()}


def description_of(module: Module) -> dict[str, str]:
    """The files beside the weights from which `from_pretrained` builds a Hugging Face model."""
    found = {}
    for name in "config", "generation_config":
        config: Any = getattr(module, name, None)
        if hasattr(config, "to_json_string"):
            config = copy.deepcopy(config)
            if name == "config":
                floats = (p.dtype for p in module.parameters() if p.dtype.is_floating_point)
                config.architectures = [architecture(module)]
                config.dtype = next(floats, None)
            found[f"{name}.json"] = config.to_json_string()
    return found


def architecture(module: Module) -> str:
    inner = next((part for part in module.modules() if "config" in vars(part)), module)
    return type(inner).__name__


def tied_names(module: Module) -> list[str] | None:
    """The names that `from_pretrained` ties to others by itself. None for another kind of model."""
    tied = getattr(module, "all_tied_weights_keys", None)
    return None if tied is None else list(tied)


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
            self.leader = min(mesh.ranks) if mesh else 0

    def state(self) -> Any:
        module = self.parts["weights"]
        return {
            **{part: weights_of(owner) for part, owner in self.parts.items()},
            "class": type(module).__name__,
            "files": description_of(module),
            "tied": tied_names(module),
            "run": self.live.run_state() if hasattr(type(self.live), "run_state") else None,
        }

    def prepare(self, entry: Entry, reader: Reader) -> None:
        tree = self.tree(entry, reader)
        tree = tree if entry.kind == "model" else {"weights": tree}
        if not isinstance(tree["weights"], dict):
            raise CheckpointError(
                f"{self.name} is a model, but a plain value in {reader.folder}.\nCheck the names."
            )
        self.run = reader.value(tree.get("run")) if self._is_planned else None
        self._others: list[tuple[Module, dict[str, Any]]] = []
        for part, module in self.parts.items():
            # A loss may have tensors that are constants, such as the weights of classes.
            if part in tree or any(True for _ in module.parameters()):
                self._prepare_part(module, tree.get(part, {}), reader)

    def _prepare_part(self, module: Module, saved: dict[str, Any], reader: Reader) -> None:
        live = module.state_dict(keep_vars=True)
        names = {name.replace(_COMPILED, ""): name for name in live}
        require_same_keys(self.name, names, saved, reader.folder)
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        others = {}
        for name, full in names.items():
            key, target = values.key_of(saved[name]), live[full]
            if key is not None and id(target) in own and not target.is_sparse:
                reader.will_fill(key, target, f"{name} of {self.name}")
            elif key is not None and isinstance(target, Tensor):
                others[full] = reader.like(key, target)
            else:
                others[full] = reader.value(saved[name])
        if others:  # extra state, and what a hook computes, go by way of the module's own code
            self._others.append((module, others))

    def attempt(self) -> Callable[[], object]:
        before: list[tuple[Module, dict[str, Any]]] = []

        def undo() -> None:
            for module, state in before:
                module.load_state_dict(state, strict=False)

        for module, others in self._others:
            live = module.state_dict()
            before.append((module, copy.deepcopy({name: live[name] for name in others})))
            try:
                module.load_state_dict(others, strict=False)
            except Exception as error:
                undo()
                raise CheckpointError(f"{self.name} refused its saved state: {error}") from error
        return undo
