"""A rank's way through a loader, which a checkpoint can keep."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from meshwright import randomness
from meshwright.comm import job
from meshwright.data.attributes import Attributes
from meshwright.data.epochs import Epoch, Epochs
from meshwright.data.shares import Delivery, Order, reader_of
from meshwright.errors import CheckpointError
from meshwright.layout.layout import share
from meshwright.randomness import RandomState


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


class Course:
    """Reads a stream: any iterable of batches. A resumed one is read again up to its position."""

    def __init__(self, loader: Any, private: RandomState | None = None, draws: bool = True) -> None:
        self.loader, self.draws = loader, draws
        self.epochs = Epochs(*self._source(), private)

    def _source(self) -> tuple[Iterable[Any], list[Any]]:
        names = "dataset", "sampler", "collate_fn"
        return self.loader, [self.loader, *(getattr(self.loader, name, None) for name in names)]

    def read(self) -> Iterator[Any]:
        """The batches of one epoch."""
        epoch = self.epochs.begin()

        def following() -> list[Any]:
            found = self.epochs.hand_out(epoch) if self.draws else []
            self._note(epoch, epoch.handed, is_over=not found)
            return found

        return Unpacking(following)

    def _note(self, epoch: Epoch, taken: int, is_over: bool) -> None:
        self.epochs.current, epoch.is_over = epoch, is_over
        epoch.take(taken)

    def _sizes(self) -> dict[str, Any]:
        dataset = getattr(self.loader, "dataset", self.loader)
        return {
            "reads": "indices" if isinstance(self, IndexedCourse) else "a stream",
            "batch_size": getattr(self.loader, "batch_size", None),
            "length": len(dataset) if is_indexed(self.loader) and isinstance(dataset, Sized) else 0,
        }

    def position(self) -> dict[str, Any]:
        first = {"sizes": self._sizes(), **self.epochs.state()} if job.rank() == 0 else {}
        return first | {"own": self._own_state()}

    def resume(self, first: dict[str, Any], own: dict[str, Any]) -> None:
        if not self.draws and not isinstance(self, IndexedCourse):
            return  # this rank is sent whole batches, and has no position
        if first["epoch"] and first["epoch"]["taken"] and first["sizes"] != self._sizes():
            raise CheckpointError(
                f"The loader was saved within an epoch as {first['sizes']}, but is now "
                f"{self._sizes()}.\nKeep those, or leave the loader out of the state."
            )
        if first["sizes"] != self._sizes():
            first = first | {"epoch": None, "attributes": first["attributes"] or []}
        self.epochs.resume(first, self.draws)
        self._set_own_state(own["own"])

    def _own_state(self) -> Any:
        """What differs among the ranks."""

    def _set_own_state(self, saved: Any) -> None:
        """The inverse of `_own_state`."""


class IndexedCourse(Course):
    """Reads one of `parts` of each batch of indices. Resuming reads no sample twice.

    If `told`, rank 0 draws the indices for all. Otherwise a batch with an empty part is skipped.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        part: int,
        parts: int,
        private: RandomState | None = None,
        told: bool = False,
    ) -> None:
        super().__init__(loader, private, draws=not told or part == 0)
        self._part, self._parts, self._told = part, parts, told
        self._seeder, self._orders = torch.Generator(), _Orders()
        self._reader = reader_of(loader, self._orders, self._seeder)
        self._augmenters = Attributes([loader.dataset, loader.collate_fn], generators_only=True)
        self._seed: bytes | None = None  # the state from which the workers were seeded
        self._workers: dict[int, Any] = {}  # their random streams, after the batches taken

    def _source(self) -> tuple[Iterable[Any], list[Any]]:
        batches = self.loader.batch_sampler
        inner = getattr(batches, "sampler", None)
        return batches, [self.loader, batches, inner]

    def read(self) -> Iterator[Any]:
        goes_on = self.epochs.goes_on
        if self._seed is None or not (goes_on or self.loader.persistent_workers):
            self._seed_workers()
        epoch = self.epochs.begin()
        self._seeder.set_state(torch.frombuffer(bytearray(self._seed or b""), dtype=torch.uint8))
        # Workers that a cycle kept would be stopped by the collector, which waits 5 s for each.
        course = weakref.proxy(self)
        self._orders.start = lambda: IndexedCourse._order(course, epoch, dict(course._workers))
        deliveries: Iterator[Delivery] = iter(self._reader)

        def following() -> list[Any]:
            while (delivery := next(deliveries, None)) is not None:
                if delivery.number is not None:
                    self._workers.update(delivery.streams)
                    self._note(epoch, delivery.number + 1, is_over=False)
                    return [delivery.batch]
            self._note(epoch, epoch.taken, is_over=True)
            return []

        return Unpacking(following)

    def _seed_workers(self) -> None:
        """Use up the random number that a DataLoader does, and keep what it came from."""
        with self.epochs.drawing():
            generator = self.loader.generator or torch.default_generator
            self._seed, self._workers = generator.get_state().numpy().tobytes(), {}
            randomness.draw_seed(generator)

    def _order(self, epoch: Epoch, streams: dict[int, Any]) -> Iterator[Order]:
        workers = self.loader.num_workers
        # Workers take turns. Each gets its stream back, and then the batches that were due to it.
        for turn in range(workers * bool(streams) + epoch.taken % workers if workers else 0):
            yield Order(None, [], None, streams.get(turn))
        while True:
            number, found = epoch.handed, self.epochs.hand_out(epoch) if self.draws else []
            found = [list(indices) for indices in found]
            if self._told:
                number, found = job.current().transport.broadcast((number, found), "next indices")
            if not found:
                return
            start, length = share(len(found[0]), self._parts, self._part)
            # Ranks that were seeded alike would give their samples the same random augmentation.
            seed = randomness.derive_seed(torch.initial_seed(), epoch.number, number, self._part)
            if length or self._told or self._parts == 1:
                yield Order(number, found[0][start : start + length], seed if self._part else None)

    def _own_state(self) -> Any:
        streams = [*map(list, self._workers.items())]
        return {"seed": self._seed, "workers": streams, "generators": self._augmenters.read()}

    def _set_own_state(self, saved: Any) -> None:
        if saved is not None:
            self._seed, self._workers = saved["seed"], dict(saved["workers"])
            self._augmenters.write(saved["generators"])


def has_plain_batches(loader: Any) -> bool:
    """Whether each batch is the collated samples of a list of indices."""
    is_usual = type(loader).__iter__ is DataLoader.__iter__ if is_indexed(loader) else False
    return is_usual and loader.batch_sampler is not None


class _Orders:
    start: Callable[[], Iterator[Order]]

    def __iter__(self) -> Iterator[Order]:
        return self.start()


class Unpacking:
    """Iterates a function that gives a list of the next item, or an empty one at the end.

    It is no generator, because a `DataLoader` goes on after a sample that fails.
    """

    def __init__(self, following: Callable[[], list[Any]]) -> None:
        self._following = following

    def __iter__(self) -> Unpacking:
        return self

    def __next__(self) -> Any:
        for item in self._following():
            return item
        raise StopIteration


class Resumable:
    """A loader whose position a checkpoint keeps. Other attributes are those of `loader`."""

    loader: Iterable[Any]
    _course: Course
    _resumes = 0

    def _open(self) -> Iterator[Any]:
        return self._course.read()

    def __iter__(self) -> Iterator[Any]:
        """An iterator from before a `load` goes on from the loaded position too."""
        opened: dict[int, Iterator[Any]] = {}

        def following() -> list[Any]:
            if self._resumes not in opened:
                opened.clear()
                opened[self._resumes] = self._open()
            for batch in opened[self._resumes]:
                return [batch]
            return []

        return Unpacking(following)

    def position(self) -> dict[str, Any]:
        return self._course.position()

    def resume(self, first: dict[str, Any], own: dict[str, Any]) -> Callable[[], None]:
        """Go to the position that rank 0 and this rank saved. Returns how to go back."""
        course = self._course
        before = [(owner, dict(vars(owner))) for owner in (self, course, course.epochs)]
        attributes = course.epochs.attributes.read()

        def undo() -> None:
            course.epochs.attributes.write(attributes)
            for owner, fields in before:
                vars(owner).clear()
                vars(owner).update(fields)

        try:
            course.resume(first, own)
        except Exception:
            undo()
            raise
        self._resumes += 1
        return undo

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)
