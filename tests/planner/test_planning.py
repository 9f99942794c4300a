"""`mw.plan`, on clusters that are only described."""

import math
import random

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.planner.searching.candidates import candidates
from meshwright.planner.searching.space import Space
from meshwright.runtime import forecast
from tests.planner.test_solver import optimum
from tests.support import models
from tests.support.clusters import host
from tests.support.planning import gpus, meta, on_grid, plan_stack, planned, stack, tokens
from tests.support.training import mlp, pairs


def test_a_model_without_weights_is_planned_and_left_as_it_was():
    module = meta("gpt2", n_embd=768, n_head=12, n_positions=512).bfloat16()
    before = list(module.parameters())
    plan = planned(module, tokens(16, 512), gpus(4), precision="bf16", dp=4, sharding=0)
    assert all(a is b for a, b in zip(before, module.parameters(), strict=True))
    assert all(p.is_meta and p.dtype == torch.bfloat16 for p in before)
    count = sum(p.numel() for p in before)  # the tied head counts once, and masters are float32
    assert plan.memory["parameters"] == pytest.approx(4 * count, rel=1e-3)
    assert plan.memory["optimizer state"] == pytest.approx(8 * count, rel=1e-3)
    assert plan.tokens_per_second == pytest.approx(16 * 512 / plan.step_seconds)
    assert sum(plan.time.values()) == pytest.approx(plan.step_seconds)
    assert 0 < plan.lower_bound < plan.step_seconds and 0 < plan.utilization < 1
    assert plan.traffic_by_axis["dp"] == pytest.approx(1.5 * 4 * count, rel=0.01)
    assert max(sum(s.sizes) for s in plan.memory_over_time) == pytest.approx(plan.peak_bytes)


def test_attention_with_dropout_stays_one_kernel_on_a_gpu():
    def activations(length):
        module = meta("gpt2", n_positions=length, attn_pdrop=0.1, n_head=12, n_layer=1)
        return planned(module, tokens(1, length), gpus(1)).memory["activations"]

    assert activations(4096) < 12 * 4096**2 * 4 / 2


def test_so_does_attention_with_a_trained_bias():
    module = meta("t5")
    graph, _ = forecast._capture(module, tokens(2, 8), None, None, "train", gpus(1), mw.Strategy())
    names = [node.call.name for node in graph.nodes]
    assert "attention_backward" in names and "bmm" not in names


def test_the_mode_follows_from_the_arguments():
    module, batch = mlp(64, 64, 64).train(), pairs([64], 64, 64)[0]
    training = planned(module, batch, gpus(2), nn.MSELoss())
    evaluating = mw.plan(module, batch, nn.MSELoss(), cluster=gpus(2))
    predicting = mw.plan(module, batch[0], cluster=gpus(2))
    assert training.step_seconds > evaluating.step_seconds > 0 < predicting.step_seconds
    assert evaluating.schedule is None and module.training


def test_every_factoring_is_a_candidate():
    grids = candidates(mw.Strategy(), 24, 8)
    shapes = {(grid.places, *(size for _, size in grid.axes)) for grid in grids}
    sizes = range(2, 25)
    for places in 1, 2, 3:
        triples = {(a, b, c) for a in sizes for b in sizes for c in sizes}
        assert {(places, *t) for t in triples if math.prod(t) * places == 24} <= shapes
    assert {(24, 1), (1, 24), (2, 3, 4), (2, 4, 3)} <= shapes
    assert len(candidates(mw.Strategy(dp=3, tp=8, sharding=3), 24, 8)) == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_splits_are_the_optimum_of_a_mixed_integer_program(seed, monkeypatch):
    chance, solved, solve = random.Random(seed), [], Space.solve

    def noting(space, *arguments):
        solved.append(solve(space, *arguments))
        return solved[-1]

    monkeypatch.setattr(Space, "solve", noting)
    widths = [chance.choice([48, 256, 1000, 4096]) for _ in range(4)]
    with torch.device("meta"):
        module, samples = mlp(*widths), chance.choice([6, 100, 4096])
        batch = torch.empty(samples, widths[0]), torch.empty(samples, widths[-1])
    plan = planned(module, batch, host(4, shares_memory=False), nn.MSELoss(), pp=1)
    assert plan.gap < 1e-4 and len(solved) >= 3
    for each in solved:
        problem = each.space.problem
        for variable, costs in problem.costs.items():  # in microseconds, for the oracle's sake
            problem.costs[variable] = 1e6 * costs
        for first, second, table in problem.pairs():
            problem.set_edge(first, second, 1e6 * table)
        assert problem.cost(each.picks) == pytest.approx(optimum(problem), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": gpus(8, 2), "shape": (16, 256)},
        {"cluster": gpus(4), "width": 8192, "shape": (4, 2048), "memory_limit": "13GiB"},
    ],
)
def test_auto_is_deterministic_and_beaten_by_no_textbook_plan_or_walk(options):
    auto, ranks = plan_stack(**options), options["cluster"].ranks
    assert plan_stack(**options) == auto
    rivals = [
        *({"dp": ranks, "sharding": stage} for stage in (0, 3)),
        {"tp": ranks},
        {"tp": 2, "pp": 1},
        {"pp": 4},
        {"pp": 2, "search": {"name": "mcmc", "max_search_times": 500, "seed": 1}},
    ]
    times = []
    for pins in rivals:
        try:
            times.append(plan_stack(**options, **pins).step_seconds)
        except mw.MemoryLimitError:
            continue
    assert len(times) > 3 and auto.lower_bound <= auto.step_seconds <= min(times)
    assert auto.alternatives and all(other.lost for other in auto.alternatives)


def test_tensor_parallelism_is_faster_on_the_links_within_a_node():
    def seconds(*axes):
        with torch.device("meta"):
            module, batch = stack(2, 2048), (torch.empty(64, 1024, 2048),) * 2
        return on_grid(
            axes, 1, module, batch, gpus(16), nn.MSELoss(), precision="bf16"
        ).step_seconds

    assert seconds(("dp", 8), ("tp", 2)) < 0.7 * seconds(("tp", 2), ("dp", 8))


def test_a_model_that_fits_nowhere_is_refused_with_what_it_needs():
    with pytest.raises(mw.MemoryLimitError, match=r"smallest peak is .*\n.*more ranks"):
        plan_stack(gpus(2), width=32768)


def test_the_walk_is_seeded():
    def walk(seed):
        search = {"name": "mcmc", "max_search_times": 200, "seed": seed}
        return plan_stack(gpus(4), tp=2, pp=2, micro_batches=4, schedule="1f1b", search=search)

    assert walk(1) == walk(1)
    assert len({walk(seed).decisions for seed in range(3)}) > 1


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"name": "genetic"}, "no search 'genetic'.\nThe searches are auto, mcmc"),
        ({"seed": 1}, "no search None"),
        ({"name": "auto", "seed": 1}, "'auto' has no option 'seed'"),
        ({"name": "mcmc", "max_search_times": 0}, "max_search_times is 0"),
        (3, "search is 3"),
    ],
)
def test_a_bad_search_is_named(search, message):
    with pytest.raises(mw.StrategyError, match=message):
        mw.Strategy(search=search)


def test_what_cannot_be_planned_is_refused_with_the_cause(monkeypatch):
    batch, loss = pairs([4], 6, 6)[0], nn.MSELoss()
    with pytest.raises(mw.CaptureError, match="reads a tensor's value"):
        planned(stack(activation=lambda x: x if x.sum() > 0 else -x), batch, gpus(2), loss)
    with pytest.raises(mw.ArgumentError, match=r"Cluster\.preset"):
        planned(stack(), batch, "h100-80gb", loss)
    with pytest.raises(mw.ModelError, match="is lazy"):
        mw.plan(nn.LazyLinear(3), batch[0], cluster=gpus(2))
    monkeypatch.setattr("meshwright.graph.recorder.MOST_OPERATORS", 10)
    with pytest.raises(mw.CaptureError, match="more than 10 operators"):
        planned(stack(), batch, gpus(2), loss)
    monkeypatch.setattr(forecast, "MOST_PARAMETERS", 10)
    with pytest.raises(mw.ModelError, match="more than 10 parameter tensors"):
        planned(stack(), batch, gpus(2), loss)


@pytest.mark.long
@pytest.mark.parametrize("name", models.MODELS)
def test_each_family_is_planned_for_several_nodes(name):
    (batch,) = models.batches(name, [(64, 16)])
    plan = planned(meta(name), batch, gpus(16), precision="bf16")
    assert plan.dp * plan.tp * plan.pp == 16 and not plan.gathered
