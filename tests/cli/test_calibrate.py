import subprocess

import pytest
from typer.testing import CliRunner

import meshwright as mw
from meshwright.cli.main import app
from tests.support.launchers import TOOLS


def check(path, printed):
    cluster = mw.Cluster.from_file(path)
    assert (cluster.ranks, cluster.device.name) == (2, "cpu")
    assert 1e8 < cluster.device.flops < 1e14 and 1e6 < cluster.within.bandwidth < 1e13
    assert printed == cluster.text()


def test_within_a_job_one_rank_prints_and_writes_the_cluster(ranks, tmp_path):
    path = tmp_path / "own.toml"
    first, second = ranks(2).run(
        lambda: CliRunner().invoke(app, ["calibrate", "-o", str(path)]).stdout
    )
    check(path, first)
    assert second == ""


@pytest.mark.long
def test_calibrate_starts_its_own_ranks(tmp_path):
    command = [TOOLS / "meshwright", "calibrate", "-n", "2", "-o", tmp_path / "own.yaml"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    check(tmp_path / "own.yaml", printed)
