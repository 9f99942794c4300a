"""Loading: all is checked, on all ranks, before anything is changed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.checkpoint import background, files, folder, manifest
from meshwright.checkpoint.agreement import SHARED_FOLDER, listing, meet, notify, on_all
from meshwright.checkpoint.items import Item, Value, holds_only_tensors
from meshwright.checkpoint.models import Model
from meshwright.checkpoint.optimizers import Optimizer
from meshwright.checkpoint.reader import Reader
from meshwright.checkpoint.state import Process, items_of, restore_process
from meshwright.comm import job
from meshwright.errors import ArgumentError, CheckpointError, MeshwrightError, StorageError
from meshwright.randomness import derive_seed


def load(path: str | os.PathLike[str], state: Mapping[str, Any]) -> dict[str, Any]:
    """Fill the objects in `state` from a checkpoint, and return its plain values.

    Every rank calls it. The layouts and the number of ranks need not be the saved ones, and
    `state` may leave out what is not wanted. If it raises, nothing has been changed.

    >>> import tempfile, torch, meshwright as mw
    >>> weight = torch.zeros(2)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     mw.save(path, {"weight": torch.ones(2), "epoch": 3})
    ...     load(path, {"weight": weight}), weight
    ({'epoch': 3}, tensor([1., 1.]))
    """
    own = job.current()
    transport = own.transport
    with transport.together(), contextlib.ExitStack() as stack:
        meet("mw.load", None)
        source, items = on_all(transport, "load", lambda: (folder.absolute(path), items_of(state)))
        background.wait()
        if own.rank == 0:
            stack.enter_context(folder.locked(source, to_write=False))
        reader = _open(source, items)
        plain, processes = on_all(transport, "check", lambda: _prepare(reader, items))
        with contextlib.ExitStack() as undo:
            on_all(transport, "restore", lambda: [undo.callback(i.attempt()) for i in items])
            undo.pop_all()
        for item in items:
            if isinstance(item, Model):
                item.resume_run()
        reader.fill_promised()
        for item in items:
            item.finish(reader)
        restore_process(*processes)
        transport.barrier("end a load")
    return plain


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save into the folder `path` has ever finished. Every rank calls it.

    The folder itself is no sign of that, since a job may have been killed in its first save.

    >>> has_checkpoint("no/such/folder")
    False
    """
    transport = job.current().transport
    with transport.together():
        meet("mw.has_checkpoint", None)
        source = on_all(transport, "look", lambda: folder.absolute(path))
        background.wait()
        return _is_there(source)


def _is_there(source: Path) -> bool:
    transport = job.current().transport
    transport.barrier("look")
    found = on_all(transport, "look", lambda: manifest.exists(source))
    if len(set(seen := transport.gather_objects(found, "find a checkpoint"))) > 1:
        raise StorageError(
            f"Rank {seen.index(True)} sees {source / manifest.NAME}, but rank "
            f"{seen.index(False)} does not.\n{SHARED_FOLDER}"
        )
    return found


def _open(source: Path, items: Sequence[Item]) -> Reader:
    transport = job.current().transport
    _is_there(source)
    leads = transport.rank == 0
    reader = on_all(transport, "read the manifest", lambda: Reader(source))
    identity = derive_seed(reader.manifest.created, list(reader.manifest.files))
    told = transport.gather_objects((identity, [item.name for item in items]), "compare states")
    for rank, (other, names) in enumerate(told):
        if other != told[0][0]:
            raise StorageError(
                f"Rank {rank} and rank 0 see different checkpoints at {source}.\n{SHARED_FOLDER}"
            )
        if names != told[0][1]:
            raise ArgumentError(
                f"Rank 0 loads {listing(told[0][1])}, but rank {rank} loads {listing(names)}.\n"
                "Pass the same on all ranks."
            )
    on_all(transport, "check", lambda: reader.manifest.check_files(source) if leads else None)
    return reader


@contextlib.contextmanager
def interpreting(source: Path, name: str) -> Iterator[None]:
    """A manifest may have the right checksum and still not be what `save` writes."""
    try:
        yield
    except MeshwrightError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise files.damaged(source / manifest.NAME, f"{name} cannot be read ({error!r})") from error


def _prepare(reader: Reader, items: Sequence[Item]) -> tuple[dict[str, Any], tuple[Any, Any]]:
    contents, own = reader.manifest, job.current()
    asked = {item.name for item in items}
    unasked = [
        Value(name, None)
        for name, entry in contents.entries.items()
        if entry.kind == "value" and name not in asked and not holds_only_tensors(entry.state())
    ]
    for item in *items, *unasked:
        entry = contents.entries.get(item.name)
        if entry is None or entry.kind not in (item.kind, *item.also_reads):
            held = listing(f"{name} ({each.kind})" for name, each in contents.entries.items())
            raise CheckpointError(
                f"{reader.folder} has no {item.kind} called {item.name}. It holds {held}.\n"
                "Use the names that were saved, or leave this entry out of the state."
            )
        with interpreting(reader.folder, item.name):
            item.prepare(entry, reader)
        if entry.of_rank and contents.ranks != own.size and item.kind != "loader":
            notify(f"{item.name} differed among the {contents.ranks} ranks; all get rank 0's.")
    _check_schedulers(items)
    reader.verify()
    with interpreting(reader.folder, "the random state"):
        first = Process.of(reader.value(contents.process.state(0)))
        mine = Process.of(reader.value(contents.process.state(own.rank)))
    plain = {i.name: i.result for i in (*items, *unasked) if isinstance(i, Value) and i.is_plain}
    return plain, (first, mine if own.rank < contents.ranks else None)


def _check_schedulers(items: Sequence[Item]) -> None:
    """A scheduler knows the groups by their positions alone."""
    moved = {id(i.live): i for i in items if isinstance(i, Optimizer) and i.has_moved_groups}
    for item in items:
        optimizer = moved.get(id(getattr(item.live, "optimizer", None)))
        if optimizer is not None and item.kind == "object":
            raise CheckpointError(
                f"The groups of {optimizer.name} are not in their saved order, so {item.name} "
                "would give them each other's rates.\nBuild the groups as they were."
            )
