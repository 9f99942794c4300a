"""Every use of a private PyTorch name. Each has a test, so a new release fails in one place."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "Operator", "OperatorFamily", "TorchDispatchMode"]

Operator = OpOverload
OperatorFamily = OpOverloadPacket
Subclass = TypeVar("Subclass", bound=torch.Tensor)

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)

no_torch_function = torch._C._disabled_torch_function_impl
_DATA: Any = vars(torch._C.TensorBase)["data"]
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms = torch._C._are_functorch_transforms_active
_function_modes = torch._C._is_torch_function_mode_enabled

_aten: Any = torch.ops.aten
_METHODS: dict[Any, Callable[..., Any]] = {
    _aten.reshape.default: torch.Tensor.reshape,
    _aten.t.default: torch.Tensor.t,
    _aten.transpose.int: torch.Tensor.transpose,
    _aten.add.Tensor: torch.add,
    _aten.sub.Tensor: torch.sub,
    _aten.mul.Tensor: torch.mul,
    _aten.div.Tensor: torch.div,
}


class Parameter(NamedTuple):
    """One argument in an operator's schema."""

    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool


@functools.cache
def parameters(operator: Operator) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            argument.name,
            str(argument.type),
            argument.default_value,
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
        )
        for argument in operator._schema.arguments
    )


def return_types(operator: Operator) -> tuple[str, ...]:
    return tuple(str(result.type) for result in operator._schema.returns)


def find_operator(item: object) -> Operator | OperatorFamily | None:
    """The operator behind a custom operator's definition, or behind a name such as `"ns::op"`."""
    if isinstance(item, str):
        namespace, _, name = item.partition("::")
        item = getattr(getattr(torch.ops, namespace), name, None) if name else None
    item = getattr(item, "_opoverload", item) if isinstance(item, CustomOpDef) else item
    return item if isinstance(item, Operator | OperatorFamily) else None


def direct(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator's quickest entry: its C++ one, or the method of the same meaning."""
    return _METHODS.get(function, function._op) if isinstance(function, Operator) else function


@functools.cache
def is_composite(operator: Operator) -> bool:
    """Whether PyTorch itself defines the operator by other operators alone."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    native = ("CPU", "CompositeExplicitAutograd")
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, native))


def run_composite(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def core_decompositions() -> Mapping[Operator, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd

    return cast(Mapping[Operator, Callable[..., Any]], _core_aten_decompositions_post_autograd())


def hollow_factory(
    cls: type[Subclass],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: int,
) -> Callable[[], Subclass]:
    """Makes instances of a tensor subclass that have sizes, but no storage."""
    settings = shape, strides, offset, None, dtype, torch.strided, device
    return functools.partial(torch.Tensor._make_wrapper_subclass, cls, *settings)


def is_observed() -> bool:
    """Whether a mode, a transform or forward differentiation needs to see each operator."""
    return (
        _dispatch_modes() > 0
        or _function_modes()
        or _transforms()
        or forward_ad._current_level >= 0
    )


def convert_assigned_data(convert: Callable[[torch.Tensor, Any], Any]) -> None:
    """Have `tensor.data = value` take `convert(tensor, value)`, for every plain tensor.

    PyTorch offers no hook here, and a tensor that takes over hollow data crashes the process.
    """

    class Data(property):
        __name__ = "data"

    base: Any = torch.Tensor
    base.data = Data(
        _DATA.__get__, lambda tensor, value: _DATA.__set__(tensor, convert(tensor, value))
    )


def copy_sizes(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Change the sizes of a hollow tensor to another's, as `t_` or `squeeze_` must."""
    _DATA.__set__(tensor, other)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written to."""
    return 0 if tensor.is_inference() else tensor._version


def global_module_hooks() -> list[dict[int, Any]]:
    hooks = vars(torch.nn.modules.module)
    return [value for name, value in hooks.items() if re.fullmatch("_global_.*ward.*_hooks", name)]


GROUPED_PRODUCT: Operator = _aten._grouped_mm.default


class _FakeMode(FakeTensorMode):
    """Before PyTorch 2.14 the fake grouped product takes bfloat16 alone, unlike the real one."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not GROUPED_PRODUCT or not args[0].dtype == args[1].dtype != torch.bfloat16:
            return super().dispatch(func, types, args, kwargs or {})
        with self:
            # The same strides in bytes, which is what the kernel checks.
            stand_ins = [
                matrix.new_empty_strided(
                    matrix.shape,
                    [1 if s == 1 else s * matrix.itemsize // 2 for s in matrix.stride()],
                    dtype=torch.bfloat16,
                )
                for matrix in args[:2]
            ]
            return func(*stand_ins, *args[2:3]).to(args[0].dtype)


def quiet_fake_mode() -> FakeTensorMode:
    """PyTorch logs a traceback whenever a fake operator fails. We report the failure ourselves."""
    logging.getLogger(FakeTensor.__module__).addFilter(_has_no_traceback)
    return _FakeMode(allow_fallback_kernels=False)


def new_fake(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> FakeTensor:
    """A fake tensor with the sizes of one on the meta device, at a tenth of an operator's cost."""
    return FakeTensor(mode, meta, device)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the class and contents of `other`. It keeps its identity, attributes and hooks.

    `torch.utils.swap_tensors` would refuse a parameter that an earlier forward still refers to.
    """
    hooks, late_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = {**vars(tensor), **vars(other)}, vars(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    tensor._is_param = is_parameter
    if hooks is not None:
        tensor._backward_hooks = hooks
    if late_hooks is not None:
        tensor._post_accumulate_grad_hooks = late_hooks


def gradient_hooks(tensor: torch.Tensor) -> Sequence[Callable[..., Any]]:
    early, late = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*(early or {}).values(), *(late or {}).values()] if early or late else ()


def autograd_position() -> tuple[bool, int]:
    """Whether backward is running, and the number of the autograd node being run or last made."""
    node = torch._C._current_autograd_node()
    if node is None:
        return False, torch._C._autograd._get_sequence_nr() - 1
    return True, node._sequence_nr()


def backward_number() -> int | None:
    """Which backward pass is running, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends; if it is nested, when the outermost does."""

    def finish() -> None:
        def go_on(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
        else:  # reentrant checkpointing runs a pass of its own within a node
            handle = outer.register_hook(go_on)

    torch.autograd.Variable._execution_engine.queue_callback(finish)


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_subclass_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def take_gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Remove the hooks of `register_hook`, and return them."""
    hooks = list((tensor._backward_hooks or {}).values())
    tensor._backward_hooks = None
    return hooks


def outside_modes() -> AbstractContextManager[Any]:
    """Run real operators from within a trace."""
    return _disable_current_modes()


def without_autograd() -> AbstractContextManager[Any]:
    """Like `no_grad`, but it also skips version counters and the tracking of views."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


class unprofiled:
    """No profiler sees what this thread starts within the block."""

    def __enter__(self) -> None:
        torch._C._autograd._enable_record_function(False)

    def __exit__(self, *_: object) -> None:
        torch._C._autograd._enable_record_function(True)


def onednn_linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """`rows @ weight.T + bias`, by oneDNN."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        rows, weight, bias, "none", [], ""
    )
    return result


COMPILED_CHILD = "_orig_mod"  # what `torch.compile` calls the module that it wraps


def parameter_resetter(module: torch.nn.Module) -> Callable[[], object] | None:
    """The method by which a layer's constructor sets its tensors. Attention's is private."""
    names = "reset_parameters", "_reset_parameters"
    return next((getattr(module, name) for name in names if hasattr(type(module), name)), None)


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has begun in each of `torch.distributed`'s groups, by name."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_names
    return {name: group._get_sequence_number_for_group() for group, name in list(groups.items())}


@functools.cache
def attention_kernels() -> Mapping[str, tuple[Operator, Operator]]:
    """What `scaled_dot_product_attention` may run on a GPU: each kernel, forward and backward."""
    names = {k: f"_scaled_dot_product_{k}_attention" for k in ("flash", "efficient", "cudnn")}
    return {
        kernel: (getattr(_aten, name).default, getattr(_aten, f"{name}_backward").default)
        for kernel, name in names.items()
    }
