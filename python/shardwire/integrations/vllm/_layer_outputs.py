"""What each layer computes from a fixed input, which shows whether two kernels read weights alike.

Two formats may have one shape and one name, and a kernel may keep a packed copy of its own.
"""

from typing import Any

import torch

from ._release import vllm_interface
from ._runtime_layout import layers_of

with vllm_interface():
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

_TOKENS = 8
_SAMPLES = 64
# The order of a kernel's sums may vary. A weight in the wrong place changes the output altogether.
_TOLERANCE = 0.05


def _random(shape: tuple[int, int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(device, dtype)


def _run_linear(layer: Any, device: Any) -> Any:
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    return layer.quant_method.apply(layer, _random((_TOKENS, width), layer.params_dtype, device))


def _run_experts(layer: Any, device: Any) -> Any:
    config = layer.moe_config
    needs_a_request = layer.hash_indices_table is not None or config.is_lora_enabled
    if needs_a_request or config.moe_parallel_config.use_all2all_kernels:
        return None
    hidden = _random((_TOKENS, config.hidden_dim), config.in_dtype, device)
    logits = _random((_TOKENS, config.num_experts), config.router_logits_dtype, device)
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic(hidden, logits)
    weights, chosen = logits.float().softmax(-1).topk(config.experts_per_token)
    chosen = chosen.to(layer.quant_method.topk_indices_dtype or torch.int32)
    return layer.forward_modular(hidden, weights, chosen)


def _sampled_output(layer: Any, device: Any) -> list[float] | None:
    try:
        output = (_run_linear if isinstance(layer, LinearBase) else _run_experts)(layer, device)
    except Exception:  # Some kernels run only within a step of the engine.
        return None
    if not isinstance(output, torch.Tensor) or not output.numel():
        return None
    places = torch.linspace(0, output.numel() - 1, _SAMPLES, dtype=torch.float64, device="cpu")
    return list(output.flatten().cpu().double()[places.long()].nan_to_num(0, 0, 0).tolist())


def layer_outputs(model: Any, device: Any) -> dict[str, list[float] | None]:
    """For the linear layers and the experts. It is None for one that cannot run by itself."""
    with torch.inference_mode():
        return {
            path: _sampled_output(layer, device)
            for path, layer in layers_of(model)
            if isinstance(layer, LinearBase | RoutedExperts)
        }


def are_alike(first: list[float], second: list[float]) -> bool:
    one, other = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    return bool((one - other).norm() <= _TOLERANCE * other.norm())
