"""The distributed tensor."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm import job
from meshwright.errors import CaptureError, OperatorError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Placement, to_placements
from meshwright.tensor.piece import Piece, Spec, gather_everywhere, move, spec_of

_OWN_ATTRIBUTES = ("piece", "has_own_hook", "placed_by_planner")

# Within a step of `to_static` it is "traced" or "eager": there the user's tensors may be fake or
# plain where, called by hand, they would be distributed.
step_kind: contextvars.ContextVar[str | None] = contextvars.ContextVar("step_kind", default=None)
# Within `shard_layer`, `parameter.data = distributed` places the parameter.
placed_by_assignment: contextvars.ContextVar[dict[int, DistTensor] | None] = contextvars.ContextVar(
    "placed_by_assignment", default=None
)


class DistTensor(Tensor):
    """A tensor with a global shape, of which each rank holds a piece.

    Make one with `shard_tensor`. It works with PyTorch's operators, and a plain tensor among their
    arguments counts as replicated.
    """

    piece: Piece
    refresh: ClassVar[Callable[[Piece], None]]  # set by `dispatch`, as is `__torch_dispatch__`
    settle_gradient: ClassVar[Any]  # set by `resharding`
    join_pieces: ClassVar[Callable[[Tensor, Layout], DistTensor]]  # set by `creation`
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @property
    def process_mesh(self) -> ProcessMesh:
        return self.piece.spec.layout.mesh

    @property
    def placements(self) -> list[Placement]:
        return to_placements(self.piece.spec.layout)

    def to_local(self) -> Tensor:
        """This rank's piece; an empty tensor on a rank outside the mesh."""
        return to_local(self)

    def _set_requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    requires_grad = property(Tensor.requires_grad.__get__, _set_requires_grad)  # type: ignore[attr-defined]

    def requires_grad_(self, mode: bool = True) -> Self:
        super().requires_grad_(mode)
        if mode and self.is_leaf and not vars(self).keys() & {"has_own_hook", "placed_by_planner"}:
            vars(self)["has_own_hook"] = True
            hook = functools.partial(DistTensor.settle_gradient, self.piece.spec.layout)
            self.register_hook(hook)  # type: ignore[no-untyped-call]
        return self

    def tolist(self) -> Any:
        return whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = whole(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a write could not reach the pieces
        return array

    @property
    def data(self) -> Tensor:
        return wrap(self.piece)

    @data.setter
    def data(self, value: Tensor) -> None:
        # PyTorch's own setter would swap the sizes and leave the piece behind.
        if value.shape != self.shape:
            raise OperatorError(
                f"A distributed tensor of shape {tuple(self.shape)} cannot take data of shape "
                f"{tuple(value.shape)}.\nResize the module before it is distributed."
            )
        layout = self.piece.spec.layout
        is_alike = isinstance(value, DistTensor) and value.piece.spec.layout is layout
        new = value.data if is_alike else from_piece(local_in(value, layout), layout)
        internals.copy_sizes(self, new)
        self.piece = vars(new)["piece"]

    def __copy__(self) -> DistTensor:
        return wrap(self.piece).requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistTensor:
        result = wrap(Piece(self.piece.spec, local_of(self).clone()))
        attributes = {
            name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES
        }
        vars(result).update(copy.deepcopy(attributes, memo))
        result.requires_grad_(self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise _held_in_pieces("cannot be pickled")

    def data_ptr(self) -> int:
        """Writers such as safetensors would read from the address, and take equal ones for ties."""
        if self.is_cpu:  # on a GPU, `nn.RNN` asks, and does without flat weights if it gets zeros
            raise _held_in_pieces("has no address in memory")
        return super().data_ptr()

    def storage(self) -> NoReturn:
        raise _held_in_pieces("has no storage")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        layout = self.piece.spec.layout
        held = f"local={self.piece.local}" if job.rank() in layout.mesh else "not on this rank"
        return f"DistTensor({layout} on {layout.mesh}, {held})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)


def _held_in_pieces(consequence: str) -> OperatorError:
    return OperatorError(
        f"A distributed tensor {consequence}: this rank holds its own piece alone.\n"
        "For save_pretrained or torch.save, call mw.export(path, model) or mw.save(path, state) "
        "on all ranks. mw.unshard_dtensor(tensor), on all ranks too, gives a plain tensor."
    )


def wrap(piece: Piece) -> DistTensor:
    tensor = factory(piece.spec, piece.local.device)()
    tensor.piece = piece
    return tensor


@functools.lru_cache(maxsize=1 << 16)
def factory(spec: Spec, device: torch.device) -> Callable[[], DistTensor]:
    shape = spec.layout.shape
    return internals.hollow_factory(
        DistTensor, shape, spec.strides, spec.dtype, device, spec.offset
    )


def from_piece(local: Tensor, layout: Layout) -> DistTensor:
    """Wrap a local tensor, without checks and outside autograd."""
    _guard_memory()
    return wrap(Piece(spec_of(layout, local.dtype), local))


@functools.cache
def _guard_memory() -> torch.library.Library:
    """In two places PyTorch reads a tensor's memory without asking it. There it gets the whole."""

    def plain(item: Any) -> Any:
        return whole(item) if isinstance(item, DistTensor) else item

    def assigned(tensor: Tensor, value: Any) -> Any:
        noted = placed_by_assignment.get()
        if noted is None or not isinstance(value, DistTensor):
            return plain(value)
        noted[id(tensor)] = value
        return tensor.data

    internals.convert_assigned_data(assigned)
    split = torch.ops.aten.tensor_split.tensor_indices_or_sections
    kernels = torch.library.Library("aten", "IMPL")  # they hold for as long as this is kept
    for key in "AutogradCPU", "AutogradCUDA":
        kernels.impl(
            split, lambda x, at, dim=0: internals.run_composite(split, x, plain(at), dim), key
        )
    return kernels


def local_of(tensor: Tensor) -> Tensor:
    """This rank's data, outside autograd. A plain tensor is its own piece."""
    if not isinstance(tensor, DistTensor):
        return tensor.detach()
    piece = tensor.piece
    if piece.is_copy:
        DistTensor.refresh(piece)
    return piece.local


def stored_layout(tensor: Tensor) -> Layout | None:
    """A distributed tensor's layout; None for a plain one."""
    return tensor.piece.spec.layout if isinstance(tensor, DistTensor) else None


def layout_of(tensor: Tensor, mesh: ProcessMesh) -> Layout:
    """A tensor's layout. A plain tensor counts as replicated on `mesh`."""
    return (
        tensor.piece.spec.layout if isinstance(tensor, DistTensor) else Layout(mesh, tensor.shape)
    )


def local_in(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of a plain or distributed tensor under `layout`, outside autograd."""
    return move(local_of(tensor), layout_of(tensor, layout.mesh), layout)


def whole(tensor: Tensor) -> Tensor:
    """The global value on every rank, outside autograd. It may share the tensor's memory."""
    if not isinstance(tensor, DistTensor):
        return tensor.detach()
    return gather_everywhere(local_of(tensor), tensor.piece.spec.layout).detach()


def gradient_layout(layout: Layout) -> Layout:
    """Each term of a sum gets the whole gradient."""
    return layout.replace(dict.fromkeys(layout.partial))


def apply(function: Any, *args: Any) -> Any:
    """Call an autograd function, whose `apply` PyTorch leaves without annotations."""
    return function.apply(*args)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DistTensor, varying: Iterable[int]) -> Tensor:
        layout = gradient_layout(tensor.piece.spec.layout)
        context.layout = layout.replace({a: "sum" for a in varying if layout.states[a] is None})
        return local_of(tensor).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return DistTensor.join_pieces(gradient, context.layout), None


def to_local(tensor: DistTensor, varying: Iterable[int] = ()) -> Tensor:
    """Along the axes in `varying`, replicas use the piece differently, so their gradients add."""
    refuse_tracing("to_local")
    local: Tensor = apply(_ToLocal, tensor, varying)
    return local


def refuse_tracing(name: str) -> None:
    if step_kind.get() == "traced":
        raise CaptureError(f"it works on the ranks' pieces, with {name}")


def user_layouts(tensors: Iterable[Tensor]) -> list[Layout]:
    """The layouts of those tensors that the user placed, and not the planner."""
    placed = (
        t for t in tensors if isinstance(t, DistTensor) and "placed_by_planner" not in vars(t)
    )
    return [tensor.piece.spec.layout for tensor in placed]


def user_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """A tensor's gradient hooks, without our own."""
    hooks = internals.gradient_hooks(tensor)
    return [h for h in hooks if getattr(h, "func", None) is not DistTensor.settle_gradient]


@contextlib.contextmanager
def within_step(kind: str) -> Iterator[None]:
    token = step_kind.set(kind)
    try:
        yield
    finally:
        step_kind.reset(token)
