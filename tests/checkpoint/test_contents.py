import argparse
import collections
import datetime
import fractions
import pathlib
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import meshwright as mw
from meshwright.checkpoint import files, manifest
from tests.checkpoint.support import Net, Run, assert_equal, whole
from tests.support import on_ranks

VALUES = {
    "numbers": [1, -(2**70), 0.1, float("inf"), 2j, True, None, np.float32(0.5)],
    "texts": ["", "naïve \N{SNOWMAN}", "\ud800", b"\0\xff", pathlib.Path("a/b")],
    "containers": [(1, [2]), {3}, {4: 5, "$tensor": 6}, collections.deque([7], 3), range(8)],
    "others": [argparse.Namespace(rate=1), datetime.date(2020, 1, 2), fractions.Fraction(1, 3)],
    "torch": [torch.bfloat16, torch.Size([1]), torch.device("cpu"), collections.Counter("aab")],
}


def test_plain_values_come_back_with_their_types(tmp_path):
    mw.save(tmp_path, VALUES)
    assert repr(mw.load(tmp_path, {})) == repr(VALUES)


def test_tensors_of_any_dtype_and_strides_come_back_and_the_files_are_safetensors(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    tensors = {str(dtype): base.to(dtype) for dtype in (*files.CODES, torch.complex128)}
    tensors |= {"turned": base.T, "scalar": base[1, 1], "empty": base[:0], "part": base[:, 1::2]}
    tensors |= {"expanded": base[0].expand(2, 4), "conjugate": (base * 1j).conj()}
    mw.save(tmp_path, {"all": tensors})
    targets = {name: torch.zeros(t.shape).to(t.dtype) for name, t in tensors.items()}
    assert mw.load(tmp_path, {"all": targets}) == {}
    for loaded in targets, mw.load(tmp_path, {"all": None})["all"]:
        assert {n: (t.dtype, t.tolist()) for n, t in loaded.items()} == {
            n: (t.dtype, t.tolist()) for n, t in tensors.items()
        }
    assert torch.equal(load_file(next(tmp_path.glob("*/rank-*")))["all/turned"], base.T)


def random_layout(chance, ndim):
    ranks = chance.sample(range(4), chance.choice([1, 2, 3, 4, 4]))
    mesh = mw.ProcessMesh([ranks[:2], ranks[2:]] if chance.random() < len(ranks) // 4 else ranks)
    choices = [mw.Replicate(), mw.Partial(), mw.Partial("max"), *map(mw.Shard, range(ndim))]
    return mesh, [chance.choice(choices) for _ in range(mesh.ndim)]


@on_ranks(4)
def test_any_layout_loads_into_any_other(tmp_path):
    chance, expected, saved, targets = random.Random(0), [], [], []
    while len(expected) < 60:
        shape = [chance.choice([0, 1, 2, 5, 7, 7]) for _ in range(chance.randrange(4))]
        value = torch.arange(1.0, np.prod(shape) + 1).view(shape)
        layouts = [random_layout(chance, len(shape)) for _ in range(2)]
        if any({*placements} == {mw.Partial(), mw.Partial("max")} for _, placements in layouts):
            continue
        pair = [
            mw.shard_tensor(value * sign, *at) for sign, at in zip((1, -1), layouts, strict=True)
        ]
        # Flattening gives shards that are no single block.
        pair = [t.flatten() for t in pair] if chance.random() < 0.3 else pair
        expected.append(value.view(pair[0].shape))
        saved.append(pair[0])
        targets.append(pair[1])
    mw.save(tmp_path, {"tensors": saved})
    mw.load(tmp_path, {"tensors": targets})
    assert_equal(targets, expected)
    assert_equal(mw.load(tmp_path, {"tensors": None})["tensors"], expected)


@pytest.mark.parametrize("how", ["parallel", 3, {"dp": 3, "sharding": 0}], ids=str)
@on_ranks(3)
def test_replicated_and_tied_data_is_written_once_and_by_all_ranks(how, tmp_path):
    run = Run(how).train(1)
    mw.save(tmp_path, {"model": run.model})
    written = [load_file(path) for path in tmp_path.glob("*/rank-*")]
    tensors = *run.module.parameters(), *run.module.buffers()
    assert len(written) == 3
    assert sum(t.numel() for file in written for t in file.values()) == sum(
        t.numel() for t in tensors
    )


@on_ranks(2)
def test_a_rank_reads_only_its_own_part(tmp_path):
    tensor = mw.shard_tensor(torch.randn(8, 1 << 18), mw.ProcessMesh([0, 1]), [mw.Shard(0)])
    mw.save(tmp_path, {"wanted": mw.unshard_dtensor(tensor), "other": torch.ones(1 << 20)})
    target, sizes, usual = torch.zeros_like(tensor), [], files.checksum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "checksum", lambda data: (sizes.append(len(data)), usual(data))[1])
        mw.load(tmp_path, {"wanted": target})
    assert_equal(target, tensor)
    assert 0.5 <= sum(sizes) / tensor.nbytes < 0.51


@on_ranks(2)
def test_what_differs_among_ranks_is_kept_for_each(tmp_path):
    torch.manual_seed(0)
    table, other = nn.Embedding(500, 100), nn.Embedding(500, 100)
    table.weight.data[3, 1] = mw.rank()
    generator = torch.Generator().manual_seed(mw.rank())
    mw.save(tmp_path, {"table": table, "seen": mw.rank(), "generator": generator})
    fresh = torch.Generator()
    assert mw.load(tmp_path, {"table": other, "generator": fresh}) == {"seen": mw.rank()}
    assert_equal([other.weight, fresh.get_state()], [table.weight, generator.get_state()])


@on_ranks(2)
def test_each_ranks_random_streams_go_on(tmp_path):
    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(mw.rank())
    mw.save(tmp_path, {})
    expected = draw()
    mw.load(tmp_path, {})
    assert draw() == expected


def test_optimizer_state_goes_by_name_and_the_loss_scale_is_kept(tmp_path):
    run, scaler = Run("plain").train(2), torch.amp.GradScaler("cpu", init_scale=8.0)
    mw.save(tmp_path, run.state | {"scaler": scaler})
    backwards = lambda module: torch.optim.AdamW([*module.parameters()][::-1])  # noqa: E731
    other, scaler = Run("plain", seed=1, optimizer=backwards), torch.amp.GradScaler("cpu")
    mw.load(tmp_path, other.state | {"scaler": scaler})
    assert_equal(other.snapshot(), run.snapshot())
    assert scaler.get_scale() == 8


class Counting(Net):
    count = 0

    def get_extra_state(self):
        return {"count": self.count, "sum": torch.tensor(self.count)}

    def set_extra_state(self, state):
        self.count = state["count"] + int(state["sum"])


def test_extra_state_goes_through_the_module_and_compiling_changes_no_name(tmp_path):
    module, other = Counting(), Counting()
    module.count, module.first = 3, torch.compile(module.first, backend="eager")
    mw.save(tmp_path, {"models": [torch.compile(module, backend="eager")]})
    mw.load(tmp_path, {"models": [other]})
    assert other.count == 6
    assert_equal(list(other.parameters()), list(module.parameters()))
    assert list(manifest.read(tmp_path).entries) == ["models/0"]


def staged(first, second, seed):
    """Two layers on sub-meshes, as the stages of a pipeline hold them."""
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    for layer, ranks in zip(module, (first, second), strict=True):
        if ranks:
            mesh = mw.ProcessMesh(ranks)
            layer.weight = mw.shard_tensor(layer.weight, mesh, [mw.Shard(0)])
            mw.shard_layer(layer, mesh)
    return {"model": module, "optimizer": torch.optim.AdamW(module.parameters())}


def update(state):
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().sin()
    state["optimizer"].step()
    return whole([state["model"].state_dict(), state["optimizer"].state_dict()["state"]])


@pytest.mark.parametrize("wait", [True, False])
@on_ranks(3)
def test_parameters_on_sub_meshes_are_saved_loaded_and_exported(wait, tmp_path):
    state = staged([0], [1, 2], seed=0)
    weights = update(state)[0]
    mw.save(tmp_path, state, wait)
    mw.export(tmp_path, state["model"])
    expected = update(state)
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(weights))
    for stages in ([0], [1, 2]), ([2, 1], [0]), (None, None):
        other = staged(*stages, seed=1)
        mw.load_pretrained(other["model"], tmp_path)
        assert_equal(other["model"].state_dict(), weights)
        other = staged(*stages, seed=1)
        mw.load(tmp_path, other)
        torch.testing.assert_close(update(other), expected)
        weight = other["model"][1].weight
        if stages[1] and mw.rank() not in stages[1]:
            assert not other["optimizer"].state[weight]["exp_avg"].to_local().numel()
