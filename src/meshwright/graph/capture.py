"""From a task and a batch to a graph, or to the reason why there can be none."""

from __future__ import annotations

import contextlib
import gc
import itertools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks

from meshwright import internals, randomness
from meshwright.comm import job
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.graph.checkpointing import traceable_checkpoints
from meshwright.graph.function_modes import Tracing
from meshwright.graph.graph import Graph
from meshwright.graph.python_state import Snapshot
from meshwright.graph.recorder import TRACING_SEED, Recorder
from meshwright.graph.task import Batch, Task
from meshwright.randomness import RandomState
from meshwright.source_lines import blame, blame_function, blame_name
from meshwright.structure import flatten, is_aliased
from meshwright.tensor.dist_tensor import user_hooks, whole, within_step

_RANDOM_NAMES = ("random", "rand", "randint", "uniform", "choice", "shuffle", "sample", "gauss")


class SettlingError(CaptureError):
    """The first step differs from the later ones, as when it fills a cache. Try again after it."""


class UnexplainedError(CaptureError):
    """Tracing raised. Either the model does not trace, or it would fail on real tensors too."""


@dataclass(frozen=True)
class Captured:
    graph: Graph
    snapshot: Snapshot
    kinds: list[Any]

    def holds(self) -> bool:
        """Whether tracing now would give this graph again."""
        return self.snapshot.holds() and self.kinds == _kinds(self.graph)


def _kinds(graph: Graph) -> list[Any]:
    return [
        (tensor.requires_grad, tensor.dtype, tensor.shape, len(user_hooks(tensor)))
        for tensor in graph.state.values()
    ]


def named_tensors(module: torch.nn.Module, loss: object) -> dict[str, Tensor]:
    """The parameters, buffers and tensor attributes of every module that a step can reach."""
    found: dict[int, tuple[str, Tensor]] = {}
    reached = Snapshot(module, loss=loss).modules | Snapshot(loss, model=module).modules
    others = ((".".join(map(str, path)), owner) for path, owner in reached.items())
    for prefix, owner in itertools.chain(module.named_modules(), others):
        attributes = ((n, v) for n, v in vars(owner).items() if isinstance(v, Tensor) and v.is_leaf)
        owned = (
            owner.named_parameters(recurse=False),
            owner.named_buffers(recurse=False),
            attributes,
        )
        for name, tensor in itertools.chain(*owned):
            found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
    return dict(found.values())


def snapshot_of(task: Task) -> Snapshot:
    return Snapshot(model=task.module, loss=task.loss, hooks=internals.global_module_hooks())


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A graph is many small objects that all stay, and the collector would go over them often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collection()
def capture(task: Task, batch: Batch, device: torch.device) -> Captured:
    """Trace one step. It changes no tensor, consumes no random state and sends nothing."""
    before = snapshot_of(task)
    for path in before.iterators:
        raise CaptureError(_about(before, path, "it can reach the iterator"))
    try:
        graph, keeps_tensors = _trace(task, batch, device, before)
        settled = before
        if not before.holds():
            # One change is fine if it does not recur, and if it leaves the step as it was.
            settled, first = snapshot_of(task), graph
            path = next(before.changes(), ())
            change = _about(before, path, "its first step sets")
            try:
                graph, _ = _trace(task, batch, device, before)
            except CaptureError:
                if before.has_rebound_a_tensor():
                    raise CaptureError(_about(before, path, "every step replaces")) from None
                raise SettlingError(change) from None
            for path in settled.changes():
                raise CaptureError(_about(before, path, "every step changes"))
            if keeps_tensors or graph.digest != first.digest:
                raise SettlingError(change)
        elif keeps_tensors:
            raise CaptureError("it keeps one of its tensors after the step")
    except BaseException:
        before.restore()
        raise
    return Captured(graph, settled, _kinds(graph))


def _about(snapshot: Snapshot, path: tuple[object, ...], verb: str) -> str:
    reason = f"{verb} {'.'.join(map(str, path))}"
    return blame_name(reason, reversed(path), snapshot.functions)


def _trace(task: Task, batch: Batch, device: torch.device, state: Snapshot) -> tuple[Graph, bool]:
    """The graph, and whether some fake tensor outlived the trace."""
    recorder = Recorder(
        {id(t): name for name, t in named_tensors(task.module, task.loss).items()}, device
    )
    with randomness.preserved(TRACING_SEED), _scopes(task.module, recorder), _no_cast_cache():
        streams = RandomState.read()
        try:
            with within_step("traced"), traceable_checkpoints():
                _run(task, batch, recorder)
        except MeshwrightError:
            raise
        except Exception as error:
            raise recorder.refusal or UnexplainedError(_explain(error)) from error
        if recorder.refusal:
            raise recorder.refusal
        if RandomState.read()[1:] != streams[1:]:
            reason = "it draws random numbers in Python"
            raise CaptureError(blame_name(reason, _RANDOM_NAMES, state.functions))
    recorder.release()

    def is_any_alive() -> bool:
        return any(reference() is not None for reference in recorder.fakes)

    for generation in 0, 2:  # the young objects are few, and are nearly always the cause
        if is_any_alive():
            gc.collect(generation)
    return recorder.builder.graph, is_any_alive()


def _explain(error: Exception) -> str:
    summary = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
    return blame(f"tracing it failed ({summary})", traceback.extract_tb(error.__traceback__))


def _run(task: Task, batch: Batch, recorder: Recorder) -> None:
    graph = recorder.builder.graph
    if any(tensor.requires_grad for tensor in batch.tensors) and task.mode == "train":
        raise CaptureError("a tensor in its batch requires a gradient")
    inputs = [recorder.new_input("batch", tensor) for tensor in batch.tensors]
    graph.batch, graph.batch_dims = [value for value, _ in inputs], batch.dims
    with torch.inference_mode(False), torch.set_grad_enabled(task.mode == "train"), recorder:
        with Tracing(recorder):
            loss, outputs = task(batch.build([fake for _, fake in inputs]))
        results, graph.result_template = flatten((loss, outputs))
        graph.results = [recorder.value_of(result) for result in results]
        if task.mode == "train":
            assert loss is not None
            recorder.is_differentiating = True
            _differentiate(task.scaled(loss), recorder)
    for value, handle in recorder.input_handles.items():
        if handle.value is not value:
            if isinstance(graph.state.get(value), torch.nn.Parameter):
                raise CaptureError(f"it writes to the parameter {value.name}")
            if value in graph.state and is_aliased(graph.state[value], graph.state.values()):
                raise CaptureError(f"it writes to {value.name}, whose memory another tensor shares")
            graph.updates[value] = handle.value
    graph.prune()
    meshes = dict.fromkeys(layout.mesh for layout in graph.annotations)
    if len(meshes) > 1 or any(mesh.size() < job.world_size() for mesh in meshes):
        raise CaptureError(f"it places tensors on {list(meshes)}, and not on one mesh of all ranks")


def _differentiate(loss: Tensor, recorder: Recorder) -> None:
    graph = recorder.builder.graph
    trained = {value: tensor for value, tensor in graph.state.items() if tensor.requires_grad}
    for value, tensor in trained.items():
        for hook in user_hooks(tensor):
            raise CaptureError(blame_function(f"{value.name} has a gradient hook", hook))
        if not tensor.is_leaf:
            raise CaptureError(
                f"it uses a tensor of shape {value.shape} from an earlier computation"
            )
    with torch.autocast(loss.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    for value, gradient in zip(trained, gradients, strict=True):
        if gradient is not None:
            graph.gradients[value] = recorder.value_of(gradient)


@contextlib.contextmanager
def _scopes(root: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    names = {id(module): name for name, module in root.named_modules()}

    def enter(module: torch.nn.Module, _: Any) -> None:
        recorder.scopes.append(names.get(id(module), recorder.scopes[-1]))

    def leave(*_: Any) -> None:
        recorder.scopes.pop()

    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


@contextlib.contextmanager
def _no_cast_cache() -> Iterator[None]:
    """Autocast remembers its casts of parameters. Real ones must not enter, nor fake ones leave."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def rehearse(task: Task, batch: Batch) -> None:
    """Run the forward on real tensors and undo it, to learn whether the batch fits at all."""
    state = snapshot_of(task)
    buffers = [(buffer, buffer.clone()) for buffer in task.module.buffers()]
    try:
        with randomness.preserved(), torch.set_grad_enabled(task.mode == "train"):
            task(batch.build([whole(tensor).clone() for tensor in batch.tensors]))
    except Exception as error:
        raise batch.misfit(error) from error
    finally:
        state.restore()
        for buffer, saved in buffers:
            buffer.detach().copy_(saved)
