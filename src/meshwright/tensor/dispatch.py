"""Where every operator on a `DistTensor` arrives, and is sent the best way that it can go."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import internals
from meshwright.errors import OperatorError
from meshwright.internals import Operator
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import STAGE_AXIS
from meshwright.rules.call import named_arguments
from meshwright.rules.choice import Whole, rule_for
from meshwright.rules.decompositions import decompose, may_decompose
from meshwright.rules.elementwise import ignores_first_input
from meshwright.rules.mutation import is_view, pure_variant, run_pure, spell_out, written
from meshwright.rules.rule import aten
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor import views
from meshwright.tensor.dist_tensor import (
    DistTensor,
    from_piece,
    gradient_layout,
    layout_of,
    local_in,
    whole,
    wrap,
)
from meshwright.tensor.gathered import run_gathered, store
from meshwright.tensor.inference import describe
from meshwright.tensor.lists import is_list_operator, run_lists
from meshwright.tensor.operation import Operation, Runner, common_mesh
from meshwright.tensor.selection import cheapest, keeping

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]

_REMEMBERED_CALLS = 4096  # per operator
_handlers: dict[int, Handler] = {}  # by the operator's id, since its hash runs in Python
_pairs: dict[Hashable, Runner] = {}  # for arithmetic on two distributed tensors


def dispatch(_: type, operator: Operator, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    handler = _handlers.get(id(operator))
    if handler is None:
        handler = _handler(operator)
        handler = _handlers[id(operator)] = _as_view(handler) if is_view(operator) else handler
    return handler(args, kwargs or {})


def forget() -> None:
    """After the rules have changed."""
    _handlers.clear()
    _pairs.clear()


def _handler(operator: Operator) -> Handler:
    if operator in (aten.detach.default, aten.alias.default):
        return lambda args, _: wrap(args[0].piece)
    if is_list_operator(operator):
        return lambda args, kwargs: run_lists(
            operator, find_arguments((args, kwargs), Tensor), args, kwargs
        )
    if torch.Tag.inplace_view in operator.tags:
        return functools.partial(_change_sizes, operator)
    remembered = _remembering(operator)
    if not may_decompose(operator):
        return remembered

    def decomposed(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = decompose(operator, args, kwargs)
        return remembered(args, kwargs) if result is NotImplemented else result

    return decomposed


def _as_view(handler: Handler) -> Handler:
    """A view of an ordinary tensor is an ordinary one, in inference mode too."""

    def handle(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not torch.is_inference_mode_enabled() or args[0].is_inference():
            return handler(args, kwargs)
        with torch.inference_mode(False), internals.without_autograd():
            return handler(args, kwargs)

    return handle


def _stack_numbers(_: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Numbers from several meshes, as in `clip_grad_norm_`, stack to a plain tensor."""
    return torch.stack([whole(number) for number in args[0]], *args[1:], **kwargs)


def _remember(runners: dict[Hashable, Runner], key: Hashable, runner: Runner) -> Runner:
    if len(runners) >= _REMEMBERED_CALLS:
        runners.clear()
    runners[key] = runner
    return runner


def _remembering(operator: Operator) -> Handler:
    runners: dict[Hashable, Runner] = {}
    # An optimizer passes new numbers at every step. To a pointwise rule most are alike.
    any_number = torch.Tag.pointwise in operator.tags

    def key_of(items: Any, tensors: list[Tensor]) -> Hashable:
        key: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is DistTensor or isinstance(item, DistTensor):
                tensors.append(item)
                key.append(item.piece.spec)
            elif kind is int:
                key.append(item)
            elif kind is list or kind is tuple:
                key.append(key_of(item, tensors))
            elif isinstance(item, Tensor):
                tensors.append(item)
                is_dense = item.layout == torch.strided and not item.is_nested
                key.append((item.shape, item.dtype, item.stride()) if is_dense else item.layout)
            elif kind is float:
                key.append((kind, None if any_number and 0 < abs(item) < math.inf else repr(item)))
            else:
                key.append((kind, None if kind is torch.Generator else item))
        return tuple(key)

    def handle(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        key = key_of((*args, *kwargs.items()) if kwargs else args, tensors)
        key = key, torch.get_default_dtype()
        runner = runners.get(key)
        if runner is None:
            runner = _remember(runners, key, _runner(operator, tensors, args, kwargs))
        return runner(tensors, args, kwargs)

    return handle


def _runner(
    operator: Operator, tensors: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Runner:
    meshes = {tensor.process_mesh for tensor in tensors if isinstance(tensor, DistTensor)}
    if operator is aten.stack.default and len(meshes) > 1 and not tensors[0].ndim:
        return _stack_numbers
    if len(meshes) > 1 and any(mesh.dim_names[0] == STAGE_AXIS for mesh in meshes):
        return functools.partial(_across_stages, operator)
    mesh = common_mesh(operator, tensors)
    gathered = functools.partial(run_gathered, operator)
    call = describe(operator, args, kwargs)
    if call is None or not any(call.outputs):
        return gathered
    given = [layout_of(tensor, mesh) for tensor in tensors]
    device = kwargs.get("device") or next(t.device for t in tensors if isinstance(t, DistTensor))
    if not written(operator):
        rule = rule_for(call)
        if isinstance(rule, Whole) and not is_view(operator):
            return gathered
        if ignores_first_input(call):
            given[0] = gradient_layout(given[0])
        return Operation(cheapest(rule, mesh, given), given, device).quickest()
    pure = pure_variant(operator)
    if pure is None:
        return gathered
    if written(operator) == ("self",) and isinstance(args[0], DistTensor):
        pure_call = (
            None if may_decompose(pure) else describe(pure, *spell_out(operator, args, kwargs))
        )
        sharded = pure_call and keeping(rule_for(pure_call), given[0])
        if sharded and (sharded.inputs[0] is given[0] or ignores_first_input(sharded.rule.call)):
            return Operation(sharded, [sharded.inputs[0], *given[1:]], device, in_place=operator)
    return functools.partial(_compute_and_store, operator)


def _across_stages(
    operator: Operator, tensors: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A pipelined module that is called eagerly: the operands go to where the largest one is."""
    if written(operator) and pure_variant(operator):
        return _compute_and_store(operator, tensors, args, kwargs)
    distributed = [tensor for tensor in tensors if isinstance(tensor, DistTensor)]
    mesh = max(distributed, key=Tensor.numel).process_mesh

    def moved(tensor: DistTensor) -> Tensor:
        layout = Layout(mesh, tensor.shape)
        return (
            tensor if tensor.process_mesh == mesh else from_piece(local_in(tensor, layout), layout)
        )

    if written(operator):
        common_mesh(operator, tensors)
    args, kwargs = map_arguments((args, kwargs), DistTensor, moved)
    return operator(*args, **kwargs)


def _compute_and_store(
    operator: Operator, _: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    named = named_arguments(operator, args, kwargs)
    targets = [named[name] for name in written(operator)]
    result = run_pure(operator, args, kwargs)
    if len(targets) == 1:
        return store(targets[0], result)
    return tuple(map(store, targets, result))


def _change_sizes(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`t_`, `squeeze_` and their like: the tensor becomes a view of what it was."""
    tensor, pure = args[0], pure_variant(operator)
    if operator is aten.resize_.default and tuple(args[1]) == tensor.shape:
        return tensor
    if pure is None or not is_view(pure) or not isinstance(tensor, DistTensor):
        raise OperatorError(
            f"{operator.overloadpacket.__name__} changes a tensor's memory, which a distributed "
            "tensor does not own in one place.\nUse an operator that returns a new tensor."
        )
    view = pure(*args, **kwargs)
    tensor.piece = view.piece
    internals.copy_sizes(tensor, view)
    return tensor


def _shortcut(name: str, operator: Operator) -> Callable[[DistTensor, Any], Any]:
    """Arithmetic that autograd has no part in skips the way through C++ and back."""
    usual = getattr(Tensor, name)

    @functools.wraps(usual)
    def method(tensor: DistTensor, other: Any) -> Any:
        kind = type(other)
        is_simple = not other.requires_grad if kind is DistTensor else kind in (int, float)
        if (
            not is_simple
            or type(tensor) is not DistTensor
            or tensor.requires_grad
            or internals.is_observed()
        ):
            return usual(tensor, other)
        if kind is not DistTensor:
            return dispatch(DistTensor, operator, (), (tensor, other))
        key, pair = (
            (name, tensor.piece.spec, other.piece.spec, torch.get_default_dtype()),
            [tensor, other],
        )
        runner = _pairs.get(key)
        if runner is None:
            runner = _remember(_pairs, key, _runner(operator, pair, pair, {}))
        return runner(pair, pair, {})

    return method


for _name, _family in (
    ("add", aten.add),
    ("sub", aten.sub),
    ("mul", aten.mul),
    ("truediv", aten.div),
):
    setattr(DistTensor, f"__{_name}__", _shortcut(f"__{_name}__", _family.Tensor))
DistTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
DistTensor.refresh = views.refresh
