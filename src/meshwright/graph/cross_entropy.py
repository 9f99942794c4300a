"""Cross-entropy over many classes, as a maximum, a sum and elementwise steps.

The ordinary rules then split the vocabulary, and a program computes it all in the memory of the
scores. PyTorch's own operators need the classes whole, and hold three tensors of that size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_MANY_CLASSES = 1024  # with fewer, the further operators cost more than they save


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, labels: Tensor) -> Tensor:
        chosen, highest = scores.gather(1, labels), scores.amax(1, keepdim=True)
        odds = (scores - highest).exp()
        total = odds.sum(1, keepdim=True)
        context.save_for_backward(scores, odds, total, labels)
        return highest - chosen + total.log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        scores, odds, total, labels = context.saved_tensors
        if torch.is_grad_enabled():  # only a second derivative makes a graph keep the scores
            odds, total = scores.softmax(1), 1
        return (odds * (gradient / total)).scatter_add(1, labels, -gradient), None


def cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """The arguments are those of `torch.nn.functional.cross_entropy`. None leaves it to that."""
    is_cast = torch.is_autocast_enabled(input.device.type) and input.dtype.itemsize == 2
    if (
        any(
            value is not None and (name != "label_smoothing" or value)
            for name, value in others.items()
        )
        or not (input.is_floating_point() and (input.dtype.itemsize >= 4 or is_cast))
        or (input.ndim, target.shape, target.dtype) != (2, input.shape[:1], torch.int64)
        or input.shape[1] < _MANY_CLASSES
        or reduction not in ("mean", "sum", "none")
    ):
        return None
    apply: Any = _Losses.apply
    counted = target != ignore_index
    losses = apply(input.float() if is_cast else input, (target * counted).unsqueeze(1))
    losses = torch.where(counted, losses.squeeze(1), 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum(dtype=losses.dtype)
