"""Every format that was ever released must open. The fixtures are never written again."""

import collections
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright.checkpoint import manifest, offline
from tests.checkpoint.support import assert_equal, whole

FIXTURES = Path(__file__).with_name("formats")
VALUES = {"step": 4, "log": {"best": (float("inf"), 2**70), "seen": collections.Counter("aab")}}


def run(**pins):
    """The fixtures hold this after 4 steps on 2 ranks. Its numbers depend on no random stream."""
    module = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5))
    module[3].weight = module[2].weight
    module.register_buffer("counts", torch.arange(3))
    for parameter in module.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view(parameter.shape) / 2
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    rows = torch.arange(96.0).cos().view(12, 8)
    loader = DataLoader(TensorDataset(rows[:, :3], rows[:, 3:]), batch_size=4)
    model, loader = mw.to_static(module, loader, nn.MSELoss(), optimizer, mw.Strategy(**pins))
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}


def train(state, steps):
    batches = (batch for _ in range(steps) for batch in state["loader"])
    for _, batch in zip(range(steps), batches, strict=False):
        state["model"](batch)
        state["schedule"].step()
    return whole(dict(state["model"].state_dict()))


def write_fixture(path):
    """For a new format: `mw.spawn(write_fixture, 2, [FIXTURES / str(number)])`."""
    state = run(dp=2, sharding=3)
    train(state, 4)
    grid = mw.shard_tensor(torch.arange(6).view(2, 3), mw.ProcessMesh([0, 1]), [mw.Shard(1)])
    mw.save(path, state | VALUES | {"flat": grid.flatten(), "rank": mw.rank()})


def resume(path, pins):
    state, flat = run(**pins), torch.zeros(6, dtype=torch.int64)
    values = mw.load(path, state | {"flat": flat})
    assert values == VALUES | {"rank": mw.rank()}
    assert_equal(flat, torch.arange(6))
    return train(state, 3)


@pytest.mark.filterwarnings("ignore:rank differed")
@pytest.mark.parametrize("number", range(1, manifest.FORMAT + 1))
def test_a_checkpoint_of_each_format_resumes_and_exports(ranks, number, tmp_path):
    path, reference = FIXTURES / str(number), run()
    saved, expected = train(reference, 4), train(run(), 7)
    assert offline.verify(path).format == number
    for found in resume(path, {}), *ranks(2).run(resume, path, {"dp": 2, "sharding": 3}):
        torch.testing.assert_close(found, expected)
    offline.export(path, tmp_path, None, 10**9)
    del saved["3.weight"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), saved)
