"""What an actor knows of its place in a mesh."""

from contextvars import ContextVar
from dataclasses import dataclass

from ._errors import Error
from ._meshes import ActorMesh, ProcMesh


@dataclass(frozen=True)
class Context:
    """An actor's place in its mesh. `context` returns one.

    Attributes:
        rank: The actor's rank among its peers, in row-major order.
        coordinates: Its index in each dimension, such as `{"dp": 1, "tp": 0}`.
        peers: All the actors that were spawned with it, itself included.
        procs: The whole process mesh.
        generation: How many times its process has been restarted.
        gpu: The index of its process's GPU, or `None` if it has none.

    Threads:
        Any thread may use it.
    """

    rank: int
    coordinates: dict[str, int]
    peers: ActorMesh
    procs: ProcMesh
    generation: int
    gpu: int | None


own_context = ContextVar[Context]("shardwire.context")
process_contexts: list[Context] = []


def context() -> Context:
    """Tells the calling actor its place in the mesh.

    Returns:
        The actor's context.

    Raises:
        Error: The caller is not an actor.

    Threads:
        Call it in an actor's constructor or endpoints. It also works on any other thread of a
        process that has exactly one Python actor.
    """
    if found := own_context.get(process_contexts[0] if len(process_contexts) == 1 else None):
        return found
    raise Error("no actor is running here; call this in an actor's constructor or endpoints")


def current_rank() -> int:
    """Tells the calling actor its rank. It is short for `context().rank`.

    Returns:
        The rank, in row-major order.

    Raises:
        Error: The caller is not an actor.

    Threads:
        It works wherever `context` does.
    """
    return context().rank
