"""How each tensor of a checkpoint, which is what an engine loads, is made of offered tensors."""

from collections.abc import Sequence
from typing import Any

from .._offered import OfferedTensor
from ._lora_merging import with_adapters_merged
from ._tensor_parts import CheckpointTensor, Part
from ._transformers_names import with_checkpoint_names

__all__ = ["CheckpointTensor", "Part", "checkpoint_tensors"]


def checkpoint_tensors(
    config: Any, offered: Sequence[OfferedTensor]
) -> dict[str, CheckpointTensor]:
    """By their names in a checkpoint of the model that transformers' `config` describes.

    The result holds for these offered names. Merging or switching an adapter may change them.
    """
    return with_checkpoint_names(config, with_adapters_merged(config, offered))
