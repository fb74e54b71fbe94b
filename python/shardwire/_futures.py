import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from . import _core, _runtime
from ._errors import ArgumentError, CancelledError, DeadlineError, Error

T = TypeVar("T")

# Python runs signal handlers only between two waits.
_SLICE = 0.05


def _log_unread_error(done: _core.Future) -> None:
    try:
        done.result()
    except CancelledError:
        pass
    except Error as failure:
        import logging  # Slow to import, and most ranks never need it.

        logging.getLogger("shardwire").error("nobody read this result: %s", failure)


def _check_timeout(timeout: float) -> None:
    if not timeout >= 0:
        raise ArgumentError(f"timeout is {timeout}; give seconds from 0 up, or None")


class Future(Generic[T]):
    """The result of an operation that is under way. Wait for it with `get`, or `await` it.

    Shardwire makes futures; you never construct one. Dropping a future does not cancel its
    operation. If a transfer or a pull fails and nobody reads the result, the error goes to the
    logger `shardwire`.

    A wait can end early, because the timeout of `get` expires, Ctrl-C interrupts it, or the
    awaiting task is cancelled. What happens next depends on the operation:

    - A transfer, an operation of a subscriber, or a put or get of a store is cancelled. The wait
      raises only once the operation has stopped touching your tensors.
    - Any other operation, such as a call to an endpoint, goes on. You can wait for it again.

    Threads:
        Any number of threads may use one future, and all get the same result. `get` releases the
        GIL while it waits. `await` works in any asyncio event loop.
    """

    def __init__(
        self,
        native: _core.Future,
        finish: Callable[[_core.Future], T] | None = None,
        *,
        cancels: bool = False,
        release: Callable[[], None] | None = None,
    ) -> None:
        """`release` is called once the operation has ended, perhaps more than once."""
        self._native = native
        self._finish = finish or _core.Future.result
        self._cancels = cancels
        self._lock = threading.Lock()
        self._value: tuple[T] | None = None
        self._release = release
        self._is_unread = cancels
        if release and not self.done():
            _runtime.current().when_done(native, release)  # The future may be dropped.

    def __del__(self) -> None:
        if self._is_unread:
            # The runtime may have ended, or belong to the process that forked this one.
            with contextlib.suppress(Exception):
                if self._native.wait(0):
                    _log_unread_error(self._native)
                else:
                    report = functools.partial(_log_unread_error, self._native)
                    _runtime.current().when_done(self._native, report)

    def done(self) -> bool:
        """Returns whether the operation has ended, in success or failure. It does not block."""
        if (is_done := self._native.wait(0)) and self._release:
            self._release()
        return is_done

    def cancel(self) -> None:
        """Asks the operation to end, and returns at once.

        The operation may touch its tensors until the future is done, and may still succeed. A call
        that has been sent to an endpoint still runs there.
        """
        self._native.cancel(None)

    def get(self, timeout: float | None = None) -> T:
        """Waits for the operation to end. Ctrl-C interrupts the wait.

        Args:
            timeout: Seconds to wait. With `None`, only the operation's own timeout applies.

        Returns:
            The operation's result.

        Raises:
            DeadlineError: `timeout` has expired.
            Error: The operation has failed. The call that returned this future lists the causes.
        """
        if timeout is not None:
            _check_timeout(timeout)
        try:
            is_done = self._wait(math.inf if timeout is None else timeout)
        except BaseException:
            if self._cancels:
                self._stop(None)
            raise
        if not is_done:
            if not self._cancels:
                raise DeadlineError(
                    f"no result after {timeout:g} s; wait again, or allow more time"
                )
            self._stop(timeout)
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Slow to import, and most ranks never need it.

        if not self.done():
            loop = asyncio.get_running_loop()
            arrived = asyncio.Event()
            _runtime.current().when_done(
                self._native, lambda: loop.call_soon_threadsafe(arrived.set)
            )
            try:
                yield from arrived.wait().__await__()
            except asyncio.CancelledError:
                if self._cancels:
                    self.cancel()
                while self._cancels and not self.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        yield from arrived.wait().__await__()
                raise
        elif self._cancels:  # A loop of quick operations must let other tasks run.
            yield
        return self._result()

    def __repr__(self) -> str:
        return "<shardwire.Future, done>" if self.done() else "<shardwire.Future, pending>"

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._native.wait(min(seconds, _SLICE)):
            if (seconds := deadline - time.monotonic()) <= 0:
                return False
        return True

    def _stop(self, expired_after: float | None) -> None:
        self._is_unread = False
        self._native.cancel(expired_after)
        # Memory is quiet far sooner. After that it waits for a user's hook, which may never end.
        if not self._native.wait(2):
            self._wait(math.inf)

    def _result(self) -> T:
        self._is_unread = False
        if self._release:
            self._release()
        _core.release_objects()
        with self._lock:
            self._value = self._value or (self._finish(self._native),)
            return self._value[0]


class Finished(Future[T]):
    """The future of an operation that succeeded before it returned."""

    _is_unread = False

    def __init__(self, value: T) -> None:
        self._known = value

    def done(self) -> bool:
        return True

    def cancel(self) -> None:
        pass

    def get(self, timeout: float | None = None) -> T:
        if timeout is not None:
            _check_timeout(timeout)
        return self._known

    def _wait(self, seconds: float) -> bool:
        return True

    def __await__(self) -> Generator[Any, None, T]:
        yield  # A loop of small reads must let other tasks run.
        return self._known
