"""What can go wrong. Native code makes these too, so none has an `__init__`."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _core


class Error(Exception):
    """The base class of Shardwire's errors.

    It is raised itself where no subclass applies: for a fault of the operating system or a device,
    a back end that is not available, or a message from a peer that cannot be read.

    Attributes:
        peer: The other process, if one was involved.
        tensor: The tensor's name, if one was involved.
        rank: For a call to an endpoint, the rank that failed.
        results: For a call to several ranks, each rank's result, with `None` where it failed.
        errors: For a call to several ranks, each failure by its index in `results`.

    Threads:
        Errors are ordinary exceptions, and may be passed between threads.
    """

    peer: str | None = None
    tensor: str | None = None
    rank: int | None = None
    results: Sequence[Any] = ()
    errors: Mapping[int, "Error"] = {}


class ArgumentError(Error, ValueError):
    """An argument, a file or a setting is invalid. It is also a `ValueError`."""


class StaleHandleError(Error):
    """The handle's buffer or publisher has been dropped or closed, or its owner has restarted."""


class VersionGoneError(Error):
    """The sources no longer offer that version, or a store's key already has a later one."""


class PeerLostError(Error):
    """The other process has died or cannot be reached."""


class DeadlineError(Error, TimeoutError):
    """A timeout has expired, or a rank is frozen. It is also a `TimeoutError`."""


class CancelledError(Error):
    """The operation was cancelled, its object was closed, or the runtime has ended.

    It is not related to `asyncio.CancelledError`.
    """


class AccessError(Error):
    """The buffer does not allow this access, such as a write to a read-only buffer."""


class AuthError(Error):
    """The two processes have different tokens. Give both the same `SHARDWIRE_TOKEN`."""


class PlanError(Error):
    """The sources cannot fill the destinations, or a sharding plan is invalid.

    For example, a name is missing, two shapes differ, or no shard covers part of a tensor.
    """


class MismatchError(Error):
    """Tensors that should be equal differ, such as replicas, or weights and their source.

    Attributes:
        tensors: The names of the tensors that differ.
    """

    tensors: Sequence[str] = ()


class NotFoundError(Error, LookupError):
    """No key or actor has that name. It is also a `LookupError`."""


class LimitError(Error):
    """A resource has run out, such as memory, file descriptors or a store's capacity."""


class InDoubtError(Error):
    """This rank voted for a new plan in `Tables.reshard`, and does not know the outcome.

    It keeps the shards of both plans until you call `Tables.settle`.
    """


class ActorError(Error):
    """Your own code raised an exception, in an endpoint, an actor's constructor or a hook.

    Attributes:
        traceback: For an endpoint or a constructor, the traceback as the rank would have printed
            it.
        exception: A copy of the exception that an endpoint raised. It is `None` if that cannot be
            pickled and unpickled, or takes more than 1 MiB.
    """

    traceback = ""
    exception: BaseException | None = None


def plan_error(tensor: str, cause: str) -> PlanError:
    failure = PlanError(f"tensor '{tensor}': {cause}")
    failure.tensor = tensor
    return failure


_core.use_errors(
    {
        "access": AccessError,
        "actor": ActorError,
        "auth": AuthError,
        "cancelled": CancelledError,
        "deadline": DeadlineError,
        "invalid_argument": ArgumentError,
        "limit": LimitError,
        "mismatch": MismatchError,
        "not_found": NotFoundError,
        "peer_lost": PeerLostError,
        "plan": PlanError,
        "stale_handle": StaleHandleError,
        "unknown_outcome": InDoubtError,
        "version_gone": VersionGoneError,
    }
    | dict.fromkeys(["io", "protocol", "unavailable", "unknown"], Error)
)
