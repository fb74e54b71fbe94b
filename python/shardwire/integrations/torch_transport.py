"""The `shardwire` back end of PyTorch's interface for one-sided transfers.

PyTorch 2.15 and 2.16 have the experimental interface `torch.distributed._transport`. Installing
Shardwire adds this back end to it, and PyTorch imports this module on demand. Older releases never
look for it.

```python
import torch
from torch.distributed._transport import new_transport
from shardwire.integrations.torch_transport import RemoteBuffer

with new_transport("shardwire") as owner, new_transport("shardwire") as reader:
    # Between processes, send these two byte strings through a Store or a process group.
    url = owner.bind()
    descriptor = owner.register_memory(torch.arange(4.0)).to_remote_buffer().serialize()

    reader.connect(url)
    out = torch.zeros(4)
    reader.read(reader.register_memory(out).to_mutable_view(), RemoteBuffer.deserialize(descriptor))
    assert out.tolist() == [0, 1, 2, 3]
```

Registered memory is a writable Shardwire `Buffer`, and a descriptor holds its `Handle`. Shardwire
therefore picks the fastest route to each peer, such as shared memory, RDMA or TCP, and its settings
apply. Across hosts, set `SHARDWIRE_LISTEN`. Also set the same `SHARDWIRE_TOKEN` on all hosts,
unless they share a home folder.

### Timeouts and errors

PyTorch's interface lets a transfer go on after its timeout. This back end is stricter: once a
transfer has reported any result, it no longer uses the local memory.

- If the `timeout` of a read or a write expires, in any of their forms, the transfer is cancelled.
  It fails with `DeadlineError`, which is a `TimeoutError`, once it has stopped using the memory.
- If the task that awaits `read_async` or `write_async` is cancelled, the call ends once the
  transfer has stopped using the memory.
- If the timeout of `Work.wait` or `wait_all` expires, only the wait ends, as PyTorch defines it.
  The transfer has no result yet, and uses its memory until `is_completed()` is true.
- If the owner has unregistered the memory or closed its transport, a transfer fails with
  `StaleHandleError`, even if the same tensor has been registered again.
- Any other failure of a transfer is one of Shardwire's errors too, such as `PeerLostError`.

### Limits

Notifications, `read_stream` and `write_stream` raise `NotImplementedError`. For a tensor on a GPU,
`read` and `write` wait for the work on the current CUDA stream.
"""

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
    """One endpoint, with any number of peers. Make it with `new_transport("shardwire")`.

    As a context manager, it calls `close` at the end. After that, `bind`, `connect`, registering,
    unregistering and transfers raise `RuntimeError`. Every `timeout` is in seconds, and one that is
    negative or not finite raises `ArgumentError`, which is a `ValueError`.

    Args:
        device: If given, only tensors on this device can be registered.
        timeout: The default for this endpoint's calls. Without it, Shardwire's `timeout` setting
            limits `connect` and each transfer.

    Threads:
        Any thread may call any method, also at the same time. Transfers are not ordered, so wait
        for one before starting another that overlaps it. Calls block, except for the coroutines and
        for transfers with `async_op=True`. A callback on the future from `Work.get_future()` runs
        on Shardwire's event thread, or on the calling thread if the transfer has already ended. It
        must not block, since that delays the callbacks of all other operations in the process.
    """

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
        """Returns true, since Shardwire needs no special hardware."""
        return True

    @property
    def peer_id(self) -> str:
        """This endpoint's random id in hexadecimal, which its descriptors carry too."""
        return self._id.hex()

    def bind(self, *, timeout: float | None = None) -> bytes:
        """Returns the bytes that a peer passes to `connect`. It may be called any number of times.

        Args:
            timeout: Checked, and otherwise not used.
        """
        self._admit(timeout)
        return self._id_buffer.handle.to_bytes()

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        """Connects to a peer, so that this endpoint can read and write the peer's memory.

        The peer need not connect back, unless it starts transfers of its own.

        Args:
            peer_url: What the peer's `bind` returned.
            timeout: Seconds to wait for the peer. By default it is the endpoint's.

        Returns:
            Zero.

        Raises:
            ArgumentError: `peer_url` is not the result of a Shardwire endpoint's `bind`.
            StaleHandleError: The peer has closed its endpoint.
            PeerLostError: The peer's process has died, or cannot be reached.
            AuthError: The two processes have different tokens.
            DeadlineError: The timeout expired.
        """
        timeout = self._admit(timeout)
        peer = bytearray(ID_BYTES)
        try:
            reading = Handle.from_bytes(peer_url).read_into(peer, timeout)
        except Error as refusal:
            raise ArgumentError(
                "peer_url is not the URL of a Shardwire endpoint; pass the bytes that the peer's "
                "bind() returned"
            ) from refusal
        reading.get()
        self._peers.add(peer.hex())
        return 0

    def connected(self) -> bool:
        """Returns whether this endpoint is open, and has connected to at least one peer.

        It does not check that the peer is still alive.
        """
        return bool(self._peers) and not self._is_closed

    def register_memory(self, tensor: Any, *, timeout: float | None = None) -> Memory:
        """Lets transfers use a tensor, and lets peers that have its descriptor read and write it.

        The endpoint keeps the tensor alive until `unregister_memory` or `close`. Do not resize it
        or replace its storage meanwhile. Registering the same bytes again returns the same
        registration.

        Args:
            tensor: A contiguous `torch.Tensor`.
            timeout: Checked, and otherwise not used.

        Returns:
            The registration, which follows PyTorch's `Memory` protocol. Its `to_view` gives the
            source of a write and its `to_mutable_view` the destination of a read; both take an
            optional `offset` and `length` in bytes. Its `to_remote_buffer` gives the `RemoteBuffer`
            for peers.

        Raises:
            TypeError: `tensor` is not a `torch.Tensor`.
            ArgumentError: It is not contiguous, or its values are not plain memory, as in a meta or
                sparse tensor.
            ValueError: It is not on the endpoint's `device`.
        """
        place = Memory.place_of(tensor)
        self._check_device(tensor.device)
        with self._lock:
            self._admit(timeout)
            if place not in self._registered:
                self._registered[place] = Memory(tensor, self.peer_id)
            return self._registered[place]

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        """Ends a registration, after which no transfer succeeds through its views or descriptors.

        Unregistering it again does nothing.

        Args:
            memory: What this endpoint's `register_memory` returned.
            timeout: Checked, and otherwise not used.

        Raises:
            TypeError: `memory` is not a registration of this endpoint.
            RuntimeError: A transfer that this endpoint started is still using the memory.
        """
        if not isinstance(memory, Memory) or memory.peer_id != self.peer_id:
            raise TypeError(
                "this memory was not registered with this transport; pass what its register_memory "
                "returned"
            )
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
        """Fills local memory from a peer's memory.

        Args:
            local_buffer: The bytes to fill, from `to_mutable_view` of this endpoint's registered
                memory.
            remote_buffer: The peer's bytes. If it is longer than `local_buffer`, its first bytes
                are read.
            async_op: If true, the call returns without waiting for the transfer.
            timeout: Seconds after which the transfer is cancelled. By default it is the endpoint's.
            notification: Must be `None`.

        Returns:
            Zero, or with `async_op` a `torch.distributed.Work`, whose `wait` raises the transfer's
            error.

        Raises:
            TypeError: A buffer is not of the kind described above.
            ArgumentError: `remote_buffer` is shorter than `local_buffer`, or this endpoint has not
                connected to its owner.
            RuntimeError: The local memory has been unregistered, or its tensor resized.
            NotImplementedError: A `notification` is given.
            Error: The transfer failed. See "Timeouts and errors" above.
        """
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
        """Writes local memory into a peer's memory. It returns and raises as `read` does.

        Args:
            local_buffer: The bytes to write, from `to_view` or `to_mutable_view` of this endpoint's
                registered memory.
            remote_buffer: The peer's bytes. If it is longer than `local_buffer`, its first bytes
                are written.
            async_op: If true, the call returns without waiting for the transfer.
            timeout: Seconds after which the transfer is cancelled. By default it is the endpoint's.
            notification: Must be `None`.
        """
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
        """The coroutine form of `read`. It returns nothing, and raises the same errors.

        Args:
            local_buffer: As for `read`.
            remote_buffer: As for `read`.
            timeout: As for `read`.
            notification: Must be `None`.
        """
        await self._start(False, local_buffer, remote_buffer, timeout, notification).future

    async def write_async(
        self,
        local_buffer: View,
        remote_buffer: RemoteBuffer,
        *,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> None:
        """The coroutine form of `write`. It returns nothing, and raises the same errors.

        Args:
            local_buffer: As for `write`.
            remote_buffer: As for `write`.
            timeout: As for `write`.
            notification: Must be `None`.
        """
        await self._start(True, local_buffer, remote_buffer, timeout, notification).future

    def read_stream(self, *_: Any, **__: Any) -> None:
        """Not supported, since Shardwire cannot enqueue a transfer on a CUDA stream.

        Args:
            *_: Not used.
            **__: Not used.

        Raises:
            NotImplementedError: Always. Call `read` or `write`, which wait for the current stream.
        """
        # PyTorch would hold the stream until the transfer ends, and the transfer waits for streams.
        raise NotImplementedError(
            "Shardwire enqueues no transfer on a CUDA stream; call read or write, which wait for "
            "the work on the current stream"
        )

    write_stream = read_stream
    """Not supported, like `read_stream`."""

    def close(self, *, timeout: float | None = None) -> None:
        """Waits for this endpoint's transfers, and then unregisters all its memory.

        The endpoint is closed afterwards, even if this raises. Closing it again does nothing.

        Args:
            timeout: Seconds after which the remaining transfers are cancelled. By default it is the
                endpoint's. If there is none, each transfer may run until its own timeout.

        Raises:
            DeadlineError: The timeout expired, and transfers were cancelled.
            Error: A transfer that was still under way has failed.
        """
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
        """The coroutine form of `close`, which it runs on a worker thread of the event loop.

        Args:
            timeout: As for `close`.
        """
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
            raise TypeError(
                "local_buffer is not a suitable view of memory registered with this transport; "
                f"call {maker}() on what its register_memory returned"
            )
        if not isinstance(remote, RemoteBuffer):
            raise TypeError(
                "remote_buffer is not a Shardwire RemoteBuffer; pass what the peer's "
                "to_remote_buffer() returned, or RemoteBuffer.deserialize() of its bytes"
            )
        with self._lock:
            timeout = self._admit(timeout)
            if remote.peer_id not in self._peers:
                raise ArgumentError(
                    "this transport is not connected to the owner of remote_buffer; connect to it "
                    "first"
                )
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
