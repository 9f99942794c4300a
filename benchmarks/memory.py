"""Bytes per parameter on 4 ranks with AdamW, beside FSDP2: `python benchmarks/memory.py`."""

import ctypes
import functools
import gc
import re
import threading
from pathlib import Path

import contenders
from torch.optim.optimizer import register_optimizer_step_post_hook
from workloads import llama

from meshwright.comm.pool import RankPool
from meshwright.report.table import table

RANKS = 4
WARM_UP = llama(64, 64, 4, 64, samples=RANKS, length=8)
WORKLOAD = llama(1024, 2816, 16, 8192, samples=RANKS, length=64)


def allocated():
    """Bytes in use, by glibc's own count. PyTorch's profiler misses what Gloo's threads free."""

    class Counts(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Counts
    values = mallinfo().values
    return values[4] + values[7]  # hblkhd and uordblks


def shared():
    """This process's part of the shared memory that it maps, by the kernel's count."""
    counts = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(r"Pss_Shmem:\s*(\d+)", counts)[1])


def measure(contender):
    """Just after an update, with the gradients still there; and at the peak of a steady step."""
    contender(*WARM_UP.build())()
    gc.collect()
    start = allocated() + shared()
    model, batch = WORKLOAD.build()
    count = sum(parameter.numel() for parameter in model.parameters())
    step = contender(model, batch)
    step()
    states, samples, is_over = [], [], threading.Event()

    def sample():
        while not is_over.wait(0.001):
            samples.append(allocated())

    sampler = threading.Thread(target=sample)
    sampler.start()
    with register_optimizer_step_post_hook(lambda *_: states.append(allocated())):
        step()
    is_over.set()
    sampler.join()
    start -= shared()
    return (states[-1] - start) / count, (max(samples) - start) / count


if __name__ == "__main__":
    arithmetic = {1: 8 + 8 / RANKS, 2: 4 + 12 / RANKS, 3: 16 / RANKS}
    field = {
        f"stage {stage}": (functools.partial(contenders.our_stage, stage=stage), expected)
        for stage, expected in arithmetic.items()
    }
    field["FSDP2"] = functools.partial(contenders.fsdp2, keeps_gathered=False), 16 / RANKS
    rows = []
    for name, (contender, expected) in field.items():
        with RankPool(RANKS) as pool:
            state, peak = map(max, zip(*pool.run(measure, contender), strict=True))
        rows.append([name, expected, f"{state:.2f}", f"{peak:.2f}"])
    print(table(["bytes per parameter", "arithmetic", "state", "peak"], rows))
