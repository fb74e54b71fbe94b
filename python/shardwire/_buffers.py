import operator
import weakref
from typing import Any, Self

from . import _core, _runtime
from ._futures import Finished, Future
from ._storage import StorageHold, Storages
from ._tensors import borrow, current_stream, note_write


class Handle:
    """Names a tensor in some process's memory.

    It is a plain value, which can be pickled, and sliced as NumPy's basic indexing does without
    asking the owner. It does not keep the buffer alive.
    """

    def __init__(self, native: _core.Handle) -> None:
        self._native = native

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(_core.Handle.from_bytes(bytes(data)))

    def to_bytes(self) -> bytes:
        """The same bytes as in C++."""
        return self._native.to_bytes()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        """As PyTorch names it, such as "bfloat16"."""
        return self._native.dtype

    @property
    def T(self) -> "Handle":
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
        """Fills `out`, which has this shape and dtype. The result counts the bytes moved."""
        return self._transfer(False, out, timeout)

    def write_from(self, source: Any, timeout: float | None = None) -> Future[dict[str, Any]]:
        """Writes `source`, which has this shape and dtype, into a writable buffer."""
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
    """Keeps a tensor alive, and open to whoever has its handle, until `drop` or collection."""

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
        return Handle(self._native.handle)

    def drop(self) -> None:
        """Once this returns, no transfer through any copy of the handle succeeds."""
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
