import numpy as np
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.comm import job
from tests.support import BOTH, on_ranks
from tests.support.training import assert_close, mlp, momentum

LINE = mw.ProcessMesh([0, 1, 2], ["x"])
GRID = mw.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])


@on_ranks(3)
def test_the_lowest_rank_s_data_wins():
    for data in [mw.rank()] * 4, np.full(4, mw.rank()), torch.full((4,), mw.rank()):
        for placement in Shard(0), Replicate(), Partial():
            assert mw.shard_tensor(data, LINE, [placement]).tolist() == [0] * 4
    with pytest.raises(mw.ArgumentError, match="makes no tensor"):
        mw.shard_tensor("text", LINE, [Shard(0)])


@on_ranks(3)
def test_a_parameter_gives_a_parameter_and_a_result_stays_connected():
    weight = nn.Parameter(torch.ones(4))
    assert isinstance(mw.shard_tensor(weight, LINE, [Shard(0)]), nn.Parameter)
    mw.shard_tensor(3 * weight, LINE, [Shard(0)]).sum().backward()
    assert type(weight.grad) is torch.Tensor
    assert weight.grad.tolist() == [3] * 4


@on_ranks(4)
def test_a_dist_attr_is_accepted_wherever_a_mesh_and_placements_are():
    attribute, ones = mw.DistAttr(GRID, [None, ["x", "y"]]), torch.ones(2, 8)
    other = mw.shard_tensor(ones, GRID, [Shard(0), Partial()])
    made = [
        mw.shard_tensor(ones, attribute),
        mw.shard_tensor(ones, dist_attr=attribute),
        mw.reshard(other, attribute),
        mw.reshard(other, dist_attr=attribute),
        mw.dtensor_from_local(ones[:, :2], attribute),
        mw.dtensor_from_local(ones[:, :2], dist_attr=attribute),
        mw.dtensor_from_fn(torch.ones, attribute, 2, 8),
        mw.dtensor_from_fn(torch.ones, 2, 8, dist_attr=attribute),
        mw.dtensor_from_fn(torch.ones, dist_attr=attribute, size=(2, 8)),
    ]
    for tensor in made:
        assert (tensor.placements, tensor.tolist()) == ([Shard(1), Shard(1)], ones.tolist())


@on_ranks(3)
def test_factories():
    factories = [
        lambda: torch.full((4, 2), 7),
        lambda: torch.ones(4, 2, dtype=torch.float64, requires_grad=True),
        lambda: torch.zeros(4, 2) + torch.arange(2),
        lambda: torch.randn(4, 2),
    ]
    for factory in factories:
        torch.manual_seed(0)
        expected = factory()
        for placement in Shard(-1), Partial(), Partial("min"):
            torch.manual_seed(mw.rank())
            tensor = mw.dtensor_from_fn(factory, LINE, [placement])
            assert_close(tensor, expected)
            assert (tensor.requires_grad, tensor.is_leaf) == (expected.requires_grad, True)
    with pytest.raises(mw.LayoutError, match="out of range"):
        mw.dtensor_from_fn(torch.zeros, LINE, [Shard(1)], 4)


@on_ranks(3)
def test_a_constant_factory_never_builds_the_whole_tensor():
    with torch.profiler.profile(profile_memory=True) as profile:
        tensor = mw.dtensor_from_fn(torch.ones, LINE, [Shard(0)], 3000, 100)
    assert max(event.cpu_memory_usage for event in profile.events()) == tensor.nbytes // 3


@on_ranks(4, transports=BOTH)
def test_pieces_may_be_uneven_over_two_axes_or_lie_on_some_ranks_alone():
    value = torch.arange(21.0).view(7, 3)
    piece = value.split([1, 4, 0, 2])[mw.rank()]
    tensor = mw.dtensor_from_local(piece, GRID, [Shard(0), Shard(0)])
    assert_close(tensor * 2 + mw.shard_tensor(value, GRID, [Shard(0), Shard(1)]), 3 * value)
    assert_close(mw.reshard(tensor, GRID, [Shard(0), Replicate()]), value)
    flat = mw.shard_tensor(value, GRID, [Shard(0), Shard(1)]).flatten()
    assert_close(mw.dtensor_from_local(flat.to_local(), GRID, flat.placements), value.flatten())
    only = mw.dtensor_from_local(value if mw.rank() == 2 else None, mw.ProcessMesh([2]), [Shard(1)])
    assert_close(only, value)


@on_ranks(3)
def test_pieces_that_do_not_fit_together():
    with pytest.raises(mw.LayoutError, match=r"Rank 1 holds a piece of shape \(2, 2\).*\(2, 1\)"):
        mw.dtensor_from_local(torch.ones(2, 1 + mw.rank()), LINE, [Shard(0)])
    with pytest.raises(mw.LayoutError, match="one mesh, dtype and ndim"):
        mw.dtensor_from_local(
            torch.ones(2).to([torch.int32, torch.float32][mw.rank() > 0]), LINE, [Shard(0)]
        )


@on_ranks(3)
def test_the_terms_of_a_partial_get_their_gradients():
    terms = torch.tensor([[1.0, 5, 2], [3, 5, 2], [2, 0, 2]], requires_grad=True)
    for op, reduce in ("sum", torch.sum), ("max", torch.amax), ("min", torch.amin):
        result = mw.dtensor_from_local(terms[mw.rank()], LINE, [Partial(op)])
        (actual,), (expected,) = (
            torch.autograd.grad(r.square().sum(), terms) for r in (result, reduce(terms, 0))
        )
        assert_close(actual[mw.rank()], expected[mw.rank()])


@on_ranks(3)
def test_shard_layer_keeps_ties_and_an_earlier_optimizer():
    def build():
        module = mlp(5, 5, 5)
        module[2].weight = module[0].weight
        return module, momentum(module)

    def by_rows(name, layer, mesh):
        if name == "0":
            layer.weight = mw.shard_tensor(layer.weight, mesh, [Shard(0)])

    (module, optimizer), (reference, reference_optimizer) = build(), build()
    assert mw.shard_layer(module, LINE, by_rows) is module
    assert module[2].weight is module[0].weight
    assert [p.placements for p in module.parameters()] == [[Shard(0)], [Replicate()], [Replicate()]]
    for each, update in (module, optimizer), (reference, reference_optimizer):
        each(torch.ones(2, 5)).square().sum().backward()
        update.step()
    assert_close(module[0].weight, reference[0].weight)
    assert all(p.grad.placements == p.placements for p in module.parameters())


@on_ranks(4)
def test_exchange_with_pytorch_s_dtensor():
    import torch.distributed.tensor as theirs

    value = torch.arange(15.0).view(5, 3)
    cases = [
        (mw.ProcessMesh([0, 1, 2, 3]), [Shard(0)]),
        (GRID, [Shard(0), Shard(0)]),
        (GRID, [Partial(), Shard(1)]),
        (mw.ProcessMesh([[3, 1], [0, 2]]), [Shard(1), Partial("max")]),
    ]
    for mesh, placements in cases:
        leaf = mw.shard_tensor(value, mesh, placements).requires_grad_()
        converted = mw.to_torch_dtensor(leaf)
        assert torch.equal(converted.full_tensor(), value)
        back = mw.from_torch_dtensor(converted)
        assert (back.placements, back.tolist()) == (placements, value.tolist())
        if Partial("max") not in placements:
            back.square().sum().backward()
            assert_close(leaf.grad, 2 * value)
    grid = converted.device_mesh
    average = theirs.DTensor.from_local(value * mw.rank(), grid, [theirs.Partial("avg")] * 2)
    assert_close(mw.from_torch_dtensor(average), 1.5 * value)
    job.current().transport.barrier()


@on_ranks(3)
def test_a_shard_fn_may_assign_to_data_but_must_assign():
    def by_data(_, layer, mesh):
        layer.weight.data = mw.shard_tensor(layer.weight.data, mesh, [Shard(0)])

    weight = mw.shard_layer(nn.Linear(2, 5), LINE, by_data).weight
    assert (weight.placements, weight.requires_grad) == ([Shard(0)], True)
    with pytest.raises(mw.ArgumentError, match="Assign it"):
        mw.shard_layer(
            nn.Linear(2, 5), LINE, lambda _, m, mesh: mw.shard_tensor(m.weight, mesh, [Shard(0)])
        )
