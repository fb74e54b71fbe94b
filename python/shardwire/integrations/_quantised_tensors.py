"""The codes and scales of a checkpoint's weight, which the sources make as it is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._errors import plan_error
from .._offered import OfferedTensor
from .._weights import LocalShard
from ._tensor_parts import CheckpointTensor, Part

# By the bits, the strategy and the size of a group or block of compressed-tensors' float weights.
_SCHEMES: dict[tuple[Any, ...], str] = {
    (8, "tensor", None): "fp8_tensor",
    (8, "channel", None): "fp8_channel",
    (8, "block", (128, 128)): "fp8_block",
    (8, "group", 32): "mxfp8",
    (4, "group", 32): "mxfp4",
    (4, "tensor_group", 16): "nvfp4",
}


def _format_of_weights(scheme: Mapping[str, Any]) -> str | None:
    if scheme.get("type") != "float" or not scheme.get("symmetric", True):
        return None
    size = tuple(scheme.get("block_structure") or ()) or scheme.get("group_size")
    return _SCHEMES.get((scheme.get("num_bits", 8), scheme.get("strategy"), size))


def format_of(config: Mapping[str, Any]) -> str | None:
    """The format that a `quantization_config` describes, if Shardwire can make it."""
    if config.get("quant_method") == "fp8" and config.get("scale_fmt") is None:
        formats = {(): "fp8_tensor", (128, 128): "fp8_block"}
        return formats.get(tuple(config.get("weight_block_size") or ()))
    if config.get("quant_method") != "compressed-tensors":
        return None
    groups = config.get("config_groups", {}).values()
    found = {_format_of_weights(one["weights"]) for one in groups if one.get("weights")}
    return found.pop() if len(found) == 1 else None


class _Stored(CheckpointTensor):
    """A box of one of the tensors that store a source, which may be a stack of matrices."""

    def __init__(self, source: OfferedTensor, first: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__(source)
        self.shape = tuple(shape)
        self._whole, self._first = source.shape, first
        self._stacked = len(source.shape) - len(shape)

    def _offset(self, offset: Sequence[int]) -> list[int]:
        return [a + b for a, b in zip(self._first, [0] * self._stacked + [*offset], strict=True)]

    def shards(self, offset: Sequence[int], target: torch.Tensor) -> list[tuple[str, LocalShard]]:
        stacked = target[(None,) * self._stacked]
        return [(self._source, LocalShard(stacked, self._whole, self._offset(offset)))]

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        return [Part(self._source, self._offset(offset), [1] * self._stacked + [*shape])]

    def assemble(
        self, offset: Sequence[int], shape: Sequence[int], parts: Iterator[torch.Tensor]
    ) -> torch.Tensor:
        return next(parts).reshape(tuple(shape))


def quantised(name: str, tensor: CheckpointTensor, format: str) -> tuple[str, dict[str, _Stored]]:
    """The offered tensor that is to be quantised, and the checkpoint's tensors by their names."""
    whole = torch.empty(tuple(tensor.shape), device="meta")
    shards = tensor.shards([0, 0], whole) if tensor.is_copy else []
    own, (block_rows, _) = _core.describe_quantised(name, list(tensor.shape), format)
    if len(shards) == 1 and len(shards[0][1].shape) >= 2:
        source, shard = shards[0]
        *matrix, row, _ = shard.offset
        end = row + tensor.shape[0]
        if (
            shard.tensor.shape[-2:] == whole.shape
            and shard.tensor.is_contiguous()
            and shard.shape[-1] == tensor.shape[1]
            and row % block_rows == 0
            and (end % block_rows == 0 or end == shard.shape[-2])
        ):
            theirs, _ = _core.describe_quantised(source, list(shard.shape), format)
            stored: dict[str, _Stored] = {}
            for (key, _, shape), (other, dtype, size) in zip(own, theirs, strict=True):
                first_row = row // block_rows if stored else row
                first = [*matrix, first_row, 0] if len(shape) == 2 else matrix or [0]
                stored[key] = _Stored(OfferedTensor(other, dtype, tuple(size)), first, shape)
            return source, stored
    raise plan_error(
        name,
        f"the engine keeps it as {format}, and the trainer offers it transposed, in pieces, or "
        "with an adapter; merge any adapter, and publish it in the checkpoint's form",
    )
