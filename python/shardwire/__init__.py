"""Moves tensors between processes: buffers, weight sync, tables, a store, and meshes of actors.

The package is usually imported as `sw`. It does not link PyTorch, and `import shardwire` does not
import it. Install PyTorch and NumPy yourself if you use them.

### Starting the runtime

Each process has one runtime, which owns Shardwire's threads and connections. It starts on first
use. To change its settings from Python, call `init` before anything else.

The runtime listens on loopback, unless a launcher such as Slurm or torchrun shows that the job has
several hosts. Then it listens where those hosts can reach it. If the first use is `spawn_procs` on
other hosts, it listens on every address, so that those ranks can use its handles.

Processes prove to each other that they know a secret token. By default, one user's processes share
it through a private file in the home folder.

### What counts as a tensor

A tensor is any object that supports DLPack or the buffer protocol, such as a PyTorch tensor or a
NumPy array. It may have any strides, and Shardwire uses its memory without copying it. That
includes bf16 and fp8 tensors, parameters that require grad, and empty and 0-d tensors. Memory that
is read-only, or that overlaps itself as after `expand`, cannot be a destination.

A read into a PyTorch tensor increments its `_version`, as `copy_` does. A peer's write into a
`Buffer` does not, because the owner takes no part in it.

### How long memory stays in use

Shardwire keeps a tensor's memory alive while a peer or an operation may touch it. A `Buffer` keeps
it until `drop` or garbage collection, a zero-copy version until `retract`, and a transfer or a pull
until it ends. If `resize_`, `share_memory_` or a similar call would free the memory in that time,
the result depends on the tensor:

- A PyTorch tensor on the host moves to new memory. Peers go on using the old memory, which is freed
  when that use ends. A pull into such a tensor raises `PlanError`.
- For a tensor on a GPU, or one that `share_memory_` has moved before, PyTorch refuses and says that
  the storage is not resizable.
- NumPy refuses, even with `refcheck=False`.

### GPUs

An operation on PyTorch's CUDA tensors starts after the work that is queued on the current stream.
For other libraries' tensors it waits for the default stream.

Memory is registered with the network card before RDMA can reach it, which pins it. Tensors in one
of the driver's allocations share a registration. Memory that `torch.cuda.empty_cache()` frees is
unpinned within a second, or at once by `release_idle_registrations`.

### Arguments and errors

Times are in seconds and sizes in bytes. A `timeout` of `None` means the `timeout` setting, unless
the call says otherwise. A glob is a shell-style pattern for tensor names, such as `"*.bias"`, in
which `*` also matches dots.

Shardwire's errors derive from `Error`. An argument of the wrong type raises `TypeError`, and one
with a bad value raises `ArgumentError`, which is a `ValueError`. Any call that needs another
process can also raise `PeerLostError`, `DeadlineError`, `AuthError` or `CancelledError`, whether or
not its own entry lists them.

### Threads

Shardwire's own threads never take the GIL, so a process serves its buffers and published weights
while its Python threads are busy. Calls that wait for other processes release the GIL.

### Inside other programs

Shardwire needs none of its own launchers or actors. Pass handles by your program's own means, such
as `dist.all_gather_object` under torchrun, or Ray's remote calls. Across hosts, give every process
the same `SHARDWIRE_TOKEN`, unless the hosts share a home folder. Set `SHARDWIRE_LISTEN` too, unless
the job's launcher is one from which Shardwire learns of the other hosts: see the page "Launchers".

### Forks

A forked child, such as a DataLoader's worker, gets an `Error` when it uses its parent's buffers,
publishers, subscribers, meshes or futures. It can start a runtime of its own and use handles.

The child can read tensors from `empty` and `share`, and its writes to them are private. Until it
writes to a page, it also sees the parent's later writes to that page.

### Exit

The runtime ends when the interpreter exits. Operations that are still pending then fail.
"""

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
from ._publisher import Publisher
from ._runtime import init
from ._scanner import Segment, release_idle_registrations, set_scanner, torch_segments
from ._shardings import Sharding, Table, plan_from_torchrec
from ._sharing import share
from ._store import Store
from ._subscriber import Subscriber
from ._sync import PublisherHandle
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
