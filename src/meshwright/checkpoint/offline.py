"""What can be done with a checkpoint without a job or a model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from meshwright.checkpoint import conversions, exporting, files, folder, manifest, regions, values
from meshwright.checkpoint.agreement import listing
from meshwright.checkpoint.description import Description
from meshwright.checkpoint.files import Kind, Stored
from meshwright.checkpoint.loading import interpreting
from meshwright.checkpoint.manifest import Manifest
from meshwright.checkpoint.weights import CONFIG
from meshwright.errors import CheckpointError


@contextlib.contextmanager
def opened(source: Path) -> Iterator[Manifest]:
    """A job that saves there waits until the block ends."""
    with folder.locked(source, to_write=False), interpreting(source, "an entry"):
        yield manifest.read(source)


def tensors_of(contents: Manifest, tree: Any) -> dict[str, Stored]:
    return {key: contents.tensors[key] for key in values.keys_in(tree).values()}


def verify(source: Path) -> Manifest:
    """Compare every byte with its checksum."""
    with opened(source) as contents:
        contents.check_files(source)
        for entry in contents.entries.values():
            tensors_of(contents, entry.states)
        everything = contents.tensors.items()
        files.verify(source, [(key, s, regions.everything(s.shape)) for key, s in everything])
    return contents


def export(source: Path, target: Path, name: str | None, limit: int) -> str:
    """Export the model called `name`, or the only one. Returns its name."""
    with contextlib.ExitStack() as stack:
        # The export locks its own folder.
        if source.resolve() != target.resolve():
            stack.enter_context(folder.locked(source, to_write=False))
        stack.enter_context(interpreting(source, "the model"))
        contents = manifest.read(source)
        contents.check_files(source)
        name = _model_named(contents, name, source)
        tree = contents.entries[name].state()
        description = _description(tree["export"], source)
        keys = {n: key for n, leaf in tree["weights"].items() if (key := values.key_of(leaf))}
        kinds = {n: Kind(*contents.tensors[key][:2]) for n, key in keys.items()}

        def fetch(own: str) -> Tensor:
            stored = contents.tensors[keys[own]]
            files.verify(source, [(keys[own], stored, regions.everything(stored.shape))])
            return files.read_whole(source, stored)

        base = conversions.skeleton(description["texts"].get(CONFIG))
        exporting.write(target, exporting.Origin(description, kinds, fetch, base), limit)
    return name


def _model_named(contents: Manifest, name: str | None, source: Path) -> str:
    models = [each for each, entry in contents.entries.items() if entry.kind == "model"]
    if name in models or (name is None and len(models) == 1):
        return name or models[0]
    raise CheckpointError(
        f"The models in {source} are: {listing(models)}.\nName one of them with --model."
    )


def _description(saved: Any, source: Path) -> Description:
    if isinstance(saved, str):
        raise CheckpointError(f"The model in {source} cannot be exported. {saved}")
    for name in saved["texts"]:
        if not re.fullmatch(r"(\w+_)?config\.json", name):
            raise files.damaged(source / manifest.NAME, f"it would write the file {name!r}")
    return Description(texts=saved["texts"], names=saved["names"])
