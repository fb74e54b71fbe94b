"""Python's values as the store's named tensors, and back."""

import hashlib
import operator
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from . import _core
from ._containers import fill, has_destinations, is_array, is_composite, replaced
from ._errors import ArgumentError, plan_error
from ._globs import GlobSet
from ._messages import pickle_apart, unpickle_with
from ._plain_values import (
    Leaf,
    Path,
    are_named_groups,
    is_empty_dict,
    merge,
    mismatch,
    name_of,
    texts_to_agree_on,
)
from ._tensors import is_torch, to_array, to_torch, to_usual, why_not_plain
from ._weights import LocalShard, is_dtensor, parts_of

# What a state dict has besides tensors with text for names.
REST = "$rest/*"
_LEAVES = "$rest/pickle/"
_LISTED = "$rest/listed/"
_PICKLE = "$pickle"
_END = 2**63 - 1

Fetched = dict[str, _core.Tensor]


class Encoded(NamedTuple):
    tensors: dict[str, Any]
    format: str
    # The other values of a state dict, by their paths.
    plain: Sequence[tuple[Path, Any]] = ()

    def agreed(self) -> dict[str, str]:
        """What other writers must not contradict."""
        return texts_to_agree_on(
            (path, one.value if isinstance(one, Pickled) else one) for path, one in self.plain
        )


@dataclass(frozen=True)
class _Listed:
    """Stands in a list for a tensor that is stored by its name."""

    name: str
    library: str
    # What else a plain PyTorch tensor would have kept in a pickle.
    is_parameter: bool = False
    requires_grad: bool = False
    attributes: Mapping[str, Any] | None = None
    gpu: int | None = None

    def restore(self, memory: _core.Tensor) -> Any:
        tensor = _restore(memory, self.library)
        if self.attributes is None:
            return tensor
        tensor = tensor if self.gpu is None else tensor.cuda(self.gpu)
        tensor = sys.modules["torch"].nn.Parameter(tensor, False) if self.is_parameter else tensor
        vars(tensor).update(self.attributes)
        return tensor.requires_grad_(self.requires_grad)


class Pickled:
    """Keeps a value in one piece, whatever is in it. Unpickling gives the value itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.value], 0)


def is_tensor(value: object) -> bool:
    """Also a shard of one, or a list of its shards."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(one, LocalShard) for one in value)
    if is_array(value):
        array: Any = value
        is_plain = array.dtype.isnative and not hasattr(array, "mask")
        return bool(is_plain and _core.has_dtype(array.dtype.name))
    has_memory = hasattr(type(value), "__dlpack__") and not is_composite(value)
    return has_memory or isinstance(value, LocalShard)


def is_filled_by_copying(into: object) -> bool:
    """Whether a value for this destination was pickled, and so cannot be read straight into it."""
    return isinstance(into, list | tuple | Mapping) and not is_tensor(into) or is_composite(into)


def _library_of(value: Any) -> str:
    first = value[0] if isinstance(value, list | tuple) else value
    return (
        "torch" if is_torch(first.tensor if isinstance(first, LocalShard) else first) else "numpy"
    )


def _restore(memory: _core.Tensor, format: str) -> Any:
    """Several writers' formats come on a line each. PyTorch's tensors win."""
    library = max(line.removesuffix(" dict") for line in format.split("\n"))
    return {"torch": to_torch, "numpy": to_array}.get(library, to_usual)(memory)


def is_spare_replica(value: Any) -> bool:
    # TorchRec calls a table replicated whose local part lists the shards of one rank alone.
    if not is_dtensor(value) or parts_of(value)[0] is not value:
        return False
    coordinates = value.device_mesh.get_coordinate() or ()
    return any(at and how.is_replicate() for at, how in zip(coordinates, value.placements))  # noqa: B905


def encode_value(key: str, value: Any) -> Encoded:
    if is_tensor(value):
        return Encoded({key: value}, _library_of(value))
    pickled, pieces = pickle_apart(value)
    tensors: dict[str, Any] = {_PICKLE: pickled}
    for number, (piece, is_typed) in enumerate(pieces):
        tensors[f"{number:09}{'t' if is_typed else 'b'}"] = piece
    return Encoded(tensors, "pickle")


def _leaves(tree: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and not is_empty_dict(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _is_stored_from_list(value: Any) -> bool:
    """Tensors of other kinds stay in the pickle, which keeps their type."""
    if is_torch(value) and not is_dtensor(value):
        torch = sys.modules["torch"]
        is_usual = type(value) in (torch.Tensor, torch.nn.Parameter) and not why_not_plain(value)
        return is_usual and _core.has_dtype(str(value.dtype).removeprefix("torch."))
    if is_array(value):
        return type(value) is sys.modules["numpy"].ndarray and is_tensor(value)
    return is_dtensor(value) or (isinstance(value, LocalShard | list | tuple) and is_tensor(value))


def _part(state: Mapping[Any, Any]) -> tuple[dict[str, Any], list[tuple[Path, Leaf]]]:
    """Its tensors, with dots between the keys of nested dicts, and all of its leaves."""
    tensors: dict[str, Any] = {}

    def add(name: str, tensor: Any) -> None:
        if name in tensors:
            raise ArgumentError(
                f"two tensors are both named '{name.removeprefix(_LISTED)}'; rename one"
            )
        tensors[name] = tensor

    def take_out(value: Any, name: str) -> Any:
        if not _is_stored_from_list(value):
            return value
        add(name, value)
        if not is_torch(value) or is_dtensor(value):
            return _Listed(name, _library_of(value))
        is_parameter = type(value) is sys.modules["torch"].nn.Parameter
        gpu = value.device.index if value.is_cuda else None
        return _Listed(name, "torch", is_parameter, value.requires_grad, vars(value), gpu)

    leaves: list[tuple[Path, Leaf]] = []
    for path, value in _leaves(state):
        name = name_of(path)
        if are_named_groups(path, value):
            # A rate that is a tensor goes with its group, whose place may change in a merge.
            leaves.append((path, [value]))
            continue
        if not is_tensor(value):
            leaves.append((path, [replaced(value, _LISTED + name, take_out)]))
            continue
        if name.startswith(REST[:-1]):
            raise ArgumentError(f"names that begin with {REST[:-1]} are reserved; rename it")
        add(name, value)
        leaves.append((path, None))
    return tensors, leaves


def destinations(state: Mapping[Any, Any]) -> dict[str, Any]:
    """The tensors that the store can read into. `fill_pickled` fills the others."""
    return _part(state)[0]


def fill_pickled(into: Mapping[Any, Any], state: dict[Any, Any]) -> None:
    for path, target in _leaves(into):
        if is_tensor(target) or are_named_groups(path, target) or not has_destinations(target):
            continue
        parent: Any = state
        for key in path[:-1]:
            parent = parent.get(key) if isinstance(parent, Mapping) else None
        if not isinstance(parent, dict) or path[-1] not in parent:
            raise plan_error(
                name_of(path), "no tensor of its kind is stored there; leave it out of `into`"
            )
        fill(target, parent[path[-1]], name_of(path))
        if is_composite(target):
            parent[path[-1]] = target


def encode_state_dict(state: Mapping[Any, Any]) -> Encoded:
    tensors, leaves = _part(state)
    named = [one for name, one in tensors.items() if not name.startswith(_LISTED)]
    library = "torch" if any(_library_of(one) == "torch" for one in named) else "numpy"
    if tensors.keys() != state.keys():
        pickled = cloudpickle.dumps(leaves)
        tensors[_LEAVES + hashlib.sha256(pickled).hexdigest()] = pickled
    return Encoded(tensors, f"{library} dict", [(path, one[0]) for path, one in leaves if one])


def decode_state_dict(
    fetched: Fetched, format: str, filled: Mapping[str, Any], ignore: Sequence[str] = ()
) -> dict[Any, Any]:
    pickles = [fetched.pop(name) for name in list(fetched) if name.startswith(_LEAVES)]
    tensors = {name: one for name, one in filled.items() if not name.startswith(_LISTED)}
    tensors |= {
        name: _restore(one, format) for name, one in fetched.items() if not name.startswith(_LISTED)
    }
    writers = [pickle.loads(one.lend_bytes()) for one in pickles]
    placed = {name_of(path) for leaves in writers for path, leaf in leaves if leaf is None}
    # A writer of a flat dict of tensors lists no leaves.
    writers.append([((name,), None) for name in tensors if name not in placed])
    leaves, conflicts = merge(writers)
    ignored = GlobSet(ignore)
    for name in map(name_of, conflicts):
        if name not in ignored:
            raise mismatch(
                name,
                "the writers put different values for it; give each writer's a name of its own, "
                "or name it in `ignore`",
            )

    def put_back(value: Any, _: str) -> Any:
        if not isinstance(value, _Listed):
            return value
        if value.name in filled:
            return filled[value.name]
        return value.restore(fetched[value.name])

    state: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        if leaf is None and name_of(path) not in tensors:
            continue
        parent = state
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = replaced(leaf[0], "", put_back) if leaf else tensors[name_of(path)]
    return state


def decode_value(key: str, fetched: Fetched, format: str) -> Any:
    if format == "pickle":
        pickled = fetched.pop(_PICKLE).lend_bytes()
        return unpickle_with(pickled, [(one, name[-1] == "t") for name, one in fetched.items()])
    if list(fetched) == [key] and not format.endswith(" dict"):
        return _restore(fetched[key], format)
    return decode_state_dict(fetched, format, {})


def ranges_of(part: Any) -> list[tuple[int, int]]:
    slices = part if isinstance(part, tuple) else () if part is None else (part,)
    if not all(isinstance(one, slice) and one.step in (None, 1) for one in slices):
        raise ArgumentError(f"the part is {part!r}; use slices with no step, as in np.s_[2:4, :8]")

    def bound(index: Any, default: int) -> int:
        return default if index is None else max(-_END, min(operator.index(index), _END))

    return [(bound(one.start, 0), bound(one.stop, _END)) for one in slices]
