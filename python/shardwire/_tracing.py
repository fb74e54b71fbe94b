"""Runs an engine's own loader on placeholders, to learn which box of which source goes where."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _weights
from ._errors import PlanError, plan_error
from ._index_maps import TooManyPieces, boxes_of
from ._placeholders import RULES, Placeholder, untraceable
from ._tensors import borrow, why_not_plain
from ._weights import LocalShard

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
_EXACT_WIDENINGS = {torch.float32: (torch.float16, torch.bfloat16)} | {
    torch.float64: (torch.float16, torch.bfloat16, torch.float32)
}


def _storage(tensor: torch.Tensor) -> int:
    return 0 if why_not_plain(tensor) else int(tensor.untyped_storage().data_ptr())


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, shapes: Mapping[str, Sequence[int]], storages: set[int]) -> None:
        super().__init__()
        self.shards: dict[str, list[LocalShard]] = defaultdict(list)
        self.loaded: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        self.filled: dict[int, list[torch.Tensor]] = defaultdict(list)
        self.refusals: list[PlanError] = []
        self._shapes = shapes
        self._storages = storages

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        source = next((one.source for one in tensors if isinstance(one, Placeholder)), "")
        try:
            # In inference mode, such as `narrow` arrive whole.
            if operation not in RULES:
                with self:
                    if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            if source:
                return self._trace(operation, source, args, kwargs)
            return self._run(operation, tensors, args, kwargs)
        except TooManyPieces:
            self.refusals.append(untraceable(source, f"{operation}, which scatters it too finely,"))
            raise self.refusals[-1] from None
        except PlanError as refusal:
            self.refusals.append(refusal)
            raise

    def source_in(self, tensor: torch.Tensor) -> str | None:
        """One that has been loaded into some of this memory."""
        for source, target in self.loaded.get(_storage(tensor), []):
            if borrow(tensor).memory.overlaps(borrow(target).memory):
                return source
        return None

    def _trace(self, operation: Any, source: str, args: Any, kwargs: Any) -> Any:
        if operation is torch.ops.aten.copy_.default and not isinstance(args[0], Placeholder):
            self._copy(args[0], args[1])
            return args[0]
        if operation not in RULES:
            raise untraceable(source, operation)
        settings = {key: value for key, value in kwargs.items() if key != "device"}
        result = operation(*tree_map_only(torch.Tensor, _on_meta, args), **settings)
        return RULES[operation](result, *args, **kwargs)

    def _copy(self, target: torch.Tensor, value: Placeholder) -> None:
        _on_meta(value).expand(target.shape)
        if not target.numel():
            # A rank whose share is empty has still accounted for the source.
            shape = self._shapes[value.source]
            nothing = target.new_empty([0] * len(shape))
            self.shards[value.source] += [LocalShard(nothing, shape, nothing.shape)] * bool(shape)
            return
        if _storage(target) not in self._storages:
            raise untraceable(value.source, "copy of it to a tensor that is none of the weights")
        for first, dtype in value.dtypes:
            if dtype not in (first, target.dtype) and first not in _EXACT_WIDENINGS.get(dtype, ()):
                raise untraceable(
                    value.source, f"cast of it to {dtype} on its way to {target.dtype}"
                )
        self.loaded[_storage(target)].append((value.source, target))
        for piece in value.origin.expand(target.shape).pieces:
            shape = self._shapes[piece.source]
            for box in boxes_of(piece, shape, target.stride()):
                start = target.storage_offset() + box.target_start
                part = target.detach().as_strided(box.shape, box.target_strides, start)
                self.shards[piece.source].append(LocalShard(part, shape, box.offset))

    def _run(self, operation: Any, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """What touches no source happens for real, and only now."""
        name = operation.overloadpacket.__name__
        if not (operation.is_view or name.endswith("_like") or name.startswith("new_")):
            for tensor in tensors:
                if source := self.source_in(tensor):
                    raise untraceable(source, f"{operation} on the parameter that it has loaded")
        if name in ("zero_", "fill_", "copy_"):
            self.filled[_storage(args[0])].append(args[0])
        return operation(*args, **kwargs)


class _Guard(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, trace: _Recorder) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        for one in args if name in _UNDISPATCHED else ():
            if isinstance(one, Placeholder):
                what = "assignment of it to .data" if name == "__set__" else f"call of {name}"
                self._refuse(one.source, what)
            elif isinstance(one, torch.Tensor) and name != "__set__":
                with _disable_current_modes():
                    if source := self._trace.source_in(one):
                        self._refuse(source, f"call of {name} on the parameter that it has loaded")
        return function(*args, **(kwargs or {}))

    def _refuse(self, source: str, what: str) -> None:
        self._trace.refusals.append(untraceable(source, what))
        raise self._trace.refusals[-1]


def _loaded_bytes(trace: _Recorder) -> dict[int, int]:
    """By storage. Destinations that overlap are refused later, unless they are tied."""
    parts = (shard.tensor for shards in trace.shards.values() for shard in shards)
    counts: dict[int, int] = defaultdict(int)
    for part in {one.data_ptr(): one for one in parts}.values():
        counts[_storage(part)] += part.nbytes
    return counts


def _bytes_in(marks: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)


def _unfilled(needed: Mapping[str, torch.Tensor], trace: _Recorder) -> Iterator[str]:
    by_storage: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in needed.items():
        if tensor.numel():
            by_storage[_storage(tensor)][name] = tensor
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


def trace_loader(
    loader: Callable[[Iterable[tuple[str, Any]]], object],
    offered: Sequence[tuple[str, str, list[int]]],
    weights: Any,
    keep: Sequence[str],
) -> tuple[dict[str, list[LocalShard]], Callable[[], dict[str, Any]]]:
    """Gives the destinations, and a function that finds the module's buffers among them again."""
    needed = dict(_weights.live(weights))
    for name, tensor in needed.items():
        if not isinstance(tensor, torch.Tensor) or why_not_plain(tensor):
            raise TypeError(f"tensor '{name}': a loader is traced only into plain PyTorch tensors")
    targets = list(needed.values())
    buffers = {}
    if _weights.is_module(weights):
        buffers = dict(weights.named_buffers())
        targets += buffers.values()
        needed = {name: one for name, one in needed.items() if isinstance(one, torch.nn.Parameter)}

    trace = _Recorder(
        {name: shape for name, _, shape in offered}, set(map(_storage, targets)) - {0}
    )
    sources = [
        (name, Placeholder.of_source(name, getattr(torch, dtype), shape))
        for name, dtype, shape in offered
    ]
    try:
        with torch.no_grad(), _Guard(trace), trace:
            if isinstance(result := loader(iter(sources)), Iterator):
                list(result)
    finally:
        # The loader may have caught it, and gone on or raised something else.
        if trace.refusals:
            raise trace.refusals[0]
    for name in _unfilled(needed, trace):
        if not any(fnmatch.fnmatchcase(name, glob) for glob in keep):
            raise plan_error(
                name, "the loader leaves some of it unfilled; check the names, or list it in keep"
            )
    loaded = [name for name, one in buffers.items() if trace.loaded.get(_storage(one))]
    return trace.shards, lambda: {name: weights.get_buffer(name) for name in loaded}
