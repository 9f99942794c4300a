"""Finding weights in the Hugging Face layout, and reading which tensors they hold."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from meshwright.checkpoint import files, folder, manifest, regions
from meshwright.checkpoint.agreement import listing
from meshwright.checkpoint.files import Piece, Stored, damaged
from meshwright.errors import CheckpointError, MissingFileError
from meshwright.randomness import derive_seed

MODEL, ADAPTER = "model", "adapter_model"  # the stems of the files' names
SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
CONFIG = "config.json"

_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_DTYPES = {code: dtype for dtype, code in files.CODES.items()}
_SAMPLED_BYTES = 256


class Weights(NamedTuple):
    folder: Path
    model: dict[str, Stored]
    adapter: dict[str, Stored]
    architectures: list[str]  # the classes that the folder says it was saved from

    def identity(self) -> int:
        """Equal for copies of the same weights, which hosts may keep in different places."""
        found = []
        for name, stored in sorted([*self.model.items(), *self.adapter.items()]):
            found.append(f"{name} {stored.dtype} {stored.shape}")
            for piece in stored.pieces:
                path = self.folder / piece.file
                with files.naming(path, "read"), open(path, "rb") as file:
                    file.seek(piece.offset)
                    found.append(files.checksum(file.read(min(stored.nbytes, _SAMPLED_BYTES))))
        return derive_seed(found)


def find(name_or_path: str | os.PathLike[str]) -> Weights:
    """From a folder, a safetensors file, an index of such files, or a name on the hub."""
    path = folder.absolute(name_or_path)
    is_name = isinstance(name_or_path, str) and not name_or_path.endswith((SUFFIX, INDEX_SUFFIX))
    if is_name and not os.path.exists(path) and re.fullmatch(_HUB_NAME, str(name_or_path)):
        path = _download(str(name_or_path))
    with files.naming(path, "read"):
        if path.is_file():
            read = _indexed if path.name.endswith(INDEX_SUFFIX) else _tensors_in
            return Weights(path.parent, read(path), {}, [])
        present = os.listdir(path)
    model, adapter = (_read_set(path, stem, present) for stem in (MODEL, ADAPTER))
    if not model and not adapter:
        advice = "Name the safetensors file itself. Pickled weights, such as .bin, are never read."
        if manifest.NAME in present:
            advice = "This is a checkpoint: use mw.load, or `meshwright checkpoint export` first."
        raise MissingFileError(
            f"{path} has no tensors in {MODEL}{SUFFIX} or {MODEL}{INDEX_SUFFIX}. "
            f"It holds {listing(sorted(present))}.\n{advice}"
        )
    config = manifest.read_json(path / CONFIG) if CONFIG in present else None
    named = config.get("architectures") if isinstance(config, dict) else None
    return Weights(path, model, adapter, named if isinstance(named, list) else [])


def _read_set(path: Path, stem: str, present: list[str]) -> dict[str, Stored]:
    if stem + SUFFIX in present:  # `from_pretrained` prefers it to an index too
        return _tensors_in(path / (stem + SUFFIX))
    return _indexed(path / (stem + INDEX_SUFFIX)) if stem + INDEX_SUFFIX in present else {}


def read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    index = manifest.read_json(path)
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict):
        raise damaged(path, "it has no weight_map")
    for name in homes.values():
        if not isinstance(name, str) or not re.fullmatch(rf"[^/\\\0]+\{SUFFIX}", name):
            raise damaged(path, f"it points to {name!r}, which is no safetensors file beside it")
    return homes


def _indexed(path: Path) -> dict[str, Stored]:
    homes = read_index(path)
    held = {name: _tensors_in(path.parent / name) for name in dict.fromkeys(homes.values())}
    for key, name in homes.items():
        if key not in held[name]:
            raise damaged(path.parent / name, f"it lacks {key}, which {path.name} puts there")
    return {key: held[name][key] for key, name in homes.items()}


def _tensors_in(path: Path) -> dict[str, Stored]:
    with files.naming(path, "read"), open(path, "rb") as file:
        try:
            safe_open(path, "numpy")  # it checks the header against the file, and limits its size
        except SafetensorError as error:
            raise damaged(path, f"it is no whole safetensors file ({error})") from None
        table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    table.pop("__metadata__", None)
    found = {}
    for key, record in table.items():
        if record["dtype"] not in _DTYPES:
            raise CheckpointError(
                f"{key} in {path} has the dtype {record['dtype']}, which cannot be read.\n"
                "Use weights that are not quantized."
            )
        shape = tuple(record["shape"])
        piece = Piece(path.name, start + record["data_offsets"][0], regions.everything(shape))
        found[key] = Stored(_DTYPES[record["dtype"]], shape, [piece] if all(shape) else [])
    return found


def _download(name: str) -> Path:
    """The hub's cache has locks, so the ranks of one host fetch each file once between them."""
    try:
        download = importlib.import_module("huggingface_hub").snapshot_download
        first = [MODEL + SUFFIX, MODEL + INDEX_SUFFIX, ADAPTER + SUFFIX, CONFIG]
        path = Path(download(name, allow_patterns=first))
        if not (path / first[0]).exists() and (path / first[1]).exists():
            shards = sorted(set(read_index(path / first[1]).values()))
            download(name, revision=path.name, allow_patterns=shards)
    except CheckpointError:
        raise
    except Exception as error:
        raise MissingFileError(
            f"{name} is no folder here, and cannot be fetched from the Hugging Face hub: "
            f"{type(error).__name__}: {error}\n"
            "Check the name and the network; the hub needs the package huggingface_hub."
        ) from error
    return path
