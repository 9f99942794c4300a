import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import meshwright as mw
from tests.support import on_ranks
from tests.support.training import Twins, assert_close, mlp, momentum, pairs


class Normalised(optim.Optimizer):
    """Not elementwise: each update is scaled by the norm of the whole gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad / parameter.grad.norm().item()


OPTIMIZERS = {
    "adamw": lambda p: optim.AdamW(p, 0.01),
    "adam with amsgrad": lambda p: optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1),
    "adam by lists": lambda p: optim.Adam(p, 0.01, foreach=True),
    "adam fused": lambda p: optim.Adam(p, 0.01, fused=True),
    "nesterov": lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True, weight_decay=0.1),
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "the user's own": Normalised,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("pins", [{"sharding": 1}, {"tp": 3}], ids=str)
@on_ranks(3)
def test_any_optimizer_gives_the_reference_updates(name, pins):
    Twins(mlp(), F.mse_loss, lambda m: OPTIMIZERS[name](m.parameters()), **pins).train(pairs())


@on_ranks(3)
def test_state_is_sharded_has_global_shapes_and_survives_a_round_trip():
    twins = Twins(mlp(), F.mse_loss, lambda m: optim.AdamW(m.parameters()), sharding=1)
    twins.train(pairs())
    average = twins.optimizer.state[twins.module[0].weight]["exp_avg"]
    assert average.to_local().shape == [(3, 5), (2, 5), (2, 5)][mw.rank()]
    assert_close(average, twins.reference_optimizer.state[twins.reference[0].weight]["exp_avg"])
    assert twins.optimizer.param_groups[0]["fused"] is None
    for source in twins.optimizer, twins.reference_optimizer:
        twins.optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
        twins.train(pairs())


@on_ranks(3)
def test_hooks_see_gradients_with_global_shapes():
    def clipping(module):
        def clip(*_):
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)

        optimizer = momentum(module)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    Twins(mlp(), F.mse_loss, clipping, sharding=1).train(pairs())


@on_ranks(3)
def test_parameters_that_get_the_same_gradient_do_not_share_its_memory():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))

        def forward(self, x, _):
            return (self.one + self.other).sum() * x.mean() * 9

    for capture in "required", "off":
        Twins(Sum(), clip_grad_norm=0.1, capture=capture).train(pairs())


@on_ranks(3)
def test_a_sparse_embedding_trains():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(11, 5, sparse=True), mlp())
    batches = [(torch.tensor([1, 4, 4, 0, 9, 2, 1]), y) for _, y in pairs()]
    Twins(module, F.mse_loss, lambda m: optim.SGD(m.parameters(), 0.1)).train(batches)
