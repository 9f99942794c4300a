"""Time the planner's pick beside every pinned plan: `python benchmarks/picks.py [WORKLOAD ...]`."""

import argparse
import functools
import statistics

import contenders
from race import CORES, Track

import meshwright as mw
from meshwright.report.table import table

USUAL = "narrow-mlp wide-mlp resnet-18 recommender llama-5m gpt2-dropout vit bert-lengths lora"


def pinned(model, batches, precision, **pins):
    """A plan's prediction is for its first batch. Not every model can be cut into stages."""
    try:
        return contenders.ours(model, batches[:1], precision, **pins)
    except mw.StrategyError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=USUAL.split())
    parser.add_argument("--ranks", type=int, default=min(CORES, 2))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a turn")
    options = parser.parse_args()
    ranks = options.ranks
    pins = {
        "free": {},
        "dp": {"dp": ranks, "sharding": 0},
        "dp, sharded": {"dp": ranks, "sharding": 1},
        "tp": {"tp": ranks},
        "pp": {"pp": ranks},
    }
    field = {name: (ranks, functools.partial(pinned, **pin)) for name, pin in pins.items()}
    rows, ratios, errors = [], [], {name: [] for name in pins}
    with Track() as track:
        for workload in options.workloads:
            results = track.race(workload, field, options.turns, options.steps)
            times = dict.fromkeys(pins, "")
            for name, result in results.items():
                errors[name].append(abs(result.plan.step_seconds / result.seconds - 1))
                times[name] = f"{result.seconds * 1e3:.1f} ({result.plan.step_seconds * 1e3:.1f})"
            free, *others = results.values()
            ratios.append(free.seconds / min(result.seconds for result in others))
            rows.append([workload, free.plan.summary, *times.values(), f"{ratios[-1]:.2f}"])
            print(*rows[-1], sep=" | ", flush=True)
    print(table(["ms a step (predicted)", "pick", *pins, "pick / fastest pin"], rows))
    print(f"pick / fastest pin, geometric mean: {statistics.geometric_mean(ratios):.3f}")
    for name, own in errors.items():
        print(
            f"error for {name}: mean {statistics.mean(own or [0]):.1%}, worst {max(own or [0]):.1%}"
        )


if __name__ == "__main__":
    main()
