"""Groups of real ranks, started once and shared by all tests."""

import collections
import contextlib
import itertools
import os
import random
import subprocess

import pytest
import torch

from meshwright.comm.pool import RankPool
from tests.support.hosts import Hosts
from tests.support.jobs import Forker
from tests.support.launchers import Launched


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Timings of more ranks than cores must not end up in the user's cache."""
    os.environ["MESHWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ranks(own_cache):
    """`ranks(3).run(function)` calls it on three processes."""
    pools = {}

    def get(count, transport="auto"):
        key = count, transport
        if key not in pools or not pools[key].is_open:
            pools[key] = RankPool(
                count, {"MESHWRIGHT_TRANSPORT": transport, "OMP_NUM_THREADS": "1"}
            )
        return pools[key]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def forker(own_cache):
    with contextlib.closing(Forker()) as forker:
        yield forker


@pytest.fixture
def start_job(forker, tmp_path):
    """`start_job(source, 3)` runs a script on three new ranks."""
    folders = (tmp_path / f"job{number}" for number in itertools.count())

    def start(source, count, transport="auto", **variables):
        variables["MESHWRIGHT_TRANSPORT"] = transport
        return forker.start(next(folders), source, count, **variables)

    yield start
    forker.kill_ranks()


@pytest.fixture
def launch(tmp_path):
    """`launch(command)` starts it in the test's folder. It is killed if the test fails."""
    started = []

    def start(command, **variables):
        started.append(Launched(command, tmp_path, f"job{len(started)}", **variables))
        return started[-1]

    yield start
    for job in started:
        job.kill()


@pytest.fixture
def hosts(launch, tmp_path):
    made = Hosts(launch, tmp_path)
    try:
        made.make()
    except FileNotFoundError:
        pytest.skip("network namespaces cannot be made: there is no ip command")
    except subprocess.CalledProcessError as error:
        made.remove()
        pytest.skip(f"network namespaces cannot be made: {error.stderr.strip()}")
    yield made
    made.remove()


def pytest_configure(config):
    """All tests but those of `make test-gpu` are written for CPU ranks."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test's grid of cases, `make test` runs few that show every value of every parameter.

    The other combinations are `long`.
    """
    grids = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("long"):
            grids[item.nodeid.partition("[")[0]].append(item)
    for name, cases in grids.items():
        random.Random(name).shuffle(cases)
        values = {case: {(k, repr(v)) for k, v in case.callspec.params.items()} for case in cases}
        unseen = set().union(*values.values())
        while unseen:
            unseen -= values.pop(max(values, key=lambda case: len(values[case] & unseen)))
        for case in values:
            case.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU, and `make test-gpu`")


@pytest.fixture(params=["auto", "gloo"], ids=["shared-memory", "gloo"])
def transport(request):
    return request.param
