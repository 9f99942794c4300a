"""Moving batches to the device while it is still at work on the step before."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for a GPU.

    The host runs ahead of the device, so the copy overlaps the last step, and no loader has to be
    read ahead of its position.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if device.type != "cuda" or not is_plain or not tensor.is_cpu or tensor.requires_grad:
        return tensor.to(device)
    # Even a pinned tensor is copied, since its owner may refill it before the device has read it.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    stream, current = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        moved = pinned.to(device, non_blocking=True)
    current.wait_stream(stream)
    moved.record_stream(current)  # or the next batch could get its memory while a step reads it
    return moved
