"""Saving and loading, beside plain files and PyTorch's distributed checkpoint.

`python benchmarks/checkpoints.py --megabytes 400 4000`
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import meshwright as mw
from meshwright.report.table import table

SHAPES = [(1024, 1024)] * 4 + [(2816, 1024)] * 3 + [(1024,)] * 2  # of one block of a Llama


def state(megabytes):
    """The same shards, as our distributed tensors and as PyTorch's."""
    mesh, shards = mw.ProcessMesh(list(range(mw.world_size()))), {}
    while sum(t.nbytes for t in shards.values()) * mw.world_size() < megabytes * 1e6:
        rows, *rest = SHAPES[len(shards) % len(SHAPES)]
        shards[f"tensor{len(shards)}"] = torch.rand(rows // mw.world_size(), *rest)
    ours = {name: mw.dtensor_from_local(t, mesh, [mw.Shard(0)]) for name, t in shards.items()}
    devices = init_device_mesh("cpu", (mw.world_size(),))
    return ours, {n: DTensor.from_local(t.to_local(), devices, [Shard(0)]) for n, t in ours.items()}


def write_plainly(path, tensors):
    path.mkdir(exist_ok=True)
    with open(path / str(mw.rank()), "wb") as file:
        for tensor in tensors.values():
            file.write(tensor.to_local().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path, tensors):
    with open(path / str(mw.rank()), "rb") as file:
        for tensor in tensors.values():
            file.readinto(tensor.to_local().numpy().data)


def forget(path):
    """Drop the files from the page cache, as on a host that did not write them."""
    for file in (each for each in path.rglob("*") if each.is_file()):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def total(tensors):
    return sum(tensor.to_local().sum().item() for tensor in tensors.values())


def measure(megabytes, folder, rounds):
    ours, theirs = state(megabytes)
    expected, seconds = total(ours), {}

    def timed(name, column, call, *args, **kwargs):
        dist.barrier()
        start = time.perf_counter()
        result = call(*args, **kwargs)
        dist.barrier()
        seconds.setdefault(name, {}).setdefault(column, []).append(time.perf_counter() - start)
        return result

    def remove(path):
        dist.barrier()
        if mw.rank() == 0:
            shutil.rmtree(path)
            os.sync()

    contenders = [
        ("plain", lambda at: write_plainly(at, ours), lambda at: read_plainly(at, ours)),
        ("meshwright", lambda at: mw.save(at, ours), lambda at: mw.load(at, ours)),
        (
            "PyTorch",
            lambda at: dcp.save(theirs, checkpoint_id=at),
            lambda at: dcp.load(theirs, checkpoint_id=at),
        ),
    ]
    path = Path(folder) / "checkpoint"
    for turn in range(rounds):
        for name, save, load in contenders[turn % 3 :] + contenders[: turn % 3]:
            timed(name, "save", save, path)
            for column in "load, cached", "load, from disk":
                for tensor in ours.values():
                    tensor.to_local().zero_()
                if "disk" in column:
                    forget(path)
                timed(name, column, load, path)
                assert total(ours) == expected
            remove(path)
        if turn < 3:
            column = "pause of a background save"
            timed("plain", column, lambda: [t.to_local().clone() for t in ours.values()])
            timed("meshwright", column, mw.save, path, ours, wait=False).result()
            remove(path)
            timed("PyTorch", column, dcp.async_save, theirs, checkpoint_id=path).result()
            remove(path)
    return seconds


def cell(seconds):
    return f"{statistics.median(seconds):.3f} ({min(seconds):.2f}-{max(seconds):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[400, 4000])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="on the disk to be measured")
    options = parser.parse_args()
    for size in options.megabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            found = mw.spawn(measure, options.ranks, [size, folder, options.rounds])[0]
        rows = [[name, *map(cell, columns.values())] for name, columns in found.items()]
        print(table([f"{size} MB, seconds: median (range)", *found["plain"]], rows))
        middle = {n: {c: statistics.median(s) for c, s in found[n].items()} for n in found}
        for column, peer in zip(middle["plain"], ["plain", *["PyTorch"] * 3], strict=True):
            ratio = middle["meshwright"][column] / middle[peer][column]
            print(f"{column}: {ratio:.2f} of the time of {peer}")
