"""Other libraries' tensors as Shardwire's, and back, with no copy."""

import functools
import importlib.util
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import _core
from ._errors import ArgumentError

_DLPACK_GPUS = (2, 13)
_DLPACK_DEFAULT_STREAM = 1


def is_torch(value: object) -> bool:
    """Imports nothing: no tensor is PyTorch's unless somebody else has imported that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class Borrowed(NamedTuple):
    memory: _core.Tensor
    torch_gpu: int | None = None


def _borrow_any(tensor: Any) -> Borrowed:
    if isinstance(tensor, Borrowed):
        return tensor
    if is_torch(tensor):
        return _borrow_torch(tensor)
    if hasattr(tensor, "__dlpack__"):
        try:
            return Borrowed(_core.Tensor.borrow(_capsule_of(tensor)))
        except BufferError as refusal:
            reason = f"this tensor cannot be shared ({refusal}); convert it first"
    else:
        reason = (
            f"{type(tensor).__name__} is not a tensor; pass a PyTorch tensor, a NumPy array, or "
            "another object with DLPack or the buffer protocol"
        )
    try:
        memory = memoryview(tensor)
    except (TypeError, ValueError):
        raise TypeError(reason) from None
    return Borrowed(_core.Tensor.borrow(memory))


@functools.cache
def _dtype_number(dtype: Any) -> int | None:
    return _core.dtype_number(str(dtype).removeprefix("torch."))


@functools.lru_cache(maxsize=16)
def _torch_if_own(kind: Any) -> Any:
    """PyTorch, if this is one of its two usual classes of tensors."""
    torch: Any = sys.modules.get("torch")
    is_tensor = issubclass(kind, getattr(torch, "Tensor", ()))
    return torch if is_tensor and kind in (torch.Tensor, torch.nn.Parameter) else None


def borrow(tensor: Any) -> Borrowed:
    """Quick for PyTorch's own classes. Whatever needs an explanation takes the general way."""
    kind: Any = type(tensor)
    if (torch := _torch_if_own(kind)) is None:
        return _borrow_any(tensor)
    if tensor.is_cpu:
        gpu = None
    elif tensor.is_cuda:
        gpu = tensor.get_device()
    else:
        return _borrow_any(tensor)
    if (
        tensor.layout is not torch.strided
        or (number := _dtype_number(tensor.dtype)) is None
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return _borrow_any(tensor)
    storage = tensor.untyped_storage()
    memory = _core.Tensor.of_storage(
        storage,
        storage.data_ptr(),
        storage.nbytes(),
        number,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        -1 if gpu is None else gpu,
    )
    # A named tuple's own constructor takes twice as long.
    return _borrow_any(tensor) if memory is None else tuple.__new__(Borrowed, (memory, gpu))


def _capsule_of(tensor: Any) -> object:
    on_gpu = tensor.__dlpack_device__()[0] in _DLPACK_GPUS
    stream = _DLPACK_DEFAULT_STREAM if on_gpu else None
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
    except TypeError:
        return tensor.__dlpack__(stream=stream)


def why_not_plain(tensor: Any) -> str | None:
    """Why a PyTorch tensor's values are not simply its memory."""
    import torch

    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__} has no memory of its own; pass the local tensor in it"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized; pass the dense tensors that it is made of"
    if tensor.is_conj() or tensor.is_neg():
        return "it is conjugated or negated lazily; call resolve_conj() and resolve_neg()"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"it is on {tensor.device}; move it to the CPU or an NVIDIA GPU"
    if tensor.numel() and _end_in_storage(tensor) > tensor.untyped_storage().nbytes():
        return "its storage has been freed or shrunk; allocate it first"
    return None


def _end_in_storage(tensor: Any) -> int:
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    return int((tensor.storage_offset() + span) * tensor.element_size())


def _borrow_torch(tensor: Any) -> Borrowed:
    from torch.utils.dlpack import to_dlpack

    if reason := why_not_plain(tensor):
        raise ArgumentError(reason)
    # Detached, it keeps this storage even if the tensor is given another.
    memory = _core.Tensor.borrow(to_dlpack(tensor.detach()))
    return Borrowed(memory, memory.gpu)


def note_write(tensor: Any) -> None:
    """Raises a PyTorch tensor's `_version` as `copy_` does, for autograd and for caches."""
    kind: Any = type(tensor)
    if _torch_if_own(kind) or is_torch(tensor):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def current_stream(torch_gpus: Iterable[int | None]) -> int:
    """The stream to wait for. An operation takes one, so those of further GPUs are drained here."""
    gpus = sorted(gpu for gpu in torch_gpus if gpu is not None)
    if not gpus:
        return 0
    import torch

    first, *others = [torch.cuda.current_stream(gpu) for gpu in gpus]
    for stream in others:
        stream.synchronize()
    return int(first.cuda_stream)


def to_torch(memory: _core.Tensor) -> Any:
    import torch

    return torch.from_dlpack(memory.lend().__dlpack__())


def to_array(memory: _core.Tensor) -> Any:
    """NumPy's if that can hold it, or else PyTorch's, or else whatever has DLPack."""
    only_torch = memory.gpu is not None or memory.dtype.startswith(("bfloat", "float8", "float4"))
    if not only_torch and importlib.util.find_spec("numpy"):
        import numpy

        return numpy.frombuffer(memory.lend_bytes(), memory.dtype).reshape(memory.shape)
    return to_torch(memory) if importlib.util.find_spec("torch") else memory.lend()


def to_usual(memory: _core.Tensor) -> Any:
    return to_torch(memory) if "torch" in sys.modules else to_array(memory)


def dtype_name(dtype: Any) -> str:
    """Takes a name, or a dtype of PyTorch's or NumPy's, and gives PyTorch's name for it."""
    if isinstance(dtype, type) and "numpy" in sys.modules:
        dtype = sys.modules["numpy"].dtype(dtype)
    return _core.dtype_name(str(dtype).removeprefix("torch."))


def empty(shape: int | Sequence[int], dtype: Any = "float32") -> Any:
    """Allocates an uninitialised tensor in shareable host memory.

    Other processes on this host can map such memory, which is the fastest path between them. For
    tensors that already exist, use `share`.

    Args:
        shape: The size of each dimension, or one size.
        dtype: A PyTorch dtype, a NumPy dtype, or a name such as `"float32"`.

    Returns:
        A `torch.Tensor` for a PyTorch dtype, or for a name that NumPy lacks, such as `"bfloat16"`.
            Otherwise a NumPy array, or a `torch.Tensor` if NumPy is not installed. If no installed
            library can hold the tensor, it is an object that supports DLPack.

    Raises:
        ArgumentError: The dtype is unknown, or the shape is invalid.
        LimitError: There is not enough memory.

    Threads:
        Any thread may call it.
    """
    sizes = [operator.index(one) for one in (shape if isinstance(shape, Iterable) else [shape])]
    memory = _core.Tensor.allocate(dtype_name(dtype), sizes, -1)
    return to_torch(memory) if type(dtype).__module__ == "torch" else to_array(memory)
