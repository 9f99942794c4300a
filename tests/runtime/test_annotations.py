"""A model that is placed by hand trains alike eagerly, under `to_static` and in one process."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright import Replicate, Shard
from tests.support import BOTH, on_ranks
from tests.support.training import assert_same_state, mlp, momentum, pairs

GRID = mw.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
FIRST, SECOND = GRID[0], GRID[1]


class Placed(nn.Module):
    def __init__(self, first=None, between=None, second=None):
        super().__init__()
        self.first, self.second = mlp()[::2]
        self.between = between
        for layer, where in (self.first, first), (self.second, second):
            if where:
                layer.weight = mw.shard_tensor(layer.weight, *where)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.second(mw.reshard(hidden, *self.between) if self.between else hidden)


LAYOUTS = {
    "weights": ((GRID, [Replicate(), Shard(0)]), None, (GRID, [Replicate(), Shard(1)])),
    "a reshard": ((GRID, [Shard(1), Shard(0)]), (GRID, [Shard(1), Shard(0)]), None),
    "two meshes": ((FIRST, [Shard(0)]), (SECOND, [Shard(0)]), (SECOND, [Replicate()])),
}


def by_hand(module):
    optimizer, losses = momentum(module), []
    for x, y in pairs():
        loss = F.mse_loss(module(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", LAYOUTS)
@on_ranks(4, transports=BOTH)
def test_annotations_are_kept_and_the_losses_are_the_same(name):
    reference, eager, module = Placed(), Placed(*LAYOUTS[name]), Placed(*LAYOUTS[name])
    expected = pytest.approx(by_hand(reference), rel=1e-6)
    assert by_hand(eager) == expected
    with warnings.catch_warnings(action="ignore", category=mw.EagerWarning):
        model, loader = mw.to_static(module, pairs(), F.mse_loss, momentum(module))
    assert [model(batch).item() for batch in loader] == expected
    assert (module.first.weight.process_mesh, module.first.weight.placements) == LAYOUTS[name][0]
    assert model.step_counts["eager"] == 3 * (name == "two meshes")
    if name == "a reshard":
        assert "# [7/y, 7/x]" in next(
            line for line in model.dist_main_program().splitlines() if "pin =" in line
        )
    for trained in eager, module:
        assert_same_state(trained, reference)
    assert model(pairs([3])[0]).item() == pytest.approx(
        F.mse_loss(reference(pairs([3])[0][0]), pairs([3])[0][1]).item()
    )


@on_ranks(4)
def test_pins_fall_on_the_user_s_mesh():
    module = Placed(*LAYOUTS["weights"])
    model, _ = mw.to_static(
        module, pairs(), F.mse_loss, momentum(module), mw.Strategy(dp=2, sharding=1)
    )
    assert (model.plan.dp, model.plan.tp) == (2, 2)
    assert "7/x" in model.dist_main_program()
    line = mw.shard_layer(mlp(), mw.ProcessMesh([0, 1, 2, 3]))
    with pytest.raises(mw.StrategyError, match="dp=2 fits no axes"):
        mw.to_static(line, pairs(), F.mse_loss, strategy=mw.Strategy(dp=2))


@on_ranks(4)
def test_a_model_that_works_on_pieces_runs_eagerly():
    class Mapped(Placed):
        def forward(self, x):
            return mw.local_map(torch.sin, [Shard(0), Shard(1)], [[Shard(0), Shard(1)]])(
                super().forward(x)
            )

    module, (x, y) = Mapped(*LAYOUTS["weights"]), pairs()[0]
    with warnings.catch_warnings(action="ignore", category=mw.EagerWarning):
        model, _ = mw.to_static(module, [(x, y)], F.mse_loss)
    assert "local_map" in model.plan.eager_reason
    assert model(x, y).item() == pytest.approx(F.mse_loss(Placed()(x).sin(), y).item())
