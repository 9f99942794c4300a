"""Our errors as one message and an exit code, without a traceback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import typer

from meshwright.errors import MeshwrightError


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except MeshwrightError as error:
        typer.echo(f"meshwright: {error}", err=True)
        raise typer.Exit(1) from None
