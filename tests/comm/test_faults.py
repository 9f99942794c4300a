"""Jobs that go wrong end with one error that names the cause. No launcher helps them to."""

import re
import signal
import time

import psutil
import pytest
import torch

import meshwright as mw
from meshwright.comm import job
from tests.support import BOTH, on_ranks
from tests.support.jobs import wait_until

CATCHING = """
def caught(call):
    try:
        call()
    except mw.CommunicationError as error:
        print(time.time(), error)
"""


def told(running, rank):
    """When the rank caught its error, and what that said."""
    when, text = running.text(rank, "out").split(" ", 1)
    return float(when), text


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        (lambda: mw.all_reduce(torch.ones(5)), r"\[5\]"),
        (lambda: mw.all_reduce(torch.ones(4, dtype=torch.int32)), "int32"),
        (lambda: mw.all_reduce(torch.ones(4), "max"), "max"),
        (lambda: mw.gather(torch.ones(4)), "gather"),
    ],
    ids=["shape", "dtype", "reduction", "kind"],
)
def test_a_mismatch_shows_each_rank_s_call_and_line(ranks, transport, other, shown):
    def usual():
        return mw.all_reduce(torch.ones(4))

    def body():
        with pytest.raises(mw.CommunicationError) as caught:
            other() if mw.rank() == 1 else usual()
        assert mw.all_reduce(1) == 3
        return str(caught.value)

    lines = other.__code__.co_firstlineno, usual.__code__.co_firstlineno + 1
    for text in ranks(3, transport).run(body):
        assert re.search(rf"rank 1: .*{shown}.*test_faults.py:{lines[0]}\n", text), text
        assert re.search(rf"rank [02]: .*all_reduce.*test_faults.py:{lines[1]}\n", text), text


def test_ranks_that_wait_for_each_other_in_a_ring_are_told(start_job, transport):
    source = """
        pair = mw.ProcessMesh(sorted([mw.rank(), (mw.rank() + 1) % 3]))
        mw.all_reduce(1, mesh=pair)
    """
    running = start_job(source, 3, transport)
    assert running.finish() == [1, 1, 1]
    assert running.errors.count("The ranks wait for each other") == 1
    assert len(re.findall(r"rank \d: .*script.py:3", running.errors)) == 3


def test_a_collective_of_pytorch_s_against_one_of_ours_is_told(start_job):
    source = "mw.all_reduce(1) if mw.rank() else torch.distributed.barrier()"
    running = start_job(source, 2)
    assert running.finish() == [1, 1]
    assert "rank 0: torch.distributed.barrier, at" in running.errors


@on_ranks(3, transports=BOTH)
def test_a_chain_of_ranks_behind_a_slow_one_is_no_deadlock():
    """As in a pipeline: pairs talk in one global order, while the third rank computes."""
    transport, token = job.current().transport, torch.tensor([mw.rank()])
    time.sleep(1.5 if mw.rank() == 0 else 0)
    for sender, receiver in (0, 1), (1, 2), (2, 0):
        if mw.rank() == sender:
            transport.exchange(b"pass", {receiver: [token + 1]}, {})()
        if mw.rank() == receiver:
            transport.exchange(b"pass", {}, {sender: [token]})()
    assert mw.gather(token).tolist() == [3, 1, 2]


def test_only_one_rank_saves(start_job, transport):
    running = start_job("if mw.rank() == 0:\n    mw.save('folder', {'step': 1})", 3, transport)
    assert running.finish() == [1, 0, 0]
    assert re.search(r"All ranks must call .*save.*\n.*Ranks? [12].* exited", running.errors)
    assert "script.py:3" in running.errors


@pytest.mark.long
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit()"])
def test_a_lost_rank_is_named_within_five_seconds(start_job, transport, ending):
    source = f"""{CATCHING}
if mw.all_reduce(1) and mw.rank() == 1:
    print(time.time(), "")
    {ending}
caught(lambda: mw.all_reduce(1))
"""
    running = start_job(source, 3, transport)
    running.finish()
    for rank in 0, 2:
        when, text = told(running, rank)
        assert text.startswith("Rank 1")
        assert when - told(running, 1)[0] < 5


def test_a_killed_rank_is_named_once_though_its_children_hold_its_sockets(start_job, transport):
    source = """
        if mw.all_reduce(1) and mw.rank() == 1:
            if os.fork() == 0:
                while not os.path.exists("2.code"):
                    time.sleep(0.1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        mw.all_reduce(torch.ones(1_000_000))
    """
    running = start_job(source, 3, transport)
    assert running.finish() == [1, -signal.SIGKILL, 1]
    assert running.errors.count("Traceback") == running.errors.count("Rank 1 died") == 1


@pytest.mark.parametrize("failing", ["mw.rank() == 2", "True"], ids=["one", "all"])
def test_the_first_cause_is_printed_once(start_job, transport, failing):
    source = f"""
        if mw.all_reduce(1) and {failing}:
            raise KeyError("the" + " cause")
        mw.all_reduce(1)
    """
    running = start_job(source, 3, transport)
    assert running.finish() == [1, 1, 1]
    assert running.errors.count("Traceback") == running.errors.count("KeyError: 'the cause'") == 1


@pytest.mark.long
def test_a_rank_that_is_busy_elsewhere_does_not_outlive_a_failed_job(start_job):
    running = start_job("assert mw.rank() == 0\ntime.sleep(600)", 2)
    assert all(running.finish())
    assert running.errors.count("AssertionError") == 1


@pytest.mark.parametrize(
    ("transport", "silence"), [("gloo", "4"), pytest.param("auto", "", marks=pytest.mark.long)]
)
def test_a_frozen_rank_is_named_and_ended(start_job, transport, silence):
    source = """
        if mw.all_reduce(1) and mw.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        mw.all_reduce(1)
    """
    running = start_job(source, 2, transport, MESHWRIGHT_SILENCE=silence)
    start = time.monotonic()
    assert running.finish() == [1, -signal.SIGKILL]
    assert "Rank 1 froze" in running.errors
    assert time.monotonic() - start < 60


@pytest.mark.parametrize(
    ("seconds", "silence"), [(6, "4"), pytest.param(120, "", marks=pytest.mark.long)]
)
def test_a_slow_rank_is_no_error_even_if_it_holds_python_s_lock(start_job, seconds, silence):
    source = f"""
        import ctypes
        if mw.all_reduce(1) and mw.rank() == 1:
            ctypes.PyDLL(None).sleep({seconds})
        assert mw.all_reduce(1) == 2
    """
    jobs = [start_job(source, 2, each, MESHWRIGHT_SILENCE=silence) for each in BOTH]
    time.sleep(seconds)
    assert [(running.finish(), running.errors) for running in jobs] == [([0, 0], "")] * 2


@pytest.mark.long
def test_a_job_that_is_suspended_as_a_whole_goes_on(start_job, transport):
    source = """
        print(mw.rank())
        while not mw.all_reduce(int(os.path.exists("end"))):
            time.sleep(0.01)
    """
    running = start_job(source, 2, transport, MESHWRIGHT_SILENCE="3")
    wait_until(lambda: running.text(0, "out") and running.text(1, "out"))
    everything = [p for rank in running.processes for p in (rank, *rank.children())]
    for process in everything:
        process.suspend()
    time.sleep(5)
    for process in everything:
        process.resume()
    time.sleep(1)
    (running.folder / "end").touch()
    assert (running.finish(), running.errors) == ([0, 0], "")


def test_a_timeout_limits_the_wait_for_a_slow_rank(start_job):
    source = """
        mw.all_reduce(1)
        mw.init(timeout=0.5)
        while mw.rank() and not os.path.exists("0.code"):
            time.sleep(0.1)
        mw.all_reduce(1)
    """
    running = start_job(source, 2, "gloo")
    assert all(running.finish())
    assert "Rank 1 did not answer within the timeout of 0.5 seconds" in running.errors


def test_a_rank_that_never_joins_is_named(start_job):
    running = start_job("if os.environ['RANK'] == '0':\n    mw.init(timeout=0.5)", 2)
    assert running.finish() == [1, 0]
    assert "Rank 1 did not join the job within 0.5 seconds" in running.errors


def test_ranks_may_end_at_different_times_and_leave_nothing(start_job, transport):
    source = """
        import psutil
        mw.all_reduce(torch.ones(1_000_000))
        print(*[child.pid for child in psutil.Process().children()])
        if mw.rank() < 2:
            while not os.path.exists("2.code"):
                time.sleep(0.05)
            assert mw.all_reduce(1, mesh=mw.ProcessMesh([0, 1])) == 2
    """
    running = start_job(source, 3, transport)
    wait_until(lambda: running.text(0, "out"))
    assert (running.finish(), running.errors) == ([0, 0, 0], "")
    helpers = [int(running.text(rank, "out")) for rank in range(3)]
    assert not any(map(psutil.pid_exists, helpers))


def test_a_save_in_flight_outlasts_an_error_in_training(start_job):
    source = """
        from meshwright.comm import job
        from meshwright.checkpoint import background
        def work(transport):
            time.sleep(mw.rank())
            print(transport.gather_objects(mw.rank(), "write"))
        background.submit(work)
        raise KeyError
    """
    running = start_job(source, 2)
    assert running.finish() == [1, 1]
    assert running.text(0, "out") == running.text(1, "out") == "[0, 1]\n"


def test_a_second_transport_notices_a_dead_rank(start_job):
    source = f"""{CATCHING}
from meshwright.comm import job
second = job.current().transport.aside()
second.barrier()
if mw.rank() == 1:
    os._exit(0)
caught(lambda: [second.barrier() for _ in range(2)])
"""
    running = start_job(source, 2)
    running.finish()
    assert told(running, 0)[1].startswith("Rank 1 died")


def test_a_loader_s_worker_knows_its_rank_but_may_not_communicate(start_job):
    source = """
        def collate(rows):
            try:
                mw.all_reduce(1)
            except mw.CommunicationError as error:
                return mw.rank(), str(error)
        mw.init()
        print(*next(iter(torch.utils.data.DataLoader([0], collate_fn=collate, num_workers=1))))
        assert mw.all_reduce(1) == 2
    """
    running = start_job(source, 2)
    assert running.finish() == [0, 0]
    assert running.text(1, "out").startswith("1 This process was started by rank 1")


def test_two_jobs_at_once_reduce_more_than_a_small_dev_shm_holds(start_job):
    source = """
        assert mw.all_reduce(torch.ones(50_000_000)).eq(2).all()
        maps = open("/proc/self/maps").read()
        assert "memfd:meshwright" in maps and "/dev/shm" not in maps
    """
    jobs = [start_job(source, 2) for _ in range(2)]
    assert [(running.finish(), running.errors) for running in jobs] == [([0, 0], "")] * 2
