import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from tests.support import models, on_ranks
from tests.support.training import Twins, mlp, pairs, plain_loss

PINS = [{"dp": 2, "sharding": 3}, {"pp": 2, "micro_batches": 2}, {"capture": "off"}]


def ones(dtype=torch.float32):
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).to(dtype)
    for layer in module:
        nn.init.eye_(layer.weight)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(2)
def test_small_updates_add_up_in_the_master_weights(precision, dtype):
    module = ones(dtype)
    optimizer = torch.optim.SGD(module[0].parameters(), lr=1e-5 * 16)
    strategy = mw.Strategy(precision=precision, dp=2, sharding=3)
    model, _ = mw.to_static(
        module, None, lambda x, _: x[:, 0].float().mean() / 16, optimizer, strategy
    )
    for _ in range(1000 if dtype == torch.bfloat16 else 100):
        model(torch.eye(2)[[0, 0]], torch.ones(2))
    assert module[0].weight.dtype == torch.float32
    moved = 1 - module[0].weight[0, 0].item()
    assert moved == pytest.approx(0.01 if dtype == torch.bfloat16 else 0.001, rel=0.01)


@pytest.mark.parametrize("pins", PINS, ids=str)
@on_ranks(2)
def test_float32_inputs_are_not_rounded(pins):
    class Positions(nn.Sequential):
        def forward(self, positions):
            return super().forward(torch.cat([positions - 256] * 2, 1))

    model, _ = mw.to_static(Positions(*ones()), strategy=mw.Strategy(precision="bf16", **pins))
    outputs = model(torch.tensor([[256.0], [257.0]]))
    assert outputs.dtype == torch.bfloat16
    assert outputs[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("pins", PINS, ids=str)
@on_ranks(2)
def test_an_overflow_on_one_rank_makes_all_skip_the_step_and_lower_the_scale(pins):
    module = ones()
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0, weight_decay=0.5)
    strategy = mw.Strategy(precision="fp16", **pins)
    model, _ = mw.to_static(module, None, lambda x, y: (x * y).sum(), optimizer, strategy)
    small = torch.full((4, 2), 1 / 64)
    large = small.index_fill(0, torch.tensor(3), 64)
    assert model(large, small).isfinite()
    assert model.loss_scale == 2**15
    assert all(
        torch.equal(mw.unshard_dtensor(p.detach()), torch.eye(2)) for p in module.parameters()
    )
    model(small, small)
    assert model.loss_scale == 2**15
    assert module[0].weight[0, 1].item() == -4 / 64**2


@on_ranks(1)
def test_the_scale_grows_after_enough_good_steps():
    twins = Twins(mlp(), F.mse_loss, precision="fp16")
    twins.model.load_run_state(twins.model.run_state() | {"loss_scale": [8.0, 1998]})
    scales = [(twins.model(batch), twins.model.loss_scale)[1] for batch in pairs()]
    assert scales == [8, 16, 16]


@pytest.mark.parametrize("pins", [{"sharding": 0}, {"sharding": 3, "micro_batches": 2}], ids=str)
@on_ranks(2, transports=["gloo"])
def test_gradients_travel_in_float32_and_gathered_weights_in_16_bits(pins):
    twins = Twins(mlp(64, 64, 64), F.mse_loss, precision="bf16", dp=2, **pins)
    twins.model(pairs([8], 64, 64)[0])
    rows = [row for row in mw.comm_analyse(twins.model).rows if row.tensor == "0.weight"]
    each = {row.phase: row.bytes / row.count / 64**2 for row in rows}
    assert each == ({"gradients": 2, "parameters": 1} if pins["sharding"] else {"gradients": 4})


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@on_ranks(1)
def test_bf16_is_what_autocast_computes(name):
    twins, batch = Twins(models.build(name), precision="bf16"), models.batches(name)[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain_loss(twins.reference, batch)
    expected.backward()
    torch.testing.assert_close(twins.model.step(batch, update=False), expected.detach())
    for ours, theirs in zip(twins.module.parameters(), twins.reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 2**-7 * theirs.grad.norm()


@pytest.mark.filterwarnings("ignore::meshwright.EagerWarning")
@pytest.mark.parametrize("hooked", [False, True])
@on_ranks(2)
def test_accumulated_gradients_are_never_scaled(hooked):
    module, small = ones(), torch.full((4, 2), 1 / 64)
    if hooked:
        module[0].weight.register_hook(lambda gradient: gradient)
    optimizer, strategy = torch.optim.SGD(module.parameters()), mw.Strategy(precision="fp16")
    model, _ = mw.to_static(module, None, lambda x, y: (x * y).sum(), optimizer, strategy)
    for count in 1, 2:
        model.step(small, small, update=False)
        assert module[0].weight.grad[0, 1].item() == count * 4 / 64**2
