"""The trainer's side: publishes a model, and has vLLM's engines fetch it."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from ..._errors import ArgumentError
from ..._globs import as_globs
from ..._sync import Publisher, PublisherHandle
from ..._weights import Weights
from .._ranks import on_every_rank
from ._clients import Client, client_of

T = TypeVar("T")

_POLL_INTERVAL = 0.01


class WeightSync:
    """Keeps vLLM's engines on a trainer's weights. Every rank of `group` makes every call.

    `engines` is the URL of `vllm serve`, a `vllm.LLM`, a Ray actor of one, or a list of those. An
    engine that several ranks name is driven by the first of them. `timeout` bounds each fetch.
    `ignore` has globs of the trainer's tensors that are no part of the engine's model, and `keep`
    of the engine's parameters that the trainer lacks. Other keywords are the `Publisher`'s.
    """

    def __init__(
        self,
        weights: Weights,
        engines: Any,
        *,
        group: Any = None,
        timeout: float = 300,
        ignore: Iterable[str] = (),
        keep: Iterable[str] = (),
        **publisher_options: Any,
    ) -> None:
        self._group, self._timeout = group, timeout
        # Plain tensors are whole on every rank of a data-parallel trainer, and pulls compare them.
        options = {"snapshot": False, "replicated": "*", **publisher_options}
        self._is_zero_copy = not options["snapshot"]
        self._version = 0
        self._staged: int | None = None
        named = (
            [] if engines is None else engines if isinstance(engines, list | tuple) else [engines]
        )
        clients: list[Client] = []

        def set_up() -> tuple[PublisherHandle, list[str | None]]:
            # A call may wait for the version, and then for its bytes.
            clients.extend(client_of(one, 3 * timeout) for one in named)
            self.publisher = Publisher(weights, **options)
            return self.publisher.handle, [one.key for one in clients]

        ranks = self._together(set_up)
        self.handles = [handle for handle, _ in ranks]
        """Those of all ranks, for a replica or a subscriber of your own."""
        driven = {
            key for _, keys in ranks[: self.handles.index(self.publisher.handle)] for key in keys
        }
        self._clients = [one for one in clients if one.key is None or one.key not in driven]
        self._init_info = {
            "sources": [one.to_bytes().hex() for one in self.handles],
            "ignore": as_globs(ignore),
            "keep": as_globs(keep),
        }
        self._on_engines(self._connect)

    def update(self, version: int | None = None) -> int:
        """Publishes the weights, and returns once every engine serves them.

        Numbers increase, by default by one. The optimizer may write again afterwards.
        """
        number = self._publish(version)

        def update(client: Client) -> None:
            self._connect(client)
            self._send(client, number, stage=False)

        self._read_by_engines(update)
        return number

    def stage(self, version: int | None = None) -> int:
        """Publishes the weights, and has the engines fetch them while they go on decoding.

        With snapshots it returns at once, and otherwise when they have been fetched.
        """
        number = self._publish(version)

        def stage(client: Client) -> None:
            self._connect(client)
            self._send(client, number, stage=True)
            if self._is_zero_copy:
                self._wait_for_stage(client, number)
                # A server with several data-parallel engines reports only on the first.
                client.ask_workers("shardwire_wait_for_stage")

        self._read_by_engines(stage)
        self._staged = number
        return number

    def commit(self) -> int:
        """Has the engines serve the staged version, each once it has fetched it."""
        if (number := self._staged) is None:
            raise ArgumentError("nothing is staged; call stage first")
        self._staged = None

        def commit(client: Client) -> None:
            self._connect(client)
            self._wait_for_stage(client, number)
            self._send(client, number, stage=False)

        self._on_engines(commit)
        return number

    def close(self) -> None:
        """The engines keep the weights that they have. This concerns one rank alone."""
        self.publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _together(self, work: Callable[[], T]) -> list[T]:
        return on_every_rank(self._group, "trainer rank", work)

    def _publish(self, version: int | None) -> int:
        number = self._version + 1 if version is None else operator.index(version)
        self._staged = None

        def publish() -> int:
            self.publisher.publish(number)
            self._version = number
            return number

        try:
            if len(numbers := set(self._together(publish))) > 1:
                raise ArgumentError(f"the ranks name versions {sorted(numbers)}; name one on all")
        except Exception:
            self._retract()
            raise
        return number

    def _retract(self) -> None:
        if self._is_zero_copy:
            self.publisher.retract()

    def _read_by_engines(self, work: Callable[[Client], None]) -> None:
        try:
            self._on_engines(work)
        finally:
            self._retract()

    def _on_engines(self, work: Callable[[Client], None]) -> None:
        """An engine that fails does not keep the others from finishing."""

        def drive() -> None:
            if len(self._clients) == 1:
                return work(self._clients[0])
            with ThreadPoolExecutor(len(self._clients) or 1) as threads:
                for outcome in [threads.submit(work, one) for one in self._clients]:
                    outcome.result()

        self._together(drive)

    def _connect(self, client: Client) -> None:
        """The engine may have restarted or been given other sources. If not, this costs nothing."""
        client.call("init_weight_transfer_engine", init_info=self._init_info)

    def _send(self, client: Client, version: int, stage: bool) -> None:
        status = client.ask_workers("shardwire_status")[0]
        with contextlib.ExitStack() as stack:
            if status["needs_pause"]:
                client.pause()
                stack.callback(client.resume)
            self._transfer(client, version, stage)

    def _transfer(self, client: Client, version: int, stage: bool) -> None:
        client.call("start_weight_update")
        info = {"version": version, "stage": stage, "timeout": self._timeout}
        client.call("update_weights", update_info=info)
        client.call("finish_weight_update", weight_version=None if stage else str(version))

    def _wait_for_stage(self, client: Client, version: int) -> None:
        """An engine that finds other tensors than it has planned for is asked once more."""
        if "outdated" in _states_after_stage(client):
            self._send(client, version, stage=True)
            _states_after_stage(client)


def _states_after_stage(client: Client) -> list[str | None]:
    """A stage ends by its timeout at the latest. Its error comes from the commit."""
    while "fetching" in (
        states := [one["stage"] for one in client.ask_workers("shardwire_status")]
    ):
        time.sleep(_POLL_INTERVAL)
    return states
