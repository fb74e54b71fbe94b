"""A worker's weights as its kernels use them, and what must agree for a copy to be right."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._errors import ArgumentError
from ._release import vllm_interface

with vllm_interface():
    import vllm
    from vllm.lora.layers import BaseLayerWithLoRA
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
    from vllm.model_inspection import collect_layer_backends

Place = list[Any]
"""A tensor's dtype, shape and strides, the name of its span, and its offset there in bytes."""

_PARALLEL_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "expert_placement_strategy",
    "rank",
)
# These describe the files. The dtypes and ties that result are compared in the tensors' places.
_UNCOMPARED_KEYS = {
    "_name_or_path",
    "_commit_hash",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
}


def _without_lora(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "base_layer")


def layers_of(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """By every path that they have, as they would be in an engine without LoRA."""
    while isinstance(module, BaseLayerWithLoRA):
        module = module.base_layer
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from layers_of(child, f"{path}.{name}".lstrip("."))


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _bytes_of(tensor: torch.Tensor, begin: int, end: int) -> torch.Tensor:
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), begin, (end - begin,))


def _form_of(tensor: torch.Tensor) -> Place:
    return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]


class RuntimeWeights:
    """The weights as spans of bytes, since kernels use any dtype, and views that overlap."""

    def __init__(self, model: Any) -> None:
        self.spans: dict[str, torch.Tensor] = {}
        self.places: dict[str, Place] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        """Those that no checkpoint has. Some are derived from weights, and some are work space."""
        self.buffer_forms: dict[str, Place] = {}
        by_storage: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for path, layer in layers_of(model):
            for leaf, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is None or tensor.is_meta or not tensor.numel():
                    continue
                name = f"{path}.{leaf}".lstrip(".")
                if leaf not in layer._non_persistent_buffers_set:
                    by_storage[tensor.device, tensor.untyped_storage().data_ptr()][name] = tensor
                elif not isinstance(layer, RotaryEmbeddingBase):
                    self.buffers[name] = _bytes_of(tensor, *_byte_range(tensor))
                    self.buffer_forms[name] = _form_of(tensor)
        for tensors in by_storage.values():
            self._add_storage(tensors)

    def _add_storage(self, tensors: Mapping[str, torch.Tensor]) -> None:
        span, start, stop = "", 0, 0
        for (begin, end), name in sorted((_byte_range(one), name) for name, one in tensors.items()):
            if begin >= stop:
                span, start = name, begin
            stop = max(stop, end)
            self.spans[span] = _bytes_of(tensors[name], start, stop)
            self.places[name] = [*_form_of(tensors[name]), span, begin - start]


def _flattened(prefix: str, config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _UNCOMPARED_KEYS:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", sorted(value) if isinstance(value, set) else value


def settings_of(vllm_config: Any, model: Any) -> dict[str, Any]:
    """All that decides what the bytes mean, by names for a message."""
    model_config = vllm_config.model_config
    settings = {
        "vLLM's release": vllm.__version__,
        **{name: getattr(vllm_config.parallel_config, name) for name in _PARALLEL_SETTINGS},
        "the model's class": type(model).__name__,
        "dtype": model_config.dtype,
        "quantization": model_config.quantization,
        "kv_cache_dtype": vllm_config.cache_config.cache_dtype,
        **dict(_flattened("the configuration's ", model_config.hf_config.to_dict())),
    }
    for one in collect_layer_backends(model):
        if one.kind != "attention":
            kernel = " ".join([one.backend, *map("=".join, one.details)])
            settings |= {f"the kernel of {_without_lora(path)}": kernel for path in one.modules}
    return dict(json.loads(json.dumps(settings, default=str)))


def check_weights_stay_in_place(vllm_config: Any) -> None:
    """A replica is copied from worker to worker, so each must have a fixed part of the model."""
    parallel, offload = vllm_config.parallel_config, vllm_config.offload_config
    obstacles = {
        "experts that data-parallel engines share": parallel.data_parallel_size > 1,
        "expert load balancing": parallel.enable_eplb,
        "weight offloading": offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise ArgumentError(
                f"a replica with {obstacle} cannot be copied; start the new one from the trainer"
            )
