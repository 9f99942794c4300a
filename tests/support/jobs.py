"""Whole jobs with no launcher to end them, as under `srun`, for tests of how ranks fail and exit.

The ranks are forks of one process that has imported meshwright, so a job starts in a moment.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from meshwright.comm.network import LOOPBACK, loopback_store

PATIENCE = 120  # seconds; only a hang takes that long
PRELUDE = "import os, signal, sys, time, torch, meshwright as mw\n"


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def write_script(folder, source):
    script = folder / "script.py"
    script.write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
    return script


class Job:
    def __init__(self, folder, processes, store):
        self.folder, self.processes, self._store = folder, processes, store

    def text(self, rank, stream="err"):
        return (self.folder / f"{rank}.{stream}").read_text()

    def finish(self, ranks=None):
        """Wait for the ranks, and return their exit codes."""
        ranks = range(len(self.processes)) if ranks is None else ranks
        files = [self.folder / f"{rank}.code" for rank in ranks]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files))
        return [int(file.read_text()) for file in files]

    @property
    def errors(self):
        return "".join(map(self.text, range(len(self.processes))))


class Forker:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        variables = {**os.environ, "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen([sys.executable, "-u", __file__], env=variables, **pipes)
        self._ranks = []

    def start(self, folder, source, count, **variables):
        folder.mkdir(exist_ok=True)
        store, processes = loopback_store(), []
        variables |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port)}
        variables |= {"WORLD_SIZE": str(count), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        script = write_script(folder, source)
        for rank in range(count):
            for stream in "out", "err":
                (folder / f"{rank}.{stream}").touch()
            request = [str(script), {**variables, "RANK": str(rank)}]
            print(json.dumps(request), file=self._process.stdin, flush=True)
            processes.append(psutil.Process(int(self._process.stdout.readline())))
        self._ranks += processes
        return Job(folder, processes, store)

    def kill_ranks(self):
        while self._ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._ranks.pop().kill()

    def close(self):
        self._process.communicate()


def _serve():
    """Returns only in a rank, which then ends as any script does."""
    gc.freeze()  # or each rank would copy and sweep the whole heap as it exits
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        script, variables = json.loads(line)
        name = Path(script).with_name(variables["RANK"])
        if pid := os.fork():
            print(pid, flush=True)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            name.with_suffix(".code").write_text(str(code))
            os._exit(0)
        os.setsid()
        os.environ.update(variables)
        os.chdir(name.parent)
        for descriptor, suffix in (1, ".out"), (2, ".err"):
            os.dup2(os.open(name.with_suffix(suffix), os.O_WRONLY), descriptor)
        return script
    os._exit(0)


if __name__ == "__main__":
    runpy.run_path(_serve(), run_name="__main__")
