"""What the export of a model consists of. A checkpoint keeps this, to be exported without it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor
from torch.nn import Module

from meshwright.checkpoint import adapters, conversions
from meshwright.checkpoint.weights import ADAPTER, MODEL


class Description(TypedDict):
    texts: dict[str, str]  # the small files beside the weights, by name
    names: dict[str, dict[str, str]]  # by stem: each name to export, with its name in the module


def describe(module: Module, weights: Mapping[str, Any]) -> Description:
    base, names = adapters.base_of(module), adapters.base_names(module, weights)
    tensors = {name: weights[own] for name, own in names.items()}
    tensors = {name: value for name, value in tensors.items() if isinstance(value, Tensor)}
    repeated = _repeated(base, tensors)
    found = Description(
        texts=_configs(base), names={MODEL: {n: names[n] for n in tensors if n not in repeated}}
    )
    if adapters.has_adapters(module):
        found["texts"][adapters.CONFIG] = adapters.config_text(module)
        found["names"][ADAPTER] = adapters.adapter_names(module, weights)
    return found


def _repeated(module: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    """The names of tied tensors that a reader fills in by itself."""
    if conversions.is_transformer(module):  # it knows only the ties that its config asks for
        ties = module.get_expanded_tied_weights_keys(all_submodels=True).items()
        return {name for name, source in ties if tensors.get(name) is tensors.get(source)}
    first: dict[int, str] = {}
    return {name for name, tensor in tensors.items() if first.setdefault(id(tensor), name) != name}


def _configs(module: Any) -> dict[str, str]:
    """The files from which `from_pretrained` builds the model."""
    if not conversions.is_transformer(module):
        return {}
    config = copy.deepcopy(module.config)
    floats = (p.dtype for p in module.parameters() if p.dtype.is_floating_point)
    config.architectures, config.dtype = [type(module).__name__], next(floats, None)
    texts = {"config.json": config.to_json_string()}
    if module.can_generate():
        texts["generation_config.json"] = module.generation_config.to_json_string()
    return texts
