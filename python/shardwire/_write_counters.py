"""PyTorch's version counters, which show a write to a published tensor, or to one replica alone."""

import contextlib
import functools
import gc
import os
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _core
from ._tensors import why_not_plain
from ._weights import is_dtensor, local_tensor

# More than a TensorImpl and its VersionCounter take.
_TENSOR_BYTES, _COUNTER_BYTES = 256, 32


def _read(memory: int, address: int, kind: str) -> int | None:
    """The kernel does the reading, so a wrong address is no crash."""
    try:
        return int(struct.unpack(kind, os.pread(memory, struct.calcsize(kind), address))[0])
    except (OSError, OverflowError, struct.error):
        return None


def _places_of_version(memory: int, tensor: torch.Tensor) -> set[tuple[int, int]]:
    return {
        (outer, inner)
        for outer in range(0, _TENSOR_BYTES, struct.calcsize("P"))
        if (pointer := _read(memory, tensor._cdata + outer, "P"))
        for inner in range(0, _COUNTER_BYTES, 4)
        if _read(memory, pointer + inner, "I") == tensor._version
    }


@functools.cache
def counter_offsets() -> tuple[int, int] | None:
    """Where a tensor points to its counter, and where the number is in that. None if unknown."""
    found = []
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        with torch.inference_mode(False):
            first, second = (torch.empty(1, device="cpu") for _ in range(2))
        for tensor, writes in (first, 37), (second, 101), (first, 22):
            torch.autograd.graph.increment_version([tensor] * writes)
            found += [_places_of_version(memory.fileno(), one) for one in (tensor, tensor.detach())]
    agreed = set.intersection(*found) if len(found) == 6 else set()
    return agreed.pop() if len(agreed) == 1 else None


@functools.cache
def _data_parallel_modules() -> weakref.WeakSet[Any]:
    """Those that exist, and from now on each new one."""
    kind = torch.nn.parallel.DistributedDataParallel
    found: weakref.WeakSet[Any] = weakref.WeakSet()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found.update(one for one in gc.get_objects() if issubclass(type(one), kind))
    torch.nn.modules.module.register_module_module_registration_hook(
        lambda parent, *_: found.add(parent) if isinstance(parent, kind) else None
    )
    return found


def _storage_of(tensor: Any) -> int:
    """For a wrapper subclass, that of the first tensor in it."""
    while hasattr(tensor, "__tensor_flatten__") and (inner := tensor.__tensor_flatten__()[0]):
        tensor = getattr(tensor, inner[0])
    return 0 if why_not_plain(tensor) else int(tensor.untyped_storage().data_ptr())


def _broadcast_storages() -> set[int]:
    """DDP writes its buffers in each forward pass, also with the values that they have."""
    return {_storage_of(one) for part in list(_data_parallel_modules()) for one in part.buffers()}


def _with_own_counters(
    tensors: Iterable[tuple[int, Any, Any]], left_out: set[int]
) -> Iterator[tuple[int, Any, int]]:
    """Those whose counters rise only if published bytes are written, each with its storage."""
    views: dict[tuple[int, int], list[tuple[int, Any, Any]]] = defaultdict(list)
    for index, written, memory in tensors:
        storage = memory.untyped_storage()
        if written.is_inference() or (address := storage.data_ptr()) in left_out:
            continue
        if memory.nbytes >= storage.nbytes() or is_dtensor(written):
            yield index, written, address
        else:
            views[address, storage.nbytes()].append((index, written, memory))
    # Views share their base's counter, so writes to the rest of it would count too.
    for (address, size), some in views.items():
        if sum({memory.data_ptr(): memory.nbytes for _, _, memory in some}.values()) == size:
            yield from ((index, written, address) for index, written, _ in some)


class _StepWatch:
    """While this exists, an optimizer's step raises the counters of the parameters that it has."""

    def __init__(self, by_storage: dict[int, Any]) -> None:
        self._by_storage = by_storage
        self.stepping: set[int] = set()

    def count_step(self, optimizer: Any) -> None:
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        storages = (_storage_of(local_tensor(one)) for one in parameters if one.grad is not None)
        aliases = [self._by_storage[one] for one in storages if one in self._by_storage]
        torch.autograd.graph.increment_version(aliases)


_watches: list[weakref.ref[_StepWatch]] = []


def _live_watches() -> list[_StepWatch]:
    return [watch for one in _watches[:] if (watch := one()) is not None]


def _note_step(optimizer: Any, *_: Any) -> None:
    for watch in _live_watches():
        watch.stepping.add(id(optimizer))


def _count_step(optimizer: Any, *_: Any) -> None:
    # The application's own hooks run between these two, and may retract and publish.
    for watch in _live_watches():
        if id(optimizer) in watch.stepping:
            watch.stepping.discard(id(optimizer))
            watch.count_step(optimizer)


@functools.cache
def _hook_optimizers() -> None:
    """Fused optimizers raise no counter, and nor do `foreach` ones on DTensors."""
    register_optimizer_step_pre_hook(_note_step)
    register_optimizer_step_post_hook(_count_step)


class WriteCounters:
    """The counters of one listing."""

    def __init__(self, listed: _core.Weights, tensors: Iterable[tuple[int, Any, Any]]) -> None:
        """Each is an index in `listed`, the tensor that programs write to, and its memory."""
        self._by_storage: dict[int, Any] = {}
        self._aliases: list[Any] = []
        self._left_out = _broadcast_storages()
        if (offsets := counter_offsets()) is None:
            return
        with torch.inference_mode(False):
            for index, written, storage in _with_own_counters(tensors, self._left_out):
                # Unlike a parameter, this alias is sure to keep its counter.
                alias = self._by_storage[storage] = written.detach()
                listed.set_write_counter(index, alias, alias._cdata + offsets[0], offsets[1])
                self._aliases.append(alias)

    def is_current(self) -> bool:
        return self._left_out == _broadcast_storages()

    def let_go_of_memory(self) -> None:
        """A tensor that is given other data keeps its counter."""
        with torch.inference_mode(False):
            nothing = torch.empty(0, device="cpu")
            for alias in self._aliases:
                local_tensor(alias).data = nothing

    def watch_optimizers(self) -> object:
        """Keep the result for as long as the version is offered."""
        _hook_optimizers()
        watch = _StepWatch(self._by_storage)
        _watches.append(weakref.ref(watch, _watches.remove))
        return watch
