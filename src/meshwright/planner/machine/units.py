"""Quantities as people write them, such as `80GiB`, `400Gbit/s`, `989 TFLOP/s` and `5us`."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import NamedTuple

_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*")
_DECIMAL = {prefix: 1000.0**power for power, prefix in enumerate(["", *"kMGTP"])} | {"K": 1e3}
_BINARY = {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTP", 1)}


def _prefixed(prefixes: dict[str, float], units: dict[str, float]) -> dict[str, float]:
    return {p + u: scale * size for p, scale in prefixes.items() for u, size in units.items()}


class Unit(NamedTuple):
    """A kind of quantity, with the size of each of its units in bytes, seconds or operations.

    >>> SIZE.read("1.5 KiB"), RATE.read("400Gbit/s"), RATE.write(5e10)
    (1536.0, 50000000000.0, '50GB/s')
    """

    expected: str
    sizes: dict[str, float]
    usual: str

    def read(self, text: object) -> float:
        """Raises a `ValueError` that says what was expected."""
        found = isinstance(text, str) and _QUANTITY.fullmatch(unicodedata.normalize("NFKC", text))
        if found:
            number, unit = found.groups()
            # Case is free, except where it tells bits from bytes.
            alike = {size for name, size in self.sizes.items() if name.lower() == unit.lower()}
            size = self.sizes.get(unit, alike.pop() if len(alike) == 1 else math.nan)
            if math.isfinite(value := float(number) * size):
                return value
        raise ValueError(self.expected)

    def write(self, value: float) -> str:
        return f"{value / self.sizes[self.usual]:.12g}{self.usual}"


SIZE = Unit(
    "a size with its unit, such as 80GiB or 512MB", _prefixed(_DECIMAL | _BINARY, {"B": 1}), "GiB"
)
RATE = Unit(
    "a bandwidth with its unit, such as 450GB/s in bytes or 400Gbit/s in bits",
    _prefixed(
        _DECIMAL | _BINARY,
        {"B/s": 1, "Bps": 1, "bit/s": 1 / 8, "bits/s": 1 / 8, "b/s": 1 / 8, "bps": 1 / 8},
    ),
    "GB/s",
)
FLOPS = Unit(
    "a rate with its unit, such as 989TFLOP/s",
    _prefixed(_DECIMAL, {"FLOP/s": 1, "FLOPS": 1, "FLOPs/s": 1}),
    "TFLOP/s",
)
TIME = Unit(
    "a time with its unit, such as 5us or 0.2ms",
    {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9},
    "us",
)


def parse_bytes(text: str) -> float | None:
    """The bytes that `text` stands for, or None if it is no size. A plain number counts bytes.

    >>> parse_bytes("1.5 KiB"), parse_bytes("2M"), parse_bytes("7"), parse_bytes("lots")
    (1536.0, 2000000.0, 7.0, None)
    """
    try:
        return SIZE.read(text.strip().upper().removesuffix("B") + "B")
    except ValueError:
        return None
