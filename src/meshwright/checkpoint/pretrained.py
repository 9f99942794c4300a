"""Giving a module its first values, shard by shard: from weights, or from its initialisers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Adagrad, Optimizer

from meshwright import internals
from meshwright.checkpoint import weights as weight_files
from meshwright.checkpoint.agreement import listing, meet, on_all
from meshwright.checkpoint.files import Kind
from meshwright.checkpoint.initialising import Initialiser, initialise
from meshwright.checkpoint.matching import Matching, Source
from meshwright.checkpoint.models import load_computed, unwrap
from meshwright.checkpoint.progress import Meter
from meshwright.checkpoint.reader import empty, overwrite
from meshwright.checkpoint.regions import everything
from meshwright.comm import job
from meshwright.errors import ArgumentError, ModelError, StorageError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.searching.space import shard_further
from meshwright.tensor.dist_tensor import DistTensor, local_of, stored_layout
from meshwright.tensor.modules import slots_of
from meshwright.tensor.resharding import mesh_or_all

Place = str | os.PathLike[str]


def load_pretrained(
    model: Any, name_or_path: Place, strict: bool = True, init_fn: Initialiser | None = None
) -> None:
    """Read weights in the Hugging Face layout, from a folder or the hub, into a model's shards.

    Every rank calls it. A model on the meta device becomes one that is sharded over all ranks.
    With `strict=False`, missing and extra tensors give a warning and no error. If it raises,
    nothing has been changed.

    >>> import tempfile, meshwright as mw
    >>> trained, model = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1, device="meta")
    >>> with tempfile.TemporaryDirectory() as path:
    ...     mw.export(path, trained)
    ...     load_pretrained(model, path)
    >>> torch.equal(model.weight, trained.weight)
    True
    """
    transport = job.current().transport
    with transport.together():
        meet("mw.load_pretrained", None)
        module = unwrap(model)
        matching = _match(module, name_or_path, allow_missing=not strict, allow_extra=not strict)
        _fill(module, matching, init_fn, mesh_or_all(None))
        transport.barrier("load weights")


def materialise(
    module: Module,
    weights: Place | None,
    init_fn: Initialiser | None,
    optimizer: Optimizer | None,
    mesh: ProcessMesh | None = None,
) -> None:
    """Load `weights`, and initialise what is still on the meta device. All ranks call it.

    Parameters from the meta device are split along the mesh's last axis, and may be moved later.
    """
    transport = job.current().transport
    with transport.together():
        given = transport.gather_objects((weights is not None, init_fn is not None), "materialise")
        if len(set(given)) > 1:
            raise ArgumentError("Only some ranks were given weights or init_fn.\nPass them on all.")
        matching = None
        if weights is not None:
            matching = _match(module, weights, allow_missing=True, allow_extra=False)
        early = _with_hollow_state(optimizer)
        _fill(module, matching, init_fn, mesh_or_all(mesh))
        if isinstance(optimizer, Adagrad):
            _start_sums(optimizer, early)
        transport.barrier("materialise")


def _match(module: Module, place: Place, allow_missing: bool, allow_extra: bool) -> Matching:
    transport = job.current().transport

    def match() -> tuple[Matching, int]:
        weights = weight_files.find(place)
        matching = Matching(module, weights)
        matching.check(allow_missing, allow_extra)
        return matching, weights.identity()

    matching, identity = on_all(transport, "find the weights", match)
    for rank, other in enumerate(told := transport.gather_objects(identity, "compare weights")):
        if other != told[0]:
            raise StorageError(
                f"Rank {rank} and rank 0 see different weights at {place}.\n"
                "Give all hosts the same files."
            )
    return matching


def _fill(
    module: Module, matching: Matching | None, init_fn: Initialiser | None, mesh: ProcessMesh
) -> None:
    """The module changes only at the end, when nothing can be refused any more."""
    if init_fn is not None and not callable(init_fn):
        raise ArgumentError(f"init_fn is {init_fn!r}.\nPass a function of one submodule.")
    hollow, transport = _hollow_tensors(module), job.current().transport
    values = {id(t): empty(Kind.of(t), _layout(t, mesh), job.device()) for t in hollow.values()}
    tensors, sources = (matching.tensors, matching.sources) if matching else ({}, {})
    first = [(values[id(tensors[n])], s) for n, s in sources.items() if id(tensors[n]) in values]
    on_all(transport, "read the weights", lambda: _read(first))
    lacking = values.keys() - {id(tensors[name]) for name in sources}
    if lacking and (unset := initialise(module, values, lacking, init_fn)):
        raise ModelError(
            f"These were built on the meta device, and never initialised: {listing(unset)}.\n"
            "Set them in init_fn(submodule) or in the submodule's reset_parameters."
        )
    own = {id(slot.tensor) for slot in slots_of(module)}
    computed = {n: _whole(s) for n, s in sources.items() if id(tensors[n]) not in own}
    live = own - values.keys()
    transport.barrier("initialise")
    for tensor in hollow.values():
        _take_over(tensor, values.pop(id(tensor)))
    _read(
        [(tensors[name], source) for name, source in sources.items() if id(tensors[name]) in live]
    )
    load_computed(module, computed)


def _hollow_tensors(module: Module) -> dict[str, Tensor]:
    """Those on the meta device, by their first names. All ranks must have the same."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, _, _, tensor in slots_of(module, attributes=True):
        if tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            found.setdefault(id(tensor), (path, tensor))
    hollow = dict(found.values())
    kinds = {(name, Kind.of(tensor)) for name, tensor in hollow.items()}
    for rank, other in enumerate(told := job.current().transport.gather_objects(kinds, "meta")):
        if other != told[0]:
            raise ModelError(
                f"Rank 0 and rank {rank} differ in what is on the meta device: "
                f"{listing(sorted({name for name, _ in other ^ told[0]}))}.\n"
                "Build the same model on all ranks, and on the meta device on all or on none."
            )
    _check_apart(hollow)
    return hollow


def _check_apart(hollow: Mapping[str, Tensor]) -> None:
    places: dict[tuple[Any, Any], str] = {}
    for name, tensor in hollow.items():
        if isinstance(tensor, Parameter) and tensor.numel():
            first = places.setdefault((tensor.untyped_storage(), tensor.storage_offset()), name)
            if first != name:
                raise ModelError(
                    f"{first} and {name} are two parameters in the same memory, which shards "
                    "cannot be.\nTie them by assigning one parameter to both places."
                )


def _layout(tensor: Tensor, mesh: ProcessMesh) -> Layout | None:
    if not isinstance(tensor, Parameter) or mesh.shape[-1] == 1:
        return None
    layout = shard_further(Layout(mesh, tensor.shape), [mesh.ndim - 1])
    return None if layout.is_replicated else layout


def _read(pairs: Sequence[tuple[Tensor, Source]]) -> None:
    meter = Meter("reading the weights", sum(local_of(target).nbytes for target, _ in pairs))
    for target, source in pairs:
        overwrite(target, source.read)
        meter.advance(local_of(target).nbytes)


def _whole(source: Source) -> Tensor:
    result = empty(source.kind, None, torch.device("cpu"))
    source.read(everything(result.shape), result)
    return result


def _take_over(tensor: Tensor, value: Tensor) -> None:
    """The tensor keeps its identity, so ties, hooks and the optimizer still hold."""
    if isinstance(value, DistTensor):
        vars(value)["placed_by_planner"] = True
    elif isinstance(tensor, Parameter):
        value = Parameter(value, requires_grad=False)
    internals.become(tensor, value.requires_grad_(tensor.requires_grad))


def _with_hollow_state(optimizer: Optimizer | None) -> list[Tensor]:
    """Alone among PyTorch's optimizers, Adagrad makes its state in its constructor."""
    found = [
        parameter
        for parameter, state in (optimizer.state.items() if optimizer else ())
        if any(isinstance(value, Tensor) and value.is_meta for value in state.values())
    ]
    if found and type(optimizer) is not Adagrad:
        raise ModelError(
            f"{type(optimizer).__name__} has made its state on the meta device.\n"
            "Call mw.load_pretrained before you make it, or make the state in its first step."
        )
    return found


def _start_sums(optimizer: Adagrad, parameters: Sequence[Tensor]) -> None:
    start = optimizer.defaults["initial_accumulator_value"]
    for parameter in parameters:
        total = empty(Kind.of(parameter), stored_layout(parameter), parameter.device)
        local_of(total).fill_(complex(start, start) if total.is_complex() else start)
        optimizer.state[parameter].update(sum=total, step=torch.zeros((), device="cpu"))
