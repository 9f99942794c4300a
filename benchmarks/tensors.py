"""Time reshards and small operators beside PyTorch's DTensor: `python benchmarks/tensors.py`."""

import math
import statistics
import time

import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from race import TUNED_ALLOCATOR

import meshwright as mw
from meshwright.comm.pool import RankPool
from meshwright.report.table import bytes_text, table

RANKS, TURNS = 2, 7
SIZES = 1 << 10, 1 << 16, 1 << 20, 1 << 26
KINDS = {
    "shard to replicate": lambda api: (api.Shard(0), api.Replicate()),
    "shard to shard": lambda api: (api.Shard(0), api.Shard(1)),
    "partial to replicate": lambda api: (api.Partial(), api.Replicate()),
    "partial to shard": lambda api: (api.Partial(), api.Shard(0)),
    "replicate to shard": lambda api: (api.Replicate(), api.Shard(0)),
}
OPERATORS = {
    "x + y": lambda x, y: x + y,
    "torch.add(x, y)": lambda x, y: torch.add(x, y),
    "x.view(-1)": lambda x, _: x.view(-1),
    "x.relu()": lambda x, _: x.relu(),
}


def in_turns(actions, calls):
    """The median seconds of each action."""
    times = [[] for _ in actions]
    for _ in range(TURNS):
        for action, record in zip(actions, times, strict=True):
            action()
            dist.barrier()
            action()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            record.append((time.perf_counter() - start) / calls)
    return [statistics.median(record) for record in times]


def meshes():
    return mw.ProcessMesh(list(range(RANKS))), theirs.init_device_mesh("cpu", (RANKS,))


def time_reshard(kind, size):
    (mesh, their_mesh), side = meshes(), math.isqrt(size // 4)
    (source, target), (their_source, their_target) = KINDS[kind](mw), KINDS[kind](theirs)
    tensor = mw.shard_tensor(torch.randn(side, side), mesh, [source])
    other = theirs.DTensor.from_local(tensor.to_local().clone(), their_mesh, [their_source])
    actions = [
        lambda: mw.reshard(tensor, mesh, [target]),
        lambda: other.redistribute(their_mesh, [their_target]),
    ]
    assert torch.equal(actions[0]().to_local(), actions[1]().to_local())
    return in_turns(actions, calls=max(2, min(30, (1 << 24) // size)))


def time_operator(name):
    (mesh, their_mesh), local, operator = meshes(), torch.ones(4, 8), OPERATORS[name]
    tensors = [
        local,
        mw.dtensor_from_local(local, mesh, [mw.Shard(0)]),
        theirs.DTensor.from_local(local, their_mesh, [theirs.Shard(0)]),
    ]
    plain, *others = in_turns([lambda x=x: operator(x, x) for x in tensors], calls=2000)
    return [seconds - plain for seconds in others]


def compared(ours, other):
    return [f"{ours * 1e6:.1f}", f"{other * 1e6:.1f}", f"{other / ours:.1f}"]


if __name__ == "__main__":
    for transport in "auto", "gloo":
        with RankPool(RANKS, {**TUNED_ALLOCATOR, "MESHWRIGHT_TRANSPORT": transport}) as pool:
            rows = [
                [kind, bytes_text(size), *compared(*pool.run(time_reshard, kind, size)[0])]
                for kind in KINDS
                for size in SIZES
            ]
            title = "shared memory" if transport == "auto" else "Gloo"
            print(
                table([f"reshard on {title}", "size", "ours, µs", "DTensor, µs", "ratio"], rows),
                end="\n\n",
            )
            if transport == "auto":
                rows = [[name, *compared(*pool.run(time_operator, name)[0])] for name in OPERATORS]
                print(table(["overhead", "ours, µs", "DTensor, µs", "ratio"], rows), end="\n\n")
