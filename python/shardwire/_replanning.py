"""A native subscriber that is made anew when the shapes that it must take change.

Extra state and the inputs of load hooks have the trainer's shapes, which may change.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _core
from ._destinations import Destination, Layout, Offered
from ._errors import ArgumentError, CancelledError, DeadlineError, Error, MismatchError, PlanError

_SLICE = 0.02
# How long ranks may disagree on a shape, since they publish one after another.
_LONGEST_DISAGREEMENT = 10.0

Start = Callable[[_core.Subscriber, float | None], _core.Future]


class _Operation:
    """Stands for a native future, and runs native operations one after another on a thread."""

    def __init__(self, work: Callable[["_Operation"], int], timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ArgumentError(f"timeout is {timeout}; give seconds from 0 up, or None")
        self._timeout = timeout
        self._began = time.monotonic()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._is_done = threading.Event()
        self._listeners: list[tuple[_core.Mailbox, int]] = []
        self._outcome: int | BaseException = 0
        self._cancelled: tuple[float | None] | None = None
        self._current: _core.Future | None = None
        self._work = [work]
        threading.Thread(target=self._run, name="shardwire.pull", daemon=True).start()

    def _run(self) -> None:
        try:
            self._outcome = self._work.pop()(self)
        except BaseException as failure:
            self._outcome = failure
        with self._lock:
            self._is_done.set()
        for box, token in self._listeners:
            _core.tell(box, token)

    def wait(self, seconds: float) -> bool:
        if os.getpid() != self._pid:
            raise Error("this object belongs to the process that forked this one; use it there")
        return self._is_done.wait(seconds)

    def cancel(self, expired_after: float | None) -> None:
        with self._lock:
            self._cancelled = self._cancelled or (expired_after,)
            if self._current is not None:
                self._current.cancel(expired_after)

    def result(self) -> int:
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def tell_when_done(self, box: _core.Mailbox, token: int) -> None:
        with self._lock:
            if not self._is_done.is_set():
                self._listeners.append((box, token))
                return
        _core.tell(box, token)

    def time_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(self._timeout - (time.monotonic() - self._began), 0)

    def check(self) -> None:
        expired_after = self._timeout
        if self._cancelled:
            (expired_after,) = self._cancelled
            if expired_after is None:
                raise CancelledError("the operation was cancelled")
        elif self.time_left() != 0:
            return
        raise DeadlineError(f"no result after {expired_after:g} s; allow more time")

    def follow(self, pending: _core.Future, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        with self._lock:
            self._current = pending
            if self._cancelled:
                pending.cancel(*self._cancelled)
        while not pending.wait(_SLICE):
            if not is_wanted():
                pending.cancel(None)
        return pending.result()


class ReplanningSubscriber:
    """It has the methods of `_core.Subscriber`."""

    def __init__(
        self,
        runtime: _core.Runtime,
        sources: list[bytes],
        destination: Destination,
        make: Callable[[list[bytes], Layout], _core.Subscriber],
        is_in_group: bool,
        translate: Callable[[Offered], Offered],
    ) -> None:
        self._translate = translate
        self._is_in_group = is_in_group
        self._runtime = runtime
        self._sources = sources
        self._destination = destination
        self._make = make
        self._lock = threading.Lock()
        self._layout: Layout = {}
        self._planned_for: list[bytes] | None = None
        # One plans and fetches, one has written the weights, and one has a version staged.
        self._newest = self.holder = self._stager = self._reporter = make(sources, {})
        self._turns: list[_Operation] = []
        self._is_closed = False

    @property
    def version(self) -> int | None:
        return self.holder.version

    def last_pull(self) -> dict[str, Any]:
        return self._reporter.last_pull()

    def pull(self, version: int | None, timeout: float | None, stream: int) -> Any:
        start = functools.partial(self._start_pull, version, stream)
        return self._in_turn(functools.partial(self._fetch, start), timeout)

    def _start_pull(
        self, version: int | None, stream: int, native: _core.Subscriber, left: float | None
    ) -> _core.Future:
        self._write_with(native)
        self._stager = self._reporter = native
        return native.pull(version, left, stream)

    def stage(self, version: int | None, timeout: float | None) -> Any:
        def start(native: _core.Subscriber, left: float | None) -> _core.Future:
            self._reporter = native
            return native.stage(version, left)

        def work(operation: _Operation) -> int:
            self._stager = self.holder
            staged = self._fetch(start, operation)
            self._stager = self._reporter
            return staged

        return self._in_turn(work, timeout)

    def commit(self, stream: int) -> Any:
        def work(operation: _Operation) -> int:
            self._write_with(self._stager)
            loads = self._destination.loads
            version = int(operation.follow(self.holder.commit(stream)))
            if not self._gives_up_changed(operation, loads):
                return version
            if self._is_in_group:
                raise MismatchError("the weights have changed since stage was called; stage again")
            return self._retry(functools.partial(self._start_pull, version, stream), operation)

        return self._in_turn(work, None)

    def verify(self, timeout: float | None, stream: int) -> Any:
        def work(operation: _Operation) -> int:
            try:
                version = int(operation.follow(self.holder.verify(operation.time_left(), stream)))
            except MismatchError as failure:
                failure.tensors = sorted({*failure.tensors, *self._destination.changed_names()})
                raise
            if not (names := self._destination.changed_names()):
                return version
            operation.follow(self.holder.invalidate())
            changed = MismatchError(
                f"tensor '{names[0]}': it has changed since version {version} was loaded; pull "
                "again, and find what writes to it"
            )
            changed.tensor, changed.tensors = names[0], names
            raise changed

        return self._in_turn(work, timeout)

    def available(self, newer_than: int | None, timeout: float | None) -> Any:
        def start(native: _core.Subscriber, left: float | None) -> _core.Future:
            return native.available(newer_than, left)

        return _Operation(functools.partial(self._retry, start), timeout)

    def invalidate(self) -> Any:
        def work(operation: _Operation) -> int:
            for native in {self.holder, self._stager}:
                operation.follow(native.invalidate())
            return 0

        return self._in_turn(work, None)

    def set_sources(self, sources: list[bytes]) -> None:
        with self._lock:
            for native in {self._newest, self.holder, self._stager, self._reporter}:
                native.set_sources(sources)
            self._sources = sources

    def close(self) -> Any:
        with self._lock:
            self._is_closed = True
            closing = [
                native.close()
                for native in {self._newest, self.holder, self._stager, self._reporter}
            ]
        return self._in_turn(
            lambda operation: len([operation.follow(one) for one in closing]), None
        )

    def _in_turn(self, work: Callable[[_Operation], int], timeout: float | None) -> _Operation:
        def take_turn(operation: _Operation) -> int:
            for one in earlier:
                while not one.wait(_SLICE):
                    operation.check()
            return work(operation)

        with self._lock:
            earlier = [one for one in self._turns if not one.wait(0)]
            self._turns = [*earlier, _Operation(take_turn, timeout)]
            return self._turns[-1]

    def _write_with(self, native: _core.Subscriber) -> None:
        if native is not self.holder:
            # It may be relaying the weights.
            given_up = self.holder.invalidate()
            while not given_up.wait(1):
                pass
            given_up.result()
            self.holder = native

    def _gives_up_changed(self, operation: _Operation, loads: int) -> bool:
        """The core loads nothing if it holds the version, and knows only the staging tensors."""
        if self._destination.loads != loads or not self._destination.changed_names():
            return False
        operation.follow(self.holder.invalidate())
        return True

    def _fetch(self, start: Start, operation: _Operation) -> int:
        loads, held = self._destination.loads, self.version
        if self._is_in_group:  # The other ranks would not join a second fetch.
            if held is not None:
                self._gives_up_changed(operation, loads)
            return self._retry(start, operation)
        version = self._retry(start, operation)
        if version == held and self._gives_up_changed(operation, loads):
            return self._retry(start, operation)
        return version

    def _retry(self, start: Start, operation: _Operation) -> int:
        """Starts again after a plan error that a change of shapes explains."""
        patience = None
        may_have_met_change = True
        while True:
            if self._planned_for is not self._sources:
                self._plan(operation)
            native = self._newest
            try:
                return int(operation.follow(start(native, operation.time_left())))
            except PlanError as failure:
                is_shared = len(self._sources) > 1 and failure.tensor in self._layout
                is_split = is_shared and self._sources_disagree(operation, failure.tensor)
                self._plan(operation)
                has_changed = is_split or self._newest is not native
                if not (has_changed or (is_shared and may_have_met_change)):
                    raise
                may_have_met_change = has_changed
                if is_split:
                    time.sleep(_SLICE)
                    patience = patience or time.monotonic() + _LONGEST_DISAGREEMENT
                    left = operation.time_left()
                    if time.monotonic() > patience or (left is not None and left < 4 * _SLICE):
                        raise

    def _offered_by(self, sources: list[bytes], operation: _Operation) -> Offered | None:
        """None if the sources are replaced meanwhile, or this is closed."""
        current = self._sources

        def is_wanted() -> bool:
            return self._sources is current and not self._is_closed

        pending = _core.list_offered(self._runtime, sources, operation.time_left())
        try:
            offered: Offered = operation.follow(pending, is_wanted)
        except CancelledError:
            if is_wanted():
                raise
            return None
        return self._translate(offered)

    def _sources_disagree(self, operation: _Operation, tensor: str | None) -> bool:
        forms = {
            (dtype, *shape)
            for source in self._sources
            for name, dtype, shape in self._offered_by([source], operation) or ()
            if name == tensor
        }
        return len(forms) > 1

    def _plan(self, operation: _Operation) -> None:
        while not self._is_closed:
            offered = self._offered_by(sources := self._sources, operation)
            with self._lock:
                if offered is None or sources is not self._sources or self._is_closed:
                    continue
                if (layout := self._destination.layout(offered)) != self._layout:
                    self._newest, self._layout = self._make(sources, layout), layout
                self._planned_for = sources
                return
