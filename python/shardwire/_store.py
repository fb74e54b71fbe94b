"""A store of tensors in the memory of a mesh's processes, with no controller."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from . import _core, _runtime
from . import _stored_values as values
from ._containers import fill
from ._destinations import count_writes_to
from ._errors import ArgumentError
from ._futures import Future
from ._globs import as_globs
from ._meshes import ProcMesh
from ._messages import plain_readers
from ._storage import StorageHold, Storages
from ._tensors import current_stream
from ._weights import Listing, as_mapping, is_dtensor, offered, with_extra_state
from ._wrappers import is_module

T = TypeVar("T")

# Each has a thread. One that is dropped is opened again on its next use.
_MOST_OPEN = 32


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is {key!r}; use text")
    return key


def _keys(keys: str | Iterable[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else [_checked(key) for key in keys]


def _hold(listings: Iterable[Listing]) -> StorageHold:
    return StorageHold(Storages.of(tensor for one in listings for tensor in one.tensors))


def _stream(listings: Iterable[Listing]) -> int:
    return current_stream({gpu for one in listings for gpu in one.torch_gpus})


@functools.cache
def _announce_abrupt_exit() -> None:
    """multiprocessing ends a forked child with `os._exit`, which would pass for a crash."""
    end = os._exit

    def announce_and_end(status: int) -> Any:
        _core.announce_exit(status)
        end(status)

    os._exit = announce_and_end


def _is_multiprocessing_child() -> bool:
    return "multiprocessing" in sys.modules and bool(
        sys.modules["multiprocessing"].parent_process()
    )


def _destination_of(into: Any) -> tuple[Mapping[str, Any], Callable[[Mapping[Any, Any]], None]]:
    if is_module(into):
        from ._stored_modules import destination_of

        return destination_of(into)
    return {} if into is None else as_mapping(into), lambda _: None


class Store:
    """Get one from `create` or `open`. It can be pickled, and used in any process.

    Every operation gives a future. Tensors must stay as they are until a put is done.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data

    @classmethod
    def create(cls, procs: ProcMesh, capacity: int | str, name: str = "store") -> Self:
        """Makes a volume of `capacity`, such as "1 GiB", in each process: actors of that name."""
        size = _core.parse_bytes(capacity) if isinstance(capacity, str) else int(capacity)
        if size < 0:
            raise ArgumentError(f"{capacity!r} is no capacity; give bytes, or such as '1 GiB'")
        return cls(Future[bytes](_core.spawn_store(procs._native, name, size)).get())

    @classmethod
    def open(cls, procs: ProcMesh, name: str = "store") -> Self:
        """Finds its volumes as they are now, so with an empty one in each respawned process."""
        return cls(Future[bytes](_core.find_store(procs._native, name)).get())

    def to_bytes(self) -> bytes:
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        made = cls(bytes(data))
        made._native()
        return made

    def _home_of(self, key: str) -> int:
        """The number of the volume that keeps a key."""
        return self._native().home_of(_checked(key))

    def put(
        self,
        key: str,
        value: Any,
        *,
        version: int | None = None,
        writers: int | None = None,
        run: str | None = None,
        timeout: float | None = None,
    ) -> Future[None]:
        """Stores a tensor, a shard of one, or anything that can be pickled.

        A value of several `writers` needs a `version`, and appears when the last has put its shard.
        For DTensors, the writers are by default all ranks of the job. Only shards of one `run`
        make a value, and by default that is the launcher's.
        """
        return self.put_batch(
            {key: value}, version=version, writers=writers, run=run, timeout=timeout
        )

    def put_batch(
        self,
        items: Mapping[str, Any],
        *,
        version: int | None = None,
        writers: int | None = None,
        run: str | None = None,
        timeout: float | None = None,
    ) -> Future[None]:
        encoded = {key: values.encode_value(_checked(key), one) for key, one in items.items()}
        return self._put(encoded, False, version, writers, [], run, timeout)

    def put_state_dict(
        self,
        key: str,
        state: Any,
        *,
        version: int | None = None,
        writers: int | None = None,
        replicated: Sequence[str] = (),
        run: str | None = None,
        timeout: float | None = None,
    ) -> Future[None]:
        """Spreads a module's state, or a dict that may be nested, over all volumes.

        `replicated` has globs of the plain tensors that other writers put too. Copies that differ,
        and other values that differ and cannot be merged, are a `MismatchError`.
        """
        extra = {
            name: values.Pickled(part.get_extra_state())
            for name, part in with_extra_state(state).items()
        }
        encoded = {_checked(key): values.encode_state_dict({**offered(state), **extra})}
        globs = [*as_globs(replicated), values.REST]
        return self._put(encoded, True, version, writers, globs, run, timeout)

    def get(
        self,
        key: str,
        into: Any = None,
        *,
        part: Any = None,
        stage: bool = False,
        timeout: float | None = None,
    ) -> Future[Any]:
        """Gives the value, or fills and gives `into`: a tensor, a shard, or a list or dict of them.

        `part` is such as `np.s_[2:4, :8]`, and only that is read. With `stage`, a failed read
        leaves `into` as it was.
        """
        return self._get({_checked(key): into}, part, stage, timeout, operator.itemgetter(key))

    def get_batch(
        self,
        keys: Iterable[str] | Mapping[str, Any],
        *,
        stage: bool = False,
        timeout: float | None = None,
    ) -> Future[dict[str, Any]]:
        """Takes keys, or a dict of each key's `into`, and gives each key's value."""
        targets = keys if isinstance(keys, Mapping) else dict.fromkeys(_keys(keys))
        return self._get(targets, None, stage, timeout, dict)

    def get_state_dict(
        self,
        key: str,
        into: Any = None,
        *,
        ignore: Sequence[str] = (),
        stage: bool = False,
        timeout: float | None = None,
    ) -> Future[dict[Any, Any]]:
        """Gives the dict. With `into`, a module or a dict in any sharding, its tensors are those.

        A stored tensor that `into` lacks is a `PlanError`, unless it fits a glob of `ignore`.
        """
        targets, load = _destination_of(into)
        filled = values.destinations(targets)
        listing = Listing(filled, are_written=True)
        fetch = ["*" if into is None else values.REST]
        asked = _checked(key), listing.native, fetch, as_globs(ignore), ()

        def finish(done: _core.Future) -> dict[Any, Any]:
            ((fetched, _, format),) = done.result()
            if format == "pickle":
                raise ArgumentError(f"'{key}' was stored by put; read it with get")
            state = values.decode_state_dict(fetched, format, filled, as_globs(ignore))
            count_writes_to(filled.values())
            values.fill_pickled(targets, state)
            load(state)
            return state

        hold = _hold([listing])
        pending = self._native().get([asked], stage, timeout, listing.stream())
        return Future(pending, finish, cancels=True, release=hold.release)

    def delete(self, keys: str | Iterable[str], timeout: float | None = None) -> Future[int]:
        """Gives how many of them existed."""
        return Future(self._native().erase(_keys(keys), timeout))

    def exists(self, key: str, timeout: float | None = None) -> Future[bool]:
        return Future(self._native().exists(_checked(key), timeout))

    def keys(
        self, prefix: str = "", *, skip_lost: bool = False, timeout: float | None = None
    ) -> Future[list[str]]:
        """Sorted. A lost volume is an error, unless it is to be skipped."""
        return Future(self._native().keys(_checked(prefix), skip_lost, timeout))

    def usage(self, timeout: float | None = None) -> Future[list[dict[str, int] | None]]:
        """Each volume's `capacity`, `used_bytes` and `keys`, or None if it does not answer."""
        return Future(self._native().usage(timeout))

    def _native(self) -> _core.Store:
        runtime = _runtime.current()
        opened = runtime.stores
        native = opened.pop(self._data, None) or _core.Store.open(runtime.native, self._data)
        opened[self._data] = native
        for oldest in list(opened)[:-_MOST_OPEN]:
            opened.pop(oldest, None)
        return native

    def _put(
        self,
        encoded: Mapping[str, values.Encoded],
        is_spread: bool,
        version: int | None,
        writers: int | None,
        replicated: list[str],
        run: str | None,
        timeout: float | None,
    ) -> Future[None]:
        is_whole_job = writers is None and any(
            is_dtensor(tensor) for one in encoded.values() for tensor in one.tensors.values()
        )
        if writers is None:
            writers = sys.modules["torch"].distributed.get_world_size() if is_whole_job else 1
        if not isinstance(run, str | None):
            raise TypeError(f"run is {run!r}; use text")
        if writers > 1 and _is_multiprocessing_child():
            _announce_abrupt_exit()
        items = []
        listings: list[Listing] = []
        for key, value in encoded.items():
            sent: dict[str, Any] = {}
            replicas: dict[str, Any] = {}
            for name, one in value.tensors.items():
                (replicas if is_whole_job and values.is_spare_replica(one) else sent)[name] = one
            own, compared = (Listing(one, are_written=False) for one in (sent, replicas))
            listings += own, compared
            agreed = list(value.agreed().items()) if writers > 1 else []
            items.append((key, own.native, compared.native, is_spread, value.format, agreed))
        stream, hold = _stream(listings), _hold(listings)
        pending = self._native().put(
            items, writers, version, replicated, run or "", timeout, stream
        )
        return Future(pending, cancels=True, release=hold.release)

    def _get(
        self,
        targets: Mapping[str, Any],
        part: Any,
        stage: bool,
        timeout: float | None,
        pick: Callable[[dict[str, Any]], T],
    ) -> Future[T]:
        targets = {_checked(key): into for key, into in targets.items()}
        direct = {
            key: {} if into is None or values.is_filled_by_copying(into) else {key: into}
            for key, into in targets.items()
        }
        listings = {key: Listing(one, are_written=True) for key, one in direct.items()}
        ranges = values.ranges_of(part)
        items = [
            (key, listings[key].native, [] if direct[key] else ["*"], (), ranges) for key in targets
        ]

        def finish(done: _core.Future) -> T:
            found = {}
            for (key, into), (fetched, _, format) in zip(
                targets.items(), done.result(), strict=True
            ):
                value = into if direct[key] else values.decode_value(key, fetched, format)
                count_writes_to(direct[key].values())
                if into is not None and not direct[key]:
                    fill(into, value, key)
                found[key] = value if into is None else into
            return pick(found)

        hold = _hold(listings.values())
        pending = self._native().get(items, stage, timeout, _stream(listings.values()))
        return Future(pending, finish, cancels=True, release=hold.release)

    def _to_plain(self) -> dict[str, str]:
        return {"$store": self._data.hex()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other._data == self._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return "<shardwire.Store>"


plain_readers["$store"] = lambda value: Store.from_bytes(bytes.fromhex(value["$store"]))
