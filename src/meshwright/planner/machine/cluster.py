"""Devices in nodes, with a fast link within a node and a slow one between nodes."""

from __future__ import annotations

import dataclasses
import numbers
import os
from dataclasses import dataclass
from typing import Any

from meshwright import cache
from meshwright.comm import job
from meshwright.errors import ClusterError
from meshwright.kernels import products
from meshwright.planner.machine import calibration
from meshwright.planner.machine.hardware import MOST_DEVICES, Device, Link, Preset, preset_named


@dataclass(frozen=True)
class Cluster:
    """Rank `r` is on node `r // per_node`. `within` joins the ranks of a node, `between` the nodes.

    With `shares_memory`, ranks read each other's shards where they lie.

    >>> cluster = Cluster.preset("h100-80gb", nodes=4)
    >>> print(cluster)
    32 x h100-80gb, 8 a node
    """

    ranks: int
    per_node: int
    device: Device
    within: Link
    between: Link
    shares_memory: bool = False

    def __post_init__(self) -> None:
        _require_count("the number of devices", self.ranks)
        _require_count("per_node", self.per_node)

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.per_node)

    @property
    def memory_bytes(self) -> int:
        """Of one device. A rank on the CPU has its share of the host's memory."""
        return self.device.memory_bytes

    def __str__(self) -> str:
        nodes = f", {self.per_node} a node" if self.nodes > 1 else ""
        return f"{self.ranks} x {self.device.name}{nodes}"

    @classmethod
    def preset(cls, name: str, nodes: int = 1, per_node: int = 8) -> Cluster:
        """Servers of a common device, such as `"a100-80gb"` or `"h100-80gb"`."""
        _require_count("nodes", nodes)
        _require_count("per_node", per_node)
        return cls(int(nodes * per_node), int(per_node), *preset_named(name))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Cluster:
        """From our own file in JSON, TOML or YAML, or from PaddlePaddle's cluster JSON."""
        # The readers are slow to import, and most jobs read no file.
        from meshwright.planner import documents
        from meshwright.planner.machine import cluster_file, cluster_paddle

        document = documents.Document(path, ClusterError)
        reader = cluster_paddle if "machines" in document.table else cluster_file
        try:
            return cls(*reader.read(document))
        except ClusterError as error:
            problem, _, advice = str(error).partition(".\n")
            document.refuse(problem, advice)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `from_file` reads, in the format that the name's ending gives."""
        from meshwright.planner import documents

        documents.write(path, self.text(documents.suffix_of(path)))

    def text(self, suffix: str = ".yaml") -> str:
        from meshwright.planner.machine import cluster_file

        parts = Preset(self.device, self.within, self.between)
        return cluster_file.text(self.nodes, self.per_node, parts, self.shares_memory, suffix)

    @classmethod
    def measure(cls, *, again: bool = False) -> Cluster:
        """This job's own numbers: measured once, in a few seconds, and then read from disk.

        All ranks call it, and all get rank 0's result.
        """
        own = job.current()
        products.tune_typical()
        per_node = calibration.ranks_per_node(own)
        name = f"cluster-{own.size}-{per_node}-{own.transport.name}-{own.device.type}"
        stored = None if again else cls._from_fields(cache.read(name))
        cluster: Cluster | None = own.transport.broadcast(stored, "calibrate")
        if cluster is None:
            parts = calibration.measure(own, per_node)
            measured = cls(own.size, per_node, *parts, own.transport.shares_memory)
            cluster = own.transport.broadcast(measured, "calibrate")
            if own.rank == 0:
                cache.write(name, dataclasses.asdict(measured))
        assert cluster is not None
        return cluster

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Cluster | None:
        try:
            parts: dict[str, Any] = {name: Link(**fields[name]) for name in ("within", "between")}
            parts["device"] = Device(**fields["device"])
            return cls(**fields | parts)
        except (KeyError, TypeError, ValueError):
            return None


def _require_count(name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise ClusterError(f"{name} is {count!r}.\nUse a whole number, 1 or more.")
    if int(count) > MOST_DEVICES:
        raise ClusterError(
            f"{name} is {count:,}, and the planner takes at most {MOST_DEVICES:,} devices.\n"
            "Plan for a part of the cluster."
        )
