"""The load format "shardwire", which takes the first weights from a trainer or a replica.

Every process of vLLM imports this, so it imports the code that loads only when that is needed.
"""

import contextlib
import dataclasses
from typing import Any

import torch

from ... import ArgumentError, StaleHandleError, VersionGoneError
from ..._globs import as_globs
from ._clients import offer_weights
from ._release import vllm_interface
from ._requests import UpdateInfo, handles_from_hex
from ._workers import together

with vllm_interface():
    from vllm.distributed.parallel_state import get_world_group
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.utils.torch_utils import set_default_torch_dtype

_KEYS = {
    "sources": {"sources", "version", "ignore", "timeout"},
    "replica": {"replica", "timeout"},
}
_DEFAULT_TIMEOUT = 300.0
_ATTEMPTS = 3


def _checked(options: Any) -> dict[str, Any]:
    kinds = [kind for kind in _KEYS if isinstance(options, dict) and kind in options]
    if len(kinds) != 1:
        raise ArgumentError(
            "the load format shardwire needs one source; set model_loader_extra_config to "
            '{"replica": URL} or to {"sources": [the hex handle of each trainer rank]}'
        )
    kind = kinds[0]
    if unknown := sorted(options.keys() - _KEYS[kind]):
        raise ArgumentError(
            f'model_loader_extra_config has {unknown}; with "{kind}" use only {sorted(_KEYS[kind])}'
        )
    if not isinstance(options.get("replica"), str):
        handles_from_hex(options[kind])
    UpdateInfo(options.get("version"))
    timeout = options.get("timeout", _DEFAULT_TIMEOUT)
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ArgumentError(f"timeout is {timeout!r}; give a positive number of seconds")
    return {**options, "timeout": timeout}


def _is_draft(vllm_config: Any, model_config: Any) -> bool:
    speculation = vllm_config.speculative_config
    return (
        speculation is not None
        and model_config is speculation.draft_model_config
        and model_config is not speculation.target_model_config
    )


def _device_of(vllm_config: Any) -> torch.device:
    device = torch.device(vllm_config.load_config.device or vllm_config.device_config.device)
    return torch.empty(0, device=device).device  # This one has the index of the current GPU.


class Loader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._options = _checked(load_config.model_loader_extra_config)
        self._plain_config = dataclasses.replace(
            load_config, load_format="auto", model_loader_extra_config={}
        )
        self.loaded_version: int | None = None
        """The back end takes this as the version that the engine holds."""

    def download_model(self, model_config: Any) -> None:
        """No file has the weights."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if _is_draft(vllm_config, model_config):  # The sources have only the target model.
            return self._from_files().load_model(vllm_config, model_config, prefix)
        self._device, self._folder = _device_of(vllm_config), model_config.model
        model = super().load_model(vllm_config, model_config, prefix)
        if "replica" in self._options:
            self._copy_replica(vllm_config, model, is_live=False)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        if "replica" in self._options:
            # Processing any values gives the kernels' layout, and prepares vLLM for later updates.
            DummyModelLoader(self._plain_config).load_weights(model, model_config)
        else:
            version, timeout = self._options.get("version"), self._options["timeout"]
            self.loaded_version = self._update_of(model, model_config).load(version, timeout)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: Any, *, is_checkpoint_format: bool = True
    ) -> None:
        """Takes what the source has now, unless `reload_weights` has been given a path."""
        self.loaded_version = None
        if _is_draft(vllm_config, model_config) or model_config.model is not self._folder:
            self._from_files().reload_model(
                vllm_config, model_config, model, is_checkpoint_format=is_checkpoint_format
            )
        elif "replica" in self._options:
            self._copy_replica(vllm_config, model, is_live=True)
        else:
            timeout = self._options["timeout"]
            with (
                contextlib.closing(self._update_of(model, model_config)) as update,
                update.delivering(None, timeout, intact=()) as delivery,
            ):
                update.reload(delivery)
            self.loaded_version = delivery.version

    def _from_files(self) -> Any:
        return DefaultModelLoader(self._plain_config)

    def _update_of(self, model: Any, model_config: Any) -> Any:
        from ._update import Update

        sources = handles_from_hex(self._options["sources"])
        ignore = as_globs(self._options.get("ignore", ()))
        return Update(model, model_config, self._device, sources, ignore)

    def _copy_replica(self, vllm_config: Any, model: Any, is_live: bool) -> None:
        from ._replica import copy_replica

        replica, timeout = self._options["replica"], self._options["timeout"]
        is_url, is_first = isinstance(replica, str), get_world_group().rank_in_group == 0

        def ask() -> list[str]:
            return offer_weights(replica, timeout) if is_first else []

        for attempts_left in reversed(range(_ATTEMPTS if is_url else 1)):
            sources = handles_from_hex(together(ask)[0] if is_url else replica)
            try:
                with set_default_torch_dtype(vllm_config.model_config.dtype):
                    version = copy_replica(
                        vllm_config, model, self._device, sources, timeout, is_live
                    )
            except (StaleHandleError, VersionGoneError) as failure:
                if not attempts_left:
                    raise type(failure)(
                        f"the running replica has changed its weights or ended since it offered "
                        f"them ({failure}); ask it for a new offer with offer_weights"
                    ) from None
            else:
                self.loaded_version = version
                return
