"""This process's runtime, and the Python threads that work for it."""

import atexit
import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from . import _core
from ._errors import ArgumentError, LimitError


def requests_of(box: _core.Mailbox) -> Iterator[_core.Request]:
    while not box.is_closed:
        yield from box.take()


def report_exception(request: _core.Request, failure: BaseException, detail: bytes = b"") -> None:
    """Fails a request with the traceback, less the frame that caught it."""
    frames = failure.__traceback__ and failure.__traceback__.tb_next
    summary = traceback.format_exception_only(failure)[0].strip()[:500]
    story = "".join(traceback.format_exception(type(failure), failure, frames)).rstrip()[: 1 << 20]
    text = f"it raised {summary}\n{story}".replace("\0", "\\0").encode(errors="backslashreplace")
    request.fail("actor", text + (detail and b"\0" + detail))


class Runtime:
    def __init__(self, settings: dict[str, str], is_rank: bool, is_for_other_hosts: bool) -> None:
        self.native = _core.Runtime.start(settings, is_rank, is_for_other_hosts)
        self.settings = settings
        self.stores: dict[bytes, _core.Store] = {}
        self.shown_meshes: set[str] = set()
        """The ids of those whose output goes to this process's."""
        self._tokens = itertools.count()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._threads: dict[threading.Thread, tuple[_core.Mailbox, bool]] = {}
        self._events = self.serve("events", self._hear, outlives=True)
        self._events.hear_of_objects_to_release()

    def start_thread(
        self, name: str, box: _core.Mailbox, work: Callable[[], None], outlives: bool = False
    ) -> None:
        """`work` must return once `box` closes: before the runtime, or with `outlives` after."""

        def run() -> None:
            try:
                work()
            finally:
                del self._threads[thread]

        thread = threading.Thread(target=run, name=f"shardwire.{name}", daemon=True)
        self._threads[thread] = box, outlives
        try:
            thread.start()
        except RuntimeError as refusal:
            del self._threads[thread]
            raise LimitError(f"cannot start a thread: {refusal}; raise `ulimit -u`") from None

    def serve(
        self, name: str, answer: Callable[[Any], object], outlives: bool = False
    ) -> _core.Mailbox:
        """A mailbox through which native threads call `answer`, with no need of the GIL."""
        box = _core.Mailbox.open()

        def work() -> None:
            for request in requests_of(box):
                try:
                    request.answer(answer(request.open()[0]))
                except BaseException as failure:
                    report_exception(request, failure)

        self.start_thread(name, box, work, outlives)
        return box

    def when_done(self, pending: _core.Future, callback: Callable[[], object]) -> None:
        token = next(self._tokens)
        self._callbacks[token] = callback
        pending.tell_when_done(self._events, token)

    def _hear(self, token: int | None) -> None:
        _core.release_objects()
        if token is not None:
            self._callbacks.pop(token)()

    def close(self) -> bool:
        """Fails what is pending. False if a user's code still runs on one of our threads."""
        for box, outlives in list(self._threads.values()):
            if not outlives:
                box.cancel()
        self.native.close()
        threads = self._threads.copy()
        for box, _ in threads.values():
            box.close()
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        _core.release_objects()
        return not self._threads


_lock = threading.Lock()
_current: Runtime | None = None


def current(
    settings: dict[str, str] | None = None, is_rank: bool = False, is_for_other_hosts: bool = False
) -> Runtime:
    """The arguments count only if this call starts it."""
    global _current
    if _current is None:
        with _lock:
            _current = _current or Runtime(settings or {}, is_rank, is_for_other_hosts)
    return _current


def init(
    *,
    listen: str | None = None,
    advertise: str | None = None,
    token: str | None = None,
    **settings: str | float | bool,
) -> None:
    """Starts this process's runtime with the given settings.

    Call it before any other use of Shardwire, since the first use starts the runtime by itself. The
    arguments override the settings file and the `SHARDWIRE_*` variables. A later call does nothing
    if it only repeats arguments of the first.

    Args:
        listen: Where to accept connections: `"HOST"` or `"HOST:PORT"`, or several separated by
            commas. `"0.0.0.0"` lets other hosts connect on any interface.
        advertise: The addresses that peers dial, separated by commas, if they differ from those of
            `listen`, as behind NAT.
        token: The secret that all processes share. The default comes from a private file in the
            home folder.
        **settings: Any other setting, such as `timeout=60` or `transport="tcp"`. Times are in
            seconds. Sizes are in bytes, or are strings such as `"256 MiB"`.

    Raises:
        ArgumentError: A setting is unknown or invalid, or the runtime has already started without
            these settings.

    Threads:
        Any thread may call it. It blocks until the runtime has started.
    """
    given = {"listen": listen, "advertise": advertise, "token": token, **settings}
    wanted = {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in given.items()
        if value is not None
    }
    if not wanted.items() <= current(wanted).settings.items():
        raise ArgumentError(
            "the runtime has started with other settings; call sw.init before anything else of "
            "Shardwire's, or set SHARDWIRE_* variables"
        )


@atexit.register
def _close() -> None:
    if _current is not None:
        _current.close()


def _forget_parent() -> None:
    global _current, _lock
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
