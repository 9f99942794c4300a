"""Automatic parallel training of PyTorch models."""

from meshwright.comm.job import device, init, rank, world_size
from meshwright.comm.pool import spawn
from meshwright.data.loader import DistLoader
from meshwright.errors import (
    ArgumentError,
    BatchError,
    CaptureError,
    CommunicationError,
    EagerWarning,
    LayoutError,
    LoaderError,
    MeshwrightError,
    ModeError,
    ModelError,
    OperatorError,
    RankError,
    StrategyError,
)
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import Partial, Placement, Replicate, Shard
from meshwright.planner.cluster import Cluster
from meshwright.planner.plan import Plan
from meshwright.planner.strategy import Strategy
from meshwright.runtime.dist_model import DistModel
from meshwright.runtime.to_static import to_static
from meshwright.tensor.api import reshard, shard_tensor, unshard_dtensor
from meshwright.tensor.dist_tensor import DistTensor

__all__ = [
    "ArgumentError",
    "BatchError",
    "CaptureError",
    "Cluster",
    "CommunicationError",
    "DistLoader",
    "DistModel",
    "DistTensor",
    "EagerWarning",
    "LayoutError",
    "LoaderError",
    "MeshwrightError",
    "ModeError",
    "ModelError",
    "OperatorError",
    "Partial",
    "Placement",
    "Plan",
    "ProcessMesh",
    "RankError",
    "Replicate",
    "Shard",
    "Strategy",
    "StrategyError",
    "device",
    "init",
    "rank",
    "reshard",
    "shard_tensor",
    "spawn",
    "to_static",
    "unshard_dtensor",
    "world_size",
]
