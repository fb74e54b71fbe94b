"""Registered memory, its views and its descriptors, as PyTorch's transports have them."""

import builtins
import operator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from .._buffers import Buffer, Handle
from .._errors import ArgumentError, Error
from .._tensors import why_not_plain

ID_BYTES = 16

_FORMAT = b"shardwire-remote-buffer-1:"


class _ByteRange:
    def size(self) -> int:
        raise NotImplementedError

    def _part(self, start: int, stop: int) -> Self:
        raise NotImplementedError

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        """Returns a range of these bytes.

        Args:
            offset: The first byte, counted from the start of this range. By default it is 0.
            length: The number of bytes. By default it is all that follow `offset`.

        Raises:
            ArgumentError: The range does not lie within this one.
        """
        start = 0 if offset is None else operator.index(offset)
        stop = self.size() if length is None else start + operator.index(length)
        if not 0 <= start <= stop <= self.size():
            raise ArgumentError(
                f"the bytes from {start} to {stop} are not within a buffer of {self.size()}; "
                "choose a range within it, and transfer no more bytes than the remote buffer has"
            )
        return self._part(start, stop)

    def __getitem__(self, key: builtins.slice) -> Self:
        if not isinstance(key, builtins.slice):
            raise TypeError(f"a buffer cannot be indexed by {key!r}; use a slice")
        taken = range(self.size())[key]
        if taken.step != 1:
            raise ArgumentError(f"the slice has a step of {taken.step}; leave the step out")
        return self.slice(taken.start, len(taken))


@dataclass(frozen=True)
class RemoteBuffer(_ByteRange):
    """A descriptor of bytes that an endpoint has registered, for its peers to read and write.

    Get one from `to_remote_buffer()` of registered memory, or from `deserialize`. Both
    `slice(offset, length)` and `buffer[start:stop]` give the descriptor of a range of its bytes,
    without asking the owner. A descriptor is valid until the owner unregisters the memory or
    closes.

    Args:
        peer_id: The `peer_id` of the endpoint that owns the memory.
        handle: Shardwire's `Handle` of the bytes.

    Threads:
        It is immutable, so any thread may use it. No method blocks.
    """

    peer_id: str
    handle: Handle

    def size(self) -> int:
        """Returns the number of bytes that the descriptor covers."""
        return self.handle.shape[0]

    def _part(self, start: int, stop: int) -> Self:
        return replace(self, handle=self.handle[start:stop])

    def serialize(self) -> bytes:
        """Returns the descriptor as bytes, for `deserialize` in another process."""
        return _FORMAT + bytes.fromhex(self.peer_id) + self.handle.to_bytes()

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        """Rebuilds a descriptor from its bytes, without contacting the owner.

        Args:
            data: What `serialize` returned.

        Returns:
            The descriptor.

        Raises:
            TypeError: `data` is not `bytes`.
            ArgumentError: `data` is not a serialised Shardwire descriptor.
        """
        if not isinstance(data, bytes):
            raise TypeError(f"a descriptor cannot be a {type(data).__name__}; pass bytes")
        refusal = ArgumentError(
            "these bytes are not a Shardwire descriptor; pass what serialize() returned"
        )
        if not data.startswith(_FORMAT):
            raise refusal
        body = data.removeprefix(_FORMAT)
        try:
            handle = Handle.from_bytes(body[ID_BYTES:])
        except Error as cause:
            raise refusal from cause
        if handle.dtype != "uint8" or len(handle.shape) != 1:
            raise refusal
        return cls(body[:ID_BYTES].hex(), handle)


@dataclass(frozen=True)
class View(_ByteRange):
    memory: "Memory"
    start: int
    stop: int

    def size(self) -> int:
        return self.stop - self.start

    def _part(self, start: int, stop: int) -> Self:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def tensor(self) -> Any:
        return self.memory.as_bytes()[self.start : self.stop]


class MutableView(View):
    writable = True


class Memory:
    """A tensor that peers can read and write until it is unregistered."""

    def __init__(self, tensor: Any, peer_id: str) -> None:
        self.peer_id = peer_id
        self.place = self.place_of(tensor)
        self._tensor = tensor
        self._buffer: Buffer | None = Buffer(_bytes_of(tensor), writable=True)

    @staticmethod
    def place_of(tensor: Any) -> object:
        """It is equal for tensors that are the same bytes."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a {type(tensor).__name__} cannot be registered; pass a torch.Tensor")
        if reason := why_not_plain(tensor):
            raise ArgumentError(f"this tensor cannot be registered, since {reason}")
        if not tensor.is_contiguous():
            raise ArgumentError("this tensor is not contiguous; register one that is")
        return tensor.device, tensor.data_ptr(), tensor.nbytes

    def as_bytes(self) -> Any:
        self._live_buffer()
        return _bytes_of(self._tensor)

    def to_view(self, offset: int | None = None, length: int | None = None) -> View:
        return View(self, 0, len(self.as_bytes())).slice(offset, length)

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> MutableView:
        return MutableView(self, 0, len(self.as_bytes())).slice(offset, length)

    def to_remote_buffer(self, *, timeout: float | None = None) -> RemoteBuffer:
        return RemoteBuffer(self.peer_id, self._live_buffer().handle)

    def drop(self) -> None:
        buffer, self._buffer, self._tensor = self._buffer, None, None
        if buffer:
            buffer.drop()

    def _live_buffer(self) -> Buffer:
        buffer, tensor = self._buffer, self._tensor
        if buffer is None or tensor is None:
            raise RuntimeError("this memory is no longer registered; register the tensor again")
        if (tensor.device, tensor.data_ptr(), tensor.nbytes) != self.place:
            raise RuntimeError(
                "the tensor has been resized or given other storage since it was registered; "
                "register it again"
            )
        return buffer


def _bytes_of(tensor: Any) -> Any:
    # A tensor of one element, or of none, counts as contiguous whatever its strides are.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
