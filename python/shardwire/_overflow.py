"""The core's check that no finite value becomes infinite, for casts by PyTorch and NumPy."""

import sys
from typing import Any

from ._errors import ArgumentError
from ._tensors import is_torch
from ._weights import is_wrapper_subclass, local_tensor

_NAMES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


def _name_of(dtype: Any) -> str | None:
    return _NAMES.get(str(dtype).removeprefix("torch."))


def _narrows(source: Any, target: Any) -> bool:
    order = list(_NAMES.values())
    wide, narrow = _name_of(source.dtype), _name_of(target.dtype)
    return wide is not None and narrow is not None and order.index(narrow) < order.index(wide)


def _in_torch(source: Any, dtype: Any) -> Any:
    torch = sys.modules["torch"]
    values = torch.as_tensor(local_tensor(source)).detach()
    if values.is_meta or not values.numel():
        return []
    if values.is_nested:
        values = torch.cat([row.flatten() for row in values.unbind()])
    elif values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    elif is_wrapper_subclass(values):
        values = torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)
    # This first look takes no memory, and nearly always settles it.
    if values.numel() and torch.stack(values.aminmax()).to(dtype).isfinite().all():
        return []
    return values[values.to(dtype).isinf() & values.isfinite()]


def _in_numpy(source: Any, dtype: Any) -> Any:
    numpy = sys.modules["numpy"]
    values = source.numpy(force=True) if is_torch(source) else source
    with numpy.errstate(over="ignore"):
        return values[numpy.isinf(values.astype(dtype)) & numpy.isfinite(values)]


def overflow_of(source: Any, target: Any) -> float | None:
    """A finite value of `source` that would be infinite in `target`."""
    if not _narrows(source, target):
        return None
    found = (_in_torch if is_torch(target) else _in_numpy)(source, target.dtype)
    return float(found[0]) if len(found) else None


def overflow_error(tensor: str, value: float, target: Any) -> ArgumentError:
    failure = ArgumentError(
        f"tensor '{tensor}': its value {value} would become infinite as {_name_of(target.dtype)}; "
        "choose a dtype with a wider range"
    )
    failure.tensor = tensor
    return failure


def check_cast(name: str, source: Any, target: Any) -> None:
    if (value := overflow_of(source, target)) is not None:
        raise overflow_error(name, value, target)
