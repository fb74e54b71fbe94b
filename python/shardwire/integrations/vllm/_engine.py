"""The weight transfer back end, of which each of vLLM's workers has one."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from ... import ArgumentError, Error, PublisherHandle
from ..._sync import as_globs
from ._engine_core import INCOMPLETE
from ._release import vllm_interface
from ._update import Delivery, Update
from ._workers import together

with vllm_interface():
    from vllm.distributed.weight_transfer.base import (
        WeightTransferEngine,
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )
    from vllm.model_executor.model_loader.base_loader import (
        bind_model_loader,
        get_bound_model_loader,
    )
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    sources: Sequence[str]
    """Each publisher's `handle.to_bytes().hex()`."""
    ignore: Sequence[str] = ()
    """Globs of offered tensors that are no part of the engine's model."""
    keep: Sequence[str] = ()
    """Globs of vLLM's parameters that no source fills."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None
    """By default the newest."""
    stage: bool = False
    """Only begins to fetch it. The next update of that version applies it."""
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.version is not None and (type(self.version) is not int or self.version < 0):
            raise ArgumentError(f"version is {self.version!r}; give the number that was published")
        if self.stage and self.version is None:
            raise ArgumentError("a stage has no version; give the number that was published")


def handles_from_hex(sources: Any) -> list[PublisherHandle]:
    try:
        if not isinstance(sources, list | tuple) or not sources:
            raise ValueError("it is not a list of some")
        return [PublisherHandle.from_bytes(bytes.fromhex(one)) for one in sources]
    except (Error, TypeError, ValueError) as failure:
        raise ArgumentError(
            f"sources does not hold publishers' handles ({failure}); give a list with "
            "handle.to_bytes().hex() of each trainer rank"
        ) from None


class _Stage:
    """A version that a thread is fetching."""

    def __init__(self, update: Update, version: int, timeout: float | None) -> None:
        self.version = version
        self.outcome: Future[Delivery | None] = Future()

        def fetch() -> None:
            try:
                self.outcome.set_result(update.stage(version, timeout))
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


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """One call of `update_weights` makes a whole update, so no step of decoding sees a part."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.before_change: list[Callable[[], None]] = []
        """They are called before the weights are written or freed."""
        self._init_info: InitInfo | None = None
        self._update: Update | None = None
        self._stage: _Stage | None = None
        self._version = self._take_loaded_version()
        self._is_whole = True
        self._is_asleep = False
        self._is_discarded = False
        self._changes = 0
        self._report: dict[str, Any] = {}
        self._listen_for_sleep()

    def status(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "is_whole": self._is_whole,
            "is_asleep": self._is_asleep,
            "is_discarded": self._is_discarded,
            "changes": self._changes,
            "stage": self._stage and self._stage.state,
            "last_update": self._report,
        }

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if init_info == self._init_info:
            return
        sources = handles_from_hex(init_info.sources)
        globs = as_globs(init_info.ignore), as_globs(init_info.keep)
        self._disconnect()
        self._update = Update(self.model, self.model_config, self.device, sources, *globs)
        self._init_info = init_info

    def start_weight_update(self) -> None:
        """The weights stay as they are until the new version is known to be there."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if (update := self._update) is None:
            raise ArgumentError("the engine has no sources; call init_weight_transfer_engine first")
        if self._is_asleep:
            raise ArgumentError('the weights are asleep; call wake_up(tags=["weights"]) first')
        began = time.perf_counter()
        version, timeout = update_info.version, update_info.timeout
        is_outdated = self._stage is not None and self._stage.state == "outdated"
        if self._stage and (update_info.stage or version != self._stage.version):
            self._disconnect()
        if update_info.stage and version is not None:
            if any(together(lambda: is_outdated or not update.is_planned)):
                update.plan(timeout)
            together(update.connect)
            self._stage = _Stage(update, version, timeout)
            return
        deliveries: list[Delivery] = []
        try:
            if not self._take_staged(deliveries):
                agreed = update.agree(version, timeout)
                together(lambda: deliveries.append(update.prepare(agreed, timeout)))
            self._write(update, deliveries[-1])
        finally:
            for one in deliveries:
                one.close()
        self._report = {**update.report, "seconds": time.perf_counter() - began}

    def wait_for_stage(self) -> None:
        """A stage ends by its timeout at the latest. Its error comes from the next update."""
        wait([self._stage.outcome] if self._stage else [])

    def finish_weight_update(self) -> None:
        if not self._is_whole:
            raise Error(INCOMPLETE)

    def shutdown(self) -> None:
        self.release()
        self._update = self._init_info = None

    def release(self) -> None:
        """Lets go of the model's memory, which something else is about to write or free."""
        for listener in self.before_change:
            listener()
        self._disconnect()

    def begin_reload(self) -> None:
        """vLLM is about to load the weights by other means, and may fail half way."""
        self.release()
        self._version, self._is_whole = None, False

    def note_reload(self) -> None:
        """vLLM has loaded all the weights by other means."""
        self._version, self._is_whole, self._is_discarded = self._take_loaded_version(), True, False
        self._changes += 1

    def note_adapter_change(self) -> None:
        self._changes += 1

    def _take_loaded_version(self) -> int | None:
        """The load format "shardwire" knows which version it has just loaded."""
        loader = get_bound_model_loader(self.model)
        version: int | None = getattr(loader, "__dict__", {}).pop("loaded_version", None)
        return version

    def _take_staged(self, deliveries: list[Delivery]) -> bool:
        if (stage := self._stage) is None:
            return False
        self._stage = None

        def take() -> bool:
            if delivery := stage.outcome.result():
                deliveries.append(delivery)
            return delivery is not None

        return all(together(take))

    def _write(self, update: Update, delivery: Delivery) -> None:
        def write() -> None:
            for listener in self.before_change:
                listener()
            update.reload(delivery)

        self._version, self._is_whole = None, False
        self._changes += 1
        together(write)
        self._version, self._is_whole, self._is_discarded = delivery.version, True, False

    def _disconnect(self) -> None:
        self._stage = None
        if self._update:
            self._update.close()

    def _listen_for_sleep(self) -> None:
        """vLLM tells only the model's loader. Registrations would keep the pages that it frees."""
        if (loader := get_bound_model_loader(self.model)) is None:
            bind_model_loader(self.model, loader := DummyModelLoader(self.vllm_config.load_config))
        on_sleep, on_wake_up = loader.on_sleep, loader.on_wake_up

        def sleep(level: int) -> None:
            self.release()
            self._is_asleep = True
            if level > 1:
                self._version, self._is_discarded = None, True
            on_sleep(level)

        def wake_up(tags: list[str] | None) -> None:
            on_wake_up(tags)
            self._is_asleep = self._is_asleep and tags is not None and "weights" not in tags

        loader.on_sleep, loader.on_wake_up = sleep, wake_up
