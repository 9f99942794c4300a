"""Automatic parallel training of PyTorch models."""

from meshwright.checkpoint.exporting import export
from meshwright.checkpoint.loading import has_checkpoint, load
from meshwright.checkpoint.pretrained import load_pretrained
from meshwright.checkpoint.saving import save
from meshwright.comm.job import device, init, rank, world_size
from meshwright.comm.pool import spawn
from meshwright.comm.signals import catch_signals
from meshwright.data.loader import DistLoader
from meshwright.data.own_share import shard_dataloader
from meshwright.errors import (
    ArgumentError,
    BatchError,
    CaptureError,
    CheckpointError,
    CheckpointWarning,
    ClusterError,
    CommunicationError,
    EagerWarning,
    LayoutError,
    LoaderError,
    MemoryLimitError,
    MeshwrightError,
    MismatchError,
    MissingFileError,
    ModeError,
    ModelError,
    OperatorError,
    PlanError,
    RankError,
    StorageError,
    StrategyError,
)
from meshwright.layout.mesh import ProcessMesh
from meshwright.layout.placements import DistAttr, Partial, Placement, Replicate, Shard
from meshwright.parallel.collectives import all_reduce, gather, global_mean
from meshwright.parallel.data_parallel import DataParallel
from meshwright.parallel.sharded import sharded_data_parallel
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.plan import Plan
from meshwright.planner.strategy import Strategy
from meshwright.report.layout_view import show_layout
from meshwright.runtime.analysis import comm_analyse
from meshwright.runtime.dist_model import DistModel
from meshwright.runtime.forecast import plan
from meshwright.runtime.to_static import to_static
from meshwright.tensor.creation import dtensor_from_fn, dtensor_from_local, shard_tensor
from meshwright.tensor.custom import local_map, register_rule
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.interop import from_torch_dtensor, to_torch_dtensor
from meshwright.tensor.modules import shard_layer
from meshwright.tensor.resharding import reshard, unshard_dtensor

__all__ = [
    "ArgumentError",
    "BatchError",
    "CaptureError",
    "CheckpointError",
    "CheckpointWarning",
    "Cluster",
    "ClusterError",
    "CommunicationError",
    "DataParallel",
    "DistAttr",
    "DistLoader",
    "DistModel",
    "DistTensor",
    "EagerWarning",
    "LayoutError",
    "LoaderError",
    "MemoryLimitError",
    "MeshwrightError",
    "MismatchError",
    "MissingFileError",
    "ModeError",
    "ModelError",
    "OperatorError",
    "Partial",
    "Placement",
    "Plan",
    "PlanError",
    "ProcessMesh",
    "RankError",
    "Replicate",
    "Shard",
    "StorageError",
    "Strategy",
    "StrategyError",
    "all_reduce",
    "catch_signals",
    "comm_analyse",
    "device",
    "dtensor_from_fn",
    "dtensor_from_local",
    "export",
    "from_torch_dtensor",
    "gather",
    "global_mean",
    "has_checkpoint",
    "init",
    "load",
    "load_pretrained",
    "local_map",
    "plan",
    "rank",
    "register_rule",
    "reshard",
    "save",
    "shard_dataloader",
    "shard_layer",
    "shard_tensor",
    "sharded_data_parallel",
    "show_layout",
    "spawn",
    "to_static",
    "to_torch_dtensor",
    "unshard_dtensor",
    "world_size",
]
