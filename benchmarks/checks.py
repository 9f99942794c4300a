"""What noticing faults costs a step: `python benchmarks/checks.py [WORKLOAD ...]`.

Two estimates. "Added up" prices each exchange of a step as one exchange of headers, and adds the
processor time of the watch and the sentinels. "Measured" alternates steps with and without headers,
which only Gloo can go without.
"""

import argparse
import statistics
import threading
import time
from unittest import mock

import contenders
import psutil
from race import TUNED_ALLOCATOR
from workloads import WORKLOADS

from meshwright.comm import job
from meshwright.comm.distributed import DistributedLink
from meshwright.comm.pool import RankPool
from meshwright.report.table import table


def timed(work, calls=1):
    job.current().transport.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def background_seconds():
    own = psutil.Process()
    (watch,) = (each.native_id for each in threading.enumerate() if each.name == "meshwright-watch")
    seconds = 0
    for task in [f"self/task/{watch}", *(child.pid for child in own.children())]:
        with open(f"/proc/{task}/schedstat") as file:
            seconds += int(file.read().split()[0]) / 1e9
    return seconds


def measure(workload, seconds):
    step, transport = contenders.ours(*WORKLOADS[workload].build()), job.current().transport
    for _ in range(4):
        step()
    with mock.patch.object(transport, "exchange", wraps=transport.exchange) as exchange:
        pairs = transport.broadcast(max(int(seconds / timed(step) / 2), 3), "count")
        exchange.reset_mock()
        step()
        exchanges = exchange.call_count
        exchange.reset_mock()
    header = statistics.median(timed(transport.barrier, 20) for _ in range(20))

    def unchecked():
        with mock.patch.object(DistributedLink, "exchange", DistributedLink._start):
            step()

    used, start, times = background_seconds(), time.perf_counter(), {step: [], unchecked: []}
    for turn in range(pairs):
        for work in list(times)[:: (-1) ** turn]:
            times[work].append(timed(work))
    # The launcher's sentinel does less than the rank's own, which is counted twice for it.
    background = 2 * (background_seconds() - used) / (time.perf_counter() - start)
    whole = statistics.median(times[step])
    shares = [first / second - 1 for first, second in zip(*times.values(), strict=True)]
    error = 1.25 * statistics.stdev(shares) / pairs**0.5  # of a median
    found = f"{statistics.median(shares):.1%} ± {error:.1%}" if transport.name == "gloo" else ""
    added = exchanges * header / whole + background
    return [f"{whole * 1e3:.0f}", str(exchanges), f"{header * 1e6:.0f}", f"{added:.2%}", found]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=["llama-5m", "llama-68m", "gpt2-82m"])
parser.add_argument("--seconds", type=float, default=30, help="of timed steps on Gloo, a workload")
options = parser.parse_args()

rows = []
for name, wanted, share in ("shared memory", "auto", 0.15), ("Gloo", "gloo", 1):
    with RankPool(2, TUNED_ALLOCATOR | {"MESHWRIGHT_TRANSPORT": wanted}) as pool:
        for workload in options.workloads:
            rows.append([workload, name, *pool.run(measure, workload, options.seconds * share)[0]])
columns = "ms a step", "exchanges", "µs a header", "added up", "measured"
print(table(["workload", "transport", *columns], rows))
