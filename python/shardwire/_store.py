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
        raise TypeError(f"a key is {key!r}; use a str")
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
    """Keeps tensors, state dicts and Python objects by key, in the memory of a mesh's processes.

    Get one from `create` or `open`. You can pickle it and use it in any process, and a value
    outlives the process that put it. Each process of the mesh holds one part of the store, called a
    volume. There is one copy of each value, in memory only, so a volume's keys are lost with its
    process. Operations on those keys then raise `PeerLostError`, and other keys go on working.

    The page "Rules of the store and tables" covers values with several writers, capacity, and lost
    volumes.

    Threads:
        Any number of threads may use it. `create` and `open` block. The other operations return a
        future, and those that overlap in time have no order. The last steps of a get run on the
        thread that waits for its future: unpickling, filling `into` from a pickled value, and
        `load_state_dict`.

    ### Values that are pickled

    Anything but a dense tensor or a shard is pickled. That includes jagged, nested and sparse
    tensors, a `TensorDict`, and a list or dict that is given to `put`. Tensors in such a value can
    still fill `into`, but that takes one more copy and cannot change their sharding.

    ### State dicts from several writers

    The writers' dicts are merged into one, as follows:

    - Different keys are all kept.
    - Elements of a tensor that several writers put are compared by digests. A DTensor's replicas
      are compared too, and only one of them is sent.
    - `param_groups` that name their parameters, as those from `get_optimizer_state_dict` do, are
      merged. Groups in the same position with equal settings become one. A get returns them in its
      result, and does not write them to `into`.
    - Numbers, strings, or lists of those under one key must be equal, or the last put raises
      `MismatchError`.
    - Other objects under one key must be equal too. Only a reader can unpickle them, so it is the
      get that fails. A glob of `ignore` leaves that key out.

    ### Writers that exit

    If a writer fails, its shards that still wait for other writers are dropped. `os._exit` counts
    as a failure whatever its status, except in a child of `multiprocessing`, which normally ends
    that way. To tell the store so, a put with several writers wraps `os._exit` in such a child.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data

    @classmethod
    def create(cls, procs: ProcMesh, capacity: int | str, name: str = "store") -> Self:
        """Makes a new store, with one volume in each process of a mesh.

        The volumes are actors, and `procs.actors(name).stop()` ends the store. Their number is
        fixed.

        Args:
            procs: The processes that hold the values.
            capacity: The capacity of each volume, in bytes or as a string such as `"1 GiB"`.
            name: The name of the volumes' actors, by which `open` finds the store.

        Returns:
            The store.

        Raises:
            ArgumentError: The capacity is invalid, or the mesh already has actors of that name.
        """
        size = _core.parse_bytes(capacity) if isinstance(capacity, str) else int(capacity)
        if size < 0:
            raise ArgumentError(
                f"{capacity!r} is not a capacity; give a number of bytes, or a str such as '1 GiB'"
            )
        return cls(Future[bytes](_core.spawn_store(procs._native, name, size)).get())

    @classmethod
    def open(cls, procs: ProcMesh, name: str = "store") -> Self:
        """Finds an existing store, with its volumes as they are now.

        Call it again after `ProcMesh.respawn`, to get a store that has an empty volume in place of
        each lost one.

        Args:
            procs: The mesh that the store was created on.
            name: The name that was given to `create`.

        Returns:
            The store.

        Raises:
            NotFoundError: The mesh has no store of that name.
        """
        return cls(Future[bytes](_core.find_store(procs._native, name)).get())

    def to_bytes(self) -> bytes:
        """Returns the store's handle as bytes, in the format of `store_handle` in C++."""
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Opens a store from its handle.

        Args:
            data: What `to_bytes` returned, in Python or in C++.

        Returns:
            The store.

        Raises:
            ArgumentError: `data` is not a store's handle.
        """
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
        """Starts storing one value under a key, replacing any earlier value.

        Do not change the value's tensors until the future is done. A reader gets all of the old
        value or all of the new one.

        Args:
            key: The key.
            value: A tensor, a shard such as a DTensor or a `LocalShard`, or any object that can be
                pickled.
            version: A number above that of the key's current value, such as the training step. A
                lone writer may repeat the number or leave it out. Several writers must all give the
                same one.
            writers: How many processes each put a part of this value. It appears when the last part
                is in. The default is 1, or for a DTensor the job's world size.
            run: The name of the training run. Only parts from one run are combined. The default is
                the launcher's name for this job.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future that is done when this writer's part is stored.

        Raises:
            LimitError: From the future, if the value does not fit in its volume. The key keeps its
                old value.
            VersionGoneError: From the future, if `version` is not above the key's, or another
                writer has been restarted since this put began.
            MismatchError: From the last writer's future, if the writers contradict each other.
            PlanError: From the last writer's future, if the shards do not cover the tensor.
            ArgumentError: From the future, if several writers give no version, or disagree on
                `writers`.
            PeerLostError: From the future, if the key's volume is lost.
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
        """Starts storing several values, with fewer messages than separate puts would take.

        The batch is not atomic: if it fails, some keys may have their new values.

        Args:
            items: A dict from keys to values, each as for `put`.
            version: As for `put`, for every key.
            writers: As for `put`, for every key.
            run: As for `put`.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future that is done when every key's put has ended.

        Raises:
            Error: From the future, the first of the errors that `put` would raise.
        """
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
        """Starts storing a state dict under one key, with its tensors spread over all volumes.

        Do not change the tensors until the future is done.

        Args:
            key: The key.
            state: A module, whose extra state is stored too, or a dict. Its tensors may be sharded,
                and may lie in nested dicts and lists. Other values are pickled.
            version: As for `put`.
            writers: As for `put`. If any tensor is a DTensor, the default is the job's world size.
            replicated: Globs of the plain tensors that other writers put too, with the same values.
            run: As for `put`.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future that is done when this writer's part is stored.

        Raises:
            PlanError: From the last writer's future, if several writers put a plain tensor that
                matches no glob of `replicated`.
            Error: From the future, for the same causes as in `put`.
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
        """Starts reading a key's value.

        If it fails after it has begun to fill `into`, the error says so.

        Args:
            key: The key.
            into: Where to put the value: a tensor or a shard, in any sharding, strides and castable
                dtype. For a pickled value it may be a list or dict of tensors. By default the value
                comes in new host memory.
            part: Slices without a step, such as `np.s_[2:4, :8]`. Only that part of a tensor is
                read.
            stage: Whether to read into new host memory first, so that a failed read leaves `into`
                as it was.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the value, or of `into` if that was given.

        Raises:
            NotFoundError: From the future, if the key has no value.
            PlanError: From the future, if the value does not match `into`.
            ArgumentError: At once, if `part` is not such slices. From the future, if `part` does
                not apply to the value, or a finite value would become infinite in the dtype of
                `into`.
            PeerLostError: From the future, if a volume that has part of the value is lost.
        """
        return self._get({_checked(key): into}, part, stage, timeout, operator.itemgetter(key))

    def get_batch(
        self,
        keys: Iterable[str] | Mapping[str, Any],
        *,
        stage: bool = False,
        timeout: float | None = None,
    ) -> Future[dict[str, Any]]:
        """Starts reading several keys, with fewer messages than separate gets would take.

        The batch is not atomic: each key is read on its own.

        Args:
            keys: The keys, or a dict from each key to its `into`, which may be `None`.
            stage: As for `get`.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of a dict from each key to what `get` would give.

        Raises:
            Error: From the future, the first of the errors that `get` would raise.
        """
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
        """Starts reading a state dict.

        A flat dict comes back sorted by name, and with PyTorch tensors if it was stored with any.

        Args:
            key: The key.
            into: A module or a dict whose tensors are filled, in any sharding. A module with load
                hooks is filled through `load_state_dict`, which takes a copy of its state. By
                default every tensor comes whole, in new host memory.
            ignore: Globs of the stored names that `into` need not have.
            stage: As for `get`.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the state dict. With `into`, it refers to the tensors that were filled.

        Raises:
            PlanError: From the future, if `into` has a tensor that is not stored. Also if it lacks
                a stored one, unless that matches `ignore` or is in a list.
            ArgumentError: From the future, if the value is an object that `put` pickled.
            Error: From the future, for the same causes as in `get`.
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
        """Starts deleting keys, and any of their shards that still wait for other writers.

        Args:
            keys: One key or several. A key that does not exist is no error.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of how many of the keys existed.

        Raises:
            PeerLostError: From the future, if a key's volume is lost.
        """
        return Future(self._native().erase(_keys(keys), timeout))

    def exists(self, key: str, timeout: float | None = None) -> Future[bool]:
        """Starts checking whether a key has a value.

        Args:
            key: The key.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the answer.

        Raises:
            PeerLostError: From the future, if the key's volume is lost.
        """
        return Future(self._native().exists(_checked(key), timeout))

    def keys(
        self, prefix: str = "", *, skip_lost: bool = False, timeout: float | None = None
    ) -> Future[list[str]]:
        """Starts listing the keys.

        Args:
            prefix: Only keys that begin with this are listed.
            skip_lost: Whether to leave out the keys of lost volumes, and not fail.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the sorted keys.

        Raises:
            PeerLostError: From the future, if a volume is lost and `skip_lost` is false.
        """
        return Future(self._native().keys(_checked(prefix), skip_lost, timeout))

    def usage(self, timeout: float | None = None) -> Future[list[dict[str, int] | None]]:
        """Starts asking each volume how full it is.

        Args:
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of a list with one entry for each volume. That is a dict with `capacity` and
                `used_bytes`, both in bytes, and `keys`, the number of keys that belong to the
                volume. It is `None` for a volume that does not answer.
        """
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
            raise TypeError(f"run is {run!r}; use a str")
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
