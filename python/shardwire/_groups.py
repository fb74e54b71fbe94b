"""The ranks of one generator, which pull together."""

import operator
import sys
import uuid
from typing import Any, NamedTuple


class Group(NamedTuple):
    """One rank's place among the ranks of a generator, for the `group` of a `Subscriber`.

    Use it where there is no process group of `torch.distributed`.

    Attributes:
        name: The same on all these ranks, and different for every other generator that reads the
            same sources.
        rank: This rank's number, from 0.
        size: The number of ranks.

    Threads:
        It is immutable, so any thread may use it.
    """

    name: str
    rank: int
    size: int


def as_group(given: Any) -> Group | None:
    """For a process group of PyTorch's this is a collective call, which picks a random name."""
    if given is None:
        return None
    if isinstance(given, Group):
        return Group(str(given.name), operator.index(given.rank), operator.index(given.size))
    dist = sys.modules.get("torch.distributed")
    if dist is None or not isinstance(given, dist.ProcessGroup):
        raise TypeError(
            f"group is a {type(given).__name__}; pass a process group of torch.distributed, or "
            "sw.Group(name, rank, size)"
        )
    names = [uuid.uuid4().hex]
    dist.broadcast_object_list(names, src=dist.get_global_rank(given, 0), group=given)
    return Group(names[0], given.rank(), given.size())
