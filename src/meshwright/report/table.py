"""Tables and quantities as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], grid: bool = False) -> str:
    """Cells are text and never markup, so a layout such as `[8/dp]` prints as it is."""
    lines = box.SQUARE if grid else box.SIMPLE_HEAD
    drawn = Table(
        *(Column(Text(name)) for name in columns),
        box=lines,
        show_edge=grid,
        pad_edge=grid,
        show_lines=grid,
    )
    for row in rows:
        drawn.add_row(*(Text(str(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=160, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def bytes_text(count: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
