"""Data that need not travel: shards in shared memory, and the zeros of an embedding's gradient."""

import gc
import io
import time

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.comm import job
from tests.parallel.test_eager import (
    Both,
    Towers,
    along,
    every_stage,
    everywhere,
    rows,
    sharded_stages,
    wrap,
)
from tests.support import on_ranks
from tests.support.training import assert_close, mlp


def gathered_bytes(model):
    return sum(row.bytes for row in mw.comm_analyse(model).rows if row.phase != "gradients")


@pytest.mark.parametrize("precision", [None, "bf16"])
@on_ranks(3)
def test_stage_three_gathers_nothing_on_one_host(precision):
    model, _ = wrap(mlp(5, 7, 4), 3, precision=precision)
    output, reference = model(rows(mw.rank())), mlp(5, 7, 4)
    output.sum().backward()
    with torch.autocast("cpu", enabled=bool(precision)):
        assert torch.equal(output, reference(rows(mw.rank())))
    assert gathered_bytes(model) == 0


class Rewriting(Towers):
    """One rank is late, so that the others would write before it has read."""

    def forward(self, x, write, is_late=False):
        time.sleep(0.05 * is_late)
        with torch.no_grad():
            before = self.towers[0](x)
            write(self.towers[0].weight)
        return (self.towers[0](x) * before).sum()


WRITES = {
    "in place": lambda weight: weight.mul_(-1),
    "through data": lambda weight: weight.data.neg_(),
    "by index": lambda weight: weight.__setitem__(slice(None), weight * -1),
    "by assignment": lambda weight: setattr(weight, "data", -weight),
    "as a list": lambda weight: torch._foreach_neg_([weight]),
}


@pytest.mark.parametrize("name", WRITES)
@everywhere
def test_a_write_within_forward_waits_for_the_ranks_that_still_read(name):
    both = Both(Rewriting(), 3)
    for _ in range(2):
        x = rows(mw.rank())
        assert_close(both.model(x, WRITES[name], mw.rank() == 1), both.reference(x, WRITES[name]))


@everywhere
def test_a_forward_waits_for_the_writes_of_a_late_rank():
    both = Both(Towers(), 3)
    for _ in range(2):
        both.backward(along([0, 1]))
        both.update()
        time.sleep(0.05 * (mw.rank() == 1))
        for module in both.module, both.reference:
            module.towers[0].weight.data.mul_(2)


@on_ranks(2)
def test_a_view_that_forward_returns_does_not_see_the_writes_of_other_ranks():
    class Viewing(Towers):
        def forward(self):
            return self.towers[0].weight.t()

    both = Both(Viewing(), 3)
    with torch.no_grad():
        view = both.model()
        time.sleep(0.05 * mw.rank())
        assert torch.equal(view, both.reference())
        both.module.towers[0].weight.zero_()


@pytest.mark.parametrize("fault", ["one rank", "view", "max_norm"])
@everywhere
def test_a_write_that_reaches_some_shards_alone_is_an_error(fault):
    model, _ = wrap(nn.Embedding(9, 4, max_norm=0.1) if fault == "max_norm" else Rewriting(), 3)
    message = {"one rank": "numbers of writes", "view": "view of towers.0", "max_norm": "wrote to"}
    with pytest.raises(mw.ModelError, match=message[fault]), torch.no_grad():
        if fault == "max_norm":
            model(torch.arange(9))
        if fault == "one rank" and mw.rank() == 0:
            model.module.towers[0].weight.zero_()
        model(rows(0), lambda weight: weight[0].zero_() if fault == "view" else None)
    del model
    gc.collect()


class Late(nn.Linear):
    """All its parameters lie in shared memory, so no gather keeps the ranks in step."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(5, 5)

    def forward(self, x, delay=0):
        first = super().forward(x)
        time.sleep(delay)
        return super().forward(first)


@on_ranks(2)
def test_a_forward_within_an_except_block_ends_before_other_ranks_write():
    both = Both(Late(), 3)
    try:
        raise StopIteration
    except StopIteration:
        with torch.no_grad():
            found = both.model(rows(0), 0.1 * mw.rank())
            both.module.weight.zero_()
    assert_close(found, both.reference(rows(0)))


@sharded_stages
@everywhere
def test_a_write_to_the_local_piece_reaches_all_ranks(stage):
    both = Both(Late(), stage)
    with torch.no_grad():
        for _ in range(2):
            assert_close(both.model(rows(0)), both.reference(rows(0)))
            time.sleep(0.05 * mw.rank())
            both.module.weight.to_local().mul_(2)
            both.reference.weight.mul_(2)


@everywhere
def test_a_write_that_a_rank_makes_while_others_still_run_is_an_error_until_they_make_it():
    both = Both(Late(), 3)
    with torch.no_grad():
        with pytest.raises(mw.ModelError, match="numbers of writes"), both.model.join():
            for _ in range(1 + (mw.rank() > 0)):
                both.model(rows(0))
            both.module.weight.neg_()
        with pytest.raises(mw.ModelError, match="numbers of writes"):
            both.model(rows(0))
        for module in [both.reference] + [both.module] * (mw.rank() > 0):
            module.weight.neg_()
        assert_close(both.model(rows(0)), both.reference(rows(0)))


@on_ranks(2)
def test_a_saved_shard_holds_itself_alone():
    model, _ = wrap(mlp(5, 300, 300), 3)
    torch.save(model.module[0].bias.to_local(), file := io.BytesIO())
    assert file.tell() < 4000


@pytest.mark.parametrize("kind", ["column", "conjugate"])
@on_ranks(2)
def test_large_gradients_with_unusual_views_are_averaged(kind):
    module = nn.Module()
    shape, dtype = ((600_000, 1), torch.float32) if kind == "column" else ((600, 500), torch.cfloat)
    module.weight = nn.Parameter(torch.ones(shape, dtype=dtype))
    both = Both(module, 0)

    def loss(model, rank):
        return (torch.full((2, shape[1]), rank + 1, dtype=dtype) @ model.weight.mH).real.sum()

    both.backward(loss)


@on_ranks(2)
def test_a_hook_that_is_added_after_wrapping_changes_the_gradient_before_it_leaves():
    both = Both(Towers(), 0)

    def double(parameter):
        parameter.grad.data.mul_(2)

    both.module.towers[0].weight.register_post_accumulate_grad_hook(double)
    both.reference.towers[0].weight.register_hook(lambda gradient: 2 * gradient)
    both.backward(along([0, 1]))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(20_001, 32), nn.Linear(32, 1)

    def forward(self, words):
        found = self.table(torch.tensor(words)) if words else torch.ones(1, 32)
        return self.head(found).square().mean()


@on_ranks(2)
def test_a_table_whose_gradient_the_rest_of_backward_still_reads():
    module = Lookup()
    both = Both(module, 0)

    def loss(model, rank):
        features = (model.head.weight * (1 + rank)).expand(1, 20_001, 32).exp()
        return (features + model.table.weight[None])[0, rank].square().sum()

    both.backward(loss)


def looking(*words):
    return lambda model, rank: model(words[rank % len(words)])


@every_stage
@everywhere
def test_only_the_filled_rows_of_a_dense_gradient_travel(stage):
    both = Both(Lookup(), stage)
    few, many = looking([1, 1, 20_000], [1, 7], []), looking([3], list(range(15_000)))
    for losses, clear in (
        ([few], False),
        ([looking([], [9]), looking([4], [])], True),
        ([few], True),
    ):
        both.backward(*losses)
        assert not both.module.table.weight.grad.is_sparse
        report = mw.comm_analyse(both.model)
        received = sum(row.bytes for row in report.rows if row.phase == "gradients")
        assert (received < 10_000) != (stage > 0 and job.current().transport.shares_memory)
        both.update(clear)
    both.backward(many)
    both.update()
