"""From modules, state dicts and DTensors to the core's list of weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._errors import ArgumentError, PlanError, plan_error
from ._tensors import Borrowed, borrow, current_stream, is_torch

Weights = Mapping[str, Any] | Callable[..., Any]

# Parts of names that torch.compile, activation checkpointing and FSDP add.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


@dataclass(frozen=True, eq=False)
class LocalShard:
    """`tensor` is the box, of a tensor of the global `shape`, whose first index is `offset`."""

    tensor: Any
    shape: Sequence[int]
    offset: Sequence[int]


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_module(weights: object) -> bool:
    return _is_instance(weights, "torch.nn", "Module")


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def _unwrapped(module: Any) -> Any:
    while _is_instance(module, "torch.nn.parallel", "DistributedDataParallel") or (
        "_orig_mod" in module._modules
    ):
        (module,) = module.children()
    return module


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _each_once(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value:
            raise ArgumentError(f"tensor '{name}': it comes twice; give its shards as one list")
    return found


def _called(weights: Any) -> Mapping[str, Any]:
    given = weights() if callable(weights) else weights
    if isinstance(given, Iterator):
        return _each_once(given)
    if not isinstance(given, Mapping):
        raise TypeError(
            f"weights cannot be a {type(given).__name__}; pass a dict from names to tensors, a "
            "module, or a function that gives such a dict"
        )
    _core.Weights.check_count(len(given))
    return given


def offered(weights: Any) -> Mapping[str, Any]:
    if not is_module(weights):
        return _called(weights)
    state = _unwrapped(weights).state_dict()
    return {
        _plain_name(name): one for name, one in state.items() if not name.endswith("_extra_state")
    }


def with_extra_state(weights: Any) -> dict[str, Any]:
    """Those of a module's parts that have `get_extra_state`, by that state's name."""
    parts = _unwrapped(weights).named_modules(remove_duplicate=False) if is_module(weights) else []
    return {
        _plain_name(f"{prefix}._extra_state".lstrip(".")): part
        for prefix, part in parts
        if type(part).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state
    }


def live(weights: Any) -> Mapping[str, Any]:
    """For a module, the tensors that it computes with, of which `state_dict` may give copies."""
    if not is_module(weights):
        return _called(weights)
    found = {}
    for prefix, part in _unwrapped(weights).named_modules(remove_duplicate=False):
        # Until then its parameters may be gathered copies, which are about to be freed.
        if _is_instance(part, "torch.distributed.fsdp", "FSDPModule"):
            part.reshard()
        for name, tensor in (part._parameters | part._buffers).items():
            if tensor is not None and name not in part._non_persistent_buffers_set:
                found[_plain_name(f"{prefix}.{name}" if prefix else name)] = tensor
    return found


def _parts_of(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) and type(value) is not Borrowed else [value]


def local_tensor(part: Any) -> Any:
    if isinstance(part, LocalShard):
        return part.tensor
    return part._local_tensor if is_dtensor(part) else part


class Listing:
    """Some weights as the core takes them."""

    def __init__(self, weights: Mapping[str, Any], are_written: bool) -> None:
        self.native = _core.Weights.empty()
        self.torch_gpus: set[int | None] = set()
        self._are_written = are_written
        for name, value in weights.items():
            if not isinstance(name, str):
                raise TypeError(f"a weight is named {name!r}; use text")
            try:
                for part in _parts_of(value):
                    self._add(name, part)
            except (TypeError, ArgumentError) as refusal:
                raise type(refusal)(f"tensor '{name}': {refusal}") from None

    def stream(self) -> int:
        return current_stream(self.torch_gpus)

    def _add(self, name: str, part: Any) -> None:
        memory, gpu = borrow(local_tensor(part))
        self.torch_gpus.add(gpu)
        if self._are_written:
            memory.check_writable()
        if isinstance(part, LocalShard):
            self.native.add_box(name, memory, list(part.shape), list(part.offset))
        elif is_dtensor(part):
            self._add_dtensor(name, part, memory)
        else:
            self.native.add_whole(name, memory)

    def _add_dtensor(self, name: str, tensor: Any, memory: _core.Tensor) -> None:
        cuts = [_cut_of(name, one) for one in tensor.placements]
        for entry in getattr(tensor._spec, "shard_order", None) or []:
            is_strided = any(cut and cut[1] > 1 for cut in cuts)
            if not is_strided and list(entry.mesh_dims) != sorted(entry.mesh_dims):
                raise plan_error(name, "it is not sharded in its mesh's order; redistribute it")
        mesh = tensor.device_mesh
        if (coordinates := mesh.get_coordinate()) is None:
            return
        rank = 0
        for coordinate, size in zip(coordinates, mesh.shape, strict=True):
            rank = rank * size + coordinate
        self.native.add_placed(name, memory, list(tensor.shape), list(mesh.shape), cuts, rank)


def _cut_of(name: str, placement: Any) -> tuple[int, int] | None:
    if placement.is_replicate():
        return None
    if placement.is_partial():
        raise plan_error(name, "it is Partial, so not yet reduced; redistribute it first")
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise plan_error(name, f"its placement {placement!r} is unknown; use LocalShard")
    return placement.dim, int(getattr(placement, "split_factor", 1))


def _place_of(part: Any) -> object:
    tensor = local_tensor(part)
    if not is_torch(tensor):
        return borrow(tensor).memory.place
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _places_of(value: Any) -> list[object]:
    return [_place_of(part) for part in _parts_of(value)]


class StorageWatch:
    """Notices when tensors are no longer in the memory that they had at first."""

    def __init__(self, read: Callable[[], Mapping[str, Any]], maker: str) -> None:
        self._read = read
        self._maker = maker
        self._places = {name: _places_of(value) for name, value in read().items()}

    def _first_moved(self) -> str | None:
        now = self._read()
        # One at a time: keeping objects for every tensor would set off the garbage collector.
        for name, value in now.items():
            if _places_of(value) != self._places.get(name):
                return name
        if len(now) == len(self._places):
            return None
        return next(name for name in self._places if name not in now)

    def complaint(self) -> PlanError | None:
        if (name := self._first_moved()) is None:
            return None
        return plan_error(
            name,
            f"its storage has been replaced since the {self._maker} was made; change tensors in "
            f"place, or make a new {self._maker}",
        )
