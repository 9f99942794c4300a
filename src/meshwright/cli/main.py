"""The `meshwright` command."""

from __future__ import annotations

import logging
import signal
from pathlib import Path
from typing import Annotated

import typer
from torch.distributed.elastic.multiprocessing.api import SignalException

from meshwright.cli.calibrate import calibrate
from meshwright.comm.launch import launch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(calibrate)


@app.callback()
def main() -> None:
    """Automatic parallel training of PyTorch models."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=1, help="How many processes.")] = 1,
) -> None:
    """Run a script on several ranks of this host, with its cores divided among them."""
    # The ranks print their own errors; the agent's account of them only buries those.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        failures = launch(ranks, [str(script), *(arguments or [])])
    except SignalException as stop:
        raise typer.Exit(128 + stop.sigval) from None
    # The agent stops the other ranks once one has failed; those are no cause.
    failures = {r: code for r, code in failures.items() if code != -signal.SIGTERM} or failures
    for rank, code in failures.items():
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        typer.echo(f"meshwright: rank {rank} {how}", err=True)
    if failures:
        first = next(iter(failures.values()))
        raise typer.Exit(first if first > 0 else 128 - first)
