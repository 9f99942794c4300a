import pytest
import torch

from meshwright.kernels.masks import bernoulli


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("p", [0.0, 0.001, 0.5, 0.9, 1.0])
def test_a_mask_has_independent_ones_at_the_given_rate(p, dtype):
    torch.manual_seed(0)
    like = torch.empty(701, 301, dtype=dtype).t()
    mask = bernoulli(like, p)
    assert (mask.shape, mask.dtype) == (like.shape, dtype)
    values = mask.t().flatten().double()
    assert set(values.unique().tolist()) <= {0, 1}
    assert values.mean() == pytest.approx(p, abs=4 * (p * (1 - p) / len(values)) ** 0.5)
    for distance in 1, 2, 1 << 16:
        both = (values[distance:] * values[:-distance]).mean()
        assert both == pytest.approx(p * p, abs=0.005)


def test_pytorch_s_seed_decides_the_mask():
    like = torch.empty(20_000)
    torch.manual_seed(0)
    first, second = bernoulli(like, 0.5), bernoulli(like, 0.5)
    torch.manual_seed(0)
    assert torch.equal(bernoulli(like, 0.5), first)
    assert not torch.equal(first, second)
