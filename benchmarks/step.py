"""Time a training step beside PyTorch's own tools: `python benchmarks/step.py [WORKLOAD ...]`."""

import argparse
import statistics

import contenders
from race import CORES, race

from meshwright.report.table import table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=["llama-5m", "llama-68m", "gpt2-82m"])
parser.add_argument("--ranks", type=int, default=min(CORES, 2))
parser.add_argument("--turns", type=int, default=5)
parser.add_argument("--steps", type=int, default=3, help="timed steps in a turn")
options = parser.parse_args()

field = {
    "meshwright": (options.ranks, contenders.ours),
    "one process": (1, contenders.plain),
    "DDP": (options.ranks, contenders.ddp),
    "FSDP2": (options.ranks, contenders.fsdp2),
    "tensor parallel": (options.ranks, contenders.tensor_parallel),
}
rows, ratios = [], []
for workload in options.workloads:
    results = race(workload, field, options.turns, options.steps)
    ours, *peers = results.values()
    ratios.append(min(peer.seconds for peer in peers) / ours.seconds)
    times = [f"{result.seconds * 1e3:.0f}" for result in results.values()]
    faults = f"{statistics.median(ours.faults):.0f}"
    rows.append([workload, *times, f"{ratios[-1]:.2f}", ours.plan.summary, faults])
print(table(["ms a step", *field, "best peer / ours", "our plan", "our page faults"], rows))
print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f} times the best peer")
