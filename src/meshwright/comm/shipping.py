"""Pickling functions for other processes, so that tracebacks there still show their source."""

from __future__ import annotations

import io
import linecache
import marshal
import os
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the names of files, and a notebook's cell is in no file."""

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, CodeType):
            return super().reducer_override(item)
        lines = [] if os.path.exists(item.co_filename) else linecache.getlines(item.co_filename)
        return _load_code, (marshal.dumps(item), lines)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def dumps(item: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(item)
    return buffer.getvalue()
