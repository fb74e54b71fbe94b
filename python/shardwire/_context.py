"""What an actor knows of its place in a mesh."""

from contextvars import ContextVar
from dataclasses import dataclass

from ._errors import Error
from ._meshes import ActorMesh, ProcMesh


@dataclass(frozen=True)
class Context:
    """Where an actor finds itself."""

    rank: int
    """Among its peers, row-major."""
    coordinates: dict[str, int]
    peers: ActorMesh
    """All the actors that were spawned with it, itself included."""
    procs: ProcMesh
    """The whole process mesh."""
    generation: int
    """How often its process has been started again."""
    gpu: int | None
    """Its process's GPU."""


own_context = ContextVar[Context]("shardwire.context")
process_contexts: list[Context] = []


def context() -> Context:
    """That of the calling actor. In a thread that it started, that of its process's only actor."""
    if found := own_context.get(process_contexts[0] if len(process_contexts) == 1 else None):
        return found
    raise Error("no actor is running here; call this in an actor's constructor or endpoints")


def current_rank() -> int:
    """The calling actor's rank in its mesh, row-major."""
    return context().rank
