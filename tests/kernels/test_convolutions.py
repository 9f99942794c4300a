import random

import torch

from meshwright.kernels import convolutions

aten = torch.ops.aten


def test_an_unfolded_convolution_and_its_gradients_are_pytorchs(monkeypatch):
    monkeypatch.setattr(convolutions, "_MANY_WEIGHTS", 0)
    chance, unfolded = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(150):
        stride, padding, kernel = (chance.choices(range(low, 4), k=2) for low in (1, 0, 1))
        dilation, groups = chance.choice([[1, 1]] * 4 + [[2, 1]]), chance.choice([1, 1, 1, 2])
        sides = [2 * size + chance.randrange(2) for size in kernel]
        image = torch.randn(chance.randint(1, 3), *sides, 6).permute(0, 3, 1, 2)
        weight = torch.randn(chance.choice([2, 200]), 6 // groups, *kernel)
        bias = chance.choice([None, torch.randn(len(weight))])
        geometry = stride, padding, dilation, False, [0, 0], groups
        unfolded += convolutions._pays(image, weight, *geometry)
        expected = aten.convolution(image, weight, bias, *geometry)
        torch.testing.assert_close(
            convolutions.convolution(image, weight, bias, *geometry), expected
        )
        wanted = chance.choice([[True] * 3, [False, True, False], [True, False, False]])
        args = torch.randn_like(expected), image, weight, [len(weight)], *geometry, wanted
        pairs = zip(
            convolutions.convolution_backward(*args), aten.convolution_backward(*args), strict=True
        )
        for is_wanted, pair in zip(wanted, pairs, strict=True):
            if is_wanted:
                torch.testing.assert_close(*pair)
    assert 30 < unfolded < 120
