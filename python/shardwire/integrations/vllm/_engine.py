"""The weight transfer back end, of which each of vLLM's workers has one."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from ... import ArgumentError
from ..._globs import as_globs
from . import _engine_core
from ._release import vllm_interface
from ._requests import InitInfo, UpdateInfo, handles_from_hex
from ._stage import Stage
from ._update import Delivery, Update, preserved_in_sleep
from ._workers import together

with vllm_interface():
    from vllm.config import LoadConfig
    from vllm.distributed.weight_transfer.base import WeightTransferEngine
    from vllm.model_executor.model_loader.base_loader import (
        bind_model_loader,
        get_bound_model_loader,
    )
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_ALL = ("*",)


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """One call of `update_weights` makes a whole update, so no step of decoding sees a part."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _engine_core.install()  # It raises here if it has failed in the plug-in.
        super().__init__(*args, **kwargs)
        self.before_change: list[Callable[[], None]] = []
        """They are called before the weights are written or freed."""
        self._init_info: InitInfo | None = None
        self._update: Update | None = None
        self._stage: Stage | None = None
        self._version = self._take_loaded_version()
        self._is_whole = True
        self._is_asleep = False
        is_dummy = self.vllm_config.load_config.load_format == "dummy"
        self._intact: Sequence[str] = () if is_dummy else _ALL
        """Globs of the parameters whose values an update may keep."""
        self._changes = 0
        self._report: dict[str, Any] = {}
        self._listen_for_sleep()

    def status(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "is_whole": self._is_whole,
            "is_asleep": self._is_asleep,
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

    def finish_weight_update(self) -> None:
        """`receive_weights` has done it all."""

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
            self._stage = Stage(update, version, timeout)
            return
        if staged := self._take_staged(update):
            self._write(update, staged)
        else:
            with update.delivering(version, timeout, self._intact) as delivery:
                self._write(update, delivery)
        self._report = {**update.report, "seconds": time.perf_counter() - began}

    def wait_for_stage(self) -> None:
        """A stage ends by its timeout at the latest. Its error comes from the next update."""
        wait([self._stage.outcome] if self._stage else [])

    def shutdown(self) -> None:
        self.release()
        self._update = self._init_info = None

    def release(self) -> None:
        """Lets go of the model's memory, which something else is about to write or free."""
        self._tell_listeners()
        self._disconnect()

    def begin_reload(self, discards: bool) -> None:
        """vLLM is about to load the weights by other means, or to zero them."""
        self.release()
        self._version, self._is_whole = None, False
        self._intact = () if discards else self._intact
        self._changes += 1

    def note_reload(self) -> None:
        """vLLM has loaded all the weights by other means."""
        self._version, self._is_whole, self._intact = self._take_loaded_version(), True, _ALL

    def note_adapter_change(self) -> None:
        self._changes += 1

    def _take_loaded_version(self) -> int | None:
        """The load format "shardwire" knows which version it has just loaded."""
        loader = get_bound_model_loader(self.model)
        version: int | None = getattr(loader, "__dict__", {}).pop("loaded_version", None)
        return version

    def _take_staged(self, update: Update) -> Delivery | None:
        """It gives None unless every worker has the staged version."""
        if (stage := self._stage) is None:
            return None
        self._stage = None

        def obstacle() -> str | None:
            update.kept.check_have_values(self._intact)
            return None if stage.outcome.result() else stage.state

        return None if any(together(obstacle)) else stage.outcome.result()

    def _write(self, update: Update, delivery: Delivery) -> None:
        self._version, self._is_whole = None, False
        self._changes += 1
        update.reload(delivery, self._tell_listeners)
        self._version, self._is_whole, self._intact = delivery.version, True, _ALL

    def _tell_listeners(self) -> None:
        for listener in self.before_change:
            listener()

    def _disconnect(self) -> None:
        if self._stage:
            self._stage.cancel()
        self._stage = None
        if self._update:
            self._update.close()

    def _listen_for_sleep(self) -> None:
        """vLLM tells only the model's loader. Registrations would keep the pages that it frees."""
        if (loader := get_bound_model_loader(self.model)) is None:
            bind_model_loader(self.model, loader := DummyModelLoader(LoadConfig()))
        on_sleep, on_wake_up = loader.on_sleep, loader.on_wake_up

        def sleep(level: int) -> None:
            self.release()
            self._is_asleep = True
            if level > 1:
                self._version, self._is_whole = None, False
                self._intact = preserved_in_sleep(self.model_config) if self._intact else ()
            on_sleep(level)

        def wake_up(tags: list[str] | None) -> None:
            on_wake_up(tags)
            self._is_asleep = self._is_asleep and tags is not None and "weights" not in tags

        loader.on_sleep, loader.on_wake_up = sleep, wake_up
