"""Operators that are split as the simpler operators that they are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.internals import Operator
from meshwright.rules.bodies import is_dense
from meshwright.rules.call import Operand, is_random, named_arguments
from meshwright.rules.losses import MEAN, NONE
from meshwright.rules.rule import aten, builder_for
from meshwright.structure import map_arguments

Decomposition = Callable[..., Any]
_OURS: dict[Operator, Decomposition] = {}


def decompose(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result by way of other operators, or NotImplemented if the call should stay as it is."""
    if operator in _OURS:
        return _OURS[operator](*named_arguments(operator, args, kwargs).values())
    if internals.is_composite(operator):
        return internals.run_composite(operator, *args, **kwargs)
    if is_decomposed_by_pytorch(operator):
        return internals.core_decompositions()[operator](*args, **kwargs)
    return NotImplemented


def is_decomposed_by_pytorch(operator: Operator) -> bool:
    # A view must stay a view, and a write a write.
    writes = any(parameter.written for parameter in internals.parameters(operator))
    stays = builder_for(operator) or operator.is_view or writes or is_random(operator)
    return not stays and operator in internals.core_decompositions()


def may_decompose(operator: Operator) -> bool:
    return (
        operator in _OURS or internals.is_composite(operator) or is_decomposed_by_pytorch(operator)
    )


def decomposes(*operators: Operator) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _OURS.update(dict.fromkeys(operators, function))
        return function

    return register


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _mean_of_labels(operator: Operator) -> Decomposition:
    """Ranks and micro-batches hold different numbers of ignored labels, so the sum and the count
    add up apart. The count needs the labels alone, and so is known before any micro-batch runs.
    """

    def mean(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
        if reduction == NONE or scores.ndim == 1:
            return NotImplemented
        losses, counted = operator(scores, target, weight, NONE, ignored)[0], target != ignored
        shares = counted if weight is None else _precise(weight)[target * counted] * counted
        # Half precision would overflow in the sum, and miscount.
        total = _precise(losses).sum()
        count = shares.sum(dtype=total.dtype)
        return (total / count if reduction == MEAN else total).to(scores.dtype), count.to(
            scores.dtype
        )

    return mean


for _operator in aten.nll_loss_forward.default, aten.nll_loss2d_forward.default:
    decomposes(_operator)(_mean_of_labels(_operator))


def _channels(image: Tensor) -> tuple[list[int], list[int], int]:
    """The dimensions that batch norm reduces, the shape of a statistic, and the count."""
    dims = [0, *range(2, image.ndim)]
    return dims, [-1] + [1] * (image.ndim - 2), math.prod(image.shape[dim] for dim in dims)


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(
    image: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return NotImplemented
    dims, shape, count = _channels(image)
    mean = _precise(image).mean(dims)
    variance = (image - mean.view(shape)).square().mean(dims)
    if running_mean is not None and running_variance is not None:
        unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
        running_variance.copy_(running_variance * (1 - momentum) + unbiased * momentum)
    affine = [None if tensor is None else _precise(tensor) for tensor in (weight, bias)]
    result = aten.native_batch_norm(image, *affine, mean, variance, False, 0.0, eps)[0]
    return result, mean, (variance + eps).rsqrt()


@decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    gradient: Tensor,
    image: Tensor,
    weight: Tensor | None,
    _running_mean: Tensor | None,
    _running_variance: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    training: bool,
    _eps: float,
    wanted: Sequence[bool],
) -> Any:
    if not training:
        return NotImplemented
    _, shape, count = _channels(image)
    gain = torch.ones_like(mean) if weight is None else _precise(weight)
    # First as if the statistics were constants, then what flows through them.
    fixed = mean, inverse_deviation.pow(-2), None, None
    direct, to_weight, to_bias = aten.native_batch_norm_backward(
        gradient, image, gain, *fixed, False, 0.0, [wanted[0], True, True]
    )
    if wanted[0]:
        scale = gain * inverse_deviation / -count
        slope, shift = (scale * inverse_deviation * to_weight).view(shape), scale * to_bias
        direct = direct + torch.addcmul(shift.view(shape), image - mean.view(shape), slope)
    dtype = (image if weight is None else weight).dtype
    results = direct, to_weight, to_bias
    return tuple(
        result.to(kind) if needed else None
        for result, kind, needed in zip(results, (image.dtype, dtype, dtype), wanted, strict=True)
    )


@decomposes(aten.convolution_backward.default)
def _convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> Any:
    """The bias's gradient goes apart: unlike the others, it knows nothing of input channels."""
    _, *geometry, wanted = settings
    if not wanted[2]:
        return NotImplemented
    results = None, None
    if any(wanted[:2]):
        mask = [*wanted[:2], False]
        results = aten.convolution_backward(gradient, image, weight, None, *geometry, mask)[:2]
    return *results, gradient.sum(_channels(gradient)[0])


@decomposes(aten.as_strided.default)
def _as_strided(
    tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> Any:
    """A view of all the elements, each once, is a reshape between two permutations."""
    given = Operand.of(0, tensor)
    wanted = Operand(0, tuple(size), tensor.dtype, tuple(stride), given.offset)
    is_whole = offset in (None, given.offset) and given.numel == wanted.numel > 0
    if not (is_whole and is_dense(given) and is_dense(wanted)):
        return NotImplemented
    before, after = (
        sorted(range(o.ndim), key=lambda dim: -o.strides[dim]) for o in (given, wanted)
    )
    in_memory_order = tensor.permute(before).view([size[dim] for dim in after])
    return in_memory_order.permute([after.index(dim) for dim in range(len(after))])


def _copy_of(view: Callable[..., Any]) -> Decomposition:
    def copy(*args: Any) -> Any:
        return map_arguments(
            view(*args), Tensor, lambda t: t.clone(memory_format=torch.contiguous_format)
        )

    return copy


decomposes(aten.narrow_copy.default)(_copy_of(torch.narrow))
decomposes(aten.view_copy.default)(_copy_of(torch.reshape))
decomposes(aten.permute_copy.default)(_copy_of(torch.permute))
decomposes(aten.unbind_copy.int)(_copy_of(torch.unbind))
decomposes(aten.dist.default)(lambda one, other, p: torch.linalg.vector_norm(one - other, p))


@decomposes(aten.linalg_vector_norm.default)
def _norm(tensor: Tensor, order: float, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Any:
    """As a sum, so that the norm of a split tensor moves one number and not the tensor."""
    if order not in (1, 2, math.inf) or not tensor.is_floating_point() or not tensor.numel():
        return NotImplemented
    dims, result_type = dim or [], dtype or tensor.dtype
    tensor = _precise(tensor.to(result_type))
    if order == 2:
        return (tensor * tensor).sum(dims, keepdim).sqrt().to(result_type)
    reduce = torch.sum if order == 1 else torch.amax
    return reduce(tensor.abs(), dims, keepdim).to(result_type)
