"""Lists the tensors that publishers offer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _core, _runtime
from ._futures import Future
from ._globs import GlobSet
from ._quantising import Quantising
from ._sync import PublisherHandle, as_sources
from ._weights import EXTRA_STATE
from ._wrappers import SPARE

NOT_WEIGHTS = [f"*{SPARE}*", EXTRA_STATE, f"*.{EXTRA_STATE}"]
"""Globs of what a publisher offers only so that a module like its own can load it."""
_NOT_WEIGHT = GlobSet(NOT_WEIGHTS)


class OfferedTensor(NamedTuple):
    """Describes a whole tensor, of which some publisher has at least a part.

    Attributes:
        name: Its name at the sources.
        dtype: PyTorch's name for its dtype, such as `"bfloat16"`.
        shape: The shape of the whole tensor.

    Threads:
        It is immutable, so any thread may use it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]


def is_weight(name: str) -> bool:
    return name not in _NOT_WEIGHT


def list_everything(
    sources: Iterable[PublisherHandle], timeout: float | None = None
) -> list[OfferedTensor]:
    """As `list_offered`, with the names that fit `NOT_WEIGHTS` too."""
    pending = _core.list_offered(_runtime.current().native, as_sources(sources), timeout, True)
    rows = Future[Any](pending, cancels=True).get()
    return [OfferedTensor(name, dtype, tuple(shape)) for name, dtype, shape in rows]


def list_offered(
    sources: Iterable[PublisherHandle],
    timeout: float | None = None,
    *,
    quantize: Mapping[str, str] | None = None,
) -> list[OfferedTensor]:
    """Lists the tensors that `stream` would yield, in the same order.

    It needs no published version, and moves no tensor data. A value that travels as a pickle, such
    as a sparse tensor, is listed as its bytes, although a stream yields the value itself.

    Args:
        sources: The handles of the trainer's publishers.
        timeout: Seconds to allow. The default is the `timeout` setting.
        quantize: A dict from globs to formats, as for `stream`. Each matrix that matches is listed
            as its codes and its scales.

    Returns:
        The name, dtype and shape of each tensor.

    Raises:
        ArgumentError: There is no source, or a format is unknown.
        StaleHandleError: A publisher has closed.
        PeerLostError: A publisher has died or cannot be reached.
        DeadlineError: The timeout has expired.

    Threads:
        Any thread may call it. It blocks until the sources have answered.
    """
    weights = [one for one in list_everything(sources, timeout) if is_weight(one.name)]
    stored = Quantising(quantize, None).of_offered([(a, b, list(c)) for a, b, c in weights])
    return [OfferedTensor(name, dtype, tuple(shape)) for name, dtype, shape in stored]
