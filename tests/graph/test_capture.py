"""What tracing would freeze is noticed: it is captured right, captured again, or run eagerly."""

import contextlib
import dataclasses
import itertools
import math
import os
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.randomness import RandomState
from tests.support import BOTH, models, on_ranks
from tests.support.training import Twins, assert_close, mlp, momentum, pairs

SETTINGS = {"scale": 1.0}


class Around(nn.Module):
    """`body(self, hidden)` runs between two layers."""

    def __init__(self, body):
        super().__init__()
        self.first, self.second = mlp()[::2]
        self.body, self.steps, self.log = body, 0, []
        self.register_buffer("average", torch.zeros(7))

    def forward(self, x):
        return self.second(self.body(self, self.first(x)))


def branches(self, h):
    return h * 2 if h.sum() > 0 else h.tanh()


def selects(self, h):
    return h + h[h > 0].mean()


def counts(self, h):
    self.steps += 1
    return h / self.steps


def drops_layers(self, h):
    return h.tanh() if random.random() < 0.5 else h


def drops_layers_by_numpy(self, h):
    return h.tanh() if np.random.rand() < 0.5 else h


def drops_layers_by_torch(self, h):
    return h.tanh() if torch.rand(()) < 0.5 else h


def lists_a_buffer(self, h):
    self.average += 1
    return h / self.average.tolist()[0]


def logs(self, h):
    self.log.append(h.detach())
    return h / len(self.log)


def rebinds_a_buffer(self, h):
    self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
    return h - self.average


def hooks_an_activation(self, h):
    h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return h


def clamps_a_parameter(self, h):
    self.second.weight.data.clamp_(-0.2, 0.2)
    return h


def assigns_data(self, h):
    self.average.data = h.detach().mean(0)
    return h - self.average


def checkpoints_reentrantly(self, h):
    return checkpoint(torch.tanh, h, use_reentrant=True)


def seed_all(seed):
    for seeder in random.seed, np.random.seed, torch.manual_seed:
        seeder(seed)


def train_with_one_notice(make, match, **pins):
    module, reference, batches = make(), make(), pairs([7] * 6)
    seed_all(0)
    optimizer, expected = momentum(reference), []
    for x, y in batches:
        expected.append(F.mse_loss(reference(x), y))
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    seed_all(mw.rank())
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", mw.EagerWarning)
        twins = Twins(module, F.mse_loss, loader=batches, reference=reference, **pins)
        assert_close(
            torch.stack([twins.model(batch) for batch in twins.loader]), torch.stack(expected)
        )
    twins.train([])
    notices = [str(notice.message) for notice in notices if notice.category is mw.EagerWarning]
    assert len(notices) == (mw.rank() == 0)
    assert all(match in notice for notice in notices), notices
    assert twins.model.step_counts == {"captured": 0, "eager": 6}
    with pytest.raises(mw.CaptureError, match="cannot be captured"):
        Twins(make(), F.mse_loss, loader=batches, capture="required")


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (branches, "h.sum() > 0"),
        (selects, "h[h > 0]"),
        (counts, "self.steps += 1"),
        (drops_layers, "random.random()"),
        (drops_layers_by_numpy, "random numbers"),
        (drops_layers_by_torch, "torch.rand(())"),
        (lists_a_buffer, "tolist"),
        (logs, "model.log"),
        (rebinds_a_buffer, "self.average ="),
        (hooks_an_activation, "register_hook"),
        (clamps_a_parameter, "second.weight"),
        (assigns_data, ".data"),
    ],
)
@pytest.mark.parametrize("sharding", [0, 3])
@on_ranks(3)
def test_what_cannot_be_captured_trains_eagerly_with_one_notice(body, match, sharding):
    train_with_one_notice(lambda: Around(body), match, sharding=sharding)


@pytest.mark.parametrize("sharding", [0, 3])
@on_ranks(3, transports=BOTH)
def test_a_gradient_hook_sees_the_global_gradient(sharding):
    def make():
        module = mlp()
        module[0].weight.register_hook(lambda gradient: gradient / gradient.norm())
        return module

    train_with_one_notice(make, "0.weight has a gradient hook", sharding=sharding)


@on_ranks(2)
def test_state_outside_the_module_is_seen():
    def by_closure():
        seen = []
        return Around(lambda _, h: (seen.append(1), h / len(seen))[1])

    def by_iterator():
        counter = itertools.count(1)
        return Around(lambda _, h: h / next(counter))

    def by_generator():
        generator = random.Random(3)
        return Around(lambda _, h: h * generator.random())

    for make, name in (by_closure, "seen"), (by_iterator, "counter"), (by_generator, "generator"):
        train_with_one_notice(make, name)


def writes_through_views(self, h):
    h = h.clone()
    earlier = h[:, :4]
    h[:, 2:5] *= 2
    h.t()[0] = 1
    h.view(-1)[3:20].add_(1)
    h.narrow(1, 3, 4).mul_(3)
    h.diagonal().zero_()
    h[h > 2] = 0
    return h + earlier.sum(1).unsqueeze_(1)


def updates_a_buffer(self, h):
    self.average[1:].lerp_(h.detach().mean(0)[1:], 0.1)
    return h - self.average.clone()


def fills_a_new_tensor(self, h):
    padded = torch.zeros(len(h), 9)
    padded[:, :7] = h
    return F.dropout(padded[:, 1:8], 0.0) + F.one_hot(h.argmax(1), 7)


def sets_a_flag_once(self, h):
    self.kind = "regression"
    return h


def reads_constants(self, h):
    scale = torch.tensor([1.0, 2.0]).sum().item() + len(torch.arange(3).tolist())
    return h if torch.rand(()) < 0.0 else h / scale


def checkpoints(self, h):
    return checkpoint(torch.tanh, h, use_reentrant=False)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, h: h.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


@pytest.mark.parametrize(
    "body",
    [
        writes_through_views,
        updates_a_buffer,
        fills_a_new_tensor,
        sets_a_flag_once,
        reads_constants,
        checkpoints,
        checkpoints_reentrantly,
        lambda _, h: Doubled.apply(h),
    ],
)
@pytest.mark.parametrize(
    "pins", [{"dp": 3, "capture": "required"}, {"tp": 3}, {"capture": "off"}], ids=str
)
@on_ranks(3)
def test_what_looks_hard_is_right_captured_and_eagerly(body, pins):
    Twins(Around(body), F.mse_loss, **pins).train(pairs())


@on_ranks(2)
def test_a_first_step_that_differs_runs_eagerly_and_the_rest_are_captured():
    def fills_a_cache(self, h):
        if not self.log:
            self.log.append(torch.linspace(1, 2, 7))
            return h
        return h * self.log[0]

    model = Twins(Around(fills_a_cache), F.mse_loss).train(pairs())
    assert model.step_counts == {"captured": 2, "eager": 1}


@on_ranks(2)
def test_later_changes_are_noticed():
    module = Around(lambda self, h: F.dropout(h, self.steps, self.training) * SETTINGS["scale"])
    module.first.requires_grad_(False)
    twins = Twins(module, F.mse_loss, sharding=1, capture="required")
    changes = [
        lambda m: m.first.requires_grad_(True),
        lambda m: setattr(m, "steps", 1.0),
        lambda m: m.eval(),
        lambda m: SETTINGS.update(scale=3.0),
        lambda m: m.second.register_forward_hook(lambda _, __, outputs: -outputs),
    ]
    for change in changes:
        twins.train(pairs([7]))
        twins.both(change)
    twins.train(pairs([7]))
    SETTINGS["scale"] = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


@on_ranks(2)
def test_changes_in_odd_places_are_noticed():
    slotted, long, module = Slotted(), [1.0] * 3000, mlp()
    optimizer = momentum(module)

    def loss(outputs, _):
        scales = slotted.scale, long[-1], optimizer.param_groups[0]["lr"], len(os.environ)
        return outputs.square().sum() * math.prod(scales)

    model, (x, y) = (
        mw.to_static(module, None, loss, None, mw.Strategy(capture="required"))[0],
        pairs()[0],
    )
    with contextlib.ExitStack() as undo:
        for change in (
            lambda: None,
            lambda: setattr(slotted, "scale", 2.0),
            lambda: long.__setitem__(-1, 3.0),
            lambda: optimizer.param_groups[0].update(lr=5.0),
            lambda: undo.enter_context(mock.patch.dict(os.environ, EXTRA="1")),
            lambda: undo.enter_context(register_module_forward_hook(lambda _, __, out: out * 2)),
        ):
            change()
            assert_close(model(x, y), loss(module(x), y))


@pytest.mark.parametrize("capture", ["required", "off"])
@on_ranks(3)
def test_every_module_that_a_step_reaches_gets_rank_zero_s_weights(capture):
    def linear(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 3).requires_grad_(False)

    teacher, module, (x, y) = linear(mw.rank()), mlp(), pairs()[0]
    strategy = mw.Strategy(dp=3, capture=capture)
    model, _ = mw.to_static(
        module, None, lambda out, y: F.mse_loss(out, teacher(y)), None, strategy
    )
    assert_close(model(x, y), F.mse_loss(mlp()(x), linear(0)(y)))
    module.append(linear(mw.rank()))
    assert_close(model(x, y), F.mse_loss(linear(0)(mlp()(x)), linear(0)(y)))


@on_ranks(2)
def test_state_that_changes_at_every_step_is_not_captured_at_every_step():
    twins = Twins(Around(lambda self, h: h / (1 + self.steps)), F.mse_loss)
    for step, batch in enumerate(pairs([7] * 30)):
        twins.both(lambda m, step=step: setattr(m, "steps", step))
        twins.step(batch)
    assert twins.model.step_counts["captured"] <= 6


@on_ranks(2)
def test_recomputation_draws_the_same_dropout_mask():
    module = Around(
        lambda _, h: checkpoint(lambda h: F.dropout(h, 0.5).square(), h, use_reentrant=False)
    )
    module.second = nn.Identity()
    model, _ = mw.to_static(
        module,
        None,
        lambda outputs, _: outputs.sum(),
        momentum(module),
        mw.Strategy(capture="required"),
    )
    x = pairs()[0][0]
    _, outputs = model.step(x, update=False, outputs=True)
    assert_close(module.first.bias.grad, (8 * module.first(x) * (outputs != 0)).sum(0))


@on_ranks(2)
def test_autocast_around_a_step_is_captured():
    module, (x, y) = mlp(), pairs()[0]
    model, _ = mw.to_static(module, [(x, y)], strategy=mw.Strategy(dp=2, capture="required"))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(x), module(x))
    assert model(x).dtype == torch.float32


@on_ranks(2)
def test_capture_consumes_no_random_state_and_changes_nothing():
    module = models.build("gpt2", resid_pdrop=0.1, attn_pdrop=0.1)
    optimizer, before = torch.optim.AdamW(module.parameters()), RandomState.read()
    mw.to_static(module, models.batches("gpt2"), None, optimizer, mw.Strategy(capture="required"))
    assert RandomState.read() == before
    assert not optimizer.state
    assert all(parameter.grad is None for parameter in module.parameters())


@on_ranks(1)
def test_names_in_a_model_stay_text_in_the_program():
    module = nn.Sequential()
    module.add_module("a\nraise SystemExit #", mlp())
    module.add_module("lambda", nn.Tanh())
    Twins(module, F.mse_loss, capture="required").train(pairs())


@on_ranks(3)
def test_a_program_is_dropped_when_an_eager_plan_moves_the_parameters():
    module, ((x, y),) = (
        Around(lambda self, h: branches(self, h) if self.training else h),
        pairs([7]),
    )
    twins = Twins(module, F.mse_loss, sharding=1)
    with warnings.catch_warnings(action="ignore", category=mw.EagerWarning):
        for _ in range(2):
            assert_close(twins.model.eval()(x, y), F.mse_loss(twins.reference.eval()(x), y))
            twins.reference.train()
            twins.model.train()
            twins.train(pairs())
    assert twins.model.step_counts == {"captured": 2, "eager": 6}
