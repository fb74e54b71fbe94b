"""Lists the tensors that publishers offer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from . import _core, _runtime
from ._futures import Future
from ._sync import PublisherHandle, as_sources


class OfferedTensor(NamedTuple):
    """A whole tensor, of which some publisher has at least a part."""

    name: str
    dtype: str
    """As PyTorch calls it, such as "bfloat16"."""
    shape: tuple[int, ...]


def list_offered(
    sources: Iterable[PublisherHandle], timeout: float | None = None
) -> list[OfferedTensor]:
    """Waits for every source to answer. It needs no published version, and moves no tensor data."""
    pending = _core.list_offered(_runtime.current().native, as_sources(sources), timeout)
    rows = Future[Any](pending, cancels=True).get()
    return [OfferedTensor(name, dtype, tuple(shape)) for name, dtype, shape in rows]
