"""The GPU's attention kernels: flash, memory-efficient and cuDNN.

They return sizes and seeds with their tensors, and rely on the strides that they gave out. So each
decomposes into one pair of operators of ours, which take any strides and have the usual rule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright import internals
from meshwright.rules.decompositions import decomposes
from meshwright.rules.products import attention
from meshwright.rules.rule import rule

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask"
_SETTINGS = "bool is_causal, float? scale, str kernel"
_ALIGNMENT = 16  # bytes
_ROWS_IN_A_BLOCK = 32  # the memory-efficient kernel pads its logsumexp to whole blocks


def _aligned(tensor: Tensor) -> Tensor:
    """The same values, with every row dense and at an aligned address."""
    *steps, last = tensor.stride()
    unit, length = _ALIGNMENT // tensor.itemsize, tensor.shape[-1]
    if last == 1 and not any(step % unit for step in (*steps, tensor.storage_offset())):
        return tensor
    padded = tensor.new_empty(*tensor.shape[:-1], length + -length % unit)
    return padded[..., :length].copy_(tensor)


def _call(kernel: str, backward: bool, **known: Any) -> Any:
    operator = internals.attention_kernels()[kernel][backward]
    return operator(
        **{p.name: known.get(p.name, p.default) for p in internals.parameters(operator)}
    )


def _operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> dict[str, Any]:
    given = {"query": query, "key": key, "value": value, "attn_bias": mask}
    return {name: _aligned(tensor) for name, tensor in given.items() if tensor is not None}


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    known = _operands(query, key, value, mask) | {"is_causal": is_causal, "scale": scale}
    out, logsumexp, *_ = _call(kernel, False, **known, compute_log_sumexp=True)
    return out, logsumexp.flatten(2)[..., : query.shape[2]]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    trains_mask: bool,
    is_causal: bool,
    scale: float | None,
    kernel: str,
) -> list[Tensor]:
    known = _operands(query, key, value, mask) | {"is_causal": is_causal, "scale": scale}
    if kernel == "efficient":  # it never looks at the stride between the rows of `out`
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        logsumexp = F.pad(logsumexp, (0, -query.shape[2] % _ROWS_IN_A_BLOCK), value=math.inf)
    out, logsumexp = _aligned(out), logsumexp.contiguous()
    if kernel == "cudnn":
        logsumexp = logsumexp.unsqueeze(-1)
        if grad_out.stride() != out.stride():
            grad_out = torch.empty_like(out).copy_(grad_out)
    unused = query.new_empty((), dtype=torch.int64)  # the seed, which only dropout reads
    known |= dict.fromkeys(["grad_out", "grad_out_"], _aligned(grad_out))
    known |= {"out": out, "logsumexp": logsumexp, "philox_seed": unused, "philox_offset": unused}
    known |= {"max_q": query.shape[2], "max_k": key.shape[2], "dropout_p": 0.0}
    gradients = _call(kernel, True, **known, grad_input_mask=[True] * 3 + [trains_mask])
    return list(gradients[: 3 + trains_mask])


def _define(name: str, schema: str, body: Callable[..., Any]) -> Any:
    torch.library.define(f"meshwright::{name}", schema)
    torch.library.impl(f"meshwright::{name}", "default", body)
    operator = getattr(torch.ops.meshwright, name).default
    rule(operator)(attention)
    return operator


fused = _define("attention", f"({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)", _forward)
fused_backward = _define(
    "attention_backward",
    f"(Tensor grad_out, {_OPERANDS}, Tensor out, Tensor logsumexp, bool trains_mask, {_SETTINGS})"
    " -> Tensor[]",
    _backward,
)


class _Dropped:
    """Attention with dropout, written out.

    A kernel draws by position in its own block, so a backward pass that was split otherwise than
    the forward one would drop other weights. Here the weights that were kept are a tensor.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        query, self._groups = given["query"], given["query"].shape[1] // given["key"].shape[1]
        self._dtype, self._boost = query.dtype, 1 / (1 - given["dropout_p"] or math.inf)
        self._scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        self._query = query.to(torch.promote_types(query.dtype, torch.float32))
        self._key, self._value = (
            given[name].to(self._query.dtype).unsqueeze(2).expand(-1, -1, self._groups, -1, -1)
            .flatten(1, 2)
            for name in ("key", "value")
        )  # fmt: skip
        scores = self._query @ self._key.mT * self._scale
        if given.get("attn_bias") is not None:
            scores = scores + given["attn_bias"]
        if given["is_causal"]:
            scores = scores.masked_fill(
                torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf
            )
        self.weights = scores.softmax(-1).masked_fill(scores == -math.inf, 0)

    def forward(self, kept: Tensor) -> Tensor:
        return torch.matmul(self.weights * kept * self._boost, self._value).to(self._dtype)

    def backward(self, grad_out: Tensor, kept: Tensor) -> list[Tensor]:
        grad_out, dropped = grad_out.to(self.weights.dtype), self.weights * kept * self._boost
        terms = grad_out @ self._value.mT * dropped
        scores = terms - self.weights * terms.sum(-1, keepdim=True)
        key, value = (
            gradient.unflatten(1, (-1, self._groups)).sum(2)
            for gradient in (scores.mT @ self._query * self._scale, dropped.mT @ grad_out)
        )
        return [t.to(self._dtype) for t in (scores @ self._key * self._scale, key, value, scores)]


def _named(operator: internals.Operator, args: tuple[Any, ...]) -> dict[str, Any]:
    names = (parameter.name.rstrip("_") for parameter in internals.parameters(operator))
    return {"attn_bias": None, **dict(zip(names, args, strict=True))}


def _decompose_forward(kernel: str, *args: Any) -> tuple[Any, ...]:
    given = _named(internals.attention_kernels()[kernel][0], args)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_bias"))
    if given["dropout_p"]:
        written_out = _Dropped(given)
        seed = torch.rand_like(written_out.weights) >= given["dropout_p"]
        out, logsumexp = written_out.forward(seed), query.new_empty(0)
    else:
        out, logsumexp = fused(query, key, value, mask, given["is_causal"], given["scale"], kernel)
        seed = query.new_empty(0, dtype=torch.int64)
    offset = query.new_empty(0, dtype=torch.int64)
    if kernel == "efficient":
        return out, logsumexp, seed, offset
    return out, logsumexp, None, None, query.shape[2], key.shape[2], seed, offset, None


def _decompose_backward(kernel: str, *args: Any) -> tuple[Tensor | None, ...]:
    given = _named(internals.attention_kernels()[kernel][1], args)
    trains_mask = given["attn_bias"] is not None and given.get("grad_input_mask", [False])[-1]
    if given["dropout_p"]:
        gradients = _Dropped(given).backward(given["grad_out"], given["philox_seed"])
    else:
        tensors = "grad_out query key value attn_bias out logsumexp"
        settings = trains_mask, given["is_causal"], given["scale"], kernel
        gradients = fused_backward(*(given[name] for name in tensors.split()), *settings)
    return (*gradients[: 3 + trains_mask], None)[: 4 if kernel == "efficient" else 3]


for _kernel, (_there, _back) in internals.attention_kernels().items():
    decomposes(_there)(functools.partial(_decompose_forward, _kernel))
    decomposes(_back)(functools.partial(_decompose_backward, _kernel))
