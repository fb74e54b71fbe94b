"""Python's values as the store's named tensors, and back."""

import hashlib
import operator
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from . import _core
from ._errors import ArgumentError
from ._messages import pickle_apart, unpickle_with
from ._tensors import is_torch, to_array, to_torch, to_usual
from ._weights import LocalShard, is_dtensor

# What a state dict has besides tensors with text for names.
REST = "$rest/*"
_PICKLE = "$pickle"
_END = 2**63 - 1

Path = tuple[Any, ...]
Fetched = dict[str, _core.Tensor]


class Encoded(NamedTuple):
    tensors: dict[str, Any]
    format: str


class Pickled:
    """Keeps a value in one piece, whatever is in it. Unpickling gives the value itself."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._value], 0)


def is_tensor(value: object) -> bool:
    """Also a shard of one, or a list of its shards."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(one, LocalShard) for one in value)
    if isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        array: Any = value
        is_plain = array.dtype.isnative and not hasattr(array, "mask")
        return bool(is_plain and _core.has_dtype(array.dtype.name))
    return isinstance(value, LocalShard) or hasattr(type(value), "__dlpack__")


def _library_of(value: Any) -> str:
    first = value[0] if isinstance(value, list | tuple) else value
    return (
        "torch" if is_torch(first.tensor if isinstance(first, LocalShard) else first) else "numpy"
    )


def _restore(memory: _core.Tensor, format: str) -> Any:
    library = format.removesuffix(" dict")
    return {"torch": to_torch, "numpy": to_array}.get(library, to_usual)(memory)


def _is_spare_replica(value: Any) -> bool:
    if not is_dtensor(value):
        return False
    coordinates = value.device_mesh.get_coordinate() or ()
    return any(at and how.is_replicate() for at, how in zip(coordinates, value.placements))  # noqa: B905


def without_spare_replicas(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in tensors.items() if not _is_spare_replica(one)}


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
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _name_of(path: Path) -> str:
    return ".".join(map(str, path))


def flatten(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Its tensors, with dots between the keys of nested dicts."""
    tensors = {}
    for path, value in _leaves(state):
        if is_tensor(value):
            if (name := _name_of(path)) in tensors:
                raise ArgumentError(f"two tensors go by '{name}'; rename one")
            if name.startswith(REST[:-1]):
                raise ArgumentError(f"names that begin with {REST[:-1]} are reserved; rename it")
            tensors[name] = value
    return tensors


def _hides_tensors(value: Any) -> bool:
    inside = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, list | tuple | Mapping) and any(
        is_tensor(one) or _hides_tensors(one) for one in inside
    )


def destinations(state: Mapping[Any, Any]) -> dict[str, Any]:
    for path, value in _leaves(state):
        if not is_tensor(value) and _hides_tensors(value):
            raise ArgumentError(
                f"'{_name_of(path)}' has tensors in a list, which cannot be filled in place; use a "
                "dict, or leave it out and take it from the result"
            )
    return flatten(state)


def encode_state_dict(state: Mapping[Any, Any]) -> Encoded:
    tensors = flatten(state)
    library = "torch" if any(_library_of(one) == "torch" for one in tensors.values()) else "numpy"
    if tensors.keys() != state.keys():
        rest = cloudpickle.dumps(
            [(path, None if is_tensor(one) else [one]) for path, one in _leaves(state)]
        )
        tensors[REST[:-1] + hashlib.sha256(rest).hexdigest()] = rest
    return Encoded(tensors, f"{library} dict")


def decode_state_dict(fetched: Fetched, format: str, filled: Mapping[str, Any]) -> dict[Any, Any]:
    rests = [fetched.pop(name) for name in list(fetched) if name.startswith(REST[:-1])]
    tensors = {**filled, **{name: _restore(one, format) for name, one in fetched.items()}}
    state: dict[Any, Any] = {}
    placed = set()
    for rest in rests:
        for path, other in pickle.loads(rest.lend_bytes()):
            if other is None and _name_of(path) not in tensors:
                continue
            parent = state
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = tensors[_name_of(path)] if other is None else other[0]
            placed.add(_name_of(path))
    return state | {name: one for name, one in tensors.items() if name not in placed}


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
