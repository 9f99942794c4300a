"""A picture of a layout: which ranks hold which block."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jinja2

from meshwright.errors import ArgumentError
from meshwright.layout.boxes import intervals
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import DistAttr, Placement, resolve, to_layout
from meshwright.report.table import table
from meshwright.tensor.dist_tensor import DistTensor

_RANGES_SHOWN = 3
_JOINERS = {"sum": " + ", "max": " max ", "min": " min "}
_PAGE = """<table style="border-collapse: separate; border-spacing: 3px; font-family: monospace">
<caption style="white-space: nowrap">{{ view.title }}</caption>
<tr>{% for column in view.columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in view.rows %}{% set above = loop.index0 %}<tr><th>{{ row[0] }}</th>
{% for cell in row[1:] %}<td style="padding: 12px; text-align: center; color: black;
background: hsl({{ (above * loop.length + loop.index0) * 137 % 360 }}, 65%, 85%)">{{ cell }}</td>
{% endfor %}</tr>{% endfor %}</table>"""

Block = tuple[tuple[int, int], ...]


class LayoutView:
    """A grid of blocks. It prints as text, and a notebook shows it in colour."""

    def __init__(self, layout: Layout) -> None:
        self.title = f"{layout} on {layout.mesh}"
        dims = sorted({split.dim for split in layout.splits.values()})
        # The last split dimension runs across, unless it is the first: that one always runs down.
        down, across = (dims[:-1], dims[-1:]) if dims[-1:] > [0] else (dims, [])
        cells: dict[tuple[tuple[Block, ...], ...], list[int]] = collections.defaultdict(list)
        for rank in layout.mesh.ranks:
            spans = layout.spans(layout.mesh.coordinate(rank) or ())
            held = [
                tuple(tuple(intervals(layout.shape[d], spans[d])) for d in side)
                for side in (down, across)
            ]
            cells[tuple(held)].append(rank)
        rows, columns = (sorted({key[side] for key in cells}, key=_empty_last) for side in (0, 1))
        self.columns = ["", *(_label(across, column) for column in columns)]
        self.rows = [
            [_label(down, row), *(_holders(layout, cells[row, column]) for column in columns)]
            for row in rows
        ]

    def __repr__(self) -> str:
        return f"{self.title}\n{table(self.columns, self.rows, grid=True)}"

    def _repr_html_(self) -> str:
        return str(jinja2.Template(_PAGE, autoescape=True).render(view=self))


def _empty_last(blocks: tuple[Block, ...]) -> list[tuple[bool, Block]]:
    return [(not block, block) for block in blocks]


def _label(dims: Sequence[int], blocks: tuple[Block, ...]) -> str:
    def ranges(block: Block) -> str:
        shown = [f"{start}:{stop}" for start, stop in block[:_RANGES_SHOWN]]
        return ", ".join(shown + ["..."] * (len(block) > _RANGES_SHOWN)) or "nothing"

    return (
        "; ".join(f"dim {d}: {ranges(block)}" for d, block in zip(dims, blocks, strict=True))
        or "all"
    )


def _holders(layout: Layout, ranks: list[int]) -> str:
    """Replicas are listed with commas, and the terms of a partial with its operation."""
    groups = dict.fromkeys(
        layout.mesh.group(layout.mesh.coordinate(r) or (), layout.partial) for r in ranks
    )
    reductions = set(layout.partial.values())
    joiner = _JOINERS[reductions.pop()] if len(reductions) == 1 else " & "
    listed = ", ".join(joiner.join(map(str, group)) for group in groups)
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listed}"


def show_layout(
    tensor: DistTensor | Sequence[int],
    mesh: ProcessMesh | DistAttr | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> LayoutView:
    """Which ranks hold which block of a tensor, or would of a shape. It never communicates.

    >>> import meshwright as mw
    >>> mesh = mw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
    >>> show_layout((5, 4), mesh, [mw.Shard(0), mw.Partial()]).rows
    [['dim 0: 0:3', 'ranks 0 + 1'], ['dim 0: 3:5', 'ranks 2 + 3']]
    """
    if mesh is None and dist_attr is None:
        if not isinstance(tensor, DistTensor):
            raise ArgumentError(
                f"A {type(tensor).__name__} has no layout.\n"
                "Pass a distributed tensor, or a shape with a mesh and placements."
            )
        return LayoutView(tensor.piece.spec.layout)
    shape = tuple(getattr(tensor, "shape", tensor))
    mesh, placements = resolve(mesh, placements, dist_attr, len(shape))
    return LayoutView(to_layout(mesh, shape, placements))
