"""Where each element of a tensor came from, through slices, transposes, reshapes and joins.

Loader tracing keeps, for each placeholder, a list of strided pieces of the flattened sources. That
stays exact under reshapes, and its cost does not depend on the tensors' sizes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A loader that needs more is shuffling single elements.
_MOST_PIECES = 1 << 18


class TooManyPieces(Exception):
    pass


class Axis(NamedTuple):
    offset: int
    size: int
    stride: int


class Piece(NamedTuple):
    """On each axis, index `offset + i` is element `start + i * stride` of the flat source."""

    source: str
    start: int
    axes: tuple[Axis, ...]

    def replaced(self, dim: int, count: int, skipped: int, *axes: Axis) -> "Piece":
        """With `axes` for `count` axes from `dim` on, after `skipped` indices of the first."""
        start = self.start + (skipped and skipped * self.axes[dim].stride)
        return Piece(self.source, start, (*self.axes[:dim], *axes, *self.axes[dim + count :]))


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _merge(piece: Piece, dim: int, inner_size: int) -> Iterator[Piece]:
    outer, inner = piece.axes[dim : dim + 2]
    first = outer.offset * inner_size + inner.offset
    if inner_size == 1:
        yield piece.replaced(dim, 2, 0, outer)
    elif inner.size == inner_size and outer.stride == inner_size * inner.stride:
        yield piece.replaced(dim, 2, 0, Axis(first, outer.size * inner_size, inner.stride))
    else:
        for row in range(outer.size):
            yield piece.replaced(dim, 2, row, inner._replace(offset=first + row * inner_size))


def _split(piece: Piece, dim: int, inner_size: int) -> Iterator[Piece]:
    offset, size, stride = piece.axes[dim]
    done = 0
    while done < size:
        row, column = divmod(offset + done, inner_size)
        columns = min(inner_size - column, size - done)
        rows = (size - done) // inner_size if columns == inner_size else 1
        outer, inner = Axis(row, rows, inner_size * stride), Axis(column, columns, stride)
        yield piece.replaced(dim, 1, done, outer, inner)
        done += rows * columns


@dataclass(frozen=True)
class IndexMap:
    """Disjoint pieces that fill a shape. Dimensions and indices are in range, and not negative."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @staticmethod
    def whole(source: str, shape: Sequence[int]) -> "IndexMap":
        axes = tuple(map(Axis, itertools.repeat(0), shape, dense_strides(shape)))
        return IndexMap(tuple(shape), (Piece(source, 0, axes),) if all(shape) else ())

    def _with(
        self, dim: int, count: int, sizes: Sequence[int], pieces: Iterator[Piece]
    ) -> "IndexMap":
        taken = tuple(itertools.islice(pieces, _MOST_PIECES + 1))
        if len(taken) > _MOST_PIECES:
            raise TooManyPieces
        return IndexMap((*self.shape[:dim], *sizes, *self.shape[dim + count :]), taken)

    def slice(self, dim: int, indices: range) -> "IndexMap":
        def cut() -> Iterator[Piece]:
            for piece in self.pieces:
                offset, size, stride = piece.axes[dim]
                first, end = (
                    len(range(indices.start, min(bound, indices.stop), indices.step))
                    for bound in (offset, offset + size)
                )
                if first < end:
                    axis = Axis(first, end - first, stride * indices.step)
                    yield piece.replaced(dim, 1, indices[first] - offset, axis)

        return self._with(dim, 1, [len(indices)], cut())

    def permute(self, order: Sequence[int]) -> "IndexMap":
        return IndexMap(
            tuple(self.shape[dim] for dim in order),
            tuple(one._replace(axes=tuple(one.axes[dim] for dim in order)) for one in self.pieces),
        )

    def expand(self, shape: Sequence[int]) -> "IndexMap":
        if not all(shape):
            return IndexMap(tuple(shape), ())
        result = self.reshape([1] * (len(shape) - len(self.shape)) + list(self.shape))
        for dim, size in enumerate(shape):
            if result.shape[dim] != size:
                repeated = [one.replaced(dim, 1, 0, Axis(0, size, 0)) for one in result.pieces]
                result = result._with(dim, 1, [size], iter(repeated))
        return result

    def reshape(self, shape: Sequence[int]) -> "IndexMap":
        if not self.pieces:
            return IndexMap(tuple(shape), ())
        # A last axis of one element lets every size be split off, and is dropped at the end.
        end = len(self.shape)
        unit = Axis(0, 1, 1)
        result = self._with(end, 0, [1], (one.replaced(end, 0, 0, unit) for one in self.pieces))
        for dim, size in enumerate(shape):
            while result.shape[dim] % size:
                result = result._merged(dim)
            result = result._split_off(dim, size)
        last = len(shape)
        rest = len(result.shape) - last
        return result._with(last, rest, [], (one.replaced(last, rest, 0) for one in result.pieces))

    def _merged(self, dim: int) -> "IndexMap":
        outer, inner = self.shape[dim : dim + 2]
        pieces = (new for old in self.pieces for new in _merge(old, dim, inner))
        return self._with(dim, 2, [outer * inner], pieces)

    def _split_off(self, dim: int, outer: int) -> "IndexMap":
        inner = self.shape[dim] // outer
        pieces = (new for old in self.pieces for new in _split(old, dim, inner))
        return self._with(dim, 1, [outer, inner], pieces)

    @staticmethod
    def join(parts: Sequence["IndexMap"], dim: int) -> "IndexMap":
        ends = list(itertools.accumulate(part.shape[dim] for part in parts))
        pieces = (
            one.replaced(dim, 1, 0, one.axes[dim]._replace(offset=one.axes[dim].offset + shift))
            for part, shift in zip(parts, [0, *ends], strict=False)
            for one in part.pieces
        )
        return parts[0]._with(dim, 1, ends[-1:], pieces)


class Run(NamedTuple):
    """An axis of a copy, with its stride in the flattened source and in the destination."""

    size: int
    source: int
    target: int


class Box(NamedTuple):
    """A box of a source, and the strided view that it goes to."""

    offset: list[int]
    shape: list[int]
    target_start: int
    target_strides: list[int]


def boxes_of(piece: Piece, source_shape: Sequence[int], strides: Sequence[int]) -> list[Box]:
    """Cuts a piece, which goes to a view with these strides, into boxes of its source."""
    pairs = list(zip(piece.axes, strides, strict=True))
    runs: list[Run] = []
    for axis, stride in sorted(pairs, key=lambda pair: -pair[0].stride):
        if axis.size == 1:
            continue
        if runs and runs[-1][1:] == (axis.size * axis.stride, axis.size * stride):
            runs[-1] = Run(runs[-1].size * axis.size, axis.stride, stride)
        else:
            runs.append(Run(axis.size, axis.stride, stride))
    target = sum(axis.offset * stride for axis, stride in pairs)
    boxes = list(
        itertools.islice(_boxes(source_shape, piece.start, target, runs), _MOST_PIECES + 1)
    )
    if len(boxes) > _MOST_PIECES:
        raise TooManyPieces
    return boxes


def _boxes(shape: Sequence[int], start: int, target: int, runs: list[Run]) -> Iterator[Box]:
    strides = dense_strides(shape)
    offset = [start // stride % size for size, stride in zip(shape, strides, strict=True)]
    box = Box(offset, [1] * len(shape), target, [1] * len(shape))
    free = {stride: dim for dim, stride in enumerate(strides) if shape[dim] > 1}
    for place, run in reversed(list(enumerate(runs))):
        if run.size == 1:
            continue
        dim = free.pop(run.source, None)
        if dim is not None and offset[dim] + run.size <= shape[dim]:
            box.shape[dim], box.target_strides[dim] = run.size, run.target
            continue
        for skipped, parts in _smaller_runs(
            run, None if dim is None else (offset[dim], shape[dim])
        ):
            changed = [*runs[:place], *parts, *runs[place + 1 :]]
            yield from _boxes(
                shape, start + skipped * run.source, target + skipped * run.target, changed
            )
        return
    yield box


def _smaller_runs(run: Run, along: tuple[int, int] | None) -> Iterator[tuple[int, list[Run]]]:
    """For a run that follows no dimension, or that goes past the end of one from an index."""
    if along is None:
        yield from ((index, []) for index in range(run.size))
        return
    index, length = along
    rows = run.size // length if index == 0 else 0
    if rows:
        taken = rows * length
        yield 0, [Run(rows, length * run.source, length * run.target), run._replace(size=length)]
    else:
        taken = length - index
        yield 0, [run._replace(size=taken)]
    if taken < run.size:
        yield taken, [run._replace(size=run.size - taken)]
