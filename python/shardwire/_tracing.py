"""Runs an engine's own loader on placeholders, to learn which box of which source goes where."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from ._errors import PlanError
from ._index_maps import IndexMap, TooManyPieces, boxes_of
from ._placeholders import RULES, Placeholder, untraceable
from ._tensors import borrow, why_not_plain
from ._weights import LocalShard, place_of

# These get at a tensor's values, or replace its memory, with no operation being dispatched.
_UNDISPATCHED = {
    "__array__",
    "__dlpack__",
    "__set__",
    "data_ptr",
    "numpy",
    "tolist",
    "untyped_storage",
}
_NOT_READING = {"__set__", "data_ptr", "untyped_storage"}
_COPIES = torch.ops.aten.copy_.default, torch.ops.aten.fill_.Tensor
_EXACT_WIDENINGS = {torch.float32: (torch.float16, torch.bfloat16)} | {
    torch.float64: (torch.float16, torch.bfloat16, torch.float32)
}


def storage_of(tensor: torch.Tensor) -> int:
    return 0 if why_not_plain(tensor) else int(tensor.untyped_storage().data_ptr())


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for one in values:
        if isinstance(one, torch.Tensor):
            yield one
        elif isinstance(one, list | tuple):
            yield from _tensors_in(one)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return borrow(first).memory.overlaps(borrow(second).memory)


def _key_of(value: Any) -> Any:
    if isinstance(value, Placeholder):
        return id(value.origin), value.dtypes, value.dtype, value.device
    return tuple(map(_key_of, value)) if isinstance(value, list | tuple) else value


def _anew(result: Any) -> Any:
    if isinstance(result, Placeholder):
        return result.having(result.origin)
    return [_anew(one) for one in result]


class _Touch(NamedTuple):
    """A real operation on a weight, before any source was copied there."""

    operation: object
    tensor: torch.Tensor
    is_write: bool


class Trace(TorchDispatchMode):  # type: ignore[misc]
    """One run of a loader. A run after the `first` finds a version's bytes already in place."""

    def __init__(
        self,
        sources: Sequence[tuple[str, Placeholder]],
        storages: set[int],
        first: "Trace | None" = None,
    ) -> None:
        super().__init__()
        self.shards: dict[str, list[LocalShard]] = defaultdict(list)
        self.loaded: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        self.filled: dict[int, list[torch.Tensor]] = defaultdict(list)
        self.copies: dict[tuple[str, object], IndexMap] = {}
        self.overwritten: set[str] = set()
        """Sources whose destinations the loader writes to before it copies them."""
        self.refusals: list[PlanError] = []
        self.numbers: list[weakref.ref[Placeholder]] = []
        self._sources = sources
        self._shapes = {name: one.origin.shape for name, one in sources}
        self._storages = storages
        self._first = first
        self._touched: dict[int, list[_Touch]] = defaultdict(list)
        # Working out an index map takes far longer than finding it again.
        self._results: dict[Any, tuple[Any, list[IndexMap]]] = first._results if first else {}

    def run(self, loader: Callable[[Iterable[tuple[str, Any]]], object]) -> None:
        try:
            with torch.no_grad(), _Guard(self), self:
                given = ((name, _anew(one)) for name, one in self._sources)
                if isinstance(result := loader(given), Iterator):
                    list(result)
        finally:
            # The loader may have caught it, and gone on or raised something else.
            if self.refusals:
                raise self.refusals[0]
        if any(one() is not None for one in self.numbers):
            gc.collect()
        for one in self.numbers:
            if (kept := one()) is not None:
                raise untraceable(kept.source, "keeping of a number from its item()")

    def again(self) -> "Trace":
        return Trace(self._sources, self._storages, self)

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(_tensors_in((*args, *kwargs.values())))
        source = next((one.source for one in tensors if isinstance(one, Placeholder)), "")
        if not source and operation.is_view and operation in RULES:
            return operation(*args, **kwargs)
        try:
            # In inference mode, such as `narrow` arrive whole.
            if operation not in RULES and operation not in _COPIES:
                with self:
                    if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            if source:
                return self._trace(operation, source, tensors, args, kwargs)
            return self._run(operation, tensors, args, kwargs)
        except TooManyPieces:
            self.refusals.append(untraceable(source, f"{operation}, which scatters it too finely,"))
            raise self.refusals[-1] from None
        except PlanError as refusal:
            self.refusals.append(refusal)
            raise

    def source_in(self, tensor: torch.Tensor) -> str | None:
        """One that has been loaded into some of this memory."""
        for source, target in self.loaded.get(storage_of(tensor), []):
            if _overlap(tensor, target):
                return source
        return None

    def note_read(self, what: object, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) in self._storages:
            self._touched[storage].append(_Touch(what, tensor, is_write=False))

    def _trace(self, operation: Any, source: str, tensors: Any, args: Any, kwargs: Any) -> Any:
        if operation in _COPIES and not isinstance(args[0], Placeholder):
            self._copy(args[0], args[1])
            return args[0]
        if operation not in RULES:
            raise untraceable(source, operation)
        key = operation, _key_of(args), _key_of(list(kwargs.items()))
        if key not in self._results:
            settings = {name: value for name, value in kwargs.items() if name != "device"}
            on_meta = operation(*tree_map_only(torch.Tensor, _on_meta, args), **settings)
            result = RULES[operation](on_meta, *args, **kwargs)
            # The key has the ids of these maps, so they must live as long.
            self._results[key] = result, [one.origin for one in tensors]
        return _anew(self._results[key][0])

    def _copy(self, target: torch.Tensor, value: Placeholder) -> None:
        if value.shape != target.shape:
            _on_meta(value).expand(target.shape)
        if not target.numel():
            # A rank whose share is empty has still accounted for the source.
            shape = self._shapes[value.source]
            nothing = target.new_empty([0] * len(shape))
            self.shards[value.source] += [LocalShard(nothing, shape, nothing.shape)] * bool(shape)
            return
        if (storage := storage_of(target)) not in self._storages:
            raise untraceable(value.source, "copy of it to a tensor that is none of the weights")
        for first, dtype in value.dtypes:
            if dtype not in (first, target.dtype) and first not in _EXACT_WIDENINGS.get(dtype, ()):
                raise untraceable(
                    value.source, f"cast of it to {dtype} on its way to {target.dtype}"
                )
        for touch in self._touched.get(storage, ()):
            if _overlap(touch.tensor, target):
                # At each version it would find the new values there, and not the old.
                if not touch.is_write:
                    what = f"{touch.operation} on the parameter that it is about to load"
                    raise untraceable(value.source, what)
                self.overwritten.add(value.source)
        self.loaded[storage].append((value.source, target))
        self.copies[value.source, place_of(target)] = value.origin
        if self._first is None:
            self._add_shards(target, value)

    def _add_shards(self, target: torch.Tensor, value: Placeholder) -> None:
        for piece in value.origin.expand(target.shape).pieces:
            shape = self._shapes[piece.source]
            for box in boxes_of(piece, shape, target.stride()):
                start = target.storage_offset() + box.target_start
                part = target.detach().as_strided(box.shape, box.target_strides, start)
                self.shards[piece.source].append(LocalShard(part, shape, box.offset))

    def _run(self, operation: Any, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """What touches no source happens for real."""
        name = operation.overloadpacket.__name__
        if operation.is_view or name.endswith("_like") or name.startswith("new_"):
            return operation(*args, **kwargs)
        landed = []
        for tensor in tensors:
            if source := self.source_in(tensor):
                raise untraceable(source, f"{operation} on the parameter that it has loaded")
            if not (operation._schema.is_mutable and tensor is kwargs.get("out", args[0])):
                self.note_read(operation, tensor)
            elif (storage := storage_of(tensor)) in self._storages:
                self._touched[storage].append(_Touch(operation, tensor, is_write=True))
                later = self._first.loaded.get(storage, []) if self._first else []
                landed += [(one, one.clone()) for _, one in later if _overlap(tensor, one)]
        if name in ("zero_", "fill_", "copy_"):
            self.filled[storage_of(args[0])].append(args[0])
        result = operation(*args, **kwargs)
        # The loader's own copy, which comes later, moves nothing.
        for target, values in landed:
            target.copy_(values)
        return result


class _Guard(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "item" and isinstance(args[0], Placeholder) and args[0].numel() == 1:
            # It stands for the number, so that `fill_(source.item())` is a copy like any other.
            number = _anew(args[0].reshape(()))
            self._trace.numbers.append(weakref.ref(number))
            return number
        for one in args if name in _UNDISPATCHED else ():
            if isinstance(one, Placeholder):
                what = "assignment of it to .data" if name == "__set__" else f"call of {name}"
                self._refuse(one.source, what)
            elif isinstance(one, torch.Tensor) and name != "__set__":
                with _disable_current_modes():
                    if source := self._trace.source_in(one):
                        self._refuse(source, f"call of {name} on the parameter that it has loaded")
                    if name not in _NOT_READING:
                        self._trace.note_read(f"call of {name}", one)
        return function(*args, **(kwargs or {}))

    def _refuse(self, source: str, what: str) -> None:
        self._trace.refusals.append(untraceable(source, what))
        raise self._trace.refusals[-1]


def _loaded_bytes(trace: Trace) -> dict[int, int]:
    """By storage. Destinations that overlap are refused later, unless they are tied."""
    parts = (shard.tensor for shards in trace.shards.values() for shard in shards)
    counts: dict[int, int] = defaultdict(int)
    for part in {one.data_ptr(): one for one in parts}.values():
        counts[storage_of(part)] += part.nbytes
    return counts


def _bytes_in(marks: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)


def unfilled(needed: Mapping[str, torch.Tensor], trace: Trace) -> Iterator[str]:
    by_storage: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in needed.items():
        if tensor.numel():
            by_storage[storage_of(tensor)][name] = tensor
    loaded_bytes = _loaded_bytes(trace)
    for storage, tensors in by_storage.items():
        size = next(iter(tensors.values())).untyped_storage().nbytes()
        if loaded_bytes[storage] == size:
            continue
        loaded = [target for _, target in trace.loaded[storage]]
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        for one in loaded + trace.filled[storage]:
            _bytes_in(marks, one).fill_(True)
        yield from (name for name, one in tensors.items() if not _bytes_in(marks, one).all())
