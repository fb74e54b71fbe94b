"""What can go wrong. Native code makes these too, so none has an `__init__`."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _core


class Error(Exception):
    """The base of Shardwire's errors."""

    peer: str | None = None
    """The other process, if one was involved."""
    tensor: str | None = None
    """The tensor's name, if one was involved."""
    rank: int | None = None
    """For a call, the rank that failed."""
    results: Sequence[Any] = ()
    """For a call to many ranks, what each answered; None where it failed."""
    errors: Mapping[int, "Error"] = {}
    """For a call to many ranks, each failure by its place in `results`."""


class ArgumentError(Error, ValueError):
    """A bad argument or setting."""


class StaleHandleError(Error):
    """The buffer was dropped, or its owner restarted."""


class VersionGoneError(Error):
    """The sources no longer offer that version."""


class PeerLostError(Error):
    """The peer died or cannot be reached."""


class DeadlineError(Error, TimeoutError):
    """Time ran out."""


class CancelledError(Error):
    """The operation was cancelled, or the runtime ended."""


class AccessError(Error):
    """The buffer does not allow this access."""


class AuthError(Error):
    """The two sides hold different tokens."""


class PlanError(Error):
    """The sources cannot fill the destinations."""


class MismatchError(Error):
    """Tensors that should be equal are not."""

    tensors: Sequence[str] = ()
    """The names of those that differ."""


class NotFoundError(Error, LookupError):
    """Nothing goes by that name."""


class LimitError(Error):
    """Memory ran out, or a volume is full."""


class InDoubtError(Error):
    """This rank voted for a new plan of tables, and does not know the outcome."""


class ActorError(Error):
    """An endpoint, a constructor or a hook raised."""

    traceback = ""
    """As it would have been printed there."""
    exception: BaseException | None = None
    """A copy of what an endpoint raised, if that can be pickled."""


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
