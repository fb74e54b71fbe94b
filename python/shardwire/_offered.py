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
    """A whole tensor, of which some publisher has at least a part."""

    name: str
    dtype: str
    """As PyTorch calls it, such as "bfloat16"."""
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
    """The tensors that `stream` would yield, in its order.

    It waits for every source to answer. It needs no published version, and moves no tensor data.
    """
    weights = [one for one in list_everything(sources, timeout) if is_weight(one.name)]
    stored = Quantising(quantize, None).of_offered([(a, b, list(c)) for a, b, c in weights])
    return [OfferedTensor(name, dtype, tuple(shape)) for name, dtype, shape in stored]
