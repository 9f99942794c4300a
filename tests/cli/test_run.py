import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

COMMAND = str(Path(sys.executable).with_name("meshwright"))


def start(tmp_path, source, *arguments):
    script = tmp_path / "script.py"
    script.write_text(f"import sys, time, torch, meshwright as mw\n{source}")
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [COMMAND, "run", "-n", "2", script, *arguments], env=environment, **pipes
    )


def test_ranks_get_arguments_and_cores_and_listen_on_loopback_alone(tmp_path):
    source = """
import os, psutil
rank, own = mw.rank(), psutil.Process()
sockets = own.net_connections() + own.parent().net_connections()
listening = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
facts = rank, sys.argv[1:], torch.get_num_threads(), os.sched_getaffinity(0), listening
sys.stdout.write(f"{facts}\\n")
"""
    launcher = start(tmp_path, source, "-n", "5", "--help", "a b")
    output, errors = launcher.communicate()
    assert (launcher.returncode, errors) == (0, "")
    first, second = sorted(map(eval, output.splitlines()))
    assert (first[0], second[0]) == (0, 1)
    assert first[1] == ["-n", "5", "--help", "a b"]
    assert first[2] == second[2] <= max(os.cpu_count() // 2, 1)
    assert first[3].isdisjoint(second[3]) or (psutil.cpu_count(logical=False) or 1) < 2
    assert first[4] | second[4] == {"127.0.0.1"}


def test_a_failing_rank_ends_the_job(tmp_path):
    launcher = start(tmp_path, "assert mw.rank() == 0, 'the cause'\ntime.sleep(600)")
    errors = launcher.communicate()[1]
    assert launcher.returncode == 1
    assert "AssertionError: the cause" in errors
    assert errors.endswith("meshwright: rank 1 exited with 1\n")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_launcher_stops_the_ranks(tmp_path, how):
    launcher = start(tmp_path, "print(mw.rank())\ntime.sleep(600)")
    launcher.stdout.read(4)
    children = psutil.Process(launcher.pid).children()
    launcher.send_signal(how)
    launcher.communicate(timeout=60)  # the pipes close only when the ranks have gone too
    assert launcher.returncode != 0
    assert len(children) >= 2
