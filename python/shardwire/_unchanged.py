"""Proving quickly that weights are made of the same objects and memory as before.

Asking PyTorch about each of 50,000 tensors takes far longer than moving them. So a proof records
the addresses in a module's dicts, and the fields of its tensors and storages, and
native/watches.cpp compares them in one pass. The record keeps no tensor alive, so a trainer can
offload its model between versions.

A proof only ever saves work. After any difference, and for anything that a proof cannot cover, the
weights are read again in full.
"""

import ctypes
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _core
from ._errors import PlanError, plan_error
from ._storage import Storages, storage_places
from ._tensors import is_torch, why_not_plain
from ._weights import LocalShard, is_dtensor, places_of
from ._wrappers import is_instance, is_module

_WORD = ctypes.sizeof(ctypes.c_size_t)
_MOST_INLINE_DIMENSIONS = 5  # A tensor with more keeps its shape elsewhere.
_MEMBERS = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"


def _place_of(address: int, most_words: int, *wanted: int) -> int | None:
    for place in range(0, most_words * _WORD, _WORD):
        if tuple((ctypes.c_size_t * len(wanted)).from_address(address + place)) == wanted:
            return place
    return None


def _sees_every_change(places: list[int]) -> bool:
    import torch

    changes: list[Callable[[Any], Any]] = [
        torch.Tensor.t,
        torch.Tensor.clone,
        lambda one: one[:, :2],
        lambda one: one.view(torch.int32),
        lambda one: one.as_strided((4, 4), (4, 1), 1),
    ]
    for change in changes:
        tensor, watch = (
            torch.empty(5, 4, dtype=torch.float32, device="cpu")[:4],
            _core.Watch(places),
        )
        watch.add_tensor(tensor, True)
        tensor.data = change(tensor)
        if watch.is_unchanged():
            return False
    return True


@functools.cache
def _tensor_places() -> list[int] | None:
    """What `_core.Watch` must know of this PyTorch, as a known tensor shows. None if unknown."""
    import torch

    with torch.inference_mode(False):
        known = torch.empty(999, device="cpu")[321:798]
        impl = _place_of(id(known), 4, known._cdata)
        storage = _place_of(known._cdata, 4, known.untyped_storage()._cdata)
        offset = _place_of(known._cdata, 22, known.storage_offset(), known.numel())
        if impl is None or storage is None or offset is None or not (fields := storage_places()):
            return None
        # The dtype, the device and the flags follow those two numbers.
        places = [impl, storage, offset + 4 * _WORD, *fields]
        return places if _sees_every_change(places) else None


class _CannotWatch(Exception):
    pass


class Proof:
    """Says whether a dict or a module is as it was. It keeps none of the tensors alive."""

    def __init__(self, root: Any, places: list[int]) -> None:
        self._root, self._native = root, _core.Watch(places)
        self._kept: list[object] = []
        self._under_fsdp: list[weakref.ref[Any]] = []
        self._are_fixed: list[bool] | None = None

    @classmethod
    def of(cls, weights: Any, hooks: Iterable[str], methods: Iterable[str] = ()) -> "Proof | None":
        """For a module, it also covers these dicts of hooks, and overrides of these methods."""
        if "torch" not in sys.modules or (places := _tensor_places()) is None:
            return None
        proof = cls(weights, places)
        try:
            if is_module(weights):
                proof._add_module(weights, tuple(hooks), tuple(methods))
            else:
                proof._add_dict(weights)
                for value in weights.values():
                    proof._add_value(value)
        except _CannotWatch:
            return None
        return proof

    def holds(self) -> bool:
        self._reshard()
        return self._native.is_unchanged()

    def storages(self) -> Storages | None:
        """Those of all the tensors, if the proof holds."""
        self._reshard()
        if (storages := self._native.storages()) is None:
            return None
        found = Storages(storages, self._are_fixed)
        self._are_fixed = found.are_fixed
        return found

    def _reshard(self) -> None:
        for one in self._under_fsdp:  # Until then its parameters may be gathered copies.
            if (part := one()) is not None:
                part.reshard()

    def _add_dict(self, items: Any) -> None:
        if type(items) not in (dict, OrderedDict):
            raise _CannotWatch
        self._native.add_items(items)

    def _add_module(self, root: Any, hooks: tuple[str, ...], methods: tuple[str, ...]) -> None:
        names = (*_MEMBERS, *hooks, *methods)
        parts, seen = [root], {id(root)}
        for part in parts:  # It grows, and a parent always comes before its children.
            own = vars(part)
            self._native.add_entries(part, names)
            for name in "_parameters", "_modules", *hooks:
                self._add_dict(own.get(name))
            for name in hooks:
                self._kept += own[name].values()
            for tensor in *part._parameters.values(), *self._add_buffers(part):
                if tensor is not None:
                    self._add_value(tensor)
            for child in part._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    parts.append(child)
        for kind in set(map(type, parts)):
            self._kept += [kind, *(getattr(kind, name) for name in methods)]
            self._native.add_attributes(kind, methods)
        fsdp = "torch.distributed.fsdp", "FSDPModule"
        self._under_fsdp = [weakref.ref(part) for part in parts if is_instance(part, *fsdp)]

    def _add_buffers(self, part: Any) -> list[Any]:
        """Gives the persistent ones. The others are often replaced, and are no weights."""
        buffers, passing = part._buffers, part._non_persistent_buffers_set
        if not buffers or type(buffers) not in (dict, OrderedDict):
            self._add_dict(buffers)
            return []
        persistent = tuple(name for name in buffers if name not in passing)
        self._native.add_members(buffers)
        self._native.add_members(passing)
        self._native.add_entries(buffers, persistent)
        return [buffers[name] for name in persistent]

    def _add_value(self, value: Any) -> None:
        if type(value) is LocalShard:
            self._native.add_attributes(value, ("tensor",))
            self._add_value(value.tensor)
        elif type(value) in (list, tuple):
            self._native.add_members(value)
            for one in value:
                self._add_value(one)
        elif (
            not is_torch(value)
            or sys.modules["torch"].nn.parameter.is_lazy(value)
            or value.ndim > _MOST_INLINE_DIMENSIONS
        ):
            raise _CannotWatch
        elif is_dtensor(value):
            self._native.add_tensor(value, False)
            self._native.add_attributes(value, ("_local_tensor", "_spec"))
            self._kept.append(value._spec)
            self._add_value(value._local_tensor)
        elif why_not_plain(value):
            raise _CannotWatch
        else:
            self._native.add_tensor(value, True)


class StorageWatch:
    """Notices when tensors come, go, or are no longer in the memory that they had at first.

    `origin` is the dict or module on whose members alone the result of `read` depends, if any.
    """

    def __init__(
        self, read: Callable[[], Mapping[str, Any]], maker: str, origin: Any = None
    ) -> None:
        self._read, self._maker, self._origin = read, maker, origin
        self.last_read = read()
        self.reads = 1
        """What is derived from `last_read` holds for as long as this stays the same."""
        self._places = {name: places_of(value) for name, value in self.last_read.items()}
        self._proof = self._prove()

    def _prove(self) -> Proof | None:
        hooks = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
        return None if self._origin is None else Proof.of(self._origin, hooks)

    def _first_moved(self) -> str | None:
        now = self.last_read = self._read()
        self.reads += 1
        # One at a time: keeping objects for every tensor would set off the garbage collector.
        for name, value in now.items():
            if places_of(value) != self._places.get(name):
                return name
        if len(now) == len(self._places):
            return None
        return next(name for name in self._places if name not in now)

    def complaint(self) -> PlanError | None:
        if self._proof and self._proof.holds():
            return None
        was_proved, self._proof = self._proof is not None, None
        if (name := self._first_moved()) is None:
            self._proof = self._prove() if was_proved else None
            return None
        change = "its storage has been replaced" if name in self._places else "it has been added"
        return plan_error(
            name,
            f"{change} since the {self._maker} was made; change tensors in "
            f"place, or make a new {self._maker}",
        )
