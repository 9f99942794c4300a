"""Dropout masks on the CPU. NumPy draws bits several times as fast as PyTorch does."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from meshwright import randomness

_SMALL = 1 << 13  # below this, seeding a generator takes longer than PyTorch's draws
_CHUNK = 1 << 16  # stays in the cache


def bernoulli(like: Tensor, p: float) -> Tensor:
    """Ones with probability `p`, to 32 bits. PyTorch's stream gives the seed."""
    if like.numel() < _SMALL or not 0 < p < 1:
        return torch.bernoulli(like, p)
    bits, threshold = np.random.SFC64(randomness.draw_seed()), np.uint32(p * 2**32)
    result = torch.empty_like(like)
    flat = result.as_strided([result.numel()], [1])
    for part in flat.split(_CHUNK):
        draws = bits.random_raw((len(part) + 1) // 2).view(np.uint32)[: len(part)]
        part.copy_(torch.from_numpy((draws < threshold).view(np.uint8)))
    return result
