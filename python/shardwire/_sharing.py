"""Moving tensors that exist into shareable memory."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from . import _core
from ._errors import ArgumentError, Error
from ._storage import fields_offset
from ._tensors import is_torch
from ._weights import is_wrapper_subclass, local_tensor, parts_of, parts_of_module
from ._wrappers import is_module

T = TypeVar("T")


def _named_tensors(weights: Any) -> Iterator[tuple[str, Any]]:
    if is_torch(weights):
        yield "", weights
    elif is_module(weights):
        for path, part in parts_of_module(weights):
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                if tensor is not None:
                    yield f"{path}.{name}".lstrip("."), tensor
    elif isinstance(weights, Mapping):
        yield from weights.items()
    else:
        raise TypeError(
            f"a {type(weights).__name__} cannot be shared; pass a module, a PyTorch tensor or a "
            "dict of tensors"
        )


def _host_storages(name: str, value: Any) -> Iterator[Any]:
    import torch

    for tensor in map(local_tensor, parts_of(value)):
        if not is_torch(tensor):
            raise TypeError(
                f"tensor '{name}': only PyTorch tensors can be moved into shareable memory; "
                "allocate it with sw.empty"
            )
        if is_wrapper_subclass(tensor):
            for inner in getattr(tensor, "__tensor_flatten__", lambda: [[]])()[0]:
                yield from _host_storages(name, getattr(tensor, inner))
        elif tensor.is_cpu and tensor.layout == torch.strided:
            if torch.nn.parameter.is_lazy(tensor):
                continue
            storage = tensor.untyped_storage()
            # Other processes, or a GPU, count on such memory staying where it is.
            is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
            if storage.nbytes() and not (storage.is_shared() or is_pinned):
                storage.data_ptr()  # This gives a lazy clone memory of its own.
                yield storage


def share(weights: T) -> T:
    """Moves existing PyTorch tensors into shareable host memory, in place.

    Other processes on this host can then map them, which is the fastest path. Values, tied weights
    and views are kept, so optimizers and wrappers such as FSDP go on working. Call it before you
    make a `Publisher`, a `Subscriber` or a `Buffer` for the tensors.

    ```python
    import torch
    import shardwire as sw

    model = torch.nn.Linear(4, 4)
    weight, values = model.weight, model.weight.clone()
    sw.share(model)
    assert model.weight is weight and torch.equal(weight, values)
    ```

    Tensors on a GPU, in pinned memory or in PyTorch's own shared memory stay where they are. As
    after `share_memory_()`, other libraries' views of the old memory no longer follow the tensor:
    an array from `.numpy()` keeps the old values, and one from DLPack must not be used again.

    Args:
        weights: A module, a dict of tensors, or one tensor.

    Returns:
        The same `weights`.

    Raises:
        ArgumentError: A publisher, subscriber or buffer is using one of the tensors.
        TypeError: A value is not a PyTorch tensor.
        LimitError: There is not enough memory.
        Error: Shardwire does not recognise the storages of this version of PyTorch.

    Threads:
        Any thread may call it, while no other thread uses the tensors. It holds the GIL while it
        copies them.
    """
    found: dict[int, tuple[str, Any]] = {}
    for name, value in _named_tensors(weights):
        for storage in _host_storages(name, value):
            found.setdefault(storage._cdata, (name, storage))
    if not found:
        return weights
    if (offset := fields_offset()) is None:
        raise Error("this PyTorch's storages cannot be moved; upgrade Shardwire, or use sw.empty")
    names, storages = zip(*found.values(), strict=True)
    if (busy := _core.move_to_shareable(list(storages), offset)) is not None:
        raise ArgumentError(
            f"tensor '{names[busy]}': a Publisher, Subscriber or Buffer is using its memory; call "
            "share before making that"
        )
    return weights
