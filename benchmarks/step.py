"""Time a training step beside PyTorch's own tools: `python benchmarks/step.py [WORKLOAD ...]`.

The extras `dev` and `benchmarks` have what it needs.
"""

import argparse
import statistics

import by_hand
import contenders
import torch
from race import CORES, Track
from torch.utils.flop_counter import FlopCounterMode
from workloads import STEPS, WORKLOADS

from meshwright.comm.pool import RankPool
from meshwright.report.table import table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=list(STEPS))
parser.add_argument("--ranks", type=int, default=min(CORES, 2))
parser.add_argument("--turns", type=int, default=3)
parser.add_argument("--steps", type=int, default=2, help="timed steps in a turn")
parser.add_argument("--without", nargs="*", default=[], help="contenders to leave out")
options = parser.parse_args()

PEERS = {
    "one process": (1, contenders.plain),
    "DDP": (options.ranks, contenders.ddp),
    "compiled DDP": (options.ranks, contenders.compiled_ddp),
    "FSDP2": (options.ranks, contenders.fsdp2),
    "TP": (options.ranks, by_hand.tensor_parallel),
    "JAX": (1, by_hand.jax_llama),
}
OURS = {
    "to_static": (options.ranks, contenders.ours),
    "default kernels": (options.ranks, contenders.ours_with_default_kernels),
    "DataParallel": (options.ranks, contenders.our_data_parallel),
    "stage 3": (options.ranks, contenders.our_stage),
}
# All contenders at once would need over 30 GB.
HEATS = (
    ("to_static", "one process", "compiled DDP", "TP", "JAX", "default kernels"),
    ("DataParallel", "DDP", "stage 3", "FSDP2"),
)
RATIOS = {
    "to_static / best": ("to_static", list(PEERS)),
    "with default kernels": ("default kernels", list(PEERS)),
    "DataParallel / DDP": ("DataParallel", ["DDP"]),
    "stage 3 / FSDP2": ("stage 3", ["FSDP2"]),
}


def product_rate():
    """Of this rank's best kernel in float32, while all ranks are busy."""
    from meshwright.kernels.products import Problem, measure

    problem = Problem(1024, 1024, 1024, False, True)
    return problem.flops / min(min(measure(problem).values()) for _ in range(3))


def product_flops(name):
    """In a step's matrix products and convolutions. Fused attention is not counted."""
    model, batches = WORKLOADS[name].build()
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            output = model(**batch)
            (output if isinstance(output, torch.Tensor) else output.loss).backward()
    return counter.get_total_flops() / len(batches)


def ratio(results, ours, peers):
    times = [results[peer].seconds for peer in peers if peer in results]
    return min(times) / results[ours].seconds if times and ours in results else float("nan")


with RankPool(options.ranks) as pool:
    rate = sum(pool.run(product_rate))
races, field = {}, {n: c for n, c in (OURS | PEERS).items() if n not in options.without}
with Track() as track:
    for name in options.workloads:
        entered = {n: c for n, c in field.items() if n != "JAX" or name == "llama-68m"}
        races[name] = results = {}
        for heat in HEATS:
            runners = {n: entered[n] for n in heat if n in entered}
            results |= track.race(name, runners, options.turns, options.steps) if runners else {}
        print(name, {n: round(result.seconds * 1e3) for n, result in results.items()}, flush=True)

rows = [
    [name, *(f"{results[n].seconds * 1e3:.0f}" if n in results else "-" for n in field)]
    for name, results in races.items()
]
print(table(["ms a step", *field], rows), end="\n\n")

rows = []
for name, results in races.items():
    static = results["to_static"]
    share = product_flops(name) / static.seconds / rate
    figures = (f"{ratio(results, *pair):.2f}" for pair in RATIOS.values())
    rows.append(
        [
            name,
            *figures,
            f"{share:.0%}",
            round(statistics.median(static.faults)),
            static.plan.summary,
        ]
    )
exact = [results for name, results in races.items() if WORKLOADS[name].precision is None]
if exact:
    means = (statistics.geometric_mean(ratio(r, *pair) for r in exact) for pair in RATIOS.values())
    rows.append(["geometric mean, fp32", *(f"{mean:.2f}" for mean in means), "", "", ""])
print(
    table(["times as fast", *RATIOS, f"of {rate / 1e9:.0f} GFLOP/s", "page faults", "plan"], rows)
)
