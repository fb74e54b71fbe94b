"""How each tensor of a checkpoint, which is what an engine loads, is made of offered tensors."""

from collections.abc import Sequence
from typing import Any

from .._offered import OfferedTensor
from .._weights import is_extra_state
from .._wrappers import SPARE
from ._tensor_parts import CheckpointTensor, Part
from ._transformers_names import with_checkpoint_names

__all__ = ["CheckpointTensor", "Part", "checkpoint_tensors"]


def checkpoint_tensors(
    config: Any, offered: Sequence[OfferedTensor]
) -> dict[str, CheckpointTensor]:
    """By their names in a checkpoint of the model that transformers' `config` describes."""
    tensors = {
        one.name: CheckpointTensor(one)
        for one in offered
        if SPARE not in one.name and not is_extra_state(one.name)
    }
    return with_checkpoint_names(config, tensors)
