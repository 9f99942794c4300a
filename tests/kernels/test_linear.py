import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from meshwright.kernels import linear, products


@pytest.fixture(autouse=True)
def last_kernel(monkeypatch):
    for module in products, linear:
        monkeypatch.setattr(module, "choice", lambda problem: list(problem.kernels)[-1])
    monkeypatch.setattr(products, "_chosen", {})


USES = {
    "linear": lambda x, w, b: F.linear(x, w, b).relu_(),
    "no bias": lambda x, w, b: F.linear(x.mT.contiguous().mT, w) + b,
    "frozen": lambda x, w, b: F.linear(x, w.detach(), b) + F.linear(x.detach(), w),
    "addmm": lambda x, w, b: torch.addmm(b, x[0], w.t().contiguous()),
    "checkpointed": lambda x, w, b: checkpoint(F.linear, x, w, b, use_reentrant=False),
    "vmap": lambda x, w, b: torch.vmap(lambda rows: F.linear(rows, w, b))(x),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("twice", [False, True])
def test_values_and_derivatives_are_those_of_pytorch(name, twice):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]
    with linear.TunedProducts():
        ours = USES[name](*leaves)
    found = []
    for result in ours, USES[name](*leaves):
        gradients = torch.autograd.grad(result.sin().sum(), leaves, create_graph=twice)
        if twice:
            gradients = torch.autograd.grad(sum(g.mean() for g in gradients), leaves)
        found.append((result, gradients))
    torch.testing.assert_close(*found)


def test_a_shape_that_does_not_fit_gets_pytorch_s_own_error():
    with linear.TunedProducts(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(torch.ones(2, 6), torch.ones(3, 4))


@pytest.mark.parametrize("name", ["linear", "addmm"])
def test_under_autocast_the_dtypes_and_values_are_those_of_pytorch(name):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]
    with torch.autocast("cpu", torch.bfloat16):
        with linear.TunedProducts():
            ours = USES[name](*leaves)
        theirs = USES[name](*leaves)
    found = [(r, torch.autograd.grad(r.sin().sum(), leaves)) for r in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=2**-7, atol=1e-5)


def test_operands_of_different_dtypes_get_pytorch_s_own_error():
    with linear.TunedProducts(), pytest.raises(RuntimeError, match="same dtype"):
        F.linear(torch.ones(2, 4).bfloat16(), torch.ones(3, 4))
