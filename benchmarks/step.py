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

peers = {
    "one process": (1, contenders.plain),
    "DDP": (options.ranks, contenders.ddp),
    "FSDP2": (options.ranks, contenders.fsdp2),
    "tensor parallel": (options.ranks, contenders.tensor_parallel),
}
ours = {
    "to_static": (options.ranks, contenders.ours),
    "DataParallel": (options.ranks, contenders.our_data_parallel),
    "stage 3": (options.ranks, contenders.our_stage),
}
rivals = {"to_static": list(peers), "DataParallel": ["DDP"], "stage 3": ["FSDP2"]}

races = [race(name, ours | peers, options.turns, options.steps) for name in options.workloads]
rows = [[name, *(f"{r[name].seconds * 1e3:.0f}" for r in races)] for name in ours | peers]
rows.append(["to_static's plan", *(r["to_static"].plan.summary for r in races)])
rows.append(
    ["its page faults", *(f"{statistics.median(r['to_static'].faults):.0f}" for r in races)]
)
print(table(["ms a step", *options.workloads], rows), end="\n\n")

rows = []
for name, others in rivals.items():
    ratios = [min(r[other].seconds for other in others) / r[name].seconds for r in races]
    figures = [f"{ratio:.2f}" for ratio in (*ratios, statistics.geometric_mean(ratios))]
    rows.append([f"{name} against {'the best peer' if len(others) > 1 else others[0]}", *figures])
print(table(["times as fast", *options.workloads, "geometric mean"], rows))
