"""`meshwright plan`: the best plan for a model on a cluster that need not be here."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from meshwright.cli import models
from meshwright.cli.reporting import reporting
from meshwright.errors import ClusterError
from meshwright.planner.documents import MOST_BYTES
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.searching.trials import Progress
from meshwright.planner.strategy import Strategy
from meshwright.runtime import forecast

_QUIET_SECONDS = 5  # between two lines of progress in a log


def _flag(
    text: str, *names: str, panel: str = "Pins: what is left out, the planner chooses"
) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


def _count(text: str) -> Any:
    return typer.Option(min=1, max=1 << 31, help=text, metavar="N", show_default=False)


def plan(
    model: Annotated[str, typer.Argument(help="A hub name, a config.json, or file.py:function.")],
    cluster: Annotated[str, typer.Option(help="A preset, or a cluster file.")] = "h100-80gb",
    nodes: Annotated[int | None, _count("How many servers; for a preset, 1 by default.")] = None,
    per_node: Annotated[int | None, _count("Devices in each; for a preset, 8 by default.")] = None,
    batch: Annotated[int | None, _count("Samples in the global batch; 8 by default.")] = None,
    seq: Annotated[int | None, _count("Tokens in a sample; up to 1024 by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan's JSON.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the plan to this file.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page to this file.")] = None,
    dp: Annotated[int | None, _flag("Ranks over which the batch is split.")] = None,
    tp: Annotated[int | None, _flag("Ranks over which products with a weight are split.")] = None,
    pp: Annotated[int | None, _flag("Stages of the pipeline.")] = None,
    sharding: Annotated[int | None, _flag("0, 1 optimizer, 2 gradients, 3 parameters.")] = None,
    fuse_broadcast_MB: Annotated[
        float | None,
        _flag("Parameters gathered at a time.", "--fuse-broadcast-mb", "--fuse-broadcast-MB"),
    ] = None,
    micro_batches: Annotated[int | None, _flag("Parts of a rank's share of the batch.")] = None,
    schedule: Annotated[str | None, _flag("gpipe, 1f1b, interleaved or zero-bubble.")] = None,
    interleave: Annotated[int | None, _flag("Stages on each rank.")] = None,
    recompute: Annotated[str | None, _flag("none, selective or full.")] = None,
    precision: Annotated[str | None, _flag("bf16 or fp16; by default, as the model is.")] = None,
    clip_grad_norm: Annotated[float | None, _flag("The largest norm of the gradients.")] = None,
    memory_limit: Annotated[str | None, _flag("For one device, such as 70GiB.")] = None,
    capture: Annotated[str | None, _flag("auto, required or off.")] = None,
    search: Annotated[str | None, _flag("auto or mcmc.")] = None,
    max_search_times: Annotated[int | None, _flag("For mcmc: moves without a new best.")] = None,
    seed: Annotated[int | None, _flag("For mcmc.")] = None,
    plan: Annotated[Path | None, _flag("A saved plan, to check and show with no search.")] = None,
) -> None:
    """Find the fastest way to train a model on a cluster, with no GPU and no weights."""
    flags = dict(locals())
    options = {
        name: flags[name] for name in ("max_search_times", "seed") if flags[name] is not None
    }
    flags["search"] = {"name": search or "auto", **options}
    pins = {field.name: flags[field.name] for field in dataclasses.fields(Strategy)}
    with reporting():
        strategy = Strategy(**{name: value for name, value in pins.items() if value is not None})
        devices = _cluster(cluster, nodes, per_node)
        # What the user's own code prints must not end up in the JSON.
        with _showing_progress() as progress, contextlib.redirect_stdout(sys.stderr):
            progress("Building the model")
            job = models.load(model, batch, seq)
            found = forecast.plan(*job, devices, strategy, progress=progress)
        typer.echo(found.to_json().rstrip() if as_json else found.details())
        if save:
            found.save(save)
        if report:
            found.report(report)


def _cluster(name: str, nodes: int | None, per_node: int | None) -> Cluster:
    path = Path(name)
    if not (path.is_file() or path.suffix.lower() in MOST_BYTES):
        return Cluster.preset(name, nodes or 1, per_node or 8)
    cluster = Cluster.from_file(path)
    if nodes is None and per_node is None:
        return cluster
    nodes, per_node = nodes or cluster.nodes, per_node or cluster.per_node
    if nodes > 1 == cluster.nodes and cluster.between == cluster.within:
        raise ClusterError(
            f"{path} describes no link between nodes, so it cannot stand for {nodes}.\n"
            "Add one, such as between: {bandwidth: 400Gbit/s}."
        )
    return dataclasses.replace(cluster, ranks=nodes * per_node, per_node=per_node)


@contextlib.contextmanager
def _showing_progress() -> Iterator[Progress]:
    console, last = Console(stderr=True), -float(_QUIET_SECONDS)

    def log(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _QUIET_SECONDS:
            last = time.monotonic()
            typer.echo(text, err=True)

    if not console.is_terminal:
        yield log
        return
    with console.status("") as status:
        yield lambda text: status.update(Text(text))
