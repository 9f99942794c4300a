"""Sizes recalled from a call of the same pattern are those that PyTorch gives."""

import random

import pytest
import torch

from meshwright.tensor import inference

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def calls(tensor, a, b, c, d):
    def whole_numbers(*shape):
        return tensor(*shape, dtype=torch.int64)

    statistics = tensor(a, b, 1), tensor(a, b, 1), tensor(c), tensor(c), [True, False, True]
    yield aten.add.Tensor, (tensor(a, b, c), tensor(d, c))
    yield aten.mul.Tensor, (tensor(a, b, c, d), whole_numbers(a, 1, c, d))
    yield aten.div_.Scalar, (tensor(a, b), 3)
    yield aten.where.self, (tensor(a, 1, dtype=torch.bool), tensor(b), tensor())
    yield aten.clone.default, (tensor(a, b, c),)
    yield aten.empty_like.default, (tensor(a, b, c),)
    yield aten._to_copy.default, (tensor(a, b, c),)
    yield aten.addmm.default, (tensor(d), tensor(a, b), tensor(b, c))
    yield aten.bmm.default, (tensor(a, b, c), tensor(a, d, b))
    yield aten.sum.dim_IntList, (tensor(a, b, c), [2], True)
    yield aten.amax.default, (tensor(a, b, c), [0])
    yield aten.embedding.default, (tensor(a, b), whole_numbers(c, d))
    yield aten.embedding_dense_backward.default, (tensor(a, b), whole_numbers(a), 5, -1, False)
    yield aten.index.Tensor, (tensor(a, b, c), [whole_numbers(d, 1), None, whole_numbers(a)])
    yield aten._softmax.default, (tensor(a, b, c), 1, False)
    yield aten.native_layer_norm.default, (tensor(a, b, c), [5], None, None, 1e-5)
    yield aten.native_layer_norm_backward.default, (*[tensor(a, b, c)] * 2, [c], *statistics)
    yield aten.nll_loss_forward.default, (tensor(a, b), whole_numbers(c), None, 0, -100)
    yield ATTENTION, (tensor(a, 2, b, 8), *[tensor(a, 2, c, 8)] * 2)


def meaning(call):
    """The stride of a dimension with one element means nothing."""
    return call and [
        r and (r.shape, r.dtype, r.offset, [s for s, n in zip(r.strides, r.shape) if n > 1])  # noqa: B905
        for r in call.outputs
    ]


@pytest.mark.parametrize("seed", range(3))
def test_recalled_sizes_strides_and_refusals_are_pytorchs(seed, monkeypatch):
    chance, infer, asked = random.Random(seed), inference.infer, []
    monkeypatch.setattr(inference, "_forms", {})
    monkeypatch.setattr(inference, "infer", lambda *call: asked.append(1) or infer(*call))
    described = 0
    for _ in range(8):
        # Few distinct sizes, so that they coincide with each other and with the arguments.
        picks, style = chance.choices(range(5), k=4), chance.random()
        for _ in range(5):
            sizes, strides = [1, *chance.choices(range(2, 12), k=4)], random.Random(style)

            def tensor(*shape, dtype=torch.float32, strides=strides):
                order = strides.sample(range(len(shape)), len(shape))
                gap = strides.choice([1, 1, 1, 2])
                memory = torch.zeros([*(shape[dim] for dim in order), gap], dtype=dtype)[..., 0]
                return memory.permute([order.index(dim) for dim in range(len(shape))])

            for operator, args in calls(tensor, *(sizes[pick] for pick in picks)):
                found = inference.describe(operator, args, {})
                assert meaning(found) == meaning(infer(operator, args, {})), (operator, sizes)
                described += 1
    assert len(asked) < 0.85 * described


def test_a_new_length_asks_pytorch_nothing(monkeypatch):
    def describe(length):
        args = torch.zeros(3, length, 8).transpose(0, 1), torch.zeros(8)
        return inference.describe(aten.add.Tensor, args, {}).output

    describe(5)
    monkeypatch.setattr(inference, "infer", None)
    assert (describe(7).shape, describe(7).strides) == ((7, 3, 8), (8, 56, 1))
