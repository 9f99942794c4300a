import random

import torch

import meshwright as mw
from meshwright.layout.boxes import intervals
from meshwright.layout.layout import Layout, Split
from meshwright.layout.placements import to_layout, to_placements
from meshwright.layout.route import route
from tests.support.simulation import block, random_layout

LINE = mw.ProcessMesh([0, 1, 2], ["dp"])
GRID = mw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def test_flattened_samples_stay_whole():
    layout = Layout(LINE, (35, 4), [Split(0, 1, 5)])
    assert [layout.local_shape((rank,))[0] for rank in range(3)] == [14, 14, 7]
    assert repr(layout) == "[(5/dp)*7, 4]"
    assert repr(to_placements(layout)) == "[Shard(dim=0, factors='(5/dp)*7')]"


def test_equal_layouts_are_one_object():
    assert Layout(LINE, (42,), [Split(0, 1, 6)]) is to_layout(LINE, (42,), [mw.Shard(-1)])
    assert Layout(LINE, (5,), [Split(0, 1, 5, (2, 2, 1))]) is to_layout(LINE, (5,), [mw.Shard(0)])


def test_two_axes_split_one_inside_the_other():
    layout = to_layout(GRID, (10,), [mw.Shard(0), mw.Shard(0)])
    assert [layout.local_shape(GRID.coordinate(rank))[0] for rank in range(4)] == [3, 2, 3, 2]
    assert to_placements(layout) == [mw.Shard(0), mw.Shard(0)]


def test_blocks_are_those_of_tensor_split_and_placements_give_the_layout_back():
    chance = random.Random(0)
    for _ in range(300):
        mesh, size = chance.choice([LINE, GRID]), chance.choice([0, 1, 5, 12, 30, 36])
        layout = random_layout(chance, mesh, (size,))
        assert to_layout(mesh, (size,), to_placements(layout)) is layout
        blocks = {
            at: block(torch.arange(size), layout, at) for at in map(mesh.coordinate, mesh.ranks)
        }
        assert layout.largest == max(map(len, blocks.values()))
        for place, expected in blocks.items():
            held = [i for pair in intervals(size, layout.spans(place)[0]) for i in range(*pair)]
            assert held == expected.tolist()
            assert layout.local_shape(place) == expected.shape


def test_routes_take_the_cheapest_collective():
    def steps(source, target):
        return [str(s) for s in route(*(to_layout(GRID, (8, 6), p) for p in (source, target)))]

    rows, columns, whole, partial = mw.Shard(0), mw.Shard(1), mw.Replicate(), mw.Partial()
    assert steps([rows, whole], [rows, whole]) == []
    assert steps([whole, whole], [rows, columns]) == ["local"]
    assert steps([rows, whole], [columns, whole]) == ["all_to_all(dp)"]
    assert steps([rows, columns], [rows, whole]) == ["all_gather(tp)"]
    assert steps([partial, columns], [rows, columns]) == ["reduce_scatter(dp)"]
    assert steps([partial, partial], [whole, whole]) == ["all_reduce(dp, tp)"]
    assert steps([partial, whole], [whole, rows]) == ["local", "all_reduce(dp)"]
    assert steps([rows, whole], [partial, whole]) == ["local"]
