"""How users write a layout: one placement per mesh axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright.errors import ArgumentError, LayoutError
from meshwright.layout.layout import AxisState, Layout, Split
from meshwright.layout.mesh import ProcessMesh

REDUCTIONS = ("sum", "max", "min")


class Placement:
    """What one mesh axis does with a tensor."""


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along the axis holds the same data."""


@dataclass(frozen=True)
class Shard(Placement):
    """Dimension `dim` is split along the axis, as `torch.tensor_split` does."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int):
            raise ArgumentError(f"Shard takes a dimension, such as Shard(0), but got {self.dim!r}.")


@dataclass(frozen=True, repr=False)
class FactorShard(Shard):
    """A split that a plain `Shard` cannot say, such as whole samples of a flattened batch."""

    split: Split
    factors: str = field(compare=False)

    def __repr__(self) -> str:
        return f"Shard(dim={self.dim}, factors={self.factors!r})"


@dataclass(frozen=True)
class Partial(Placement):
    """The value is the sum, maximum or minimum of what the ranks along the axis hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCTIONS:
            raise LayoutError(f"Partial has no reduction {self.op!r}.\nUse one of {REDUCTIONS}.")


def to_layout(mesh: ProcessMesh, shape: Sequence[int], placements: Sequence[Placement]) -> Layout:
    """Check what a user wrote, and turn it into a layout."""
    require_mesh(mesh)
    example = [Shard(0), *[Replicate()] * (mesh.ndim - 1)]
    if not isinstance(placements, list | tuple):
        raise ArgumentError(f"placements must be a list such as {example}, but got {placements!r}.")
    if len(placements) != mesh.ndim:
        raise LayoutError(
            f"placements has {len(placements)} {'entry' if len(placements) == 1 else 'entries'}, "
            f"but mesh {mesh} has {mesh.ndim} {'axis' if mesh.ndim == 1 else 'axes'}.\n"
            f"Give one per axis, such as {example}."
        )
    layout = Layout(mesh, shape, [_state(placement, shape) for placement in placements])
    if not layout.is_valid:
        raise LayoutError(
            f"The factors in {list(placements)} do not fit shape {tuple(shape)} on mesh {mesh}.\n"
            f"Use plain placements, such as {example}."
        )
    return layout


def _state(placement: Placement, shape: Sequence[int]) -> AxisState:
    match placement:
        case Shard(dim) if not -len(shape) <= dim < len(shape):
            fix = f"a dimension from {-len(shape)} to {len(shape) - 1}" if shape else "Replicate()"
            raise LayoutError(
                f"Shard({dim}) is out of range for a tensor of shape {tuple(shape)}.\nUse {fix}."
            )
        case FactorShard(split=split):
            return split
        case Shard(dim):
            return Split(dim % len(shape), 1, shape[dim])
        case Partial(op):
            return op
        case Replicate():
            return None
    raise ArgumentError(
        f"{placement!r} is not a placement.\nUse Shard(dim), Replicate() or Partial() "
        "from meshwright."
    )


def to_placements(layout: Layout) -> list[Placement]:
    """The placements that give `layout`: a plain `Shard` wherever that says it all."""
    whole: dict[int, AxisState] = {
        axis: Split(split.dim, 1, layout.shape[split.dim]) for axis, split in layout.splits.items()
    }
    plain = layout.replace(whole)
    factored = {split.dim for axis, split in layout.splits.items() if split != plain.states[axis]}

    def placement(state: AxisState) -> Placement:
        if not isinstance(state, Split):
            return Replicate() if state is None else Partial(state)
        if state.dim in factored:
            return FactorShard(state.dim, state, layout.describe_dimension(state.dim))
        return Shard(state.dim)

    return [placement(state) for state in layout.states]


@dataclass(frozen=True)
class DistAttr:
    """A layout by tensor dimension: for each, the mesh axis that splits it, several, or None.

    >>> DistAttr(ProcessMesh([[0, 1], [2, 3]], ["x", "y"]), [None, "x"]).placements
    [Shard(dim=1), Replicate()]
    """

    mesh: ProcessMesh
    sharding_specs: Sequence[str | Sequence[str] | None]

    def __post_init__(self) -> None:
        require_mesh(self.mesh)
        if not isinstance(self.sharding_specs, list | tuple):
            raise ArgumentError(
                f"sharding_specs must be a list such as {[self.mesh.dim_names[0], None]}, but got "
                f"{self.sharding_specs!r}."
            )
        self.placements  # noqa: B018  (checks the names)

    @property
    def process_mesh(self) -> ProcessMesh:
        return self.mesh

    @property
    def placements(self) -> list[Placement]:
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        for dim, entry in enumerate(self.sharding_specs):
            names: Sequence[Any] = entry if isinstance(entry, list | tuple) else [entry]
            axes = [self.mesh.axis(name) for name in names if name is not None]
            if axes != sorted(set(axes)) or any(placements[a] != Replicate() for a in axes):
                raise LayoutError(
                    f"sharding_specs {list(self.sharding_specs)} repeats an axis, or lists "
                    f"axes out of order.\nUse each of {list(self.mesh.dim_names)} at most once, "
                    "and in that order within one dimension."
                )
            for axis in axes:
                placements[axis] = Shard(dim)
        return placements


def resolve(
    mesh: ProcessMesh | DistAttr | None,
    placements: Sequence[Placement] | None,
    dist_attr: DistAttr | None,
    ndim: int,
) -> tuple[ProcessMesh, Sequence[Placement]]:
    """The mesh and placements, whichever way they were passed."""
    given = [item for item in (mesh, placements, dist_attr) if item is not None]
    if len(given) == 1 and isinstance(attribute := given[0], DistAttr):
        if len(attribute.sharding_specs) != ndim:
            raise LayoutError(
                f"sharding_specs is {list(attribute.sharding_specs)}, but the tensor has {ndim} "
                "dimensions.\nGive one entry per dimension, with None for those that stay whole."
            )
        return attribute.mesh, attribute.placements
    if mesh is None or placements is None or dist_attr is not None or isinstance(mesh, DistAttr):
        raise ArgumentError(
            f"{given} is no layout.\nPass a mesh and placements, or a DistAttr alone."
        )
    require_mesh(mesh)
    return mesh, placements


def require_mesh(mesh: object) -> None:
    if not isinstance(mesh, ProcessMesh):
        raise ArgumentError(
            f"mesh must be a ProcessMesh, such as ProcessMesh([0, 1]), but got {mesh!r}."
        )
