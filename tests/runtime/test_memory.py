"""Predicted memory against measured memory, and plans under a limit."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.comm import job
from tests.support import BOTH, models, on_ranks
from tests.support.memory import peak_of_a_step
from tests.support.training import Twins, mlp, pairs


def adam(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-3)


def llama():
    sizes = {"hidden_size": 96, "intermediate_size": 250, "num_hidden_layers": 4}
    return models.build("llama", **sizes), None, models.batches("llama", [(9, 31)])[0]


def gpt2():
    module = models.build("gpt2", n_embd=96, n_layer=4, vocab_size=3001, resid_pdrop=0.1)
    return module, None, models.batches("gpt2", [(9, 31)])[0]


def wide():
    return mlp(*[300] * 9), F.mse_loss, pairs([50], 300, 300)[0]


def measure(build, **pins):
    module, loss, batch = build()
    model, _ = mw.to_static(module, None, loss, adam(module), mw.Strategy(**pins))
    model(batch)
    return model, peak_of_a_step(model, lambda: model(batch))


def check_prediction(build, pins):
    model, peak = measure(build, **pins)
    assert peak == pytest.approx(model.plan.peak_bytes, rel=0.1)


def named(item):
    return getattr(item, "__name__", None) or ",".join(f"{k}={v}" for k, v in item.items())


@pytest.mark.parametrize(
    ("build", "pins"),
    [
        (llama, {"dp": 2, "sharding": 0}),
        (llama, {"tp": 2}),
        (llama, {"dp": 2, "sharding": 3, "recompute": "full"}),
        (llama, {"pp": 2, "micro_batches": 4, "schedule": "gpipe", "recompute": "selective"}),
        (llama, {"pp": 2, "micro_batches": 4, "schedule": "zero-bubble"}),
        (gpt2, {"pp": 2, "micro_batches": 3, "schedule": "interleaved"}),
        (gpt2, {"dp": 2, "sharding": 1, "micro_batches": 2}),
        (wide, {"dp": 2, "sharding": 2, "micro_batches": 3}),
        (wide, {"dp": 2, "sharding": 3, "precision": "bf16"}),
    ],
    ids=named,
)
@on_ranks(2)
def test_the_peak_in_shared_memory_is_as_predicted(build, pins):
    check_prediction(build, pins)


@pytest.mark.parametrize(
    ("build", "pins"),
    [
        (wide, {"dp": 3, "sharding": 0}),
        (wide, {"dp": 3, "sharding": 1}),
        (wide, {"dp": 3, "sharding": 3, "fuse_broadcast_MB": 0.4, "micro_batches": 2}),
        (llama, {"tp": 3, "recompute": "full"}),
        (gpt2, {"pp": 3, "micro_batches": 5, "schedule": "1f1b"}),
    ],
    ids=named,
)
@on_ranks(3, transports=["gloo"])
def test_the_peak_on_a_network_is_as_predicted(build, pins):
    check_prediction(build, pins)


def smallest_limit(build, **pins):
    with pytest.raises(mw.MemoryLimitError) as caught:
        measure(build, memory_limit="1KiB", **pins)
    return int(re.search(r"memory_limit of ([\d,]+) bytes", str(caught.value))[1].replace(",", ""))


@on_ranks(2, transports=BOTH)
def test_the_limit_that_an_error_suggests_is_the_least_and_holds():
    build = llama if job.current().transport.shares_memory else wide
    limit = smallest_limit(build)
    assert measure(build, memory_limit=limit)[1] <= limit
    with pytest.raises(mw.MemoryLimitError):
        measure(build, memory_limit=limit - 2)


@on_ranks(2)
def test_a_limit_that_nothing_fits_says_what_the_peak_is_made_of_and_what_would_help():
    module = mlp(*[300] * 3)
    strategy = mw.Strategy(memory_limit="1MiB", sharding=0, dp=2)
    with pytest.raises(mw.MemoryLimitError) as caught:
        mw.to_static(module, pairs([4], 300, 300), F.mse_loss, adam(module), strategy)
    assert re.search(
        r"smallest peak is 3\.\d+ MiB.*parameters 7.*optimizer state 1\.", str(caught.value)
    )
    assert "leaving dp, sharding to the planner; more ranks" in str(caught.value)


@on_ranks(1)
def test_just_as_many_blocks_are_recomputed_as_the_limit_demands():
    free, least = measure(llama)[0].plan, smallest_limit(llama, micro_batches=1)
    assert free.recompute == "none"
    limit = (free.peak_bytes + 2 * least) // 3
    model, peak = measure(llama, micro_batches=1, memory_limit=limit)
    some, blocks = model.plan.recomputed_blocks
    assert peak <= limit
    assert 0 < some < blocks or model.plan.recompute == "selective"
    looser = measure(llama, micro_batches=1, memory_limit=free.peak_bytes)[0].plan
    assert 0 < looser.recomputed_blocks[0] < blocks


@on_ranks(2)
def test_the_limit_holds_while_gradients_accumulate():
    limit = int(1.4 * smallest_limit(llama))
    module, _, batch = llama()
    model, _ = mw.to_static(module, None, None, adam(module), mw.Strategy(memory_limit=limit))
    model(batch)
    for _ in range(2):
        model.step(batch, update=False)
    assert peak_of_a_step(model, lambda: model(batch)) <= limit


@on_ranks(4, transports=BOTH)
def test_a_model_of_three_times_the_limit_trains_with_no_other_pin():
    module, _, batch = llama()
    twins = Twins(module, memory_limit="3.5MiB")
    twins.train([batch] * 2)
    assert peak_of_a_step(twins.model, lambda: twins.model(batch)) <= 3.5 * 2**20
    plain = nn.Module()
    plain.module, plain.optimizer = twins.reference, twins.reference_optimizer
    assert peak_of_a_step(plain, lambda: twins.reference(**batch).loss.backward()) > 3 * 3.5 * 2**20
