"""The conformance suite: both transports pass all of it."""

import os
import time

import pytest
import torch

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.pool import RankPool
from meshwright.comm.transport import Fold
from tests.support import BOTH, on_ranks


def of_rank(rank, *shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * 9).to(dtype)


def test_the_variable_picks_the_transport(ranks, transport):
    names = ranks(2, transport).run(lambda: job.current().transport.name)
    assert names == [{"auto": "shared-memory", "gloo": "gloo"}[transport]] * 2


@on_ranks(2, 3, transports=BOTH)
def test_tensors_of_any_size_stride_and_dtype_arrive():
    transport = job.current().transport

    def parcel(sender, receiver):
        seed = 10 * sender + receiver
        large = of_rank(seed, 2, 700_001 * (1 + sender))
        odd = [
            of_rank(seed, 3, dtype=kind) for kind in (torch.bool, torch.bfloat16, torch.complex128)
        ]
        return [of_rank(seed), of_rank(seed, 0, 3), *odd, large, of_rank(seed, 901, 1303).t()]

    sends = {peer: parcel(mw.rank(), peer) for peer in transport.peers}
    expected = {peer: parcel(peer, mw.rank()) for peer in transport.peers}
    receives = {peer: [torch.zeros_like(t) for t in expected[peer]] for peer in expected}
    transport.exchange(b"test", sends, receives)()
    torch.testing.assert_close(receives, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [0, 1, 1001, 1_200_007])
@on_ranks(2, 3, 4, transports=BOTH)
def test_a_reduction_gives_every_rank_the_same_bits(size):
    transport, everyone = job.current().transport, range(mw.world_size())
    terms = torch.stack([of_rank(rank, size) for rank in everyone])
    for name, reduce in {"sum": torch.sum, "max": torch.amax, "min": torch.amin}.items():
        (result,), wait = transport.all_reduce(b"test", [terms[mw.rank()]], everyone, name)
        wait()
        torch.testing.assert_close(result, reduce(terms, 0))
        assert torch.equal(result, transport.broadcast(result, "compare"))


@on_ranks(3, transports=BOTH)
def test_exchanges_may_be_in_flight_together():
    transport = job.current().transport
    totals = [torch.empty(100_000), torch.empty(5)]
    waits = []
    for total in totals:
        own = [torch.full_like(total, mw.rank())]
        sends, receives = (dict.fromkeys(transport.peers, tensors) for tensors in (own, [total]))
        waits.append(transport.exchange(b"test", sends, receives, Fold("sum", own)))
    for wait in reversed(waits):
        wait()
    assert all(total.eq(3).all() for total in totals)


@on_ranks(3, transports=BOTH)
def test_objects_of_unlike_sizes_are_gathered():
    items = ["", "x" * 5000, {"a": 1}]
    assert job.current().transport.gather_objects(items[mw.rank()], "test") == items


@on_ranks(2, 3, transports=BOTH)
def test_different_calls_are_an_error_that_shows_them_and_the_job_goes_on():
    transport = job.current().transport
    with pytest.raises(
        mw.CommunicationError, match=r"(?s)rank 0: apples.*rank 1: pears|rank 1: pears"
    ):
        transport.barrier("pears" if mw.rank() == 1 else "apples")
    assert transport.gather_objects(mw.rank(), "test") == list(range(mw.world_size()))


@on_ranks(3, transports=BOTH)
def test_an_error_on_some_ranks_is_raised_on_all():
    transport = job.current().transport
    for failing in [0], [2], [1, 2], [0, 1, 2]:
        with pytest.raises((KeyError, mw.RankError), match="the cause"), transport.together():
            _, wait = transport.all_reduce(b"test", [torch.ones(1_000_000)], range(3), "sum")
            if mw.rank() in failing:
                raise KeyError("the cause")
            wait()
            transport.barrier()
    assert transport.gather_objects(mw.rank(), "test") == [0, 1, 2]


def test_a_rank_that_dies_is_named_and_nothing_hangs(transport, tmp_path):
    def body():
        if mw.rank() == 1:
            os._exit(3)
        try:
            job.current().transport.barrier()
        except mw.CommunicationError as error:
            (tmp_path / "error").write_text(str(error))

    with (
        RankPool(2, {"MESHWRIGHT_TRANSPORT": transport}) as pool,
        pytest.raises(mw.RankError, match="exited with 3"),
    ):
        pool.run(body)
    assert (tmp_path / "error").read_text().startswith("Rank 1")


@on_ranks(2, transports=BOTH)
def test_a_slow_rank_is_no_error():
    time.sleep(0.7 * mw.rank())
    assert job.current().transport.gather_objects(mw.rank(), "test") == [0, 1]
