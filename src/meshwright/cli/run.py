"""`meshwright run`. Its options for several hosts are torchrun's."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.errors import CommunicationError


def _option(name: str, text: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", help=text, rich_help_panel="Several hosts", **limits)


def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    ranks: Annotated[
        int,
        typer.Option("--ranks", "-n", "--nproc-per-node", min=1, help="Processes on this host."),
    ] = 1,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How often all ranks start again after a failure.")
    ] = 0,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that the ranks get to stop after SIGTERM.")
    ] = 120,
    nnodes: Annotated[str, _option("nnodes", "How many hosts: N, or FEWEST:MOST.")] = "1",
    endpoint: Annotated[str, _option("rdzv-endpoint", "HOST:PORT at which they meet.")] = "",
    backend: Annotated[
        str | None, _option("rdzv-backend", "c10d, or static if the hosts have a --node-rank.")
    ] = None,
    job_name: Annotated[str, _option("rdzv-id", "Tells jobs at one endpoint apart.")] = "none",
    settings: Annotated[str, _option("rdzv-conf", "KEY=VALUE,... for the backend.")] = "",
    node_rank: Annotated[int | None, _option("node-rank", "This host's number.", min=0)] = None,
    master_addr: Annotated[str, _option("master-addr", "The host whose number is 0.")] = "",
    master_port: Annotated[int, _option("master-port", "Its port.", min=1, max=65535)] = 29500,
    local_addr: Annotated[str | None, _option("local-addr", "How others reach this host.")] = None,
) -> None:
    """Run a script on several ranks, with this host's cores divided among them."""
    from meshwright.comm.agent import Hosts, launch

    counts = re.fullmatch(r"(\d+)(?::(\d+))?", nnodes.strip())
    fewest, most = (int(counts[1]), int(counts[2] or counts[1])) if counts else (0, 0)
    if not 1 <= fewest <= most:
        raise typer.BadParameter(
            f"{nnodes!r} is not N or FEWEST:MOST, from 1.", param_hint="--nnodes"
        )
    if most > 1 and not endpoint and not master_addr:
        raise typer.BadParameter(
            "several hosts need --rdzv-endpoint HOST:PORT.", param_hint="--nnodes"
        )
    if (node_rank or 0) >= most:
        raise typer.BadParameter(f"it must be below --nnodes, {most}.", param_hint="--node-rank")
    backend = backend or ("c10d" if endpoint and node_rank is None else "static")
    if backend == "static" and fewest < most:
        raise typer.BadParameter("a range needs --rdzv-backend c10d.", param_hint="--nnodes")
    pairs = [pair.partition("=") for pair in settings.split(",") if pair.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise typer.BadParameter(f"{settings!r} is not KEY=VALUE,...", param_hint="--rdzv-conf")
    chosen: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs}
    if backend == "static":
        chosen["rank"] = node_rank or 0
    endpoint = endpoint or f"{master_addr}:{master_port}"
    hosts = Hosts(fewest, most, backend, endpoint, job_name, local_addr, chosen)
    try:
        code = launch(ranks, [str(script), *(arguments or [])], hosts, max_restarts, grace)
    except (CommunicationError, ValueError) as error:
        typer.echo(f"meshwright: {error}", err=True)
        code = 1
    raise typer.Exit(code)


SETTINGS = {
    "allow_interspersed_args": False,
    # torchrun takes --rdzv_endpoint too, and many job scripts are written so.
    "token_normalize_func": lambda word: word.replace("_", "-"),
}
