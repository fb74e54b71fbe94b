"""Versioned weight sync."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from . import _core, _runtime, _weights
from ._destinations import Destination, Layout, Offered, needs_staging
from ._errors import ArgumentError, Error, MismatchError, PlanError
from ._futures import Future
from ._globs import as_globs
from ._gpus import use_gpu
from ._groups import as_group
from ._offering import ALWAYS_REPLICATED, WeightSource
from ._quantising import Fused, Quantising
from ._renaming import Rename, Renaming
from ._replanning import ReplanningSubscriber
from ._storage import StorageHold, Storages, YieldingHold
from ._tensors import current_stream, dtype_name
from ._weights import Weights
from ._wrappers import is_module

Loader = Callable[[Iterable[tuple[str, Any]]], object]


def _number(version: int | None) -> int | None:
    return None if version is None else operator.index(version)


def _future(pending: Any) -> Future[Any]:
    """For an operation of either kind of native subscriber."""
    return Future(pending, operator.methodcaller("result"), cancels=True)


@dataclass(frozen=True, repr=False)
class PublisherHandle:
    """Names a publisher. It is a plain value, which can be pickled."""

    _bytes: bytes

    @classmethod
    def named(cls, address: str, name: str) -> Self:
        """Whichever publisher has that name at "HOST:PORT", now or after a restart."""
        return cls(_core.named_publisher(address, name))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        _core.describe_publisher(bytes(data))
        return cls(bytes(data))

    def to_bytes(self) -> bytes:
        """The same bytes as in C++."""
        return self._bytes

    def __repr__(self) -> str:
        return f"<shardwire.PublisherHandle at {_core.describe_publisher(self._bytes)}>"


def as_sources(handles: Iterable[PublisherHandle]) -> list[bytes]:
    given = list(handles) if isinstance(handles, Iterable) else [handles]
    for one in given:
        if not isinstance(one, PublisherHandle):
            raise TypeError(f"a source is a {type(one).__name__}; pass each publisher's .handle")
    return [one.to_bytes() for one in given]


class Publisher:
    """Offers one trainer rank's weights, version by version, until `close` or collection.

    `weights` is a dict, whose tensors stay, or a module or function, which each `publish` reads
    again. With `snapshot`, `publish` copies them into one of `slots`, narrowed to `dtype`. Without,
    readers read the tensors themselves. `replicated` has globs of the plain tensors that other
    publishers offer too, with the same values.

    `dtype` leaves the tensors that fit `wide` as they are. A narrowed tensor fills a destination
    of another dtype only if it fits `rounded`. Shards of two runs are never combined; by default
    `run` is what the launcher calls this job.

    With `deltas`, a subscriber gets only the elements that differ from what it has. That costs one
    copy of the shard in host memory.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        snapshot: bool,
        dtype: Any = None,
        replicated: Iterable[str] = (),
        slots: int = 2,
        name: str = "",
        max_hold: float | None = None,
        wide: Iterable[str] = (),
        rounded: Iterable[str] = (),
        run: str | None = None,
        deltas: bool = False,
    ) -> None:
        self._weights = WeightSource(weights)
        first, _storages = self._weights.first()
        self._native = _core.Publisher.make(
            _runtime.current().native,
            first.listing.native,
            self._weights.is_read_again,
            bool(snapshot),
            None if dtype is None else dtype_name(dtype),
            [*as_globs(replicated), *ALWAYS_REPLICATED],
            slots,
            name,
            max_hold,
            as_globs(wide),
            as_globs(rounded),
            "" if run is None else str(run),
            bool(deltas),
        )
        self._step_watch: object = None
        self._is_zero_copy = not snapshot
        self._refusals: list[object] = []

    @property
    def handle(self) -> PublisherHandle:
        return PublisherHandle(self._native.handle)

    def publish(self, version: int, unchanged: Iterable[str] = ()) -> None:
        """Numbers strictly increase. Those that fit `unchanged` are fetched only if they differ."""
        version = operator.index(version)
        if complaint := self._weights.complaint():
            self.retract()
            raise complaint
        offer, storages = self._weights.read()
        if self._weights.is_read_again and not offer.checked:
            offer.checked = self._native.check(offer.listing.native)
        self._refusals.append(storages.fix())
        try:
            pending = self._native.publish(
                version,
                offer.checked,
                as_globs(unchanged),
                offer.listing.stream(),
                (storages, storages.keep(), offer.listing.tensors),
            )
            Future[None](pending, cancels=True).get()
        except Exception:  # After Ctrl-C the version may be published all the same.
            self._refusals.pop()
            raise
        del self._refusals[: -1 if self._is_zero_copy else None]
        if self._is_zero_copy and offer.counters:
            self._step_watch = offer.counters.watch_optimizers()

    def retract(self) -> None:
        """With no snapshots, call this before changing the tensors. It waits for readers."""
        Future[None](self._native.retract()).get()
        self._refusals.clear()
        self._step_watch = None

    def close(self) -> None:
        """Fails every reader, and makes the handle stale."""
        Future[None](self._native.close()).get()
        self._refusals.clear()
        self._step_watch = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Publisher stays in its process; keep it there, and send its .handle")


def _destination_of(
    weights: Any,
    handles: list[bytes],
    ignore: list[str],
    loader: Loader | None,
    keep: list[str],
    translate: Callable[[Offered], Offered],
) -> Destination:
    if isinstance(weights, Iterator):
        weights = _weights.as_mapping(weights)
    if loader is not None:
        from ._traced_loading import TracedDestination

        def list_offered() -> Any:
            pending = _core.list_offered(_runtime.current().native, handles, None)
            return translate(Future[Any](pending, cancels=True).get())

        return TracedDestination(weights, loader, list_offered, ignore, keep)
    if is_module(weights):
        from ._loading import ModuleDestination

        return ModuleDestination(weights, ignore)
    read = functools.partial(_weights.as_mapping, weights)
    if any(map(needs_staging, read().values())):
        from ._staging import WrapperDestination

        return WrapperDestination(read)
    return Destination(read, None if callable(weights) else weights)


def _finish_version(
    weak: "weakref.ref[Subscriber]", staged: Mapping[str, Any], gpu: int | None, version: int
) -> list[str] | None:
    """The native hook. It gives the tensor, the cause and the kind of a refusal, if any."""
    # Weak, or a hook that refers to the subscriber would keep it for ever.
    if (subscriber := weak()) is None:
        raise ReferenceError("the Subscriber was collected; keep it until its pull is done")
    use_gpu(gpu)
    if (refusal := subscriber._finish_version(staged, version)) is None:
        return None
    tensor = refusal.tensor or ""
    kind = "invalid_argument" if isinstance(refusal, ArgumentError) else "plan"
    return [tensor, str(refusal).removeprefix(f"tensor '{tensor}': "), kind]


def _give_up_version(weak: "weakref.ref[Subscriber]") -> None:
    """Storage of the weights is about to be freed, and a relay may be serving it."""
    with contextlib.suppress(Error):  # A forked child has no version to give up.
        if (subscriber := weak()) and subscriber._last_write and subscriber._last_write.wait(0):
            subscriber.invalidate()


class _Written:
    """All that a pull writes to."""

    def __init__(self) -> None:
        self.replace([])

    def replace(self, tensors: list[Any]) -> None:
        self._tensors = tensors
        self._found: tuple[object, int, Storages] | None = None

    def storages(self, reads: int) -> Storages:
        """They are looked up again only when the destination's `reads` has changed."""
        tensors, found = self._tensors, self._found  # Another thread may be replacing them.
        if not found or found[0] is not tensors or found[1] != reads:
            now = Storages.of(tensors)
            # The same object goes on sharing the hold of the version that the weights have.
            is_same = found and found[2].is_same_as(now)
            found = self._found = tensors, reads, found[2] if found and is_same else now
        return found[2]


class Subscriber:
    """Fills one generator rank's weights from publishers, until `close` or collection.

    `weights` is a module, which ends up as `load_state_dict` would leave it, or a dict or a
    function that gives one. Their memory must not move. `ignore` has globs of the sources' tensors
    that are not read. `hook(version)` runs when all bytes are in place, before the version counts
    as held, and may write to the weights that fit `hook_changes`.

    `rename(name)` gives the name by which the weights or the loader know a source's tensor, or None
    to leave it unread. It comes first, so `ignore` has the new names.

    `loader` is an engine's `load_weights(iterable of (name, tensor))`. It runs on
    placeholders: first to learn what goes where, and then at each version for its other effects. It
    must fill every parameter but those that fit `keep`.

    `group` is the ranks of this generator: a process group of `torch.distributed`, or a `Group`.
    All of them then make a subscriber and call `pull` or `stage`, and get one version or all fail.

    `quantize` maps globs of the sources' tensors to formats, such as `{"*.weight": "fp8_block"}`.
    Where the weights have that format's dtype for a tensor that fits, the sources quantise it, and
    its scales fill weights of their own. The layers in each list of `fused` share a scale that is
    for a whole matrix; by default Q, K and V do, and gate and up.
    """

    def __init__(
        self,
        sources: Iterable[PublisherHandle],
        weights: Weights,
        *,
        ignore: Iterable[str] = (),
        rename: Rename | None = None,
        loader: Loader | None = None,
        keep: Iterable[str] = (),
        hook: Callable[[int], object] | None = None,
        hook_changes: Iterable[str] = ("*",),
        relay: bool = True,
        group: Any = None,
        quantize: Mapping[str, str] | None = None,
        fused: Fused | None = None,
    ) -> None:
        runtime = _runtime.current()
        handles = as_sources(sources)
        if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
            raise TypeError("a hook runs on a thread of its own; pass a function that is not async")
        ignore, group = as_globs(ignore), as_group(group)
        self._renaming = renaming = None if rename is None else Renaming(rename)
        quantising = Quantising(quantize, fused)

        def translate(offered: Offered, is_wanted: Callable[[str], bool] = bool) -> Offered:
            renamed = renaming.of_offered(offered) if renaming else offered
            return quantising.of_offered(renamed, is_wanted)

        self._destination = destination = _destination_of(
            weights, handles, ignore, loader, as_globs(keep), translate
        )
        self._hook = hook
        self._hook_thread = threading.local()
        self._last_write: _core.Future | None = None
        self._written = _Written()
        self._version_hold: YieldingHold | None = None
        changes = [*(as_globs(hook_changes) if hook else []), *destination.changes]
        weak, written = weakref.ref(self), self._written

        def make(sources: list[bytes], layout: Layout) -> _core.Subscriber:
            landing = destination.prepare(layout)
            written.replace(landing.listing.tensors)
            gpus = [one for one in destination.gpus | landing.listing.gpus if one is not None]
            finish = functools.partial(
                _finish_version, weak, landing.staged, min(gpus, default=None)
            )
            box = runtime.serve("hook", finish)
            names = renaming.serve() if renaming else None
            try:
                return _core.Subscriber.make(
                    runtime.native,
                    sources,
                    landing.listing.native,
                    [*ignore, *landing.ignore],
                    box,
                    changes,
                    relay,
                    group,
                    names,
                    quantising.native,
                )
            except BaseException:
                box.close()
                if names:
                    names.close()
                raise

        self._native = (
            ReplanningSubscriber(
                runtime.native,
                handles,
                destination,
                make,
                group is not None,
                functools.partial(translate, is_wanted=destination.may_hold_codes),
            )
            if destination.depends_on_sources
            else make(handles, {})
        )

    @property
    def version(self) -> int | None:
        """None before the first pull, while one writes, and after one has failed."""
        return self._native.version

    @property
    def last_pull(self) -> dict[str, Any]:
        """The bytes, requests, plans and attempts of the last pull or stage that has ended."""
        return self._native.last_pull()

    def pull(self, version: int | None = None, timeout: float | None = None) -> Future[int]:
        """Fills every weight from one version; by default the newest that every source offers."""
        self._check_storage()
        hold = StorageHold(self._storages())
        pending = self._native.pull(_number(version), timeout, self._stream())
        return self._wait_on_write(pending, hold)

    def stage(self, version: int | None = None, timeout: float | None = None) -> Future[int]:
        """As `pull`, into a second copy. The weights stay as they are until `commit`."""
        self._refuse_in_hook()
        return self._keeping_names(self._native.stage(_number(version), timeout))

    def commit(self) -> int:
        """Applies the staged version, and gives its number."""
        self._check_storage()
        hold = StorageHold(self._storages())
        return self._wait_on_write(self._native.commit(self._stream()), hold).get()

    def verify(self, timeout: float | None = None) -> Future[int]:
        """Compares the weights with the sources' by full digests, and gives the version.

        It moves no tensor data. If they differ it raises `MismatchError`, and gives up the version.
        """
        self._check_storage(checks_values=False)
        hold = StorageHold(self._storages())
        pending = self._native.verify(timeout, self._stream())

        def finish(done: _core.Future) -> int:
            try:
                return int(done.result())
            except MismatchError:  # The next pull is meant to overwrite the change.
                self._destination.forget()
                raise

        return Future(pending, finish, cancels=True, release=hold.release)

    def available(self, newer_than: int | None = None, timeout: float | None = None) -> Future[int]:
        """Waits for a version that every needed source offers. It moves no bytes.

        With no timeout it waits for as long as the sources live. After the trainer has been
        replaced, it also gives a lower number than the one last pulled.
        """
        return self._keeping_names(self._native.available(_number(newer_than), timeout))

    def set_sources(self, sources: Iterable[PublisherHandle]) -> None:
        """Replaces the sources, also for a pull that is under way."""
        self._native.set_sources(as_sources(sources))

    def invalidate(self) -> None:
        """Gives up the held version and the weights' registrations, so they can be freed."""
        self._refuse_in_hook()
        _future(self._native.invalidate()).get()
        self._release_storage()
        self._destination.forget()

    def close(self) -> None:
        """Fails what is pending."""
        self._refuse_in_hook()
        _future(self._native.close()).get()
        self._release_storage()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Subscriber stays in its process; make one there from the handles")

    def _keeping_names(self, pending: _core.Future) -> Future[int]:
        """The operation may need `rename` after the caller has dropped this subscriber."""
        if renaming := self._renaming:
            _runtime.current().when_done(pending, lambda: renaming)
        return _future(pending)

    def _refuse_in_hook(self) -> None:
        if getattr(self._hook_thread, "is_this_one", False):
            raise ArgumentError(
                "this would wait for the hook that called it; call it after the pull"
            )

    def _storages(self) -> Storages:
        return self._written.storages(self._destination.reads)

    def _stream(self) -> int:
        return current_stream(self._destination.gpus)

    def _check_storage(self, checks_values: bool = True) -> None:
        self._refuse_in_hook()
        complaint = self._destination.complaint()
        if not complaint and checks_values and self._is_at_rest():
            complaint = self._destination.complaint_at_rest()
        if complaint:
            _future(self._native.invalidate()).get()
            self._release_storage()
            raise complaint

    def _release_storage(self) -> None:
        hold, self._version_hold = self._version_hold, None
        if hold:
            hold.release()

    def _is_at_rest(self) -> bool:
        """Whether no pull is writing, and none has left the weights half written."""
        return self._last_write is None or (self._last_write.wait(0) and self.version is not None)

    def _finish_version(self, staged: Mapping[str, Any], version: int) -> Error | None:
        """All that follows the last byte of a version, before it counts as held."""
        self._hook_thread.is_this_one = True
        destination = self._destination
        if complaint := destination.complaint():
            return complaint
        destination.count_writes()
        try:
            has_run_code = destination.load(staged)
        except (ArgumentError, PlanError) as refusal:
            if isinstance(refusal, ArgumentError) and not refusal.tensor:
                raise  # A load hook's own mistake.
            return refusal
        if self._hook is not None and inspect.isawaitable(self._hook(version)):
            raise TypeError("the hook gave something to await; do the work before returning")
        if has_run_code or self._hook is not None:
            if complaint := destination.complaint():
                return complaint
            for gpu in destination.gpus - {None}:
                sys.modules["torch"].cuda.current_stream(gpu).synchronize()
        destination.remember()
        if self._version_hold is None:
            give_up = functools.partial(_give_up_version, weakref.ref(self))
            self._version_hold = YieldingHold(self._storages(), give_up)
        return None

    def _wait_on_write(self, pending: _core.Future, hold: StorageHold) -> Future[int]:
        lock, is_settled = threading.Lock(), False

        def settle() -> None:
            nonlocal is_settled
            with lock:
                if not is_settled:
                    is_settled = True
                    try:
                        pending.result()
                    except Exception:  # Some bytes may have landed.
                        self._destination.count_writes()

        def finish(done: _core.Future) -> int:
            settle()
            return int(done.result())

        self._last_write = pending
        # This also keeps the subscriber for its hook, if the caller drops it and the future.
        _runtime.current().when_done(pending, settle)
        return Future(pending, finish, cancels=True, release=hold.release)
