"""Time the planner's pick beside every pinned plan: `python benchmarks/picks.py [WORKLOAD ...]`."""

import argparse
import functools

import contenders
from race import CORES, race

from meshwright.report.table import table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "workloads", nargs="*", default=["narrow-mlp", "wide-mlp", "llama-5m", "llama-68m"]
)
parser.add_argument("--ranks", type=int, default=min(CORES, 2))
parser.add_argument("--turns", type=int, default=7)
parser.add_argument("--steps", type=int, default=5, help="timed steps in a turn")
options = parser.parse_args()

ranks = options.ranks
pins = {
    "free": {},
    f"dp={ranks}, sharding=0": {"dp": ranks, "sharding": 0},
    f"dp={ranks}, sharding=1": {"dp": ranks, "sharding": 1},
    f"tp={ranks}": {"tp": ranks},
}
field = {name: (ranks, functools.partial(contenders.ours, **pin)) for name, pin in pins.items()}
rows = []
for workload in options.workloads:
    results = race(workload, field, options.turns, options.steps)
    free, *pinned = results.values()
    times = [f"{r.seconds * 1e3:.1f} ({r.plan.step_seconds * 1e3:.1f})" for r in results.values()]
    ratio = free.seconds / min(result.seconds for result in pinned)
    rows.append([workload, free.plan.summary, *times, f"{ratio:.2f}"])
print(table(["ms a step (predicted)", "pick", *pins, "pick / fastest pin"], rows))
