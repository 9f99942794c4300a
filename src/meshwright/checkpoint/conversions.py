"""How `transformers` renames, fuses and splits tensors between its files and its modules.

The rules are its own. They are run on one tensor's worth at a time, and never on a whole model.
"""

from __future__ import annotations

import copy
import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.checkpoint.agreement import listing
from meshwright.checkpoint.files import Kind
from meshwright.errors import CheckpointError

Tensors = dict[str, Tensor]


class Conversion(NamedTuple):
    inputs: list[str]
    outputs: dict[str, Kind]
    run: Callable[[Tensors], Tensors] | None = None  # None if one tensor is only renamed


def is_transformer(module: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _rules(module: Any, **options: Any) -> tuple[list[Any], list[Any]]:
    """Those that rename, and those that compute."""
    if not is_transformer(module):
        return [], []
    table = importlib.import_module("transformers.conversion_mapping")
    rules = table.get_model_conversion_mapping(module, **options)
    computing = [rule for rule in rules if hasattr(rule, "operations")]
    return [rule for rule in rules if rule not in computing], computing


def _first_match(name: str, rules: Sequence[Any]) -> tuple[str, Any, str | None]:
    for rule in rules:
        renamed, pattern = rule.rename_source_key(name)
        if pattern is not None:
            return renamed, rule, pattern
    return name, None, None


def from_files(module: Any, kinds: Mapping[str, Kind], names: Collection[str]) -> list[Conversion]:
    """From the tensors in files to the module's `names`. What fits none keeps its name."""
    renaming, computing = _rules(module)
    prefix = f"{module.base_model_prefix}." if is_transformer(module) else ""

    def fitted(name: str) -> str | None:
        """Files of a model with a head have a prefix that those of its body lack."""
        return next(
            (n for n in (name.removeprefix(prefix), prefix + name, name) if n in names), None
        )

    found: list[Conversion] = []
    groups: dict[str, tuple[Any, dict[str, Any]]] = {}
    for name in sorted(kinds, key=_in_counting_order):
        renamed = functools.reduce(lambda n, rule: rule.rename_source_key(n)[0], renaming, name)
        renamed, rule, pattern = _first_match(renamed, computing)
        target = fitted(renamed)
        if target is not None and rule is not None:
            groups.setdefault(target, (rule, {}))[1][name] = pattern
        else:
            found.append(Conversion([name], {target or fitted(name) or name: kinds[name]}))
    for target, (rule, patterns) in groups.items():
        run = functools.partial(_apply, module, rule, target, patterns)
        found.append(_rehearsed(run, {name: kinds[name] for name in patterns}))
    return found


def _in_counting_order(name: str) -> str:
    """Expert 10 comes after expert 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _apply(
    module: Any, rule: Any, target: str, patterns: Mapping[str, str], given: Tensors
) -> Tensors:
    rule = copy.deepcopy(rule)  # it collects its inputs
    for name, tensor in given.items():
        rule.add_tensor(target, name, patterns[name], tensor)
    results = rule.convert(target, model=module, config=module.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def to_files(module: Any, kinds: Mapping[str, Kind]) -> list[Conversion]:
    """From the module's tensors to those that `save_pretrained` would write."""
    if not is_transformer(module):
        return [Conversion([name], {name: kind}) for name, kind in kinds.items()]
    library = importlib.import_module("transformers.core_model_loading")
    revert = functools.partial(library.revert_weight_conversion, module)
    hollow = _hollow(kinds)
    renamed = {id(tensor): name for name, tensor in revert(dict(hollow)).items()}
    backwards = [rule.reverse_transform() for rule in _rules(module, add_legacy=False)[1][::-1]]
    found: list[Conversion] = []
    groups: dict[str, dict[str, Kind]] = {}
    for name, kind in kinds.items():
        if id(hollow[name]) in renamed:
            found.append(Conversion([name], {renamed[id(hollow[name])]: kind}))
        else:
            groups.setdefault(_first_match(name, backwards)[0], {})[name] = kind
    return found + [_rehearsed(revert, group) for group in groups.values()]


def _hollow(kinds: Mapping[str, Kind]) -> Tensors:
    return {
        n: torch.empty(kind.shape, dtype=kind.dtype, device="meta") for n, kind in kinds.items()
    }


def _rehearsed(run: Callable[[Tensors], Tensors], kinds: Mapping[str, Kind]) -> Conversion:
    """A run without data tells what comes out."""
    try:
        results = run(_hollow(kinds))
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot convert {listing(kinds)}: {type(error).__name__}: {error}\n"
            "Check that the weights are complete, and are this model's."
        ) from error
    return Conversion(list(kinds), {name: Kind.of(t) for name, t in results.items()}, run)


def may_lack(module: Any, name: str) -> bool:
    """Whether the model says that files need not hold this tensor."""
    return _matches(getattr(module, "_keys_to_ignore_on_load_missing", None), name)


def is_obsolete(module: Any, name: str) -> bool:
    """Whether the model ignores this tensor of a file, as one that it now computes."""
    computed = {key.rpartition(".")[2] for key, _ in module.named_buffers()}
    return is_transformer(module) and (
        name.rpartition(".")[2] in computed
        or _matches(getattr(module, "_keys_to_ignore_on_load_unexpected", None), name)
    )


def _matches(patterns: Collection[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def skeleton(config: str | None) -> Any:
    """The model that a config.json describes, without data, if `transformers` has its class."""
    settings = json.loads(config or "{}")
    try:
        library = importlib.import_module("transformers") if "model_type" in settings else None
    except ImportError:
        return None
    kind = getattr(library, (settings.get("architectures") or [""])[0], None)
    if not (library and isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))  # type: ignore[attr-defined]
