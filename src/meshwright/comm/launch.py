"""What our launchers, `meshwright run` and `spawn`, have in common."""

from __future__ import annotations

import os
import signal
import sys

import psutil

from meshwright.comm.job import CORES_VARIABLE, GUARDED_VARIABLE
from meshwright.comm.network import INTERFACE_VARIABLE, LOOPBACK_INTERFACE
from meshwright.errors import ArgumentError


def rank_environment(count: int, is_one_host: bool = True) -> dict[str, str]:
    """Variables that divide this host's cores among `count` ranks."""
    if not isinstance(count, int) or count < 1:
        raise ArgumentError(f"The number of ranks must be a whole number from 1, but is {count!r}.")
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Two threads of one core share its arithmetic units, so a rank gets a thread per core.
    threads = usable * (psutil.cpu_count(logical=False) or usable) // (os.cpu_count() or usable)
    defaults = {"OMP_NUM_THREADS": str(max(threads // count, 1))}
    if is_one_host:  # for a script that makes its group itself
        defaults |= dict.fromkeys([INTERFACE_VARIABLE, "NCCL_SOCKET_IFNAME"], LOOPBACK_INTERFACE)
    # Slivers in glibc's thread cache keep freed tensors from being reused, so the heap would creep.
    defaults["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
    if "OMP_NUM_THREADS" not in os.environ:
        defaults[CORES_VARIABLE] = str(threads // count)
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | {GUARDED_VARIABLE: "1"}


def describe_exit(code: int) -> str:
    if -code in signal.valid_signals():
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with {code}"
