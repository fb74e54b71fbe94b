"""Copies a running replica's weights into a new one, from each worker to the one of its rank."""

import json
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import ArgumentError, PlanError, Publisher, PublisherHandle, Subscriber, list_offered
from ._layer_outputs import are_alike, layer_outputs
from ._release import vllm_interface
from ._runtime_layout import RuntimeWeights, check_weights_stay_in_place, layers_of, settings_of
from ._workers import together

with vllm_interface():
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
    from vllm.model_executor.utils import weights_already_processed
    from vllm.platforms import current_platform

_DESCRIPTION = "$description"
_MEND = "start both with the same options, or start the new replica from the trainer"


def _gpu_generation() -> str:
    return str(current_platform.get_device_capability() or current_platform.device_type)


class _Offer:
    """One worker's publisher. Each has one version, so its handle cannot name another."""

    def __init__(self) -> None:
        self.publisher: Publisher | None = None

    def open(self, engine: Any, identity: str) -> None:
        weights = RuntimeWeights(engine.model)
        with set_current_vllm_config(engine.vllm_config):
            outputs = layer_outputs(engine.model, engine.device)
        description = {
            "identity": identity,
            "version": engine.status()["version"],
            "settings": settings_of(engine.vllm_config, engine.model),
            "gpu": _gpu_generation(),
            "places": weights.places,
            "buffers": weights.buffer_forms,
            "outputs": outputs,
        }
        text = torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)
        # Decoding writes to some buffers while they are offered.
        buffers = {name: one.clone() for name, one in weights.buffers.items()}
        self.publisher = Publisher({**weights.spans, **buffers, _DESCRIPTION: text}, snapshot=False)
        self.publisher.publish(0)

    def retract(self) -> None:
        """A copy that is under way may finish first."""
        publisher, self.publisher = self.publisher, None
        if publisher:
            with publisher:
                publisher.retract()


_offers: "weakref.WeakKeyDictionary[Any, _Offer]" = weakref.WeakKeyDictionary()


def offer(engine: Any) -> str:
    """Every worker calls this, and gets its handle in hex. It lasts until the weights change."""
    check_weights_stay_in_place(engine.vllm_config)
    if (own := _offers.get(engine)) is None:
        own = _offers[engine] = _Offer()
        engine.before_change.append(own.retract)

    def check() -> tuple[bool, str]:
        status = engine.status()
        if status["is_asleep"]:
            raise ArgumentError('the replica is asleep; call wake_up(tags=["weights"]) on it')
        if not status["is_whole"]:
            raise ArgumentError("the replica's weights are incomplete; update them first")
        return own.publisher is not None, uuid.uuid4().hex

    workers = together(check)
    if not all(is_open for is_open, _ in workers):
        own.retract()
        try:
            together(lambda: own.open(engine, identity=workers[0][1]))
        except BaseException:
            own.retract()
            raise
    assert own.publisher
    return own.publisher.handle.to_bytes().hex()


def _pull(source: PublisherHandle, tensors: Mapping[str, Any], timeout: float | None) -> None:
    with Subscriber([source], tensors, ignore="*", relay=False) as subscriber:
        subscriber.pull(0, timeout).get()


def _description_from(source: PublisherHandle, timeout: float | None) -> dict[str, Any]:
    shapes = {one.name: one.shape for one in list_offered([source], timeout)}
    if _DESCRIPTION not in shapes:
        raise ArgumentError('"replica" has the handle of a trainer; give those as "sources"')
    text = torch.empty(shapes[_DESCRIPTION], dtype=torch.uint8, device="cpu")
    _pull(source, {_DESCRIPTION: text}, timeout)
    return dict(json.loads(text.numpy().tobytes()))


def _check_equal(what: str, here: Mapping[str, Any], there: Mapping[str, Any]) -> None:
    for key in {**here, **there}:
        if here.get(key) != there.get(key):
            raise PlanError(
                f"{what}{key} is {there.get(key)} in the running replica and {here.get(key)} in "
                f"the new one; {_MEND}"
            )


def _derive_from_weights(model: Any, device: Any, is_live: bool) -> dict[str, str]:
    """Has vLLM rebuild what it keeps beside the weights. Gives the methods that cannot.

    The kernels of a model that has run are not rebuilt, since CUDA graphs have their addresses.
    """
    unable = {}
    with torch.no_grad(), weights_already_processed():
        for layer, path in {layer: path for path, layer in layers_of(model)}.items():
            if not isinstance(method := getattr(layer, "quant_method", None), QuantizeMethodBase):
                continue
            if not method.supports_pre_processed_weights:
                unable[path] = type(method).__name__
            elif not is_live:
                vars(layer).pop("_already_called_process_weights_after_loading", None)
                method.process_weights_after_loading(layer)
        finalize_model_weights(model, device)
    return unable


def _check_outputs(
    model: Any, device: Any, description: Mapping[str, Any], unable: Mapping[str, str]
) -> None:
    outputs = layer_outputs(model, device)
    for path in {**outputs, **unable}:
        here, there = outputs.get(path), description["outputs"].get(path)
        if here is not None and there is not None:
            if not are_alike(here, there):
                raise PlanError(
                    f"{path} computes other values from the running replica's weights than it "
                    f"does there, so its kernel reads them in another way; {_MEND}"
                )
        elif path in unable:
            raise PlanError(
                f"{path} uses {unable[path]}, and Shardwire cannot check that this accepts weights "
                "that are already repacked; start the new replica from the trainer"
            )
        else:  # A kernel may choose its format by the GPU.
            _check_equal("", {"the GPU": _gpu_generation()}, {"the GPU": description["gpu"]})


def copy_replica(
    vllm_config: Any,
    model: Any,
    device: Any,
    sources: Sequence[PublisherHandle],
    timeout: float | None,
    is_live: bool,
) -> int | None:
    """Every worker calls this for a model that vLLM has processed. It gives the version."""
    parallel = vllm_config.parallel_config
    weights = RuntimeWeights(model)
    description: dict[str, Any] = {}

    def compare() -> str:
        check_weights_stay_in_place(vllm_config)
        _check_equal("the number of ", {"workers": parallel.world_size}, {"workers": len(sources)})
        description.update(_description_from(sources[parallel.rank], timeout))
        _check_equal("", settings_of(vllm_config, model), description["settings"])
        _check_equal("the layout of ", weights.places, description["places"])
        return str(description["identity"])

    def copy() -> None:
        # A buffer of another size is sized by the engine's options, so it holds no weights.
        buffers = {
            name: one
            for name, one in weights.buffers.items()
            if weights.buffer_forms[name] == description["buffers"].get(name)
        }
        copies = {name: torch.empty_like(one) for name, one in buffers.items()}
        _pull(sources[parallel.rank], {**weights.spans, **copies}, timeout)
        for name, one in buffers.items():  # They may overlap each other, or the weights.
            one.copy_(copies[name])

    def derive() -> None:
        _check_outputs(model, device, description, _derive_from_weights(model, device, is_live))

    if len(set(together(compare))) > 1:
        raise ArgumentError(
            '"replica" has handles from several offers; pass the list that one call of '
            "offer_weights returned"
        )
    together(copy)
    together(derive)  # Some layers communicate here, so no worker may have dropped out.
    return description["version"]  # type: ignore[no-any-return]
