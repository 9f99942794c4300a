"""Bytes per parameter on 4 ranks with AdamW, beside FSDP2: `python benchmarks/memory.py`."""

import functools

import contenders
import torch
from workloads import llama

from meshwright.comm.pool import RankPool
from meshwright.report.table import table

RANKS = 4
WORKLOAD = llama(1024, 2816, 16, 8192, samples=RANKS, length=64)


def measure(contender):
    """Live tensor bytes by PyTorch's profiler: at an update, and at the peak of a steady step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model, batch = WORKLOAD.build()
        count = sum(parameter.numel() for parameter in model.parameters())
        step = contender(model, batch)
        step()
        with torch.profiler.record_function("steady"):
            step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = state = peak = 0
    for event in events:
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = live if event.name() == "steady" else max(peak, live)
        state = live if event.name().startswith("Optimizer.step") else state
    return state / count, peak / count


if __name__ == "__main__":
    arithmetic = {1: 8 + 8 / RANKS, 2: 4 + 12 / RANKS, 3: 16 / RANKS}
    field = {
        f"stage {stage}": (functools.partial(contenders.our_stage, stage=stage), expected)
        for stage, expected in arithmetic.items()
    }
    field["FSDP2"] = functools.partial(contenders.fsdp2, keeps_gathered=False), 16 / RANKS
    rows = []
    with RankPool(RANKS, {"KINETO_LOG_LEVEL": "6"}) as pool:
        for name, (contender, expected) in field.items():
            state, peak = map(max, zip(*pool.run(measure, contender), strict=True))
            rows.append([name, expected, f"{state:.2f}", f"{peak:.2f}"])
    print(table(["bytes per parameter", "arithmetic", "state", "peak"], rows))
