"""Groups of real ranks, started once and shared by all tests."""

import os

import pytest

from meshwright.comm.pool import RankPool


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


@pytest.fixture(params=["auto", "gloo"], ids=["shared-memory", "gloo"])
def transport(request):
    return request.param
