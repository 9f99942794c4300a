"""The `state` that `save` and `load` are given, and the state of the process itself."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from meshwright.checkpoint import values
from meshwright.checkpoint.items import Generator, Item, Loader, Stateful, Value
from meshwright.checkpoint.models import Model, is_model, weights_of
from meshwright.checkpoint.optimizers import Optimizer
from meshwright.comm import job
from meshwright.data.position import Resumable
from meshwright.errors import ArgumentError
from meshwright.kernels import products
from meshwright.randomness import RandomState


def items_of(state: Mapping[str, Any]) -> list[Item]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ArgumentError(
            f"state must map names to objects, but is {repr(state)[:80]}.\n"
            "Pass a dict such as {'model': model, 'optimizer': optimizer, 'step': step}."
        )
    named = [pair for name, live in state.items() for pair in _flattened(name, live, 0)]
    if len(objects := dict(named)) < len(named):
        name = collections.Counter(name for name, _ in named).most_common(1)[0][0]
        raise ArgumentError(f"Two objects of the state are both called {name}.\nRename one.")
    models = {name: Model(name, live) for name, live in objects.items() if is_model(live)}
    names, owners = collections.defaultdict(list), {}
    for model in models.values():
        for part, module in model.parts.items():
            prefix = model.name if part == "weights" else f"{model.name}/{part}"
            for name, tensor in weights_of(module).items():
                names[id(tensor)].append(f"{prefix}/{name}")
                owners[id(tensor)] = model
    for name, live in objects.items():
        if isinstance(live, Tensor):
            names[id(live)].append(name)

    def item(name: str, live: Any) -> Item:
        if isinstance(live, torch.optim.Optimizer) and "param_groups" in live.state_dict():
            optimizer = Optimizer(name, live, names)
            held = [owners.get(id(p)) for group in live.param_groups for p in group["params"]]
            optimizer.leader = min((m.leader if m else job.rank() for m in held), default=0)
            optimizer.is_replicated = all(model and model.is_replicated for model in held)
            return optimizer
        if isinstance(live, Resumable):
            return Loader(name, live)
        if isinstance(live, DataLoader) and not _is_stateful(live):
            raise ArgumentError(
                f"{name} is a plain DataLoader, which does not know its position.\n"
                "Use the loader that to_static returns, or mw.shard_dataloader(loader), "
                "which also works in one process."
            )
        if isinstance(live, torch.Generator):
            return Generator(name, live)
        return Stateful(name, live) if _is_stateful(live) else Value(name, live)

    return [models.get(name) or item(name, live) for name, live in objects.items()]


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _flattened(name: str, item: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A list or dict that holds models, optimizers and the like gives an entry for each part."""
    if _parts(item) and _holds_objects(item, depth):
        for key, part in _parts(item):
            yield from _flattened(f"{name}/{key}", part, depth + 1)
    else:
        yield name, item


def _parts(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping) and not _is_stateful(item):
        return list(item.items())
    return list(enumerate(item)) if isinstance(item, list | tuple) else []


def _holds_objects(item: Any, depth: int) -> bool:
    if depth > values.DEPTH_LIMIT:
        raise ArgumentError(
            f"The state holds itself, or is nested more than {values.DEPTH_LIMIT} deep.\n"
            "Flatten it."
        )
    if isinstance(item, Resumable | DataLoader | torch.Generator) or _is_stateful(item):
        return True
    return any(_holds_objects(part, depth + 1) for _, part in _parts(item))


def process_state() -> dict[str, Any]:
    on_gpu = job.device().type == "cuda"
    return {
        "random": RandomState.read().plain(),
        "device_random": torch.cuda.get_rng_state().numpy().tobytes() if on_gpu else None,
        "kernels": products.choices() if job.rank() == 0 else None,
    }


class Process(NamedTuple):
    random: RandomState
    device_random: bytes | None
    kernels: Any

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Process:
        return cls(
            RandomState.from_plain(saved["random"]), saved["device_random"], saved["kernels"]
        )


def restore_process(first: Process, own: Process | None) -> None:
    """From rank 0's state and this rank's. All ranks call it.

    A rank that the saved job lacked follows rank 0 in those streams that were seeded alike.
    """
    live = RandomState.read()
    leader = job.current().transport.broadcast(live.digests(), "compare random streams")
    saved = (own or first).random
    (saved if own else saved.where(map(operator.eq, leader, live.digests()), live)).install()
    if own and own.device_random and job.device().type == "cuda":
        stream = bytearray(own.device_random)
        torch.cuda.set_rng_state(torch.frombuffer(stream, dtype=torch.uint8))
    products.adopt(first.kernels)
