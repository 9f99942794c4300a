"""Described machines, so that no test of the planner depends on a timing."""

import meshwright as mw
from meshwright.planner.machine.hardware import Device, Link


def host(ranks, bandwidth=5e9, shares_memory=True, memory_bytes=8 << 30):
    """Ranks on the cores of one ordinary processor."""
    device = Device("cpu", memory_bytes, 2e11, 4e11, 3e10, 1, 1, 1, 2e-6, 0, asynchronous=False)
    link = Link(bandwidth, 2e-5, efficiency=1)
    return mw.Cluster(ranks, ranks, device, link, link, shares_memory)
