"""Proves that the sources fill the whole model, and that the model takes the whole of each."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._errors import plan_error
from ..._globs import GlobSet
from ._release import vllm_interface
from ._twin import Region, Twin

with vllm_interface():
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.model_loader.default_loader import _CONFIG_BUILT_PARAMS
    from vllm.model_executor.model_loader.reload.geometry import byte_runs

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""


def _merged_runs(regions: Iterable[Region]) -> list[tuple[int, int]]:
    """The byte ranges that the regions cover, in order."""
    merged: list[tuple[int, int]] = []
    runs = (
        run
        for _, dtype, offset, shape, stride in set(regions)
        for run in byte_runs(offset * dtype.itemsize, shape, stride, dtype.itemsize)
    )
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def bytes_in(regions: Iterable[Region]) -> int:
    return sum(stop - start for start, stop in _merged_runs(regions))


def _has_every_block(name: str, tensor: Any, loaded: Sequence[Region]) -> bool:
    """For experts with padding of an unknown size: each has its part of each projection."""
    if any(len(one.shape) >= tensor.ndim > 2 and one.shape[0] == len(tensor) for one in loaded):
        return True  # One source holds all the experts.
    size = tensor.nbytes // (len(tensor) * (2 if ".w13_" in name else 1))
    runs = _merged_runs(loaded)
    stops = [stop for _, stop in runs]
    for start in range(0, tensor.nbytes, size):
        place = bisect.bisect_right(stops, start)
        if place == len(runs) or runs[place][0] >= start + size:
            return False
    return True


def _is_optional(twin: Twin, name: str, keep: GlobSet) -> bool:
    """Whether vLLM itself starts from a checkpoint that lacks it."""
    path, _, last = name.rpartition(".")
    module = twin.model.get_submodule(path)
    loaded_at_start = getattr(twin.model, "_required_params", None)
    first = twin.first_names[name]
    return (
        last not in module._parameters
        or last in _CONFIG_BUILT_PARAMS
        or isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        or name in keep
        or (
            bool(loaded_at_start)
            and not any(twin.first_names.get(one) == first for one in loaded_at_start or ())
        )
    )


def check_model_is_filled(
    twin: Twin,
    loaded: Mapping[str, Sequence[Region]],
    constant: Mapping[str, Sequence[Region]],
    keep: GlobSet,
) -> None:
    """vLLM only counts parameters, so it accepts a fused one that lacks one of its sources.

    The mappings have the regions that sources and constants fill, by first names.
    """
    for name, tensor in twin.tensors.items():
        if twin.first_names[name] != name or not tensor.numel():
            continue
        regions, padding = loaded.get(name, ()), constant.get(name, ())
        unpadded = getattr(tensor, "weight_loader_numel", tensor.numel())
        if bytes_in(regions) >= min(unpadded, tensor.numel()) * tensor.element_size():
            continue
        if regions and getattr(tensor, "fill_on_reload", False):
            is_filled = _has_every_block(name, tensor, regions)
        else:
            is_filled = bytes_in([*regions, *padding]) == tensor.nbytes
        if is_filled or (not regions and _is_optional(twin, name, keep)):
            continue
        raise plan_error(
            name,
            f"the sources fill {'only a part' if regions else 'none'} of this parameter of "
            "vLLM's model; publish every tensor that the model's checkpoint has",
        )


def check_sources_are_taken(
    shapes: Mapping[str, Sequence[int]], by_worker: Sequence[Mapping[str, Sequence[Box]]]
) -> None:
    """vLLM takes a part of a tensor that is too large, and skips a bias that its model lacks."""
    taken: dict[str, set[Box]] = {}
    for boxes in by_worker:
        for name, some in boxes.items():
            taken.setdefault(name, set()).update(some)
    for name, shape in shapes.items():
        if name in taken:
            if sum(math.prod(size) for _, size in taken[name]) < math.prod(shape):
                raise plan_error(
                    name,
                    f"vLLM would load only a part of its shape {list(shape)}; start the engine "
                    "with the trainer's configuration",
                )
        elif name.endswith(".bias") and name.removesuffix("bias") + "weight" in taken:
            raise plan_error(
                name,
                "vLLM's model has no such bias; start the engine with the trainer's "
                "configuration, or list the name in ignore",
            )
