"""Stand-ins on the CPU for the GPU's attention kernels. They insist on what those take on trust."""

import contextlib
import math

import torch
import torch.nn.functional as F

from meshwright import internals
from meshwright.rules.call import named_arguments


def _attend(query, key, value, attn_bias=None, *, is_causal, scale, **_):
    for tensor in query, key, value, *([] if attn_bias is None else [attn_bias]):
        assert tensor.stride(-1) == 1
        assert not any(stride * tensor.itemsize % 16 for stride in tensor.stride()[:-1])
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores if attn_bias is None else scores + attn_bias
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores, key, value


def _forward(kernel, given):
    assert given["dropout_p"] == 0
    scores, _, value = _attend(**given)
    out = (scores.softmax(-1) @ value).transpose(1, 2).contiguous().transpose(1, 2)
    sums, seed = scores.logsumexp(-1), torch.empty((), dtype=torch.int64)
    if kernel == "efficient":
        return out, F.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf), seed, seed.clone()
    sums = sums[..., None] if kernel == "cudnn" else sums
    return out, sums, None, None, *scores.shape[2:], seed, seed.clone(), None


def _backward(kernel, given):
    query, out, sums = given["query"], given["out"], given["logsumexp"]
    grad_out, rows = given.get("grad_out", given.get("grad_out_")), query.shape[2]
    tail = {"flash": (rows,), "efficient": (rows + -rows % 32,), "cudnn": (rows, 1)}[kernel]
    assert sums.is_contiguous() and sums.shape[2:] == tail
    assert kernel != "efficient" or out.transpose(1, 2).is_contiguous()
    assert given.get("max_q", rows) == rows
    scores, key, value = _attend(**given)
    weights = (scores - sums.flatten(2)[..., :rows, None]).exp()
    scores = weights * (grad_out @ value.mT - (grad_out * out).sum(-1, keepdim=True))
    scale, heads = given["scale"] or query.shape[-1] ** -0.5, given["key"].shape[1]
    shared = scores.mT @ query * scale, weights.mT @ grad_out
    gradients = scores @ key * scale, *(t.unflatten(1, (heads, -1)).sum(2) for t in shared)
    if kernel == "efficient":
        return *gradients, scores if given["grad_input_mask"][3] else None
    return gradients


@contextlib.contextmanager
def stand_ins():
    def kernel_for(kernel, operator, body):
        return lambda *args, **kwargs: body(kernel, named_arguments(operator, args, kwargs))

    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel, operators in internals.attention_kernels().items():
            for operator, body in zip(operators, (_forward, _backward), strict=True):
                library.impl(operator, kernel_for(kernel, operator, body), "CPU")
        yield


def attend(kernel, query, key, value, bias=None, **options):
    """What `scaled_dot_product_attention` calls on a GPU, once it has chosen `kernel`."""
    forward, _ = internals.attention_kernels()[kernel]
    return forward(query, key, value, *(() if kernel == "flash" else (bias, True)), **options)[0]
