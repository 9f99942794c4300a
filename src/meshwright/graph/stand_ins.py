"""Tracing a model that has no weights, for a device that is not here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright import internals
from meshwright.errors import CaptureError, ModelError
from meshwright.tensor.dist_tensor import user_hooks, user_layouts

CPU = torch.device("cpu")


class _Hollow(Tensor):
    """Sizes without data. The recorder answers for it, so nothing is ever computed on it."""

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise CaptureError(f"it needs a tensor's values for {operator}, and planning reads none")


class _HollowParameter(_Hollow, nn.Parameter):
    pass


def hollow(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor on the CPU with the same sizes, which takes no memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    kind = _HollowParameter if isinstance(tensor, nn.Parameter) else _Hollow
    settings = tensor.shape, tensor.stride(), dtype or tensor.dtype, CPU, 0
    made = internals.hollow_factory(kind, *settings)().requires_grad_(tensor.requires_grad)
    for hook in user_hooks(tensor):
        made.register_hook(hook)
    return made


@contextlib.contextmanager
def standing_in(modules: Iterable[nn.Module], widens: bool) -> Iterator[None]:
    """Meanwhile the modules hold hollow tensors. With `widens`, none trains in under 32 bits."""
    made: dict[int, Tensor] = {}
    originals = []
    for owner in modules:
        for name, tensor in [
            *owner.named_parameters(recurse=False, remove_duplicate=False),
            *owner.named_buffers(recurse=False, remove_duplicate=False),
            *((name, value) for name, value in vars(owner).items() if isinstance(value, Tensor)),
        ]:
            if nn.parameter.is_lazy(tensor):
                raise ModelError(
                    f"{type(owner).__name__}.{name} is lazy, so its size is unknown.\n"
                    "Call the module once before planning."
                )
            if tensor.is_leaf and not user_layouts([tensor]):
                is_narrow = widens and tensor.requires_grad and tensor.itemsize < 4
                made.setdefault(id(tensor), hollow(tensor, torch.float32 if is_narrow else None))
                originals.append((owner, name, tensor))
    try:
        for owner, name, tensor in originals:
            setattr(owner, name, made[id(tensor)])
        yield
    finally:
        for owner, name, tensor in originals:
            setattr(owner, name, tensor)


class AsOnGpu(TorchFunctionMode):
    """Keeps as one operator what a GPU runs as one kernel, and a CPU as several."""

    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self._fused = _FUSED if is_gpu else {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        fused = self._fused.get(function)
        result = fused(*args, **kwargs or {}) if fused else None
        return function(*args, **kwargs or {}) if result is None else result


def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """A CPU forms the whole matrix of scores for the sake of dropout, or of a trained bias."""
    attend = torch.nn.functional.scaled_dot_product_attention
    is_usual = query.ndim == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]
    if attn_mask is None or not attn_mask.requires_grad or not is_usual:
        return attend(query, key, value, attn_mask, 0.0, is_causal, **options)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value, bias = (tensor.to(dtype) for tensor in (query, key, value, attn_mask))
    bias, kernel = (
        bias.expand(*query.shape[:3], key.shape[2]),
        internals.attention_kernels()["efficient"][0],
    )
    result: Tensor = kernel(
        query, key, value, bias, True, 0.0, is_causal, scale=options.get("scale")
    )[0]
    return result


_FUSED: dict[Any, Any] = {
    torch.nn.functional.dropout: _dropout,
    torch.nn.functional.scaled_dot_product_attention: _attention,
}
