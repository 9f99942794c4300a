"""Which of a rank's calls go to a faster kernel with the same arithmetic."""

from __future__ import annotations

import torch

from meshwright.kernels import convolutions, masks, products
from meshwright.rules.call import Local
from meshwright.rules.rule import aten

_MADE_OF_PRODUCTS = (
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)


def substitute(local: Local, dtype: torch.dtype, device: torch.device) -> Local:
    """`local` itself, if there is none."""
    if device.type != "cpu":
        return local
    if local.function is aten.bernoulli.p and not any(local.kwargs.values()):
        return Local(masks.bernoulli, local.args, {})
    if dtype in products.NARROW and local.function in _MADE_OF_PRODUCTS:
        return local.through(products.widened_if_faster, dtype)
    if local.kwargs or (dtype != torch.float32 and dtype not in products.NARROW):
        return local
    if local.function is aten.convolution.default:
        return Local(convolutions.convolution, local.args, {})
    if local.function is aten.convolution_backward.default:
        return Local(convolutions.convolution_backward, local.args, {})
    if local.function is aten.mm.default:
        return Local(products.product, local.args, {})
    if local.function is aten.addmm.default:
        bias, left, right = local.args
        if bias.shape == right.shape[1:]:
            return Local(products.product, (left, right, bias), {})
    return local
