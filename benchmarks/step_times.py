"""Predicted against measured step times of GPT-2-shaped models on A100s.

`python benchmarks/step_times.py [FILE.csv ...]`. A file has the columns gpus, global_batch,
micro_batch, hidden, heads, layers, sequence, tp, dp, pp and step_ms, as vTrain's measurements do
once renamed. Without a file, the table is that of Korthikanti et al. 2022 (their Table 5).
"""

import argparse
import csv
import functools
import statistics

import torch
import transformers as hf

import meshwright as mw
from meshwright.report.table import table

# hidden, heads, layers, pp, interleave, batch, micro-batch; seconds under full and selective
PUBLISHED = [
    (6144, 64, 48, 1, 1, 4, 4, 1.42, 1.10),
    (12288, 96, 96, 8, 3, 64, 1, 18.13, 13.75),
    (20480, 128, 105, 35, 3, 280, 1, 49.05, 37.83),
    (25600, 160, 128, 64, 1, 512, 1, 94.42, 71.49),
]


def published():
    names = "hidden", "heads", "layers", "pp", "interleave", "global_batch", "micro_batch"
    for *sizes, full, selective in PUBLISHED:
        row = dict(zip(names, sizes, strict=True)) | {"sequence": 2048, "tp": 8, "dp": 1}
        for recompute, seconds in ("full", full), ("selective", selective):
            yield row | {"gpus": 8 * row["pp"], "recompute": recompute, "step_ms": seconds * 1e3}


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            yield {name: (float if name == "step_ms" else int)(text) for name, text in row.items()}


@functools.lru_cache(8)
def model(hidden, heads, layers, sequence):
    config = hf.GPT2Config(
        n_embd=hidden, n_head=heads, n_layer=layers, n_positions=sequence, use_cache=False
    )
    with torch.device("meta"):
        return hf.GPT2LMHeadModel(config).train()


def predict(row, preset):
    module = model(row["hidden"], row["heads"], row["layers"], row["sequence"])
    tokens = torch.empty(row["global_batch"], row["sequence"], dtype=torch.long, device="meta")
    interleave = row.get("interleave", 1)
    strategy = mw.Strategy(
        **{name: row[name] for name in ("dp", "tp", "pp")},
        sharding=0,
        micro_batches=row["global_batch"] // row["dp"] // row["micro_batch"],
        schedule="1f1b" if interleave == 1 else "interleaved",
        interleave=interleave,
        recompute=row.get("recompute", "full"),
        precision="bf16",
        memory_limit="1TiB",  # the question here is the time alone
    )
    return mw.plan(
        module,
        {"input_ids": tokens, "labels": tokens},
        optimizer=torch.optim.AdamW(module.parameters()),
        cluster=mw.Cluster.preset(preset, -(-row["gpus"] // 8), min(row["gpus"], 8)),
        strategy=strategy,
    ).step_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--preset", default="a100-80gb")
    parser.add_argument("--first", type=int, default=0, help="the first row, counted from 0")
    parser.add_argument("--every", type=int, default=1, help="take every n-th row")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    results = []
    for name, rows in {path: read(path) for path in options.files}.items() or [("", published())]:
        errors = []
        for row in list(rows)[options.first :: options.every]:
            seconds = predict(row, options.preset)
            errors.append(seconds * 1e3 / row["step_ms"] - 1)
            print(*row.values(), f"predicted {seconds * 1e3:.0f} ms, {errors[-1]:+.1%}", flush=True)
        sizes = [abs(error) for error in errors]
        figures = (
            statistics.mean(sizes),
            statistics.median(sizes),
            max(sizes),
            statistics.mean(errors),
        )
        results.append([name, len(errors), *(f"{figure:.1%}" for figure in figures)])
    print(table(["table", "rows", "mean error", "median", "worst", "bias"], results))


if __name__ == "__main__":
    main()
