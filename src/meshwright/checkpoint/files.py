"""Safetensors files, written as a stream and read in parts."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

from meshwright.checkpoint import pages, regions
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.regions import Region
from meshwright.errors import CheckpointError, MissingFileError, StorageError
from meshwright.layout.layout import Shape

BLOCK_BYTES = 1 << 20  # each block of a piece has a checksum
DIGITS = 16  # of one checksum

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> Kind:
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Piece(NamedTuple):
    """A region of a tensor, and where its bytes lie."""

    file: str
    offset: int
    region: Region
    checksums: str = ""  # of its blocks, joined


class Stored(NamedTuple):
    """A tensor on disk."""

    dtype: torch.dtype
    shape: Shape
    pieces: list[Piece]
    on_host: bool = True  # it was on the CPU, and not on an accelerator

    @property
    def nbytes(self) -> int:
        return Kind(self.dtype, self.shape).nbytes


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@contextlib.contextmanager
def naming(path: Path, verb: str) -> Iterator[None]:
    """Turn the system's errors into ours, with the file's name."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(
            f"Cannot {verb} {path}: {error.strerror or error}.\n"
            "Check the path, the permissions and the free space, on every rank's host."
        ) from error


def header(kinds: Mapping[str, Kind]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and the offset of each tensor, in the order in which they follow."""
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # With the widest elements first, every tensor is aligned.
    for name in sorted(kinds, key=lambda name: -kinds[name].dtype.itemsize):
        dtype, shape = kinds[name]
        starts[name], end = end, end + kinds[name].nbytes
        table[name] = {
            "dtype": CODES.get(dtype, "U8"),
            "shape": shape if dtype in CODES else (*shape, dtype.itemsize),
            "data_offsets": (starts[name], end),
        }
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: len(head) + start for name, start in starts.items()}


@contextlib.contextmanager
def creating(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk once the block ends."""
    with naming(path, "write"), open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    with naming(path, "sync"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def append(file: BinaryIO, tensor: Tensor, meter: Meter) -> str:
    """Write a tensor's bytes, and return the checksums of their blocks."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
    checksums = []
    for start in range(0, len(data), BLOCK_BYTES):
        block = data[start : start + BLOCK_BYTES]
        checksums.append(checksum(block))
        file.write(block)
        meter.advance(len(block))
        pages.start_writing_out(file, len(block))
    return "".join(checksums)


def needed_blocks(stored: Stored, wanted: Region) -> Iterator[tuple[Piece, int]]:
    """The blocks that hold some of a region."""
    size = stored.dtype.itemsize
    for piece in stored.pieces:
        shape, blocks = regions.shape_of(piece.region), set[int]()
        for held, _ in regions.matches(piece.region, wanted):
            start, stop = regions.extent(held, shape)
            blocks.update(range(start * size // BLOCK_BYTES, -(-stop * size // BLOCK_BYTES)))
        yield from ((piece, block) for block in sorted(blocks))


def verify(folder: Path, needs: Iterable[tuple[str, Stored, Region]]) -> None:
    """Read the blocks that hold the given regions, and compare them with their checksums."""
    by_file: dict[str, dict[int, tuple[int, str, str]]] = {}
    for key, stored, wanted in needs:
        for piece, block in needed_blocks(stored, wanted):
            start = block * BLOCK_BYTES
            rest = Kind(stored.dtype, regions.shape_of(piece.region)).nbytes - start
            expected = piece.checksums[block * DIGITS : (block + 1) * DIGITS]
            blocks = by_file.setdefault(piece.file, {})
            blocks[piece.offset + start] = min(rest, BLOCK_BYTES), expected, key
    total = sum(size for blocks in by_file.values() for size, _, _ in blocks.values())
    meter = Meter(f"checking {folder}", total)
    for name, blocks in by_file.items():
        path, needed = folder / name, sum(size for size, _, _ in blocks.values())
        with naming(path, "read"), open(path, "rb") as file:
            scan = pages.Scan(file, needed)
            for offset, (size, expected, key) in sorted(blocks.items()):
                if checksum(scan.read(offset, size)) != expected:
                    raise damaged(path, f"the data of {key} does not match its checksum")
                meter.advance(size)


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {how}.\nRestore the file from a copy, or use another checkpoint."
    )


def read_into(folder: Path, stored: Stored, wanted: Region, target: Tensor) -> None:
    """Copy a region into `target`, which holds it packed. Only its pages are read."""
    for piece in stored.pieces:
        if found := regions.matches(piece.region, wanted):
            copy(_mapped(folder / piece.file, piece, stored.dtype), found, target)


def copy(source: Tensor, matches: Sequence[regions.Match], target: Tensor) -> None:
    for held, place in matches:
        target[place].copy_(source[held])


def read_whole(folder: Path, stored: Stored) -> Tensor:
    result = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    read_into(folder, stored, regions.everything(stored.shape), result)
    return result


def _mapped(path: Path, piece: Piece, dtype: torch.dtype) -> Tensor:
    kind = Kind(dtype, regions.shape_of(piece.region))
    with naming(path, "read"), open(path, "rb") as file:
        data = pages.mapped(file, piece.offset, kind.nbytes)
    return torch.frombuffer(data, dtype=dtype).view(kind.shape)
