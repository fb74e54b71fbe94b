"""From modules, state dicts and DTensors to the core's list of weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._errors import ArgumentError, plan_error
from ._placements import placement_of
from ._tensors import Borrowed, borrow, current_stream, is_torch
from ._wrappers import Names, is_instance, is_module, may_have_wrappers, unwrapped

Weights = Mapping[str, Any] | Callable[..., Any]

EXTRA_STATE = "_extra_state"
PICKLE_MAGIC = b"\x93shardwire pickle"
"""Begins a tensor of bytes that stands for an object."""

# Most values are of these types, which a name tells sooner than `isinstance` does.
_PLAIN_NAMES = {"Tensor", "Parameter"}


@dataclass(frozen=True, eq=False)
class LocalShard:
    """Says which part of a larger tensor a local tensor is.

    For example, `LocalShard(local, (8, 4), (6, 0))` with a `local` of shape `(2, 4)` is the last
    two rows of an 8 by 4 tensor. Use it wherever weights or a store take a tensor. A DTensor needs
    none, since its placements say the same. If a rank holds several parts of one tensor, give a
    list.

    Args:
        tensor: The local tensor. It may be a view, such as a slice of a fused weight.
        shape: The shape of the whole tensor.
        offset: The index of the local tensor's first element in the whole tensor, with one number
            for each dimension.

    Threads:
        Its fields are immutable, so any thread may use it.
    """

    tensor: Any
    shape: Sequence[int]
    offset: Sequence[int]


def is_dtensor(value: object) -> bool:
    return type(value).__name__ not in _PLAIN_NAMES and is_instance(
        value, "torch.distributed.tensor", "DTensor"
    )


def _is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def _has_several_shards(local: object) -> bool:
    """PyTorch and TorchRec each have a class of this name, for a DTensor's local part."""
    return type(local).__name__ == "LocalShardsWrapper"


def is_wrapper_subclass(tensor: Any) -> bool:
    """Its class decides what its values are, and it has no memory of its own."""
    if not is_torch(tensor):
        return False
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_sparse_or_quantized(tensor: Any) -> bool:
    if not is_torch(tensor):
        return False
    return bool(tensor.layout != sys.modules["torch"].strided or tensor.is_quantized)


def lacks_memory(tensor: Any) -> bool:
    """Whether a PyTorch tensor has no values to read, as after its storage was freed."""
    if tensor.is_meta:
        return True
    if is_wrapper_subclass(tensor) or is_sparse_or_quantized(tensor):
        return False
    return bool(tensor.numel() and not tensor.untyped_storage().nbytes())


def is_extra_state(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == EXTRA_STATE


def is_object(name: object, value: Any) -> bool:
    """Extra state that is no tensor, though it may look like one or like a list of shards."""
    is_extra = is_extra_state(name)
    return (
        is_extra
        and "torch" in sys.modules
        and not (is_torch(value) or isinstance(value, LocalShard))
    )


def listed_twice(name: str) -> ArgumentError:
    return ArgumentError(
        f"tensor '{name}': the weights have this name twice; give its shards as one list"
    )


def _each_once(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value:
            raise listed_twice(name)
    return found


def as_mapping(weights: Any) -> Mapping[str, Any]:
    """For weights that are no module."""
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


def state_of(module: Any, keeps_peft: bool = False) -> dict[str, Any]:
    """Its `state_dict()`, with no wrappers in the names."""
    root = unwrapped(module)
    state: dict[str, Any] = root.state_dict()
    if not may_have_wrappers(state):
        return state
    names = Names(root, keeps_peft)
    renamed = {names.of_key(key): value for key, value in state.items()}
    if len(renamed) < len(state):
        first: dict[str, str] = {}
        for key in state:
            if (other := first.setdefault(name := names.of_key(key), key)) != key:
                raise plan_error(
                    name,
                    f"'{other}' and '{key}' both have this name without their wrappers; rename one",
                )
    return renamed


def offered(weights: Any) -> Mapping[str, Any]:
    if not is_module(weights):
        return as_mapping(weights)
    state = state_of(weights, keeps_peft=True)
    return {name: one for name, one in state.items() if not name.endswith(EXTRA_STATE)}


def with_extra_state(weights: Any) -> dict[str, Any]:
    """Those of a module's parts that have `get_extra_state`, by that state's name."""
    if not is_module(weights):
        return {}
    names = Names(root := unwrapped(weights), keeps_peft=True)
    return {
        names.prefix(path).text + EXTRA_STATE: part
        for path, part in root.named_modules(remove_duplicate=False)
        if type(part).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state
    }


def own_tensors(part: Any) -> Iterator[tuple[str, Any]]:
    """The parameters and persistent buffers that one module computes with."""
    for name, tensor in (*part._parameters.items(), *part._buffers.items()):
        if tensor is not None and name not in part._non_persistent_buffers_set:
            yield name, tensor


def parts_of_module(root: Any) -> Iterator[tuple[str, Any]]:
    under_fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for path, part in root.named_modules(remove_duplicate=False):
        # Until then its parameters may be gathered copies, which are about to be freed.
        if isinstance(part, under_fsdp):
            part.reshard()
        yield path, part


def live(weights: Any) -> Mapping[str, Any]:
    """For a module, the tensors that it computes with, of which `state_dict` may give copies."""
    if not is_module(weights):
        return as_mapping(weights)
    names = Names(root := unwrapped(weights), keeps_peft=True)
    return {
        names.prefix(path).text + name: tensor
        for path, part in parts_of_module(root)
        for name, tensor in own_tensors(part)
    }


def parts_of(value: Any) -> Sequence[Any]:
    """Each is a tensor, a `LocalShard`, or a DTensor whose placements say what it holds."""
    kind = type(value)
    if kind is LocalShard or kind is Borrowed or kind.__name__ in _PLAIN_NAMES:
        return [value]
    if isinstance(value, list | tuple):
        return value
    if _is_sharded_tensor(value):
        boxes = [(one.tensor, one.metadata.shard_offsets) for one in value.local_shards()]
    elif is_dtensor(value) and _has_several_shards(local := value._local_tensor):
        # With no shard, it still has one offset.
        boxes = list(zip(local.local_shards(), local.local_offsets(), strict=False))
    else:
        return [value]
    shape = list(value.size())
    if not boxes:  # A rank with no shard still accounts for the name.
        nothing = [0] * len(shape)
        boxes = [(sys.modules["torch"].empty(nothing, dtype=value.dtype, device="cpu"), nothing)]
    return [LocalShard(tensor, shape, offset) for tensor, offset in boxes]


def local_tensor(part: Any) -> Any:
    if isinstance(part, LocalShard):
        return part.tensor
    return part._local_tensor if is_dtensor(part) else part


def map_local(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value that is sharded as this one is, with `change(tensor)` for each local tensor."""
    if isinstance(value, LocalShard):
        return LocalShard(change(value.tensor), value.shape, value.offset)
    if isinstance(value, list | tuple):
        return [map_local(one, change) for one in value]
    if _is_sharded_tensor(value):
        return type(value)._init_from_local_shards_and_global_metadata(
            [type(one)(change(one.tensor), one.metadata) for one in value.local_shards()],
            value.metadata(),
            process_group=value._process_group,
        )
    if not is_dtensor(value):
        return change(value)
    if _has_several_shards(local := value._local_tensor):
        shards = list(map(change, local.local_shards()))
        local = type(local)(shards, local.local_offsets()[: len(shards)])
    else:
        local = change(local)
    return type(value).from_local(
        local, value.device_mesh, value.placements, shape=value.shape, stride=value.stride()
    )


class Listing:
    """Some weights as the core takes them."""

    def __init__(self, weights: Mapping[str, Any], are_written: bool) -> None:
        self.native = _core.Weights.empty()
        self.torch_gpus: set[int | None] = set()
        self.gpus: set[int | None] = set()
        """Those of every library's tensors."""
        self.tensors: list[Any] = []
        """Those whose memory the core has. It is the caller's job to hold their storage."""
        self._are_written = are_written
        for name, value in weights.items():
            for part in parts_of(value):
                self.add(name, part, local_tensor(part))

    def stream(self) -> int:
        return current_stream(self.torch_gpus)

    def add(self, name: str, part: Any, tensor: Any) -> int | None:
        """`tensor` has the values of this rank's `part`. Gives its index, if the rank has it."""
        if not isinstance(name, str):
            raise TypeError(f"a weight is named {name!r}; use a str")
        try:
            memory, gpu = borrow(tensor)
            self.torch_gpus.add(gpu)
            self.gpus.add(memory.gpu)
            if self._are_written:
                memory.check_writable()
            if isinstance(part, LocalShard):
                self.native.add_box(name, memory, list(part.shape), list(part.offset))
            elif part is tensor or not is_dtensor(part):
                self.native.add_whole(name, memory)
            elif placed := placement_of(name, part):
                self.native.add_placed(name, memory, list(part.shape), *placed)
            else:
                return None
        except (TypeError, ArgumentError) as refusal:
            raise type(refusal)(f"tensor '{name}': {refusal}") from None
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def place_of(part: Any) -> object:
    tensor = local_tensor(part)
    if not is_torch(tensor):
        return borrow(tensor).memory.place
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def places_of(value: Any) -> list[object]:
    tensor = value.tensor if type(value) is LocalShard else value
    if type(tensor).__name__ in _PLAIN_NAMES and is_torch(tensor):
        return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)]
    return [place_of(part) for part in parts_of(value)]
