import random

import torch

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.transfer import Batched, transfer
from tests.support import BOTH, on_ranks
from tests.support.simulation import assert_holds, random_layout, scatter

MESHES = [
    mw.ProcessMesh(ranks)
    for ranks in (
        [0, 1, 2, 3],
        [[0, 1], [2, 3]],
        [[3, 0], [1, 2]],
        [[[0, 1]], [[2, 3]]],
        [2, 0, 3],
        [0, 1],
        [2, 3],
        [1],
    )
]


def own_piece(tensor, layout):
    return scatter(tensor, layout).get(layout.mesh.coordinate(mw.rank()), tensor.new_empty(0))


def check(local, layout, expected):
    pieces = job.current().transport.gather_objects(local, "test")
    assert_holds(
        {layout.mesh.coordinate(r): pieces[r] for r in layout.mesh.ranks}, layout, expected
    )
    assert mw.rank() in layout.mesh or local.numel() == 0


@on_ranks(4, transports=BOTH)
def test_any_layout_goes_to_any_other():
    chance = random.Random(0)
    for _ in range(400):
        shape = [chance.choice([0, 1, 2, 3, 5, 6, 8, 12]) for _ in range(chance.randrange(4))]
        first = chance.choice(MESHES)
        second = first if chance.random() < 0.6 else chance.choice(MESHES)
        source, target = random_layout(chance, first, shape), random_layout(chance, second, shape)
        dtype = chance.choice([torch.float64, torch.int32])
        value = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        try:
            check(transfer(source, target, dtype)(own_piece(value, source))[0], target, value)
        except AssertionError as error:
            raise AssertionError(f"{source} on {first!r} to {target} on {second!r}") from error


@on_ranks(4, transports=BOTH)
def test_many_tensors_travel_together():
    chance, values = random.Random(1), [torch.arange(n * 6.0).view(n, 6) for n in range(1, 40)]
    layouts = [[random_layout(chance, MESHES[1], v.shape) for _ in range(2)] for v in values]
    changes = [(own_piece(v, pair[0]), *pair) for v, pair in zip(values, layouts, strict=True)]
    for local, (_, target), value in zip(Batched()(changes), layouts, values, strict=True):
        check(local, target, value)
