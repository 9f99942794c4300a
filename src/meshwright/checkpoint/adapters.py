"""Models with `peft` adapters, such as LoRA. Their files hold the base and the adapter apart."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from meshwright.errors import CheckpointError

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # where a replaced layer is kept


def has_adapters(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def base_of(module: Any) -> Any:
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def base_names(module: Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Each name from before the adapters were added, with the name that it has now."""
    if not has_adapters(module):
        return {name: name for name in weights}
    base, parts = base_of(module), dict(module.named_modules(remove_duplicate=False))
    prefix = next(f"{path}.".lstrip(".") for path, part in parts.items() if part is base)
    found = {}
    for name in (name for name in weights if name.startswith(prefix)):
        path, kept = prefix, []
        for step in name.removeprefix(prefix).split("."):
            if not any(path + inner in parts for inner in _WRAPPED):
                kept.append(step)
            elif step not in _WRAPPED:
                break
            path += f"{step}."
        else:
            found[".".join(kept)] = name
    return found


def _active(module: Any) -> str:
    active = module.active_adapters
    active = active() if callable(active) else active
    if len(active) != 1:
        raise CheckpointError(
            f"The model has the active adapters {active}, and its files can hold one.\n"
            "Choose it with set_adapter."
        )
    return str(active[0])


def adapter_names(module: Any, weights: Mapping[str, Any]) -> dict[str, str]:
    """Each name in the active adapter's file, with the name that it has in the module."""
    adapter = _active(module)
    refusal = CheckpointError(
        f"The file of a {type(module.peft_config[adapter]).__name__} adapter holds tensors that "
        "are computed from the model's.\nLoad a checkpoint in one process, and use save_pretrained."
    )
    if module.peft_config[adapter].is_prompt_learning:
        raise refusal
    tensors = {name: t for name, t in weights.items() if isinstance(t, Tensor)}
    hollow = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
    names = {id(tensor): name for name, tensor in hollow.items()}
    chosen = importlib.import_module("peft").get_peft_model_state_dict(
        module, dict(hollow), adapter, save_embedding_layers=False
    )
    if any(id(tensor) not in names for tensor in chosen.values()):
        raise refusal
    return {_PREFIX + key.removeprefix(_PREFIX): names[id(t)] for key, t in chosen.items()}


def config_text(module: Any) -> str:
    if any(getattr(part, "merged_adapters", None) for part in module.modules()):
        raise CheckpointError(
            "The adapter is merged into the base, so loading both would apply it twice.\n"
            "Call unmerge_adapter first."
        )
    settings = module.peft_config[_active(module)].to_dict() | {"inference_mode": True}
    if "init_lora_weights" in settings:  # some ways to start change the base, which is done
        settings["init_lora_weights"] = True
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted)


def trained_copies(weights: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The names of tensors that are trained whole in place of the base's, with the base's."""
    for name in weights:
        layer, found, rest = name.partition(".modules_to_save.")
        if found:
            yield name, f"{layer}.original_module.{rest.partition('.')[2]}"


def adapter_layers(module: Module) -> Iterator[Module]:
    """The layers that adapters consist of. Their usual initial values would change the model."""
    for part in module.modules():
        if hasattr(type(part), "adapter_layer_names"):
            yield from (child for name, child in part.named_children() if name not in _WRAPPED)


def reset(layer: Any, root: Module) -> None:
    """Start a LoRA layer as `peft` does, where that needs no data."""
    if hasattr(type(layer), "reset_lora_parameters"):
        owner: Any = next((part for part in root.modules() if has_adapters(part)), None)
        for name, config in owner.peft_config.items() if owner else ():
            if config.init_lora_weights in (True, "gaussian"):
                layer.reset_lora_parameters(name, config.init_lora_weights)
