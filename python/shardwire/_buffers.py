import operator
import weakref
from typing import Any, Self

from . import _core, _runtime
from ._futures import Finished, Future
from ._storage import StorageHold, Storages
from ._tensors import borrow, current_stream, note_write


class Handle:
    """Refers to a tensor in some process's memory. Get one from `Buffer.handle`.

    A handle is a plain value, which you can pickle, compare and hash. It does not keep its buffer
    alive.

    Index it as you would a NumPy array, with integers, slices, `None` and `...`, to get a handle to
    part of the tensor. For example, `handle[2:4, ::2]` transfers only those elements. Indexing does
    not contact the owner.

    Threads:
        A handle is immutable, and any number of threads may transfer through it at once.
        `read_into` and `write_from` return without waiting for the transfer, though a small read
        may have finished by then.
    """

    def __init__(self, native: _core.Handle) -> None:
        self._native = native

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Restores a handle.

        Args:
            data: What `to_bytes` returned, in Python or in C++.

        Returns:
            An equal handle.

        Raises:
            Error: `data` is not a handle that this release can read.
        """
        return cls(_core.Handle.from_bytes(bytes(data)))

    def to_bytes(self) -> bytes:
        """Returns the handle as bytes, in the same format as C++ uses."""
        return self._native.to_bytes()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor, or of the part that this handle selects."""
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        """PyTorch's name for the dtype, such as `"bfloat16"`."""
        return self._native.dtype

    @property
    def T(self) -> "Handle":
        """A handle to the same elements, with the dimensions in reverse order."""
        return Handle(self._native.strided(self.shape[::-1], self._native.strides[::-1], 0))

    def __getitem__(self, index: Any) -> "Handle":
        axes = iter(zip(self.shape, self._native.strides, strict=True))
        kept: list[tuple[int, int]] = []
        shift = 0
        for one in self._spell_out(index):
            if one is None:
                kept.append((1, 0))
                continue
            size, stride = next(axes)
            if isinstance(one, slice):
                taken = range(size)[one]
                kept.append((len(taken), stride * taken.step if len(taken) > 1 else stride))
                shift += stride * taken.start if taken else 0
            elif -size <= one < size:
                shift += stride * (one % size)
            else:
                raise IndexError(f"index {one} is outside a dimension of {size}")
        shape, strides = [size for size, _ in kept], [stride for _, stride in kept]
        return Handle(self._native.strided(shape, strides, shift if all(shape) else 0))

    def _spell_out(self, index: Any) -> list[int | slice | None]:
        given = list(index) if isinstance(index, tuple) else [index]
        if not any(one is ... for one in given):
            given.append(...)
        missing = len(self.shape) - sum(one is not None for one in given) + 1
        if missing < 0 or sum(one is ... for one in given) > 1:
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        spelt: list[int | slice | None] = []
        for one in given:
            if one is ...:
                spelt += [slice(None)] * missing
            elif one is None or isinstance(one, slice):
                spelt.append(one)
            elif (
                isinstance(one, bool)
                or getattr(one, "shape", None)
                or not hasattr(one, "__index__")
            ):
                raise TypeError(f"a handle cannot be indexed by {one!r}; use integers and slices")
            else:
                spelt.append(operator.index(one))
        return spelt

    def read_into(self, out: Any, timeout: float | None = None) -> Future[dict[str, Any]]:
        """Starts copying the remote tensor into a local one.

        Leave `out` alone until the future is done. After that no further byte arrives, even if the
        read has failed. A failed read may have filled part of `out`.

        Args:
            out: A writable tensor with the handle's shape and dtype, and any strides.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of a dict with the keys `useful_bytes`, `wire_bytes`, `requests` and
                `bytes_by_transport`, which `Subscriber.last_pull` explains.

        Raises:
            ArgumentError: At once, if `out` cannot be written to. From the future, if its shape or
                dtype differs from the handle's.
            StaleHandleError: From the future, if the buffer was dropped or its owner has restarted.
            PeerLostError: From the future, if the owner has died or cannot be reached.
            DeadlineError: From the future, if the timeout expires.
        """
        return self._transfer(False, out, timeout)

    def write_from(self, source: Any, timeout: float | None = None) -> Future[dict[str, Any]]:
        """Starts copying a local tensor into the remote one.

        Do not change `source` until the future is done. A failed write may have changed part of the
        remote tensor.

        Args:
            source: A tensor with the handle's shape and dtype, and any strides.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the same report as `read_into` gives.

        Raises:
            AccessError: From the future, if the buffer is not writable.
            ArgumentError: From the future, if the shape or dtype differs from the handle's.
            StaleHandleError: From the future, if the buffer was dropped or its owner has restarted.
            PeerLostError: From the future, if the owner has died or cannot be reached.
            DeadlineError: From the future, if the timeout expires.
        """
        return self._transfer(True, source, timeout)

    def _transfer(
        self, is_write: bool, local: Any, timeout: float | None
    ) -> Future[dict[str, Any]]:
        memory, gpu = borrow(local)
        runtime = _runtime.current().native
        stream = 0 if gpu is None else current_stream([gpu])
        pending = _core.transfer(runtime, is_write, self._native, memory, timeout, stream)
        if not is_write:
            note_write(local)
        if isinstance(pending, dict):  # A small read needs no hold beyond this call.
            return Finished(pending)
        hold = StorageHold(Storages.of([local]))
        written = [] if is_write else [local]

        def finish(done: _core.Future) -> Any:
            if written:  # Again, for whatever was derived from it while the bytes arrived.
                note_write(written.pop())
            return done.result()

        return Future(pending, finish, cancels=True, release=hold.release)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle.from_bytes, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self.to_bytes() == other.to_bytes()

    def __hash__(self) -> int:
        return hash(self.to_bytes())

    def __repr__(self) -> str:
        return f"<shardwire.Handle, {self.dtype} {list(self.shape)} at {self._native.owner}>"


class Buffer:
    """Lets other processes read, and optionally write, one tensor of this process.

    Send them its `handle`. They then transfer the bytes without any Python code running here. A
    handle does not keep the buffer alive, so hold on to the `Buffer`. It keeps the tensor's memory
    until `drop`, the end of a `with` block, or garbage collection. It cannot be pickled.

    ```python
    import numpy as np
    import shardwire as sw

    table = sw.empty((8, 4), "float32")  # Peers on this host map it, which is fastest.
    table[:] = 1
    buffer = sw.Buffer(table, writable=True)
    handle = buffer.handle  # Pickle this to send it to another process.

    out = np.zeros((2, 2), np.float32)
    handle[2:4, ::2].read_into(out).get()
    handle[0, :2].write_from(2 * out[0], timeout=5).get()
    buffer.drop()
    assert table[0].tolist() == [2, 2, 1, 1]
    ```

    A buffer has no versions, so a read that overlaps a write may see some of each. For weights that
    change while others read them, use a `Publisher`.

    Args:
        tensor: The tensor, on the CPU or an NVIDIA GPU. It is not copied.
        writable: Whether peers may write to it too.
        name: A label that travels in the handle and appears in errors.

    Raises:
        TypeError: `tensor` is not a tensor, or has an unsupported dtype.
        ArgumentError: The tensor is not plain dense memory, as with a sparse tensor or a DTensor.
            Or `writable` is set, and the memory is read-only or overlaps itself.
        LimitError: No more memory can be registered.

    Threads:
        Any thread may use it. The constructor blocks until the memory is registered, and for a GPU
        tensor until the work on its stream is done.
    """

    def __init__(self, tensor: Any, writable: bool = False, *, name: str = "") -> None:
        memory, gpu = borrow(tensor)
        runtime = _runtime.current().native
        hold = StorageHold(Storages.of([tensor]))
        # The memory has the hold, since a peer that is writing keeps it beyond the drop.
        self._hold = weakref.ref(hold)
        memory = memory.keeping(hold)
        pending = _core.expose(runtime, memory, bool(writable), name, current_stream([gpu]))
        self._native = Future[_core.Buffer](pending).get()

    @property
    def handle(self) -> Handle:
        """The handle through which any process reads or writes the tensor."""
        return Handle(self._native.handle)

    def drop(self) -> None:
        """Ends all access to the tensor. Calling it again does nothing.

        Once it returns, no transfer through any copy of the handle succeeds. The memory is released
        when no peer can still be writing to it.
        """
        self._native.drop()
        if hold := self._hold():
            hold.allow_resizing()
        _core.release_objects()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Buffer stays in its process; keep it there, and send its .handle")
