"""How a batch, a module and a loss make one step. Capture and eager mode both run this."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from meshwright.comm.upload import upload
from meshwright.errors import BatchError, MeshwrightError, ModeError
from meshwright.structure import Slot, digest, fill, flatten

Mode = Literal["train", "eval", "predict"]


@dataclass(frozen=True)
class Batch:
    """A batch taken apart. `dims` says along which dimension of each tensor the samples lie."""

    tensors: list[Tensor]
    template: Any
    dims: list[int | None]
    given: Sequence[Tensor] = ()  # the tensors before they went to the device

    @classmethod
    def of(cls, batch: Any, batch_dims: Any, device: torch.device) -> Batch:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise BatchError(
                f"A batch must be a tensor, a tuple, a list or a mapping, but this one is of type "
                f"{type(batch).__name__}.\nReturn one of those from the collate function."
            )
        tensors, template = flatten(batch)
        sizes = collections.Counter(tensor.shape[0] for tensor in tensors if tensor.ndim)
        size = max(sizes, key=sizes.__getitem__, default=None)
        dims = [0 if tensor.ndim and tensor.shape[0] == size else None for tensor in tensors]
        if batch_dims is not None:
            _apply_dims(template, batch_dims, tensors, dims)
        return cls([upload(tensor, device) for tensor in tensors], template, dims, tensors)

    def build(self, tensors: Sequence[Tensor]) -> Any:
        return fill(self.template, tensors)

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that a graph depends on: the sizes of the tensors, and whatever is not a tensor."""
        kinds = [(tuple(t.shape), t.dtype, t.requires_grad) for t in self.tensors]
        return (digest(self.template), *kinds)

    def __str__(self) -> str:
        kinds = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors]
        return str(self.build([_Text(kind) for kind in kinds]))[:400]  # type: ignore[misc]

    def misfit(self, error: Exception) -> Exception:
        """What to raise when the model fails on this batch."""
        usual = (RuntimeError, ValueError, TypeError, LookupError, AssertionError)
        if isinstance(error, MeshwrightError | torch.OutOfMemoryError) or not isinstance(
            error, usual
        ):
            return error
        misfit = BatchError(
            f"The model failed on this batch: {type(error).__name__}: {error}\n"
            f"The batch is {self}. Check that its shapes, dtypes and values fit the model. With a "
            "loss, the last item of a tuple is the label; a mapping is passed by keywords."
        )
        misfit.__cause__ = error
        return misfit


class _Text(str):
    __repr__ = str.__str__


def _apply_dims(part: Any, given: Any, tensors: list[Tensor], dims: list[int | None]) -> None:
    if isinstance(part, Slot) and (given is None or isinstance(given, int)):
        shape = tuple(tensors[part.index].shape)
        if given is not None and not -len(shape) <= given < len(shape):
            raise BatchError(
                f"batch_dims names dimension {given} of a tensor of shape {shape}.\n"
                "Give the dimension along which its samples lie, or None."
            )
        dims[part.index] = None if given is None else given % len(shape)
    elif isinstance(part, Slot) and isinstance(given, list | tuple) and given:
        _apply_dims(part, given[0], tensors, dims)  # a prediction's input, without its label
    elif isinstance(part, Mapping) and isinstance(given, Mapping):
        for key in part.keys() & given.keys():
            _apply_dims(part[key], given[key], tensors, dims)
    elif isinstance(part, list | tuple) and isinstance(given, list | tuple):
        for pair in zip(part, given, strict=False):
            _apply_dims(*pair, tensors, dims)
    elif given is not None and not isinstance(given, int):
        raise BatchError(
            f"batch_dims holds {given!r} where the batch holds a {type(part).__name__}.\n"
            "Shape it like the batch, with a dimension or None for each tensor."
        )
    elif isinstance(part, Mapping | list | tuple):
        for inner in part.values() if isinstance(part, Mapping) else part:
            _apply_dims(inner, given, tensors, dims)


@dataclass(frozen=True)
class Task:
    """What a step computes. In predict mode the batch holds no label."""

    module: torch.nn.Module
    loss: Callable[..., Any] | None
    mode: Mode
    with_outputs: bool = False
    precision: torch.dtype | None = None
    device_type: str = "cpu"
    loss_scale: Tensor | None = None

    def __call__(self, batch: Any) -> tuple[Tensor | None, Any]:
        """The loss, and the module's outputs if they are wanted."""
        if self.precision is None:
            return self._run(batch)
        # With its cache, a weight's gradients would add up in the low precision.
        with torch.autocast(self.device_type, self.precision, cache_enabled=False):
            return self._run(batch)

    def scaled(self, loss: Tensor) -> Tensor:
        """What to differentiate."""
        return loss if self.loss_scale is None else loss * self.loss_scale

    def _run(self, batch: Any) -> tuple[Tensor | None, Any]:
        labelled = self.loss is not None and self.mode != "predict"
        label = batch
        if isinstance(batch, Mapping):
            outputs = self.module(**batch)
        elif isinstance(batch, Tensor):
            outputs = self.module(batch)
        elif labelled:
            outputs, label = self.module(*batch[:-1]), batch[-1]
        else:
            outputs = self.module(*batch)
        if self.mode == "predict":
            return None, outputs
        loss = self.loss(outputs, label) if self.loss else self._own_loss(outputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
            raise ModeError(
                f"The loss must be one number in a tensor, but {found}.\nTake its mean."
            )
        if self.mode == "train" and not loss.requires_grad:
            raise ModeError(
                "The loss depends on no parameter that requires a gradient.\n"
                "Unfreeze some, or use eval mode."
            )
        return loss.reshape(()), outputs if self.with_outputs else None

    def _own_loss(self, outputs: Any) -> Any:
        if isinstance(outputs, Tensor) and outputs.ndim == 0:
            return outputs
        loss = (
            outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
        )
        if loss is None:
            raise ModeError(
                f"{self.mode} mode needs a loss, but the module's output is not a 0-d tensor and "
                "has no .loss.\nPass loss= to to_static, or put the labels in the batch."
            )
        return loss
