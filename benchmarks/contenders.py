"""Ways to train one workload. Each returns a function that runs a step and gives its loss."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

import meshwright as mw


def ours(model, batch, **pins):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    strategy = mw.Strategy(capture="required", **pins)
    static, _ = mw.to_static(model, [batch], optimizer=optimizer, strategy=strategy)

    def step():
        return static(batch)

    step.plan = static.plan
    return step


def plain(model, batch):
    # The fused kernel takes plain or distributed tensors, but no mixture of them.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    return loop(model, optimizer, batch)


def loop(model, optimizer, batch):
    def step():
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def own_rows(batch):
    return {
        name: rows.chunk(dist.get_world_size())[dist.get_rank()] for name, rows in batch.items()
    }


def ddp(model, batch):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return plain(wrapped, own_rows(batch))


def blocks(model):
    return next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))


def fsdp2(model, batch, keeps_gathered=True):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in *blocks(model), model:
        fully_shard(part, mesh=mesh, reshard_after_forward=not keeps_gathered)
    return plain(model, own_rows(batch))


def as_linear(layer: Conv1D, order=slice(None)):
    linear = torch.nn.Linear(*layer.weight.shape)
    linear.load_state_dict({"weight": layer.weight.t()[order], "bias": layer.bias[order]})
    return linear


def tensor_parallel(model, batch):
    """Megatron's layout, written by hand as PyTorch's interface requires."""
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    for block in blocks(model):
        if hasattr(block, "attn"):
            # GPT-2 needs Linear layers, and its fused QKV regrouped so that a rank gets all three.
            order = torch.arange(block.attn.c_attn.nf).view(3, ranks, -1).transpose(0, 1).flatten()
            block.attn.c_attn = as_linear(block.attn.c_attn, order)
            block.attn.split_size //= ranks
            for name in "attn.c_proj", "mlp.c_fc", "mlp.c_proj":
                block.set_submodule(name, as_linear(block.get_submodule(name)))
            columns, rows = ["attn.c_attn", "mlp.c_fc"], ["attn.c_proj", "mlp.c_proj"]
        else:
            columns = [f"self_attn.{kind}_proj" for kind in "qkv"] + [
                "mlp.gate_proj",
                "mlp.up_proj",
            ]
            rows = ["self_attn.o_proj", "mlp.down_proj"]
        styles = {name: ColwiseParallel() for name in columns}
        parallelize_module(block, mesh, styles | {name: RowwiseParallel() for name in rows})
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    embedding = next(
        name for name, part in model.named_modules() if part is model.get_input_embeddings()
    )
    styles = {
        embedding: RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, styles)
    if tied:
        model.lm_head.weight = model.get_input_embeddings().weight
    return plain(model, batch)


def our_data_parallel(model, batch):
    return plain(mw.DataParallel(model), own_rows(batch))


def our_stage(model, batch, stage=3):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return loop(*mw.sharded_data_parallel(model, optimizer, stage), own_rows(batch))
