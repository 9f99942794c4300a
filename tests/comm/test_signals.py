import signal

import pytest

import meshwright as mw
from tests.support import on_ranks
from tests.support.jobs import wait_until


@on_ranks(3)
def test_a_signal_to_one_rank_is_seen_by_all_at_one_step():
    seen = []
    with mw.catch_signals() as caught:
        for step in range(4):
            if step == mw.rank() > 0:
                signal.raise_signal(signal.SIGUSR1 if step == 1 else signal.SIGTERM)
            seen.append(caught())
    assert seen == [None, signal.SIGUSR1, signal.SIGTERM, None]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_that_nobody_asked_about_takes_its_usual_effect():
    def interrupt(*_):
        raise InterruptedError

    earlier = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(InterruptedError), mw.catch_signals():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_scheduler_may_signal_a_loader_s_workers_too(start_job):
    source = """
        with mw.catch_signals() as caught:
            stopping = None
            for step, _ in enumerate(torch.utils.data.DataLoader(range(10**9), num_workers=1)):
                if step == 1:
                    print("ready")
                stopping = stopping or (caught() and step + 20)
                if step == stopping:
                    break
        print(step)
    """
    running = start_job(source, 2)
    wait_until(lambda: running.text(0, "out") and running.text(1, "out"))
    for process in [p for rank in running.processes for p in (*rank.children(), rank)]:
        process.terminate()
    assert (running.finish(), running.errors) == ([0, 0], "")
    assert running.text(0, "out") == running.text(1, "out")
