"""What a publisher of a PEFT model adds, so that a reader can merge LoRA. Run with PEFT 0.21.

Each note is a small tensor. Its name has what a reader plans by, and its bytes have what may
change from one version to the next.
"""

import contextlib
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ._weights import is_dtensor, is_wrapper_subclass, local_tensor
from ._wrappers import SPARE, Names, is_instance, unwrapped

MARK = f".{SPARE}.lora."
BY_EXPERT = f".{SPARE}.by_expert"
"""Ends the name of a view of stacked experts' B as [out, rank, expert]."""

VALUE = struct.Struct("<dq")
"""An adapter's scaling, and its place among the active ones, from 1, or else 0."""

_LAYERS = "peft.tuners.lora.layer"


class Note(NamedTuple):
    tensor: str
    """The name of a base weight, or for "unused" a prefix of names."""
    kind: str
    """The layout of an adapter's factors, or "unused", "original", "tied" or "refused"."""
    detail: str = ""
    """The name of B, or of the original weight, or the reason for refusing."""

    @property
    def name(self) -> str:
        return f"{self.tensor}{MARK}{self.kind}.{self.detail}".removesuffix(".")

    @property
    def changes_weight(self) -> bool:
        """Whether the model may compute with other values than those under the tensor's name."""
        return self.kind not in ("unused", "tied")

    @classmethod
    def named(cls, name: str) -> "Note":
        tensor, _, rest = name.partition(MARK)
        return cls(tensor, *rest.split(".", 1))


def _computes_as(layer: Any, *classes: str) -> bool:
    """Allows the subclasses that FSDP makes, but none with a computation of its own."""
    found = (getattr(sys.modules.get(_LAYERS), name, None) for name in classes)
    return any(
        one and isinstance(layer, one) and type(layer).forward is one.forward for one in found
    )


def _layout_of(layer: Any) -> str | None:
    if _computes_as(layer, "Linear"):
        return "transposed" if layer.fan_in_fan_out else "linear"
    if _computes_as(layer, "Embedding"):
        return "embedding"
    if _computes_as(layer, "Conv1d", "Conv2d", "Conv3d") and layer.get_base_layer().groups == 1:
        return "linear"
    if not _computes_as(layer, "ParamWrapper"):
        return None
    if layer.num_experts == 1:
        return "parameter"
    return "experts" if getattr(layer, "_did_swap_in_out_features", False) else "transposed_experts"


def _is_quantised(layer: Any, weight: Any) -> bool:
    return (
        getattr(layer, "quantization_backend", None) is not None
        or not isinstance(weight, sys.modules["torch"].Tensor)
        or not weight.is_floating_point()
        or weight.dtype.itemsize == 1
        or hasattr(weight, "quant_state")
        or is_wrapper_subclass(local_tensor(weight))
    )


def _why_not_mergeable(layer: Any, adapter: str, weight: Any) -> str | None:
    if not is_instance(layer, _LAYERS, "LoraLayer"):
        return "tuner"
    if _is_quantised(layer, weight):
        return "quantised"
    if layer.use_dora.get(adapter) or adapter in getattr(layer, "lora_variant", ()):
        return "variant"
    if _layout_of(layer) is None:
        return "layer"
    if layer.lora_bias.get(adapter) and getattr(layer.get_base_layer(), "bias", None) is None:
        return "bias"
    return None


def _by_expert(factor: Any, experts: int) -> Any:
    """None where the columns are sharded, since a view would then need other ranks."""
    torch = sys.modules["torch"]
    if type(factor) is torch.Tensor:
        return factor.unflatten(1, (-1, experts))
    if not is_dtensor(factor) or (local := local_tensor(factor)).shape[1:] != factor.shape[1:]:
        return None
    rows, columns = factor.shape
    return type(factor).from_local(
        local.unflatten(1, (columns // experts, experts)),
        factor.device_mesh,
        factor.placements,
        shape=torch.Size([rows, columns // experts, experts]),
        stride=(columns, experts, 1),
    )


def _bare(module: Any) -> Any:
    for name in "original_module", "base_layer", "_checkpoint_wrapped_module":
        if (inner := getattr(module, "_modules", {}).get(name)) is not None:
            return _bare(inner)
    return module


def _tied_modules(parts: Iterable[Any]) -> list[set[int]]:
    """The ids of the modules in each group that has one weight."""
    owners, by_config = defaultdict(set), []
    for part in parts:
        if "weight" in part._parameters and (weight := part._parameters["weight"]) is not None:
            owners[id(weight)].add(id(part))
        # Sharding may have made two tensors of a frozen weight, which an engine still ties.
        if is_instance(part, "transformers.modeling_utils", "PreTrainedModel") and getattr(
            part.config, "tie_word_embeddings", False
        ):
            with contextlib.suppress(NotImplementedError):
                pair = part.get_input_embeddings(), part.get_output_embeddings()
                by_config.append({id(_bare(one)) for one in pair if one is not None})
    return [group for group in (*owners.values(), *by_config) if len(group) > 1]


class LoraNotes:
    """They describe what the module's forward pass computes now. `state` is what it offers."""

    def __init__(self, module: Any, state: Mapping[str, Any]) -> None:
        self.notes: dict[str, bytearray] = {}
        self.views: dict[str, Any] = {}
        self._state = state
        self._names = Names(root := unwrapped(module))
        self._changed: dict[int, str] = {}
        """The names of the weights that adapters change, by the ids of their base modules."""
        self._copies: dict[int, Any] = {}
        """The trained copies of `modules_to_save`, by the ids of their originals."""
        try:
            self._add_parts(dict(root.named_modules(remove_duplicate=False)))
        except AttributeError:  # Readers that merge nothing work with any release.
            self._add(Note("*", "refused", "release"))

    def _add_parts(self, parts: Mapping[str, Any]) -> None:
        for path, part in parts.items():
            if is_instance(part, "peft.tuners.trainable_tokens", "TrainableTokensLayer"):
                name = self._name(path.removesuffix(".token_adapter"), "weight")
                self._add(Note(name, "refused", "tokens"))
            elif is_instance(part, "peft.tuners.tuners_utils", "BaseTunerLayer"):
                self._add_layer(path, part)
            elif is_instance(part, "peft.utils.other", "ModulesToSaveWrapper"):
                self._add_copies(path, part)
            elif is_instance(part, "peft", "PeftModel"):
                self._add_model(path, part)
            elif is_instance(part, "peft.tuners.tuners_utils", "BaseTuner"):
                self._add_unused(path, part, "model")
        for name in self._untied(parts.values()) if self._changed else ():
            self._add(Note(name, "tied"))

    def _add(self, note: Note, scaling: float = 0, place: int = 0) -> None:
        self.notes[note.name] = bytearray(VALUE.pack(scaling, place))

    def _name(self, path: str, key: str) -> str:
        return self._names.of_key(f"{path}.{key}".lstrip("."))

    def _add_unused(self, path: str, module: Any, wrapped: str) -> None:
        """Some tuners keep tensors of their own beside the adapters, even once they are merged."""
        for member, child in module.named_children():
            if member != wrapped:
                keys = (key for key, _ in (*child.named_parameters(), *child.named_buffers()))
                if any(self._name(path, f"{member}.{key}") in self._state for key in keys):
                    self._add(Note(self._name(path, member), "unused"))

    def _add_model(self, path: str, model: Any) -> None:
        """Some methods change what the model computes without a tuner's layers."""
        for config in model.peft_config.values():
            if config.is_prompt_learning or config.peft_type in ("ADAPTION_PROMPT", "XLORA"):
                prefix = self._name(path, "")
                self._add(Note(f"{prefix}*", "refused", "method"))

    def _add_layer(self, path: str, layer: Any) -> None:
        base, inner = layer, path
        while "base_layer" in base._modules:
            base, inner = base.base_layer, f"{inner}.base_layer"
        parameter = getattr(layer, "parameter_name", "weight")
        name, weight = self._name(inner, parameter), getattr(base, parameter, None)
        # A layer that has merged any adapter applies no other.
        if layer.merged:
            if layer.disable_adapters:
                self._add(Note(name, "refused", "disabled"))
            self._add_unused(path, layer, "base_layer")
            return
        active = [] if layer.disable_adapters else list(layer.active_adapters)
        holders = defaultdict(list)
        for holder in layer.adapter_layer_names:
            for adapter in getattr(layer, holder, ()):
                holders[adapter].append(holder)
        if active and not holders and not is_instance(layer, _LAYERS, "LoraLayer"):
            self._add(Note(name, "refused", "tuner"))
        for adapter in holders:
            place = active.index(adapter) + 1 if adapter in active else 0
            if place:
                self._changed[id(base)] = name
            reason = _why_not_mergeable(layer, adapter, weight)
            if reason and place:
                self._add(Note(name, "refused", reason))
            elif reason:
                for holder in holders[adapter]:
                    self._add(Note(self._name(path, f"{holder}.{adapter}"), "unused"))
            else:
                self._add_factors(path, layer, adapter, name, place)

    def _add_factors(self, path: str, layer: Any, adapter: str, name: str, place: int) -> None:
        layout, scaling = str(_layout_of(layer)), float(layer.scaling[adapter])
        key = f"lora_embedding_B.{adapter}" if layout == "embedding" else f"lora_B.{adapter}.weight"
        factor = self._name(path, key)
        self._add(Note(name, layout, factor), scaling, place)
        if layer.lora_bias.get(adapter):
            base_bias, own_bias = (f"{one.removesuffix('weight')}bias" for one in (name, factor))
            self._add(Note(base_bias, "bias", own_bias), scaling, place)
        # One expert's columns of B lie apart, and so are no box of it.
        if layout.endswith("experts"):
            view = _by_expert(self._state.get(factor), layer.num_experts)
            if view is not None:
                self.views[factor + BY_EXPERT] = view

    def _add_copies(self, path: str, wrapper: Any) -> None:
        active = next(iter(wrapper.active_adapters), None)
        for adapter, copy in wrapper.modules_to_save.items():
            if adapter != active:
                self._add(Note(self._name(path, f"modules_to_save.{adapter}"), "unused"))
            elif wrapper.disable_adapters:
                prefix = self._name(path, "original_module.")
                for name in [one for one in self._state if one.startswith(prefix)]:
                    self._add(Note(name.replace(f"{SPARE}.", "", 1), "original", name))
            else:
                copies = dict(copy.named_modules())
                for inner, original in wrapper.original_module.named_modules():
                    key = f"modules_to_save.{adapter}.{inner}".removesuffix(".")
                    self._changed[id(original)] = self._name(path, f"{key}.weight")
                    self._copies[id(original)] = copies.get(inner)

    def _untied(self, parts: Iterable[Any]) -> Iterator[str]:
        """The weights that several modules share, and that an adapter makes differ among them."""
        for sharers in _tied_modules(parts):
            copies = [getattr(self._copies.get(one), "weight", None) for one in sharers]
            if any(one is None or one is not copies[0] for one in copies):
                yield from (self._changed[one] for one in sharers if one in self._changed)
