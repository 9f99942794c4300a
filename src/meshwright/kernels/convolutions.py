"""Convolutions on the CPU whose weights outweigh their images, as in a network's last layers.

PyTorch's kernel repacks the weights in every call. Unfolding the image moves less, and leaves one
matrix product with the weights as they lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from meshwright.kernels.products import product
from meshwright.rules.rule import aten

_MANY_WEIGHTS = 1 << 16  # fewer stay in the cache, where repacking costs little


def convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if not _pays(image, weight, *geometry):
        usual: Tensor = aten.convolution.default(image, weight, bias, *geometry)
        return usual
    patches = _patches(image, weight, *geometry[:2])
    flat = product(weight.flatten(1), patches.flatten(0, 2).flatten(1))
    result: Tensor = flat.unflatten(1, patches.shape[3:]).permute(3, 0, 1, 2).contiguous()
    return result if bias is None else result.add_(bias.view(-1, 1, 1))


def convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> Any:
    bias_sizes, *geometry, (to_image, to_weight, to_bias) = settings
    is_unfolded = to_weight and _pays(image, weight, *geometry)
    wanted = [to_image, to_weight and not is_unfolded, to_bias]
    results: list[Tensor | None] = [None] * 3
    if any(wanted):
        usual = aten.convolution_backward.default
        results[:] = usual(gradient, image, weight, bias_sizes, *geometry, wanted)
    if is_unfolded:
        patches = _patches(image, weight, *geometry[:2]).flatten(0, 2).flatten(1)
        results[1] = product(gradient.permute(1, 2, 3, 0).flatten(1), patches.t()).view_as(weight)
    return tuple(results)


def _pays(image: Tensor, weight: Tensor, *geometry: Any) -> bool:
    stride, padding, dilation, transposed, _, groups = geometry
    is_plain = len(stride) == len(padding) == 2 and set(dilation) == {1} and groups == 1
    return (
        is_plain
        and not transposed
        and weight.is_contiguous()
        and weight.numel() > max(4 * image.numel(), _MANY_WEIGHTS)
    )


def _patches(
    image: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """By channel, place in the kernel, place in the result and sample. Samples copy as one run."""
    (samples, channels, height, width), (top, left) = image.shape, padding
    padded = image.new_zeros(channels, height + 2 * top, width + 2 * left, samples)
    padded[:, top : top + height, left : left + width] = image.permute(1, 2, 3, 0)
    windows = padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    return windows.permute(0, 4, 5, 1, 2, 3).contiguous()
