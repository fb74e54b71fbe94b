"""The LoRA adapters that a worker has fetched, which vLLM loads from memory instead of a folder."""

import json
from typing import Any, NamedTuple

import torch

from ... import ArgumentError, PlanError, stream
from ._adapter_names import SCHEME, adapter_id
from ._release import vllm_interface
from ._requests import handles_from_hex
from ._workers import together

with vllm_interface():
    from vllm.lora.request import LoRARequest, _TensorLoRARequest
    from vllm.model_executor.layers.linear import LinearBase


class _Adapter(NamedTuple):
    origin: tuple[list[str], int]
    """The sources and the version."""
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    def request(self, name: str, number: int) -> Any:
        return _TensorLoRARequest(
            name,
            number,
            SCHEME + name,
            is_3d_lora_weight=any(".experts.lora_" in key for key in self.tensors),
            _lora_tensors=self.tensors,
            _peft_config=self.config,
        )

    def copy(self) -> "_Adapter":
        """vLLM scales the tensors in place each time that it loads them."""
        return self._replace(tensors={key: one.clone() for key, one in self.tensors.items()})


class _Adapters:
    """vLLM drops an adapter that has not been used lately, and later loads it by its path again.

    So the manager's loading is wrapped, and a path always gives the version that is being served.
    """

    def __init__(self, manager: Any) -> None:
        with vllm_interface():
            self._load_by_vllm = manager._load_adapter
            self._layers = manager._adapter_manager
        self._manager = manager
        self._served: dict[str, _Adapter] = {}
        self._names: dict[int, str] = {}
        """By the numbers under which vLLM has loaded them."""
        self.staged: dict[str, _Adapter] = {}
        manager._load_adapter = self._load

    def check(self, name: str, adapter: _Adapter) -> tuple[set[str], set[str]]:
        """Gives the adapter's modules, and those that this worker has a layer for."""
        try:
            lora = self._load_by_vllm(adapter.request(name, adapter_id(name)))
        except ValueError as refusal:
            raise PlanError(
                f"vLLM refuses the adapter ({refusal}); change the engine's LoRA options, or sync "
                "merged weights with WeightSync"
            ) from None
        applied = set()
        for path, layer in self._layers.modules.items():
            # PEFT names the first of the two adapters of stacked experts by "base_layer".
            for part in (path, f"{path}.base_layer", *self._layers.packed_modules.get(path, ())):
                if (weights := self._layers._get_lora_layer_weights(lora, part)) is not None:
                    _check_width(weights, layer.base_layer)
                    applied.add(weights.module_name)
        return set(lora.loras), applied

    def serve(self, name: str, adapter: _Adapter) -> None:
        """Every worker calls this. If one fails, all go back to the version that they had."""
        old = self._served.get(name)
        loaded = [one for one in self._manager.list_adapters() if self._names.get(one) == name]
        # Loading it now keeps an error from ending the engine at the first request.
        tried = loaded or [adapter_id(name)]
        self._served[name] = adapter
        try:
            together(lambda: self._load_again(name, tried))
        except BaseException:
            for number in tried:
                self._manager.remove_adapter(number)
            del self._served[name]
            if old:
                self._served[name] = old
                self._load_again(name, loaded)
            raise
        if not loaded:
            self._manager.remove_adapter(tried[0])

    def _load_again(self, name: str, numbers: list[int]) -> None:
        for number in numbers:
            self._manager.add_adapter(LoRARequest(name, number, SCHEME + name, load_inplace=True))

    def _load(self, request: Any) -> Any:
        number, name = request.lora_int_id, request.lora_path.removeprefix(SCHEME)
        if name == request.lora_path:
            lora = self._load_by_vllm(request)
            self._names.pop(number, None)
            return lora
        if name not in self._served:
            raise ArgumentError(
                f"no adapter '{name}' has been synced; call update() on its AdapterSync first"
            )
        lora = self._load_by_vllm(self._served[name].copy().request(name, number))
        self._names[number] = name
        return lora


def _check_width(weights: Any, layer: Any) -> None:
    """vLLM would pad an adapter that is too narrow."""
    if isinstance(layer, LinearBase) and weights.lora_a.shape[-1] != layer.input_size:
        raise PlanError(
            f"the adapter of {weights.module_name} takes {weights.lora_a.shape[-1]} inputs, but "
            f"the engine's layer takes {layer.input_size}; give the trainer and the engine the "
            "same base model"
        )


def adapters_of(worker: Any) -> _Adapters:
    if (manager := getattr(worker.model_runner, "lora_manager", None)) is None:
        raise ArgumentError("the engine takes no adapters; start it with --enable-lora")
    if worker.parallel_config.data_parallel_size > 1:
        raise ArgumentError(
            "data-parallel engines that share experts cannot load adapters while they run; sync "
            "merged weights with WeightSync"
        )
    if (adapters := getattr(manager, "_shardwire_adapters", None)) is None:
        adapters = manager._shardwire_adapters = _Adapters(manager)
    return adapters


def load_adapter(worker: Any, request: str) -> None:
    """Every worker calls this, with the JSON that `AdapterSync` has sent."""
    adapters, engine, asked = (
        adapters_of(worker),
        worker.weight_transfer_engine,
        json.loads(request),
    )
    name, origin = asked["name"], (asked["sources"], asked["version"])
    adapter = adapters.staged.pop(name, None)

    def fetch() -> tuple[set[str], set[str]]:
        nonlocal adapter
        if adapter is None or adapter.origin != origin:
            sources = handles_from_hex(asked["sources"])
            tensors = dict(stream(sources, asked["version"], timeout=asked["timeout"]))
            adapter = _Adapter(origin, asked["config"], tensors)
        return adapters.check(name, adapter)

    if engine.status()["is_asleep"] and not asked["stage"]:
        raise ArgumentError('the weights are asleep; call wake_up(tags=["weights"]) first')
    modules, applied = (set().union(*sets) for sets in zip(*together(fetch), strict=True))
    if skipped := sorted(modules - applied):
        raise PlanError(
            f"vLLM would leave out {len(skipped)} of the adapter's modules, such as {skipped[0]}; "
            "allow them with --enable-lora-embedding-modules or --lora-target-modules, or sync "
            "merged weights with WeightSync"
        )
    assert adapter
    if asked["stage"]:
        adapters.staged[name] = adapter
    else:
        adapters.serve(name, adapter)
        engine.note_adapter_change()
