"""Arguments and results. Between Python processes they are pickled, and otherwise plain values."""

import functools
import hashlib
import io
import pickle
import socket
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle

from . import _core, _runtime
from ._aliases import Aliases, as_kind, is_plain_array
from ._buffers import Handle
from ._errors import Error
from ._sync import PublisherHandle
from ._tensors import Borrowed, borrow, current_stream, is_torch, to_torch, why_not_plain

# Larger messages travel one-sided.
INLINE_LIMIT = 256 << 10
# A pickle stays on the link up to this size, since only the link is always encrypted.
_LARGEST_PICKLE_ON_LINK = 4 << 20
_SMALLEST_BUFFER_APART = 1024
_ATOMS = {type(None), bool, int, float, str, bytes}


class Packed(NamedTuple):
    value: Any
    attachment: _core.Attachment | None = None


def _rebuild_tensor(memory: _core.Tensor, requires_grad: bool, is_parameter: bool) -> Any:
    return as_kind(to_torch(memory), requires_grad, is_parameter)


def _is_plain_tensor(value: Any) -> bool:
    if not is_torch(value):
        return False
    torch = sys.modules["torch"]
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and not vars(value)
        and not why_not_plain(value)
        and _core.has_dtype(str(value.dtype).removeprefix("torch."))
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets the memory of tensors and arrays apart, as pickle's out-of-band buffers."""

    def __init__(self, file: io.BytesIO, aliases: Aliases | None = None) -> None:
        # The callback holds no reference to this, which would leave a cycle to be collected.
        apart: list[tuple[Borrowed, bool]] = []
        marks: dict[int, tuple[pickle.PickleBuffer, Borrowed]] = {}

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if id(buffer) in marks:
                apart.append((marks[id(buffer)][1], True))
            elif (raw := buffer.raw()).nbytes >= _SMALLEST_BUFFER_APART:
                apart.append((borrow(raw), False))
            else:
                return True
            return False

        super().__init__(file, protocol=5, buffer_callback=stays_inside)
        self.apart, self._marks, self._aliases = apart, marks, aliases
        self.views: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        is_tensor = _is_plain_tensor(value)
        if is_tensor or is_plain_array(value):
            self.views.append(value)
            if self._aliases and (as_view := self._aliases.reduce(value)):
                return as_view
        if is_tensor:
            mark = pickle.PickleBuffer(bytearray())
            self._marks[id(mark)] = mark, borrow(value)
            is_parameter = type(value) is sys.modules["torch"].nn.Parameter
            return _rebuild_tensor, (mark, value.requires_grad, is_parameter)
        return super().reducer_override(value)


def is_pickled(value: object) -> bool:
    return type(value) is dict and "$python" in value


def pickle_apart(value: object) -> tuple[memoryview, list[tuple[Borrowed, bool]]]:
    """Also gives the memory that it refers to: each piece, and whether it is a typed tensor."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    # Only now is it known which tensors share memory, so such a value is pickled twice.
    if len(pickler.views) > 1 and (aliases := Aliases(pickler.views)):
        first, file = pickler, io.BytesIO()
        pickler = _Pickler(file, aliases)
        pickler.dump(value)
        del first  # Its views lived this long, so that no new tensor could have one's address.
    return file.getbuffer(), pickler.apart


def unpickle_with(pickled: Any, pieces: Iterable[tuple[_core.Tensor, bool]]) -> Any:
    buffers: list[Any] = [
        piece if is_tensor else memoryview(piece.lend_bytes()) for piece, is_tensor in pieces
    ]
    return pickle.loads(pickled, buffers=buffers)


@functools.cache
def _is_this_host(address: str) -> bool:
    """Only a host's own addresses can be bound."""
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _is_simple(value: Any, depth: int = 3) -> bool:
    """Whether it is just a few numbers and strings, which plain `pickle` is quicker with."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is dict:
        value = (*value, *value.values()) if len(value) <= 16 else None
    elif kind not in (tuple, list) or len(value) > 32:
        return False
    if value is None or depth == 0:
        return False
    for one in value:  # noqa: SIM110, since a generator would take twice as long.
        if not _is_simple(one, depth - 1):
            return False
    return True


def pack(
    value: object,
    inline_limit: int = INLINE_LIMIT,
    *,
    to: _core.ActorMesh | _core.ProcMesh | None = None,
) -> Packed:
    """Copies, so the tensors may change as soon as this returns."""
    if _is_simple(value) and len(simple := pickle.dumps(value, 5)) <= _LARGEST_PICKLE_ON_LINK:
        return Packed({"$python": simple})
    pickled, apart = pickle_apart(value)
    if not apart and len(pickled) <= _LARGEST_PICKLE_ON_LINK:
        return Packed({"$python": bytes(pickled)})
    pieces = [piece for piece, _ in apart]
    typed = [is_tensor for _, is_tensor in apart]
    size = len(pickled) + sum(one.memory.nbytes for one in pieces)
    if size <= inline_limit and all(one.torch_gpu is None for one in pieces):
        inline = [[memory.dtype, memory.shape, memory.to_bytes()] for memory, _ in pieces]
        return Packed({"$python": bytes(pickled), "typed": typed, "inline": inline})
    if len(pickled) <= _LARGEST_PICKLE_ON_LINK:
        on_link: dict[str, Any] = {"$python": bytes(pickled)}
    else:  # Whoever could change it on the way could run code here.
        on_link = {"$python": None, "sha256": hashlib.sha256(pickled).digest()}
        pieces.append(borrow(pickled))
    streams = [(memory, current_stream([gpu])) for memory, gpu in pieces]
    is_for_other_hosts = to is not None and not all(map(_is_this_host, to.hosts))
    attachment = _core.Attachment.pack(_runtime.current().native, streams, is_for_other_hosts)
    return Packed(on_link | {"typed": typed}, attachment)


def unpack(value: Mapping[str, Any], pieces: list[_core.Tensor]) -> Any:
    if "typed" not in value:
        return pickle.loads(value["$python"])
    pickled = value["$python"] or pieces.pop().lend_bytes()
    if "sha256" in value and hashlib.sha256(pickled).digest() != value["sha256"]:
        raise Error("a large message was changed on the way; check the network, or set encrypt=all")
    pieces += [_core.Tensor.from_bytes(*one) for one in value.get("inline", [])]
    return unpickle_with(pickled, zip(pieces, value["typed"], strict=True))


def to_plain(value: Any) -> Any:
    """For C++ and the REPL."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, Handle):
        return {"$handle": value.to_bytes().hex()}
    if isinstance(value, PublisherHandle):
        return {"$publisher": value.to_bytes().hex()}
    if isinstance(value, Mapping):
        return {str(key): to_plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain(one) for one in value]
    if hasattr(type(value), "_to_plain"):
        return value._to_plain()
    if hasattr(type(value), "tolist"):
        return to_plain(value.tolist())
    raise TypeError(
        f"C++ and the REPL cannot be sent a {type(value).__name__}; use numbers, text, lists, "
        "dicts, handles and meshes"
    )


plain_readers: dict[str, Callable[[Any], Any]] = {
    "$handle": lambda value: Handle.from_bytes(bytes.fromhex(value["$handle"])),
    "$publisher": lambda value: PublisherHandle.from_bytes(bytes.fromhex(value["$publisher"])),
}
"""By the one key of a value's dict. A class with `_to_plain` adds its own."""


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [from_plain(one) for one in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (read := plain_readers.get(next(iter(value)))):
        return read(value)
    return {key: from_plain(one) for key, one in value.items()}
