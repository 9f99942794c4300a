"""The meshes that the pins allow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from meshwright.errors import StrategyError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.planner.decisions import Candidate, Role
from meshwright.planner.strategy import Strategy


def mesh_for(dp: int, tp: int) -> ProcessMesh:
    """Axes of one rank are left out. `tp` is innermost, where ranks are closest."""
    axes = {name: size for name, size in (("dp", dp), ("tp", tp)) if size > 1} or {"dp": 1}
    return ProcessMesh(np.arange(dp * tp).reshape(list(axes.values())), list(axes))


def candidates(strategy: Strategy, ranks: int) -> list[Candidate]:
    found = []
    for dp, tp, pp in strategy.degrees(ranks):
        mesh = mesh_for(dp, tp)
        roles: tuple[Role, ...] = tuple("dp" if name == "dp" else "tp" for name in mesh.dim_names)
        found.append(Candidate(mesh, roles, strategy.sharding if dp > 1 else 0, pp))
    is_free = strategy.dp is strategy.tp is strategy.sharding is None and (strategy.pp or 1) == 1
    if ranks > 1 and is_free and (strategy.micro_batches or 1) == 1:
        found.append(Candidate(ProcessMesh(list(range(ranks)), ["ranks"]), (None,), None))
    return found


def annotated(strategy: Strategy, layouts: Sequence[Layout]) -> Candidate:
    """The user's own mesh. A pin of `dp` or `tp` falls on the axes that suit the user's layouts."""
    mesh = layouts[0].mesh
    if (strategy.pp or 1) > 1:
        raise StrategyError(
            f"pp={strategy.pp} gives each stage ranks of its own, but the model places tensors on "
            f"all of {mesh}.\nRemove the pin, or the placements."
        )
    if strategy.dp is strategy.tp is None:
        return Candidate(mesh, (None,) * mesh.ndim, strategy.sharding)
    dp = strategy.degrees(mesh.size())[0][0]
    subsets = (s for n in range(mesh.ndim + 1) for s in itertools.combinations(range(mesh.ndim), n))
    fitting = [axes for axes in subsets if mesh.size(axes) == dp]
    if not fitting:
        raise StrategyError(
            f"dp={dp} fits no axes of {mesh}, on which the model places its tensors.\n"
            "Remove the pin, or change the mesh."
        )
    best = min(fitting, key=lambda axes: sum(a in at.splits for a in axes for at in layouts))
    return Candidate(
        mesh, tuple("dp" if a in best else "tp" for a in range(mesh.ndim)), strategy.sharding
    )
