"""Saving: every rank writes one file, and rank 0 commits them all."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from meshwright.checkpoint import background, files, folder, values
from meshwright.checkpoint.agreement import SHARED_FOLDER, listing, meet, on_all
from meshwright.checkpoint.files import Kind, Piece, Stored
from meshwright.checkpoint.manifest import Entry, File, Manifest
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.shares import Collection, Part
from meshwright.checkpoint.state import items_of, process_state
from meshwright.comm import job
from meshwright.comm.transport import Transport
from meshwright.errors import ArgumentError, CheckpointError, StorageError


class _Snapshot(NamedTuple):
    """One rank's share of a checkpoint."""

    kinds: dict[str, str]
    trees: dict[str, Any]
    process: Any
    parts: dict[str, Part]


class _Report(NamedTuple):
    """What rank 0 needs from each rank for the manifest."""

    trees: dict[str, Any]
    process: Any
    files: dict[str, File]
    tensors: dict[str, Stored]


def save(
    path: str | os.PathLike[str], state: Mapping[str, Any], wait: bool = True
) -> Future[None] | None:
    """Write a checkpoint into the folder `path`. Every rank calls it.

    `state` maps names to models, optimizers, schedulers, loaders, tensors and plain values.
    Whenever the job dies, the folder holds the earlier checkpoint or this one, whole. With
    `wait=False` the state is copied in memory, and the result is a future of the writing.

    >>> import tempfile, meshwright as mw
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save(path, {"model": torch.nn.Linear(2, 1), "step": 7})
    ...     mw.load(path, {"model": torch.nn.Linear(2, 1)})
    {'step': 7}
    """
    transport = job.current().transport
    with transport.together():
        meet("mw.save", None)
        target = on_all(transport, "save", lambda: folder.absolute(path))
        background.wait(leaving=0 if wait else background.QUEUED - 1)
        snapshot, future = _take(state, wait), None
        if wait:
            _store(target, snapshot, transport)
        else:
            future = background.submit(functools.partial(_store, target, snapshot))
        background.raise_forgotten(transport)
    return future


def _take(state: Mapping[str, Any], wait: bool) -> _Snapshot:
    transport = job.current().transport

    def collect() -> tuple[dict[str, str], Collection, dict[str, int]]:
        items = items_of(state)
        collection = Collection(items)
        return {item.name: item.kind for item in items}, collection, collection.marks()

    kinds, collection, marks = on_all(transport, "read the state", collect)
    told = transport.gather_objects((kinds, bool(wait)), "compare states")
    for rank, other in enumerate(told):
        if other != told[0]:
            raise ArgumentError(
                f"Rank 0 saves {listing(told[0][0].items())} with wait={told[0][1]}, but rank "
                f"{rank} saves {listing(other[0].items())} with wait={other[1]}.\n"
                "Pass the same on all ranks."
            )
    parts = collection.own_parts(marks)
    if not wait:
        for key, part in parts.items():
            copy = part.data.to("cpu", memory_format=torch.contiguous_format, copy=True)
            parts[key] = part._replace(data=copy)
    process = values.encode(process_state(), "process", lambda path, _: path)
    transport.barrier("copy the state")
    return _Snapshot(kinds, collection.trees, process, parts)


def _store(path: Path, snapshot: _Snapshot, transport: Transport) -> None:
    leads = transport.rank == 0
    with contextlib.ExitStack() as stack:

        def begin() -> str:
            if not leads:
                return ""
            folder.create(path)
            stack.enter_context(folder.locked(path, to_write=True))
            stack.callback(folder.tidy, path)
            return folder.begin(path)

        name = transport.gather_objects(on_all(transport, "begin to save", begin), "save")[0]
        report = on_all(transport, "write", lambda: _write(path, name, snapshot, transport.rank))
        reports = [report]
        for peer in transport.peers if leads else [0]:
            pair = sorted([transport.rank, peer])
            reports.append(transport.gather_objects(None if leads else report, "report", pair)[1])  # type: ignore[arg-type]

        def commit() -> None:
            if leads:
                contents = _manifest(snapshot.kinds, reports)
                try:
                    contents.check_files(path)
                except CheckpointError as error:
                    raise StorageError(f"{error}\n{SHARED_FOLDER}") from None
                folder.commit(path, name, contents)

        on_all(transport, "commit", commit)


def _write(path: Path, name: str, snapshot: _Snapshot, rank: int) -> _Report:
    if not (path / name).is_dir():
        raise StorageError(
            f"Rank {rank} does not see the folder {name} that rank 0 made in {path}.\n"
            f"{SHARED_FOLDER}"
        )
    parts, file_name = snapshot.parts, f"{name}/rank-{rank:05}.safetensors"
    tensors = {key: part.tensor._replace(pieces=[]) for key, part in parts.items()}
    kinds = {key: Kind.of(part.data) for key, part in parts.items() if part.region is not None}
    if not kinds:
        return _Report(snapshot.trees, snapshot.process, {}, tensors)
    header, offsets = files.header(kinds)
    size = sum(kind.nbytes for kind in kinds.values())
    meter = Meter(f"saving rank 0's share of {path}", size)
    with files.creating(path / file_name) as file:
        file.write(header)
        for key, offset in offsets.items():
            checksums = files.append(file, parts[key].data, meter)
            tensors[key].pieces.append(Piece(file_name, offset, parts[key].region or (), checksums))
    files.sync_folder(path / name)
    written = {file_name: File(len(header) + size, len(header), files.checksum(header))}
    return _Report(snapshot.trees, snapshot.process, written, tensors)


def _manifest(kinds: Mapping[str, str], reports: Sequence[_Report]) -> Manifest:
    tensors: dict[str, Stored] = {}
    for report in reports:
        for key, stored in report.tensors.items():
            tensors.setdefault(key, stored._replace(pieces=[])).pieces.extend(stored.pieces)
    return Manifest(
        ranks=len(reports),
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        entries={n: _entry(kind, [r.trees[n] for r in reports]) for n, kind in kinds.items()},
        process=_entry("process", [report.process for report in reports]),
        files={name: file for report in reports for name, file in report.files.items()},
        tensors=tensors,
    )


def _entry(kind: str, trees: Sequence[Any]) -> Entry:
    places: dict[str, int] = {}
    of_rank = [places.setdefault(json.dumps(tree), len(places)) for tree in trees]
    return Entry(kind, list(map(json.loads, places)), of_rank if len(places) > 1 else [])
