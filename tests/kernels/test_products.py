import itertools

import pytest
import torch

import meshwright as mw
from meshwright import cache
from meshwright.comm import job
from meshwright.kernels import products
from tests.support import on_ranks


@pytest.mark.parametrize("name", products.KERNELS)
def test_every_kernel_is_right_for_any_strides(name, monkeypatch):
    monkeypatch.setattr(products, "choice", lambda _: name)
    monkeypatch.setattr(products, "_chosen", {})

    def variants(rows, columns):
        wide = torch.randn(rows + 1, 2 * columns)
        return (
            wide[1:, ::2],
            wide[:rows, :columns],
            torch.randn(columns, rows).t(),
            wide[:1, :columns].expand(rows, -1),
        )

    for rows, inner, columns in (33, 65, 17), (1, 9, 5), (5, 1, 1):
        biases = None, torch.randn(2 * columns)[::2]
        for left, right, bias in itertools.product(
            variants(rows, inner), variants(inner, columns), biases
        ):
            expected = left.double() @ right.double() + (0 if bias is None else bias)
            torch.testing.assert_close(products.product(left, right, bias), expected.float())


@on_ranks(3)
def test_ranks_agree_on_kernels_whatever_they_measure_and_the_choice_is_kept():
    problems = [products.Problem(130 + i, 131, 132, False, True) for i in range(5)]
    favourite, original = (
        list(products.KERNELS)[mw.rank() % len(products.KERNELS)],
        products.measure,
    )
    products.measure = lambda _: {name: 1 if name == favourite else 2 for name in products.KERNELS}
    try:
        products.tune(problems)
    finally:
        products.measure = original
    chosen = [products.choice(problem) for problem in problems]
    assert job.current().transport.gather_objects(chosen, "test") == [chosen] * 3
    assert set(chosen) == set(products.KERNELS)
    assert [cache.read("products")[str(problem[:])] for problem in problems] == chosen


@pytest.mark.parametrize("dtype", products.NARROW)
def test_a_widened_product_is_the_exact_one_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(products, "choice", lambda problem: list(problem.kernels)[-1])
    monkeypatch.setattr(products, "_chosen", {})
    left, right, bias = (
        torch.randint(-9, 9, shape).to(dtype) for shape in ((5, 300), (300, 7), (7,))
    )
    exact = left.double() @ right.double()
    assert torch.equal(products.product(left, right, bias), (exact + bias).to(dtype))
    batched = products.widened_if_faster(dtype, torch.bmm, left[None], right[None])
    assert torch.equal(batched[0], exact.to(dtype))
