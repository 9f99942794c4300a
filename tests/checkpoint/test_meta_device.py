import functools

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.checkpoint import stand_ins
from tests.checkpoint.support import Net, assert_equal, on_meta, refused
from tests.support import models, on_ranks
from tests.support.training import Twins, assert_same_state, mlp, momentum, pairs


def layers():
    return nn.ModuleList(
        [
            nn.Embedding(7, 5, padding_idx=2),
            nn.Conv2d(2, 5, 3),
            nn.BatchNorm2d(5),
            nn.LSTM(3, 4),
            nn.PReLU(),
            nn.Linear(1, 2, dtype=torch.bfloat16),
            nn.MultiheadAttention(4, 2),
        ]
    )


@pytest.mark.parametrize("room", [0, stand_ins.HELD_BYTES])
@on_ranks(2, 3)
def test_values_are_those_that_rank_zero_would_have_built(room):
    torch.manual_seed(0)
    expected, module = layers(), on_meta(layers)
    after = torch.rand(1)
    torch.manual_seed(mw.rank())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_ins, "HELD_BYTES", room)
        mw.to_static(module)
    assert_equal(module.state_dict(), expected.state_dict())
    assert (torch.rand(1) == after) == (mw.rank() == 0)


def materialised(name):
    module = on_meta(models.build, name)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_ins, "HELD_BYTES", 1000 * (mw.world_size() - 1))
        mw.to_static(module)
    tensors = dict(module.state_dict()) | dict(module.named_buffers())
    return {name: mw.unshard_dtensor(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", models.MODELS)
def test_a_models_own_initialiser_runs_and_gives_the_same_values_on_any_ranks(ranks, name):
    alone, built = materialised(name), models.build(name)
    assert_equal(ranks(3).run(materialised, name)[2], alone)
    assert_equal({n: alone[n] for n, _ in built.named_buffers()}, dict(built.named_buffers()))
    for key, tensor in built.state_dict().items():
        if tensor.numel() > 500:
            assert 0.8 < alone[key].std() / tensor.std() < 1.25, key


@pytest.mark.parametrize("pins", [{}, {"tp": 3}, {"sharding": 3}, {"capture": "off"}], ids=str)
@on_ranks(3)
def test_a_model_from_the_meta_device_trains_as_one_that_was_built(pins):
    reference, module = mlp(), on_meta(mlp)
    Twins(module, F.mse_loss, reference=reference, **pins).train(pairs())


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(4)
def test_a_sharded_model_from_the_meta_device_trains_as_one_that_was_built(stage, tmp_path):
    adagrad = functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)
    reference, module = mlp(), on_meta(mlp)
    mesh = mw.ProcessMesh([[0, 1], [2, 3]]) if stage > 1 else None
    optimizer = adagrad(module.parameters())
    if stage == 2:
        mw.export(tmp_path, reference)
        mw.load_pretrained(module, tmp_path)
    sharded = mw.sharded_data_parallel(module, optimizer, stage, mesh=mesh)
    for model, optimizer in sharded, (reference, adagrad(reference.parameters())):
        for x, y in pairs():
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(module, reference)


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.register_buffer("positions", torch.arange(4), persistent=False)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)
        self.scale = torch.tensor(0.5)


@on_ranks(2)
def test_what_nothing_initialised_is_listed_and_init_fn_may_set_it_in_any_way(tmp_path):
    def in_part(part):
        if isinstance(part, Computed):
            part.gain[:3] = 1
            part.positions[1:] = 1

    def in_full(part):
        if isinstance(part, Computed):
            part.gain.data = torch.ones(4)
            part.positions = torch.arange(4)
            part.mask.numpy()[:] = expected.mask.numpy()
            part.scale.fill_(0.5)
        else:
            part.weight = nn.Parameter(torch.eye(4))
            part.bias.data.mul_(0).add_(part.weight[1])

    expected, module = Computed(), on_meta(Computed)
    expected.layer.load_state_dict({"weight": torch.eye(4), "bias": torch.eye(4)[1]})
    parameters = list(module.parameters())
    for init_fn in None, in_part:
        with refused("never initialised: gain, positions, mask, scale"):
            mw.to_static(module, init_fn=init_fn)
        assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    mw.to_static(module, init_fn=in_full)
    assert list(map(id, module.parameters())) == list(map(id, parameters))
    assert_equal(
        [module.state_dict(), *module.buffers(), module.scale],
        [expected.state_dict(), *expected.buffers(), expected.scale],
    )
    # An initialiser cannot overwrite what the weights gave.
    torch.manual_seed(0)
    given, module = Computed(), on_meta(Computed)
    given.gain.data += 1
    mw.export(tmp_path, given)
    with refused("never initialised: positions, mask, scale"):
        mw.to_static(module, weights=tmp_path)
    mw.to_static(module, weights=tmp_path, init_fn=in_full)
    assert torch.equal(module.positions, given.positions)
    assert_equal(module.state_dict(), given.state_dict())


@on_ranks(2)
def test_tensors_that_have_values_keep_them():
    def zero(part):
        for parameter in part.parameters():
            parameter.zero_()

    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, device="meta"))
    weight = module[0].weight.clone()
    mw.to_static(module, init_fn=zero)
    assert_equal([module[0].weight, module[1].weight], [weight, torch.zeros(3, 3)])


@on_ranks(2)
def test_mistakes_are_refused_on_all_ranks():
    with refused("differ in what is on the meta device: bias, weight"):
        mw.to_static(nn.Linear(2, 2, device="meta" if mw.rank() else "cpu"))
    with refused("init_fn is 3"):
        mw.to_static(on_meta(Net), init_fn=3)
    module = on_meta(Net)
    module.tied.weight = nn.Parameter(module.middle.weight.T)
    with refused("middle.weight and tied.weight are two parameters in the same memory"):
        mw.to_static(module)
    module = on_meta(mlp)
    with pytest.raises((ZeroDivisionError, mw.RankError)):
        mw.to_static(module, init_fn=lambda part: 1 / mw.rank())
    assert all(parameter.is_meta for parameter in module.parameters())


def growth_while(call):
    """In bytes, by the kernel's own high-water mark."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = psutil.Process().memory_info().rss
    call()
    with open("/proc/self/status") as file:
        return next(int(n.split()[1]) * 1024 for n in file if n.startswith("VmHWM")) - before


def memory_of_a_large_model(path):
    def draw_all(part):
        for parameter in part.parameters() if isinstance(part, nn.Sequential) else ():
            nn.init.trunc_normal_(parameter[:2])

    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(96)))

    module, other = build(), build()
    mw.sharded_data_parallel(small := on_meta(mlp), momentum(small))  # imports take memory too
    return [
        growth_while(lambda: mw.sharded_data_parallel(module, momentum(module), init_fn=draw_all)),
        growth_while(lambda: mw.export(path, module)),
        growth_while(lambda: mw.to_static(other, weights=path)),
    ]


@pytest.mark.long
def test_no_rank_ever_holds_the_whole_model(tmp_path):
    size = 96 * 4 << 20
    for initialising, exporting, loading in mw.spawn(memory_of_a_large_model, 4, [tmp_path]):
        assert initialising < size * 0.5
        assert exporting < size * 0.1
        assert loading < size * 0.35
