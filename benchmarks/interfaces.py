"""All that is not a steady step, on 2 ranks: `python benchmarks/interfaces.py [PART ...]`."""

import argparse
import dataclasses
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
import transformers as hf
from race import TUNED_ALLOCATOR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from workloads import WORKLOADS, bert, gpt2, text

import meshwright as mw
from meshwright.comm.pool import RankPool
from meshwright.report.table import seconds_text, table


def timed(call, times=1):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(times):
        call()
    dist.barrier()
    return (time.perf_counter() - start) / times


def launch(_):
    def command(*words):
        start = time.perf_counter()
        subprocess.run(words, check=True, capture_output=True)
        return time.perf_counter() - start

    imports = (command(sys.executable, "-c", f"import {n}") for n in ("meshwright", "torch"))
    yield "import", *imports, "import torch"
    scripts = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.py"), Path(folder, "theirs.py")
        ours.write_text("import meshwright as mw; mw.init()")
        theirs.write_text(
            "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
        )
        yield (
            "launch, join and exit",
            command(scripts / "meshwright", "run", "-n", "2", ours),
            command(scripts / "torchrun", "--standalone", "--nproc-per-node", "2", theirs),
            "torchrun",
        )


def first_step(_):
    def measure():
        module = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        tokens = torch.arange(4 * 64).view(4, 64)
        batches = [{"input_ids": tokens, "labels": tokens}]
        return timed(lambda: contenders.ours(module, batches)())

    with tempfile.TemporaryDirectory() as cache:
        for state in "cold", "warm":
            with RankPool(2, {"MESHWRIGHT_CACHE": cache}) as pool:
                yield f"distilgpt2, to the end of step 1, {state} cache", pool.run(measure)[0]


def padding(pool):
    def decoder(lengths):
        batches = [text(4, length, 50257)()[0] for length in lengths]
        return dataclasses.replace(gpt2(4, 0, dropout=0.1), batches=lambda: batches)

    def measure(workload):
        def ours(module, batches):
            optimizer = torch.optim.AdamW(module.parameters())
            model, loader = mw.to_static(module, batches, optimizer=optimizer)
            for batch in loader:
                model(batch)

        def theirs(module, batches):
            step = contenders.ddp(module, batches)
            for _ in batches:
                step()

        built = workload.build(), workload.build()
        return timed(lambda: ours(*built[0])), timed(lambda: theirs(*built[1]))

    narrow, wide = functools.partial(bert, 256, 4, 16), functools.partial(bert, 768, 4, 8)
    for name, workload, steps in (
        ("GPT-2 of distilgpt2's size", decoder, 30),
        ("BERT of width 768", wide, 30),
        ("BERT of width 256", narrow, 100),
        ("BERT of width 256", narrow, 1000),
    ):
        lengths = torch.randint(20, 70, (steps,), generator=torch.manual_seed(0)).tolist()
        seconds = pool.run(measure, workload(lengths))[0]
        yield f"{name}, {steps} batches of {len(set(lengths))} lengths", *seconds, "DDP"


def inference(pool):
    def measure(name):
        (module, (batch,)), (reference, _) = WORKLOADS[name].build(), WORKLOADS[name].build()
        model, _ = mw.to_static(module, optimizer=torch.optim.AdamW(module.parameters()))
        model(batch)
        (rows,), found = contenders.own_rows([batch]), {}
        reference.eval()

        def evaluate():
            dist.all_reduce(reference(**rows).loss)

        def predict():
            scores = reference(**{k: v for k, v in rows.items() if k != "labels"}).logits
            dist.all_gather([torch.empty_like(scores) for _ in range(2)], scores)

        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        for mode, given, peer in ("eval", batch, evaluate), ("predict", inputs, predict):
            calls = lambda given=given: model(given), torch.no_grad()(peer)
            getattr(model, mode)()
            found[mode] = [min(timed(call, 2) for _ in range(3)) for call in calls]
        return found

    for name in "llama-5m", "bert-base-4":
        for mode, seconds in pool.run(measure, name)[0].items():
            yield f"{mode}, {name}", *seconds, "half the batch on each rank"


def loaders(pool):
    def measure(shape):
        samples = torch.ones(()).expand(4096, *shape)
        data = TensorDataset(samples, torch.arange(4096))
        ours = mw.DistLoader(DataLoader(data, 32, shuffle=True))
        theirs = DataLoader(data, 16, sampler=DistributedSampler(data))
        epochs = [lambda loader=loader: sum(1 for _ in loader) for loader in (ours, theirs)]
        return [min(timed(epoch) for _ in range(2)) / len(ours) for epoch in epochs]

    for shape in (128,), (3, 224, 224):
        yield f"a batch of 32 x {list(shape)}", *pool.run(measure, shape)[0], "DistributedSampler"


PARTS = {part.__name__: part for part in (launch, first_step, padding, inference, loaders)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS))
rows = []
with RankPool(2, TUNED_ALLOCATOR) as shared:
    shared.run(lambda: bool(mw.Cluster.measure()))
    for part in parser.parse_args().parts:
        for name, seconds, *peer in PARTS[part](shared):
            beside = (
                [seconds_text(peer[0]), f"{peer[0] / seconds:.2f}", peer[1]] if peer else [""] * 3
            )
            rows.append([name, seconds_text(seconds), *beside])
print(table(["", "ours", "peer", "times as fast", "the peer"], rows))
