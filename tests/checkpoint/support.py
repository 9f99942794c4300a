"""A small run under any strategy, and exact copies of its state."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright.comm import job
from meshwright.structure import replace
from tests.support.training import pairs


def whole(item):
    return replace(item, torch.Tensor, lambda t: mw.unshard_dtensor(t.data).clone())


def assert_equal(actual, expected):
    torch.testing.assert_close(whole(actual), whole(expected), rtol=0, atol=0, equal_nan=True)


def barrier():
    job.current().transport.barrier("test")


@contextlib.contextmanager
def changing_files():
    """Yields whether this rank is to make the change, for which the others wait."""
    barrier()
    yield mw.rank() == 0
    barrier()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(message):
    return pytest.raises(mw.MeshwrightError, match=message)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.last = nn.Linear(5, 14), nn.Linear(14, 3)
        self.middle, self.tied = nn.Linear(14, 14), nn.Linear(14, 14)
        self.tied.weight = self.middle.weight
        self.scale, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(2))
        self.register_buffer("shift", torch.randn(14))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.dropout(self.middle(self.first(x).tanh() + self.shift).tanh())
        return self.last(self.tied(hidden).tanh()) * self.scale


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=0.01)


class Run:
    """`how` is "plain", "parallel", a stage of sharding, or the pins of `to_static`."""

    def __init__(self, how, seed=0, dropout=0.0, optimizer=adamw, **loading):
        torch.manual_seed(seed)
        self.how, self.module = how, Net(dropout)
        self.model, self.optimizer = self.module, optimizer(self.module)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        loader = DataLoader(TensorDataset(*pairs([36])[0]), 12, shuffle=True, **loading)
        if isinstance(how, dict):
            self.model, self.loader = mw.to_static(
                self.module, loader, F.mse_loss, self.optimizer, mw.Strategy(**how)
            )
        else:
            self.loader = mw.shard_dataloader(loader)
            if how == "parallel":
                self.model = mw.DataParallel(self.module)
            elif how != "plain":
                self.model, _ = mw.sharded_data_parallel(self.module, self.optimizer, how)
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        self.state = {n: getattr(self, n) for n in ("model", "optimizer", "schedule", "loader")}

    def train(self, steps):
        for x, y in itertools.islice(self.batches, steps):
            if isinstance(self.how, dict):
                self.model(x, y)
            else:
                F.mse_loss(self.model(x), y).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.schedule.step()
        return self

    def snapshot(self):
        state = self.optimizer.state
        return whole(
            {
                "weights": dict(self.module.state_dict()),
                "optimizer": {n: dict(state.get(p, {})) for n, p in self.module.named_parameters()},
                "rates": [group["lr"] for group in self.optimizer.param_groups],
                "epoch": self.schedule.last_epoch,
            }
        )
