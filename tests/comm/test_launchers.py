"""Ray Train, Slurm and a Jupyter kernel. Servers run in a namespace, where they reach nothing."""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from tests.support import resuming
from tests.support.hosts import ADDRESSES
from tests.support.jobs import PATIENCE, is_alive, wait_until, write_script

pytestmark = pytest.mark.long

ON_RAY = """
import ray, ray.train.torch

def train(settings):
    group = torch.distributed.group.WORLD
    resuming.train(settings["folder"])
    assert mw.rank() == ray.train.get_context().get_world_rank()
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == 2 and torch.distributed.group.WORLD is group

def return_early():
    if mw.rank() == 0:
        mw.all_reduce(1)

def fit(function, **options):
    ray.train.torch.TorchTrainer(
        function,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
        **options,
    ).fit()

ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=10**8)
fit(train, train_loop_config={"folder": os.path.abspath("saved")})
try:
    fit(return_early)
except ray.train.TrainingFailedError as error:
    print("caught", error)
ray.shutdown()
"""


def test_ray_train_s_group_is_adopted_and_left_intact(hosts, tmp_path):
    pytest.importorskip("ray.train")
    # Without this file, Ray asks the clouds' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with tempfile.TemporaryDirectory() as short:  # its sockets need a short path
        job = hosts.launch(
            0,
            [sys.executable, write_script(tmp_path, resuming.IMPORT + ON_RAY)],
            HOME=str(tmp_path),
            RAY_TMPDIR=short,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps it to loopback
            PYTHONPATH=os.pathsep.join(sys.path),
        )
        assert job.finish() == 0, job.errors
    assert "Rank 1 exited" in job.output.partition("caught")[2]
    resuming.assert_trained(tmp_path / "saved")


SLURM = """
ClusterName=test
SlurmctldHost={name}({address})
AuthType=auth/munge
AuthInfo=socket={folder}/munge
SlurmUser=root
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={name} NodeAddr={address} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(hosts):
    """Runs a command on a cluster of one node."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "srun"])):
        pytest.skip("Slurm is not installed: apt install munge slurmctld slurmd slurm-client")
    with tempfile.TemporaryDirectory() as folder:
        name, settings = socket.gethostname().split(".")[0], f"{folder}/slurm.conf"
        Path(settings).write_text(SLURM.format(name=name, address=ADDRESSES[0], folder=folder))
        # Unlike the second version, the first is not touched unless a plugin asks for it.
        Path(folder, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        Path(folder, "key").touch(0o600)
        Path(folder, "key").write_bytes(os.urandom(64))
        os.chmod(folder, 0o755)

        def run(*command):
            return hosts.launch(0, command, SLURM_CONF=settings)

        def is_up():
            time.sleep(0.5)
            assert [daemon.errors for daemon in daemons if not is_alive(daemon.process)] == []
            return (asked := run("sinfo")).finish() == 0 and " idle " in asked.output

        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        daemons = [run("munged", "--foreground", f"--socket={folder}/munge", *files)]
        wait_until(lambda: os.path.exists(f"{folder}/munge"))
        daemons += [run("slurmctld", "-D"), run("slurmd", "-D")]
        wait_until(is_up)
        yield run
        for daemon in daemons:
            daemon.kill()


def test_a_script_runs_under_srun_and_ends_when_a_rank_fails(slurm, tmp_path):
    source = """
import psutil
assert mw.ProcessMesh([[0], [1], [2]], ["a", "b"])["b"].ranks == (int(os.environ["SLURM_PROCID"]),)
resuming.train("saved")
listening = {s.laddr.ip for s in psutil.Process().net_connections() if s.status == "LISTEN"}
assert listening == {"127.0.0.1"} and torch.get_num_threads() == 1
"""
    job = slurm("srun", "-n3", sys.executable, write_script(tmp_path, resuming.IMPORT + source))
    assert job.finish() == 0, job.errors
    assert "3 ranks start" in job.output
    resuming.assert_trained(tmp_path / "saved")

    source = "mw.all_reduce(1)\nif mw.rank() == 1:\n    os.kill(os.getpid(), 9)\nmw.all_reduce(1)"
    job = slurm("srun", "-n3", sys.executable, write_script(tmp_path, source))
    assert job.finish() != 0
    assert job.errors.count("Traceback") == job.errors.count("Rank 1 died") == 1

    script = write_script(tmp_path, "print('ranks:', mw.world_size())")
    job = slurm("sbatch", "-n3", "--wait", "-obatch", f"--wrap={sys.executable} {script}")
    assert job.finish() == 0
    assert (tmp_path / "batch").read_text() == "ranks: 1\n"


CELL = """
import pathlib, time, torch, meshwright as mw

class Model(torch.nn.Linear):
    def forward(self, rows):
        if not len(rows):
            raise ValueError("no rows")
        return super().forward(rows).sum()

def train(rows, waits=False):
    model = mw.DataParallel(Model(2, 1))
    model(torch.full((rows, 2), float(mw.rank()))).backward()
    if waits:
        pathlib.Path("waiting").touch()
        time.sleep(600)
    return model.module
"""


def test_a_notebook_spawns_is_interrupted_and_spawns_again(tmp_path):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client").KernelManager(
        transport="ipc", ip=str(tmp_path / "k")
    )
    manager.start_kernel(cwd=tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(manager.shutdown_kernel, now=True)
        client = manager.client()
        client.start_channels()
        stack.callback(client.stop_channels)
        client.wait_for_ready(PATIENCE)
        kernel = psutil.Process(manager.provisioner.pid)

        def reply():
            return client.get_shell_msg(timeout=PATIENCE)["content"]

        def run(code):
            return client.execute(textwrap.dedent(code), reply=True, timeout=PATIENCE)["content"]

        assert run(CELL)["status"] == "ok"
        client.execute("mw.spawn(train, 2, (3, True))")
        wait_until((tmp_path / "waiting").exists)
        ranks = kernel.children(recursive=True)
        manager.interrupt_kernel()
        while (answer := reply()).get("status") != "error":
            pass
        assert answer["ename"] == "KeyboardInterrupt"
        wait_until(lambda: not any(map(is_alive, ranks)), 10)

        answer = run("mw.spawn(train, 2, (0,))")
        assert answer["ename"] == "RankError"
        assert 'raise ValueError("no rows")' in answer["evalue"]

        answer = run("""
            first, second = mw.spawn(train, 2, (3,))
            assert type(first) is Model and torch.equal(first.weight, second.weight)
        """)
        assert answer["status"] == "ok", answer
        assert manager.is_alive()
