"""A version that a thread fetches while the engine decodes."""

import threading
from concurrent.futures import Future

from ._update import Delivery, Update


class Stage:
    def __init__(self, update: Update, version: int, timeout: float | None) -> None:
        self.version = version
        self.outcome: Future[Delivery | None] = Future()
        self._cancelled = threading.Event()

        def fetch() -> None:
            try:
                self.outcome.set_result(update.stage(version, timeout, self._cancelled))
            except Exception as failure:
                self.outcome.set_exception(failure)

        threading.Thread(target=fetch, name="shardwire.stage", daemon=True).start()

    @property
    def state(self) -> str:
        """It is "outdated" if the sources have other tensors than were planned for."""
        if not self.outcome.done():
            return "fetching"
        if self.outcome.exception():
            return "failed"
        return "ready" if self.outcome.result() else "outdated"

    def cancel(self) -> None:
        """The thread fetches no further tensor."""
        self._cancelled.set()
