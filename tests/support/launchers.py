"""Running a launcher as a user would, and watching what it leaves behind."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.jobs import PATIENCE, is_alive, wait_until

TOOLS = Path(sys.executable).parent
MESHWRIGHT, TORCHRUN = [TOOLS / "meshwright", "run"], [TOOLS / "torchrun"]


class Launched:
    def __init__(self, command, folder, name="job", **variables):
        self._files = [folder / f"{name}.{stream}" for stream in ("out", "err")]
        variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = psutil.Popen(
                list(map(str, command)),
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self._family = {self.process}

    output = property(lambda self: self._files[0].read_text())
    errors = property(lambda self: self._files[1].read_text())

    def family(self):
        """All processes of the job that were ever seen."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return self._family

    def wait_for(self, text, count=1):
        def is_there():
            has_ended = self.process.poll() is not None
            found = (self.output + self.errors).count(text) >= count
            assert found or not has_ended, self.errors
            return self.family() and found

        wait_until(is_there, 3 * PATIENCE)

    def finish(self):
        """The exit code, once nothing of the job is left."""
        wait_until(lambda: self.family() and self.process.poll() is not None, 3 * PATIENCE)
        wait_until(lambda: not any(map(is_alive, self._family)), 30)
        return self.process.wait()

    def kill(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
