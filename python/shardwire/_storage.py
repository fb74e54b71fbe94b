"""Keeping other libraries from freeing a tensor's memory in place while Shardwire uses it."""

import ctypes
import functools
import itertools
import operator
import struct
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _core
from ._tensors import is_torch

# `storage_fields` of storage_holds.cpp: data, deleter, context, device, bytes, and two flags.
_FIELDS = struct.Struct("PPPQq??")


@functools.cache
def fields_offset() -> int | None:
    """Where those fields lie in this PyTorch's `c10::StorageImpl`, as two known storages show."""
    import torch

    size = 1234
    usual = torch.UntypedStorage(size, device="cpu")
    fixed = torch.frombuffer(bytearray(size), dtype=torch.uint8).untyped_storage()

    def fields(storage: Any, offset: int) -> tuple[Any, ...]:
        return _FIELDS.unpack(ctypes.string_at(storage._cdata + offset, _FIELDS.size))

    for offset in (16, 24):  # After the reference counts, which once took two words.
        data, _, context, _, *rest = fields(usual, offset)
        if (
            data == context == usual.data_ptr()
            and rest == [size, False, True]
            and fields(fixed, offset)[4:] == (size, False, False)
        ):
            return offset
    warnings.warn(
        f"Shardwire does not know the storages of PyTorch {torch.__version__}, and cannot stop it "
        "from freeing memory under a buffer or a transfer; upgrade Shardwire",
        stacklevel=1,
    )
    return None


def storage_places() -> list[int]:
    """Where a `c10::StorageImpl` has the address and the size of its memory. Empty if unknown."""
    offset = fields_offset()
    return [] if offset is None else [offset, offset + struct.calcsize("PPPQ")]


def _numpy_owner(value: Any) -> Any:
    """The array that `resize` would reallocate, if there is one."""
    array_type = getattr(sys.modules.get("numpy"), "ndarray", ())
    while True:
        if isinstance(value, memoryview):
            value = value.obj
        elif not isinstance(value, array_type):
            return None
        elif value.base is None:
            return value
        else:
            value = value.base


class Storages:
    """What has the memory of some tensors. Finding that out once serves many holds."""

    def __init__(self, storages: list[Any], are_fixed: list[bool] | None = None) -> None:
        self.all = storages
        # A GPU's is shared.
        self.are_fixed = [one.is_shared() for one in storages] if are_fixed is None else are_fixed
        self.arrays: list[Any] = []
        self._keeper: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> "Storages":
        storages, arrays = [], []
        for tensor in tensors:
            if is_torch(tensor):
                storages.append(tensor.untyped_storage())
            elif (owner := _numpy_owner(tensor)) is not None:
                arrays.append(owner)
        found = cls(storages)
        found.arrays = arrays
        return found

    def is_same_as(self, other: "Storages") -> bool:
        mine, theirs = ([*map(id, one.all + one.arrays)] for one in (self, other))
        return mine == theirs and self.are_fixed == other.are_fixed

    def keep(self) -> object:
        """While the result lives, memory that the ordinary ones give up is not freed."""
        keeper = self._keeper()
        if keeper is None and not all(self.are_fixed) and (offset := fields_offset()) is not None:
            ordinary = itertools.compress(self.all, map(operator.not_, self.are_fixed))
            keeper = _core.KeptStorages(list(ordinary), offset)
            self._keeper = weakref.ref(keeper)
        return keeper

    def fix(self) -> list[object]:
        """While the result lives, the others cannot be resized."""
        # Even with `refcheck=False`, NumPy resizes no array that has a weak reference.
        refusals: list[object] = [weakref.ref(one) for one in self.arrays]
        if any(self.are_fixed) and (offset := fields_offset()) is not None:
            fixed = itertools.compress(self.all, self.are_fixed)
            refusals.append(_core.FixedStorages(list(fixed), offset))
        return refusals


class StorageHold:
    """Until `release` or collection, the memory that these tensors have now stays valid.

    PyTorch may go on resizing or sharing ordinary host storage, and the old memory is freed at the
    release. It refuses to resize storage on a GPU or in shared memory, because it recognises those
    by their deleter, which keeping them alive would replace. NumPy refuses too.
    """

    def __init__(self, storages: Storages) -> None:
        self._storages, self._kept, self._refusals = storages.all, storages.keep(), storages.fix()

    def allow_resizing(self) -> None:
        """Ends the refusals. What is kept alive stays so."""
        self._refusals = []

    def release(self) -> None:
        self._kept, self._refusals, self._storages = None, [], []


class YieldingHold(StorageHold):
    """For a use that can be given up, so it refuses nothing.

    A storage's `resize_`, which is how offloading frees memory, first calls `give_up`. That may
    release the hold.
    """

    def __init__(self, storages: Storages, give_up: Callable[[], None]) -> None:
        super().__init__(storages)
        self.allow_resizing()
        self.give_up = give_up
        self.storage_ids = {id(one) for one in self._storages}  # PyTorch has one object for each.
        if self._storages:
            _watch_resizes()
            _yielding_holds.add(weakref.ref(self, _yielding_holds.discard))

    def release(self) -> None:
        self.storage_ids = set()
        super().release()


_yielding_holds: set[weakref.ref[YieldingHold]] = set()


@functools.cache
def _watch_resizes() -> None:
    """On the class, since an object for each storage would set off the garbage collector."""
    storage_type = sys.modules["torch"].UntypedStorage
    resize = storage_type.resize_

    @functools.wraps(resize)
    def give_up_and_resize(storage: Any, size: int) -> Any:
        for one in _yielding_holds.copy():
            if (hold := one()) and id(storage) in hold.storage_ids:
                hold.give_up()
        return resize(storage, size)

    storage_type.resize_ = give_up_and_resize
