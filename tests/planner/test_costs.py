import numpy as np
import pytest
import torch

import meshwright as mw
from meshwright.layout.layout import Layout, Split
from meshwright.layout.route import route
from meshwright.planner.machine.costs import Costs
from meshwright.rules.call import Call
from meshwright.rules.choice import Sharded, rule_for

COSTS = Costs(mw.Cluster.preset("a100-80gb", nodes=4))
WITHIN, BETWEEN = COSTS.cluster.within, COSTS.cluster.between
SIZE = 1 << 30


def reduction(ranks, axis=0):
    whole = Layout(mw.ProcessMesh(ranks), (SIZE,))
    (step,) = route(whole.replace({axis: "sum"}), whole)
    return COSTS.collective(step, 1, fused=True)


def product_rate(side, dtype):
    square = torch.empty(side, side, dtype=dtype, device="meta")
    rule = rule_for(Call(torch.ops.aten.mm.default, (square, square), {}, square))
    return rule.flops / COSTS.kernel(Sharded(rule, mw.ProcessMesh([0]), (None,)))


def test_a_collective_is_priced_by_the_ranks_that_it_spans():
    assert reduction([8, 9, 10, 11]) == pytest.approx(WITHIN.seconds(1.5 * SIZE))
    assert reduction([0, 8, 16, 24]) == pytest.approx(BETWEEN.seconds(1.5 * SIZE))
    # All eight ranks of a node carry a part of what crosses the network.
    assert reduction(range(32)) == pytest.approx(BETWEEN.seconds(1.5 * SIZE / 8))
    grid = np.arange(32).reshape(4, 8)
    assert reduction(grid, 0) == reduction([0, 8, 16, 24])
    assert reduction(grid, 1) == reduction(range(8))


def test_one_group_that_straddles_two_nodes_slows_the_axis():
    assert reduction(np.arange(12).reshape(2, 6), 1) > 2 * reduction(range(6))


def test_an_all_to_all_sends_most_of_its_bytes_over_the_network():
    mesh, shape = mw.ProcessMesh(range(32)), (1 << 15, 1 << 15)
    (step,) = route(*(Layout(mesh, shape, [Split(dim, 1, 1 << 15)]) for dim in (0, 1)))
    assert COSTS.collective(step, 1, True) == pytest.approx(BETWEEN.seconds(SIZE / 32 * 24 / 32))


def test_a_send_takes_the_link_between_its_two_ranks():
    assert COSTS.send(SIZE, 0, 7) == WITHIN.latency + SIZE / 300e9
    assert COSTS.send(SIZE, 7, 8) == BETWEEN.latency + SIZE / 12.5e9
    assert COSTS.send(SIZE, 3, 3) == 0


def test_a_product_nears_the_peak_of_its_dtype_as_it_grows():
    rates = [product_rate(side, torch.bfloat16) for side in (128, 1024, 16384)]
    assert rates[0] < 0.05 * rates[2] < rates[1] < rates[2]
    assert 0.7 * 312e12 < rates[2] < 312e12
    assert 0.7 * 19.5e12 < product_rate(16384, torch.float32) < 19.5e12
