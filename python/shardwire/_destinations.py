"""Where a subscriber's bytes land, and what has to follow them."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import PlanError
from ._unchanged import StorageWatch
from ._weights import (
    Listing,
    LocalShard,
    is_dtensor,
    is_wrapper_subclass,
    local_tensor,
    parts_of,
)

Offered = Sequence[tuple[str, str, list[int]]]
"""The sources' names, dtypes and shapes."""
Layout = Mapping[str, tuple[str, list[int]]]
"""Those of them on which it depends where bytes land."""


class Landing(NamedTuple):
    listing: Listing
    """All that a pull writes to."""
    staged: Mapping[str, Any]
    """The staging tensors among that."""
    ignore: Sequence[str] = ()


def needs_staging(value: Any) -> bool:
    """Whether only PyTorch's `copy_` can fill it."""
    return any(is_wrapper_subclass(local_tensor(part)) for part in parts_of(value))


def _counted_tensors(values: Iterable[Any]) -> list[Any]:
    """Those whose `Tensor._version` a `copy_` to these values would raise."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    plain = torch.Tensor, torch.nn.Parameter
    tensors = []
    for value in values:
        if type(tensor := value.tensor if type(value) is LocalShard else value) in plain:
            tensors.append(tensor)
            continue
        for part in parts_of(value):
            if isinstance(local := local_tensor(part), torch.Tensor):
                tensors += (local, part) if is_dtensor(part) else (local,)
    return tensors


def count_writes_to(values: Iterable[Any]) -> None:
    _raise_versions(_counted_tensors(values))


def _raise_versions(tensors: list[Any]) -> None:
    """Caches and autograd go by `Tensor._version`."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


class Destination:
    """Tensors that take the sources' bytes as they are. Subclasses load some in other ways."""

    depends_on_sources = False
    """Whether `layout` must be asked before a pull."""

    def __init__(self, read: Callable[[], Mapping[str, Any]], origin: Any = None) -> None:
        """The arguments are those of `StorageWatch`."""
        self.gpus: set[int | None] = set()
        self.changes: list[str] = []
        """Globs of the names whose landed bytes `load` may change."""
        self.loads = 0
        """How many versions have been loaded."""
        self._watch = StorageWatch(read, "Subscriber", origin)
        self._counted: tuple[int, list[Any]] = 0, []

    @property
    def reads(self) -> int:
        """While this stays the same, the weights are the same tensors with the same storages."""
        return self._watch.reads

    def may_hold_codes(self, name: str) -> bool:
        """Whether a source's tensor that fits `quantize` is to arrive quantised."""
        return True

    def layout(self, offered: Offered) -> Layout:
        return {}

    def prepare(self, layout: Layout) -> Landing:
        return Landing(self._list(self._watch.last_read), {})

    def _list(self, tensors: Mapping[str, Any]) -> Listing:
        listing = Listing(tensors, are_written=True)
        self.gpus |= listing.torch_gpus
        return listing

    def complaint(self) -> PlanError | None:
        """Why bytes that land would not be the weights."""
        return self._watch.complaint()

    def complaint_at_rest(self) -> PlanError | None:
        """The same, for what can be told only while nothing writes."""
        return None

    def count_writes(self) -> None:
        if self._counted[0] != self.reads:
            self._counted = self.reads, _counted_tensors(self._written_values())
        _raise_versions(self._counted[1])

    def _written_values(self) -> Iterable[Any]:
        return self._watch.last_read.values()

    def load(self, staged: Mapping[str, Any]) -> bool:
        """Follows the last byte of a version. True if it ran any of the application's code."""
        return False

    def remember(self) -> None:
        """The weights are now as the version should leave them."""
        self.loads += 1

    def forget(self) -> None:
        """The application is about to change the weights."""

    def changed_names(self) -> list[str]:
        """Weights that `load` filled, and that have changed since. The core cannot see those."""
        return []
