"""Plans that were made for GPUs, from meta tensors, run on real ranks."""

from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.planner.test_plan_file import FIXTURE
from tests.support import models, on_ranks
from tests.support.planning import gpus, meta, on_grid, planned, stack
from tests.support.training import Twins, pairs

LOSS = nn.MSELoss()


def sequences(samples=(7, 7, 3)):
    return [tuple(t.view(len(t), 5, 6) for t in pair) for pair in pairs(samples, 30, 30)]


@on_ranks(3)
def test_a_plan_and_each_of_its_alternatives_run_without_a_search():
    batches = sequences([7, 7])
    with torch.device("meta"):
        module = stack(3)
    plan = planned(module, batches[0], gpus(3), LOSS)
    assert len(plan.alternatives) >= 2
    for each in plan, *plan.alternatives:
        with mock.patch("meshwright.planner.searching.search._Search", side_effect=AssertionError):
            assert Twins(stack(3), LOSS, plan=each).train(batches).plan == each


@on_ranks(4)
def test_the_first_version_of_the_file_runs():
    model = Twins(stack(), LOSS, plan=FIXTURE).train(sequences())
    assert (model.plan.tp, model.plan.pp, model.plan.micro_batches) == (2, 2, 3)


@on_ranks(2)
def test_a_plan_is_fitted_to_the_kernels_of_another_device():
    """With a dropout that drops nothing, the graphs differ and the results do not."""
    options = {"attn_pdrop": 1e-12, "resid_pdrop": 1e-12}
    batches, pins = models.batches("gpt2"), {"pp": 2, "micro_batches": 2, "recompute": "full"}
    plan = planned(meta("gpt2", **options), batches[0], gpus(2), **pins)
    model = Twins(models.build("gpt2", **options), plan=plan).train(batches)
    decisions = model._engine.planning.placed_by
    assert decisions.graph != plan.decisions.graph
    assert decisions.settings == plan.decisions.settings


GRIDS = [
    ((("cp", 2), ("tp", 2)), 1, {}),
    ((("tp", 2), ("tp", 2)), 1, {"micro_batches": 2}),
    ((("replicas", 2), ("dp", 2)), 1, {"sharding": 3}),
    ((("tp", 2), ("dp", 2)), 1, {"sharding": 2, "micro_batches": 2}),
    ((("dp", 2), ("cp", 2)), 1, {"sharding": 3}),
    ((("cp", 2),), 2, {"micro_batches": 3}),
]


@pytest.mark.parametrize(("axes", "places", "pins"), GRIDS)
@on_ranks(4)
def test_meshes_beyond_the_textbook_give_the_same_result(axes, places, pins):
    batches = sequences()
    plan = on_grid(axes, places, stack(2), batches[0], gpus(4), LOSS, **pins)
    assert list(plan.mesh.values()) == [size for _, size in axes]
    Twins(stack(2), LOSS, plan=plan).train(batches)


@pytest.mark.long
@pytest.mark.parametrize(
    "roles", [("dp", "cp", "tp"), ("dp", "tp", "tp"), ("replicas", "dp", "tp")]
)
@on_ranks(8)
def test_a_transformer_on_three_axes(roles):
    batches = models.batches("llama")
    plan = on_grid(tuple((role, 2) for role in roles), 1, meta("llama"), batches[0], gpus(8))
    Twins(models.build("llama"), plan=plan).train(batches)


@on_ranks(2)
def test_a_plan_for_something_else_is_refused_with_what_differs():
    (batch,) = sequences([7])
    plan, frozen = planned(stack(2), batch, gpus(2), LOSS, tp=2), stack(2)
    frozen[0].up.requires_grad_(False)
    cases = [
        (stack(3), batch, {}, r"2\.up\.bias is not in the plan"),
        (stack(2, 5), pairs([7], 5, 5)[0], {}, r"is float32\[20\] here, and float32\[24\] in the"),
        (stack(2, activation=torch.relu), batch, {}, r"calls of tanh in \* are 0 here, and 2 in"),
        (stack(2), sequences([6])[0], {}, r"the batch is float32\[6, 5, 6\]"),
        (frozen, batch, {}, r"0\.up\.weight is frozen here"),
        (stack(2), batch, {"dp": 2}, "dp is 2, but the plan was made for 1"),
        (stack(2), batch, {"plan": FIXTURE}, "made for 4 ranks .* there are 2"),
    ]
    for module, given, pins, message in cases:
        with pytest.raises(mw.PlanError, match=message):
            Twins(module, LOSS, **{"plan": plan} | pins).step(given)
