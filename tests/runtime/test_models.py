"""Real models against one process: every step's loss, and the final parameters and buffers."""

import pytest

import meshwright as mw
from tests.support import BOTH, models, on_ranks
from tests.support.training import Twins

every_model = pytest.mark.parametrize("name", models.MODELS)


def train(name, sizes=((5, 7),) * 3, config=None, **pins):
    batches = models.batches(name, sizes)
    twins = Twins(models.build(name, **config or {}), loader=batches, **pins)
    return twins.train(batches)


def assert_captured_and_split(model):
    assert model.step_counts["eager"] == 0
    assert model.plan.gathered == {}
    assert model.plan.dp * model.plan.tp == mw.world_size()
    assert bool(model.plan.traffic) == (mw.world_size() > 1)


@every_model
@on_ranks(1)
def test_one_rank(name):
    assert_captured_and_split(train(name, capture="required"))


@every_model
@on_ranks(2, 3, transports=BOTH)
def test_the_planner_free(name):
    assert_captured_and_split(train(name, capture="required"))


@every_model
@on_ranks(4, transports=BOTH)
def test_two_axes(name):
    model = train(name, dp=2, tp=2, capture="required")
    assert_captured_and_split(model)
    assert (model.plan.dp, model.plan.tp) == (2, 2)
    assert any(isinstance(p, mw.DistTensor) for p in model.module.parameters())


@every_model
@pytest.mark.parametrize(
    "pins", [{"tp": 3}, {"sharding": 3}, {"capture": "off", "sharding": 1}], ids=str
)
@on_ranks(3)
def test_pins_with_clipping_and_changing_shapes(name, pins):
    model = train(name, [(5, 7), (5, 9), (5, 7), (2, 4), (1, 5)], clip_grad_norm=0.5, **pins)
    assert model.step_counts["eager"] >= 2


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@on_ranks(4, transports=BOTH)
def test_two_axes_with_sharding_and_a_program_for_each_shape(name):
    model = train(name, [(5, 7), (1, 4), (5, 7)], dp=2, tp=2, sharding=2, capture="required")
    assert_captured_and_split(model)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("llama", {"hidden_size": 40, "num_attention_heads": 10, "num_key_value_heads": 10}),
        ("gpt2", {"vocab_size": 50257}),
    ],
)
@on_ranks(4)
def test_heads_and_vocabularies_that_do_not_divide(name, config):
    assert_captured_and_split(train(name, config=config, tp=4, capture="required"))


@pytest.mark.parametrize("pins", [{"tp": 3}, {"capture": "off"}], ids=str)
@on_ranks(3)
def test_the_grouped_products_of_experts_are_split(pins):
    model = train("mixtral", [(5, 7)] * 2, **pins)
    if "tp" in pins:
        assert model.step_counts["eager"] == 0
        assert isinstance(model.module.model.layers[0].mlp.experts.down_proj, mw.DistTensor)
