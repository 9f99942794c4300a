"""The `meshwright` command."""

from __future__ import annotations

import typer

from meshwright.cli import checkpoint, plan, run
from meshwright.cli.calibrate import calibrate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(plan.plan)
app.command()(calibrate)
app.add_typer(checkpoint.app, name="checkpoint")


@app.callback()
def main() -> None:
    """Automatic parallel training of PyTorch models."""
