"""The search on a described machine, so that no test depends on a timing."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.graph.capture import capture
from meshwright.graph.task import Batch, Task
from meshwright.planner.machine.costs import Costs
from meshwright.planner.searching.candidates import candidates
from meshwright.planner.searching.search import search
from meshwright.planner.workload import Workload
from tests.support import models
from tests.support.clusters import host
from tests.support.training import mlp, pairs

CPU = torch.device("cpu")


def plan(module, batch, loss=None, ranks=2, cluster=None, **pins):
    graph = capture(Task(module, loss, "train"), Batch.of(batch, None, CPU), CPU).graph
    costs = Costs(cluster or host(ranks))
    strategy = mw.Strategy(**pins)
    return search(Workload(graph, costs, strategy, 2), candidates(strategy, ranks)).plan


def plan_mlp(width, samples, **options):
    return plan(mlp(*[width] * 5), pairs([samples], width, width)[0], nn.MSELoss(), **options)


def layouts(found):
    return {row.name: row.computed for row in found.parameters}


def test_a_narrow_model_with_a_large_batch_gets_data_parallelism():
    found = plan_mlp(64, 8192)
    assert (found.dp, found.tp) == (2, 1)
    assert {row.phase for row in found.traffic if row.received_bytes > 100} == {"gradients"}


def test_a_wide_model_with_a_small_batch_gets_its_weights_split():
    found = plan_mlp(2048, 8)
    assert (found.dp, found.tp) == (1, 2)
    assert all("/" in layout for name, layout in layouts(found).items() if "weight" in name)
    assert [other.dp for other in found.alternatives] == [2]
    assert found.step_seconds < found.alternatives[0].step_seconds


def test_the_optimizer_is_sharded_when_that_pays():
    found = plan_mlp(512, 8192)
    assert (found.dp, found.sharding) == (2, 1)
    assert found.peak_bytes < plan_mlp(512, 8192, sharding=0).peak_bytes


def test_many_ranks_on_slow_links_get_a_mesh_of_two_axes():
    slow = host(16, bandwidth=1e9, shares_memory=False)
    found = plan_mlp(1024, 1024, ranks=16, cluster=slow)
    assert found.dp > 1
    assert found.tp > 1


def test_one_axis_may_split_the_batch_here_and_a_weight_there():
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.Conv2d(8, 8, 3),
        nn.AdaptiveAvgPool2d(16),
        nn.Flatten(),
        nn.Linear(2048, 8192),
    )
    found = plan(module, (torch.ones(16, 3, 256, 256), torch.ones(16, 8192)), nn.MSELoss())
    assert "/" not in layouts(found)["1.weight"]
    assert "/" in layouts(found)["4.weight"]
    assert all(found.step_seconds < 0.99 * other.step_seconds for other in found.alternatives)


def test_search_alone_finds_whole_heads_within_a_fused_projection():
    module = models.build("gpt2", n_embd=320, n_head=10, n_layer=3)
    found = layouts(plan(module, models.batches("gpt2")[0], ranks=4, tp=4))
    assert found["transformer.h.*.attn.c_attn.weight"] == "[320, 3*(10/tp)*32]"
    assert found["transformer.h.*.attn.c_proj.weight"] == "[(10/tp)*32, 320]"
    assert found["transformer.h.*.mlp.c_fc.weight"] == "[320, 1280/tp]"
    assert found["transformer.h.*.mlp.c_proj.weight"] == "[1280/tp, 320]"


def test_an_operator_without_a_rule_shows_in_the_plan():
    class Inverse(nn.Linear):
        def forward(self, x):
            return torch.linalg.pinv(super().forward(x))

    found = plan(Inverse(4, 4), pairs([4], 4, 4)[0], nn.MSELoss())
    assert "linalg_pinv" in found.gathered
    assert "for want of a rule: linalg_pinv" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": 1}, "no option 'shard'.\nDid you mean 'sharding'"),
        ({"dp": 0}, "dp is 0"),
        ({"tp": 1.5}, "tp is 1.5"),
        ({"dp": True}, "dp is True"),
        ({"sharding": 4}, "sharding is 4"),
        ({"clip_grad_norm": -1}, "positive"),
        ({"capture": "yes"}, "'auto', 'required' or 'off'"),
    ],
)
def test_a_bad_strategy_names_the_field_and_the_way_out(options, message):
    with pytest.raises(mw.StrategyError, match=message):
        mw.Strategy(**options)


def test_between_split_products_the_sequence_is_split():
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
        module = models.build("llama", **sizes, num_key_value_heads=8, vocab_size=32000)
        tokens = torch.zeros(1, 4096, dtype=torch.long)
    batch, optimizer = {"input_ids": tokens, "labels": tokens}, torch.optim.SGD(module.parameters())
    found = mw.plan(
        module, batch, None, optimizer, mw.Cluster.preset("h100-80gb"), mw.Strategy(tp=8)
    )
    sizes = {row.collective: row.received_bytes for row in found.traffic if row.phase == "forward"}
    assert min(sizes["reduce_scatter(tp)"], sizes["all_gather(tp)"]) > sizes.get(
        "all_reduce(tp)", 0
    )
    assert layouts(found)["lm_head.weight"] == "[32000/tp, 4096]"
