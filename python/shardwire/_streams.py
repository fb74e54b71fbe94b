"""Weights that an iterator yields one by one, and may change or free once it goes on."""

import copy
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _core
from ._errors import ArgumentError
from ._tensors import Borrowed, borrow, is_torch, why_not_plain
from ._weights import (
    as_mapping,
    is_object,
    lacks_memory,
    listed_twice,
    local_tensor,
    map_local,
    parts_of,
    place_of,
)

Stream = Iterator[tuple[str, Any]]


def only_lists(stream: Stream) -> bool:
    """Whether it is known to run no code that could change a tensor."""
    if type(stream) in (type(iter([])), type(iter(())), type(iter({}.items()))):
        return True
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    return module is not None and getattr(stream, "gi_code", None) in (
        module.named_parameters.__code__,
        module.named_buffers.__code__,
    )


def _memory_of(value: Any) -> _core.Tensor | None:
    """None for what is no tensor, which the listing deals with."""
    try:
        return borrow(value).memory
    except (TypeError, ArgumentError):
        return None


def _content_of(tensor: Any) -> bytes | None:
    if is_torch(tensor):
        from ._state_values import fingerprint

        return None if lacks_memory(tensor) else fingerprint(tensor)
    memory = _memory_of(tensor)
    return None if memory is None else hashlib.sha256(memory.to_bytes()).digest()


class _Copier:
    """Tied tensors get one copy, and a buffer that is filled again gets a new one."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[Callable[[], Any], Any]] = {}

    def __call__(self, tensor: Any) -> Any:
        if not is_torch(tensor) and _memory_of(tensor) is None:
            return tensor
        has_storage = is_torch(tensor) and not why_not_plain(tensor)
        # An address alone may be that of a tensor that has since been freed.
        owner = tensor.untyped_storage() if has_storage else tensor
        key = repr(place_of(tensor) if has_storage else id(tensor))
        find_owner, made = self._copies.get(key, (lambda: None, None))
        if find_owner() is not owner or _content_of(made) != _content_of(tensor):
            made = self._copy(tensor)
            self._copies[key] = weakref.ref(owner) if is_torch(tensor) else lambda: owner, made
        return made

    @staticmethod
    def _copy(tensor: Any) -> Any:
        if is_torch(tensor):
            return tensor if lacks_memory(tensor) else tensor.detach().clone()
        memory = borrow(tensor).memory
        if memory.gpu is not None:
            return tensor.copy()
        return Borrowed(_core.Tensor.from_bytes(memory.dtype, memory.shape, memory.to_bytes()))


def copied(stream: Stream) -> Mapping[str, Any]:
    """Each value as it was when it was yielded."""
    copier = _Copier()
    made: dict[str, Any] = {}
    for name, value in stream:
        new = copy.deepcopy(value) if is_object(name, value) else map_local(value, copier)
        if name in made and _identities_of(made[name]) != _identities_of(new):
            raise listed_twice(name)
        made[name] = new
    return made


def _identities_of(value: Any) -> list[object]:
    return [(id(local_tensor(part)), getattr(part, "offset", None)) for part in parts_of(value)]


def _contents_of(name: str, value: Any) -> list[bytes | None]:
    parts = [] if is_object(name, value) else parts_of(value)
    return [_content_of(local_tensor(part)) for part in parts]


def captured(stream: Stream) -> Mapping[str, Any]:
    """The tensors themselves, of a stream that cannot be read again."""
    yielded: dict[str, list[bytes | None]] = {}

    def noting() -> Stream:
        for name, value in stream:
            yielded[name] = _contents_of(name, value)
            yield name, value

    found = as_mapping(noting())
    for name, value in found.items():
        if _contents_of(name, value) != yielded[name]:
            raise ArgumentError(
                f"tensor '{name}': the iterator changed it after yielding it; pass the function "
                "that makes the iterator"
            )
    return found
