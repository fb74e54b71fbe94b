"""Values of a state dict that are not plain memory: wrapper subclasses, and any other object."""

import hashlib
import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _core
from ._tensors import borrow, to_torch, why_not_plain
from ._weights import (
    PICKLE_MAGIC,
    LocalShard,
    is_wrapper_subclass,
    lacks_memory,
    local_tensor,
    parts_of,
)

_SMALLEST_PICKLE = 1024


class _NoPlainCopy(Exception):
    pass


class _CopyFinder(TorchDispatchMode):  # type: ignore[misc]
    """Lets a subclass run, for as long as it only passes a copy on to a tensor inside it."""

    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target
        self.source: torch.Tensor | None = None

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(one is not torch.Tensor for one in types):
            return NotImplemented
        if operation.is_view:
            return operation(*args, **(kwargs or {}))
        if operation is not torch.ops.aten.copy_.default or self.source is not None:
            raise _NoPlainCopy
        target, source = args[:2]
        if target is not self._target or why_not_plain(source):
            raise _NoPlainCopy
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise _NoPlainCopy
        self.source = source
        return target


def plain_like(tensor: Any, dtype: Any = None) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)


def inner_tensor(wrapper: Any) -> torch.Tensor | None:
    """The tensor in it that has just its values, if there is one."""
    finder = _CopyFinder(target := plain_like(wrapper))
    try:
        with torch.no_grad(), finder:
            target.copy_(wrapper)
    except Exception:
        return None
    return finder.source


def plain_copy(wrapper: Any) -> torch.Tensor | None:
    """What a plain parameter would load from it. None if it allows no such copy."""
    target = plain_like(wrapper)
    try:
        with torch.no_grad():
            target.copy_(wrapper)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:
        return None
    return target


def _bytes_of(tensor: torch.Tensor) -> Any:
    return borrow(tensor.detach().cpu().contiguous()).memory.lend_bytes()


def _rebuild_tensor(dtype: str, shape: list[int], data: bytes, was_on_gpu: bool) -> Any:
    tensor = to_torch(_core.Tensor.from_bytes(dtype, shape, data))
    return tensor.cuda() if was_on_gpu and torch.cuda.is_available() else tensor


def _rebuild_storage(data: bytes, dtype: Any, was_on_gpu: bool) -> Any:
    storage = _rebuild_tensor("uint8", [len(data)], data, was_on_gpu).clone().untyped_storage()
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _has_plain_bytes(value: Any) -> bool:
    return not why_not_plain(value) and _core.has_dtype(str(value.dtype).removeprefix("torch."))


def _reduce_tensor(value: Any) -> Any:
    """PyTorch's own pickles hold addresses, so those of equal replicas would differ."""
    if isinstance(value, torch.TypedStorage):
        storage = value._untyped_storage
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return _rebuild_storage, (bytes(_bytes_of(whole)), value.dtype, whole.is_cuda)
    if type(value) is not torch.Tensor or vars(value) or not _has_plain_bytes(value):
        return NotImplemented
    dtype = str(value.dtype).removeprefix("torch.")
    return _rebuild_tensor, (dtype, list(value.shape), bytes(_bytes_of(value)), value.is_cuda)


class _ByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = _reduce_tensor(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _pickled(value: Any) -> bytes:
    # Classes go by name where they can, so that the generator gets instances of its own.
    try:
        _ByName(file := io.BytesIO(), protocol=5).dump(value)
    except (pickle.PicklingError, AttributeError):
        _ByValue(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def encode(value: Any) -> bytearray:
    """Padded, since a change of size makes every subscriber plan again."""
    data = bytearray(PICKLE_MAGIC + _pickled(value))
    step = max(_SMALLEST_PICKLE, 1 << max(len(data).bit_length() - 3, 0))
    return data + bytes(-len(data) % step)


def is_encoded(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.dtype != torch.uint8 or tensor.ndim != 1:
        return False
    return bytes(tensor[: len(PICKLE_MAGIC)].tolist()) == PICKLE_MAGIC


def decode(tensor: torch.Tensor) -> Any:
    return pickle.loads(_bytes_of(tensor[len(PICKLE_MAGIC) :]))


def fingerprint(value: Any) -> bytes:
    """A hash of what this rank holds of a tensor, or of any other value."""
    total = hashlib.sha256()
    for part in parts_of(value) if isinstance(value, torch.Tensor | LocalShard) else [value]:
        one = local_tensor(part)
        if is_wrapper_subclass(one) and (copied := plain_copy(one)) is not None:
            one = copied
        if not isinstance(one, torch.Tensor):
            total.update(_pickled(one))
        elif not lacks_memory(one):
            total.update(_bytes_of(one) if _has_plain_bytes(one) else _pickled(one))
    return total.digest()
