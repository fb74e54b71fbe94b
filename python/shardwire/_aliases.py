"""Pickling tensors and arrays that share memory, so that they share it again when unpickled."""

import collections
import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from ._tensors import is_torch

# Views travel as the one range of memory that holds them all, if that is at most twice their size
# and this many bytes more.
_ALLOWANCE = 4096
# Of a range within its storage. No element is larger.
_ALIGNMENT = 16


class _Place(NamedTuple):
    """Where a view's elements are. Offsets and strides are in bytes."""

    storage: Hashable
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @property
    def start(self) -> int:
        return self.offset + sum(min(reach, 0) for reach in self._reaches())

    @property
    def stop(self) -> int:
        last = self.offset + sum(max(reach, 0) for reach in self._reaches())
        return last + int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def _reaches(self) -> Iterator[int]:
        return ((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


def is_plain_array(value: object) -> bool:
    array: Any = value
    return (
        type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        and array.dtype.kind in "biufc"
    )


def _owner_of(array: Any) -> Any:
    """The outermost contiguous array that this is a view of, or else itself."""
    owner = array
    while isinstance(array := array.base, sys.modules["numpy"].ndarray):
        if array.flags.forc and not array.dtype.hasobject:
            owner = array
    return owner


def _storage_of(view: Any) -> Hashable:
    if is_torch(view):
        return view.device, view.untyped_storage().data_ptr()
    return id(_owner_of(view))


def _place_of(view: Any) -> _Place:
    if is_torch(view):
        size = view.element_size()
        offset, strides = view.storage_offset() * size, [one * size for one in view.stride()]
    else:
        offset, strides = view.ctypes.data - _owner_of(view).ctypes.data, view.strides
    return _Place(_storage_of(view), offset, tuple(view.shape), tuple(strides), view.dtype)


def _bytes_under(view: Any, start: int, stop: int) -> Any:
    if is_torch(view):
        flat = view.new_empty(0, dtype=sys.modules["torch"].uint8)
        return flat.set_(view.untyped_storage(), start, (stop - start,), (1,))
    owner = _owner_of(view).view(sys.modules["numpy"].ndarray)
    return owner.reshape(-1, order="A").view("uint8")[start:stop]


def _is_compact(places: list[_Place]) -> bool:
    span = max(one.stop for one in places) - min(one.start for one in places)
    return span <= 2 * sum(one.nbytes for one in places) + _ALLOWANCE


def _overlapping_runs(places: list[_Place]) -> list[list[_Place]]:
    runs: list[list[_Place]] = []
    end = -1
    for one in sorted(places, key=lambda place: place.start):
        if one.start >= end:
            runs.append([])
        runs[-1].append(one)
        end = max(end, one.stop)
    return runs


def _compact_groups(places: list[_Place]) -> Iterator[list[_Place]]:
    """Views that are far apart, or that skip most of their range, are in no group."""
    for group in [places] if _is_compact(places) else _overlapping_runs(places):
        if _is_compact(group):
            yield group
        else:
            dense = [one for one in group if _is_compact([one])]
            yield from filter(_is_compact, _overlapping_runs(dense))


def as_kind(tensor: Any, requires_grad: bool, is_parameter: bool) -> Any:
    if is_parameter:
        return sys.modules["torch"].nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_tensor_view(base: Any, layout: Any, requires_grad: bool, is_parameter: bool) -> Any:
    if layout is None:
        return as_kind(base.detach(), requires_grad, is_parameter)
    shape, dtype, offset, strides = layout
    steps = [one // dtype.itemsize for one in strides]
    first = (base.storage_offset() + offset) // dtype.itemsize
    view = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, steps)
    return as_kind(view, requires_grad, is_parameter)


def _rebuild_array_view(base: Any, layout: Any, is_writable: bool) -> Any:
    if layout is None:
        view = base.view()
    else:
        shape, dtype, offset, strides = layout
        view = type(base)(shape, dtype, base, offset, strides)
    view.flags.writeable = is_writable and base.flags.writeable
    return view


class Aliases:
    """Chooses one base to send for each group of views that share memory."""

    def __init__(self, views: Iterable[Any]) -> None:
        # A base with no start has the very shape of its views, and not their range of bytes.
        self._bases: dict[_Place, tuple[Any, int | None]] = {}
        by_storage = collections.defaultdict(list)
        for view in views:
            if 0 not in view.shape:
                by_storage[_storage_of(view)].append(view)
        for sharing in by_storage.values():
            if len(sharing) > 1:
                self._choose_bases(sharing)
        self._base_ids = {id(base) for base, _ in self._bases.values()}

    def _choose_bases(self, sharing: list[Any]) -> None:
        by_place = collections.defaultdict(list)
        for view in sharing:
            by_place[_place_of(view)].append(view)
        for place, equal in by_place.items():
            if len(equal) > 1 and is_torch(equal[0]):
                self._bases[place] = equal[0].detach(), None
            elif len(equal) > 1:
                self._bases[place] = max(equal, key=lambda one: one.flags.writeable).view(), None
        for group in _compact_groups(list(by_place)):
            if len(group) > 1:
                start = min(one.start for one in group) // _ALIGNMENT * _ALIGNMENT
                last = max(group, key=lambda place: place.stop)
                base = _bytes_under(by_place[last][0], start, last.stop)
                self._bases.update(dict.fromkeys(group, (base, start)))

    def __bool__(self) -> bool:
        return bool(self._bases)

    def reduce(self, view: Any) -> tuple[Any, ...] | None:
        """As `__reduce__` does, or None for one that travels by itself."""
        if id(view) in self._base_ids or (place := _place_of(view)) not in self._bases:
            return None
        base, start = self._bases[place]
        layout = None
        if start is not None:
            layout = place.shape, place.dtype, place.offset - start, place.strides
        if not is_torch(view):
            return _rebuild_array_view, (base, layout, view.flags.writeable)
        is_parameter = type(view) is sys.modules["torch"].nn.Parameter
        return _rebuild_tensor_view, (base, layout, view.requires_grad, is_parameter)
