"""A reshard as a list of steps. The cost model prices the very steps that the transport runs."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NamedTuple

from meshwright.layout.layout import AxisState, Layout, Split

Kind = Literal["local", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "send"]


class Step(NamedTuple):
    """One collective, among the ranks along `axes` of the source's mesh."""

    kind: Kind
    source: Layout
    target: Layout
    axes: tuple[int, ...] = ()

    @property
    def reduction(self) -> str | None:
        reduces = self.kind in ("reduce_scatter", "all_reduce")
        return self.source.partial[self.axes[0]] if reduces else None

    @property
    def received(self) -> float:
        """About how many elements the busiest rank receives."""
        ranks, wanted = self.source.mesh.size(self.axes), self.target.largest
        if self.kind == "send":
            return wanted
        passes = {"all_reduce": 2, "reduce_scatter": ranks}.get(self.kind, 1)
        return passes * wanted * (ranks - 1) / ranks

    @property
    def axis_names(self) -> str:
        return ", ".join(self.source.mesh.dim_names[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"{self.kind}({self.axis_names})" if self.axes else self.kind


@lru_cache(maxsize=1 << 16)
def route(source: Layout, target: Layout) -> tuple[Step, ...]:
    """The steps that take a tensor from one layout to another.

    >>> from meshwright.layout.mesh import ProcessMesh
    >>> mesh = ProcessMesh([0, 1], ["dp"])
    >>> steps = route(Layout(mesh, (6, 4), ["sum"]), Layout(mesh, (6, 4), [Split(0, 1, 6)]))
    >>> [str(step) for step in steps]
    ['reduce_scatter(dp)']
    """
    if source is target:
        return ()
    if source.mesh != target.mesh:
        steps = _settle(source, _scatter_anywhere(source, list(source.partial)))
        return (*steps, Step("send", _after(steps, source), target))
    owed = [axis for axis, op in source.partial.items() if target.states[axis] != op]
    if not owed:
        return _rearrange(source, target)
    if len(set(source.partial.values())) > 1:
        steps = _settle(source, source)
    else:
        steps = _reduce_towards(source, target, owed)
    return (*steps, *route(_after(steps, source), target))


def _after(steps: tuple[Step, ...], source: Layout) -> Layout:
    return steps[-1].target if steps else source


def _keeps(source: Layout, other: Layout) -> bool:
    """Whether `other` is valid, and splits as `source` does wherever `source` splits."""
    return other.is_valid and all(
        source.signatures[axis] == other.signatures[axis] for axis in source.splits
    )


def _reduce_towards(source: Layout, target: Layout, owed: list[int]) -> tuple[Step, ...]:
    """The next steps that pay some of the `owed` reductions, on as little data as possible."""
    # Slicing what is replicated costs nothing, and leaves less to reduce.
    sliced = source.replace({a: s for a, s in target.splits.items() if source.states[a] is None})
    start = sliced if _keeps(source, sliced) else source
    scatter = [axis for axis in owed if axis in target.splits]
    scattered = start.replace({axis: target.states[axis] for axis in scatter})
    if not _keeps(start, scattered):
        scattered = _scatter_anywhere(start, scatter)
    if scattered is not start:
        axes = tuple(axis for axis in scatter if axis in scattered.splits)
        return (Step("reduce_scatter", source, scattered, axes),)
    reduced = start.replace(dict.fromkeys(owed))
    return (*_rearrange(source, start), Step("all_reduce", start, reduced, tuple(owed)))


def _scatter_anywhere(source: Layout, axes: list[int]) -> Layout:
    """Turn partial axes into splits of the longest dimensions that are still whole."""
    if len(set(source.partial.values())) > 1:
        return source
    taken = {split.dim for split in source.splits.values()}
    free = [dim for dim, size in enumerate(source.shape) if dim not in taken and size > 1]
    if not free:
        return source
    dim = max(free, key=source.shape.__getitem__)
    return source.replace(dict.fromkeys(axes, Split(dim, 1, source.shape[dim])))


def _settle(source: Layout, scattered: Layout) -> tuple[Step, ...]:
    """Pay every reduction: by a scatter if `scattered` differs, else axis by axis."""
    if scattered is not source:
        return (Step("reduce_scatter", source, scattered, tuple(source.partial)),)
    steps = []
    # A sum and a maximum do not commute: the last axis is the innermost reduction.
    for axis in reversed(list(source.partial)):
        steps.append(Step("all_reduce", source, source.replace({axis: None}), (axis,)))
        source = steps[-1].target
    return tuple(steps)


def _rearrange(source: Layout, target: Layout) -> tuple[Step, ...]:
    """Move blocks within one mesh, with nothing to reduce."""
    if source is target:
        return ()
    # A shard becomes a partial where it lies: the rest is filled with the reduction's identity.
    stay: dict[int, AxisState] = {a: s for a, s in source.splits.items() if a in target.partial}
    middle = target.replace(stay)
    pads = (
        bool(stay)
        and len(set(target.partial.values())) == 1
        and _keeps(target, middle)
        and all(source.signatures[axis] == middle.signatures[axis] for axis in stay)
    )
    if pads:
        return (*_rearrange(source, middle), Step("local", middle, target))
    moving = tuple(a for a in source.splits if source.signatures[a] != target.signatures[a])
    if all(source.mesh.shape[axis] == 1 for axis in moving):
        return (Step("local", source, target),)
    gathers = all(target.states[axis] is None for axis in moving)
    return (Step("all_gather" if gathers else "all_to_all", source, target, moving),)
