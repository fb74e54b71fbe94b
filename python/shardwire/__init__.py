"""Moves tensors between processes: buffers, weight sync, tables, a store, and meshes of actors."""

from . import _core
from ._actors import Actor, endpoint
from ._buffers import Buffer, Handle
from ._calls import Endpoint
from ._checkpoints import CheckpointSource, open_checkpoint
from ._context import Context, context, current_rank
from ._errors import (
    AccessError,
    ActorError,
    ArgumentError,
    AuthError,
    CancelledError,
    DeadlineError,
    Error,
    InDoubtError,
    LimitError,
    MismatchError,
    NotFoundError,
    PeerLostError,
    PlanError,
    StaleHandleError,
    VersionGoneError,
)
from ._futures import Future
from ._gpus import warm_up_gpu
from ._groups import Group
from ._launch import attach, spawn_procs
from ._meshes import ActorMesh, ProcMesh
from ._metrics import metrics
from ._offered import OfferedTensor, list_offered
from ._runtime import init
from ._scanner import Segment, release_idle_registrations, set_scanner, torch_segments
from ._shardings import Sharding, Table, plan_from_torchrec
from ._sharing import share
from ._store import Store
from ._sync import Publisher, PublisherHandle, Subscriber
from ._tables import Tables, TableShard
from ._tensors import empty
from ._weight_stream import WeightStream, stream
from ._weights import LocalShard

__version__ = _core.version

__all__ = [
    "AccessError",
    "Actor",
    "ActorError",
    "ActorMesh",
    "ArgumentError",
    "AuthError",
    "Buffer",
    "CancelledError",
    "CheckpointSource",
    "Context",
    "DeadlineError",
    "Endpoint",
    "Error",
    "Future",
    "Group",
    "Handle",
    "InDoubtError",
    "LimitError",
    "LocalShard",
    "MismatchError",
    "NotFoundError",
    "OfferedTensor",
    "PeerLostError",
    "PlanError",
    "ProcMesh",
    "Publisher",
    "PublisherHandle",
    "Segment",
    "Sharding",
    "StaleHandleError",
    "Store",
    "Subscriber",
    "Table",
    "TableShard",
    "Tables",
    "VersionGoneError",
    "WeightStream",
    "attach",
    "context",
    "current_rank",
    "empty",
    "endpoint",
    "init",
    "list_offered",
    "metrics",
    "open_checkpoint",
    "plan_from_torchrec",
    "release_idle_registrations",
    "set_scanner",
    "share",
    "spawn_procs",
    "stream",
    "torch_segments",
    "warm_up_gpu",
]
