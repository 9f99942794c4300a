"""The manifest: what a checkpoint holds, and where. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from meshwright.checkpoint import files, regions
from meshwright.checkpoint.files import Kind, Piece, Stored, damaged
from meshwright.errors import CheckpointError, MissingFileError

FORMAT = 1
NAME = "meshwright-checkpoint.json"
LIMIT_BYTES = 256 << 20
DATA_FOLDER = r"meshwright-[0-9a-f]{16}"
DATA_FILE = r"rank-[0-9]{5,}\.safetensors"


class File(NamedTuple):
    size: int
    header_size: int
    header_checksum: str


class Entry(NamedTuple):
    """What was saved under one name. Equal states of several ranks are kept once."""

    kind: str
    states: list[Any]
    of_rank: list[int]  # each rank's place in `states`; empty if there is one state

    def state(self, rank: int = 0) -> Any:
        return self.states[self.of_rank[rank] if rank < len(self.of_rank) else 0]


@dataclass
class Manifest:
    ranks: int
    created: str
    entries: dict[str, Entry]
    process: Entry  # random streams and kernel choices
    files: dict[str, File]
    tensors: dict[str, Stored]
    format: int = FORMAT

    def encode(self) -> bytes:
        numbers = {name: number for number, name in enumerate(self.files)}
        document = {
            "format": self.format,
            "ranks": self.ranks,
            "created": self.created,
            "files": [{"name": name, **file._asdict()} for name, file in self.files.items()],
            "entries": {name: entry._asdict() for name, entry in self.entries.items()},
            "process": self.process._asdict(),
            "tensors": {
                key: {
                    "dtype": str(stored.dtype).removeprefix("torch."),
                    "shape": stored.shape,
                    "on_host": stored.on_host,
                    "pieces": [(numbers[piece.file], *piece[1:]) for piece in stored.pieces],
                }
                for key, stored in self.tensors.items()
            },
        }
        data = _compact({**document, "checksum": files.checksum(_compact(document))})
        if len(data) > LIMIT_BYTES:
            raise CheckpointError(
                f"The manifest would have {len(data)} bytes, and the limit is {LIMIT_BYTES}.\n"
                "Save large plain values as tensors, or split each tensor over fewer ranks."
            )
        return data

    def check_files(self, folder: Path) -> None:
        """Every file is there, with its full length and its header."""
        for name, expected in self.files.items():
            path = folder / name
            with files.naming(path, "read"):
                if (size := path.stat().st_size) != expected.size:
                    raise damaged(path, f"it has {size} bytes instead of {expected.size}")
                with open(path, "rb") as file:
                    if files.checksum(file.read(expected.header_size)) != expected.header_checksum:
                        raise damaged(path, "its header does not match its checksum")


def _compact(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def read_json(path: Path) -> Any:
    with files.naming(path, "read"):
        if (size := path.stat().st_size) > LIMIT_BYTES:
            raise damaged(path, f"it has {size} bytes, and the limit is {LIMIT_BYTES}")
        data = path.read_bytes()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from None


def exists(folder: Path) -> bool:
    """A folder that cannot be looked into is an error, lest a run start again from nothing."""
    with files.naming(folder / NAME, "read"):
        return (folder / NAME).is_file()


def read(folder: Path) -> Manifest:
    if not exists(folder):
        raise MissingFileError(
            f"There is no checkpoint in {folder}: {NAME} is missing.\n"
            "Give the folder that mw.save wrote; Hugging Face weights need mw.load_pretrained."
        )
    return parse(folder / NAME)


def parse(path: Path) -> Manifest:
    document = read_json(path)
    try:
        if document["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has the newer format {document['format']}, and this version of "
                f"meshwright reads up to format {FORMAT}.\nUpgrade meshwright."
            )
        manifest = _fields(document, path)
        if document.pop("checksum") != files.checksum(_compact(document)):
            raise damaged(path, "it does not match its checksum")
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(path, f"a field is missing or wrong ({error!r})") from None
    return manifest


def _fields(document: Any, path: Path) -> Manifest:
    listed = {}
    for file in document["files"]:
        if not re.fullmatch(f"{DATA_FOLDER}/{DATA_FILE}", file["name"]):
            raise damaged(path, f"it points to {file['name']!r}, outside its own folder of data")
        listed[file["name"]] = File(*(file[field] for field in File._fields))
        _counts(listed[file["name"]][:2])
    names, tensors = list(listed), {}
    for key, record in document["tensors"].items():
        dtype, shape = dtype_named(record["dtype"]), _counts(record["shape"])
        pieces = [
            Piece(names[number], _counts([offset])[0], _region(region), checksums)
            for number, offset, region, checksums in record["pieces"]
        ]
        if not regions.tile([piece.region for piece in pieces], shape):
            raise damaged(path, f"the pieces of {key} do not make up its shape {shape}")
        for piece in pieces:
            size = Kind(dtype, regions.shape_of(piece.region)).nbytes
            if piece.offset + size > listed[piece.file].size:
                raise damaged(path, f"a piece of {key} lies outside {piece.file}")
        tensors[key] = Stored(dtype, shape, pieces, record["on_host"])
    entries = {name: _entry(entry) for name, entry in document["entries"].items()}
    process = _entry(document["process"])
    ranks, version = _counts([document["ranks"], document["format"]])
    return Manifest(ranks, document["created"], entries, process, listed, tensors, version)


def _entry(record: Any) -> Entry:
    entry = Entry(**record)
    if max(_counts(entry.of_rank), default=0) >= len(entry.states):
        raise ValueError("a rank has no state")
    return entry


def _region(ranges: Any) -> regions.Region:
    return tuple(tuple((start, stop) for start, stop in map(_counts, each)) for each in ranges)


def _counts(numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError(f"{numbers} are not sizes")
    return tuple(numbers)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype
