"""Tensors inside lists, tuples and dicts: finding them, and filling them from a value."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import plan_error
from ._overflow import check_cast
from ._tensors import is_torch
from ._weights import LocalShard, is_dtensor, parts_of


def is_composite(value: Any) -> bool:
    """Whether it is a nested, sparse or quantized tensor, which consists of several dense ones."""
    return (
        is_torch(value)
        and parts_of(value)[0] is value
        and bool(
            value.is_nested or value.is_quantized or value.layout != sys.modules["torch"].strided
        )
    )


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def replaced(
    value: Any, name: str, replace: Callable[[Any, str], Any], around: tuple[int, ...] = ()
) -> Any:
    """A copy in which `replace` has had each item, and its name such as `parts[0]['w']`.

    What has no changed item is not copied. Containers of other types are not entered.
    """
    if value is None or type(value) in (bool, int, float, str, bytes) or id(value) in around:
        return value
    if (new := replace(value, name)) is not value:
        return new
    kind = type(value)
    is_named_tuple = isinstance(value, tuple) and hasattr(kind, "_make")
    if kind in (dict, OrderedDict):
        old = value
    elif kind in (list, tuple) or is_named_tuple:
        old = dict(enumerate(value))
    else:
        return value
    around = (*around, id(value))
    items = {key: replaced(one, f"{name}[{key!r}]", replace, around) for key, one in old.items()}
    if all(one is old[key] for key, one in items.items()):
        return value
    if kind in (dict, OrderedDict):
        return kind(items)
    return kind._make(items.values()) if is_named_tuple else kind(items.values())


def _is_destination(value: Any) -> bool:
    return is_torch(value) or is_array(value) or isinstance(value, LocalShard)


def has_destinations(value: Any, around: tuple[int, ...] = ()) -> bool:
    if not isinstance(value, list | tuple | Mapping) or id(value) in around:
        return _is_destination(value)
    inside = value.values() if isinstance(value, Mapping) else value
    return any(has_destinations(one, (*around, id(value))) for one in inside)


def _shape_of(tensor: Any) -> list[Any]:
    if is_torch(tensor) and tensor.is_nested:
        return [list(row.shape) for row in tensor.unbind()]
    return list(tensor.shape)


def _pairs(into: Any, found: Any, name: str) -> list[tuple[Any, Any]]:
    """Each tensor of `into`, with the one in its place in `found`."""
    if into is found or not has_destinations(into):
        return []
    if isinstance(into, LocalShard) or is_dtensor(into):
        raise plan_error(
            name,
            "it was pickled, and cannot fill a shard; store it with put_state_dict",
        )
    if _is_destination(into):
        if not (is_torch(found) or is_array(found)):
            raise plan_error(
                name, f"a {type(found).__name__} is stored there; call get without `into`"
            )
        if _shape_of(into) != _shape_of(found):
            raise plan_error(
                name,
                f"it has shape {_shape_of(found)}, not {_shape_of(into)}; give `into` that shape, "
                "or call get without `into`",
            )
        check_cast(name, found, into)
        return [(into, found)]
    if isinstance(into, Mapping):
        items, keys = list(into.items()), set(found.keys() if isinstance(found, Mapping) else ())
    else:
        items = list(enumerate(into))
        keys = set(range(len(found) if isinstance(found, list | tuple) else 0))
    pairs = []
    for key, one in items:
        if key in keys:
            pairs += _pairs(one, found[key], f"{name}[{key!r}]")
        elif has_destinations(one):
            raise plan_error(f"{name}[{key!r}]", "nothing is stored there; leave it out of `into`")
    return pairs


def fill(into: Any, found: Any, name: str) -> None:
    """Copies into the tensors of `into`, and writes none unless all have their match."""
    for target, source in _pairs(into, found, name):
        if not is_torch(target):
            target[...] = source.numpy(force=True) if is_torch(source) else source
            continue
        torch = sys.modules["torch"]
        with torch.no_grad():
            if (
                target.is_nested
            ):  # PyTorch copies a jagged tensor only to one with its very offsets.
                for row, values in zip(target.unbind(), source.unbind(), strict=True):
                    row.copy_(values)
            else:
                target.copy_(torch.as_tensor(source))
