"""Parameters that are stored in shards, and are whole wherever a model computes with them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from meshwright import internals
from meshwright.errors import ModelError
from meshwright.kernels.linear import call_tuned
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor.dist_tensor import DistTensor, apply, whole, wrap

# These ask about the stored tensor, or change it, and read no values.
_ABOUT_THE_SHARDS = frozenset(
    re.findall(
        r"\w+",
        """size dim ndimension numel nelement element_size stride storage_offset is_contiguous type
        is_floating_point is_complex is_conj is_neg is_inference get_device untyped_storage data_ptr
        requires_grad_ __set__ __delete__ __len__ __hash__ __repr__ __dir__""",
    )
)
_WRITING = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"}
# These read large parameters, and give results that share no memory with them.
_ONLY_READING = {
    *(torch.addmm, torch.mm, torch.matmul, Tensor.matmul, torch.nn.functional.linear),
    *(torch.conv1d, torch.conv2d, torch.conv3d, torch.nn.functional.embedding),
}
_FOR_THE_LEAF = {"register_hook"}
_COMPUTED_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}


class Lender(Protocol):
    is_updating: bool

    def lend(self, index: int, low_precision: torch.dtype | None, only_reads: bool) -> Tensor: ...
    def before_write(self) -> None: ...
    def discard_copies(self) -> None: ...
    def leaf(self, index: int) -> Tensor: ...
    def precision_now(self) -> torch.dtype | None: ...


class ShardedTensor(DistTensor):
    """To an optimizer it is a distributed tensor. To other code it is a plain one: each call that
    reads it gets the gathered value, since the ranks' activations are their own.

    So no module needs wrapping, and a parameter may be used anywhere.
    """

    lender: Lender
    position: int

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with internals.without_subclass_functions():
            if (
                name == "__get__"
                and getattr(function.__self__, "__name__", "") not in _COMPUTED_ATTRIBUTES
            ):
                return function(*args)
            if name in _ABOUT_THE_SHARDS and not (name == "type" and len(args) > 1):
                return function(*args, **kwargs)
            if name in _FOR_THE_LEAF:
                return function(args[0].lender.leaf(args[0].position), *args[1:], **kwargs)
            if name == "detach":
                return args[0].data
            tensors = find_arguments((args, kwargs), DistTensor)
            sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
            target = args[0] if args else kwargs.get("tensor")
            writes = (name.endswith("_") and name[:2] != "__") or name in _WRITING
            written = find_arguments(target if writes else kwargs.get("out"), ShardedTensor)
            for lender in dict.fromkeys(tensor.lender for tensor in written):
                lender.before_write()
            if (
                not sharded
                or (writes and written)
                or len(sharded) < len(tensors)
                or sharded[0].lender.is_updating
            ):
                return function(*args, **kwargs)
            if name in ("to", "float", "cpu") and _changes_nothing(function, args, kwargs):
                return args[0]
            return _call_whole(function, sharded, args, kwargs)

    def to_local(self) -> Tensor:
        self.lender.before_write()  # it may be for that
        return super().to_local()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A whole, plain copy, such as an average of the weights starts from. All ranks take it."""
        value = whole(self).clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(value, self.requires_grad) if is_parameter else value

    @property
    def data(self) -> Tensor:
        alias = wrap(self.piece)
        alias.__class__ = ShardedTensor
        vars(alias).update(lender=self.lender, position=self.position)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, DistTensor) and value.piece is self.piece):
            if value.dtype != self.dtype:
                raise ModelError(
                    f"A sharded {self.dtype} parameter cannot become {value.dtype}.\n"
                    "Convert the module before it is sharded, or pass precision=."
                )
            self.lender.before_write()
            wrap(self.piece).copy_(value.detach())


def _changes_nothing(function: Any, args: Any, kwargs: Any) -> bool:
    probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    return isinstance(args[0], ShardedTensor) and function(probe, *args[1:], **kwargs) is probe


class _Borrow(torch.autograd.Function):
    """The gathered value, whose gradient goes to the parameter's leaf."""

    @staticmethod
    def forward(_context: Any, _leaf: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _call_whole(function: Any, sharded: Sequence[ShardedTensor], args: Any, kwargs: Any) -> Any:
    low_precision = sharded[0].lender.precision_now()
    lent: dict[int, tuple[ShardedTensor, Tensor, int]] = {}

    # Under checkpointing nothing is saved, but other hooks might keep what they are given.
    is_hooked = internals.has_saving_hooks()
    may_write = any(kwargs.get(name) is not None for name in ("max_norm", "out"))
    only_reads = function in _ONLY_READING and not is_hooked and not may_write

    def borrow(tensor: ShardedTensor) -> Tensor:
        value = tensor.lender.lend(tensor.position, low_precision, only_reads)
        lent[value.untyped_storage().data_ptr()] = tensor, value, internals.version(value)
        if tensor.requires_grad and torch.is_grad_enabled():
            borrowed: Tensor = apply(_Borrow, tensor.lender.leaf(tensor.position), value.detach)
            return borrowed
        return value.detach()

    args, kwargs = map_arguments((args, kwargs), ShardedTensor, borrow)
    with contextlib.ExitStack() as stack:
        if torch.is_grad_enabled() and not is_hooked:
            owners = {address: entry[0] for address, entry in lent.items()}
            stack.enter_context(
                saved_tensors_hooks(functools.partial(_pack, owners, low_precision), _unpack)
            )
        result = call_tuned(function, args, kwargs)
    if any(internals.version(value) != version for _, value, version in lent.values()):
        sharded[0].lender.discard_copies()
        raise ModelError(
            f"{function.__name__} wrote to a gathered copy of a sharded parameter.\n"
            "Write to the parameter itself, outside forward and on all ranks."
        )
    return result


def _pack(
    owners: dict[int, ShardedTensor], low_precision: torch.dtype | None, tensor: Tensor
) -> Callable[[], Tensor]:
    """Backward gathers a parameter again, so that forward need not keep it."""
    is_dense = tensor.layout == torch.strided and tensor.numel()
    owner = owners.get(tensor.untyped_storage().data_ptr()) if is_dense else None
    if owner is None:
        kept, version = tensor.detach(), internals.version(tensor)
        return lambda: _unchanged(internals.version(kept) == version, kept)
    place, writes = (tensor.shape, tensor.stride(), tensor.storage_offset()), owner.piece.writes[0]
    return lambda: _unchanged(
        owner.piece.writes[0] == writes,
        owner.lender.lend(owner.position, low_precision, not torch.is_grad_enabled()).as_strided(
            *place
        ),
    )


def _unchanged(holds: bool, tensor: Tensor) -> Tensor:
    if not holds:
        raise ModelError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs was changed in place "
            "after forward.\nCall backward before the change, or change a clone."
        )
    return tensor


def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()
