"""Sizes as people write them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


def parse_bytes(text: str) -> float | None:
    """The bytes that `text` stands for, or None if it is no size.

    >>> parse_bytes("1.5 KiB"), parse_bytes("2MB"), parse_bytes("lots")
    (1536.0, 2000000.0, None)
    """
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number, prefix, binary = match.groups()
    return float(number) * float(1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
