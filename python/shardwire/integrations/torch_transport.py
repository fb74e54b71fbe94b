"""The back end `shardwire` of `torch.distributed._transport`. PyTorch imports it on demand."""

import asyncio
import contextlib
import functools
import math
import os
import threading
import time
from datetime import timedelta
from typing import Any

from .. import _runtime
from .._buffers import Buffer, Handle
from .._errors import ArgumentError, Error
from .._futures import Future
from ._interfaces import interface_of

with interface_of("torch", "2.15 or 2.16"):
    import torch
    from torch.distributed._transport import Transport, Work

from ._torch_memory import ID_BYTES, Memory, MutableView, RemoteBuffer, View

__all__ = ["RemoteBuffer", "ShardwireTransport"]


class _Transfer(Work):  # type: ignore[misc]
    """Once it is completed, with success or not, it no longer uses the local memory."""

    def __init__(self, future: Future[Any], memory: Memory) -> None:
        super().__init__()
        self.future = future
        self.memory = memory

    def when_done(self, callback: Any) -> None:
        if self.future.done():
            callback()
        else:
            _runtime.current().when_done(self.future._native, callback)

    def is_completed(self) -> bool:
        return self.future.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.future.get()
        except Error as failure:
            return failure
        return None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As everywhere in PyTorch, a timeout of zero is none, and one can wait again after it."""
        seconds = _checked(timeout.total_seconds()) if timeout else None
        if seconds and not self.future._wait(seconds):
            raise TimeoutError(
                f"the transfer is still under way after {seconds:g} s; wait again, or close the "
                "transport, before using its memory"
            )
        self.future.get()
        return True

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return []

    def get_future(self) -> Any:
        result = torch.futures.Future()

        def settle() -> None:
            if failure := self.exception():
                result.set_exception(failure)
            else:
                result.set_result([])

        self.when_done(settle)
        return result


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not 0 <= timeout < math.inf:
        raise ArgumentError(f"timeout is {timeout}; give finite seconds from 0 up, or None")
    return timeout


class ShardwireTransport(Transport):  # type: ignore[misc]
    """One endpoint, with any number of peers. `timeout` is the default for its calls."""

    def __init__(self, device: Any = None, *, timeout: float | None = None) -> None:
        super().__init__(device)
        self._default_timeout = _checked(timeout)
        self._id = os.urandom(ID_BYTES)
        # A peer connects by reading this, which proves that it reaches this very endpoint.
        self._id_buffer = Buffer(bytearray(self._id))
        self._peers: set[str] = set()
        self._registered: dict[object, Memory] = {}
        self._pending: set[_Transfer] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    @staticmethod
    def supported() -> bool:
        return True

    @property
    def peer_id(self) -> str:
        return self._id.hex()

    def bind(self, *, timeout: float | None = None) -> bytes:
        self._admit(timeout)
        return self._id_buffer.handle.to_bytes()

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        timeout = self._admit(timeout)
        peer = bytearray(ID_BYTES)
        try:
            reading = Handle.from_bytes(peer_url).read_into(peer, timeout)
        except Error as refusal:
            raise ArgumentError(
                "these bytes name no endpoint of Shardwire's; pass what the peer's bind() gave"
            ) from refusal
        reading.get()
        self._peers.add(peer.hex())
        return 0

    def connected(self) -> bool:
        return bool(self._peers) and not self._is_closed

    def register_memory(self, tensor: Any, *, timeout: float | None = None) -> Memory:
        place = Memory.place_of(tensor)
        self._check_device(tensor.device)
        with self._lock:
            self._admit(timeout)
            if place not in self._registered:
                self._registered[place] = Memory(tensor, self.peer_id)
            return self._registered[place]

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        if not isinstance(memory, Memory) or memory.peer_id != self.peer_id:
            raise TypeError("this memory is not this transport's; pass what register_memory gave")
        with self._lock:
            self._admit(timeout)
            if any(one.memory is memory and not one.is_completed() for one in self._pending.copy()):
                raise RuntimeError("a transfer is using this memory; wait for it first")
            if self._registered.get(memory.place) is memory:
                self._registered.pop(memory.place).drop()

    def read(
        self,
        local_buffer: MutableView,
        remote_buffer: RemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        transfer = self._start(False, local_buffer, remote_buffer, timeout, notification)
        return transfer if async_op else self._finish(transfer)

    def write(
        self,
        local_buffer: View,
        remote_buffer: RemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        transfer = self._start(True, local_buffer, remote_buffer, timeout, notification)
        return transfer if async_op else self._finish(transfer)

    # PyTorch's own coroutines leave the transfer running after a timeout or a cancellation.
    async def read_async(
        self,
        local_buffer: MutableView,
        remote_buffer: RemoteBuffer,
        *,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> None:
        await self._start(False, local_buffer, remote_buffer, timeout, notification).future

    async def write_async(
        self,
        local_buffer: View,
        remote_buffer: RemoteBuffer,
        *,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> None:
        await self._start(True, local_buffer, remote_buffer, timeout, notification).future

    def read_stream(self, *_: Any, **__: Any) -> None:
        # PyTorch would hold the stream until the transfer ends, and the transfer waits for streams.
        raise NotImplementedError(
            "Shardwire enqueues no transfer on a CUDA stream; call read or write, which wait for "
            "the work on the current stream"
        )

    write_stream = read_stream

    def close(self, *, timeout: float | None = None) -> None:
        """Cancels the transfers that outlast `timeout`. Raises the error of one that it awaited."""
        timeout = self._default_timeout if _checked(timeout) is None else timeout
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._lock:
            self._is_closed = True
            pending = [one for one in self._pending.copy() if not one.is_completed()]
        try:
            for transfer in pending:
                with contextlib.suppress(Error):
                    transfer.future.get(max(deadline - time.monotonic(), 0))
        finally:
            with self._lock:
                while self._registered:
                    self._registered.popitem()[1].drop()
                self._id_buffer.drop()
        for transfer in pending:
            transfer.wait()

    async def close_async(self, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.close, timeout=timeout)

    def _admit(self, timeout: float | None) -> float | None:
        """Checks that a call may begin, and gives its timeout."""
        if self._is_closed:
            raise RuntimeError("this transport is closed; make a new one")
        return self._default_timeout if timeout is None else _checked(timeout)

    def _start(
        self,
        is_write: bool,
        local: View,
        remote: RemoteBuffer,
        timeout: float | None,
        notification: bytes | None,
    ) -> _Transfer:
        if notification is not None:
            raise NotImplementedError(
                "Shardwire's transport has no notifications; tell the peer through a Store or a "
                "process group"
            )
        kind, maker = (View, "to_view") if is_write else (MutableView, "to_mutable_view")
        if not isinstance(local, kind) or local.memory.peer_id != self.peer_id:
            raise TypeError(f"local_buffer does not fit; call {maker} on this transport's memory")
        if not isinstance(remote, RemoteBuffer):
            raise TypeError("remote_buffer is not Shardwire's; pass the peer's to_remote_buffer()")
        with self._lock:
            timeout = self._admit(timeout)
            if remote.peer_id not in self._peers:
                raise ArgumentError("the remote buffer's owner is no peer yet; connect to it first")
            handle = remote.slice(0, local.size()).handle
            move = handle.write_from if is_write else handle.read_into
            transfer = _Transfer(move(local.tensor(), timeout), local.memory)
            self._pending.add(transfer)
        transfer.when_done(functools.partial(self._pending.discard, transfer))
        return transfer

    @staticmethod
    def _finish(transfer: _Transfer) -> int:
        transfer.wait()
        return 0
