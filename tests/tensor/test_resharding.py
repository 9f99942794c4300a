import math
import random

import pytest
import torch

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.comm import job
from meshwright.layout.placements import to_placements
from tests.comm.test_transfer import MESHES
from tests.support import BOTH, on_ranks
from tests.support.simulation import block, random_layout
from tests.support.training import assert_close


def elements(layout, rank):
    place = layout.mesh.coordinate(rank)
    numbered = torch.arange(math.prod(layout.shape)).view(layout.shape)
    return set() if place is None else set(block(numbered, layout, place).flatten().tolist())


def random_pair(chance, reductions):
    shape = [chance.choice([1, 2, 3, 5, 6, 8, 12]) for _ in range(chance.randrange(1, 4))]
    first = chance.choice(MESHES)
    meshes = first, first if chance.random() < 0.5 else chance.choice(MESHES)
    return [random_layout(chance, mesh, shape, reductions) for mesh in meshes]


def received_by(action, *args):
    transport = job.current().transport
    before = transport.received_bytes
    result = action(*args)
    return result, transport.received_bytes - before


@on_ranks(4, transports=BOTH)
def test_a_rank_receives_exactly_the_elements_that_it_lacks():
    chance = random.Random(0)
    for _ in range(300):
        source, target = random_pair(chance, reductions=())
        value = torch.arange(math.prod(source.shape), dtype=torch.float32).view(source.shape)
        tensor = mw.shard_tensor(value, source.mesh, to_placements(source))
        moved, received = received_by(mw.reshard, tensor, target.mesh, to_placements(target))
        wanted = elements(target, mw.rank())
        assert received == 4 * len(wanted - elements(source, mw.rank())), (source, target)
        assert set(moved.to_local().flatten().tolist()) == wanted
        assert (moved is tensor) == (source is target)
        assert moved.shape == value.shape


@on_ranks(3, 4, transports=BOTH)
def test_a_reduction_receives_the_least_that_it_can():
    count = mw.world_size()
    mesh = mw.ProcessMesh(list(range(count)))
    tensor = mw.shard_tensor(torch.ones(1200, 60), mesh, [Partial()])
    others = tensor.nbytes * (count - 1) // count
    assert received_by(mw.reshard, tensor, mesh, [Shard(1)])[1] == others
    assert received_by(mw.reshard, tensor, mesh, [Replicate()])[1] == 2 * others
    rows = mw.reshard(tensor, mesh, [Shard(0)])
    assert received_by(mw.reshard, rows, mesh, [Partial("min")])[1] == 0


@on_ranks(4, transports=BOTH)
def test_values_and_gradients_survive_any_pair_of_layouts():
    chance = random.Random(1)
    for _ in range(120):
        source, target = random_pair(chance, reductions=("sum", "max", "min"))
        torch.manual_seed(0)
        value = torch.randn(source.shape, requires_grad=True)
        tensor = mw.shard_tensor(value, source.mesh, to_placements(source))
        moved = mw.reshard(tensor, target.mesh, to_placements(target))
        assert (moved.process_mesh, moved.placements) == (target.mesh, to_placements(target))
        assert_close(moved, value)
        moved.square().sum().backward()
        assert_close(tensor.grad, 2 * value)
        assert tensor.grad.process_mesh == source.mesh


@on_ranks(6, transports=["auto", pytest.param("gloo", marks=pytest.mark.long)])
def test_awkward_layouts_keep_the_global_value():
    value = -torch.arange(1.0, 16).view(5, 3)
    four, odd = mw.ProcessMesh([0, 1, 2, 3]), mw.ProcessMesh([[2, 4, 5], [0, 1, 3]])
    stops = [
        (four, [Shard(-1)]),
        (four, [Shard(0)]),
        (four, [Partial("max")]),
        (mw.ProcessMesh([0]), [Replicate()]),
        (mw.ProcessMesh([1]), [Shard(0)]),
        (odd, [Shard(1), Shard(0)]),
        (odd, [Shard(0), Shard(0)]),
        (odd, [Partial("max"), Partial()]),
    ]
    tensor = mw.shard_tensor(value, *stops[-1])
    for mesh, placements in stops:
        tensor = mw.reshard(tensor, mesh, placements)
        for made in tensor, mw.shard_tensor(value, mesh, placements):
            assert made.tolist() == value.tolist()
            assert mw.rank() in mesh or made.to_local().numel() == 0


@on_ranks(3, transports=BOTH)
def test_every_dtype():
    mesh = mw.ProcessMesh([0, 1, 2])
    names = (
        "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
    )
    for name in *names.split(), "complex64", "complex128", "float8_e4m3fn", "float8_e5m2":
        value = torch.arange(35).view(5, 7).remainder(4).to(getattr(torch, name))
        tensor = mw.shard_tensor(value, mesh, [Shard(0)])
        ordered = [] if value.is_complex() else [Partial("max"), Shard(0), Partial("min")]
        for placement in Shard(1), Partial(), Shard(0), *ordered, Replicate(), Partial():
            tensor = mw.reshard(tensor, mesh, [placement])
            assert (tensor.dtype, tensor.tolist()) == (value.dtype, value.tolist()), placement


@on_ranks(4)
def test_each_rank_may_work_on_a_sub_mesh_of_its_own():
    mesh = mw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])["tp"]
    value = torch.arange(5.0) + mw.rank() // 2
    tensor = mw.shard_tensor(value, mesh, [Shard(0)])
    assert (tensor.sum().item(), tensor.tolist()) == (value.sum(), value.tolist())
    assert mw.dtensor_from_local(tensor.to_local(), mesh, [Shard(0)]).tolist() == value.tolist()


@on_ranks(2)
def test_a_result_shares_no_memory_with_its_source():
    mesh, value = mw.ProcessMesh([0, 1]), torch.ones(4)
    tensor = mw.shard_tensor(value, mesh, [Replicate()])
    for result in (
        mw.unshard_dtensor(tensor),
        *(mw.reshard(tensor, mesh, [p]) for p in (Shard(0), Partial())),
    ):
        result.zero_()
    assert tensor.tolist() == [1] * 4
    mw.shard_tensor(value, mesh[0], [Replicate()]).zero_()
    assert mw.unshard_dtensor(value) is value
    assert value.all()


@on_ranks(2)
def test_bad_input_shows_the_values_and_a_fix():
    mesh = mw.ProcessMesh([0, 1], ["x"])
    tensor = mw.shard_tensor(torch.ones(4, 3), mesh, [Shard(0)])
    cases = [
        (TypeError, r"Tensor of shape \(4,\).\nMake one first", (torch.ones(4), mesh, [Shard(0)])),
        (
            ValueError,
            r"2 entries, but mesh \(x=2\) has 1 axis.\nGive one",
            (tensor, mesh, [Shard(0)] * 2),
        ),
        (
            ValueError,
            r"Shard\(2\) .* \(4, 3\).\nUse a dimension from -2 to 1",
            (tensor, mesh, [Shard(2)]),
        ),
        (
            ValueError,
            "names rank 5, but the job has ranks 0 to 1",
            (tensor, mw.ProcessMesh([0, 5]), [Shard(0)]),
        ),
        (TypeError, "must be a list", (tensor, mesh, Shard(0))),
        (TypeError, "is not a placement", (tensor, mesh, [[Shard(0)]])),
        (TypeError, "must be a ProcessMesh", (tensor, [0, 1], [Shard(0)])),
        (TypeError, "a mesh and placements", (tensor, mesh)),
        (ValueError, "has 2 dimensions", (tensor, mw.DistAttr(mesh, ["x"]))),
    ]
    for kind, message, arguments in cases:
        with pytest.raises(kind, match=message) as caught:
            mw.reshard(*arguments)
        assert isinstance(caught.value, mw.MeshwrightError)
    with pytest.raises(mw.LayoutError, match="no axis 'y'"):
        mw.DistAttr(mesh, ["y", None])
    with pytest.raises(mw.LayoutError, match="repeats an axis"):
        mw.DistAttr(mesh, ["x", "x"])
    with pytest.raises(mw.LayoutError, match="no reduction 'avg'"):
        Partial("avg")
