"""For trainers that give every rank each whole tensor, one after another."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .._weights import LocalShard

_SMALLEST_PIECE = 256 << 10


class Share(NamedTuple):
    """What one rank keeps of a tensor of `whole_bytes`, which may be nothing."""

    name: str
    shard: LocalShard | None
    whole_bytes: int


def shares_of(tensors: Iterable[tuple[str, torch.Tensor]], rank: int, size: int) -> Iterator[Share]:
    """Deals each tensor's rows out among the ranks, so that they hold one copy between them.

    Small tensors go to rank 0, since they may be buffers that differ from rank to rank. Shards are
    copies, so that the whole tensor can be freed or used again.
    """
    turn = 0
    for name, whole in tensors:
        rows = len(whole) if whole.ndim else 1
        pieces = min(size, rows, whole.nbytes // _SMALLEST_PIECE)
        piece = (rank - turn) % size if pieces else rank
        turn += pieces
        shard = None
        if piece < max(pieces, 1):
            offset, part = [0] * whole.ndim, whole.detach()
            if pieces > 1:
                offset[0] = rows * piece // pieces
                part = part[offset[0] : rows * (piece + 1) // pieces]
            shard = LocalShard(
                part.clone(memory_format=torch.contiguous_format), whole.shape, offset
            )
        share = Share(name, shard, whole.nbytes)
        whole = part = None  # So that it is freed before the next one is gathered.
        yield share


def free(shards: Iterable[LocalShard]) -> None:
    """Call it after `retract`. A publisher refers to a version's tensors until its next one."""
    for one in shards:
        one.tensor.untyped_storage().resize_(0)
