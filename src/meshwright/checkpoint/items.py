"""What a checkpoint keeps of each kind of object, and how it is put back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from meshwright.checkpoint import values
from meshwright.checkpoint.manifest import Entry
from meshwright.checkpoint.reader import Reader, require_same_keys
from meshwright.comm import job
from meshwright.data.position import Resumable
from meshwright.errors import CheckpointError


class Item(ABC):
    """A named object. Loading has three stages, and only the last cannot be undone."""

    kind: str
    also_reads: tuple[str, ...] = ()
    is_replicated = False  # a wrapper keeps its tensors equal among the ranks

    def __init__(self, name: str, live: Any) -> None:
        self.name, self.live = name, live
        self.leader = job.rank()  # whose saved state this rank takes

    @abstractmethod
    def state(self) -> Any:
        """Values and tensors."""

    @abstractmethod
    def prepare(self, entry: Entry, reader: Reader) -> None:
        """Check that the entry fits, and tell the reader what will be read. Change nothing."""

    def attempt(self) -> Callable[[], object]:
        """Make the changes that the user's code may refuse, and return how to take them back."""
        return lambda: None

    def finish(self, reader: Reader) -> None:  # noqa: B027
        """Make the other changes."""

    def tree(self, entry: Entry, reader: Reader) -> Any:
        return entry.state(self.leader if reader.manifest.ranks == job.world_size() else 0)

    def require_class(self, saved: str, reader: Reader) -> None:
        if saved != type(self.live).__name__:
            raise CheckpointError(
                f"{self.name} is a {type(self.live).__name__}, but a {saved} in {reader.folder}.\n"
                "Use that class, or leave this entry out of the state."
            )


def _tensors_in(item: Any, name: str) -> dict[str, Tensor]:
    """By their places in the encoded value."""
    found: list[Tensor] = []

    def note(_: str, tensor: Tensor) -> str:
        found.append(tensor)
        return str(len(found) - 1)

    keys = values.keys_in(values.encode(item, name, note), name)
    return {place: found[int(key)] for place, key in keys.items()}


class Value(Item):
    """Plain values are returned. Tensors among the given ones are filled."""

    kind, also_reads = "value", ("model",)

    def state(self) -> Any:
        return self.live

    def prepare(self, entry: Entry, reader: Reader) -> None:
        tree = self.tree(entry, reader)
        tree = tree["weights"] if entry.kind == "model" else tree
        targets, keys = _tensors_in(self.live, self.name), values.keys_in(tree, self.name)
        if any("/$sparse/" in place for place in targets):
            raise CheckpointError(
                f"{self.name} is sparse, and cannot be filled.\nPass None, and use the result."
            )
        if targets:
            require_same_keys(self.name, targets, keys, reader.folder)
        for place, target in targets.items():
            reader.will_fill(keys[place], target, place)
        filled = {keys[place]: target for place, target in targets.items()}
        self.is_plain = not (targets and holds_only_tensors(tree))
        self.result = values.decode(tree, filled.__getitem__ if targets else reader.tensor)


def holds_only_tensors(tree: Any) -> bool:
    found = [values.key_of(leaf) for _, leaf in values.leaves(tree)]
    return bool(found) and None not in found


class Stateful(Item):
    """Anything with `state_dict` and `load_state_dict`, such as a scheduler or a `GradScaler`."""

    kind = "object"

    def state(self) -> Any:
        return {"class": type(self.live).__name__, "state": self._read()}

    def _read(self) -> Any:
        state = self.live.state_dict()
        if not isinstance(self.live, LRScheduler):
            return state
        # A scheduler lists all its attributes. Its functions are code, which the script has too.
        return {name: value for name, value in state.items() if not callable(value)}

    def _write(self, state: Any) -> None:
        self.live.load_state_dict(state)

    def prepare(self, entry: Entry, reader: Reader) -> None:
        tree = self.tree(entry, reader)
        self.require_class(tree["class"], reader)
        live = _tensors_in(self._read(), self.name)
        like = {key: live.get(at) for at, key in values.keys_in(tree["state"], self.name).items()}
        self._saved = values.decode(tree["state"], lambda key: reader.like(key, like[key]))

    def attempt(self) -> Callable[[], object]:
        tensors: list[Tensor] = []

        def keep(_: str, tensor: Tensor) -> str:
            tensors.append(tensor.detach().clone())
            return str(len(tensors) - 1)

        before = values.encode(self._read(), self.name, keep)

        def undo() -> None:
            self._write(values.decode(before, lambda key: tensors[int(key)]))

        try:
            self._write(self._saved)
        except Exception as error:
            undo()
            raise CheckpointError(
                f"{self.name} refused its saved state: {type(error).__name__}: {error}\n"
                "Build it as it was when it was saved, or leave this entry out of the state."
            ) from error
        return undo


class Generator(Stateful):
    def _read(self) -> Any:
        return self.live.get_state().numpy().tobytes()

    def _write(self, state: Any) -> None:
        self.live.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Loader(Item):
    """Rank 0 knows the position. Each rank has its own workers' random streams."""

    kind = "loader"
    live: Resumable

    def state(self) -> Any:
        return self.live.position()

    def prepare(self, entry: Entry, reader: Reader) -> None:
        self._saved = reader.value(entry.state(0)), reader.value(self.tree(entry, reader))

    def attempt(self) -> Callable[[], object]:
        return self.live.resume(*self._saved)
