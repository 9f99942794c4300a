"""The GPU's attention operators, on stand-ins for their kernels. tests/gpu has the real ones."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright import internals
from meshwright.rules.decompositions import decompose
from tests.support import on_ranks
from tests.support.gpu_kernels import attend, stand_ins
from tests.support.simulation import EveryChoice

KERNELS = list(internals.attention_kernels())


def plain(query, key, value, bias=None, **options):
    return F.scaled_dot_product_attention(query, key, value, bias, enable_gqa=True, **options)


def run(function, kernel, device="cpu", **options):
    """The result and its gradients."""

    def data(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    torch.manual_seed(0)
    heads, bias = 4 if kernel == "efficient" else 2, None
    leaves = [data(2, 4, 5, 4), data(2, heads, 7, 4), data(2, heads, 7, 4)]
    if kernel != "flash" and not options.get("is_causal"):
        bias = data(2, 4, 5, 7).requires_grad_(kernel == "efficient")
        leaves += [bias] if bias.requires_grad else []
    out = function(*leaves[:3], bias, **options)
    return out, *torch.autograd.grad(out, leaves, data(2, 4, 5, 4))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}], ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_is_right_under_every_choice(kernel, options):
    with stand_ins(), EveryChoice() as mode:
        found = run(functools.partial(attend, kernel), kernel, **options)
    assert {"attention", "attention_backward"} <= mode.checked
    assert not mode.without_rule
    torch.testing.assert_close(found, run(plain, kernel, **options))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_backward_drops_the_weights_that_forward_dropped(kernel, is_causal):
    def written_out(query, key, value, bias, dropout_p, is_causal):
        every = torch.eye(7).double().expand(*key.shape[:2], 7, 7)
        weights = plain(query, key, every, bias, is_causal=is_causal)
        kept = torch.rand_like(weights) >= dropout_p
        return weights * kept / (1 - dropout_p) @ value.repeat_interleave(4 // len(key[0]), 1)

    options = {"dropout_p": 0.3, "is_causal": is_causal}
    with EveryChoice() as mode:
        found = run(functools.partial(attend, kernel), kernel, **options)
    assert not mode.without_rule
    torch.testing.assert_close(found, run(written_out, kernel, **options))


class Decomposing(internals.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = decompose(operator, args, kwargs or {})
        return operator(*args, **kwargs or {}) if result is NotImplemented else result


@pytest.mark.parametrize("kernel", KERNELS)
def test_results_have_the_sizes_and_strides_of_pytorch_s_own(kernel):
    with Decomposing():
        found = run(functools.partial(attend, kernel), kernel, "meta")
    expected = run(functools.partial(attend, kernel), kernel, "meta")
    assert [(t.shape, t.stride()) for t in found] == [(t.shape, t.stride()) for t in expected]


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner, self.outer = function, nn.Linear(6, 96), nn.Linear(32, 1)

    def forward(self, rows):
        parts = self.inner(rows).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        heads = self.function(*parts, is_causal=True)
        return self.outer(heads.transpose(1, 2).flatten(2)).square().mean()


@pytest.mark.parametrize(
    ("kernel", "pins"),
    [("flash", {"tp": 3}), ("efficient", {"dp": 3}), ("cudnn", {"capture": "off"})],
)
@on_ranks(3)
def test_a_model_trains_on_the_kernel(kernel, pins):
    torch.manual_seed(0)
    reference, rows = Block(plain), torch.randn(4, 5, 6)
    module = copy.deepcopy(reference)
    module.function = functools.partial(attend, kernel)
    strategy = mw.Strategy(**{"capture": "required", **pins})
    with stand_ins():
        optimizer = torch.optim.SGD(module.parameters())
        model, _ = mw.to_static(module, optimizer=optimizer, strategy=strategy)
        model.step(rows, update=False)
    reference(rows).backward()
    for found, expected in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(mw.unshard_dtensor(found.grad), expected.grad)
