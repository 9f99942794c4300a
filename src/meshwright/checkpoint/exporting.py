"""Writing whole tensors in the Hugging Face layout, one at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.checkpoint import adapters, conversions, files, folder, weights
from meshwright.checkpoint.agreement import listing, meet, notify, on_all
from meshwright.checkpoint.conversions import Conversion
from meshwright.checkpoint.description import Description, describe
from meshwright.checkpoint.files import Kind
from meshwright.checkpoint.models import unwrap, weights_of
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.shares import require_data
from meshwright.checkpoint.weights import ADAPTER, INDEX_SUFFIX, MODEL, SUFFIX
from meshwright.comm import job
from meshwright.errors import ArgumentError, CheckpointError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.machine import units
from meshwright.tensor.dist_tensor import local_in, local_of, stored_layout

FILE_SIZE = "5GB"
_ASIDE = ".meshwright-export"


class Origin(NamedTuple):
    """A model to export: a live one, or one in a checkpoint."""

    description: Description
    kinds: Mapping[str, Kind]
    fetch: Callable[[str], Tensor]
    base: Any  # the module, or one like it, for the rules of `transformers`


def export(path: str | os.PathLike[str], model: Any, max_file_size: int | str = FILE_SIZE) -> None:
    """Write a model's whole tensors into the folder `path`, as `from_pretrained` reads them.

    Every rank calls it. Rank 0 writes, and holds one tensor at a time. A model that is larger
    than `max_file_size` gets several files and an index.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as path:
    ...     export(path, torch.nn.Linear(2, 1))
    ...     os.listdir(path)
    ['model.safetensors']
    """
    transport = job.current().transport

    def check() -> tuple[Path, int, dict[str, Tensor], Description]:
        module = unwrap(model)
        state = weights_of(module)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            require_data(name, tensor)
        if others := [name for name in state if name not in tensors]:
            notify(f"The export leaves out {listing(others)}, since it can hold only tensors.")
        return folder.absolute(path), file_limit(max_file_size), tensors, describe(module, state)

    def fetch(name: str) -> Tensor:
        layout = stored_layout(tensors[name])
        if layout is None:
            return local_of(tensors[name])
        transport.gather_objects((name, layout), "export a tensor")
        return _on_first_rank(tensors[name])

    with transport.together():
        meet("mw.export", None)
        target, limit, tensors, description = on_all(transport, "export", check)
        if transport.rank == 0:
            kinds = {name: Kind.of(tensor) for name, tensor in tensors.items()}
            write(target, Origin(description, kinds, fetch, adapters.base_of(unwrap(model))), limit)
        while wanted := transport.gather_objects(None, "export a tensor")[0]:
            # Ranks may each hold a copy on a sub-mesh of their own, as `mesh["tp"]` gives them.
            if stored_layout(tensors[wanted[0]]) is wanted[1]:
                _on_first_rank(tensors[wanted[0]])


def _on_first_rank(tensor: Tensor) -> Tensor:
    return local_in(tensor, Layout(ProcessMesh([0]), tensor.shape))


def file_limit(size: object) -> int:
    limit = units.parse_bytes(size) if isinstance(size, str) else size
    if not isinstance(limit, int | float) or not 1 <= limit < math.inf:
        raise ArgumentError(
            f"The size of a file is {size!r}.\nGive bytes, or a text such as '5GB'."
        )
    return int(limit)


def write(target: Path, origin: Origin, limit: int) -> None:
    """All is written aside first. Then one change of a name replaces the earlier weights."""
    names, aside = origin.description["names"], target / _ASIDE
    if ADAPTER not in names and os.path.exists(target / adapters.CONFIG):
        raise CheckpointError(
            f"{target} holds {adapters.CONFIG}, and from_pretrained would add that adapter to this "
            "model.\nRemove the adapter, or export into another folder."
        )
    folder.create(target)
    with folder.locked(target, to_write=True), contextlib.ExitStack() as stack:
        shutil.rmtree(aside, ignore_errors=True)  # of an export that was killed
        stack.callback(shutil.rmtree, aside, ignore_errors=True)
        folder.create(aside)
        earlier = _indexed_files(target)
        written = []
        for name, text in origin.description["texts"].items():
            written.append(_write_text(aside / name, text))
        if ADAPTER in names:  # `peft` reads no index
            written += _write_set(aside, ADAPTER, origin, None, earlier)
        written += _write_set(aside, MODEL, origin, limit, earlier)
        for name in written:
            files.sync_folder(target)  # a file must be there before the index that names it
            with files.naming(target / name, "write"):
                os.replace(aside / name, target / name)
        files.sync_folder(target)
        for name in MODEL + SUFFIX, MODEL + INDEX_SUFFIX, *earlier:
            if name not in written:
                with files.naming(target / name, "remove"):
                    (target / name).unlink(missing_ok=True)
        files.sync_folder(target)


def _indexed_files(target: Path) -> set[str]:
    """The files of earlier weights, which these replace."""
    try:
        return set(weights.read_index(target / (MODEL + INDEX_SUFFIX)).values())
    except CheckpointError:
        return set()


def _write_text(path: Path, text: str) -> str:
    with files.creating(path) as file:
        file.write(text.encode())
    return path.name


def _write_set(
    aside: Path, stem: str, origin: Origin, limit: int | None, taken: set[str]
) -> list[str]:
    """Returns the names of the files, with the index last."""
    names = origin.description["names"][stem]
    kinds = {name: origin.kinds[own] for name, own in names.items()}
    steps = conversions.to_files(origin.base if stem == MODEL else None, kinds)
    makers = {name: number for number, step in enumerate(steps) for name in step.outputs}
    groups = _divide(steps, limit)
    total = sum(kind.nbytes for group in groups for kind in group.values())
    meter = Meter(f"exporting to {aside.parent}", total)

    @functools.lru_cache(maxsize=1)
    def converted(number: int) -> dict[str, Tensor]:
        step = steps[number]
        assert step.run is not None
        return step.run({name: origin.fetch(names[name]) for name in step.inputs})

    def value(name: str) -> Tensor:
        step = steps[makers[name]]
        return converted(makers[name])[name] if step.run else origin.fetch(names[step.inputs[0]])

    homes = dict(zip(_file_names(stem, len(groups), taken), groups, strict=True))
    for file_name, group in homes.items():
        header, offsets = files.header(group)
        with files.creating(aside / file_name) as file:
            file.write(header)
            for name in offsets:
                files.append(file, value(name), meter)
    if len(homes) == 1:
        return list(homes)
    index = {
        "metadata": {"total_size": total},
        "weight_map": {name: file_name for file_name, group in homes.items() for name in group},
    }
    return [*homes, _write_text(aside / (stem + INDEX_SUFFIX), json.dumps(index, indent=2))]


def _divide(steps: Sequence[Conversion], limit: int | None) -> list[dict[str, Kind]]:
    groups: list[dict[str, Kind]] = [{}]
    filled = 0
    for name, kind in (pair for step in steps for pair in step.outputs.items()):
        if kind.dtype not in files.CODES:
            raise CheckpointError(f"{name} is {kind.dtype}, which safetensors lacks.\nConvert it.")
        if limit and groups[-1] and filled + kind.nbytes > limit:
            groups.append({})
            filled = 0
        groups[-1][name] = kind
        filled += kind.nbytes
    return groups


def _file_names(stem: str, count: int, taken: set[str]) -> list[str]:
    """They avoid the names in the earlier index, which holds until the new one replaces it."""
    if count == 1:
        return [stem + SUFFIX]
    names = [f"{stem}-{number + 1:05}-of-{count:05}{SUFFIX}" for number in range(count)]
    return names if taken.isdisjoint(names) else _file_names(f"{stem}-b", count, taken)
