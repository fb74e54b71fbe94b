"""Tensors that are slices, transposes or joins of others."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from .._index_maps import Box, IndexMap, boxes_of, dense_strides
from .._weights import LocalShard
from ._tensor_parts import CheckpointTensor, Part


class Rearrangement:
    """An index map whose sources are numbered, so that all layers of a model can share it."""

    def __init__(self, origin: IndexMap, source_shapes: Mapping[str, Sequence[int]]) -> None:
        self.shape = origin.shape
        self.sources = {int(piece.source) for piece in origin.pieces}
        self._origin = origin
        self._source_shapes = source_shapes
        self._boxes: dict[object, list[tuple[int, Box]]] = {}

    def boxes(
        self, offset: Sequence[int], shape: Sequence[int], strides: Sequence[int]
    ) -> list[tuple[int, Box]]:
        """The boxes that fill a view with one box of the result, each after its source's number."""
        key = tuple(offset), tuple(shape), tuple(strides)
        if key not in self._boxes:
            origin = self._origin
            for dim, (start, size) in enumerate(zip(offset, shape, strict=True)):
                origin = origin.slice(dim, range(start, start + size))
            self._boxes[key] = [
                (int(piece.source), box)
                for piece in origin.pieces
                for box in boxes_of(piece, self._source_shapes[piece.source], strides)
            ]
        return self._boxes[key]


def _view_of(target: torch.Tensor, box: Box) -> torch.Tensor:
    start = target.storage_offset() + box.target_start
    return target.detach().as_strided(box.shape, box.target_strides, start)


class Rearranged(CheckpointTensor):
    def __init__(self, how: Rearrangement, sources: Sequence[CheckpointTensor]) -> None:
        self.dtype = sources[min(how.sources, default=0)].dtype
        self.shape = how.shape
        self.is_copy = all(sources[number].is_copy for number in how.sources)
        self._how = how
        self._sources = sources

    def shards(self, offset: Sequence[int], target: torch.Tensor) -> list[tuple[str, LocalShard]]:
        return [
            shard
            for number, box in self._how.boxes(offset, target.shape, target.stride())
            for shard in self._sources[number].shards(box.offset, _view_of(target, box))
        ]

    def parts(self, offset: Sequence[int], shape: Sequence[int]) -> list[Part]:
        return [
            part
            for number, box in self._how.boxes(offset, shape, dense_strides(shape))
            for part in self._sources[number].parts(box.offset, box.shape)
        ]

    def assemble(
        self, offset: Sequence[int], shape: Sequence[int], parts: Iterator[torch.Tensor]
    ) -> torch.Tensor:
        boxes = self._how.boxes(offset, shape, dense_strides(shape))
        result = None
        for number, box in boxes:
            values = self._sources[number].assemble(box.offset, box.shape, parts)
            if len(boxes) == 1 and _keeps_order(box):
                return values.reshape(tuple(shape))
            if result is None:
                result = values.new_empty(tuple(shape))
            _view_of(result, box).copy_(values)
        return torch.empty(tuple(shape), dtype=self.dtype) if result is None else result


def _keeps_order(box: Box) -> bool:
    axes = zip(box.shape, box.target_strides, dense_strides(box.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)
