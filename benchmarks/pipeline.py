"""Time two stages beside `torch.distributed.pipelining`: `python benchmarks/pipeline.py`.

Both get one schedule, one number of micro-batches and one cut: the peer takes ours.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from race import TUNED_ALLOCATOR
from torch import nn
from torch.distributed import pipelining
from workloads import layers

import meshwright as mw
from meshwright.comm.pool import RankPool
from meshwright.report.table import table

SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}


def encoder(width, samples, length):
    def build():
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        blocks = (
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(4)
        )
        return nn.Sequential(*blocks), torch.randn(2, samples, length, width)

    return build


WORKLOADS = {
    "encoder-128": encoder(128, samples=8, length=32),
    "encoder-256": encoder(256, samples=8, length=128),
    "encoder-768": encoder(768, samples=4, length=64),
    "mlp-1024": lambda: (layers(*[1024] * 9), torch.randn(2, 128, 1024)),
}


def ours(module, inputs, labels, schedule, micro_batches):
    strategy = mw.Strategy(pp=2, schedule=schedule, micro_batches=micro_batches)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)
    model, _ = mw.to_static(module, [(inputs, labels)], nn.MSELoss(), optimizer, strategy)
    # The second stage begins with the first block whose parameters all lie on rank 1.
    ranks = [{p.process_mesh.ranks for p in block.parameters()} for block in module]
    cut = ranks.index({(1,)})
    assert all(held <= {(0,)} for held in ranks[:cut]), "The cut lies within a block."
    return lambda: model(inputs, labels), cut


def theirs(module, inputs, labels, schedule, micro_batches, cut):
    rank = dist.get_rank()
    own = module[cut:] if rank else module[:cut]
    stage = pipelining.PipelineStage(own, rank, 2, torch.device("cpu"))
    runner = SCHEDULES[schedule](stage, micro_batches, loss_fn=nn.MSELoss())
    optimizer = torch.optim.AdamW(own.parameters(), lr=1e-4, fused=True)

    def step():
        losses = []
        runner.step(target=labels, losses=losses, return_outputs=False) if rank else runner.step(
            inputs
        )
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().detach() if rank else None

    return step


def measure(name, *settings):
    def build():
        torch.manual_seed(0)
        module, (inputs, labels) = WORKLOADS[name]()
        return module, inputs, labels, *settings

    our_step, cut = ours(*build())
    steps = our_step, theirs(*build(), cut)
    for _ in range(2):
        losses = [step() for step in steps]
        assert losses[1] is None or torch.allclose(*losses, rtol=1e-4), losses
    seconds = [[], []]
    for _ in range(options.turns):
        for step, turns in zip(steps, seconds, strict=True):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(3):
                step()
            dist.barrier()
            turns.append((time.perf_counter() - start) / 3)
    return list(map(statistics.median, seconds))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
parser.add_argument("--micro-batches", type=int, default=4)
parser.add_argument("--turns", type=int, default=3)
options = parser.parse_args()

rows, ratios = [], []
with RankPool(2, TUNED_ALLOCATOR) as pool:
    for name in options.workloads:
        for schedule in SCHEDULES:
            our_time, their_time = pool.run(measure, name, schedule, options.micro_batches)[0]
            ratios.append(their_time / our_time)
            rows.append(
                [
                    name,
                    schedule,
                    f"{our_time * 1e3:.1f}",
                    f"{their_time * 1e3:.1f}",
                    f"{ratios[-1]:.2f}",
                ]
            )
rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
print(table(["ms a step", "schedule", "ours", "PyTorch", "times as fast"], rows))
