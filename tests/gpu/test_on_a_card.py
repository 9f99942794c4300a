"""`make test-gpu`. With one card the ranks share it over Gloo; with several they use NCCL."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.nccl import Nccl
from meshwright.comm.network import loopback_store
from meshwright.comm.upload import upload
from tests.rules.test_fused_attention import Block
from tests.support import on_ranks
from tests.support.training import Twins, mlp, pairs

pytestmark = pytest.mark.gpu
HAS_AMPERE = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Queue enough work that the host gets far ahead of the device."""
    square = torch.ones(4096, 4096, device=mw.device())
    for _ in range(20):
        square @ square


def send_to_self():
    device = mw.device()
    dist.init_process_group("nccl", store=loopback_store(), rank=0, world_size=1)
    nccl = Nccl(device)
    arrived = [torch.zeros(size, dtype=torch.uint8, device=device) for size in (1 << 24, 5)]
    with never_waiting():
        keep_busy()
        sends = [(0, torch.full_like(buffer, 1 + at)) for at, buffer in enumerate(arrived)]
        wait = nccl.start(sends, [(0, buffer) for buffer in arrived])
        del sends
        torch.full_like(arrived[0], 9)  # it would get the memory of a buffer that was freed
        wait()
    found = [buffer.unique().tolist() for buffer in arrived]
    dist.destroy_process_group()
    return found


def test_one_rank_on_nccl_keeps_its_buffers_and_their_order():
    assert mw.spawn(send_to_self, 1) == [[[1], [2]]]


@on_ranks(2, 3)
def test_each_rank_takes_its_card_and_nccl_only_if_it_has_it_alone():
    cards = torch.cuda.device_count()
    assert mw.device() == torch.device("cuda", mw.rank() % cards)
    assert job.current().transport.name == ("nccl" if cards >= mw.world_size() else "gloo")


@pytest.mark.parametrize("size", [0, 1001, 1_200_007])
@on_ranks(2, 3)
def test_tensors_on_the_card_are_reduced(size):
    keep_busy()
    count, ramp = mw.world_size(), torch.arange(size, device=mw.device())
    assert torch.equal(mw.all_reduce(ramp + mw.rank()), count * ramp + sum(range(count)))


@on_ranks(2)
def test_a_mismatch_is_an_error():
    with pytest.raises(mw.MismatchError):
        mw.all_reduce(torch.ones(3 + mw.rank(), device=mw.device()))


@on_ranks(1)
def test_a_batch_is_uploaded_without_a_wait_and_its_source_may_be_refilled():
    source, totals = torch.empty(1 << 20).pin_memory(), []
    with never_waiting():
        for value in range(5):
            keep_busy()
            totals.append(upload(source.fill_(value), mw.device()).mean())
    assert [total.item() for total in totals] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("pins", [{}, {"dp": 2, "sharding": 3}, {"tp": 2}, {"pp": 2}], ids=str)
@on_ranks(2)
def test_training_gives_the_one_process_result(pins):
    twins = Twins(mlp(5, 8, 8, 3).to(mw.device()), nn.MSELoss(), **pins)
    twins.train([tuple(part.to(mw.device()) for part in batch) for batch in pairs()])


@on_ranks(2 if torch.cuda.device_count() > 1 else 1)  # Gloo would have to read the card's memory
def test_a_steady_step_never_waits_for_the_card():
    module, rows = mlp(), TensorDataset(*pairs([64])[0])
    optimizer = torch.optim.AdamW(module.parameters())
    model, loader = mw.to_static(module, DataLoader(rows, 8), nn.MSELoss(), optimizer)
    first = [model(batch) for batch in loader]
    with never_waiting():
        second = [model(batch) for batch in loader]
    assert sum(second) < sum(first)


@pytest.mark.parametrize("kernel", ["EFFICIENT", *(["FLASH", "CUDNN"] if HAS_AMPERE else [])])
@on_ranks(1, 3)
def test_attention_stays_fused_and_right(kernel):
    torch.manual_seed(0)
    module = Block(F.scaled_dot_product_attention).to(mw.device(), torch.float16)
    rows = torch.randn(4, 70, 6, device=mw.device(), dtype=torch.float16)
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        expected = torch.autograd.grad(module(rows), list(module.parameters()))
        strategy = mw.Strategy(capture="required", tp=mw.world_size())
        model, _ = mw.to_static(module, None, None, torch.optim.SGD(module.parameters()), strategy)
        model.step(rows, update=False)
    assert "attention_backward" in str(model.dist_main_program())
    for parameter, gradient in zip(module.parameters(), expected, strict=True):
        error = (mw.unshard_dtensor(parameter.grad) - gradient).abs().max()
        assert error <= 8 * torch.finfo(torch.float16).eps * gradient.abs().max()


@on_ranks(2)
def test_the_cluster_is_measured_on_the_card():
    device, card = mw.Cluster.measure().device, torch.cuda.get_device_properties(mw.device())
    assert device.name == card.name
    assert card.total_memory / 2 < device.memory_bytes <= card.total_memory
