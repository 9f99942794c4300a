"""Operators that treat each element alone, and factories."""

from __future__ import annotations

import math

import torch

from meshwright.rules.call import Call
from meshwright.rules.rule import Rule, except_along, numbered, rule, shaped

_LINEAR = {
    "add": ["self other"],
    "sub": ["self other"],
    "rsub": ["self other"],
    "mul": ["self"],
    "div": ["self"],
    "neg": ["self"],
    "clone": ["self"],
    "_to_copy": ["self"],
    "copy": ["src"],
    "where": ["self other"],
    "masked_fill": ["self value"],
}


@rule(
    torch.Tag.pointwise,
    "_to_copy copy fill zero floor_divide complex polar hardswish _prelu_kernel",
    "_prelu_kernel_backward elu_backward hardshrink_backward hardsigmoid_backward",
    "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward",
    "softshrink_backward __lshift__ __rshift__",
    "bernoulli native_dropout normal_functional uniform exponential cauchy log_normal geometric",
    "normal random poisson binomial _standard_gamma",
)
def elementwise(call: Call) -> Rule | None:
    if call.get("size") is not None:
        return factory(call)  # `normal` of two numbers
    if call.get("device") is not None and call["device"].type == "meta":
        return None
    is_linear = call.name not in ("mul", "div") or _scales_safely(call)
    return except_along(call, [], linear=_LINEAR.get(call.name, []) if is_linear else [])


def _scales_safely(call: Call) -> bool:
    """Terms of unlike sign that each become infinite would add up to NaN."""
    factor = call["other"]
    is_number = isinstance(factor, int | float) and 0 < abs(factor) < math.inf
    return is_number and call.get("rounding_mode") is None and call.output.dtype != torch.float16


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def like(call: Call) -> Rule:
    return except_along(call, [])


@rule(
    "empty zeros ones full rand randn randint scalar_tensor",
    "new_empty new_zeros new_ones new_full",
)
def factory(call: Call) -> Rule:
    local = shaped(call) if call.get("size") else None
    return Rule(call, {}, [numbered(call.output.ndim)], local=local)


@rule("arange linspace logspace eye randperm")
def sequence(call: Call) -> Rule:
    """Every rank builds these small tensors whole; taking a slice of one costs nothing."""
    return Rule(call, {}, [])


_BLIND = {"copy", "fill", "zero", "normal_functional", "uniform", "exponential", "cauchy"}
_BLIND |= {"log_normal", "geometric", "random"}


def ignores_first_input(call: Call) -> bool:
    """Whether the call takes only a shape or a dtype from its first tensor, and no values."""
    if call.name == "bernoulli":
        return call.get("p") is not None
    named = call.name.endswith("_like") or call.name.startswith("new_") or call.name in _BLIND
    return named and call.operator.namespace == "aten"
