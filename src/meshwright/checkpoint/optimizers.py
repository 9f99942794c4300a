"""Optimizers. Their state goes by the parameters' names, so the order of those may change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.checkpoint import values
from meshwright.checkpoint.agreement import listing
from meshwright.checkpoint.files import Kind
from meshwright.checkpoint.items import Item
from meshwright.checkpoint.manifest import Entry
from meshwright.checkpoint.reader import Reader, empty, require_same_keys, require_shape
from meshwright.errors import CheckpointError
from meshwright.layout.layout import Layout, Split
from meshwright.tensor.dist_tensor import from_piece, local_in, stored_layout

_MEMBERS = ("params", "param_names")
_KERNEL_SETTINGS = ("foreach", "fused", "capturable")  # these suit a device, not a run


class _Promised(NamedTuple):
    """State of its parameter's shape, which takes its parameter's layout too."""

    key: str


class Optimizer(Item):
    kind = "optimizer"

    def __init__(self, name: str, live: Any, names: Mapping[int, Sequence[str]]) -> None:
        """`names` has, by id, the names of the tensors that are saved beside the optimizer."""
        super().__init__(name, live)
        self._parameters: list[Tensor] = [p for g in live.param_groups for p in g["params"]]
        self._names = [
            list(names.get(id(parameter), [f"#{position}"]))
            for position, parameter in enumerate(self._parameters)
        ]
        self.has_moved_groups = False

    def _numbers(self, packed: Mapping[str, Any]) -> list[Any]:
        return [number for group in packed["param_groups"] for number in group["params"]]

    def state(self) -> Any:
        packed = self.live.state_dict()
        names = {n: own[0] for n, own in zip(self._numbers(packed), self._names, strict=True)}
        shapes = zip(self._names, self._parameters, strict=True)
        return {
            "class": type(self.live).__name__,
            "shapes": {own[0]: list(parameter.shape) for own, parameter in shapes},
            "groups": [
                {
                    "parameters": [names[number] for number in group["params"]],
                    "settings": {k: v for k, v in group.items() if k not in _MEMBERS},
                }
                for group in packed["param_groups"]
            ],
            "state": {names[n]: state for n, state in packed["state"].items() if n in names},
            "layouts": {
                own[0]: layouts
                for own, parameter in zip(self._names, self._parameters, strict=True)
                if (layouts := _own_layouts(parameter, self.live.state.get(parameter, {})))
            },
            "other_state": {n: state for n, state in packed["state"].items() if n not in names},
            "extra": {k: v for k, v in packed.items() if k not in ("state", "param_groups")},
        }

    def prepare(self, entry: Entry, reader: Reader) -> None:
        tree = self.tree(entry, reader)
        self.require_class(tree["class"], reader)
        names = self._saved_names(list(tree["shapes"]))
        # A parameter without state was frozen or unused, and may be left out now.
        needed = [name for name in tree["shapes"] if name in names or tree["state"].get(name)]
        require_same_keys(self.name, names, needed, reader.folder)
        self._states = []
        for name, parameter in zip(names, self._parameters, strict=True):
            require_shape(f"{name} in {self.name}", parameter, tree["shapes"][name], reader.folder)
            self._states.append(_prepared(tree["state"].get(name, {}), parameter, reader))
        self._layouts = [reader.value(tree["layouts"].get(name)) for name in names]
        self._settings = self._settings_for(names, tree["groups"], reader)
        self._other, self._extra = reader.value([tree["other_state"], tree["extra"]])

    def _saved_names(self, saved: Sequence[str]) -> list[str]:
        """A parameter that has no name, now or in the checkpoint, goes by its position."""
        known, found = set(saved), []
        for position, own in enumerate(self._names):
            there = saved[position] if position < len(saved) else own[0]
            by_position = there if "#" in (there[0], own[0][0]) else own[0]
            found.append(next((name for name in own if name in known), by_position))
        return found

    def _settings_for(self, names: Sequence[str], groups: Any, reader: Reader) -> list[Any]:
        homes = {name: at for at, group in enumerate(groups) for name in group["parameters"]}
        remaining, found = iter(names), []
        for at, group in enumerate(self.live.param_groups):
            members = [next(remaining) for _ in group["params"]]
            sources = sorted({homes[name] for name in members}) or [min(at, len(groups) - 1)]
            if any(groups[each]["settings"] != groups[sources[0]]["settings"] for each in sources):
                raise CheckpointError(
                    f"Group {at} of {self.name} holds {listing(members)}, which are in groups "
                    f"with different settings in {reader.folder}.\nGroup them as they were."
                )
            self.has_moved_groups |= sources != [at]
            kept = {name: group[name] for name in _KERNEL_SETTINGS if name in group}
            own = {name: value for name, value in group.items() if name not in _MEMBERS}
            found.append(own | reader.value(groups[sources[0]]["settings"]) | kept)
        return found

    def finish(self, reader: Reader) -> None:
        states = {}
        for number, (parameter, state) in enumerate(
            zip(self._parameters, self._states, strict=True)
        ):
            old = self.live.state.pop(parameter, {})
            if state:
                states[number] = {
                    name: _read(value.key, parameter, old.get(name), reader)
                    if isinstance(value, _Promised)
                    else value
                    for name, value in state.items()
                }
                _restore_layouts(states[number], parameter, self._layouts[number])
        numbers = iter(range(len(self._parameters)))
        groups = [
            settings | {"params": [next(numbers) for _ in group["params"]]}
            for settings, group in zip(self._settings, self.live.param_groups, strict=True)
        ]
        packed = {"state": states | self._other, "param_groups": groups}
        self.live.load_state_dict(self._extra | packed)
        # PyTorch has cast all state to its parameter's dtype, counters and master copies too.
        for number, state in states.items():
            parameter = self._parameters[number]
            loaded = self.live.state[parameter]
            loaded.update({n: v for n, v in state.items() if _is_altered(n, v, parameter)})


def _prepared(tree: Any, parameter: Tensor, reader: Reader) -> dict[Any, Any]:
    if "$dict" in tree:
        return dict(reader.value(tree))
    state: dict[Any, Any] = {}
    for name, part in tree.items():
        key = values.key_of(part)
        if key is not None and name != "step" and reader.stored(key).shape == parameter.shape:
            reader.will_read(key, parameter)
            state[name] = _Promised(key)
        else:
            state[name] = reader.value(part)
    return state


def _read(key: str, parameter: Tensor, old: Any, reader: Reader) -> Tensor:
    stored, layout = reader.stored(key), stored_layout(parameter)
    fits = (
        isinstance(old, Tensor)
        and (old.shape, old.dtype, old.device) == (stored.shape, stored.dtype, parameter.device)
        and stored_layout(old) is layout
        and not old.is_sparse
    )
    if fits:
        target = old
    elif layout is None:  # fused kernels need the parameter's strides
        target = torch.empty_like(parameter.detach(), dtype=stored.dtype)
    else:
        target = empty(Kind(stored.dtype, stored.shape), layout, parameter.device)
    reader.fill(key, target)
    return target  # type: ignore[no-any-return]


def _describe(layout: Layout) -> list[Any]:
    axes = [list(layout.splits[a]) if a in layout.splits else None for a in range(layout.mesh.ndim)]
    return [list(layout.mesh.ranks), list(layout.mesh.shape), axes]


def _own_layouts(parameter: Tensor, state: Mapping[Any, Any]) -> dict[str, Any] | None:
    """Of state with another shape, such as Adafactor's. They decide the order of its sums."""
    home = stored_layout(parameter)
    found = {
        name: _describe(layout)[-1]
        for name, value in state.items()
        if home and (layout := stored_layout(value)) and layout.shape != home.shape
        if layout.mesh == home.mesh
    }
    return {"parameter": _describe(home), "state": found} if home and found else None


def _restore_layouts(state: dict[Any, Any], parameter: Tensor, saved: Any) -> None:
    home = stored_layout(parameter)
    if saved and home and saved["parameter"] == _describe(home):
        for name, axes in saved["state"].items():
            layout = Layout(home.mesh, state[name].shape, [axis and Split(*axis) for axis in axes])
            state[name] = from_piece(local_in(state[name], layout), layout)


def _is_altered(name: Any, value: Any, parameter: Tensor) -> bool:
    if isinstance(value, Tensor):
        return name != "step" and value.dtype != parameter.dtype
    return True
