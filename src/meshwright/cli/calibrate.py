"""`meshwright calibrate`: measure the devices and links of a job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.reporting import reporting
from meshwright.comm import job
from meshwright.comm.pool import spawn
from meshwright.planner import documents
from meshwright.planner.machine.cluster import Cluster


@reporting()
def calibrate(
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", min=1, help="Start this many processes on this host."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A cluster file to write: .json, .toml or .yaml."),
    ] = None,
) -> None:
    """Measure the devices and links of a job, and print them as a cluster file.

    Later jobs of the same size on this machine plan with these numbers. For several hosts, start
    it as the job: torchrun --no-python ... meshwright calibrate
    """
    if output:
        documents.suffix_of(output)
    if ranks is None:
        cluster, speaks = Cluster.measure(again=True), job.rank() == 0
    elif "WORLD_SIZE" in os.environ:
        raise typer.BadParameter("a launcher has already started the ranks", param_hint="--ranks")
    else:
        cluster, speaks = spawn(_measure, ranks)[0], True
    if speaks:
        typer.echo(cluster.text(), nl=False)
        if output:
            cluster.save(output)


def _measure() -> Cluster:
    return Cluster.measure(again=True)
