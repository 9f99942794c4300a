"""Tables and quantities as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are text and never markup, so a layout such as `[8/dp]` prints as it is."""
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=160, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def bytes_text(count: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
