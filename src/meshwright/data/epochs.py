"""Going through a sampler or a stream in a way that another process can take up.

An iterator cannot be saved. So an epoch notes what it started from and which random numbers it
met, and is resumed by drawing that far again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from meshwright import randomness
from meshwright.data.attributes import Attributes, Changes
from meshwright.errors import CheckpointError
from meshwright.graph.python_state import Snapshot
from meshwright.randomness import RandomState
from meshwright.structure import data_digest, flatten

_STREAMS_KEPT = 32  # a draw depends on the epoch's first random numbers, and on recent ones


class Epoch:
    """One pass. Workers draw ahead, so what was drawn is kept until the user has taken it."""

    def __init__(self, source: Iterable[Any], number: int, start: Changes) -> None:
        self.number, self.start = number, start
        self.drawn = self.handed = self.taken = 0
        self.is_over = False  # the user has seen its end
        self.streams: dict[int, RandomState] = {}  # before each draw that used them
        self._source = source
        self._items: Iterator[Any] | None = None
        self._recent: dict[int, tuple[Any, int]] = {}  # each with its fingerprint
        self.is_drained = False

    def draw(self) -> None:
        if self.is_drained:
            return
        before = RandomState.read()
        self._items = iter(self._source) if self._items is None else self._items
        found = list(itertools.islice(self._items, 1))
        if RandomState.read() != before:
            self.streams[self.drawn] = before
            if len(self.streams) > _STREAMS_KEPT:
                del self.streams[sorted(self.streams)[1]]
        self.is_drained = not found
        for item in found:
            # A batch sampler may fill one list again and again.
            kept = list(item) if type(item) is list else item
            self._recent[self.drawn] = kept, _fingerprint(item)
            self.drawn += 1

    def item(self, number: int) -> list[Any]:
        """A list of that item, or an empty one past the end."""
        return [self._recent[number][0]] if number in self._recent else []

    def take(self, count: int) -> None:
        """The user has now had `count` batches."""
        for number in range(max(self.taken - 1, 0), count - 1):
            self._recent.pop(number, None)
        self.taken = count

    def last_fingerprint(self) -> int | None:
        return self._recent.get(self.taken - 1, (None, None))[1]

    def state(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "taken": self.taken,
            "drawn": self.drawn,
            "is_drained": self.is_drained,
            "streams": [[number, state.plain()] for number, state in self.streams.items()],
            "fingerprint": self.last_fingerprint(),
        }

    def repeat(self, saved: dict[str, Any]) -> None:
        """Draw as far as the saved epoch had."""
        streams, taken = dict(saved["streams"]), saved["taken"]
        with randomness.preserved():
            while self.drawn < saved["drawn"] + saved["is_drained"] and not self.is_drained:
                if self.drawn in streams:
                    RandomState.from_plain(streams[self.drawn]).install()
                self.draw()
                self.take(max(min(self.drawn, taken), self.taken))
        self.handed = self.taken
        if self.taken != taken or self.last_fingerprint() != saved["fingerprint"]:
            raise CheckpointError(
                f"The loader does not give its batch {taken} of epoch {self.number + 1} as it did "
                "before the save, so it cannot go on from there.\nKeep the data, the sampler and "
                "the batch size, and seed what is random; or leave the loader out of the state."
            )


def _fingerprint(item: Any) -> int:
    if type(item) is list and all(isinstance(index, int | np.integer) for index in item):
        return randomness.derive_seed(*map(int, item))
    return data_digest([t for t in flatten(item)[0] if type(t) is Tensor and t.is_cpu]) >> 1


class Epochs:
    """The passes over `source`, whose order depends on the attributes of `owners`.

    With a `private` random state they draw on that, and not on the global one.
    """

    def __init__(
        self, source: Iterable[Any], owners: Sequence[Any], private: RandomState | None
    ) -> None:
        self.private, self.attributes = private, Attributes(owners)
        self._source, self._owners = source, owners
        self.begun = 0
        self.current: Epoch | None = None  # the one that the user last read from
        self.goes_on = False  # the next `begin` continues the current epoch

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        if self.private is None:
            yield
            return
        with randomness.preserved():
            self.private.install()
            yield
            self.private = RandomState.read()

    def begin(self) -> Epoch:
        if self.current is None or not (self.goes_on or isinstance(self._source, Iterator)):
            self.current = Epoch(self._source, self.begun, self.attributes.read())
            self.begun += 1
        self.goes_on = False
        return self.current

    def look(self, epoch: Epoch) -> list[Any]:
        """The next item, in a list that is empty at the end. It stays the next."""
        if epoch.handed == epoch.drawn:
            with self.drawing():
                epoch.draw()
        return epoch.item(epoch.handed)

    def hand_out(self, epoch: Epoch) -> list[Any]:
        found = self.look(epoch)
        epoch.handed += len(found)
        return found

    def state(self) -> dict[str, Any]:
        epoch = None if self.current is None or self.current.is_over else self.current
        return {
            "begun": self.begun if epoch is None else epoch.number + 1,
            "epoch": epoch and epoch.state(),
            "attributes": None if epoch else self.attributes.read(),
            "random": (self.private or RandomState.read()).plain(),
            "is_private": self.private is not None,
        }

    def resume(self, saved: dict[str, Any], draws: bool) -> None:
        """A rank that is told the batches by another keeps count, and `draws` nothing."""
        epoch, begun = self.current, saved["begun"]
        # What has no way back to its start can only go on from where it is.
        is_bound = (
            epoch is not None
            and epoch.number == (begun - 1 if saved["epoch"] else begun)
            and bool(Snapshot(owners=self._owners).iterators)
        )
        if not is_bound:
            start = saved["epoch"]["start"] if saved["epoch"] else saved["attributes"]
            self.attributes.write(start)
            epoch = saved["epoch"] and Epoch(self._source, begun - 1, start)
        if epoch is not None and saved["epoch"]:
            if draws:
                epoch.repeat(saved["epoch"])
            else:
                epoch.taken = saved["epoch"]["taken"]
        elif epoch is not None:
            epoch.handed = epoch.taken
        self.current, self.goes_on = epoch, epoch is not None
        self.begun = begun if epoch is None else epoch.number + 1
        if self.private is not None or saved["is_private"]:
            self.private = RandomState.from_plain(saved["random"])
