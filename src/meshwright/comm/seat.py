"""This process's place in the job, from the variables that its launcher set."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from meshwright.comm.network import LOOPBACK
from meshwright.errors import CommunicationError

_SLURM_PORTS = range(15000, 29500)  # below torchrun's, and those that the kernel hands out


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    size: int = 1
    address: str = LOOPBACK  # of the store at which the ranks meet
    port: int = 0
    hosts_store: bool = False
    job_name: str = ""  # keeps a rank from joining another job that took the port
    threads: int | None = None
    has_agent_store: bool = False  # the launcher hosts the store


def find_seat(variables: Mapping[str, str]) -> Seat:
    """torchrun's variables come first, since `srun torchrun` sets both kinds."""
    if "RANK" in variables or (
        variables.get("WORLD_SIZE") and "SLURM_STEP_NUM_TASKS" not in variables
    ):
        return _under_torchrun(variables)
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, yet is one process.
    if "SLURM_STEP_NUM_TASKS" in variables:
        return _under_srun(variables)
    return Seat()


def _under_torchrun(variables: Mapping[str, str]) -> Seat:
    size = _number(variables, "WORLD_SIZE") if variables.get("WORLD_SIZE") else 1
    if size <= 1:
        return Seat()
    rank = _number(variables, "RANK", below=size)
    address, port = _text(variables, "MASTER_ADDR"), _number(variables, "MASTER_PORT", 1 << 16)
    by_agent = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Seat(rank, size, address, port, rank == 0 and not by_agent, has_agent_store=by_agent)


def _under_srun(variables: Mapping[str, str]) -> Seat:
    size = _number(variables, "SLURM_STEP_NUM_TASKS")
    rank = _number(variables, "SLURM_PROCID", below=size)
    name = f"{_text(variables, 'SLURM_JOB_ID')}.{_text(variables, 'SLURM_STEP_ID')}"
    port = _SLURM_PORTS[zlib.crc32(name.encode()) % len(_SLURM_PORTS)]
    if variables.get("MASTER_PORT"):
        port = _number(variables, "MASTER_PORT", 1 << 16)
    address = LOOPBACK
    if _number(variables, "SLURM_STEP_NUM_NODES") > 1:
        address = variables.get("MASTER_ADDR") or _first(_text(variables, "SLURM_STEP_NODELIST"))
    # Left alone, each task would start a thread for every core of its node.
    threads = int(variables.get("SLURM_CPUS_PER_TASK") or 1)
    is_free = size > 1 and "OMP_NUM_THREADS" not in variables
    return Seat(rank, size, address, port, rank == 0, name, threads if is_free else None)


def _first(nodes: str) -> str:
    """The first name in a list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _text(variables: Mapping[str, str], name: str) -> str:
    if not variables.get(name):
        raise CommunicationError(
            f"This process is meant to be one of several ranks, but {name} is not set.\n"
            "Start it with meshwright run, torchrun or srun, or unset WORLD_SIZE to run it alone."
        )
    return variables[name]


def _number(variables: Mapping[str, str], name: str, below: int = 1 << 31) -> int:
    text = _text(variables, name).strip()
    if not text.isdecimal() or int(text) >= below:
        raise CommunicationError(f"{name} is {text!r}.\nUse a whole number below {below}.")
    return int(text)


def torchrun_agent() -> psutil.Process | None:
    """The process that started this rank, if that is torchrun's agent and no script in between."""
    is_direct = "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid()
    return psutil.Process().parent() if is_direct else None
