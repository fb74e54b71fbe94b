"""The generator's side of weight sync."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from . import _core, _runtime, _weights
from ._destinations import Destination, Layout, Offered, needs_staging
from ._errors import ArgumentError, Error, MismatchError, PlanError
from ._futures import Future
from ._globs import as_globs
from ._gpus import use_gpu
from ._groups import as_group
from ._quantising import Fused, Quantising
from ._renaming import Rename, Renaming
from ._replanning import ReplanningSubscriber
from ._storage import StorageHold, Storages, YieldingHold
from ._sync import PublisherHandle, as_sources
from ._tensors import current_stream
from ._weights import Weights
from ._wrappers import is_module

Loader = Callable[[Iterable[tuple[str, Any]]], object]


def _number(version: int | None) -> int | None:
    return None if version is None else operator.index(version)


def _future(pending: Any) -> Future[Any]:
    """For an operation of either kind of native subscriber."""
    return Future(pending, operator.methodcaller("result"), cancels=True)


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
    """Fills one generator rank's weights, in place, from the trainer's publishers.

    A pull fills every weight from one version, or fails. The two sides may be sharded differently,
    and may use different floating-point dtypes. The page "Rules of weight sync" explains leases,
    proofs, dtypes, relays and restarts.

    ```python
    import torch
    import shardwire as sw

    trainer, generator = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    publisher = sw.Publisher(trainer, snapshot=False)
    subscriber = sw.Subscriber([publisher.handle], generator)
    publisher.publish(7)
    assert subscriber.pull().get() == 7

    publisher.retract()  # Before the optimizer writes, unless there are snapshots.
    publisher.publish(8)
    newer = subscriber.available(newer_than=7).get()
    subscriber.stage(newer).get()  # The generator can go on running meanwhile.
    subscriber.commit()  # Between two decode steps.
    assert subscriber.verify().get() == subscriber.version == 8
    ```

    Keep the subscriber between pulls, since the first one has to connect and plan. It lasts until
    `close`, the end of a `with` block, or garbage collection. It cannot be pickled.

    Args:
        sources: The handles of the trainer's publishers, one for each rank.
        weights: A module, a dict from names to tensors, or a function that returns such a dict or
            yields its items. Values are the same as for a `Publisher`. A function is called
            repeatedly, and must give the same memory each time.
        ignore: Globs of the sources' tensors that this subscriber does not read. Any other tensor
            that it leaves unread is a `PlanError`.
        rename: A function that takes the name of a source's tensor, and returns the name that the
            weights or the loader use, or `None` to leave the tensor unread. It is called once for
            each name. It applies first, so `ignore` matches the new names.
        loader: An engine's own function that loads an iterable of `(name, tensor)`, such as
            `model.load_weights`. See "Loader tracing" below.
        keep: With a `loader`, globs of the parameters that it need not fill completely.
        hook: A function that is called with the version's number after the bytes have arrived, for
            example to repack weights or drop a cache. It cannot be async.
        hook_changes: Globs of the weights that the hook may write to, by default all. They are
            digested before and after the hook, fetched for every new version, and never relayed, so
            a shorter list makes pulls faster.
        relay: Whether subscribers serve each other when the sources are across a network, so that
            the trainer sends about one copy however many replicas there are.
        group: The ranks of this generator, as a process group of `torch.distributed` or a `Group`.
            Each of them makes a subscriber with the same sources and calls `pull` or `stage`. Then
            all get the same version, or all fail.
        quantize: A dict from globs of the sources' names to formats, such as
            `{"*.weight": "fp8_block"}`. The first glob that matches counts. The sources quantise a
            tensor only if its destination has the dtype of the format's codes, and the scales fill
            a weight of their own, such as `NAME_scale_inv`. The formats are `fp8_block`,
            `fp8_tensor`, `fp8_channel`, `mxfp8`, `mxfp4` and `nvfp4`.
        fused: Groups of layers that the engine fuses, by the last parts of their names, such as
            `[("w1", "w3")]`. Each group shares one scale, in the formats that have a scale for a
            whole matrix. The default covers the usual names of the query, key and value
            projections, and of the gate and up projections.

    Raises:
        TypeError: A source is not a `PublisherHandle`, a value is not a tensor, or the hook is
            async.
        ArgumentError: There is no source or one is listed twice, a weight cannot be written to, or
            a format is unknown.
        PlanError: Two weights overlap, a DTensor is `Partial`, or the loader cannot be traced.
            Other disagreements with the sources are raised by the first pull.

    Threads:
        Any thread may use it, but call `pull`, `stage`, `commit`, `verify` and `invalidate` from
        one thread at a time. You need not wait for one future before the next call: the operations
        run in the order of the calls. `commit`, `invalidate` and `close` block.

        The hook, the loader and a module's load hooks run on a thread of the subscriber's, with the
        weights' GPU current. There, those five methods and `close` raise `ArgumentError`, since
        they would wait for the hook itself. `rename` may run on another thread, and a function
        given as `weights` runs on both the caller's and the subscriber's.

        The constructor is a collective call if `group` is a process group. With a `loader` it waits
        for the sources to answer, and runs the loader once on the calling thread.

    ### After the last byte

    When a version's last byte has arrived, the subscriber checks that the weights still have their
    storage, increments each tensor's `_version` as `copy_` does, runs any loading code, and calls
    the hook. It then waits for the GPU work that these have queued. Only then does it hold the
    version. All this happens whether or not you wait for the future. A failed pull increments
    `_version` too.

    These steps count towards the pull's timeout, but nothing can interrupt them. If a hook is late,
    the subscriber's next operations wait for it.

    ### Moving or freeing the weights

    The weights must stay in the same memory. If a tensor has been added, removed or given other
    storage, as by `.to()` or `.data =`, then `pull`, `commit` and `verify` raise a `PlanError` that
    names it. Make a new subscriber in that case.

    Freeing the weights with `untyped_storage().resize_` between pulls gives up the version, as
    `invalidate` does. To notice that, the first pull into a PyTorch tensor wraps
    `torch.UntypedStorage.resize_`.

    ### Modules

    A module ends up as `load_state_dict` would leave it. Bytes go straight into its own tensors
    wherever loading would only copy them there. Otherwise `load_state_dict` runs for each version,
    and anything that it refuses is a `PlanError`.

    | The module has | Bytes arrive in |
    |---|---|
    | Load post-hooks | its own tensors |
    | Load pre-hooks, or its own `_load_from_state_dict` | staging tensors, for it and submodules |
    | Its own `load_state_dict`, as under TorchRec, or FSDP1 | staging tensors, for everything |
    | Extra state, a sparse tensor or a wrapper subclass | a staging tensor, for that value |

    Staging tensors have the trainer's shapes, which may change from version to version. They take
    one more copy of those weights, and another while they load. What is loaded from them is hashed,
    so that `verify` and a repeated pull notice later changes.

    Names leave out wrappers, as they do for a `Publisher`. Extra state or a PEFT adapter that only
    one side has is a `PlanError`, unless its name matches `ignore`. The generator's own adapters
    cannot be filled while they are merged.

    ### Loader tracing

    With `loader=model.load_weights`, a fused or sharded model needs no table of what goes where.
    The subscriber runs the loader on placeholders, which have the sources' names, shapes and dtypes
    but no memory. Each `copy_` of a placeholder into the model becomes a destination for pulls. The
    loader must do its copying on the thread that calls it.

    After the bytes of each version, the loader runs on placeholders again. So whatever else it
    does, such as zeroing padding or dropping a cache, really happens for each version.
    `examples/fused_llama.py` has such a loader. For vLLM, use Shardwire's vLLM back end, which also
    handles repacking and the prefix cache.

    The loader may:

    - slice, split, select, transpose, reshape, repeat, join or clone a source;
    - cast a source to the destination's dtype, or to a wider one;
    - call `fill_(source.item())`.

    It is a `PlanError` if the loader:

    - computes with a source, reads its values, or copies it anywhere but into the weights. The
      error names the operation.
    - touches a part of a parameter that it has loaded, or reads one that it is about to load.
      Derive such tensors in a `hook`.
    - skips a source whose name matches no glob of `ignore`.
    - leaves part of a parameter unfilled, and its name matches no glob of `keep`.
    - copies to other places than it did the first time. Make a new subscriber.

    An engine that repacks a loaded parameter must do so in a `hook`. Otherwise the next pull raises
    `PlanError`, because it would undo the repacking. The subscriber detects this from 64 sampled
    elements of each parameter. Filling a parameter with one value does not count as repacking, and
    the pull repairs it. Call `invalidate` before any other change that pulls are meant to
    overwrite.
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
        """The version that the weights hold.

        It is `None` before the first pull, while a pull or commit is writing, after one has failed
        part way, and after `invalidate` or a failed comparison in `verify`.
        """
        return self._native.version

    @property
    def last_pull(self) -> dict[str, Any]:
        """A report of the last `pull` or `stage` that has ended, as a dict.

        - `useful_bytes`: the tensor bytes that it fetched, after any quantising and deltas.
        - `wire_bytes`: the tensor bytes that the transports moved for that, retries included.
        - `bytes_by_transport`: a dict of the bytes that each transport moved, such as `"shm"`,
          `"verbs"` or `"tcp"`.
        - `requests`: the number of copies and network requests.
        - `packed_bytes`: the part of `useful_bytes` that the sources first packed into a staging
          buffer, because rows were short or needed a cast.
        - `relayed_bytes`: the part of `useful_bytes` that came from other subscribers.
        - `skipped_bytes`: the bytes that it did not fetch, because digests proved them correct.
        - `patched_bytes`: the bytes of weights that deltas brought up to date.
        - `delta_bytes`: the part of `useful_bytes` that those deltas took.
        - `plans`: how many transfer plans it had to make. It is 0 if it reused the last one.
        - `attempts`: more than 1 if it lost a lease or a source and started again.
        """
        return self._native.last_pull()

    def pull(self, version: int | None = None, timeout: float | None = None) -> Future[int]:
        """Starts filling every weight from one version.

        It begins after the work that is queued on the weights' CUDA stream. Do not use the weights
        until the future is done. If it fails after it has begun to write, the weights hold no
        version until the next pull repairs them. Use `stage` to keep the old version through a
        failure.

        Args:
            version: The version to fetch, which it waits for if necessary. The default is the
                newest that every needed source offers. Pulling the held version again fetches only
                the tensors that differ from the sources'.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the version's number.

        Raises:
            PlanError: At once, if a weight has moved or has been repacked. From the future, if the
                sources and the weights disagree on names, shapes or dtypes, or the sources belong
                to different runs.
            VersionGoneError: From the future, if the sources no longer offer `version`.
            MismatchError: From the future, if the trainer wrote without `retract`, or its replicas
                differ.
            ArgumentError: From the future, if a finite value would become infinite in the weight's
                dtype, or a tensor to be quantised has a NaN or an infinity.
            ActorError: From the future, if the hook or `rename` raised an exception.
            StaleHandleError: From the future, if a needed publisher has closed.
            PeerLostError: From the future, if a needed publisher has died or cannot be reached.
            DeadlineError: From the future, if the timeout expires, as when some source has not
                published the version.
        """
        self._check_storage()
        hold = StorageHold(self._storages())
        pending = self._native.pull(_number(version), timeout, self._stream())
        return self._wait_on_write(pending, hold)

    def stage(self, version: int | None = None, timeout: float | None = None) -> Future[int]:
        """Starts fetching a version into a second copy of the weights, for `commit` to apply.

        The generator can go on running meanwhile. The weights and their version stay as they are,
        even if this fails.

        Args:
            version: The version to fetch, as for `pull`.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the staged version's number.

        Raises:
            LimitError: From the future, if there is no memory for the second copy.
            Error: From the future, for the same causes as in `pull`. The hook does not run until
                `commit`.
        """
        self._refuse_in_hook()
        return self._keeping_names(self._native.stage(_number(version), timeout))

    def commit(self) -> int:
        """Copies the staged version into the weights and runs the hook. It blocks until both end.

        Returns:
            The version's number.

        Raises:
            ArgumentError: No version is staged.
            PlanError: A weight has moved or has been repacked, or loading refuses the version.
            MismatchError: A weight that `stage` skipped, or fetched a delta for, has changed since.
                Stage again.
            ActorError: The hook raised an exception.
            DeadlineError: The hook took longer than the `timeout` setting.
        """
        self._check_storage()
        hold = StorageHold(self._storages())
        return self._wait_on_write(self._native.commit(self._stream()), hold).get()

    def verify(self, timeout: float | None = None) -> Future[int]:
        """Starts checking that the weights equal the sources' tensors of the held version.

        It compares digests of every element, after any cast, and moves no tensor data.

        Args:
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            A future of the held version's number.

        Raises:
            MismatchError: From the future, if they differ. Its `tensors` lists the names. The
                subscriber gives up the version, and the next pull repairs the weights.
            VersionGoneError: From the future, if the sources have been replaced, or no longer offer
                the version and the subscriber has no digests of it from earlier.
            ArgumentError: From the future, if the weights hold no version.
            PlanError: At once, if a weight has moved.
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
        """Starts waiting for a version that every needed source offers. It moves no tensor data.

        Args:
            newer_than: Only a higher version counts. By default any does. A trainer that resumes
                from a checkpoint goes back to lower numbers. So once all sources have been
                replaced, a bound up to the last pulled version is ignored.
            timeout: Seconds to wait. With `None`, it waits for as long as the sources answer.

        Returns:
            A future of the version's number.

        Raises:
            DeadlineError: From the future, if the timeout expires. With no timeout, if a source has
                not answered for the `timeout` setting.
            PeerLostError: From the future, if a needed publisher has died or cannot be reached.
            StaleHandleError: From the future, if a needed publisher has closed.
            PlanError: From the future, if the sources cannot fill the weights.
        """
        return self._keeping_names(self._native.available(_number(newer_than), timeout))

    def set_sources(self, sources: Iterable[PublisherHandle]) -> None:
        """Replaces the sources, as after the trainer has restarted.

        It returns at once, and also applies to a pull that is under way.

        Args:
            sources: The handles of all the publishers to read from now on.

        Raises:
            TypeError: A source is not a `PublisherHandle`.
            ArgumentError: There is no source, or one is listed twice.
        """
        self._native.set_sources(as_sources(sources))

    def invalidate(self) -> None:
        """Gives up the held version, and unpins the weights' memory so that it can be freed.

        Call it before you offload or overwrite the weights. It blocks until earlier operations have
        ended. The next pull fetches everything.
        """
        self._refuse_in_hook()
        _future(self._native.invalidate()).get()
        self._release_storage()
        self._destination.forget()

    def close(self) -> None:
        """Ends the subscriber. Its pending operations fail with `CancelledError`."""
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
                "a hook cannot call this method of its Subscriber, which would wait for the hook; "
                "call it after the pull"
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
            raise TypeError(
                "the hook returned an awaitable, which nothing would await; do the work before "
                "returning"
            )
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
