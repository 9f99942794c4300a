"""`meshwright checkpoint`: looking into, checking and exporting a checkpoint, without a job."""

from __future__ import annotations

import reprlib
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from meshwright.checkpoint import exporting, offline, values
from meshwright.checkpoint.files import Stored
from meshwright.checkpoint.manifest import Entry, Manifest
from meshwright.cli.reporting import reporting
from meshwright.report.table import table

app = typer.Typer(no_args_is_help=True, help="Look into, check or export a checkpoint.")

Folder = Annotated[Path, typer.Argument(help="The folder that mw.save wrote.")]


@app.command()
def show(
    path: Folder,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor too.")] = False,
) -> None:
    """List what a checkpoint holds. Only its manifest is read."""
    with reporting(), offline.opened(path) as contents:
        typer.echo(f"{path}: {_summary(contents)}\n")
        rows = [(name, *_row(contents, entry)) for name, entry in contents.entries.items()]
        _print_table(("name", "kind", "tensors", "size", "holds"), rows)
        if tensors:
            typer.echo()
            rows = [
                (key, _kind(stored), str(len(stored.pieces)), decimal(stored.nbytes))
                for key, stored in sorted(contents.tensors.items())
            ]
            _print_table(("tensor", "kind", "pieces", "size"), rows)


@app.command()
def verify(path: Folder) -> None:
    """Compare every byte of a checkpoint with its checksum."""
    with reporting():
        typer.echo(f"{path} is intact: {_summary(offline.verify(path))}")


@app.command()
def export(
    path: Folder,
    target: Annotated[Path, typer.Argument(help="The folder for the weights.")],
    model: Annotated[str | None, typer.Option(help="Its name, if there are several.")] = None,
    max_file_size: Annotated[str, typer.Option(help="Of one file.")] = exporting.FILE_SIZE,
) -> None:
    """Write a checkpoint's model in the Hugging Face layout."""
    with reporting():
        name = offline.export(path, target, model, exporting.file_limit(max_file_size))
        typer.echo(f"Exported {name} to {target}")


def _summary(contents: Manifest) -> str:
    size = decimal(sum(file.size for file in contents.files.values()))
    ranks = f"{contents.ranks} rank" + "s" * (contents.ranks != 1)
    return f"format {contents.format}, {size}, saved by {ranks} at {contents.created}"


def _row(contents: Manifest, entry: Entry) -> tuple[str, ...]:
    tensors, tree = offline.tensors_of(contents, entry.states).values(), entry.state()
    if entry.kind == "loader":
        holds = f"{tree['begun']} epochs begun"
        if tree["epoch"]:
            holds = f"epoch {tree['begun']}, after batch {tree['epoch']['taken']}"
    elif entry.kind != "value":
        holds = tree["class"]
    elif key := values.key_of(tree):
        holds = _kind(contents.tensors[key])
    else:
        holds = "tensors" if tensors else reprlib.repr(values.decode(tree, str))
    if entry.of_rank and entry.kind != "loader":
        holds += " (on rank 0; the ranks differ)"
    sizes = (str(len(tensors)), decimal(sum(t.nbytes for t in tensors))) if tensors else ("", "")
    return entry.kind, *sizes, holds


def _kind(stored: Stored) -> str:
    return f"{str(stored.dtype).removeprefix('torch.')}{list(stored.shape)}"


def _print_table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    shown = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    typer.echo(table(headings, shown))
