"""Ways to train one workload. Each returns a function that runs a step and gives its loss."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshwright as mw
from meshwright.runtime import lowering

DTYPES = {"bf16": torch.bfloat16}


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def ours(model, batches, precision=None, **pins):
    optimizer, turns = torch.optim.AdamW(trained(model), lr=1e-4), itertools.cycle(batches)
    strategy = mw.Strategy(capture="required", precision=precision, **pins)
    static, _ = mw.to_static(model, batches, optimizer=optimizer, strategy=strategy)

    def step():
        return static(next(turns))

    step.plan = static.plan
    return step


def ours_with_default_kernels(model, batches, precision=None):
    """What the plan and the program gain alone. It changes this process for good."""
    lowering.substitute = lambda local, *_: local
    return ours(model, batches, precision)


def plain(model, batches, precision=None):
    # The fused kernel takes plain or distributed tensors, but no mixture of them.
    kinds = dict.fromkeys(map(type, trained(model)))
    groups = [{"params": [p for p in trained(model) if type(p) is kind]} for kind in kinds]
    return loop(model, torch.optim.AdamW(groups, lr=1e-4, fused=True), batches, precision)


def loop(model, optimizer, batches, precision):
    turns = itertools.cycle(batches)

    def step():
        with torch.autocast("cpu", DTYPES.get(precision), enabled=bool(precision)):
            output = model(**next(turns))
        loss = output if isinstance(output, torch.Tensor) else output.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def own_rows(batches):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    return [{name: rows.chunk(ranks)[rank] for name, rows in batch.items()} for batch in batches]


def ddp(model, batches, precision=None):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return plain(wrapped, own_rows(batches), precision)


def compiled_ddp(model, batches, precision=None):
    torch.compiler.reset()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return plain(torch.compile(wrapped), own_rows(batches), precision)


def fsdp2(model, batches, precision=None, keeps_gathered=True):
    """A unit for each repeated block."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
    outer = [m for name, m in lists if not any(name.startswith(f"{other}.") for other, _ in lists)]
    for part in *itertools.chain(*outer), model:
        fully_shard(part, mesh=mesh, reshard_after_forward=not keeps_gathered)
    return plain(model, own_rows(batches), precision)


def our_data_parallel(model, batches, precision=None):
    return plain(mw.DataParallel(model), own_rows(batches), precision)


def our_stage(model, batches, precision=None, stage=3):
    optimizer = torch.optim.AdamW(trained(model), lr=1e-4)
    return loop(*mw.sharded_data_parallel(model, optimizer, stage), own_rows(batches), precision)
