"""The three global random streams that a script may draw on: PyTorch's, Python's and NumPy's."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash


class RandomState(NamedTuple):
    """A picklable copy of the global streams. Equal streams compare equal."""

    pytorch: bytes
    python: Any
    numpy: tuple[Any, ...]

    @classmethod
    def read(cls) -> RandomState:
        name, keys, *rest = np.random.get_state()
        numpy = (name, np.asarray(keys).tobytes(), *rest)
        return cls(torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy)

    def plain(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        version, words, gauss = self.python
        python = [version, np.array(words, dtype="<u4").tobytes(), gauss]
        return {"pytorch": self.pytorch, "python": python, "numpy": list(self.numpy)}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> RandomState:
        version, words, gauss = saved["python"]
        python = version, tuple(np.frombuffer(words, dtype="<u4").tolist()), gauss
        return cls(saved["pytorch"], python, tuple(saved["numpy"]))

    def digests(self) -> list[int]:
        return [xxhash.xxh3_64_intdigest(pickle.dumps(stream)) for stream in self]

    def where(self, conditions: Iterable[bool], other: RandomState) -> RandomState:
        """Each stream from this state if its condition holds, and else from `other`."""
        streams = zip(self, other, conditions, strict=True)
        return RandomState._make(own if holds else theirs for own, theirs, holds in streams)

    def install(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self.pytorch), dtype=torch.uint8))
        random.setstate(self.python)
        name, keys, position, has_gauss, gauss = self.numpy
        np.random.set_state(
            (name, np.frombuffer(keys, dtype=np.uint32), position, has_gauss, gauss)
        )


@contextmanager
def preserved(seed: int | None = None) -> Iterator[None]:
    """Leave the streams as they were. With a seed, the block draws from that seed."""
    before = RandomState.read()
    try:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
        yield
    finally:
        before.install()


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The next number of a stream, by default of PyTorch's CPU one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def seeded(
    seed: tuple[int, ...], device: torch.device, function: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    """Run a random operator on a stream of its own. Many operators take no generator."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(derive_seed(*seed))
    try:
        return function(*args, **kw)
    finally:
        generator.set_state(before)
