"""Plans for described clusters, from models without weights."""

from unittest import mock

import torch

import meshwright as mw
from meshwright.planner.searching.candidates import Grid
from tests.support import models


def gpus(count, per_node=None):
    per_node = per_node or min(count, 8)
    return mw.Cluster.preset("a100-80gb", count // per_node, per_node)


def planned(module, batch, cluster, loss=None, **pins):
    optimizer = torch.optim.AdamW(module.parameters())
    return mw.plan(module, batch, loss, optimizer, cluster, mw.Strategy(**pins))


def on_grid(axes, places, *arguments, **pins):
    """The best plan on one mesh, however the others would fare."""
    with mock.patch("meshwright.runtime.forecast.candidates", return_value=[Grid(axes, places)]):
        return planned(*arguments, **pins)


def meta(name, **options):
    with torch.device("meta"):
        return models.build(name, **options)


def tokens(samples, length):
    ids = torch.empty(samples, length, dtype=torch.long, device="meta")
    return {"input_ids": ids, "labels": ids}


class Block(torch.nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


def stack(layers=4, width=6, activation=torch.tanh):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block(width, activation) for _ in range(layers)))


def plan_stack(cluster, layers=4, width=2048, shape=(32, 512), **pins):
    with torch.device("meta"):
        module, batch = stack(layers, width), (torch.empty(*shape, width),) * 2
    return planned(module, batch, cluster, torch.nn.MSELoss(), **pins)
