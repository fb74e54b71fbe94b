"""Has the sources quantise what the engine's checkpoint format keeps quantised."""

import glob
import re
from collections.abc import Mapping
from typing import Any

import torch

from ... import _core
from ..._quantising import CASTABLE
from .._checkpoint_tensors import CheckpointTensor
from .._quantised_tensors import format_of, quantised
from ._load_plan import LoadPlan
from ._twin import Twin

_CODES = {torch.float8_e4m3fn, torch.uint8}


def _layer_of(name: str) -> str:
    """All experts are one layer in vLLM, and an adapter's wrapper is none."""
    return re.sub(r"(\.experts)\..*", r"\1", name.replace(".base_layer", "").rpartition(".")[0])


def _fused_layers(model: Any) -> list[list[str]]:
    """vLLM keeps one matrix scale for a fused layer, and only warns if its parts bring several.

    Some models list all of an expert's layers too, for their adapters. Those are not fused.
    """
    packed = getattr(model, "packed_modules_mapping", {})
    own = [list(parts) for whole, parts in packed.items() if whole != "experts"]
    return _core.usual_fused_layers() + own


class Quantisation:
    """`tensors` are the checkpoint's, with codes and scales in place of the trainer's weights."""

    def __init__(self, model: Any, config: Any, tensors: Mapping[str, CheckpointTensor]) -> None:
        self.tensors = dict(tensors)
        quantize: dict[str, str] = {}
        self.options: dict[str, Any] = {"quantize": quantize, "fused": _fused_layers(model)}
        """For a subscriber or a stream."""
        self._stored_together: list[list[str]] = []
        described: Any = getattr(config, "quantization_config", None) or getattr(
            config.get_text_config(), "quantization_config", None
        )
        if (format := format_of(described or {})) is None:
            return
        # The model knows which layers are quantised, whatever the configuration leaves unsaid.
        self._layers = {
            _layer_of(name) for name, one in Twin(model).tensors.items() if one.dtype in _CODES
        }
        self._model = model
        for name, tensor in tensors.items():
            is_matrix = len(tensor.shape) == 2 and str(tensor.dtype)[len("torch.") :] in CASTABLE
            if is_matrix and name.endswith(".weight") and self._is_quantised(name):
                source, stored = quantised(name, self.tensors.pop(name), format)
                if described["quant_method"] == "compressed-tensors":
                    stored = {key.removesuffix("_inv"): one for key, one in stored.items()}
                self.tensors |= stored
                quantize[glob.escape(source)] = format
                self._stored_together.append(list(stored))

    def _is_quantised(self, name: str) -> bool:
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        for layer in map(_layer_of, mapper.apply_list([name]) if mapper else [name]):
            parent, _, last = layer.rpartition(".")
            packed = getattr(self._model, "packed_modules_mapping", {})
            own = [last, *(whole for whole, parts in packed.items() if last in parts)]
            if any(f"{parent}.{one}" in self._layers for one in own):
                return True
        return False

    def keep_together(self, plan: LoadPlan) -> None:
        """Codes land in place only with their scales, since a subscriber takes both or neither."""
        for names in self._stored_together:
            if not all(name in plan.copies for name in names):
                for name in names:
                    plan.copies.pop(name, None)
