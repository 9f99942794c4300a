"""Two hosts, as network namespaces joined by one link, with two ranks each."""

import re
import sys
import time

import pytest

from tests.support import resuming
from tests.support.hosts import ADDRESSES
from tests.support.jobs import write_script
from tests.support.launchers import MESHWRIGHT, TORCHRUN

STATIC = f"--master-addr={ADDRESSES[0]}", "--nnodes=2"


pytestmark = pytest.mark.long


def by_torchrun(host):
    return [*TORCHRUN, *STATIC, f"--node-rank={host}"]


def by_meshwright(*options, settings="last_call_timeout=1"):
    meeting = f"--rdzv-endpoint={ADDRESSES[0]}:29400"
    return lambda host: [
        *MESHWRIGHT,
        meeting,
        f"--rdzv-conf=is_host={not host},{settings}",
        *options,
    ]


def assert_good(jobs):
    assert [job.finish() for job in jobs] == [0] * len(jobs), [job.errors for job in jobs]


STOPS_ONCE = f"""{resuming.IMPORT}
def before_step(step):
    if step == 7 and mw.rank() == 0 and resuming.is_first("stopped"):
        print("ready")
        while not os.path.exists("cut"):
            time.sleep(0.05)
resuming.train("saved", before_step, **PINS)
"""


def test_both_kinds_of_link_pass_the_conformance_suite(hosts):
    source = f"""{resuming.IMPORT}
from meshwright.comm import job
from tests.comm import test_transports as suite
assert job.current().hosts == (0, 0, 1, 1)
assert job.current().transport.name == "shared-memory+gloo"
suite.test_tensors_of_any_size_stride_and_dtype_arrive.__wrapped__()
for size in 0, 1001, 1_200_007:
    suite.test_a_reduction_gives_every_rank_the_same_bits.__wrapped__(size)
suite.test_different_calls_are_an_error_that_shows_them_and_the_job_goes_on.__wrapped__()
cluster = mw.Cluster.measure()
assert cluster.per_node == 2 and cluster.within != cluster.between
"""
    assert_good(hosts.run(source, by_torchrun))


def test_a_cut_link_is_named_and_a_restart_ends_with_the_one_process_weights(hosts, tmp_path):
    source = "PINS = dict(dp=2, tp=2)\n" + STOPS_ONCE
    jobs = hosts.run(source, by_torchrun)
    jobs[0].wait_for("ready")
    hosts.ip(1, "link set wire down")
    (tmp_path / "cut").touch()
    start = time.monotonic()
    for job, lost in zip(jobs, ["2 and 3", "0 and 1"], strict=True):
        job.wait_for("sent no heartbeat")
        assert len(re.findall(f"Ranks {lost} on .*10.0.0.* sent no heartbeat", job.errors)) == 1
    assert time.monotonic() - start < 60
    hosts.ip(1, "link set wire up")
    assert all(job.finish() for job in jobs)
    jobs = hosts.run(source, by_torchrun)
    assert_good(jobs)
    assert "4 ranks start after step 4" in jobs[0].output
    resuming.assert_trained(tmp_path / "saved")


def test_a_job_restarts_by_itself_when_the_link_is_back(hosts, tmp_path):
    command = by_meshwright("--nnodes=2", "--max-restarts=2")
    jobs = hosts.run("PINS = {}\n" + STOPS_ONCE, command, MESHWRIGHT_SILENCE="5")
    jobs[0].wait_for("ready")
    hosts.ip(1, "link set wire down")
    (tmp_path / "cut").touch()
    jobs[0].wait_for("restart 1 of 2")
    hosts.ip(1, "link set wire up")
    assert_good(jobs)
    assert "4 ranks start after step 4" in jobs[0].output
    resuming.assert_trained(tmp_path / "saved")


def test_a_job_goes_on_with_the_hosts_that_are_left(hosts, tmp_path):
    settings = "last_call_timeout=15,keep_alive_interval=2"
    command = by_meshwright("--nnodes=1:2", "--max-restarts=1", settings=settings)
    jobs = hosts.run("PINS = {}\n" + STOPS_ONCE, command)
    jobs[0].wait_for("ready")
    jobs[1].kill()
    (tmp_path / "cut").touch()
    assert_good(jobs[:1])
    assert re.findall(r"(\d) ranks start after step (\d)", jobs[0].output) == [
        ("4", "0"),
        ("2", "4"),
    ]
    resuming.assert_trained(tmp_path / "saved")


def test_an_error_is_printed_on_its_own_host_and_the_other_points_there(hosts):
    source = "assert mw.rank() != 3, 'the cause'\nmw.all_reduce(1)"
    jobs = hosts.run(source, lambda host: [*MESHWRIGHT, *STATIC, f"--node-rank={host}"])
    assert [job.finish() for job in jobs] == [1, 1]
    assert [job.errors.count("Traceback") for job in jobs] == [0, 1]
    assert "rank 3 failed; see the output on" in jobs[0].errors


def test_slurm_s_variables_for_two_nodes_are_enough(hosts, tmp_path):
    script = write_script(tmp_path, resuming.IMPORT + "resuming.train('saved')")
    step = {"JOB_ID": "77", "STEP_ID": "0", "STEP_NUM_TASKS": "3", "STEP_NUM_NODES": "2"}
    step = {f"SLURM_{k}": v for k, v in (step | {"STEP_NODELIST": "10.0.0.[1-2]"}).items()}
    tasks = [
        hosts.launch(rank % 2, [sys.executable, script], SLURM_PROCID=str(rank), **step)
        for rank in range(3)
    ]
    assert_good(tasks)
    assert "3 ranks start" in tasks[0].output
    resuming.assert_trained(tmp_path / "saved")
