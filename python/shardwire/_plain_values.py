"""What several writers put beside their tensors, as one set of values."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from ._errors import MismatchError
from ._tensors import is_torch

Path = tuple[Any, ...]
# None stands for a tensor, and a list holds any other value.
Leaf = list[Any] | None

_LONGEST_TEXT = 100


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def is_empty_dict(value: Any) -> bool:
    """A `TensorDict` has no truth value, and its length is that of its batch."""
    return isinstance(value, Mapping) and not any(True for _ in value.keys())  # noqa: SIM118


def mismatch(name: str, cause: str) -> MismatchError:
    failure = MismatchError(f"'{name}': {cause}")
    failure.tensor, failure.tensors = name, [name]
    return failure


def are_named_groups(path: Path, value: Any) -> bool:
    """Whether these are an optimizer's groups, with names for their parameters.

    Numbers would mean other parameters on each writer, and so cannot be merged.
    """
    return (
        path[-1] == "param_groups"
        and isinstance(value, list)
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and all(isinstance(name, str) for name in group["params"])
            for group in value
        )
    )


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in group.items() if key not in ("params", "param_names")}


def _text_of(value: Any) -> str:
    """Equal for equal values in any process, which a pickle is not."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    if type(value) in (list, tuple):
        return f"[{', '.join(map(_text_of, value))}]"
    if type(value) is dict:
        items = sorted(f"{_text_of(key)}: {_text_of(one)}" for key, one in value.items())
        return f"{{{', '.join(items)}}}"
    raise ValueError


def texts_to_agree_on(leaves: Iterable[tuple[Path, Any]]) -> dict[str, str]:
    """Lets the store refuse a put whose simple values `merge` would refuse to a reader."""
    values = {}
    for path, value in leaves:
        if are_named_groups(path, value):
            for group in value:
                for name in group["params"]:
                    values[name_of((*path, name))] = _settings_of(group)
        elif not is_empty_dict(value):
            values[name_of(path)] = value
    texts = {}
    for name, value in values.items():
        try:
            text = _text_of(value)
        except (ValueError, RecursionError):
            continue
        tail = text[_LONGEST_TEXT:].encode()
        texts[name] = text[:_LONGEST_TEXT] + (hashlib.sha256(tail).hexdigest() if tail else "")
    return texts


def _are_equal_tensors(left: Any, right: Any) -> bool:
    if left.is_nested and right.is_nested:
        return _are_equal(left.unbind(), right.unbind())
    if left.is_nested or right.is_nested or (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    left, right = left.to_dense(), right.to_dense()
    return bool(((left == right) | ((left != left) & (right != right))).all())


def _are_equal(left: Any, right: Any) -> bool:
    # A class that was pickled by value is another one for each writer.
    if type(left).__qualname__ != type(right).__qualname__:
        return False
    if is_torch(left):
        return _are_equal_tensors(left, right)
    if cloudpickle.dumps(left) == cloudpickle.dumps(right):
        return True
    if isinstance(left, Mapping):
        keys = set(left.keys())
        return keys == set(right.keys()) and all(_are_equal(left[key], right[key]) for key in keys)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(_are_equal, left, right))
    try:
        if (left == right) is True:
            return True
    except (RuntimeError, TypeError, ValueError):
        pass  # It holds tensors, whose comparison has no truth value.
    if hasattr(left, "tolist"):
        return _are_equal(left.tolist(), right.tolist())
    if isinstance(left, str | bytes | int | float | set | frozenset) or callable(left):
        return False
    return _are_equal(_state_of(left), _state_of(right))


def _state_of(value: Any) -> list[Any]:
    """What pickle would make the object of."""
    _, arguments, *rest = value.__reduce_ex__(4)
    arguments = [one for one in arguments if one is not type(value)]
    return [arguments, *rest[:1], *(list(items or ()) for items in rest[1:3])]


def _merged_groups(lists: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]] | None:
    """Groups in the same place with the same settings become one. None if a parameter has two."""
    merged: list[tuple[int, dict[str, Any]]] = []
    group_of: dict[str, dict[str, Any]] = {}
    # Sorted, so that the result does not depend on which writer came first.
    for groups in sorted(lists, key=lambda one: [group["params"] for group in one]):
        for place, group in enumerate(groups):
            settings = _settings_of(group)
            lists_in = [key for key in group if key not in settings]
            alike = [
                (at, one)
                for at, one in merged
                if one.keys() == group.keys() and _are_equal(_settings_of(one), settings)
            ]
            known = {id(group_of[name]) for name in group["params"] if name in group_of}
            if not known <= {id(one) for _, one in alike}:
                return None
            new = [i for i, name in enumerate(group["params"]) if name not in group_of]
            own = next((one for at, one in alike if at == place), None)
            if own is None and (new or not known):
                own = group | {key: [] for key in lists_in}
                merged.append((place, own))
            if own is not None:
                for key in lists_in:
                    own[key] += [group[key][i] for i in new]
                group_of.update((group["params"][i], own) for i in new)
    return [group for _, group in sorted(merged, key=lambda one: one[0])]


def _are_same(left: Leaf, right: Leaf) -> bool:
    try:
        return left is right or _are_equal(left, right)
    except RecursionError:
        return False


def merge(writers: Iterable[Iterable[tuple[Path, Leaf]]]) -> tuple[dict[Path, Leaf], list[Path]]:
    """Gives the leaves of all writers, and the paths at which they contradict each other."""
    given: dict[Path, list[Leaf]] = {}
    for leaves in writers:
        for path, leaf in leaves:
            given.setdefault(path, []).append(leaf)
    parents = {path[:length] for path in given for length in range(1, len(path))}
    merged: dict[Path, Leaf] = {}
    conflicts = []
    for path, (first, *others) in given.items():
        values = [None if one is None else one[0] for one in (first, *others)]
        if path in parents:
            if not all(map(is_empty_dict, values)):
                conflicts.append(path)
        elif all(_are_same(first, one) for one in others):
            merged[path] = first
        elif all(are_named_groups(path, one) for one in values) and (
            groups := _merged_groups([one for one in values if one is not None])
        ):
            merged[path] = [groups]
        else:
            conflicts.append(path)
    return merged, conflicts
