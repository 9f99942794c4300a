"""PaddlePaddle's cluster JSON: every machine, device and link, in GB, GFLOP/s, GB/s and ms."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from meshwright.planner.documents import Document
from meshwright.planner.machine.cluster_file import Number
from meshwright.planner.machine.hardware import PRESETS, Device, Link

_UNLISTED_BANDWIDTH = 24  # what PaddlePaddle assumes between devices that no link joins
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]


@functools.lru_cache(maxsize=256)
def _misspelling(keys: tuple[str, ...], fields: tuple[str, ...]) -> str | None:
    absent = [field for field in fields if field not in keys]
    for key in keys:
        if key not in fields and (close := difflib.get_close_matches(key.lower(), absent, 1, 0.8)):
            return f"the field {close[0]!r} in place of {key!r}"
    return None


class _Table(BaseModel, defer_build=True):
    """These files carry fields that nothing reads, so only a near miss of a name is an error."""

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, table: Any) -> Any:
        keys = tuple(map(str, table)) if isinstance(table, dict) else ()
        if expected := _misspelling(keys, tuple(cls.model_fields)):
            raise ValueError(expected)
        return table


class _Device(_Table):
    global_id: int
    type: Literal["GPU", "XPU", "DCU", "CPU", "NIC", "UNKNOWN"]
    model: str | None = None
    memory: _Amount = 0
    dp_gflops: _Amount = 0
    sp_gflops: _Amount = 0
    hp_gflops: _Amount = 0


class _Link(_Table):
    source_global_id: int
    target_global_id: int
    type: Literal["LOC", "SYS", "PHB", "PIX", "PIB", "NVL", "NVB", "NET", "UNKNOWN"] = "UNKNOWN"
    bandwidth: _Amount = 0
    latency: _Amount = 0


class _Machine(_Table):
    devices: list[_Device]
    links: list[_Link] = Field(default_factory=list)


class _File(_Table):
    machines: list[_Machine]


def read(document: Document) -> tuple[int, int, Device, Link, Link]:
    """The fields of a `Cluster`. Ranks wait for each other, so the weakest parts stand for all."""
    machines = document.read(_File).machines
    homes: dict[int, int] = {}
    accelerators: dict[int, Device] = {}
    for number, machine in enumerate(machines):
        for at, device in enumerate(machine.devices):
            field = f"machines[{number}].devices[{at}]"
            if device.global_id in homes:
                document.refuse(f"{field}.global_id is {device.global_id}, as an earlier one is")
            homes[device.global_id] = number
            if device.type in ("GPU", "XPU", "DCU"):
                for name in "memory", "sp_gflops":
                    if not getattr(device, name):
                        document.refuse(
                            f"{field}.{name} is missing or 0", "Give a positive number."
                        )
                accelerators[device.global_id] = _device(device)
    counts = [sum(d.global_id in accelerators for d in machine.devices) for machine in machines]
    if not accelerators:
        document.refuse("machines has no device of the type GPU, XPU or DCU")
    for number, count in enumerate(counts):
        if count != counts[0]:
            document.refuse(
                f"machines[{number}].devices has {count} accelerators, and machines[0] {counts[0]}",
                "Expected the same number in each machine.",
            )
    inside: list[_Link] = []
    across: list[_Link] = []
    other: list[_Link] = []
    for number, machine in enumerate(machines):
        for at, link in enumerate(machine.links):
            ends = link.source_global_id, link.target_global_id
            for name, end in zip(("source", "target"), ends, strict=True):
                if end not in homes:
                    field = f"machines[{number}].links[{at}].{name}_global_id"
                    document.refuse(f"{field} is {end}", "Expected the global_id of a device.")
            direct = ends[0] in accelerators and ends[1] in accelerators and ends[0] != ends[1]
            if link.bandwidth and homes[ends[0]] != homes[ends[1]]:
                (across if direct else other).append(link)
            elif link.bandwidth and direct:
                inside.append(link)
    devices = list(accelerators.values())
    weakest: dict[str, Any] = {
        name: min(getattr(device, name) for device in devices)
        for name in ("memory_bytes", "flops", "half_flops", "memory_bandwidth")
    }
    common = dataclasses.replace(min(devices, key=lambda device: device.half_flops), **weakest)
    # All the traffic of a machine goes through one such link, where ours is one rank's share.
    between = _link(across or other, counts[0], PRESETS["a100-80gb"].between)
    return len(devices), counts[0], common, _link(inside, 1, PRESETS["a100-80gb"].within), between


def _device(given: _Device) -> Device:
    """What the format lacks comes from the preset of that model, or else from the nearest one."""
    words = re.split("[^a-z0-9]+", (given.model or "").lower())
    devices = [preset.device for preset in PRESETS.values()]
    named = [device for device in devices if device.name.partition("-")[0] in words]
    flops, memory = given.sp_gflops * 1e9, given.memory * 2**30
    like = min(
        named or devices,
        key=lambda d: (abs(math.log(d.flops / flops)), abs(d.memory_bytes - memory)),
    )
    scale = 1 if named else flops / like.flops
    return dataclasses.replace(
        like,
        name=given.model or given.type,
        memory_bytes=round(memory),
        flops=flops,
        half_flops=given.hp_gflops * 1e9 or like.half_flops * scale,
        memory_bandwidth=like.memory_bandwidth * scale,
    )


def _link(links: list[_Link], sharers: int, usual: Link) -> Link:
    bandwidth = min((link.bandwidth for link in links), default=_UNLISTED_BANDWIDTH)
    latency = max((link.latency for link in links), default=0) / 1e3
    return Link(bandwidth * 1e9 / sharers, latency or usual.latency, usual.efficiency)
