"""The trainer's side of LoRA: publishes only an adapter, and has vLLM's engines serve it."""

import json
from typing import Any

from ..._errors import ArgumentError
from ..._weights import state_of
from ..._wrappers import unwrapped
from .._interfaces import interface_of
from ._adapter_names import SCHEME, adapter_id
from ._clients import Client
from ._release import vllm_interface
from ._weight_sync import WeightSync

_TESTED_PEFT = "0.21"


def _only_active_adapter(model: Any) -> str:
    active = model.active_adapters
    if len(active := active() if callable(active) else active) != 1:
        raise ArgumentError(f"the active adapters are {active}; choose one with adapter=")
    return str(active[0])


def _tensors_of(model: Any, adapter: str) -> dict[str, Any]:
    """By the names that PEFT saves them under. Those of FSDP2 stay sharded."""
    with interface_of("peft", _TESTED_PEFT):
        from peft import get_peft_model_state_dict

    state = state_of(model, keeps_peft=True)
    return dict(get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False))


def _check_base_is_frozen(model: Any) -> None:
    marks = {"modules_to_save", "trainable_tokens_delta"}
    for name, parameter in model.named_parameters():
        is_adapters = any(part.startswith("lora_") or part in marks for part in name.split("."))
        if parameter.requires_grad and not is_adapters:
            raise ArgumentError(
                f"'{name}' is trained and is no part of an adapter, so the engines would not "
                "follow it; freeze it, or sync merged weights"
            )


class AdapterSync(WeightSync):
    """Keeps a LoRA adapter in vLLM's engines on a PEFT model's. The base weights never move.

    A server serves it as the model `name`, and an `LLM` for `lora_request=sync.request`. `adapter`
    is PEFT's name for it, by default the active one. The rest is as for `WeightSync`.
    """

    def __init__(
        self,
        model: Any,
        engines: Any,
        name: str,
        *,
        adapter: str | None = None,
        group: Any = None,
        timeout: float = 300,
        **publisher_options: Any,
    ) -> None:
        model = unwrapped(model)
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"the adapter's name is {name!r}; give the name to serve it under")
        if not getattr(model, "peft_config", None):
            raise ArgumentError("the model has no adapter; pass one from peft.get_peft_model")
        chosen = _only_active_adapter(model) if adapter is None else adapter
        self._config = model.peft_config.get(chosen)
        if getattr(self._config, "peft_type", None) != "LORA":
            raise ArgumentError(f"the model has no LoRA adapter '{chosen}'; name one with adapter=")
        _check_base_is_frozen(model)
        self.name = name
        super().__init__(
            lambda: _tensors_of(model, chosen),
            engines,
            group=group,
            timeout=timeout,
            **publisher_options,
        )

    @property
    def request(self) -> Any:
        """The `lora_request` for `LLM.generate`. It stays valid, and means the newest version."""
        with vllm_interface():
            from vllm.lora.request import LoRARequest

        return LoRARequest(self.name, adapter_id(self.name), SCHEME + self.name)

    def _connect(self, client: Client) -> None:
        client.ask_workers("shardwire_check_adapters")

    def _transfer(self, client: Client, version: int, stage: bool) -> None:
        request = {
            "name": self.name,
            "config": self._config.to_dict(),
            "sources": self._init_info["sources"],
            "version": version,
            "stage": stage,
            "timeout": self._timeout,
        }
        text = json.dumps(request, default=lambda one: list(one) if type(one) is set else str(one))
        client.ask_workers("shardwire_load_adapter", text)
        if not stage:
            client.list_adapter(self.name, SCHEME + self.name)
