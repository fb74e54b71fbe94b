"""The trainer's side: publishes a model, and has vLLM's engines fetch it."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from ..._errors import ArgumentError
from ..._globs import as_globs
from ..._publisher import Publisher
from ..._sync import PublisherHandle
from ..._weights import Weights
from .._ranks import on_every_rank
from ._clients import Client, client_of

T = TypeVar("T")

_POLL_INTERVAL = 0.01


class WeightSync:
    """Publishes a trainer's weights, and has vLLM engines fetch and serve them.

    Make one on every rank of the trainer. It makes a `Publisher` on each rank, gathers their
    handles, and makes vLLM's weight transfer calls. The engines must be running, and keep their
    weights until the first `update` or `commit`. As a context manager, it calls `close` at the end.

    Every rank of `group` must call the constructor, `update`, `stage` and `commit`, in the same
    order. If such a call fails on one rank, it raises on all. The other ranks get an error of the
    same class if that is one of Shardwire's, and otherwise an `Error`.

    How a failure inside an engine arrives depends on the engine. From `vllm serve` it is an
    `ActorError` that quotes the server's answer. From a `vllm.LLM` or a Ray actor it is whatever
    vLLM or Ray raises, which may keep only the message. An engine that fails does not stop the
    others from finishing.

    Args:
        weights: This rank's weights, in any form that `Publisher` takes: a module, which may be
            under FSDP2 or PEFT, a dict of tensors, or a function such as `megatron.weights`
            returns.
        engines: The URL of `vllm serve`, a `vllm.LLM`, a Ray actor of one, or a list of those. If
            several ranks name the same URL or actor, only the first of them calls it. A rank may
            pass `None` to name none.
        group: The trainer's `torch.distributed` process group. By default it is the default group,
            or this process alone if there is none. The ranks wait in this group for the engines, so
            its timeout limits an update too.
        timeout: Seconds for each wait and each fetch of an engine's workers. An HTTP request to a
            server times out after three times as long.
        ignore: Globs of the trainer's tensors that are not part of the engine's model, such as a
            value head.
        keep: Globs of vLLM's parameters that the trainer lacks, such as those of a frozen vision
            tower. "Kept parameters" above says which cannot be kept.
        **publisher_options: Passed to `Publisher`. Two defaults are set here. With
            `snapshot=False`, the engines read the trainer's own memory while it waits. With
            `replicated="*"`, a tensor that is not sharded must be equal on all ranks, as it is
            under DDP.

    Attributes:
        handles: The `PublisherHandle` of each rank, in order of rank. Use them to start a replica,
            or for a `Subscriber` of your own.
        publisher: This rank's `Publisher`.

    Raises:
        TypeError: An engine is none of the kinds above.
        ArgumentError: A URL does not begin with `http://` or `https://`, a server was started
            without `VLLM_SERVER_DEV_MODE=1`, or `Publisher` refuses the weights or an option.
        PeerLostError: A server does not answer.
        ActorError: A server reports a failure, for example because it lacks the back end.

    Threads:
        Use it from one thread at a time. Every call blocks. The constructor, `update`, `stage` and
        `commit` run collectives on `group`, so no other thread may use that group meanwhile. A rank
        calls a single engine on the calling thread, and several engines in parallel, on a temporary
        thread each.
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

        The optimizer may write to the weights again as soon as this returns or raises. A version
        that was staged and not committed is discarded.

        Args:
            version: The number of this version. It must be the same on all ranks, and higher than
                every earlier one. By default it is the last number plus one, starting from 1.

        Returns:
            The version's number.

        Raises:
            ArgumentError: The number is not higher than the last, or the ranks pass different
                numbers.
            PeerLostError: A server does not answer in time.
            ActorError: The update failed in a server. "When an update fails" above says what the
                engine serves then.
        """
        number = self._publish(version)

        def update(client: Client) -> None:
            self._connect(client)
            self._send(client, number, stage=False)

        self._read_by_engines(update)
        return number

    def stage(self, version: int | None = None) -> int:
        """Publishes the weights, and has the engines fetch them while they go on decoding.

        The engines serve their old weights until `commit`. With `snapshot=True`, this returns once
        the engines have begun to fetch. Otherwise it returns when they have finished. Either way,
        the optimizer may then write again. A version that was staged before and not committed is
        discarded.

        Each worker holds a second copy of its shard, on its own device and outside vLLM's memory
        budget. Lower `--gpu-memory-utilization` by that much.

        Args:
            version: As for `update`.

        Returns:
            The version's number.

        Raises:
            ArgumentError: The number is not higher than the last, or the ranks pass different
                numbers.
            PeerLostError: A server does not answer in time.
            ActorError: A server could not begin, for example because the tensors do not match its
                model. An error of the fetch itself is raised by `commit`.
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
        """Has every engine serve the staged version, and returns once they all do.

        Each engine first finishes its fetch. It then applies the version with a local copy, between
        two steps of decoding. After a failure, nothing is staged any more.

        Returns:
            The version's number.

        Raises:
            ArgumentError: Nothing is staged.
            PeerLostError: A server does not answer in time.
            ActorError: A server failed to fetch the version, or to apply it.
        """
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
        """Closes this rank's publisher, without waiting for the other ranks.

        The engines keep the weights that they have. A fetch from this rank that is under way fails.
        """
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
                raise ArgumentError(
                    f"the trainer's ranks published different versions, {sorted(numbers)}; pass "
                    "the same number on every rank"
                )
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
