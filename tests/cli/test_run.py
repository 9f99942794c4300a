import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import meshwright as mw
from meshwright.cli.main import app
from tests.support import resuming
from tests.support.jobs import wait_until, write_script
from tests.support.launchers import MESHWRIGHT, TORCHRUN

LAUNCHERS = {
    "meshwright": MESHWRIGHT,
    "torchrun": [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1"],
}
long = pytest.mark.long


@pytest.fixture
def run(launch, tmp_path):
    def start(source, *options, arguments=(), ranks=2, by="meshwright"):
        script = write_script(tmp_path, source)
        return launch([*LAUNCHERS[by], f"--nproc-per-node={ranks}", *options, script, *arguments])

    return start


def test_ranks_get_arguments_and_cores_and_listen_on_loopback_alone(run):
    source = """
        import psutil
        rank, own = mw.rank(), psutil.Process()
        sockets = own.net_connections() + own.parent().net_connections()
        listening = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
        facts = rank, sys.argv[1:], torch.get_num_threads(), os.sched_getaffinity(0), listening
        sys.stdout.write(f"{facts}\\n")
    """
    job = run(source, arguments=["-n", "5", "--help", "--a_b", "a b"])
    assert (job.finish(), job.errors) == (0, "")
    first, second = sorted(map(eval, job.output.splitlines()))
    assert (first[0], second[0]) == (0, 1)
    assert first[1] == ["-n", "5", "--help", "--a_b", "a b"]
    assert first[2] == second[2] <= max(os.cpu_count() // 2, 1)
    assert first[3].isdisjoint(second[3]) or (psutil.cpu_count(logical=False) or 1) < 2
    assert first[4] | second[4] == {"127.0.0.1"}


def test_a_failing_rank_ends_the_job(run):
    job = run("assert mw.rank() == 0, 'the cause'\nmw.all_reduce(1)")
    assert job.finish() == 1
    assert job.errors.count("Traceback") == job.errors.count("AssertionError: the cause") == 1
    assert job.errors.endswith("meshwright: rank 1 exited with 1\n")


@pytest.mark.parametrize(
    ("by", "victim", "how", "cause"),
    [
        ("meshwright", "launcher", signal.SIGKILL, "the launcher was killed"),
        ("meshwright", "rank", signal.SIGKILL, "rank 1 was killed by SIGKILL"),
        pytest.param("meshwright", "launcher", signal.SIGTERM, "killed by SIGTERM", marks=long),
        pytest.param("meshwright", "launcher", signal.SIGINT, "KeyboardInterrupt", marks=long),
        pytest.param("torchrun", "launcher", signal.SIGKILL, "the launcher was killed", marks=long),
        pytest.param("torchrun", "rank", signal.SIGKILL, "Root Cause", marks=long),
    ],
)
def test_a_kill_while_loader_workers_run_leaves_nothing(run, by, victim, how, cause):
    source = """
        mw.init()
        for step, _ in enumerate(torch.utils.data.DataLoader(range(10**9), num_workers=1)):
            mw.all_reduce(1)
            if step == 1 and mw.rank() == 1:
                print("ready", os.getpid(), "now")
            time.sleep(0.05)
    """
    job = run(source, by=by)
    job.wait_for("now")
    start = time.monotonic()
    os.kill(job.process.pid if victim == "launcher" else int(job.output.split()[1]), how)
    assert job.finish() != 0
    assert time.monotonic() - start < 30
    assert job.errors.count(cause) == 1
    assert by == "torchrun" or job.errors.count("Traceback") <= 1


@long
def test_ranks_whose_torchrun_was_killed_before_they_joined_stop_too(run):
    source = (
        "print('ready')\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(0.1)\n"
    )
    job = run(source + "mw.init()", by="torchrun")
    job.wait_for("ready", 2)
    job.process.kill()
    job.finish()
    assert "The launcher has ended" in job.errors


@long
def test_a_rank_that_ends_without_joining_is_named(run):
    job = run("if os.environ['RANK'] == '0':\n    mw.init()")
    assert job.finish() == 1
    assert "Rank 1 exited or has yet to join" in job.errors


@long
def test_a_group_of_the_script_s_own_is_adopted_and_left_to_it(run):
    source = """
        torch.distributed.init_process_group("gloo")
        total = torch.ones(1)
        assert mw.all_reduce(mw.rank()) == 1
        torch.distributed.all_reduce(total)
        torch.distributed.destroy_process_group()
        assert total == mw.all_reduce(1) == 2
    """
    job = run(source)
    assert (job.finish(), job.errors) == (0, "")


DIES_ONCE = f"""{resuming.IMPORT}
def before_step(step):
    if step == 7 and mw.rank() == 1 and resuming.is_first("died"):
        os.kill(os.getpid(), signal.SIGKILL)
resuming.train("saved", before_step)
"""


@long
@pytest.mark.parametrize("by", LAUNCHERS)
def test_a_restart_continues_from_the_last_checkpoint(run, tmp_path, by):
    job = run(DIES_ONCE, "--max-restarts=1", by=by)
    assert job.finish() == 0, job.errors
    assert re.findall(r"start after step (\d+)", job.output) == ["0", "4"]
    assert by == "torchrun" or "rank 1 was killed by SIGKILL; restart 1 of 1" in job.errors
    resuming.assert_trained(tmp_path / "saved")


@long
def test_restarts_run_out(run):
    job = run("mw.init()\nsys.exit(3 * mw.rank())", "--max-restarts=1")
    assert job.finish() == 3
    assert job.errors.count("rank 1 exited with 3") == 2


@long
def test_signals_to_the_launcher_save_at_one_step_and_fewer_ranks_go_on(run, tmp_path):
    source = f"""{resuming.IMPORT}
def before_step(step):
    if mw.rank() == 1 and mw.world_size() == 3 and step in (2, 6):
        os.kill(os.getppid(), signal.SIGUSR1 if step == 2 else signal.SIGTERM)
        time.sleep(3)
    if mw.rank() == 0 and step == 3:
        print("has saved:", os.path.exists("saved"))
resuming.train("saved", before_step)
"""
    job = run(source, "--max-restarts=1", ranks=3)
    assert (job.finish(), job.errors) == (0, "")
    assert "has saved: True" in job.output
    resuming.assert_trained(tmp_path / "saved", steps=6)
    assert run(source).finish() == 0
    resuming.assert_trained(tmp_path / "saved")


@long
def test_ranks_that_ignore_sigterm_are_killed_after_their_grace(run):
    job = run("with mw.catch_signals():\n    print('ready')\n    time.sleep(600)", "--grace=1")
    job.wait_for("ready", 2)
    job.process.terminate()
    assert job.finish() == 128 + signal.SIGTERM
    assert "did not stop within 1 seconds" in job.errors


@long
def test_the_example_restarts_stops_and_goes_on_with_another_number_of_ranks(launch, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    (tmp_path / "text").write_text("".join(f"Item {n} costs {n % 7}.\n" for n in range(150)))
    script = [example, "--text=text", "--checkpoint=saved", "--save-every=2"]
    job = launch([*MESHWRIGHT, "-n2", "--max-restarts=1", *script, "--steps=1000"])
    wait_until(lambda: mw.has_checkpoint(tmp_path / "saved") or job.process.poll(), 300)
    next(rank for rank in job.process.children() if str(example) in rank.cmdline()).kill()
    job.wait_for("Resumed from saved")
    time.sleep(1)
    job.process.terminate()
    assert job.finish() == 128 + signal.SIGTERM
    step = int(re.search(r"Stopped after step (\d+)", job.output)[1])
    job = launch([*MESHWRIGHT, "-n1", *script, f"--steps={step + 1}"])
    assert job.finish() == 0, job.errors
    assert f"Resumed from saved after step {step}\n" in job.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--nnodes 2", "need --rdzv-endpoint"),
        ("--nnodes 3:2", "is not N or"),
        ("--nnodes 2 --master_addr 127.0.0.1 --node_rank 2", "must be below"),
        ("--nnodes 1:2 --master-addr 127.0.0.1", "a range needs"),
        ("--rdzv-conf timeout", "is not KEY=VALUE"),
    ],
)
def test_bad_options_are_refused(options, message):
    result = CliRunner().invoke(app, ["run", *options.split(), __file__], env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert message in result.output
