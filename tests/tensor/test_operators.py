"""Eager operators on real ranks."""

import copy
import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.comm import job
from tests.support import BOTH, on_ranks
from tests.support.training import assert_close, assert_same_state, mlp
from tests.tensor import operator_database


def line():
    return mw.ProcessMesh(list(range(mw.world_size())), ["x"])


def split(data, dim=0):
    return mw.shard_tensor(data, line(), [Shard(dim)])


def everyones(item):
    return job.current().transport.gather_objects(item, "test")


@on_ranks(2, transports=BOTH)
def test_a_partial_is_reduced_before_anything_that_is_not_linear():
    assert (split(torch.arange(10.0)).sum() + 10).item() == 55

    def partial():
        return mw.dtensor_from_local(torch.tensor([3.0, -5.0][mw.rank()]), line(), [Partial()])

    assert [t.item() for t in (partial().relu(), partial().square(), partial())] == [0, 4, -2]
    assert [t.item() for t in (partial().relu_(), partial().square_(), partial().add_(1))] == [
        0,
        4,
        -1,
    ]
    assert [t.item() for t in (partial() * partial(), partial() / 0, (partial() / 4).long())] == [
        4,
        -torch.inf,
        0,
    ]
    assert (2 * partial() - partial()).placements == [Partial()]
    assert (bool(partial() + 2), float(partial()), partial().tolist(), partial().numpy()) == (
        False,
        -2,
        -2,
        -2,
    )


@on_ranks(2, 4, transports=BOTH)
def test_a_mean_counts_globally():
    assert split(torch.arange(12.0).view(3, 4)).mean().item() == 5.5
    assert split(torch.arange(4.0).view(1, 4)).mean().item() == 1.5
    rows = [3, 3, 3, 1][-mw.world_size() :]
    uneven = mw.dtensor_from_local(
        torch.full((rows[mw.rank()], 2), float(mw.rank())), line(), [Shard(0)]
    )
    expected = torch.cat([torch.full((count, 2), float(rank)) for rank, count in enumerate(rows)])
    assert uneven.shape == (sum(rows), 2)
    assert_close(
        F.mse_loss(uneven, split(expected.flip(0))), F.mse_loss(expected, expected.flip(0))
    )


@on_ranks(3, transports=BOTH)
def test_cross_entropy_where_a_rank_holds_only_ignored_labels():
    torch.manual_seed(0)
    scores, labels = (
        torch.randn(7, 5, requires_grad=True),
        torch.tensor([-100, -100, -100, 1, -100, 4, 0]),
    )
    ours = split(scores)
    for tensor, target in (scores, labels), (ours, split(labels)):
        F.cross_entropy(tensor, target).backward()
    assert_close(F.cross_entropy(ours, labels), F.cross_entropy(scores, labels))
    assert_close(ours.grad, scores.grad)
    assert ours.grad.placements == [Shard(0)]


@on_ranks(4, transports=BOTH)
def test_views_have_the_reference_values_and_writes_reach_their_bases():
    views = [
        lambda t: t.view(16, 6),
        lambda t: t.flatten(),
        lambda t: t[5],
        lambda t: t[1:9:3, 2:],
        lambda t: t.t()[3, 1:],
        lambda t: t.diagonal(),
        lambda t: t.unbind(1)[2],
        lambda t: t.split([5, 7])[1].unsqueeze(0),
        lambda t: t.detach().view(3, 4, 8).permute(2, 0, 1)[1],
    ]
    for placement in Shard(0), Shard(1), Partial(), Replicate():
        plain = torch.arange(96.0).view(12, 8)
        bases = plain, mw.shard_tensor(plain, line(), [placement])
        pairs = [[view(base) for base in bases] for view in views]
        for step, pair in enumerate([*pairs, bases]):
            for tensor in pair:
                tensor.mul_(-1).add_(step)
            for expected, actual in *pairs, bases:
                assert_close(actual, expected)
        assert bases[1].placements == [placement]
    assert_close(split(torch.arange(1536.0).view(6, 256)).flatten(), torch.arange(1536.0))
    with pytest.raises(mw.OperatorError, match="cannot reach its base"):
        split(torch.ones(8)).unfold(0, 2, 2).zero_()


@on_ranks(3)
def test_indexing_reads_and_writes():
    plain = torch.arange(35.0).view(7, 5)
    ours = split(plain)
    for key in 3, (slice(2, 6), 1), plain > 20, torch.tensor([6, 0]), (..., [0, 4]), (None, -1):
        assert_close(ours[key], plain[key])
        plain[key] = -plain[key]
        ours[key] = -ours[key]
        assert_close(ours, plain)
    assert_close(ours.t_().unsqueeze_(0), plain.t_().unsqueeze_(0))
    assert_close(torch.add(ours, 1, out=torch.empty_like(ours)), plain + 1)


@pytest.mark.parametrize("same_seed", [True, False])
@on_ranks(4, transports=BOTH)
def test_replicas_draw_alike_and_shards_apart(same_seed):
    mesh = mw.ProcessMesh([[0, 1], [2, 3]])
    ones = mw.shard_tensor(torch.ones(2, 200), mesh, [Shard(0), Replicate()])
    for draw in (
        F.dropout,
        torch.rand_like,
        lambda t: t.clone().normal_(),
        lambda t: torch.bernoulli(t / 2),
    ):
        draws = []
        for _ in range(2):
            torch.manual_seed(0 if same_seed else mw.rank())
            draws.append(everyones(draw(ones).to_local().tolist()))
        first, replica, second, _ = draws[0]
        assert first == replica != second
        assert draws[0] == draws[1] != everyones(draw(ones).to_local().tolist())
    leaf = ones.clone().requires_grad_()
    dropped = checkpoint(lambda t: F.dropout(t).square(), leaf, use_reentrant=False)
    dropped.sum().backward()
    assert_close(leaf.grad, 2 * mw.unshard_dtensor(dropped))


@on_ranks(3, transports=BOTH)
def test_batch_norm_where_a_rank_holds_nothing():
    values = [[0.0], [4.0, 4.0, 4.0], []]
    local = torch.tensor(values[mw.rank()])[:, None].requires_grad_()
    plain = torch.tensor([0.0, 4, 4, 4])[:, None].requires_grad_()
    layer, reference = (
        mw.shard_layer(nn.BatchNorm1d(1, momentum=1), line()),
        nn.BatchNorm1d(1, momentum=1),
    )
    weights = torch.tensor([[1.0], [2], [3], [5]])
    (layer(mw.dtensor_from_local(local, line(), [Shard(0)])) * weights).sum().backward()
    (reference(plain) * weights).sum().backward()
    assert layer.running_mean.item() == 3
    assert_same_state(layer, reference)
    assert_close(layer.weight.grad, reference.weight.grad)
    assert_close(torch.cat(everyones(local.grad)), plain.grad)


@on_ranks(2, transports=BOTH)
def test_printing_never_communicates():
    tensors = (
        split(torch.arange(5.0)),
        split(torch.ones(3)).sum(),
        mw.shard_tensor([1], line()[1], [Shard(0)]),
    )
    if mw.rank() == 0:
        assert repr(tensors[0]) == "DistTensor([5/x] on (x=2), local=tensor([0., 1., 2.]))"
        assert "sum(x)" in f"{tensors[1]}" == str(tensors[1])
        assert "not on this rank" in str(tensors[2])
        assert "rank 1" in str(mw.show_layout(tensors[0]))
    job.current().transport.barrier()


@on_ranks(3)
def test_autocast():
    torch.manual_seed(0)
    x, weight = torch.randn(7, 5), torch.randn(5, 3, requires_grad=True)
    ours = mw.shard_tensor(weight, line(), [Shard(1)])
    with torch.autocast("cpu", torch.bfloat16):
        results = [(x @ w).softmax(0) for w in (ours, weight)]
    torch.testing.assert_close(mw.unshard_dtensor(results[0]), results[1])
    for result in results:
        result[0].sum().backward()
    torch.testing.assert_close(mw.unshard_dtensor(ours.grad), weight.grad, rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["SGD", "AdamW", "NAdam", "RMSprop", "Adadelta", "Adafactor", "Muon"]
)
@on_ranks(3)
def test_stock_optimizers_and_clipping(name):
    variants = [{}] if name == "Muon" else [{}, {"foreach": True}]
    for options in [*variants, {"fused": True}] if name in ("SGD", "AdamW") else variants:
        torch.manual_seed(0)
        x, plain = torch.randn(4, 5), [nn.Parameter(torch.randn(5, 5)) for _ in range(4)]
        placements = Shard(0), Shard(1), Replicate()
        ours = [mw.shard_tensor(p, line(), [at]) for p, at in zip(plain, placements, strict=False)]
        ours.append(copy.deepcopy(plain[-1]))
        for weights, inputs in (plain, x), (ours, split(x)):
            optimizer = getattr(torch.optim, name)(weights, lr=0.01, **options)
            for _ in range(3):
                optimizer.zero_grad()
                torch.linalg.multi_dot([inputs, *weights]).square().mean().backward()
                nn.utils.clip_grad_norm_(weights, 1.0, foreach=options.get("foreach"))
                optimizer.step()
        # Muon orthogonalises in bfloat16, where a product that is split rounds differently.
        tolerances = {"rtol": 0, "atol": 2e-3} if name == "Muon" else {}
        torch.testing.assert_close([mw.unshard_dtensor(p) for p in ours], plain, **tolerances)


@on_ranks(2)
def test_what_would_lose_data_is_refused():
    tensor = split(torch.ones(4))
    with pytest.raises(mw.OperatorError, match="unshard_dtensor"):
        torch.save(tensor, io.BytesIO())
    with pytest.raises(mw.OperatorError, match="resize_"):
        tensor.resize_(9)
    with pytest.raises(mw.LayoutError, match=r"(?s)different meshes.*\[1, 0\].*mw.reshard"):
        tensor + mw.shard_tensor(torch.ones(4), mw.ProcessMesh([1, 0]), [Shard(0)])


@on_ranks(2)
def test_a_distributed_module_can_change_its_dtype():
    module = mw.shard_layer(mlp(), line()).double()
    assert_close(
        module(split(torch.ones(3, 5).double())), mlp().double()(torch.ones(3, 5).double())
    )


@pytest.mark.parametrize("part", range(4))
@on_ranks(3)
def test_a_sample_of_pytorch_s_operator_database(part):
    for name in random.Random(0).sample(sorted(operator_database.entries()), 80)[part::4]:
        verdict, detail = operator_database.check(name, samples=3)
        assert verdict not in ("wrong", "crashed"), (name, detail)


@on_ranks(3)
def test_a_list_operator_writes_through_all_views_of_one_base():
    tensor = split(torch.zeros(6))
    torch._foreach_add_([tensor[0], tensor[1], tensor[4:]], 1)
    assert tensor.tolist() == [1, 1, 0, 0, 1, 1]


@on_ranks(2)
def test_scaling_a_partial_does_not_overflow_its_terms():
    terms = split(torch.tensor([[3e4], [-2.9e4]]).half()).sum(0)
    assert (terms * 4).item() == 4032
    assert (terms.float() * torch.tensor(torch.inf)).item() == torch.inf


@on_ranks(2)
def test_global_settings_are_honoured():
    tensor = split(torch.arange(4))
    assert (tensor / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (tensor / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.inference_mode():
        views = tensor[3], tensor.view(2, 2).t(), tensor.detach(), tensor.reshape(2, 2)[0]
        assert [view.sum().item() for view in views] == [3, 6, 6, 1]
    assert copy.copy(tensor).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[0] = 1


@on_ranks(2)
def test_clipping_reaches_over_several_meshes():
    weights = [mw.shard_tensor([0.0], line()[rank], [Shard(0)]) for rank in range(2)]
    for weight, slope in zip(weights, (3, 4), strict=True):
        weight.requires_grad = True
        (slope * weight).sum().backward()
        assert weight.grad.placements == [Shard(0)]
    assert nn.utils.clip_grad_norm_(weights, 1.0) == 5
    assert [weight.grad.item() for weight in weights] == pytest.approx([0.6, 0.8])
