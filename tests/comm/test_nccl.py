"""The path that GPU tensors take, run on a Gloo group, and held against NCCL's documented rules."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.nccl import Nccl
from tests.comm import test_transports as suite
from tests.support import on_ranks


@contextlib.contextmanager
def by_batches(device="cpu"):
    """Gives the batches that this rank starts, each as its (is a send, peer, bytes)."""
    link, batches, start = job.current().transport._links[0], [], dist.batch_isend_irecv

    def noting(batch):
        assert all(
            each.tensor.dtype == torch.uint8 and each.tensor.is_contiguous() for each in batch
        )
        batches.append([(each.op is dist.isend, each.peer, len(each.tensor)) for each in batch])
        return start(batch)

    nccl = Nccl(torch.device("cpu"), backend="gloo")
    with (
        mock.patch.multiple(link, _nccl=nccl, _device=torch.device(device)),
        mock.patch.object(dist, "batch_isend_irecv", noting),
    ):
        yield batches


def run_as_nccl_would(queues):
    """Each rank runs its batches in order, and a pair's messages match in order and by size."""
    while any(queues):
        moved = False
        for rank, queue in enumerate(queues):
            for peer, other in enumerate(queues):
                sends = [m for m in queue[0] if m[:2] == (True, peer)] if queue else []
                receives = [m for m in other[0] if m[:2] == (False, rank)] if other else []
                if sends and receives:
                    assert sends[0][2] == receives[0][2] > 0
                    queue[0].remove(sends[0])
                    other[0].remove(receives[0])
                    moved = True
        for queue in queues:
            if queue and not queue[0]:
                queue.pop(0)
        assert moved, "NCCL would hang"


@on_ranks(3, transports=["gloo"])
def test_batches_match_in_order_even_when_the_ranks_disagree_or_fail():
    with by_batches() as batches:
        suite.test_tensors_of_any_size_stride_and_dtype_arrive.__wrapped__()
        suite.test_a_reduction_gives_every_rank_the_same_bits.__wrapped__(100_003)
        suite.test_exchanges_may_be_in_flight_together.__wrapped__()
        with pytest.raises(mw.MismatchError):
            mw.all_reduce(torch.ones(3 + (mw.rank() == 1)))
        suite.test_an_error_on_some_ranks_is_raised_on_all.__wrapped__()
        split = mw.shard_tensor(torch.arange(7), mw.ProcessMesh([2, 0]), [mw.Shard(0)])
        moved = mw.reshard(split, mw.ProcessMesh([1, 2]), [mw.Replicate()])
        assert mw.unshard_dtensor(moved).tolist() == list(range(7))
    assert len(batches) > 20
    run_as_nccl_would(job.current().transport.gather_objects(batches, "test"))


@on_ranks(2, transports=["gloo"])
def test_a_tensor_on_the_gpu_against_one_on_the_host_is_a_mismatch():
    transport = job.current().transport
    with (
        by_batches("meta" if mw.rank() else "cpu"),
        pytest.raises(mw.MismatchError, match="rank 0: sum with 8 bytes on the GPU"),
    ):
        transport.all_reduce(b"sum", [torch.ones(1)], [0, 1], "sum")
    transport.barrier()
