"""Mixed precision: master weights in float32, and the loss scale that float16 needs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.comm import job

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_FIRST_SCALE, _STEPS_BEFORE_GROWTH = 2.0**16, 2000  # as in `torch.amp.GradScaler`


def widen(parameters: Sequence[Tensor], optimizer: Optimizer | None) -> None:
    """What is trained becomes float32, since 16 bits would lose a small update."""
    for parameter in parameters:
        if parameter.requires_grad and parameter.dtype in DTYPES.values():
            gradient, parameter.grad = parameter.grad, None
            state = optimizer.state.get(parameter, {}) if optimizer else {}
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                    state[name] = value.float()
            parameter.data = parameter.data.float()
            parameter.grad = None if gradient is None else gradient.float()


class LossScale:
    """Every rank has the same, since all judge by the global norm of the gradients."""

    def __init__(self) -> None:
        self.tensor = torch.tensor(_FIRST_SCALE, dtype=torch.float32, device=job.device())
        self.value, self.good_steps = _FIRST_SCALE, 0

    def allows_update(self, norm: Tensor) -> bool:
        is_finite = bool(norm.isfinite())
        self.good_steps = self.good_steps + 1 if is_finite else 0
        if not is_finite:
            self.set(self.value / 2, 0)
        elif self.good_steps == _STEPS_BEFORE_GROWTH:
            self.set(self.value * 2, 0)
        return is_finite

    def set(self, value: float, good_steps: int) -> None:
        limits = torch.finfo(torch.float32)
        self.value, self.good_steps = min(max(value, limits.tiny), 1 / limits.tiny), good_steps
        self.tensor.fill_(self.value)
