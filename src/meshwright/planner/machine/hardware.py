"""The few constants that describe a device and a link, and those of the common GPUs."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.errors import ClusterError

MOST_DEVICES = 1 << 17


@dataclass(frozen=True)
class Device:
    """Units are seconds and bytes. The defaults are those of a GPU driven by eager PyTorch.

    memory_bytes: what one rank may fill.
    flops, half_flops: the peak rates of a dense matrix product in 32 and in 16 bits.
    memory_bandwidth: the peak rate of reading plus writing.
    product_efficiency, memory_efficiency: the shares of those peaks that large operators reach.
    units: the multiprocessors that share the tiles of a product. A small one leaves some idle.
    call_seconds: the host's time to issue one operator.
    product_call_seconds: what a product adds to that on an asynchronous device.
    kernel_seconds: the device's time for an operator on tiny tensors.
    asynchronous: whether the host runs ahead of the device, and traffic beside arithmetic.
    """

    name: str
    memory_bytes: int
    flops: float
    half_flops: float
    memory_bandwidth: float
    product_efficiency: float = 0.8
    memory_efficiency: float = 0.9
    units: int = 100
    call_seconds: float = 1e-5
    kernel_seconds: float = 3e-6
    asynchronous: bool = True
    product_call_seconds: float = 9.5e-5

    def peak_flops(self, itemsize: int) -> float:
        return self.half_flops if itemsize <= 2 else self.flops * 4 / itemsize


@dataclass(frozen=True)
class Link:
    """bandwidth: the bytes a second that one rank can receive while all ranks receive.
    latency: of one hop. A collective among n ranks takes log2(n) hops.
    efficiency: the share of `bandwidth` that a large collective reaches.
    """

    bandwidth: float
    latency: float = 5e-6
    efficiency: float = 0.6

    def seconds(self, size_bytes: float) -> float:
        return size_bytes / (self.bandwidth * self.efficiency)


class Preset(NamedTuple):
    device: Device
    within: Link
    between: Link


def _sheet(
    name: str,
    gibibytes: float,
    teraflops: tuple[float, float],
    memory_gigabytes: float,
    units: int,
    link_gigabytes: float,
    network_gigabits: float,
    network_efficiency: float = Link.efficiency,
) -> tuple[str, Preset]:
    single, half = (rate * 1e12 for rate in teraflops)
    device = Device(name, int(gibibytes * 2**30), single, half, memory_gigabytes * 1e9, units=units)
    network = Link(network_gigabits * 1e9 / 8, 1e-5, network_efficiency)
    return name, Preset(device, Link(link_gigabytes * 1e9), network)


# From the makers' data sheets: dense rates, and links in one direction. Then comes one device's
# share of the network in a usual server and, where it has been fitted, that network's efficiency.
PRESETS = dict(
    [
        _sheet("v100-16gb", 16, (15.7, 125), 900, 80, 150, 12.5),
        _sheet("v100-32gb", 32, (15.7, 125), 900, 80, 150, 12.5),
        _sheet("a100-40gb", 40, (19.5, 312), 1555, 108, 300, 50, 0.4),
        _sheet("a100-80gb", 80, (19.5, 312), 2039, 108, 300, 100, 0.4),
        _sheet("h100-80gb", 80, (67, 989), 3350, 132, 450, 400),
        _sheet("h200-141gb", 140, (67, 989), 4800, 132, 450, 400),
        _sheet("b200-180gb", 179, (75, 2250), 7700, 148, 900, 400),
        _sheet("mi300x-192gb", 192, (163, 1307), 5300, 304, 448, 400),
        _sheet("t4-16gb", 15, (8.1, 65), 320, 40, 16, 12.5),
        _sheet("a10-24gb", 22.5, (31.2, 125), 600, 72, 32, 12.5),
        _sheet("l4-24gb", 22.5, (30.3, 121), 300, 58, 32, 12.5),
        _sheet("l40s-48gb", 45, (91.6, 362), 864, 142, 32, 50),
        _sheet("rtx4090-24gb", 24, (82.6, 165), 1008, 128, 32, 12.5),
    ]
)


def preset_named(name: str) -> Preset:
    key = str(name).strip().lower()
    if key not in PRESETS:
        close = difflib.get_close_matches(key[:40], PRESETS, 1, cutoff=0.4)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise ClusterError(
            f"There is no preset {name!r}.\n{hint}The presets are {', '.join(PRESETS)}."
        )
    return PRESETS[key]
