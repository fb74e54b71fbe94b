"""The interface by which a reader gets any box of a tensor from boxes of offered ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._offered import OfferedTensor
from .._weights import LocalShard


class Part(NamedTuple):
    """A box of an offered tensor."""

    name: str
    offset: Sequence[int]
    shape: Sequence[int]


class CheckpointTensor:
    """A tensor that is offered as the checkpoint has it. Subclasses make one in other ways."""

    is_copy = True
    """Whether each element is a copy of an offered one, so that it can land in place."""

    def __init__(self, source: OfferedTensor) -> None:
        self.dtype: torch.dtype = getattr(torch, source.dtype)
        self.shape = source.shape
        self._source = source.name

    def shards(self, offset: Sequence[int], target: torch.Tensor) -> list[tuple[str, LocalShard]]:
        """What a subscriber pulls to fill `target` with the box at `offset`, if `is_copy`."""
        return [(self._source, LocalShard(target, self.shape, offset))]

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        """What `assemble` needs for that box."""
        return [Part(self._source, offset, shape)]

    def assemble(
        self, offset: Sequence[int], shape: Sequence[int], parts: Iterator[torch.Tensor]
    ) -> torch.Tensor:
        """Takes the values of that box's `parts`, and no more. It may change or return them."""
        return next(parts)
