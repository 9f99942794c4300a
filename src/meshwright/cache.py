"""Measurements of this machine, kept on disk so that later runs decide alike and start sooner."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import torch
import xxhash


def _path(name: str) -> Path:
    folder = os.environ.get("MESHWRIGHT_CACHE") or platformdirs.user_cache_dir("meshwright")
    # A home folder is often shared by unlike machines.
    machine = (platform.node(), torch.backends.cpu.get_cpu_capability(), os.cpu_count())
    setting = (*machine, str(torch.__version__), torch.get_num_threads())
    return Path(folder, f"{name}-{xxhash.xxh3_64_hexdigest(repr(setting).encode())}.json")


def read(name: str) -> dict[str, Any]:
    """The stored entries. A missing or damaged file has none, and is measured again."""
    try:
        return dict(json.loads(_path(name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write(name: str, entries: dict[str, Any]) -> None:
    """Store entries atomically. A folder that cannot be written only costs time."""
    path = _path(name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(entries, file)
        os.replace(file.name, path)
