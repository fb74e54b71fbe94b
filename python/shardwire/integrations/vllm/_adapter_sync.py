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
                f"'{name}' is trained but is not part of an adapter, so its changes would not "
                "reach the engines; freeze it, or sync merged weights with WeightSync"
            )


class AdapterSync(WeightSync):
    """Publishes only the LoRA adapter of a PEFT model, and has vLLM engines serve it.

    The base weights never move, so the engines must already have the same base model. Start them
    with `--enable-lora` as well as the back end, and start a server with
    `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1`. After the first update, a server serves the adapter as the
    model `name`. With a `vllm.LLM`, pass `lora_request=sync.request`.

    It has the methods and attributes of `WeightSync`, and the same rules for ranks and errors.
    These points are particular to adapters:

    - The workers keep the adapter in host memory, and no file is written. If vLLM evicts the
      adapter, it later loads the newest version again.
    - An update fails if vLLM would not apply the whole adapter. An engine that fails an update
      goes on serving the adapter's previous version.
    - An engine does not decode while it fetches an adapter, even in `stage`. So `stage` always
      waits for the fetch, and raises its errors.
    - Data-parallel engines of a mixture of experts are refused. Sync merged weights to them.
    - If a server requires an API key, set `VLLM_API_KEY` to it in the trainer's environment.

    Args:
        model: The PEFT model, which may be under DDP or FSDP2. Only its adapters may have
            parameters that require gradients, since a change to the base would never reach the
            engines.
        engines: As for `WeightSync`.
        name: The name under which the engines serve the adapter.
        adapter: PEFT's name for the adapter. By default it is the only active one.
        group: As for `WeightSync`.
        timeout: As for `WeightSync`.
        **publisher_options: As for `WeightSync`. `ignore` and `keep` are refused.

    Attributes:
        name: The name under which the engines serve the adapter.

    Raises:
        ArgumentError: `name` is empty, the model has no such LoRA adapter, `adapter` is needed to
            choose among several, or a parameter of the base model requires gradients. These checks
            come before the ranks communicate, so they raise only on the ranks that fail them.
            It is also raised, on every rank, if a server does not accept `VLLM_API_KEY`.
        ActorError: A server was started without `--enable-lora`, or cannot take adapters. The
            errors of `WeightSync` apply too.

    Threads:
        As for `WeightSync`.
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
        for option in publisher_options.keys() & {"ignore", "keep"}:
            raise ArgumentError(
                f"{option}= has no meaning for an adapter, which is sent whole; leave it out"
            )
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
        """The `lora_request` to pass to `LLM.generate`.

        It stays valid across updates, and always means the version that the engine serves now.

        Raises:
            Error: vLLM is not installed in this process.
        """
        with vllm_interface():
            from vllm.lora.request import LoRARequest

        return LoRARequest(self.name, adapter_id(self.name), SCHEME + self.name)

    def _connect(self, client: Client) -> None:
        client.ask_workers("shardwire_check_adapters")
        client.listed_models()  # A wrong API key then shows before any worker has a new adapter.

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
