"""What each rank does and when, as a trace in the JSON format that Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from meshwright.comm import job
from meshwright.comm.transfer import Transfer
from meshwright.runtime.handling import Passage
from meshwright.schedule.actions import Action

_NOTHING = contextlib.nullcontext()
_open: list[list[tuple[Action | str, str, int, int]]] = []


def _now() -> int:
    if job.device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter_ns()


def span(what: Action | str, category: str = "step") -> contextlib.AbstractContextManager[None]:
    return _span(what, category) if _open else _NOTHING


@contextlib.contextmanager
def _span(what: Action | str, category: str) -> Iterator[None]:
    start = _now()
    yield
    _open[-1].append((what, category, start, _now()))


def watching(namespaces: Sequence[dict[str, Any]]) -> contextlib.AbstractContextManager[None]:
    """Time the collectives that generated functions call by these globals."""
    return _watching(namespaces) if _open else _NOTHING


@contextlib.contextmanager
def _watching(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    originals = [dict(names) for names in namespaces]
    for names in namespaces:
        for name, item in names.items():
            if isinstance(getattr(item, "__self__", item), Transfer | Passage):
                names[name] = _timed(name.rstrip("_0123456789"), item)
    try:
        yield
    finally:
        for names, original in zip(namespaces, originals, strict=True):
            names.update(original)


def _timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        with span(name, "communication"):
            result = function(*args)
        return _timed(name.replace("start", "finish"), result) if callable(result) else result

    return timed


@contextlib.contextmanager
def recording(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hosts have clocks of their own, so all count from one barrier."""
    transport = job.current().transport
    transport.barrier("begin a timeline")
    origin = _now()
    _open.append([])
    try:
        yield
    finally:
        spans = _open.pop()
    own = [_event(*each, origin) for each in spans]
    own.append({"ph": "M", "name": "process_name", "args": {"name": f"rank {transport.rank}"}})
    with transport.together():
        ranks = enumerate(transport.gather_objects(own, "end a timeline"))
        events = [
            event | {"pid": rank + 1, "tid": rank + 1} for rank, each in ranks for event in each
        ]
        if transport.rank == 0:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        transport.barrier("write a timeline")


def _event(what: Action | str, category: str, start: int, end: int, origin: int) -> dict[str, Any]:
    event: dict[str, Any] = {
        "ph": "X",
        "name": what,
        "cat": category,
        "ts": (start - origin) / 1e3,
        "dur": (end - start) / 1e3,
    }
    if isinstance(what, Action):
        event["name"] = f"{what.kind} {what.micro_batch}"
        event["cat"] = "compute" if what.link is None else "communication"
        event["args"] = {"stage": what.stage, "micro_batch": what.micro_batch}
    return event
