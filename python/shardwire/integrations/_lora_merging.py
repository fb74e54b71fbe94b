"""Merges a trainer's LoRA adapters on the reader's side, one box of a weight at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._errors import plan_error
from .._lora_notes import BY_EXPERT, MARK, VALUE, Note
from .._offered import OfferedTensor
from .._weights import is_extra_state
from .._wrappers import SPARE, is_within
from ._tensor_parts import CheckpointTensor, Part

_MERGE_FIRST = (
    "call merge_adapter() before publishing, and unmerge_adapter() once the weights have been read"
)
_REFUSALS = {
    "tuner": f"its adapter is not LoRA, so Shardwire cannot merge it; {_MERGE_FIRST}",
    "variant": "its adapter is a variant of LoRA, such as DoRA, that Shardwire cannot merge; "
    + _MERGE_FIRST,
    "layer": f"Shardwire cannot merge LoRA into this kind of layer; {_MERGE_FIRST}",
    "quantised": "LoRA cannot be merged into a quantised weight; sync only the adapter, with "
    "AdapterSync",
    "bias": "its adapter has a bias, and the layer has none to add it to; train without lora_bias",
    "disabled": "its adapter is disabled but still merged; call unmerge_adapter() before publish",
    "tokens": "Shardwire cannot merge trainable tokens; list the embedding in modules_to_save",
    "release": "the trainer's release of PEFT lays out its LoRA layers differently from 0.21; "
    f"install PEFT 0.21, or {_MERGE_FIRST}",
    "method": "the model's PEFT method cannot be merged into weights; train with LoRA",
}
_LAYOUTS = {
    "linear",
    "transposed",
    "embedding",
    "parameter",
    "experts",
    "transposed_experts",
    "bias",
}
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\.")

# A product is computed in slices, since that of a whole embedding would take gigabytes.
_PRODUCT_ELEMENTS = 1 << 24


def _offered(offered: Mapping[str, OfferedTensor], name: str) -> OfferedTensor:
    if name not in offered:
        raise plan_error(name, f"no source offers it, and merging LoRA needs it; {_MERGE_FIRST}")
    return offered[name]


class _Bias:
    """What an adapter with `lora_bias` adds to a bias."""

    def __init__(self, note: Note, offered: Mapping[str, OfferedTensor]) -> None:
        self._bias = _offered(offered, note.detail).name
        self.names = [self._bias]

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        return [Part(self._bias, offset, shape)]

    def add(
        self, box: torch.Tensor, offset: Sequence[int], scaling: float, parts: list[torch.Tensor]
    ) -> None:
        box += parts[0] * scaling


class _Factors:
    """What an adapter adds to a weight, which is B times A for each expert."""

    def __init__(self, note: Note, offered: Mapping[str, OfferedTensor]) -> None:
        before, holder, after = re.split(r"(lora_(?:embedding_)?)B(?!.*lora_\w*B\.)", note.detail)
        self._a, self._b = (_offered(offered, f"{before}{holder}{one}{after}") for one in "AB")
        self.names = [self._a.name, self._b.name]
        self._has_experts = note.kind.endswith("experts")
        self._is_transposed = note.kind in ("transposed", "embedding", "transposed_experts")
        # PEFT rounds some layers' products to the weight's dtype before it adds them.
        self._rounds = note.kind not in ("linear", "transposed")
        self._has_view = self._b.name + BY_EXPERT in offered
        shape = _offered(offered, note.tensor).shape
        self._experts, rows, columns = self._axes(shape, 1)
        self._rank = self._a.shape[0] // self._experts
        stacked = self._rank * self._experts
        if self._a.shape != (stacked, *columns) or self._b.shape[:2] != (rows, stacked):
            raise plan_error(
                note.tensor,
                f"its shape {list(shape)} does not match its adapter's factors, "
                f"{list(self._b.shape)} and {list(self._a.shape)}; {_MERGE_FIRST}",
            )

    def _axes(self, values: Sequence[int], default: int) -> tuple[int, int, Sequence[int]]:
        """Those for experts, outputs and inputs. A convolution has several for its inputs."""
        expert, *rest = values if self._has_experts else (default, *values)
        row, *columns = reversed(rest) if self._is_transposed else rest
        return expert, row, columns

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        (expert, row, column), (experts, rows, columns) = (
            self._axes(offset, 0),
            self._axes(shape, 1),
        )
        a = Part(self._a.name, [expert * self._rank, *column], [experts * self._rank, *columns])
        if self._has_view:
            return [
                a,
                Part(self._b.name + BY_EXPERT, [row, 0, expert], [rows, self._rank, experts]),
            ]
        rest = self._b.shape[1:]
        return [a, Part(self._b.name, [row, *[0] * len(rest)], [rows, *rest])]

    def add(
        self, box: torch.Tensor, offset: Sequence[int], scaling: float, parts: list[torch.Tensor]
    ) -> None:
        (a, b), (experts, rows, columns) = parts, self._axes(box.shape, 1)
        first = 0 if self._has_view else self._axes(offset, 0)[0]
        dtype, wide = b.dtype, torch.promote_types(b.dtype, torch.float32)
        a = a.reshape(experts, self._rank, -1).to(wide)
        b = b.reshape(rows, self._rank, -1)[..., first : first + experts].permute(2, 0, 1).to(wide)
        box = box if self._has_experts else box[None]
        box = box.mT if self._is_transposed else box
        step = max(_PRODUCT_ELEMENTS // (experts * math.prod(columns)), 1)
        for target, factor in zip(box.split(step, 1), b.split(step, 1), strict=True):
            product = (factor @ a).mul_(scaling).to(dtype).view(target.shape)
            target += product.to(target.dtype) if self._rounds else product


class Merged(CheckpointTensor):
    """A base weight plus those of its adapters that are active in the version that is read."""

    is_copy = False

    def __init__(self, notes: Sequence[Note], offered: Mapping[str, OfferedTensor]) -> None:
        super().__init__(_offered(offered, notes[0].tensor))
        self._adapters = {
            one.name: (_Bias if one.kind == "bias" else _Factors)(one, offered) for one in notes
        }
        self.adapter_names = [name for one in self._adapters.values() for name in one.names]

    def shards(self, offset: Sequence[int], target: torch.Tensor) -> Any:
        raise plan_error(self._source, "it has an adapter to be merged; assemble it from its parts")

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        parts = super().parts(offset, shape)
        for note, adapter in self._adapters.items() if all(shape) else ():
            parts += [Part(note, [0], [VALUE.size]), *adapter.parts(offset, shape)]
        return parts

    def assemble(
        self, offset: Sequence[int], shape: Sequence[int], parts: Iterator[torch.Tensor]
    ) -> torch.Tensor:
        box, active = next(parts), {}
        for adapter in self._adapters.values() if all(shape) else ():
            scaling, place = VALUE.unpack(bytes(next(parts).tolist()))
            values = [next(parts).to(box.device) for _ in adapter.parts(offset, shape)]
            if place:
                active[place] = adapter, scaling, values
        with torch.autocast(box.device.type, enabled=False):
            for _, (adapter, scaling, values) in sorted(active.items()):
                adapter.add(box, offset, scaling, values)
        return box


def _ties_embeddings(config: Any) -> bool:
    """With no word on it, it may."""
    configs = [] if config is None else [config, config.get_text_config()]
    said = [one.tie_word_embeddings for one in configs if hasattr(one, "tie_word_embeddings")]
    return not said or any(said)


def with_adapters_merged(
    config: Any, offered: Sequence[OfferedTensor]
) -> dict[str, CheckpointTensor]:
    """The tensors of the bare model that computes what the trainer's model does."""
    by_name = {one.name: one for one in offered}
    adapters, originals, unused = defaultdict(list), {}, set()
    for note in (Note.named(name) for name in by_name if MARK in name):
        if note.kind in _LAYOUTS:
            adapters[note.tensor].append(note)
        elif note.kind == "unused":
            unused.add(f"{note.tensor}.")
        elif note.kind == "original":
            originals[note.tensor] = CheckpointTensor(_offered(by_name, note.detail))
        elif note.kind != "tied":
            unknown = (
                "the trainer describes its adapter in a way that this release of Shardwire does "
                "not know; install the trainer's release in the engine"
            )
            raise plan_error(note.tensor, _REFUSALS.get(note.detail, unknown))
        elif _ties_embeddings(config):
            raise plan_error(
                note.tensor,
                "its adapter makes it differ from a weight that the engine ties it to; leave both "
                "out of the adapter, or serve a checkpoint with tie_word_embeddings set to false",
            )
    merged = {name: Merged(notes, by_name) for name, notes in adapters.items()}
    unused.update(f"{name}." for one in merged.values() for name in one.adapter_names)
    tensors: dict[str, CheckpointTensor] = {}
    for name, source in by_name.items():
        if SPARE in name or is_extra_state(name) or is_within(f"{name}.", unused):
            continue
        if _FACTOR.search(name):
            raise plan_error(
                name,
                "it is part of an adapter whose scaling is not offered; give the Publisher the "
                "PEFT model itself, and not its state dict",
            )
        tensors[name] = originals.get(name) or merged.get(name) or CheckpointTensor(source)
    return tensors
